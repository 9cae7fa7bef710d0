"""One live GEMM, against the oracle for its recipe and against BF16."""

from dataclasses import dataclass

import torch
from torch import Tensor

from fp8gate.kernels.accumulators import Accumulation
from fp8gate.kernels.blocks import amax, block_of, times_grid
from fp8gate.kernels.bounds import BF16_ROUNDING, Agreement, measure
from fp8gate.kernels.formats import decode, encode, format_of
from fp8gate.kernels.quantise import Quantised, quantise
from fp8gate.kernels.recipes import Recipe

ROW_STRIDE = 8
"""Every eighth row of a result is checked, starting at another each time: that meets any tile of a tensor core."""
MOST_ROWS = 256
"""Of a large result; it keeps the FP64 products cheap on cards that are slow at them."""
BF16_ERROR = 1.5 * BF16_ROUNDING
"""Relative RMS. One rounding to BF16 gives 0.0017, a split sum up to twice that, and FP8 operands 0.02 or more."""
PART = 1 << 24
"""Elements widened to FP64 at once, so that a whole model's gradient is not."""
CLIPPED = 1.001
"""Times the format's largest value: more than the rounding of a scale can add."""
TIE = 2.0**-21
"""Relative. So near a tie, `x * scale` and `x / descale` may round to different codes, and both are right."""
CANCELLED = 0.25
"""A result this much smaller than its products would give with random signs is mostly rounding noise."""


@dataclass(frozen=True)
class Reading:
    error: float
    """Against BF16 operands: RMS error over RMS value."""
    gain: float
    """The result's projection on that of BF16 operands."""
    in_bf16: bool
    """Whether the result is what BF16 arithmetic gives."""
    agreement: Agreement | None
    """With the oracle; None for a layer that should run in BF16."""
    ranges: dict[str, float]
    """How the cast suited its operands, under keys such as `input/amax` and `gradient/underflow`."""
    telling: bool = True
    """False where the sample holds next to none of the signal, so that its error and gain mean nothing."""
    precision: str = "BF16"
    """Of a result that is `in_bf16`: `BF16`, `FP16` or `FP32`."""

    @property
    def conforms(self) -> bool:
        return self.agreement.ok if self.agreement else self.in_bf16


@dataclass(frozen=True, eq=False)
class Operand:
    """Some rows of a GEMM's operand, before and after the cast. There is no cast in BF16."""

    rows: slice
    source: Tensor
    cast: Quantised | None


def operand(x: Tensor, rows: slice, recipe: Recipe | None, role: str, scale: Tensor | None = None) -> Operand:
    """As the oracle casts it."""
    if recipe is None:
        return Operand(rows, x[rows], None)
    cast = quantise(x, recipe, role, scale)
    return Operand(rows, x[rows], cast if rows == slice(None) else rows_of(cast, rows))


def compare(
    result: Tensor, a: Operand, b: Operand, accumulation: Accumulation, bias: Tensor | None, *, rounded: bool
) -> Reading:
    """`result` and `bias` hold only what the operands' rows give.

    Unless `rounded`, a result that is finer than BF16 counts as `in_bf16` too.
    """
    left, right = a.source.bfloat16().double(), b.source.bfloat16().double()
    reference = left @ right.T if bias is None else left @ right.T + bias.bfloat16()
    error, gain = error_and_gain(result, reference)
    # Rounding errors add up like the products with random signs, however much of the true sum cancels.
    walk = left.square_().sum(0) @ right.square_().sum(0)
    size, noise, walk = torch.stack([reference.norm(), (result - reference).norm(), walk.sqrt()]).tolist()
    close = error <= BF16_ERROR or noise <= BF16_ERROR * walk
    precision = _precision_of(result) if close else "BF16"
    in_bf16, telling = close and (not rounded or precision == "BF16"), not size < CANCELLED * walk
    if a.cast is None or b.cast is None:
        return Reading(error, gain, in_bf16, None, {}, telling, precision)
    slack: Tensor | float = 0.0
    if bias is not None:
        # The bias and the sum are each rounded once more.
        slack, result = BF16_ROUNDING * (result.abs().double() + bias.abs()), result.double() - bias
    agreement = measure(result, a.cast, b.cast, accumulation, slack)
    if not agreement.ok and not in_bf16:
        a_values, b_values = (cast.dequantise(torch.float64).abs() for cast in (a.cast, b.cast))
        ties = tie_play(a.source, a.cast) @ b_values.T + a_values @ tie_play(b.source, b.cast).T
        if ties.any() and (lenient := measure(result, a.cast, b.cast, accumulation, slack + ties)).ok:
            agreement = lenient
    return Reading(error, gain, in_bf16, agreement, {}, telling, precision)


