"""Runs that died without logging a NaN loss. Hugging Face's `Trainer`, for one, logs such a loss as 0."""

import numpy as np
from numpy.typing import NDArray

from fp8gate.validation.curve import Curve, Steps
from fp8gate.validation.logs.log import Note

LEAST_DEAD_POINTS = 3
"""One batch can be all padding, and one FP16 step can overflow, in a healthy run."""
LEAST_SUDDEN_FALL = 0.05
"""A loss that really reaches 0, as on memorised data, passes through smaller values than this first."""
POINTS_BEFORE_FALL = 5


def find_hidden_nans(curve: Curve, broken_gradients: Steps) -> tuple[Steps, list[Note]]:
    """The steps whose loss stands for NaN. `broken_gradients` are the steps whose gradient norm is not finite."""

    def note(message: str) -> list[Note]:
        return [Note(f"{curve.metric} {message}", blocks=True, series=curve.metric)]

    steps, zero, broken = curve.steps, curve.values == 0, np.isin(curve.steps, broken_gradients)
    if len(both := steps[zero & broken]):
        return both, note(f"is 0 at step {both[0]}, where the gradient norm is not finite, so it stands for NaN")
    if (start := _last_stretch(broken & np.isfinite(curve.values))) is not None:
        return steps[start:], note(f"has no finite gradient norm from step {steps[start]} on, so the run is dead")
    if (start := _last_stretch(zero)) == 0:
        return steps, note("is 0 throughout: the run is dead, or this is the log of a rank that computes no loss")
    if start is not None and _is_sudden(curve, start):
        return steps[start:], note(f"drops to 0 at step {steps[start]} and stays there, which stands for NaN")
    for drop in np.flatnonzero(zero[1:] & ~zero[:-1]) + 1:
        if _is_sudden(curve, int(drop)):
            return steps[:0], note(f"drops to 0 at step {steps[drop]}, as trainers log a NaN or a skipped step")
    return steps[:0], []


def _last_stretch(marked: NDArray[np.bool_]) -> int | None:
    """The index from which every point is marked, if there are enough."""
    start = int(np.flatnonzero(~marked).max(initial=-1)) + 1
    return start if len(marked) - start >= LEAST_DEAD_POINTS else None


def _is_sudden(curve: Curve, start: int) -> bool:
    return bool(np.median(curve.values[max(0, start - POINTS_BEFORE_FALL) : start]) > LEAST_SUDDEN_FALL)
