"""JUnit XML: a suite per stage and a case per finding. It is green only if the verdict is a pass."""

from fp8gate.validation.findings import Finding, Report, Status, Verdict
from fp8gate.validation.report.markup import Markup, tag

Case = tuple[str, Markup]
"""The name of a case's result element, and the case."""


def render_junit(report: Report) -> str:
    suites: dict[str, list[Case]] = {}
    for finding in report.findings:
        case = _case(
            f"{finding.stage}.{finding.subject}", finding.check, _result(finding), finding.status, finding.message
        )
        suites.setdefault(finding.stage, []).append(case)
    for index, error in enumerate(report.errors, 1):
        suites.setdefault("flow", []).append(_case("flow", f"error {index}", "error", "error", error))
    red = any(result in ("failure", "error") for cases in suites.values() for result, _ in cases)
    if report.verdict is not Verdict.PASS and not red:
        suites["flow"] = [_case("flow", "verdict", "error", report.verdict, "no required check was judged")]
    written = [
        tag("testsuite", *(case for _, case in cases), name=name, **_counts(cases)) for name, cases in suites.items()
    ]
    totals = _counts([case for cases in suites.values() for case in cases])
    return f'<?xml version="1.0" encoding="utf-8"?>\n{tag("testsuites", *written, name="fp8gate", **totals)}\n'


def _result(finding: Finding) -> str:
    if finding.status is Status.FAIL:
        return "failure"
    if finding.status in (Status.PASS, Status.WARN):
        return "system-out"
    # CI systems count a skipped case as green.
    return "error" if finding.required else "skipped"


def _case(group: str, name: str, result: str, status: str, message: str) -> Case:
    text = f"{status}: {message}"
    inner = tag(result, text) if result == "system-out" else tag(result, text, message=text, type=status)
    return result, Markup(tag("testcase", inner, classname=f"fp8gate.{group}", name=name) + "\n")


def _counts(cases: list[Case]) -> dict[str, int]:
    results = [result for result, _ in cases]
    kinds = {"failures": "failure", "errors": "error", "skipped": "skipped"}
    return {"tests": len(cases)} | {key: results.count(result) for key, result in kinds.items()}
