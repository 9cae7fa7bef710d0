"""Runs that died without logging a NaN loss. Hugging Face's `Trainer`, for one, logs such a loss as 0."""

import numpy as np
from numpy.typing import NDArray

from fp8gate.validation.curve import Curve, Steps, resolution
from fp8gate.validation.logs.log import Note

LEAST_DEAD_POINTS = 3
"""One batch can be all padding, and one FP16 step can overflow, in a healthy run."""
LEAST_SUDDEN_FALL = 0.05
"""A loss that really reaches 0, as on memorised data, passes through smaller values than this first."""
POINTS_BEFORE_FALL = 5
LARGEST_ZERO = 1e-6
"""A trainer that divides by a count plus an epsilon, or logs a decaying mean, prints such values for 0."""
LEAST_STILL_POINTS = 10
"""A rounded loss can repeat itself a few times by chance, and a few batches in a row can give no gradient."""
LEAST_MOVE_PERCENT = 0.5
"""A loss that moved by less from point to point may stand still only because it is rounded."""
ROUNDINGS_PER_MOVE = 4


def find_hidden_nans(curve: Curve, broken_gradients: Steps) -> tuple[Steps, list[Note]]:
    """The steps whose loss stands for NaN. `broken_gradients` are the steps without a usable gradient."""

    def note(message: str) -> list[Note]:
        return [Note(f"{curve.metric} {message}", blocks=True, series=curve.metric)]

    steps, zero, broken = curve.steps, np.abs(curve.values) <= LARGEST_ZERO, np.isin(curve.steps, broken_gradients)
    if len(both := steps[(curve.values == 0) & broken]):
        return both, note(f"is 0 at step {both[0]}, where there is no usable gradient, so it stands for NaN")
    if (start := _last_stretch(broken & np.isfinite(curve.values))) is not None:
        return steps[start:], note(f"has a gradient norm of 0, NaN or infinity from step {steps[start]} on: a dead run")
    if _last_stretch(curve.values == 0) == 0:
        return steps, note("is 0 throughout: the run is dead, or this is the log of a rank that computes no loss")
    if (start := _last_stretch(zero)) and _is_sudden(curve, start):
        return steps[start:], note(f"drops to 0 at step {steps[start]} and stays there, which stands for NaN")
    if start := _frozen_from(curve):
        return steps[start + 1 :], note(f"keeps the value of step {steps[start]} to the end, so the run is dead")
    for drop in np.flatnonzero(zero[1:] & ~zero[:-1]) + 1:
        if _is_sudden(curve, int(drop)):
            return steps[:0], note(f"drops to 0 at step {steps[drop]}, as trainers log a NaN or a skipped step")
    return steps[:0], []


def steps_without_gradient(norm: Curve) -> Steps:
    """Those with a norm that is not finite, and those after it has dropped to 0 for good, as when all underflows."""
    lost = ~np.isfinite(norm.values)
    if (start := _last_stretch(norm.values == 0, LEAST_STILL_POINTS)) and _is_sudden(norm, start):
        lost[start:] = True
    return norm.steps[lost]


def _frozen_from(curve: Curve) -> int | None:
    """The index from which a loss that went up and down with every batch has one value, to the last digit."""
    start = _last_stretch(curve.values == curve.values[-1], LEAST_STILL_POINTS)
    if start is None or start < LEAST_STILL_POINTS:
        return None
    before = curve.values[start - LEAST_STILL_POINTS : start]
    if not np.isfinite(before).all():
        return None
    moves = np.diff(before)
    least = max(abs(curve.values[-1]) * LEAST_MOVE_PERCENT / 100, ROUNDINGS_PER_MOVE * resolution(before))
    return start if moves.min() < 0 < moves.max() and np.median(np.abs(moves)) > least else None


def _last_stretch(marked: NDArray[np.bool_], least: int = LEAST_DEAD_POINTS) -> int | None:
    """The index from which every point is marked, if there are enough."""
    start = int(np.flatnonzero(~marked).max(initial=-1)) + 1
    return start if len(marked) - start >= least else None


def _is_sudden(curve: Curve, start: int) -> bool:
    return bool(np.median(curve.values[max(0, start - POINTS_BEFORE_FALL) : start]) > LEAST_SUDDEN_FALL)
