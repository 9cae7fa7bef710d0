"""One metric of one run."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]
Steps = NDArray[np.int64]


@dataclass(frozen=True, eq=False)
class Curve:
    """`steps` rise strictly. `values` may hold NaN or infinity, which mean that the run really produced them."""

    metric: str
    steps: Steps
    values: Floats
