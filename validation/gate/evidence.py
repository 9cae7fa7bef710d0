"""What the gate knows of one flow: what it judged, at what size, what it found, and what people decided of it."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, fields, replace
from typing import Any, Self

from fp8gate.validation.errors import CannotJudge
from fp8gate.validation.findings import Report, Status, Verdict, worst
from fp8gate.validation.rules.serving import margins_of

EVIDENCE_SCHEMA = 1
DECISION_SCHEMA = 1
REASON_LENGTH = 600
DECISIONS = ("waiver", "approval")
APPROVED_BASELINE = "approved_baseline"
"""The check of a baseline against the approved one."""


@dataclass(frozen=True)
class Decision:
    """A waiver of a flow's failure, or an approval of its baseline."""

    reason: str
    by: str
    time: float
    """Seconds since 1970."""

    def to_json(self) -> dict[str, Any]:
        return {"schema": DECISION_SCHEMA} | asdict(self)

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> Self:
        if stored.get("schema") != DECISION_SCHEMA:
            raise CannotJudge(f"a waiver or approval has schema {stored.get('schema')!r}; upgrade fp8gate to read it")
        return cls(str(stored["reason"]), str(stored["by"]), float(stored["time"]))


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
    engine: str | None = None
    versions: dict[str, str] = field(default_factory=dict)
    hardware: dict[str, str] = field(default_factory=dict)
    data_digest: str | None = None
    workload: str | None = None
    """A digest of what is trained, on what and for how long. The code is not part of it."""
    fingerprint: str | None = None
    """Of all the settings, as they were asked for, and all that the flow found on its machine."""
    trials: dict[str, str] = field(default_factory=dict)
    """By precision, a digest that its arms of all seeds share."""
    asked: str | None = None
    """A digest of the seeds, looks and margin that were asked for."""
    seeds: list[int] = field(default_factory=list)
    """As planned, after pooling."""
    looks: list[int] = field(default_factory=list)
    """As planned; once the flow has finished, those that it took."""
    verdict: str | None = None
    """None until the flow has finished."""
    stages: dict[str, str] = field(default_factory=dict)
    """The worst status among each stage's required findings."""
    failed: list[str] = field(default_factory=list)
    """The checks that failed."""
    baseline_losses: list[float] = field(default_factory=list)
    """Held out, at the last step, in the order of `seeds`."""
    fp8_share: float = 0.0
    """Of the GEMM FLOPs, the least over the recipes."""
    serving_margins: dict[str, float] = field(default_factory=dict)
    """By variant and measure, as in `fnuz_kv/accuracy`."""
    reason: str = ""
    waiver: Decision | None = None
    approval: Decision | None = None
    """These two are stored apart, so that the record of what was found is never rewritten."""

    def to_json(self) -> dict[str, Any]:
        return {"schema": EVIDENCE_SCHEMA} | {key: value for key, value in asdict(self).items() if key not in DECISIONS}

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> Self:
        if stored.get("schema") != EVIDENCE_SCHEMA:
            raise CannotJudge(f"a recorded flow has schema {stored.get('schema')!r}; upgrade fp8gate to read it")
        names = (each.name for each in fields(cls) if each.name not in DECISIONS)
        return cls(**{name: stored[name] for name in names if name in stored})

    @property
    def excuse(self) -> Decision | None:
        """What lifts this flow's failure: a waiver, or the approval of a baseline that was its only fault."""
        return self.waiver or (self.approval if self.failed == [APPROVED_BASELINE] else None)

    @property
    def seeds_seen(self) -> list[int]:
        """Those whose gaps a finished flow has looked at."""
        return self.seeds[: max(self.looks, default=0)] if self.verdict else []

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
        pairs = max((len(each.details.get("seeds", ())) for each in counted if each.check == "parity"), default=0)
        return replace(
            self,
            verdict=report.verdict,
            stages=stages,
            failed=sorted({each.check for each in counted if each.status is Status.FAIL}),
            looks=[look for look in self.looks if look <= pairs],
            fp8_share=min(audits, default=0.0),
            serving_margins=margins_of(counted),
            reason=reason[:REASON_LENGTH],
        )
