"""`fp8gate calibrate`: know the odds before gating on a workload."""

import argparse
from pathlib import Path
from typing import Any

from fp8gate.conf.schema import OWN_CONFIG
from fp8gate.pipelines.target import Arguments
from fp8gate.validation.errors import CannotJudge
from fp8gate.validation.findings import Report

LEAST_PAIRS, MOST_PAIRS = 3, 1000


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE", help="Hydra overrides, as for `run`")
    parser.add_argument(
        "--config", type=Path, metavar="FILE", help=f"settings (default: {OWN_CONFIG}, if there is one)"
    )
    parser.add_argument("--repo", type=Path, default=Path(), metavar="DIR", help="the code to run (default: here)")
    parser.add_argument("--pairs", type=int, default=5, metavar="N", help="pairs to measure the noise on (default: 5)")


def run(args: argparse.Namespace) -> Report:
    from fp8gate.pipelines.launch import launch
    from fp8gate.pipelines.runtime.terminal import print_findings, print_verdict

    if not LEAST_PAIRS <= args.pairs <= MOST_PAIRS:
        raise CannotJudge(f"--pairs must be from {LEAST_PAIRS} to {MOST_PAIRS}, got {args.pairs}")

    def call_flow(parameters: dict[str, Any]) -> None:
        from fp8gate.pipelines.calibrate import calibrate

        calibrate(**parameters, pairs=args.pairs)

    report = launch(Arguments.of(args.overrides, args.config, args.repo, None, False), call_flow)
    print_findings(report.findings)
    print_verdict(report, "(of the workload as a test, not of the code)")
    return report
