"""Findings and verdicts as people read them."""

import re
from collections.abc import Iterable

from rich.console import Console
from rich.text import Text

from fp8gate.validation.credentials import redact
from fp8gate.validation.findings import Finding, Report, Status, Verdict

COLOURS = {"pass": "green", "warn": "yellow", "skipped": "dim", "inconclusive": "yellow", "fail": "red", "error": "red"}
CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


def console(*, stderr: bool = False) -> Console:
    """A console that prints text as it is. Redirected output is never wrapped to a terminal's width."""
    screen = Console(stderr=stderr, markup=False, emoji=False, highlight=False, soft_wrap=True)
    if not screen.is_terminal:
        screen.width = 200
    return screen


def plain(text: str) -> str:
    """Users' text, without credentials and unable to drive the terminal."""
    return CONTROL_CHARACTERS.sub("?", redact(text))


def badge(outcome: Status | Verdict) -> Text:
    return Text(outcome.upper(), style=f"bold {COLOURS[outcome]}")


def print_findings(findings: Iterable[Finding]) -> None:
    screen = console()
    for finding in findings:
        screen.print(Text.assemble(badge(finding.status), plain(f"  {finding.subject}  {finding.message}")))


def print_verdict(report: Report, scope: str = "") -> None:
    """The crashes, then the verdict and what it covers."""
    screen = console()
    for error in report.errors:
        screen.print(Text.assemble(badge(Verdict.ERROR), plain(f"  {error}")))
    screen.print(Text.assemble("Verdict: ", badge(report.verdict), plain(f"  {scope}".rstrip())))
