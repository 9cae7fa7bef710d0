"""What every form of the report says about a flow."""

import functools
import math
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass

from fp8gate.validation.arms import BASELINE, Arm
from fp8gate.validation.findings import Finding, Report, Status, Verdict, worst
from fp8gate.validation.pairs import EVALUATIONS
from fp8gate.validation.report.flow_facts import FlowFacts
from fp8gate.validation.rules.change import CHANGE
from fp8gate.validation.rules.net_speed import NET_SPEED
from fp8gate.validation.stage_names import (
    CONFORMANCE,
    CONVERGENCE,
    SERVING,
    STABILITY,
    STAGES,
    THROUGHPUT,
    TRAINING_STAGES,
)

COLUMNS = ("recipe", "backend", CONFORMANCE, "loss gap, % [99% bounds]", STABILITY, "speed-up", "verdict")
EMULATED = "* Emulated: the timings say nothing about FP8 hardware, and never gate."
NO_EVIDENCE = "no evidence: the gate does not count this flow"
SHORT_RUN = "A short run cannot exclude a failure that needs hundreds of billions of tokens."


@dataclass(frozen=True, kw_only=True)
class PastFlow:
    """One point of the trend. Gaps and speed-ups are by recipe."""

    commit: str | None
    dirty: bool
    time: float
    """Seconds since 1970."""
    verdict: str
    gaps: dict[str, float]
    speedups: dict[str, float]
    emulated: Collection[str] = ()
    alike: bool = True
    """Whether it had the model size, steps and hardware of the flow being reported."""


@dataclass(frozen=True)
class GemmErrors:
    """A model's relative RMS error by K, and the GEMMs that declare this accumulation."""

    accumulation: str
    users: tuple[str, ...]
    errors: dict[int, float]


@dataclass(frozen=True)
class Cell:
    text: str
    status: str | None = None


