"""Is a cast that a library made the nearest one to its source, at the scales that the library chose?"""

import torch

from fp8gate.kernels.blocks import times_grid
from fp8gate.kernels.bounds import BF16_ROUNDING
from fp8gate.kernels.formats import decode, encode, format_of
from fp8gate.stages.training.probes.gemm_check import Operand

DIRECT = BF16_ROUNDING
"""Relative: a source may be rounded to BF16 on its way to the quantiser."""
DERIVED = 2 * BF16_ROUNDING
"""The same for a source that the probe works out again, such as a norm's output. It also holds of the source's RMS."""


def miscast(some: Operand, *, may_clip: bool, derived: bool = False) -> str | None:
    """What is wrong with the cast, if anything."""
    if some.cast is None or not some.source.isfinite().all():
        return None
    source, target = some.source.float(), format_of(some.cast.data)
    scale = some.cast.descale.reciprocal()
    scaled = times_grid(source, scale)
    within = scaled.clamp(-target.largest, target.largest)
    play = DIRECT * within.abs()
    if derived:
        play = DERIVED * (within.abs() + times_grid(torch.ones_like(source), scale) * source.square().mean().sqrt() / 4)
    allowed = (decode(encode(within, target.name), target.name) - within).abs() + 2 * play
    error = (decode(some.cast.data.view(torch.uint8), target.name) - (within if may_clip else scaled)).abs()
    wrong = int((~(error <= allowed)).sum())
    return f"{wrong} of {source.numel()} sampled values are not the nearest in {target.name}" if wrong else None
