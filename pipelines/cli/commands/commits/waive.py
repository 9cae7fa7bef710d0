"""`fp8gate waive`: set flows' failures aside, with the reason on record."""

import argparse

from fp8gate.validation.errors import CannotJudge
from fp8gate.validation.findings import Verdict


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("flows", nargs="+", metavar="RUN", help="a failed flow's MLflow run ID, as the gate prints it")
    parser.add_argument("--reason", required=True, metavar="TEXT", help="the gate shows it from now on")
    parser.add_argument("--by", metavar="NAME", help="who decided (default: your user name)")


def run(args: argparse.Namespace) -> None:
    from fp8gate.pipelines.runtime import terminal
    from fp8gate.pipelines.tracking import history

    if wrong := [name for name in args.flows if not history.RUN_ID.fullmatch(name)]:
        raise CannotJudge(f"{wrong[0]!r} is not an MLflow run ID; `fp8gate gate` prints those of the failed flows")
    flows = [history.read_flow(name) for name in dict.fromkeys(args.flows)]
    for flow in flows:
        if flow.evidence.verdict != Verdict.FAIL:
            raise CannotJudge(f"only a failure can be waived, and flow {flow.run_id} ended as {flow.evidence.verdict}")
        if waiver := flow.evidence.waiver:
            raise CannotJudge(terminal.plain(f"{waiver.by} has already waived flow {flow.run_id}: {waiver.reason}"))
    screen = terminal.console()
    for flow in flows:
        history.decide(flow, "waiver", args.reason, args.by)
        screen.print(terminal.plain(f"Waived flow {flow.run_id}: {flow.evidence.reason}"))
    screen.print("The gate still needs a flow that passes.")