@dataclass(frozen=True, eq=False)
class Outcome:
    """A flow's report with what it takes to draw it."""

    report: Report
    arms: Sequence[Arm] = ()
    trend: Sequence[PastFlow] = ()
    """Oldest first."""
    gemm_errors: Sequence[GemmErrors] = ()

    @functools.cached_property
    def facts(self) -> FlowFacts:
        return FlowFacts.of(self.report)

    @property
    def recipes(self) -> list[str]:
        """None where the serving stage ran alone, which has its own table."""
        return [] if self.facts.stages == [SERVING] else self.facts.recipes

    def is_emulated(self, recipe: str) -> bool:
        return recipe in self.facts.emulated

    @property
    def gaps(self) -> list[Finding]:
        return [each for each in self.report.findings if each.check in EVALUATIONS and each.value is not None]

    @property
    def timed(self) -> str:
        """A sentence on the step behind the speed-ups, unless it is the model's own, uncompiled."""
        timed = next((each.details["timed"] for each in self.speeds if each.details.get("timed")), None)
        return f"The speed-ups are of this step: {timed}." if timed else ""

    @property
    def speeds(self) -> list[Finding]:
        return [each for each in self.report.findings if each.check == "speed" and each.value is not None]

    @property
    def source(self) -> str:
        if not (commit := self.facts.commit):
            return "no commit"
        branch = f" on {self.facts.branch}" if self.facts.branch else ""
        return f"commit {commit[:10]}{branch}{' with uncommitted changes' if self.facts.dirty else ''}"

    @property
    def scope(self) -> str:
        """What the verdict covers."""
        return "; ".join(filter(None, (self._scale, NO_EVIDENCE * self.facts.no_evidence)))

    @property
    def _scale(self) -> str:
        if not (setup := self.facts.setup):
            return ""
        parameters = setup.get("parameters", 0)
        size = f"{parameters / 1e6:.3g}M parameters on {setup.get('hardware', {}).get('name')}"
        size = size if parameters else "a model that was not seen"
        if not self.trained:
            return f"{' and '.join(self.facts.stages)} only, {size}"
        return f"margin {self.facts.margin or math.nan:g}%, {self.facts.steps} steps, {size}"

    @property
    def trained(self) -> bool:
        return bool(TRAINING_STAGES & set(self.facts.stages))

    @property
    def reason(self) -> str:
        """Why the verdict is what it is."""
        report = self.report
        counted = [each for each in report.findings if each.counts]
        if report.verdict is not Verdict.PASS:
            return report.reason or "Nothing was judged."
        warned = sum(each.status is Status.WARN for each in counted)
        reason = f"All {len(counted)} required checks passed" + (f", {warned} with a warning." if warned else ".")
        if self.gaps:
            nearest = max(self.gaps, key=lambda each: bounds(each)[1])
            reason += f" Nearest to the margin is {nearest.subject}, with a gap of at most {bounds(nearest)[1]:+.2f}%."
        return reason

    @property
    def news(self) -> list[Finding]:
        """What did not simply pass or was asked for specially, and is not told by the table, worst first."""
        found = [
            each
            for each in self.report.findings
            if (each.status is not Status.PASS or each.check == NET_SPEED)
            and each.check != "stage"
            and not each.details.get("emulated")
        ]
        return sorted(found, key=lambda each: -list(Status).index(each.status))

    @property
    def changes(self) -> list[Finding]:
        """Each recipe against its nearest judged ancestor, those that got worse first."""
        found = [each for each in self.report.findings if each.check == CHANGE]
        return sorted(found, key=lambda each: each.status is Status.PASS)

    def culprit(self, recipe: str | None = None) -> Finding | None:
        """The first failure that blames a layer in `details["layer"]`, or else the first rise that does."""
        blaming = (*(each for each in self.news if each.status is Status.FAIL), *self.changes)
        return next((each for each in blaming if each.details.get("layer") and recipe in (None, each.subject)), None)

    def row(self, recipe: str) -> list[Cell]:
        """A recipe's line under `COLUMNS`."""
        own = [each for each in self.report.findings if each.subject == recipe]
        shared = [each for each in self.report.findings if each.subject not in self.recipes]
        # The baseline's passes alone must not pass a recipe that was never judged.
        verdict = Report(own + shared if own else [], self.report.errors_of(recipe)).verdict
        mark = "*" if self.is_emulated(recipe) else ""
        return [
            Cell(recipe),
            Cell(self.facts.setup.get("backends", {}).get(recipe, "?") + mark),
            _stage(own, CONFORMANCE),
            self._gap(recipe) or _stage(own, CONVERGENCE),
            _stage(own, STABILITY),
            self._speed(recipe, mark) or _stage(own, THROUGHPUT),
            Cell(verdict.upper(), verdict),
        ]

    def gap_of(self, recipe: str) -> Finding | None:
        """The evaluation that comes nearer to the margin."""
        measured = (each for each in self.gaps if each.subject == recipe and "upper" in each.details)
        return max(measured, key=lambda each: bounds(each)[1], default=None)

    def _gap(self, recipe: str) -> Cell | None:
        if not (shown := self.gap_of(recipe)):
            return None
        measured = [each for each in self.gaps if each.subject == recipe and "upper" in each.details]
        return Cell(f"{interval(shown, '+.2f')} n={shown.details.get('runs')}", worst(measured))

    def _speed(self, recipe: str, mark: str) -> Cell | None:
        for each in self.speeds:
            if each.subject == recipe:
                return Cell(interval(each, ".2f", f"x{mark}"), None if mark else each.status)
        return None

    def untested(self) -> Iterator[str]:
        """What a reader might take the verdict to cover, and it does not."""
        if stages := [stage for stage in STAGES if stage not in (self.facts.stages or STAGES)]:
            yield f"Stages not asked for: {', '.join(stages)}."
        if recipes := [name for name in self.facts.config.get("recipe", {}) if name not in self.facts.recipes]:
            yield f"Recipes not asked for: {', '.join(recipes)}."
        if emulated := self.facts.emulated:
            yield f"FP8 hardware, for {', '.join(emulated)}: emulation tests neither its kernels nor its speed."
        if SERVING in self.facts.stages:
            yield "A server's own kernels: the serving stage casts exactly, and sums in FP32."
        layers = self.facts.config.get("layers", {})
        ends = [f"the {end} {n} blocks" for end in ("first", "last") if (n := layers.get(f"{end}_blocks_in_bf16"))]
        if excluded := [*layers.get("exclude", ()), *ends]:
            yield f"Layers that stay in BF16: {', '.join(excluded)}."
        for each in self.report.findings:
            if each.status is Status.SKIPPED:
                yield f"Skipped for {each.subject}: {each.message}."
            elif unseen := each.details.get("unseen"):
                yield f"Not seen by the probes in {each.subject}: {len(unseen)} GEMMs, such as {unseen[0]}."
        if self.facts.config.get("engine", {}).get("ranks") == 1:
            yield "Training on more than one rank."
        if self.facts.dirty:
            yield "The commit itself: the working tree had uncommitted changes."
        if lengths := [arm.request.steps for arm in self.arms if arm.request.precision != BASELINE]:
            yield f"Training beyond {max(lengths):,} steps. {SHORT_RUN}"
        elif self.trained:
            yield SHORT_RUN


def bounds(finding: Finding) -> tuple[float, float]:
    """The value itself where there is no interval, and NaN for a bound that is not a number."""
    lower, upper = (finding.details.get(key, finding.value) for key in ("lower", "upper"))
    return (math.nan if lower is None else lower, math.nan if upper is None else upper)


def interval(finding: Finding, style: str, unit: str = "") -> str:
    lower, upper = bounds(finding)
    ends = f" [{lower:{style}}, {upper:{style}}]" if "upper" in finding.details else ""
    return f"{finding.value:{style}}{unit}{ends}"


def _stage(findings: Sequence[Finding], stage: str) -> Cell:
    counted = [each for each in findings if each.stage == stage and each.counts]
    return Cell(worst(counted), worst(counted)) if counted else Cell("-")
