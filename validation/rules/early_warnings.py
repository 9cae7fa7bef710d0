"""Early warnings: what moves inside a model before its loss does. They take readings one by one, in constant memory."""

import math
import statistics
from collections import deque
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from fp8gate.validation.curve import Curve
from fp8gate.validation.findings import Finding, Status
from fp8gate.validation.stage_names import STABILITY
from fp8gate.validation.wording import some

WATCH = "watch/"
"""Starts the name of a reading: `watch/LAYER/ROLE/QUANTITY`."""
READINGS = 5
"""A level is the median of so many in a row, so that one odd batch raises nothing."""
SETTLING_SHARE = 0.2
"""Of the run. Everything grows while the learning rate warms up, so later levels are held against the highest here."""
LAYERS_NAMED = 3


@dataclass(frozen=True)
class Rule:
    """A level warns when it is above `floor`, and above `growth` times its highest while the run settled."""

    check: str
    growth: float
    floor: float
    advice: str


RULES = {
    "amax": Rule("amax_growth", 8, 0, "look for an outlier there, or keep the layer in BF16 with layers.exclude"),
    "overshoot": Rule("stale_scales", 0, 2, "the scale is too large for the tensor; scale by the current amax"),
    "headroom": Rule("stale_scales", 0, 256, "the scale is too small for the tensor; shorten the recipe's history"),
    "saturation": Rule("rising_saturation", 2, 0.001, "give the recipe a margin, or scale by the current amax"),
    "underflow": Rule("rising_underflow", 2, 0.05, "use a recipe with finer blocks"),
    "outlier": Rule("swiglu_outliers", 4, 50, "use a recipe with finer blocks, or keep the layer in BF16"),
    "logit": Rule("attention_logits", 2, 100, "normalise the queries and keys, or lower the learning rate"),
}
"""By quantity. docs/measurements/features.md gives what healthy runs reach."""


@dataclass(frozen=True)
class Alarm:
    quantity: str
    layer: str
    role: str
    step: int
    level: float
    limit: float

    def __str__(self) -> str:
        where = f"{self.layer} {self.role} {self.quantity}"
        return f"{where} is {self.level:.3g} at step {self.step} (limit {self.limit:.3g})"


@dataclass
class _Series:
    recent: deque[float] = field(default_factory=lambda: deque(maxlen=READINGS))
    settled: float | None = None
    alarmed: bool = False


class EarlyWarnings:
    def __init__(self, steps: int) -> None:
        self.settles_at = SETTLING_SHARE * steps
        self.alarms: list[Alarm] = []
        """At most one for each series."""
        self.nearest: dict[str, Alarm] = {}
        """By quantity, the level that came nearest to its limit, or went furthest over."""
        self._series: dict[str, _Series] = {}

    def see(self, step: int, metrics: Mapping[str, float]) -> list[Alarm]:
        """Returns the new alarms. Other metrics than readings are passed over."""
        known = len(self.alarms)
        for name, value in metrics.items():
            if name.startswith(WATCH) and name.rpartition("/")[2] in RULES and not math.isnan(value):
                self._follow(step, name, value)
        return self.alarms[known:]

    def _follow(self, step: int, name: str, value: float) -> None:
        series = self._series.setdefault(name, _Series())
        series.recent.append(value)
        if len(series.recent) < READINGS:
            return
        layer, role, quantity = name.removeprefix(WATCH).rsplit("/", 2)
        level, rule = statistics.median(series.recent), RULES[quantity]
        # A tensor that has been all zero, as an idle expert's is, has not settled yet.
        if rule.growth and (step <= self.settles_at or series.settled is None or not (series.settled or rule.floor)):
            series.settled = max(series.settled or 0.0, level)
            return
        seen = Alarm(quantity, layer, role, step, level, max(rule.floor, rule.growth * (series.settled or 0.0)))
        nearest = self.nearest.setdefault(quantity, seen)
        if seen.level / seen.limit > nearest.level / nearest.limit:
            self.nearest[quantity] = seen
        if seen.level > seen.limit and not series.alarmed:
            series.alarmed = True
            self.alarms.append(seen)

    def findings(self, subject: str) -> list[Finding]:
        return [self._finding(check, subject) for check in dict.fromkeys(rule.check for rule in RULES.values())]

    def _finding(self, check: str, subject: str) -> Finding:
        quantities = [quantity for quantity, rule in RULES.items() if rule.check == check]
        if not (judged := [self.nearest[each] for each in quantities if each in self.nearest]):
            read = any(name.rpartition("/")[2] in quantities for name in self._series)
            why = "too few readings; lower stability.watch_interval" if read else "no readings in this model and recipe"
            message = f"not checked for {check.replace('_', ' ')}: {why}"
            return Finding(STABILITY, check, subject, Status.SKIPPED, message, required=False)
        shown = max(judged, key=lambda each: each.level / each.limit)
        status, message = Status.PASS, f"no warning; nearest its limit, {shown}"
        if alarms := [alarm for alarm in self.alarms if alarm.quantity in quantities]:
            shown, status, message = alarms[0], Status.WARN, str(alarms[0])
            if others := list(dict.fromkeys(alarm.layer for alarm in alarms if alarm.layer != shown.layer)):
                message += f"; later also in {some(others, LAYERS_NAMED)}"
            message += f"; {RULES[shown.quantity].advice}"
        details = {"layer": shown.layer, "part": shown.role, "step": shown.step}
        return Finding(STABILITY, check, subject, status, message, shown.level, shown.limit, details=details)


def replay(curves: Iterable[Curve], steps: int) -> EarlyWarnings:
    """What a finished run's readings raised."""
    warnings = EarlyWarnings(steps)
    for curve in curves:
        if curve.metric.startswith(WATCH):
            for step, value in zip(curve.steps.tolist(), curve.values.tolist(), strict=True):
                warnings.see(step, {curve.metric: value})
    warnings.alarms.sort(key=lambda alarm: (alarm.step, -alarm.level / alarm.limit))
    return warnings
