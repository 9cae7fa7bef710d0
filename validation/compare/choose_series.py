"""Which series of several logs to judge, and on which steps."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from itertools import combinations

import numpy as np

from fp8gate.validation.curve import Curve, Steps, resolution
from fp8gate.validation.errors import CannotJudge
from fp8gate.validation.logs import Log, names
from fp8gate.validation.logs.log import listing

LEAST_COVERAGE = 0.75
"""The share of the longest run that the judged step must reach. Public runs that stop at a target reach 0.85."""
FLOAT32_ERROR = 2.0**-23
"""Relative. TensorBoard stores in float32 what other logs print in full."""


@dataclass(frozen=True, eq=False)
class Series:
    """The same quantity in every run."""

    whole: list[Curve]
    shared: list[Curve]
    """The same curves, on the steps that all of them have."""
    held_out: bool

    @property
    def steps(self) -> Steps:
        return self.shared[0].steps

    @property
    def label(self) -> str:
        return " / ".join(dict.fromkeys(curve.metric for curve in self.whole))


@dataclass(frozen=True, eq=False)
class SeriesChoice:
    judged: Series
    others: list[Series]
    """Further losses that every run has, watched for stability."""
    caveat: str | None = None
    """Why a held-out loss that the logs have is not the one judged."""


def choose(logs: Sequence[Log], metric: str | None) -> SeriesChoice:
    """The named series; else the held-out loss, unless it is missing from a run or ends long before training does."""
    trainings = [log.training() for log in logs]
    training = gather(logs, trainings)
    if metric is not None:
        named = gather(logs, [log.curve(metric) for log in logs])
        assert named is not None
        return SeriesChoice(named, [training] if training and training.whole != named.whole else [])
    held_outs = [log.held_out() for log in logs]
    held_out = gather(logs, held_outs)
    if held_out and not training:
        return SeriesChoice(held_out, [])
    if held_out and training:
        if _reaches(held_out, training):
            return SeriesChoice(held_out, [training])
        return SeriesChoice(training, [held_out], f"{held_out.label} is not logged at a late step that all runs share")
    lacking = next(log for log, curve in zip(logs, held_outs, strict=True) if curve is None)
    if training:
        return SeriesChoice(training, [], f"{lacking.name} has no held-out loss" if any(held_outs) else None)
    other = next(log for log, curve in zip(logs, trainings, strict=True) if curve is None)
    if other is lacking:
        raise CannotJudge(f"{other.name}: no series stands out as the loss; {other.contents()}; name one with --metric")
    raise CannotJudge(f"the runs share no loss: {lacking.name} has no held-out loss, and {other.name} no training loss")


def coverage(step: int, curves: Sequence[Curve]) -> float:
    """How far `step` lies between the first and the last step of any of the curves."""
    first, last = min(int(curve.steps[0]) for curve in curves), max(int(curve.steps[-1]) for curve in curves)
    return (step - first) / (last - first) if last > first else 1.0


def refuse_repeats(logs: Sequence[Log], choice: SeriesChoice) -> None:
    """A copy adds no evidence but shrinks the noise. It may be shorter, or rounded by another format."""
    watched = [series for series in (choice.judged, *choice.others) if len(series.steps)]
    units = [[resolution(curve.values) for curve in series.whole] for series in watched]

    def same(series: Series, unit: float, one: int, other: int, steps: slice) -> bool:
        left, right = series.shared[one].values[steps], series.shared[other].values[steps]
        return bool((np.abs(left - right) <= unit / 2 + FLOAT32_ERROR * np.abs(left)).all())

    for one, other in combinations(range(len(logs)), 2):
        if all(
            same(series, max(unit[one], unit[other]), one, other, steps)
            for steps in (slice(-1, None), slice(None))
            for series, unit in zip(watched, units, strict=True)
        ):
            raise CannotJudge(
                f"the same run is given twice: {logs[one].name} and {logs[other].name} have the same "
                f"{choice.judged.label} at every shared step; give each run once, and check that FP8 was really on"
            )


def _reaches(held_out: Series, training: Series) -> bool:
    if not len(held_out.steps) or not len(training.steps):
        return len(held_out.steps) > 0
    return coverage(int(held_out.steps[-1]), training.shared) >= LEAST_COVERAGE


def gather(logs: Sequence[Log], found: Sequence[Curve | None]) -> Series | None:
    """One curve of each log as a series, or None if a log has none."""
    curves = [curve for curve in found if curve is not None]
    if len(curves) < len(logs):
        return None
    axes = {log.axes[curve.metric]: log.name for log, curve in zip(logs, curves, strict=True)}
    if len(axes) > 1:
        counts = " and ".join(f"{name} by {axis}" for axis, name in axes.items())
        raise CannotJudge(f"the runs count progress differently: {counts}")
    if len({(_qualifiers(curve.metric, log)) for log, curve in zip(logs, curves, strict=True)}) > 1:
        metrics = listing(dict.fromkeys(curve.metric for curve in curves))
        raise CannotJudge(f"the runs log different losses, {metrics}; name one that all have with --metric")
    steps = reduce(lambda a, b: np.intersect1d(a, b, assume_unique=True), (curve.steps for curve in curves))
    shared = [Curve(curve.metric, steps, curve.values[np.searchsorted(curve.steps, steps)]) for curve in curves]
    return Series(curves, shared, logs[0].losses.get(curves[0].metric, names.is_held_out(curves[0].metric)))


def _qualifiers(metric: str, log: Log) -> frozenset[str]:
    """The words that make a loss another quantity, such as a data set's name or a unit."""
    words = frozenset(names.words(metric))
    if metric in log.losses and not names.is_loss(metric):
        return frozenset()
    return words - names.FILLER_WORDS - (names.HELD_OUT_WORDS - {"test"}) - (names.LOSS_WORDS - {"bpb"})
