"""Whether floats have passed through FP8, under any scale and in blocks of any layout that runs along the rows."""

import torch
from torch import Tensor

RUN = 32
"""Values in a row that share a scale in every recipe."""
LEAST_CODES = 8
"""Fewer different magnitudes may lie on a grid by chance, as those of a new norm do."""


def run_around(tensor: Tensor, place: int) -> Tensor:
    """The aligned run that holds this element of the flat tensor, in FP64 on the host."""
    width = tensor.shape[-1] if tensor.ndim else 1
    row, column = divmod(place, width)
    return tensor.reshape(-1, width)[row, column - column % RUN :][:RUN].to("cpu", torch.float64, copy=True)


def codes_in(run: Tensor, tolerance: float) -> int | None:
    """How many different magnitudes of at most four significant bits give these values under one scale.

    None if no scale does, to within this relative tolerance.
    """
    sizes = run[run != 0].abs()
    if not len(sizes):
        return 0
    # The largest value's own code has one of eight mantissas.
    mantissas, exponents = torch.frexp(sizes / sizes.max() * torch.arange(8, 16, dtype=run.dtype)[:, None])
    nearest = (mantissas * 16).round() / 16
    fits = ((mantissas - nearest).abs() <= tolerance * nearest).all(1)
    return len(torch.ldexp(nearest, exponents)[fits][0].unique()) if fits.any() else None
