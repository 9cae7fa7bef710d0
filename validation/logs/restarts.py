"""From points in the order they were logged to a curve whose steps rise."""

from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from fp8gate.validation.curve import Curve, Floats, Steps
from fp8gate.validation.logs.log import Note
from fp8gate.validation.rules.detectors import divergence

LEAST_ATTEMPT_POINTS = 5
"""Shorter stretches of rising steps come from ranks that print out of turn, not from restarts."""


def settle(name: str, steps: Steps, values: Floats) -> tuple[Curve, list[Note]]:
    """A restart replaces everything from its first step on. Exact repeats, as from several ranks, count once."""
    if (np.diff(steps) > 0).all():
        return Curve(name, steps, values), []
    order = np.argsort(steps, kind="stable")
    repeated = np.diff(steps[order]) == 0
    if np.array_equal(values[order][:-1][repeated], values[order][1:][repeated], equal_nan=True):
        first = order[np.append(True, ~repeated)]
        return Curve(name, steps[first], values[first]), []
    lowest_later = np.minimum.accumulate(steps[::-1])[::-1]
    kept = np.append(steps[:-1] < lowest_later[1:], True)
    curve = Curve(name, steps[kept], values[kept])
    if doubt := _doubt(steps, values, kept):
        return curve, [Note(f"{name} {doubt}", blocks=True, series=name)]
    message = f"{name} repeats steps from {steps[~kept].min()} on, as after a restart; the later values are used"
    return curve, [Note(message, series=name)]


def _doubt(steps: Steps, values: Floats, kept: NDArray[np.bool_]) -> str | None:
    """What the replaced points would hide."""
    broken = ~kept & ~np.isfinite(values)
    if broken.any():
        return f"was not finite at step {steps[broken][0]}, before that step was logged again"
    starts = np.flatnonzero(np.diff(steps) < 0) + 1
    for start, stop in pairwise([0, *starts]):
        if stop - start < LEAST_ATTEMPT_POINTS:
            continue
        if (step := divergence(Curve("", steps[start:stop], values[start:stop]))) is not None:
            return f"diverged at step {step}, before a restart"
    if len(starts) and steps[starts].min() <= steps[0] and steps[~kept].max() >= steps[-1]:
        return "starts over from its first step, as if the log held several runs or counted steps per epoch"
    return None
