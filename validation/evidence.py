"""What the gate knows of one flow: what it judged, at what size, and what it found."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, fields, replace
from typing import Any, Self

from fp8gate.validation.errors import CannotJudge
from fp8gate.validation.findings import Report, Status, Verdict, worst

EVIDENCE_SCHEMA = 1
REASON_LENGTH = 600


@dataclass(frozen=True, kw_only=True)
class Evidence:
    """Every default is the value that a policy trusts least, so a field that a record lacks never helps it."""

    profile: str
    commit: str | None = None
    tree: str | None = None
    dirty: bool = True
    attested: bool = False
    """Whether fp8gate saw the runs come from this tree and run in FP8."""
    margin: float | None = None
    least_progress: float = 0.0
    steps: int = 0
    long_steps: int = 0
    pairs: int = 0
    """At the first look."""
    parameters: int = 0
    backends: dict[str, str] = field(default_factory=dict)
    """By recipe."""
    emulated: list[str] = field(default_factory=list)
    versions: dict[str, str] = field(default_factory=dict)
    hardware: dict[str, str] = field(default_factory=dict)
    data_digest: str | None = None
    verdict: str | None = None
    """None until the flow has finished."""
    stages: dict[str, str] = field(default_factory=dict)
    """The worst status among each stage's required findings."""
    fp8_share: float = 0.0
    """Of the GEMM FLOPs, the least over the recipes."""
    reason: str = ""

    def to_json(self) -> dict[str, Any]:
        return {"schema": EVIDENCE_SCHEMA} | asdict(self)

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> Self:
        if stored.get("schema") != EVIDENCE_SCHEMA:
            raise CannotJudge(f"a recorded flow has schema {stored.get('schema')!r}; upgrade fp8gate to read it")
        return cls(**{each.name: stored[each.name] for each in fields(cls) if each.name in stored})

    def concluded(self, report: Report) -> Self:
        """The same flow, finished with this report."""
        counted = [each for each in report.findings if each.required or each.status is Status.FAIL]
        stages: dict[str, str] = {
            each.stage: worst(other for other in counted if other.stage == each.stage) for each in counted
        }
        audits = [each.value or 0.0 for each in counted if each.check == "audit" and each.subject in self.backends]
        culprit = next((each for each in counted if each.status is worst(counted)), None)
        if report.verdict is Verdict.ERROR:
            reason = report.errors[0]
        else:
            reason = f"{culprit.subject}: {culprit.message}" if culprit and report.verdict is not Verdict.PASS else ""
        share = min(audits, default=0.0)
        return replace(self, verdict=report.verdict, stages=stages, fp8_share=share, reason=reason[:REASON_LENGTH])
