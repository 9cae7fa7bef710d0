"""Bit-exact models of how tensor cores add FP8 products, in plain torch on any device."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import pad

from fp8gate.kernels.formats import decode, format_of

FLOAT32_FRACTION_BITS = 23
FLOAT64_EXPONENT_BITS = 0x7FF << 52
FLOAT64_LEAST_NORMAL = 2.0**-1022
CDNA3_ADDER_BITS = 31
"""Fraction bits of CDNA3's sum before it is rounded to FP32."""


@dataclass(frozen=True, kw_only=True)
class TensorCore:
    group: int
    """Products that are aligned to one exponent and added to the running sum at once."""
    aligned_bits: int
    """Fraction bits that each of them keeps below that exponent."""
    sum_bits: int
    """Fraction bits of the running sum."""
    checked_on_hardware: bool
    """If false, the model is known to equal the `mmasim` simulator only."""


TENSOR_CORES = {
    "hopper": TensorCore(group=32, aligned_bits=13, sum_bits=13, checked_on_hardware=True),
    "ada": TensorCore(group=16, aligned_bits=13, sum_bits=13, checked_on_hardware=True),
    "blackwell": TensorCore(group=32, aligned_bits=25, sum_bits=23, checked_on_hardware=False),
    "cdna3": TensorCore(group=16, aligned_bits=24, sum_bits=23, checked_on_hardware=False),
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
        label = "" if TENSOR_CORES[self.model].checked_on_hardware else " (model not checked on hardware)"
        promotion = f"promoted every {self.promote_every}" if self.promote_every else "never promoted"
        return f"{self.model}{label}, {promotion}"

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
    add_group = _add_group_cdna3 if model == "cdna3" else _add_group_nvidia
    groups, group_leads = (in_runs(each, core.group).unbind(-2) for each in (products, leads))
    for group, lead in zip(groups, group_leads, strict=True):
        total = add_group(total, group, lead, core)
    ieee = products.sum(-1) + start
    return torch.where(ieee.isfinite(), total, ieee)


def _add_group_nvidia(total: Tensor, products: Tensor, leads: Tensor, core: TensorCore) -> Tensor:
    """The products and the running sum are aligned to the largest of them. Every step truncates toward zero."""
    unit = _unit(torch.maximum(leads.amax(-1), total.abs()), core.aligned_bits)
    total = _truncated_sum(products, unit) + _truncate(total, unit)
    return _truncate(total, _unit(total, core.sum_bits))


def _add_group_cdna3(total: Tensor, products: Tensor, leads: Tensor, core: TensorCore) -> Tensor:
    """Even and odd products are summed apart. Later alignments round down, and only the last step to nearest."""
    lead = leads.amax(-1)
    halves = (_truncated_sum(products[..., i::2], _unit(leads[..., i::2].amax(-1), core.aligned_bits)) for i in (0, 1))
    even, odd = (_floor(half, _unit(lead, core.aligned_bits)) for half in halves)
    lead = torch.maximum(lead, total.abs())
    unit = _unit(lead, core.aligned_bits)
    kept = torch.where(total.abs() < unit / 2, 0.0, _floor(total, unit))
    total = kept + _floor(even + odd, _unit(lead, CDNA3_ADDER_BITS + 1))
    return _floor(total, _unit(total, CDNA3_ADDER_BITS)).float().double()


def _truncated_sum(products: Tensor, unit: Tensor) -> Tensor:
    return (products / unit[..., None]).trunc_().sum(-1) * unit


def _truncate(x: Tensor, unit: Tensor) -> Tensor:
    return (x / unit).trunc_() * unit


def _floor(x: Tensor, unit: Tensor) -> Tensor:
    return (x / unit).floor_() * unit


def _lead(x: Tensor) -> Tensor:
    """The magnitude of float64 values, rounded down to a power of two."""
    return (x.view(torch.int64) & FLOAT64_EXPONENT_BITS).view(torch.float64)


def _unit(x: Tensor, fraction_bits: int) -> Tensor:
    """The last place of a number of this size that keeps so many bits."""
    return (_lead(x) * 2.0**-fraction_bits).clamp_(min=FLOAT64_LEAST_NORMAL)
