"""`fp8gate run`: the whole flow."""

import argparse
from dataclasses import replace
from pathlib import Path
from typing import Any

from fp8gate.conf.schema import OWN_CONFIG
from fp8gate.pipelines.target import Arguments
from fp8gate.validation.findings import Report


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "overrides", nargs="*", metavar="KEY=VALUE", help="Hydra overrides, as in profile=commit recipes=[blockwise]"
    )
    parser.add_argument(
        "--config", type=Path, metavar="FILE", help=f"settings (default: {OWN_CONFIG}, if there is one)"
    )
    parser.add_argument("--repo", type=Path, default=Path(), metavar="DIR", help="the code to judge (default: here)")
    parser.add_argument("--commit", metavar="REV", help="judge this commit in a temporary checkout; this runs its code")
    parser.add_argument(
        "--once", action="store_true", help="repeat the verdict that this tree, config and environment already have"
    )
    parser.add_argument(
        "--no-evidence", action="store_true", help="only try it: the flow can neither pass nor fail the commit"
    )


def run(args: argparse.Namespace) -> Report:
    from fp8gate.pipelines.cli.run_summary import print_summary
    from fp8gate.pipelines.launch import launch

    def call_flow(parameters: dict[str, Any]) -> None:
        from fp8gate.pipelines.flow import validate

        validate(**parameters, commit=args.commit, once=args.once, no_evidence=args.no_evidence)

    arguments = Arguments.of(args.overrides, args.config, args.repo, args.commit, args.once)
    report = launch(replace(arguments, no_evidence=args.no_evidence), call_flow, tracked=True)
    print_summary(report)
    return report
