"""How far a correct GEMM may be from the exact product of its dequantised operands.

A worst-case bound on a narrow accumulator is about a hundred times its real error at long K, and would pass
almost anything. So each element first gets a bound that holds, in any order of summation, for errors of
mixed sign. An element beyond it gets a second look: the accumulator's bit-exact model is run on the same
products, and what the model loses on them is allowed too.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from fp8gate.kernels.accumulators import (
    FLOAT32_FRACTION_BITS,
    TENSOR_CORES,
    Accumulation,
    add_products,
    in_runs,
    values_and_leads,
)
from fp8gate.kernels.blocks import times_grid
from fp8gate.kernels.formats import format_of
from fp8gate.kernels.quantise import Quantised

BF16_ROUNDING = 2.0**-8
"""Relative: half a unit in BF16's last place, at its largest. It also limits the gain."""
FP32_ROUNDING = 2.0**-24
"""Relative: the same for FP32."""
FP32_WALK = 4.0
"""In roundings of the sum of magnitudes, per square root of K (Higham and Mary's probabilistic bound)."""
SCALING_ROUNDINGS = 8.0
"""In roundings of the sum of magnitudes: inverting, multiplying and applying two scales, twice over."""
NARROW_WALK = 3.0
"""In last places of the products' 2-norm, per square root of the run length: ten times the typical error."""
NARROW_DRIFT = 2.0
"""The same for the result, which the running sum approaches: three times the error if it stood there throughout."""
SPLIT_WALK = 3.0
"""In BF16 roundings of the products' 2-norm. cuBLAS may split a BF16 GEMM's K, and round each part's sum to BF16."""
GAIN_NOISE = 1 / 3
"""Share of an element's narrow bound that counts as its noise in the gain: about six standard deviations."""
ORDER_ALLOWANCE = 1.5
"""Times the model's own loss: room for a kernel that visits K in another order."""
FLUSHED = 2.0**-126
"""Absolute, per product: FP32's least normal value, under which hardware may flush to zero."""
MODELLED_PRODUCTS = 1 << 21
"""How many products the model is given at once; it bounds the memory of a second look."""
GAIN_SAMPLES = 256
"""Elements from which the accumulator's own gain is estimated: to about 0.03% at K = 32768."""


@dataclass(frozen=True, kw_only=True)
class Mismatch:
    at: tuple[int, int]
    got: float
    expected: float
    bound: float


@dataclass(frozen=True, kw_only=True)
class Agreement:
    """A GEMM's output against the exact product."""

    excess: float
    """The worst error as a multiple of its bound; infinite if a value is wrongly finite or wrongly not."""
    gain: float
    """The output's projection on the exact product: 1.02 is 2% too large."""
    gain_limit: float
    """How far from 1 the gain may be, on the side where it lies."""
    error: float
    """RMS error over RMS value."""
    wrong: int
    size: int
    first: Mismatch | None

    @property
    def biased(self) -> bool:
        return not abs(self.gain - 1) <= self.gain_limit

    @property
    def ok(self) -> bool:
        return self.excess <= 1 and not self.biased

    def describe(self) -> str:
        if self.ok:
            return f"worst error {self.excess:.2f} of its bound, gain {self.gain:.4f}"
        parts = []
        if self.biased:
            side = "large" if self.gain > 1 else "small"
            parts.append(f"{100 * abs(self.gain - 1):.3g}% too {side} (limit {100 * self.gain_limit:.2g}%)")
        if first := self.first:
            wrong = f"{self.wrong} of {self.size} values out of bounds"
            value = f"first at {list(first.at)}: {first.got:.6g} for {first.expected:.6g}"
            if math.isfinite(first.got - first.expected):
                wrong, value = f"{wrong} (RMS error {100 * self.error:.3g}%)", f"{value} (limit {first.bound:.2g} off)"
            parts.append(f"{wrong}, {value}")
        return "; ".join(parts)


