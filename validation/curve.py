"""One metric of one run."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]
Steps = NDArray[np.int64]
MOST_DECIMALS = 6


@dataclass(frozen=True, eq=False)
class Curve:
    """`steps` rise strictly. `values` may hold NaN or infinity, which mean that the run really produced them."""

    metric: str
    steps: Steps
    values: Floats


def resolution(values: Floats) -> float:
    """The unit of the last decimal that was logged, or 0 if the values were not rounded."""
    finite = values[np.isfinite(values)]
    return next((10.0**-d for d in range(1, MOST_DECIMALS + 1) if np.array_equal(finite.round(d), finite)), 0.0)
