"""What every form of the report says about a flow."""

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from fp8gate.validation.arms import BASELINE, Arm
from fp8gate.validation.findings import Finding, Report, Status, Verdict, worst
from fp8gate.validation.pairs import EVALUATIONS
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
    """A flow's report with what it takes to draw it. Any key of `report.extra` may be missing."""

    report: Report
    arms: Sequence[Arm] = ()
    trend: Sequence[PastFlow] = ()
    """Oldest first."""
    gemm_errors: Sequence[GemmErrors] = ()

    def get(self, path: str, default: Any = None) -> Any:
        """The value at a dotted path in the report's `extra`."""
        value: Any = self.report.extra
        for key in path.split("."):
            value = value.get(key) if isinstance(value, Mapping) else None
        return default if value is None else value

    @property
    def recipes(self) -> list[str]:
        """None where the serving stage ran alone, which has its own table."""
        return [] if list(self.get("config.stages", ())) == [SERVING] else list(self.get("config.recipes", ()))

    def is_emulated(self, recipe: str) -> bool:
        return recipe in self.get("setup.emulated", ())

    @property
    def gaps(self) -> list[Finding]:
        return [each for each in self.report.findings if each.check in EVALUATIONS and each.value is not None]

    @property
    def speeds(self) -> list[Finding]:
        return [each for each in self.report.findings if each.check == "speed" and each.value is not None]

    @property
    def source(self) -> str:
        if not (commit := self.get("commit")):
            return "no commit"
        branch = f" on {self.get('branch')}" if self.get("branch") else ""
        return f"commit {commit[:10]}{branch}{' with uncommitted changes' if self.get('dirty') else ''}"

    @property
    def scope(self) -> str:
        """What the verdict covers."""
        if not self.get("setup"):
            return ""
        size = f"{self.get('setup.parameters', 0) / 1e6:.3g}M parameters on {self.get('setup.hardware.name')}"
        size = size if self.get("setup.parameters") else "a model that was not seen"
        if not self.trained:
            return f"{' and '.join(self.get('config.stages', ()))} only, {size}"
        return f"margin {self.get('config.parity.margin', math.nan):g}%, {self.get('config.train.steps')} steps, {size}"

    @property
    def trained(self) -> bool:
        return bool(TRAINING_STAGES & set(self.get("config.stages", ())))

    @property
    def reason(self) -> str:
        """Why the verdict is what it is."""
        report = self.report
        if report.verdict is Verdict.ERROR:
            return report.errors[0]
        counted = [each for each in report.findings if counts(each)]
        if not counted:
            return "Nothing was judged."
        if report.verdict is not Verdict.PASS:
            culprit = next(each for each in counted if each.status is worst(counted))
            return f"{culprit.subject}: {culprit.message}"
        warned = sum(each.status is Status.WARN for each in counted)
        reason = f"All {len(counted)} required checks passed" + (f", {warned} with a warning." if warned else ".")
        if self.gaps:
            nearest = max(self.gaps, key=lambda each: bounds(each)[1])
            reason += f" Nearest to the margin is {nearest.subject}, with a gap of at most {bounds(nearest)[1]:+.2f}%."
        return reason

    @property
    def news(self) -> list[Finding]:
        """What did not simply pass and is not told by the table, worst first."""
        found = [
            each
            for each in self.report.findings
            if each.status is not Status.PASS and each.check != "stage" and not each.details.get("emulated")
        ]
        return sorted(found, key=lambda each: -list(Status).index(each.status))

    def row(self, recipe: str) -> list[Cell]:
        """A recipe's line under `COLUMNS`."""
        own = [each for each in self.report.findings if each.subject == recipe]
        shared = [each for each in self.report.findings if each.subject not in self.recipes]
        errors = [
            error for error in self.report.errors if recipe in error or not any(name in error for name in self.recipes)
        ]
        # The baseline's passes alone must not pass a recipe that was never judged.
        verdict = Report(own + shared if own else [], errors).verdict
        mark = "*" if self.is_emulated(recipe) else ""
        return [
            Cell(recipe),
            Cell(self.get("setup.backends", {}).get(recipe, "?") + mark),
            _stage(own, CONFORMANCE),
            self._gap(recipe) or _stage(own, CONVERGENCE),
            _stage(own, STABILITY),
            self._speed(recipe, mark) or _stage(own, THROUGHPUT),
            Cell(verdict.upper(), verdict),
        ]

    def _gap(self, recipe: str) -> Cell | None:
        """The evaluation that comes nearer to the margin."""
        if not (measured := [each for each in self.gaps if each.subject == recipe and "upper" in each.details]):
            return None
        shown = max(measured, key=lambda each: bounds(each)[1])
        return Cell(f"{interval(shown, '+.2f')} n={shown.details.get('runs')}", worst(measured))

    def _speed(self, recipe: str, mark: str) -> Cell | None:
        for each in self.speeds:
            if each.subject == recipe:
                return Cell(interval(each, ".2f", f"x{mark}"), None if mark else each.status)
        return None

    def untested(self) -> Iterator[str]:
        """What a reader might take the verdict to cover, and it does not."""
        if stages := [stage for stage in STAGES if stage not in self.get("config.stages", STAGES)]:
            yield f"Stages not asked for: {', '.join(stages)}."
        if recipes := [name for name in self.get("config.recipe", {}) if name not in self.get("config.recipes", ())]:
            yield f"Recipes not asked for: {', '.join(recipes)}."
        if emulated := self.get("setup.emulated"):
            yield f"FP8 hardware, for {', '.join(emulated)}: emulation tests neither its kernels nor its speed."
        if SERVING in self.get("config.stages", ()):
            yield "A server's own kernels: the serving stage casts exactly, and sums in FP32."
        if excluded := self.get("config.layers.exclude"):
            yield f"Layers that stay in BF16: {', '.join(excluded)}."
        for each in self.report.findings:
            if each.status is Status.SKIPPED:
                yield f"Skipped for {each.subject}: {each.message}."
            elif unseen := each.details.get("unseen"):
                yield f"Not seen by the probes in {each.subject}: {len(unseen)} GEMMs, such as {unseen[0]}."
        if self.get("config.engine.ranks") == 1:
            yield "Training on more than one rank."
        if self.get("dirty"):
            yield "The commit itself: the working tree had uncommitted changes."
        if lengths := [arm.request.steps for arm in self.arms if arm.request.precision != BASELINE]:
            yield f"Training beyond {max(lengths):,} steps. {SHORT_RUN}"
        elif self.trained:
            yield SHORT_RUN


def counts(finding: Finding) -> bool:
    """Whether the verdict depends on it."""
    return finding.required or finding.status is Status.FAIL


def bounds(finding: Finding) -> tuple[float, float]:
    """The value itself where there is no interval, and NaN for a bound that is not a number."""
    lower, upper = (finding.details.get(key, finding.value) for key in ("lower", "upper"))
    return (math.nan if lower is None else lower, math.nan if upper is None else upper)


def interval(finding: Finding, style: str, unit: str = "") -> str:
    lower, upper = bounds(finding)
    ends = f" [{lower:{style}}, {upper:{style}}]" if "upper" in finding.details else ""
    return f"{finding.value:{style}}{unit}{ends}"


def _stage(findings: Sequence[Finding], stage: str) -> Cell:
    counted = [each for each in findings if each.stage == stage and counts(each)]
    return Cell(worst(counted), worst(counted)) if counted else Cell("-")