def tie_play(source: Tensor, cast: Quantised) -> Tensor:
    """How far apart two right casts of each element may be: one step beside a tie, and otherwise not at all."""
    name, descale = format_of(cast.data).name, cast.descale.double()
    scaled = times_grid(source.double(), descale.reciprocal())
    above, below = (decode(encode(scaled * (1 + side * TIE), name), name) for side in (1, -1))
    # Scaling by a power of two is exact, so there a tie has one right code.
    inexact = torch.where(torch.frexp(descale).mantissa == 0.5, 0.0, descale)
    return times_grid((above - below).abs().double(), inexact).nan_to_num(0.0, 0.0, 0.0)


def _precision_of(result: Tensor) -> str:
    """The narrowest format that holds every value."""
    if result.dtype != torch.float16 and torch.equal(result, result.bfloat16().to(result.dtype)):
        return "BF16"
    return "FP16" if torch.equal(result, result.half().to(result.dtype)) else "FP32"


def error_and_gain(value: Tensor, reference: Tensor) -> tuple[float, float]:
    """Relative RMS error, and the projection on the reference. Zero against zero agrees."""
    parts = zip(value.flatten().split(PART), reference.flatten().split(PART), strict=True)
    noise, along, energy = torch.stack([_sums(x.double(), y.double()) for x, y in parts]).sum(0).tolist()
    if not energy:
        return (float("inf") if noise else 0.0), 1.0
    return float((noise / energy) ** 0.5), along / energy


def _sums(value: Tensor, reference: Tensor) -> Tensor:
    difference = value - reference
    return torch.stack([difference @ difference, value @ reference, reference @ reference])


def sample(rows: int, turn: int, least_stride: int = ROW_STRIDE) -> slice:
    stride = 1 if rows < 4 * least_stride else max(least_stride, rows // MOST_ROWS)
    return slice(turn % stride, None, stride)


def rows_of(cast: Quantised, rows: slice) -> Quantised:
    side = block_of(cast.data, cast.descale)[0]
    grid = cast.descale.repeat_interleave(side, dim=0)[: len(cast.data)][rows] if side else cast.descale
    return Quantised(cast.data[rows], grid)


def ranges_of(role: str, x: Tensor, some: Operand) -> dict[str, float]:
    """How the cast suits `x`, judged by some of its rows. The scale reported is the least among their blocks."""
    if (cast := some.cast) is None:
        return {}
    source = some.source.float()
    values = {"amax": amax(x), "scale": cast.descale.reciprocal().min(), **losses_of(source, cast)}
    if role == "weight":
        values["cast_error"] = (cast.dequantise() - source).norm() / source.norm()
    return dict(zip((f"{role}/{key}" for key in values), torch.stack(list(values.values())).tolist(), strict=True))


def losses_of(source: Tensor, cast: Quantised) -> dict[str, Tensor]:
    """The shares of the values that the cast clipped, and that it turned to zero."""
    clipped = times_grid(source, cast.descale.reciprocal()).abs() > format_of(cast.data).largest * CLIPPED
    lost = ((cast.data.view(torch.uint8) & 0x7F) == 0) & (source != 0)
    return {"saturation": clipped.float().mean(), "underflow": lost.float().mean()}
