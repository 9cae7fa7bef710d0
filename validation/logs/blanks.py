"""Telling padding from a real NaN in tables, where either may be saved as the other."""

import numpy as np

from fp8gate.validation.curve import Curve, Steps
from fp8gate.validation.logs.dead_runs import LEAST_DEAD_POINTS
from fp8gate.validation.logs.log import Note

LEAST_REGULAR_VALUES = 3
"""The fewest values that show a pattern."""


def without_filler(curve: Curve) -> Curve | None:
    """The curve without its NaNs, if they only fill the rows between evenly spaced values."""
    rows = np.flatnonzero(~np.isnan(curve.values))
    if len(rows) < LEAST_REGULAR_VALUES or len(rows) == len(curve.values):
        return None
    spaces = np.diff(rows)
    usual = int(np.median(spaces))
    regular = usual > 1 and (spaces[1:-1] == usual).all() and spaces.max() <= usual
    if regular and rows[0] <= usual and len(curve.values) - rows[-1] <= usual:
        return Curve(curve.metric, curve.steps[rows], curve.values[rows])
    return None


def note_holes(curve: Curve, blanks: Steps, excused: Steps) -> list[Note]:
    """Blanks are usual in a loss that is logged now and then, but suspect in one that is logged in every row.

    A blank before the first value, or at one of the `excused` steps, only warns.
    """
    holes = np.setdiff1d(blanks, curve.steps)
    if not len(holes):
        return []
    if 2 * len(holes) >= len(curve.steps) and (curve.steps < holes[0]).sum() < LEAST_REGULAR_VALUES:
        return []
    message = (
        f"{curve.metric} is blank in {len(holes)} of its rows, first at step {holes[0]}; "
        "pandas and some JSON writers save NaN that way"
    )
    suspect = np.setdiff1d(holes, excused)
    to_the_end = bool((suspect > curve.steps[-1]).sum() >= LEAST_DEAD_POINTS)
    return [Note(message, blocks=bool((suspect > curve.steps[0]).any()), series=curve.metric, early=to_the_end)]