@torch.no_grad()
def measure(
    output: Tensor, a: Quantised, b: Quantised, accumulation: Accumulation, slack: Tensor | float = 0.0
) -> Agreement:
    """Hold `output[M, N]`, rounded once to BF16 or to anything finer, to `a[M, K]` times `b[N, K]` transposed.

    Where the exact product is NaN or infinite, the output must be one of those too, and nowhere else.
    `slack` is an error that each element may have besides, such as that of adding a bias.
    """
    if a.data.shape[1] != b.data.shape[1] or output.shape != (a.data.shape[0], b.data.shape[0]):
        shapes = ", ".join(str(list(each.shape)) for each in (output, a.data, b.data))
        raise ValueError(f"measure takes output[M, N], a[M, K] and b[N, K]; got {shapes}")
    if output.numel() == 0:
        return Agreement(excess=0.0, gain=1.0, gain_limit=BF16_ROUNDING, error=0.0, wrong=0, size=0, first=None)
    got = output.detach().to(a.data.device, torch.float64).contiguous()
    left, right = a.dequantise(torch.float64), b.dequantise(torch.float64)
    exact = left @ right.T
    wide = _fp32_bound(exact, left, right) + slack
    narrow = _narrow_bound(exact, left, right, a, b, accumulation)
    bound = BF16_ROUNDING * exact.abs() + (1 + BF16_ROUNDING) * (wide + narrow)

    signal, error = exact, got - exact
    ratio = error.abs() / bound
    if not error.sum().isfinite():
        finite = error.isfinite()
        # A finite product may overflow BF16.
        may_overflow = got.isinf() & (got.sign() * exact + bound >= torch.finfo(torch.bfloat16).max)
        excused = may_overflow | (exact.isfinite() == got.isfinite())
        ratio = torch.where(finite, ratio, torch.where(excused, 0.0, math.inf).double())
        signal, error, wide, narrow = (torch.where(finite, each, 0.0) for each in (exact, error, wide, narrow))
    is_narrow = _last_place(accumulation) > 0 and not a.is_bf16
    if is_narrow and 1 < ratio.max().item() < math.inf:
        _look_again(ratio, bound, error, exact, a, b, accumulation)

    steady, random = signal * wide, signal * narrow
    sums = [signal.square().sum(), (signal * error).sum(), error.square().sum(), steady.abs().sum(), random.norm()]
    energy, along, noise, steady_sum, random_sum, excess = torch.stack([*sums, ratio.max()]).tolist()
    shift = along / energy if energy else 0.0
    limit = BF16_ROUNDING + ((steady_sum + GAIN_NOISE * random_sum) / energy if energy else 0.0)
    if is_narrow and abs(shift) > limit:
        limit += ORDER_ALLOWANCE * max(0.0, math.copysign(1, shift) * _modelled_shift(signal, a, b, accumulation))

    wrong, first = 0, None
    if not excess <= 1:
        places = (~(ratio <= 1)).nonzero()
        wrong, at = len(places), (int(places[0, 0]), int(places[0, 1]))
        first = Mismatch(at=at, got=got[at].item(), expected=exact[at].item(), bound=bound[at].item())
    relative = math.sqrt(noise / energy) if energy else math.inf if noise else 0.0
    return Agreement(
        excess=excess, gain=1 + shift, gain_limit=limit, error=relative, wrong=wrong, size=got.numel(), first=first
    )


@torch.no_grad()
def expected(a: Quantised, b: Quantised, accumulation: Accumulation) -> tuple[Tensor, Tensor]:
    """The exact product, and the error that `measure` allows each element on data of mixed sign."""
    left, right = a.dequantise(torch.float64), b.dequantise(torch.float64)
    exact = left @ right.T
    summing = _fp32_bound(exact, left, right) + _narrow_bound(exact, left, right, a, b, accumulation)
    return exact, BF16_ROUNDING * exact.abs() + (1 + BF16_ROUNDING) * summing


def modelled(a: Quantised, b: Quantised, rows: Tensor, columns: Tensor, accumulation: Accumulation) -> Tensor:
    """Elements `[rows[i], columns[i]]` of the product as the accumulator's model gives them, in float64.

    Scales are applied, and promoted sums added, without rounding.
    """
    length = accumulation.run_length(a.data.shape[1])
    (a_values, a_leads, a_descales), (b_values, b_leads, b_descales) = _rows(a, rows), _rows(b, columns)
    descales = in_runs(a_descales * b_descales, length)
    # Tensor cores add codes. A run that spans several scales is taken relative to its largest.
    outer = descales.abs().amax(-1)
    inner = torch.where(outer[..., None] > 0, descales / outer[..., None], 0.0)
    products, leads = in_runs(a_values * b_values, length) * inner, in_runs(a_leads * b_leads, length) * inner.abs()
    return (add_products(products, leads, torch.zeros_like(outer), accumulation.model) * outer).sum(-1)


