"""Bit-exact models of how tensor cores add FP8 products, in plain torch on any device."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import pad

from fp8gate.kernels.formats import decode, format_of

FLOAT32_FRACTION_BITS = 23
FLOAT64_EXPONENT_BITS = 0x7FF << 52
FLOAT64_LEAST_NORMAL = 2.0**-1022


@dataclass(frozen=True, kw_only=True)
class TensorCore:
    group: int
    """Products that are aligned to one exponent and added to the running sum at once."""
    aligned_bits: int
    """Fraction bits that each of them keeps below that exponent."""
    sum_bits: int
    """Fraction bits of the running sum."""


TENSOR_CORES = {
    "hopper": TensorCore(group=32, aligned_bits=13, sum_bits=13),
    "ada": TensorCore(group=16, aligned_bits=13, sum_bits=13),
}
MODELS = ("fp32", *TENSOR_CORES)


@dataclass(frozen=True)
class Accumulation:
    """How a GEMM declares that it adds its products."""

    model: str = "fp32"
    promote_every: int | None = None
    """Products after which the tensor cores' sum is moved to an FP32 one. None is never."""

    def __post_init__(self) -> None:
        if self.model not in MODELS:
            raise ValueError(f"unknown accumulator {self.model!r}; choose from {', '.join(MODELS)}")
        if self.promote_every is not None and self.promote_every < 1:
            raise ValueError(f"the promotion interval must be at least 1, got {self.promote_every}")

    def __str__(self) -> str:
        if self.model == "fp32":
            return "fp32"
        return f"{self.model}, " + (f"promoted every {self.promote_every}" if self.promote_every else "never promoted")

    def run_length(self, k: int) -> int:
        """How many of `k` products share one tensor-core sum."""
        return max(1, min(self.promote_every or k, k))


def dot(a: Tensor, b: Tensor, c: Tensor, model: str, promote_every: int | None = None) -> Tensor:
    """Row-wise dot products of FP8 `a[n, K]` and `b[n, K]` added to float32 `c[n]`, as the tensor cores do it.

    With `promote_every`, each run of that many products starts from zero and is then added to `c` in FP32.
    NaN and infinity propagate as in IEEE arithmetic. `fp32` adds one product at a time, rounding to nearest.
    """
    accumulation = Accumulation(model, promote_every)
    if a.ndim != 2 or a.shape != b.shape or c.shape != a.shape[:1]:
        shapes = ", ".join(str(list(each.shape)) for each in (a, b, c))
        raise ValueError(f"dot takes a[n, K], b[n, K] and c[n]; got {shapes}")
    if c.dtype != torch.float32:
        raise ValueError(f"dot takes a float32 c, got {c.dtype}")
    (a_values, a_leads), (b_values, b_leads) = values_and_leads(a), values_and_leads(b)
    products, leads = a_values * b_values, a_leads * b_leads
    if promote_every is None:
        return add_products(products, leads, c.double(), model).float()
    length = accumulation.run_length(a.shape[1])
    products, leads = in_runs(products, length), in_runs(leads, length)
    total = c.clone()
    for run in add_products(products, leads, products.new_zeros(products.shape[:2]), model).float().unbind(1):
        total += run
    return total


def values_and_leads(data: Tensor) -> tuple[Tensor, Tensor]:
    """FP8 data as float64, and 2^exponent of each: the least normal for a subnormal, and 0 for zero."""
    source = format_of(data)
    values = decode(data.view(torch.uint8), source.name).double()
    leads = _lead(values).clamp_(min=2.0**source.least_normal_exponent)
    return values, torch.where(values.isfinite() & (values != 0), leads, 0.0)


def in_runs(x: Tensor, length: int) -> Tensor:
    """`[..., K]` as `[..., runs, length]`, the last run filled with zeros."""
    runs = -(-x.shape[-1] // length)
    return pad(x, (0, runs * length - x.shape[-1])).reshape(*x.shape[:-1], runs, length)


def add_products(products: Tensor, leads: Tensor, start: Tensor, model: str) -> Tensor:
    """Add float64 `products[..., K]` to `start[...]` without promotion. `leads` are 2^exponent of each product."""
    total = start
    if model == "fp32":
        for product in products.unbind(-1):
            total = (total + product).float().double()
        return total
    core = TENSOR_CORES[model]
    largest = in_runs(leads, core.group).amax(-1)
    for group, lead in zip(in_runs(products, core.group).unbind(-2), largest.unbind(-1), strict=True):
        unit = _unit(torch.maximum(lead, total.abs()), core.aligned_bits)
        total = ((group / unit[..., None]).trunc_().sum(-1) + (total / unit).trunc_()) * unit
        unit = _unit(total, core.sum_bits)
        total = (total / unit).trunc_() * unit
    ieee = products.sum(-1) + start
    return torch.where(ieee.isfinite(), total, ieee)


def _lead(x: Tensor) -> Tensor:
    """The magnitude of float64 values, rounded down to a power of two."""
    return (x.view(torch.int64) & FLOAT64_EXPONENT_BITS).view(torch.float64)


def _unit(x: Tensor, fraction_bits: int) -> Tensor:
    """The last place of a number of this size that keeps so many bits."""
    return (_lead(x) * 2.0**-fraction_bits).clamp_(min=FLOAT64_LEAST_NORMAL)
