"""`fp8gate compare`: the parity and stability verdict on existing logs."""

import argparse
import math
from pathlib import Path
from typing import TYPE_CHECKING

from fp8gate.pipelines.cli import log_flags
from fp8gate.pipelines.runtime import terminal
from fp8gate.validation.errors import CannotJudge
from fp8gate.validation.findings import Report

if TYPE_CHECKING:
    from fp8gate.pipelines.tracking.logs import RecordedFor

DEFAULT_MARGIN_PERCENT = 0.25
"""The gap reported for DeepSeek-V3, and the margin of the `release` profile."""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    for side, precision in (("--baseline", "BF16"), ("--candidate", "FP8")):
        summary = f"the {precision} runs: log files, folders, FILE#RUN or runs:/ID"
        parser.add_argument(side, nargs="+", action="extend", required=True, metavar="PATH", help=summary)
    parser.add_argument(
        "--margin",
        type=_margin,
        default=DEFAULT_MARGIN_PERCENT,
        metavar="PERCENT",
        help="how much higher the candidate's loss may be (default: %(default)s)",
    )
    parser.add_argument("--paired", action="store_true", help="the nth run of each side has the same seed and data")
    parser.add_argument("--until", type=int, metavar="STEP", help="compare only up to this step")
    log_flags.add_arguments(parser)
    parser.add_argument("--record", action="store_true", help="record the verdict in MLflow, marked unattested")
    parser.add_argument("--repo", type=Path, metavar="DIR", help="with --record: the repository (default: here)")
    parser.add_argument("--commit", metavar="REV", help="with --record: the commit (default: the working tree)")
    parser.add_argument("--profile", metavar="NAME", help="with --record: the gate's profile (default: release)")


def run(args: argparse.Namespace) -> Report:
    from fp8gate.validation.compare.runs import compare

    if args.record:
        from fp8gate.pipelines.tracking import logs as mlflow_logs

        target = _target(args.repo or Path(), args.commit, args.profile)
    elif any(value is not None for value in (args.repo, args.commit, args.profile)):
        raise CannotJudge("--repo, --commit and --profile say where to record the verdict; add --record")
    baselines, candidates = (
        [log for source in sources for log in log_flags.read(source, args.metric)]
        for sources in (args.baseline, args.candidate)
    )
    result = compare(
        candidates, baselines, margin=args.margin, metric=args.metric, paired=args.paired, until=args.until
    )
    summary = {
        "metric": result.judged.label,
        "step": result.step,
        "margin": result.margin,
        "paired": result.paired,
        "baseline": [log.name for log in result.baselines],
        "candidate": [log.name for log in result.candidates],
    }
    report = Report(result.findings, extra={"attested": False, "comparison": summary})
    terminal.print_findings(report.findings)
    scope = f"{result.judged.label}, margin {result.margin:g}%"
    # From here on an error is added to the report, so that it cannot erase a failure.
    if args.plot:
        from fp8gate.validation.compare.plot import plot_comparison

        with log_flags.noting_errors(report):
            plot_comparison(result, terminal.plain(f"{report.verdict.upper()}: {scope}"), args.plot)
    if args.record:
        with log_flags.noting_errors(report):
            run_id = mlflow_logs.record(result, report, target, args.plot)
            report.extra["run_id"] = run_id
            terminal.console().print(terminal.plain(f"Recorded as MLflow run {run_id} for {target.revision}"))
    terminal.print_verdict(report, f"{scope}; unattested: logs do not prove which code or precision ran")
    return report


def _target(repo: Path, commit: str | None, profile: str | None) -> "RecordedFor":
    from fp8gate.pipelines.cli.commands.daily.gate import DEFAULT_PROFILE
    from fp8gate.pipelines.runtime import git
    from fp8gate.pipelines.settings import load_policy
    from fp8gate.pipelines.tracking.logs import RecordedFor

    revision = git.resolve(repo, "HEAD" if commit is None else commit)
    if commit is None:
        revision = git.working_tree(repo)
    return RecordedFor(revision, load_policy(profile, None, default=DEFAULT_PROFILE).profile)


def _margin(text: str) -> float:
    try:
        margin = float(text.removesuffix("%"))
    except ValueError:
        margin = math.nan
    if not 0 < margin < 100:
        raise argparse.ArgumentTypeError(f"{text!r} is not a percentage above 0 and under 100, such as 0.25")
    return margin
