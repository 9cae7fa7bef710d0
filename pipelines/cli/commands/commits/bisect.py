"""`fp8gate bisect`: the first commit that fails, by the cheapest check that does."""

import argparse
import functools
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fp8gate.validation.errors import CannotJudge
from fp8gate.validation.findings import Finding, Report, Status, Verdict
from fp8gate.validation.stage_names import CONFORMANCE, CONVERGENCE, STABILITY, THROUGHPUT

if TYPE_CHECKING:
    from fp8gate.pipelines.per_commit.bisection import Check, Judge
    from fp8gate.pipelines.target import Arguments
    from fp8gate.validation.gate.evidence import Evidence

BY_COST = (CONFORMANCE, THROUGHPUT, CONVERGENCE, STABILITY)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("good", metavar="GOOD", help="a commit that passes")
    parser.add_argument("bad", metavar="BAD", help="a later one that fails; the code of those between is run")
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE", help="for every flow, as for `fp8gate run`")
    parser.add_argument("--config", type=Path, metavar="FILE", help="settings (default: each commit's fp8gate.yaml)")
    parser.add_argument("--repo", type=Path, default=Path(), metavar="DIR", help="the repository (default: here)")


def run(args: argparse.Namespace) -> Report:
    from fp8gate.pipelines.per_commit.flow_process import for_many_commits, run_in_new_process
    from fp8gate.pipelines.runtime import git, terminal
    from fp8gate.pipelines.runtime.home import make_home, new_log
    from fp8gate.pipelines.runtime.prefect_server import prefect_server
    from fp8gate.pipelines.tracking.history import find_evidence
    from fp8gate.validation.credentials import scrubbed

    settings = for_many_commits(args.overrides, args.config, args.repo)
    good, bad = (git.resolve(settings.repo, name) for name in (args.good, args.bad))
    if good.tree == bad.tree:
        raise CannotJudge(f"{args.good} and {args.bad} hold the same files")
    if not git.is_ancestor(settings.repo, str(good.commit), str(bad.commit)):
        raise CannotJudge(f"{args.good} is not an ancestor of {args.bad}; name the good commit first")
    failures = [each for each in find_evidence(str(bad.tree)).values() if each.verdict == Verdict.FAIL]
    known = next(
        (each for each in failures if not each.dirty and settings.value("profile") in (None, each.profile)), None
    )
    profile = {"profile": known.profile} if known else {}
    steps: list[dict[str, Any]] = []
    with scrubbed(new_log()) as log, prefect_server(make_home(), log) as url:

        @functools.cache
        def judge(commit: str, check: "Check") -> Report:
            narrowed = {"stages": f"[{check.stage}]"} | ({"recipes": f"[{check.recipe}]"} if check.recipe else {})
            arguments = replace(settings.overriding(**profile, **narrowed), commit=commit)
            report = run_in_new_process(arguments, new_log(commit[:10]), url)
            why = f" ({report.errors[0]})" if report.verdict is Verdict.ERROR else ""
            terminal.console(stderr=True).print(terminal.plain(f"{commit[:10]}  {check}: {report.verdict}{why}"))
            found = {"verdict": report.verdict, "mlflow_run": report.extra.get("mlflow_run")}
            steps.append({"commit": commit, "stage": check.stage, "recipe": check.recipe} | found)
            return report

        report = _bisect(settings.repo, str(good.commit), str(bad.commit), _checks(settings, known), judge)
    report.extra["steps"] = steps
    terminal.print_findings(report.findings)
    terminal.print_verdict(report, f"(after {len(steps)} flows)")
    return report


def _checks(settings: "Arguments", known: "Evidence | None") -> list["Check"]:
    """Cheapest first. A stage that is on record as passed for the bad commit is left out."""
    from fp8gate.pipelines.per_commit.bisection import Check

    if asked := settings.value("stages"):
        stages = [each.strip(" '\"") for each in asked.strip("[]").split(",")]
    else:
        stages = list(dict.fromkeys([*BY_COST, *(known.stages if known else ())]))
        stages = [each for each in stages if not (known and known.stages.get(each) in (Status.PASS, Status.WARN))]
    return [Check(each) for each in sorted(stages, key=lambda each: (*BY_COST, each).index(each))]


def _bisect(repo: Path, good: str, bad: str, checks: list["Check"], judge: "Judge") -> Report:
    from fp8gate.pipelines.per_commit import bisection

    if not (found := bisection.cheapest_failing(good, bad, checks, judge)):
        message = f"it fails none of {', '.join(map(str, checks))}; give the settings under which it failed"
        return Report([Finding("bisect", "first_failure", bad[:10], Status.INCONCLUSIVE, message)])
    check, failure = found
    if (verdict := judge(good, check).verdict) is not Verdict.PASS:
        raise CannotJudge(f"the good commit {good[:10]} does not pass {check} either ({verdict}); name an earlier one")
    suspects, failure = bisection.search(repo, good, bad, failure, check, judge)
    extra = {"first_bad": suspects[0] if len(suspects) == 1 else None, "suspects": suspects}
    return Report([bisection.conclusion(repo, suspects, failure, check)], extra=extra)
