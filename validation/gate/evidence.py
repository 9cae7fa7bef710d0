"""What the gate knows of one flow: what it judged, at what size, what it found, and what people decided of it."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import asdict, dataclass, field, fields, replace
from typing import Any, Self, TypeVar

from fp8gate.validation.attestation import ACCEPTED
from fp8gate.validation.errors import CannotJudge
from fp8gate.validation.findings import Finding, Report, Status, Verdict, worst
from fp8gate.validation.rules.serving import margins_of
from fp8gate.validation.stage_names import CONVERGENCE, SERVING

T = TypeVar("T")

EVIDENCE_SCHEMA = 1
DECISION_SCHEMA = 1
REASON_LENGTH = 600
ACCEPTED_NAMED = 5
DECISIONS = ("waiver", "approval")
APPROVED_BASELINE = "approved_baseline"
"""The check of a baseline against the approved one."""
PROGRESS = ((CONVERGENCE, "progress"), (SERVING, "baseline"))
"""The stages and checks whose value is how much the BF16 model has learnt, in percent."""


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
    """A default is the value that a policy trusts least, or None for what an earlier release did not record."""

    profile: str
    commit: str | None = None
    tree: str | None = None
    dirty: bool = True
    ignored_code: str | None = None
    """A file that ran although git ignores it, if that is what made the tree dirty."""
    folder: str | None = None
    """The one that was judged, from the repository's root."""
    config_file: str | None = None
    model: str | None = None
    """In words."""
    passed_over: str | None = None
    """What the folder's own config gives to be judged, such as "model", if the flow judged a built-in in its place."""
    attested: bool = False
    """Whether fp8gate saw the runs come from this tree and run in FP8."""
    margin: float | None = None
    least_progress: float = 0.0
    """As asked for. The flow passes only if its baseline's held-out loss falls by this many percent."""
    progress: float | None = None
    """As measured."""
    held_out_tokens: int | None = None
    held_out_examples: int | None = None
    """Set in place of the tokens where an example is not a run of them."""
    fp8_step_share: float | None = None
    """Of a whole run's steps, those after the BF16 warm-up."""
    probes: int | None = None
    """The FP8 steps of a whole run that were probed."""
    altered: dict[str, list[str]] = field(default_factory=dict)
    """By recipe that bears a standard name, the fields in which it is not the standard one."""
    steps: int = 0
    long_steps: int = 0
    pairs: int = 0
    """At the first look."""
    forks: list[float] = field(default_factory=list)
    """The shares of the steps at which parity forked; empty if it was judged on whole runs."""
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
    failing: list[str] = field(default_factory=list)
    """The subjects of those checks."""
    recipe_stages: dict[str, dict[str, str]] = field(default_factory=dict)
    """`stages` for each recipe alone, with the baseline's findings. A recipe that an error concerns has none."""
    baseline_losses: list[float] = field(default_factory=list)
    """Held out, at the last step, in the order of `seeds`."""
    fp8_share: float = 0.0
    """Of the GEMM FLOPs, the least over the recipes."""
    fp8_shares: dict[str, float] = field(default_factory=dict)
    accepted: list[str] = field(default_factory=list)
    """Some of the places that went unchecked because the commit's settings accept them."""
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
    def design(self) -> str:
        return "forks" if self.forks else "whole"

    def forks_after(self, latest: Sequence[float]) -> bool:
        return any(own > most for own, most in zip(self.forks, latest, strict=False))

    @property
    def seeds_seen(self) -> list[int]:
        """Those whose gaps a finished flow has looked at."""
        return self.seeds[: max(self.looks, default=0)] if self.verdict else []

    def is_for(self, folder: str | None) -> bool:
        """Evidence that names no folder is for the whole tree."""
        return None in (self.folder, folder) or self.folder == folder

    def about(self, recipes: Collection[str]) -> Self:
        """The flow as if it had judged these recipes only. With none, it stays whole."""
        if not recipes:
            return self

        def kept(by_recipe: Mapping[str, T]) -> dict[str, T]:
            return {name: value for name, value in by_recipe.items() if name in recipes}

        backends, results, shares = kept(self.backends), kept(self.recipe_stages), kept(self.fp8_shares)
        flow = replace(
            self,
            backends=backends,
            emulated=[name for name in self.emulated if name in recipes],
            altered=kept(self.altered),
            trials=kept(self.trials),
            fp8_shares=shares,
            fp8_share=min(shares.values(), default=0.0 if self.fp8_shares else self.fp8_share),
        )
        if not results or results.keys() != backends.keys():
            return flow
        shared = [stage for stage in self.stages if all(stage in each for each in results.values())]
        order = list(Status).index
        stages = {stage: max((Status(each[stage]) for each in results.values()), key=order) for stage in shared}
        of_another = self.verdict == Verdict.ERROR or self.reason.partition(":")[0] in self.backends.keys() - backends
        return replace(
            flow,
            verdict=Verdict.INCONCLUSIVE if self.verdict == Verdict.ERROR else self.verdict,
            stages=dict(stages),
            reason="see its report" if of_another else self.reason,
        )

    def concluded(self, report: Report) -> Self:
        """The same flow, finished with this report."""
        counted = [each for each in report.findings if each.counts]
        failures = [each for each in counted if each.status is Status.FAIL]
        shares: dict[str, float] = {}
        for each in counted:
            if each.check == "audit" and each.subject in self.backends:
                shares[each.subject] = min(round(each.value or 0.0, 6), shares.get(each.subject, 1.0))
        progress = [each.value for each in counted if (each.stage, each.check) in PROGRESS and each.value is not None]
        pairs = max((len(each.details.get("seeds", ())) for each in counted if each.check == "parity"), default=0)
        accepted = [each for each in counted if each.check == ACCEPTED]
        return replace(
            self,
            verdict=report.verdict,
            stages=_stages(counted),
            recipe_stages={
                name: self._stages_of(name, counted) for name in self.backends if not report.errors_of(name)
            },
            failed=sorted({each.check for each in failures}),
            failing=sorted({each.subject for each in failures}),
            looks=[look for look in self.looks if look <= pairs],
            progress=min(progress, default=None),
            fp8_share=min(shares.values(), default=0.0),
            fp8_shares=shares,
            accepted=sorted({name for each in accepted for name in each.details["places"]})[:ACCEPTED_NAMED],
            serving_margins=margins_of(counted),
            reason=report.reason[:REASON_LENGTH],
        )

    def _stages_of(self, recipe: str, findings: Sequence[Finding]) -> dict[str, str]:
        """The baseline's findings alone pass no stage for a recipe. A served checkpoint's stand for every recipe."""
        own = [each for each in findings if each.subject == recipe or each.subject not in self.backends]
        reached = {each.stage for each in own if each.subject == recipe or each.stage == SERVING}
        return _stages([each for each in own if each.stage in reached])


def judged(model: str, folder: str | None, config_file: str | None) -> str:
    """What a flow judged, in words."""
    place = "the top folder" if folder == "." else f"the folder {folder}"
    return f"{model}, in {place}, with {config_file or 'no config file'}"


def _stages(findings: Sequence[Finding]) -> dict[str, str]:
    return {each.stage: worst(other for other in findings if other.stage == each.stage) for each in findings}
