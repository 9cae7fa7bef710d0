"""Did every run get to its end? One that crashed or was cut short says nothing about the steps that it missed."""

from collections.abc import Iterator, Sequence

import numpy as np

from fp8gate.validation.compare.choose_series import LEAST_COVERAGE, Series, coverage
from fp8gate.validation.curve import Curve
from fp8gate.validation.findings import Finding, Status
from fp8gate.validation.logs import Log

RECENT_POINTS = 6
"""The points at a curve's end that tell how often it is logged."""


def losses_of(log: Log, curve: Curve) -> list[Curve]:
    """The curve, and the log's other losses on the same axis."""
    axis = log.axes[curve.metric]
    return [curve, *(log.curves[name] for name in log.losses if name != curve.metric and log.axes.get(name) == axis)]


def end_of(curves: Sequence[Curve]) -> int:
    return max(int(curve.steps[-1]) for curve in curves)


def stops_before(curves: Sequence[Curve], goal: int) -> bool:
    """Whether a run that went on to `goal` would have logged more."""
    return end_of(curves) + _interval(curves) <= goal


def cut_short(log: Log, curve: Curve, *, as_long_as_a_sound_run: bool = False) -> str | None:
    """Why the log itself shows that its run did not get to its end."""
    if log.finished or log.at_target:
        return None
    curves = losses_of(log, curve)
    end, planned = end_of(curves), log.planned if log.axes[curve.metric] == "step" else None
    # A total below the last step counts something else, such as the batches of an epoch.
    planned = planned if planned is not None and planned >= end else None
    if planned is not None and stops_before(curves, planned - _counts_from_zero(log)):
        return f"stops at step {end} of {planned}"
    # Trainers often crash while shutting down.
    whole = as_long_as_a_sound_run if planned is None else end >= planned - _counts_from_zero(log)
    sign = next((note.message for note in log.notes if note.early), None)
    return None if whole or sign is None else f"may have ended early: {sign}"


def judge(logs: Sequence[Log], judged: Series, subject: str) -> list[Finding]:
    """Inconclusive unless all runs are whole and equally long, or stopped at a target by design."""
    step, axis = int(judged.steps[-1]), logs[0].axes[judged.whole[0].metric]
    runs = [losses_of(log, curve) for log, curve in zip(logs, judged.whole, strict=True)]
    share = coverage(step, [curve for curves in runs for curve in curves])

    def finding(status: Status, cause: str, cure: str = "") -> list[Finding]:
        message = f"{cause}; judged at {axis} {step}, the last that all runs share{cure}"
        return [Finding("logs", "length", subject, status, message, share, LEAST_COVERAGE)]

    if short := list(_short_runs(logs, judged, runs)):
        cause = short[0] + f", and {len(short) - 1} more of the runs are short too" * (len(short) > 1)
        return finding(Status.INCONCLUSIVE, cause, f"; finish the runs, or pass --until {step} if that is meant")
    ends = list(map(end_of, runs))
    if min(ends) < max(ends):
        cause = f"the runs differ in length, from {min(ends)} ({logs[ends.index(min(ends))].name}) to {max(ends)}"
    elif share < LEAST_COVERAGE or end_of(judged.whole) > step:
        cause = f"the runs go on to {ends[0]}, but not all log {judged.label} there"
    else:
        return []
    if share < LEAST_COVERAGE:
        return finding(
            Status.INCONCLUSIVE, cause, f", only {share:.0%} of the way; pass --until {step} if that is meant"
        )
    return finding(Status.WARN, cause)


def longest(judged: Series) -> list[bool]:
    """Which runs have the judged series as far as any."""
    furthest = max(judged.whole, key=lambda curve: curve.steps[-1])
    return [not _is_shorter([curve], [furthest]) for curve in judged.whole]


def _short_runs(logs: Sequence[Log], judged: Series, runs: Sequence[Sequence[Curve]]) -> Iterator[str]:
    furthest = max(runs, key=end_of)
    sound = [end_of(run) for log, run in zip(logs, runs, strict=True) if not any(note.early for note in log.notes)]
    for log, run, reaches in zip(logs, runs, longest(judged), strict=True):
        if cause := cut_short(log, run[0], as_long_as_a_sound_run=bool(sound) and end_of(run) >= max(sound)):
            yield f"{log.name} {cause}"
        elif log.at_target:
            continue
        elif _is_shorter(run, furthest):
            yield f"{log.name} stops at {end_of(run)} while others go on to {end_of(furthest)}"
        elif not reaches:
            yield f"{log.name} has no {run[0].metric} after {run[0].steps[-1]}, as others do"


def _is_shorter(run: Sequence[Curve], other: Sequence[Curve]) -> bool:
    """Ends may differ only because the runs log at other intervals, or because one counts from 0."""
    offset = min(curve.steps[0] for curve in other) - min(curve.steps[0] for curve in run) == 1
    goal = end_of(other) - int(offset)
    alike = _interval(run) == _interval(other)
    return end_of(run) < goal if alike else stops_before(run, goal)


def _interval(curves: Sequence[Curve]) -> int:
    """Of the curve that is logged most often."""
    steps = max((curve.steps for curve in curves), key=len)[-RECENT_POINTS:]
    return int(np.diff(steps).max()) if len(steps) > 1 else max(1, int(steps[0]))


def _counts_from_zero(log: Log) -> int:
    """1 if the last of N steps may be called N - 1. A run that was resumed does not show how it counts."""
    training = [curve for name, curve in log.curves.items() if log.losses.get(name) is False]
    return int(any(curve.steps[0] == 0 or (curve.steps[0] > 1 and _interval([curve]) == 1) for curve in training))
