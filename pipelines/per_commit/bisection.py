"""The search for the first failing commit. It knows git and verdicts, and nothing of how a commit is judged."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from fp8gate.pipelines.runtime import git
from fp8gate.validation.credentials import redact
from fp8gate.validation.errors import CannotJudge
from fp8gate.validation.findings import Finding, Report, Status, Verdict
from fp8gate.validation.report.flow_facts import FlowFacts
from fp8gate.validation.stage_names import CONFORMANCE


@dataclass(frozen=True)
class Check:
    """One stage, of one recipe or of all that the commit's settings name."""

    stage: str
    recipe: str | None = None

    def __str__(self) -> str:
        return f"{self.stage} of {self.recipe}" if self.recipe else self.stage


Judge = Callable[[str, Check], Report]


def cheapest_failing(good: str, bad: str, checks: Sequence[Check], judge: Judge) -> tuple[Check, Report] | None:
    """The first of `checks` that fails on `bad`, narrowed to one recipe, and that failure."""
    for check in checks:
        if check.stage != CONFORMANCE:
            # A worse baseline or a slow-down shows only against an earlier flow.
            judge(good, check)
        report = judge(bad, check)
        if report.verdict is Verdict.ERROR:
            raise CannotJudge(f"the bad commit {bad[:10]} cannot be judged: {report.errors[0]}")
        if report.verdict is Verdict.FAIL:
            recipes = FlowFacts.of(report).recipes
            failing = [each.subject for each in report.findings if each.status is Status.FAIL]
            return Check(check.stage, next((name for name in failing if name in recipes), recipes[0])), report
    return None


def search(repo: Path, good: str, bad: str, failure: Report, check: Check, judge: Judge) -> tuple[list[str], Report]:
    """The first commit that fails `check`, then any unjudged ones that may be it instead; and its report."""
    goods, skipped = [good], set()
    while True:
        suspects = [each for each in git.midpoints(repo, goods, bad) if each != bad]
        if (commit := next((each for each in suspects if each not in skipped), None)) is None:
            return [bad, *suspects], failure
        report = judge(commit, check)
        if report.verdict is Verdict.FAIL:
            bad, failure = commit, report
        elif report.verdict is Verdict.PASS:
            goods.append(commit)
        else:
            skipped.add(commit)


def conclusion(repo: Path, suspects: Sequence[str], failure: Report, check: Check) -> Finding:
    first = git.resolve(repo, suspects[0])
    culprit = next(each for each in failure.findings if each.status is Status.FAIL)
    what = f"{check} ({culprit.check}: {culprit.message})"
    if others := [each[:10] for each in suspects[1:]]:
        message = f"{first} fails {what}, but the first to do so may be {' or '.join(others)}, which gave no verdict"
        return Finding("bisect", "first_failure", suspects[0][:10], Status.INCONCLUSIVE, message)
    message = f"{first}, {redact(first.subject)!r}, is the first to fail {what}"
    return Finding("bisect", "first_failure", suspects[0][:10], Status.FAIL, message)
