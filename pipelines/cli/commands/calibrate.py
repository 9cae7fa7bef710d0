"""`fp8gate calibrate`: know the odds before gating on a workload."""

import argparse
from pathlib import Path

from fp8gate.pipelines.cli.commands.run import OWN_CONFIG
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
    from fp8gate.pipelines.calibrate import calibrate
    from fp8gate.pipelines.runtime.terminal import print_findings, print_verdict
    from fp8gate.pipelines.settings import load_config

    if not LEAST_PAIRS <= args.pairs <= MOST_PAIRS:
        raise CannotJudge(f"--pairs must be from {LEAST_PAIRS} to {MOST_PAIRS}, got {args.pairs}")
    if not args.repo.is_dir():
        raise CannotJudge(f"--repo {args.repo} is not a folder")
    own = args.repo / OWN_CONFIG
    config = load_config(args.overrides, args.config or (own if own.exists() else None))
    report = calibrate(config, args.repo.resolve(), args.pairs)
    print_findings(report.findings)
    print_verdict(report, "(of the workload as a test, not of the code)")
    return report
