"""`fp8gate approve`: make a flow's baseline the one that later flows of its workload are held to."""

import argparse
import statistics
from pathlib import Path

from fp8gate.validation.errors import CannotJudge


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("flow", metavar="FLOW", help="an MLflow run ID, or a commit for its latest finished flow")
    parser.add_argument("--reason", required=True, metavar="TEXT", help="kept with the flow")
    parser.add_argument("--by", metavar="NAME", help="who decided (default: your user name)")
    parser.add_argument("--repo", type=Path, default=Path(), metavar="DIR", help="the repository (default: here)")
    parser.add_argument("--profile", metavar="NAME", help="of a commit's flows, take the latest of this profile")


def run(args: argparse.Namespace) -> None:
    from fp8gate.pipelines.runtime import terminal
    from fp8gate.pipelines.tracking import history

    flow = history.read_flow(history.flow_named(args.flow, args.repo, args.profile))
    evidence = flow.evidence
    if evidence.dirty or not evidence.commit:
        raise CannotJudge(f"flow {flow.run_id} did not run on a clean commit; commit the code and run it again")
    if not (evidence.baseline_losses and evidence.workload):
        raise CannotJudge(f"flow {flow.run_id} has no baseline on record; run one with the convergence stage")
    history.decide(flow, "approval", args.reason, args.by)
    losses = evidence.baseline_losses
    terminal.console().print(
        f"Approved the baseline of flow {flow.run_id}, commit {evidence.commit[:10]}, "
        f"for workload {evidence.workload}: a held-out loss of {statistics.fmean(losses):.5g} over {len(losses)} seeds"
    )
