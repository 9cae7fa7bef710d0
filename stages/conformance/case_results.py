"""What each case showed, and how many such outcomes become a few findings."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from fp8gate.kernels.bounds import Agreement
from fp8gate.validation.errors import explain
from fp8gate.validation.findings import Finding, Report, Status
from fp8gate.validation.stage_names import CONFORMANCE
from fp8gate.validation.wording import some

COVERAGE = "coverage"
CRASH = "crash"
LISTED_CASES = 6
"""How many cases a message names. The finding's details hold them all."""


@dataclass(frozen=True)
class CaseResult:
    check: str
    case: str
    status: Status = Status.PASS
    message: str = ""
    value: float | None = None
    """The error as a multiple of its bound, where there is one."""
    replay: str = ""


def of_agreement(check: str, case: str, agreement: Agreement, where: str) -> CaseResult:
    excess = max(agreement.excess, abs(agreement.gain - 1) / agreement.gain_limit)
    if agreement.ok:
        return CaseResult(check, case, value=excess)
    return CaseResult(check, case, Status.FAIL, f"{where}: {agreement.describe()}", excess)


def guarded(batches: Iterator[list[CaseResult]], case: str, need: str) -> list[CaseResult]:
    """Run a case to its end or first failure. `need` is `core`, `extra` or `optional`.

    The code under test may decline a case, which for a core case is inconclusive. Any other exception is a
    crash, unless the case is optional. So is `sys.exit`, whatever its status.
    """
    seen: list[CaseResult] = []
    try:
        for outcomes in batches:
            seen += outcomes
            if failure(outcomes):
                break
    except KeyboardInterrupt:
        raise
    except BaseException as error:
        if isinstance(error, NotImplementedError) or (need == "optional" and isinstance(error, Exception)):
            seen.append(CaseResult(COVERAGE, case, Status.INCONCLUSIVE if need == "core" else Status.WARN, str(error)))
        else:
            seen.append(CaseResult(CRASH, case, Status.INCONCLUSIVE, explain(error)))
    return seen


def failure(outcomes: Iterable[CaseResult]) -> CaseResult | None:
    return next((each for each in outcomes if each.status is Status.FAIL), None)


def summarise(subject: str, claims: Mapping[str, str], outcomes: Sequence[CaseResult]) -> list[Finding]:
    """One finding for each check in `claims`, which says what passing it means; then declined cases and crashes."""
    declined = [each for each in outcomes if each.check == COVERAGE]
    crashed = [each for each in outcomes if each.check == CRASH]
    findings = []
    for check, claim in claims.items():
        if mine := [each for each in outcomes if each.check == check]:
            findings.append(_finding(subject, check, claim, mine))
        else:
            why = "its cases were declined or crashed, or an earlier check failed"
            message = f"{check} was not checked: {why}."
            findings.append(Finding(CONFORMANCE, check, subject, Status.SKIPPED, message, required=not declined))
    if declined:
        core = [each for each in declined if each.status is Status.INCONCLUSIVE]
        status, kind = (Status.INCONCLUSIVE, "core cases") if core else (Status.WARN, "cases beyond the core")
        message = f"Declined {kind}, so nothing is known of: {_listing(core or declined)}."
        details = {"declined": {each.case: each.message for each in declined}}
        findings.append(Finding(CONFORMANCE, COVERAGE, subject, status, message, details=details))
    if crashed:
        message = f"Crashed on {_listing(crashed)}: {crashed[0].message}"
        details = {"crashed": {each.case: each.message for each in crashed}}
        findings.append(Finding(CONFORMANCE, CRASH, subject, Status.INCONCLUSIVE, message, details=details))
    return findings


def as_report(findings: Sequence[Finding]) -> Report:
    """Findings with the crashes among them turned into errors, which give exit code 2."""
    errors = [f"{each.subject}: {each.message}" for each in findings if each.check == CRASH]
    return Report([each for each in findings if each.check != CRASH], errors)


def _finding(subject: str, check: str, claim: str, outcomes: Sequence[CaseResult]) -> Finding:
    cases = len({each.case for each in outcomes})
    worst = max(outcomes, key=lambda each: list(Status).index(each.status))
    if worst.status is Status.PASS:
        value = max((each.value for each in outcomes if each.value is not None), default=None)
        margin = "" if value is None else f"; worst error {value:.2f} of its bound"
        message = f"{claim} ({cases} case{'s' * (cases != 1)}{margin})."
        return Finding(CONFORMANCE, check, subject, Status.PASS, message, value, None if value is None else 1.0)
    alike = list(dict.fromkeys(each.case for each in outcomes if each.status is worst.status))
    message = worst.message + (f"; likewise in {len(alike) - 1} more of {cases} cases." if len(alike) > 1 else ".")
    details: dict[str, object] = {"cases": alike}
    if worst.replay:
        message += f" Replay it: {worst.replay}"
        details["replay"] = worst.replay
    limit = None if worst.value is None else 1.0
    return Finding(CONFORMANCE, check, subject, worst.status, message, worst.value, limit, details=details)


def _listing(outcomes: Sequence[CaseResult]) -> str:
    return some((outcome.case for outcome in outcomes), LISTED_CASES, "; ")
