"""Findings, and the one rule that turns them into a verdict."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, field, fields
from enum import StrEnum
from pathlib import Path
from typing import Any, Self

from fp8gate.validation.errors import CannotJudge

REPORT_SCHEMA = 1


class Status(StrEnum):
    """From best to worst."""

    PASS = "pass"
    WARN = "warn"
    SKIPPED = "skipped"
    INCONCLUSIVE = "inconclusive"
    FAIL = "fail"


class Verdict(StrEnum):
    """In the order of their exit codes."""

    PASS = "pass"
    FAIL = "fail"
    ERROR = "error"
    INCONCLUSIVE = "inconclusive"

    @property
    def exit_code(self) -> int:
        return list(Verdict).index(self)


@dataclass(frozen=True)
class Finding:
    """The outcome of one check on one subject, usually a recipe."""

    stage: str
    check: str
    subject: str
    status: Status
    message: str
    """What, where, and what to do."""
    value: float | None = None
    limit: float | None = None
    required: bool = True
    """If false, being skipped or inconclusive does not hold back a pass. A failure always counts."""
    details: dict[str, Any] = field(default_factory=dict)

    @property
    def counts(self) -> bool:
        """Whether the verdict depends on it."""
        return self.required or self.status is Status.FAIL

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> Self:
        known: dict[str, Any] = {each.name: stored[each.name] for each in fields(cls) if each.name in stored}
        known["status"] = Status(stored["status"])
        return cls(**known)


def worst(findings: Iterable[Finding]) -> Status:
    """The worst status; no findings at all count as skipped."""
    return max((finding.status for finding in findings), key=list(Status).index, default=Status.SKIPPED)


def first_worst(findings: Iterable[Finding]) -> Finding:
    """The first of those with the worst status."""
    return max(findings, key=lambda finding: list(Status).index(finding.status))


def failed(findings: Iterable[Finding]) -> bool:
    return worst(findings) is Status.FAIL


def is_report(file: Path) -> bool:
    """Whether `--json` wrote this file."""
    opening = re.compile(rb'{\s*"schema": \d+,\s*"verdict": ')
    if file.suffix != ".json" or not file.is_file():
        return False
    with file.open("rb") as stream:
        return bool(opening.match(stream.read(64)))


@dataclass(frozen=True)
class Report:
    """What a command found. `errors` are crashes; `extra` holds the command's own top-level JSON keys."""

    findings: list[Finding]
    errors: list[str] = field(default_factory=list)
    extra: dict[str, Any] = field(default_factory=dict)
    error_subjects: dict[str, list[str]] = field(default_factory=dict)
    """By error, the recipes that it concerns. An error that is not here concerns them all."""

    def errors_of(self, subject: str) -> list[str]:
        return [error for error in self.errors if subject in self.error_subjects.get(error, [subject])]

    @property
    def reason(self) -> str:
        """The error or the finding that keeps it from a pass; empty if there is none."""
        if self.verdict is Verdict.ERROR:
            return self.errors[0]
        counted = [each for each in self.findings if each.counts]
        if self.verdict is Verdict.PASS or not counted:
            return ""
        culprit = first_worst(counted)
        return f"{culprit.subject}: {culprit.message}"

    @property
    def verdict(self) -> Verdict:
        """Fails closed: a pass needs at least one required check, and all of them passed or warned."""
        if failed(self.findings):
            return Verdict.FAIL
        if self.errors:
            return Verdict.ERROR
        if worst(finding for finding in self.findings if finding.required) in (Status.PASS, Status.WARN):
            return Verdict.PASS
        return Verdict.INCONCLUSIVE

    def to_json(self) -> dict[str, Any]:
        findings = [asdict(finding) for finding in self.findings]
        head = {"schema": REPORT_SCHEMA, "verdict": self.verdict, "findings": findings, "errors": self.errors}
        head |= {"error_subjects": self.error_subjects} if self.error_subjects else {}
        return head | {key: value for key, value in self.extra.items() if key not in head}

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> Self:
        if stored.get("schema") != REPORT_SCHEMA:
            raise CannotJudge(f"this report has schema {stored.get('schema')!r}; upgrade fp8gate to read it")
        head = ("schema", "verdict", "findings", "errors", "error_subjects")
        extra = {key: value for key, value in stored.items() if key not in head}
        findings = [Finding.from_json(each) for each in stored["findings"]]
        return cls(findings, list(stored["errors"]), extra, dict(stored.get("error_subjects", {})))