def modelled_mm(a: Quantised, b: Quantised, accumulation: Accumulation) -> Tensor:
    """The whole product `[M, N]` as `modelled` gives it. It is slow: every product is formed on its own."""
    (m, k), n = a.data.shape, b.data.shape[0]
    batches = torch.arange(m * n, device=a.data.device).split(max(1, MODELLED_PRODUCTS // max(k, 1)))
    return torch.cat([modelled(a, b, batch // n, batch % n, accumulation) for batch in batches]).view(m, n)


def _rows(operand: Quantised, rows: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Values, leads and descales of each element of these rows."""
    descales = times_grid(torch.ones_like(operand.data, dtype=torch.float32), operand.descale.float())
    distinct, repeat = rows.unique(return_inverse=True)
    values, leads = values_and_leads(operand.data.view(torch.uint8)[distinct].view(operand.data.dtype))
    return values[repeat], leads[repeat], descales[rows].double()


def _last_place(accumulation: Accumulation) -> float:
    """Relative, of an accumulator narrower than FP32; otherwise 0."""
    core = TENSOR_CORES.get(accumulation.model)
    return 2.0**-core.sum_bits if core and core.sum_bits < FLOAT32_FRACTION_BITS else 0.0


def _fp32_bound(exact: Tensor, left: Tensor, right: Tensor) -> Tensor:
    """Roundings that cancel in part, and K of them that all lean one way as the sum grows."""
    k = left.shape[1]
    walk = (FP32_WALK * math.sqrt(k) + SCALING_ROUNDINGS) * (left.abs() @ right.abs().T)
    return FP32_ROUNDING * (walk + k * exact.abs()) + FLUSHED * max(k, 1)


def _narrow_bound(
    exact: Tensor, left: Tensor, right: Tensor, a: Quantised, b: Quantised, accumulation: Accumulation
) -> Tensor:
    """Each product of a run loses up to one last place of the running sum, or of the largest product beside it."""
    if a.is_bf16 != b.is_bf16:
        raise ValueError("a GEMM takes two FP8 operands or two in BF16; widen the one that was cast")
    if a.is_bf16 and accumulation.model != "fp32":
        # Tensor cores add BF16 products in FP32, whatever they do to FP8.
        return BF16_ROUNDING * (SPLIT_WALK * (left.square() @ right.square().T).sqrt() + exact.abs())
    if not (last_place := _last_place(accumulation)):
        return torch.zeros_like(exact)
    k = max(left.shape[1], 1)
    length = accumulation.run_length(k)
    norm = (_as_aligned(left, a).square() @ _as_aligned(right, b).square().T).sqrt()
    return last_place * math.sqrt(length) * (NARROW_WALK * norm + NARROW_DRIFT * math.sqrt(length / k) * exact.abs())


def _as_aligned(values: Tensor, operand: Quantised) -> Tensor:
    """Magnitudes, a subnormal counting as the least normal value because its exponent is that."""
    least_normal = operand.descale.double().abs() * 2.0 ** format_of(operand.data).least_normal_exponent
    return torch.maximum(values.abs(), times_grid((values != 0).double(), least_normal))


def _look_again(
    ratio: Tensor, bound: Tensor, error: Tensor, exact: Tensor, a: Quantised, b: Quantised, accumulation: Accumulation
) -> None:
    """Widen `bound` and lower `ratio` in place, worst elements first, until some are confirmed wrong."""
    suspects = (ratio > 1).nonzero()
    suspects = suspects[ratio[suspects[:, 0], suspects[:, 1]].argsort(descending=True)]
    for batch in suspects.split(max(1, MODELLED_PRODUCTS // max(a.data.shape[1], 1))):
        rows, columns = batch.unbind(1)
        lost = modelled(a, b, rows, columns, accumulation) - exact[rows, columns]
        bound[rows, columns] += ORDER_ALLOWANCE * lost.abs()
        ratio[rows, columns] = error[rows, columns].abs() / bound[rows, columns]
        if ratio[rows, columns].max() > 1:
            return


def _modelled_shift(exact: Tensor, a: Quantised, b: Quantised, accumulation: Accumulation) -> float:
    """The model's gain minus 1, from elements drawn evenly by their share of the output's energy."""
    # On the CPU, because a GPU's running sum is refused when torch is asked for deterministic algorithms.
    energy = exact.flatten().square().cpu().cumsum(0)
    marks = (torch.arange(GAIN_SAMPLES, dtype=torch.float64, device="cpu") + 0.5) / GAIN_SAMPLES * energy[-1]
    drawn = torch.searchsorted(energy, marks).to(exact.device)
    rows, columns = drawn // exact.shape[1], drawn % exact.shape[1]
    return (modelled(a, b, rows, columns, accumulation) / exact[rows, columns]).mean().item() - 1
