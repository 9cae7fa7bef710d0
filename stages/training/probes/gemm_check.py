"""One live GEMM, against the oracle for its recipe and against BF16."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from fp8gate.kernels.accumulators import Accumulation
from fp8gate.kernels.backends import Backend
from fp8gate.kernels.blocks import amax, block_of, times_grid
from fp8gate.kernels.bounds import BF16_ROUNDING, Agreement, measure
from fp8gate.kernels.formats import format_of
from fp8gate.kernels.quantise import Quantised, quantise
from fp8gate.kernels.recipes import Recipe
from fp8gate.stages.training.probes.capture import Call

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


@dataclass(frozen=True, eq=False)
class Gemm:
    """`result = a @ b.T`, with the operands as they were before any cast."""

    name: str
    result: Tensor
    a: Tensor
    a_role: str
    b: Tensor
    b_role: str
    bias: Tensor | None = None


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

    @property
    def conforms(self) -> bool:
        return self.agreement.ok if self.agreement else self.in_bf16


def gemms_of(call: Call, weight: Tensor, bias: Tensor | None, dweight: Tensor | None) -> Iterator[Gemm]:
    if call.y is not None:
        yield Gemm("fprop", call.y, call.x, "input", weight, "weight", bias)
    if call.dy is not None and call.dx is not None:
        yield Gemm("dgrad", call.dx, call.dy, "gradient", weight.T, "weight")
    if call.dy is not None and dweight is not None:
        yield Gemm("wgrad", dweight, call.dy.T, "gradient", call.x.T, "input")


@dataclass(frozen=True, eq=False)
class Operand:
    """Some rows of a GEMM's operand, before and after the cast. There is no cast in BF16."""

    rows: slice
    source: Tensor
    cast: Quantised | None


@torch.no_grad()
def read(
    gemm: Gemm, backend: Backend | None, scales: Mapping[str, Tensor], turn: int, *, rounded: bool = True
) -> Reading:
    """`scales` are those of delayed scaling. Successive turns sample other rows.

    Unless `rounded`, a result that is finer than BF16 counts as BF16 too.
    """
    recipe = backend.recipe if backend else None
    a = operand(gemm.a, sample(len(gemm.a), turn), recipe, gemm.a_role, scales.get(gemm.a_role))
    b = operand(gemm.b, slice(None), recipe, gemm.b_role, scales.get(gemm.b_role))
    accumulation = backend.accumulation(gemm.name) if backend else Accumulation()
    reading = compare(gemm.result[a.rows], a, b, accumulation, gemm.bias, rounded=rounded)
    if a.cast and gemm.name != "wgrad":
        reading.ranges.update(ranges_of(gemm.a_role, gemm.a, a))
    if b.cast and gemm.name == "fprop":
        some = sample(len(gemm.b), turn)
        reading.ranges.update(ranges_of(gemm.b_role, gemm.b, Operand(some, gemm.b[some], rows_of(b.cast, some))))
    return reading


def operand(x: Tensor, rows: slice, recipe: Recipe | None, role: str, scale: Tensor | None = None) -> Operand:
    """As the oracle casts it."""
    if recipe is None:
        return Operand(rows, x[rows], None)
    cast = quantise(x, recipe, role, scale)
    return Operand(rows, x[rows], cast if rows == slice(None) else rows_of(cast, rows))


def compare(
    result: Tensor, a: Operand, b: Operand, accumulation: Accumulation, bias: Tensor | None, *, rounded: bool
) -> Reading:
    """`result` and `bias` hold only what the operands' rows give."""
    reference = a.source.bfloat16().float() @ b.source.bfloat16().float().T
    if bias is not None:
        reference += bias.bfloat16()
    error, gain = error_and_gain(result, reference)
    in_bf16 = error <= BF16_ERROR and (not rounded or torch.equal(result, result.bfloat16().to(result.dtype)))
    if a.cast is None or b.cast is None:
        return Reading(error, gain, in_bf16, None, {})
    slack: Tensor | float = 0.0
    if bias is not None:
        # The bias and the sum are each rounded once more.
        slack, result = BF16_ROUNDING * (result.abs().double() + bias.abs()), result.double() - bias
    return Reading(error, gain, in_bf16, measure(result, a.cast, b.cast, accumulation, slack), {})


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
    source, scale = some.source.float(), cast.descale.reciprocal()
    clipped = times_grid(source, scale).abs() > format_of(cast.data).largest * CLIPPED
    lost = ((cast.data.view(torch.uint8) & 0x7F) == 0) & (source != 0)
    values = {
        "amax": amax(x),
        "scale": scale.min(),
        "saturation": clipped.float().mean(),
        "underflow": lost.float().mean(),
    }
    if role == "weight":
        values["cast_error"] = (cast.dequantise() - source).norm() / source.norm()
    return dict(zip((f"{role}/{key}" for key in values), torch.stack(list(values.values())).tolist(), strict=True))
