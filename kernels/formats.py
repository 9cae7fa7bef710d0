"""The four FP8 formats, and E8M0 for MX scales."""

import functools
import math
from dataclasses import dataclass

import torch
from torch import Tensor

E8M0_BIAS = 127
E8M0_NAN = 0xFF


@dataclass(frozen=True)
class Format:
    name: str
    dtype: torch.dtype
    mantissa_bits: int
    bias: int
    largest: float

    @property
    def has_infinity(self) -> bool:
        return self.name == "e5m2"

    @property
    def least_normal_exponent(self) -> int:
        return 1 - self.bias

    @property
    def smallest(self) -> float:
        """The least positive value, a subnormal."""
        return math.ldexp(1.0, self.least_normal_exponent - self.mantissa_bits)


FORMATS = {
    each.name: each
    for each in (
        Format("e4m3", torch.float8_e4m3fn, mantissa_bits=3, bias=7, largest=448.0),
        Format("e5m2", torch.float8_e5m2, mantissa_bits=2, bias=15, largest=57344.0),
        Format("e4m3fnuz", torch.float8_e4m3fnuz, mantissa_bits=3, bias=8, largest=240.0),
        Format("e5m2fnuz", torch.float8_e5m2fnuz, mantissa_bits=2, bias=16, largest=57344.0),
    )
}


def format_named(name: str) -> Format:
    if name not in FORMATS:
        raise ValueError(f"unknown FP8 format {name!r}; choose from {', '.join(FORMATS)}")
    return FORMATS[name]


def format_of(tensor: Tensor) -> Format:
    for each in FORMATS.values():
        if each.dtype == tensor.dtype:
            return each
    raise ValueError(f"expected a tensor of an FP8 dtype, got {tensor.dtype}")


def encode(x: Tensor, name: str) -> Tensor:
    """Round a float tensor to nearest, ties to even, and return `uint8` codes.

    Finite values saturate and NaN stays NaN. Infinity stays so in `e5m2` and becomes NaN in the rest.
    Negative zero is kept in the OCP formats and becomes zero in FNUZ.
    """
    target = format_named(name)
    if not x.is_floating_point():
        raise ValueError(f"encode takes a float tensor, got {x.dtype}")
    x = _narrow_to_odd(x.detach()) if x.dtype == torch.float64 else x.detach().float()
    # torch versions disagree on overflow, so the cast is never shown any.
    clamped = x.clamp(-target.largest, target.largest)
    if is_surely_finite(x):
        return clamped.to(target.dtype).view(torch.uint8)
    infinity = x if target.has_infinity else math.nan
    return torch.where(x.isinf(), infinity, clamped).to(target.dtype).view(torch.uint8)


def decode(codes: Tensor, name: str) -> Tensor:
    """The exact float32 values of `uint8` codes."""
    source = format_named(name)
    if codes.dtype != torch.uint8:
        raise ValueError(f"decode takes uint8 codes, got {codes.dtype}")
    if not codes.is_cpu:
        return codes.view(source.dtype).float()
    # On a CPU, torch's own cast is several times slower than FP16's, and than a table.
    if name == "e5m2":
        return (codes.short() << 8).view(torch.float16).float()
    if codes.ndim == 2 and not codes.is_contiguous() and codes.T.is_contiguous():
        return decode(codes.T, name).T
    return _values(source).index_select(0, codes.reshape(-1).int()).view(codes.shape)


def is_surely_finite(x: Tensor) -> bool:
    """A quick look that spares a CPU the slow handling of infinities. A GPU would have to wait for it."""
    return x.is_cpu and math.isfinite(x.sum().item())


def encode_e8m0(x: Tensor) -> Tensor:
    """The codes of powers of two from 2^-127 to 2^127. Any other value becomes NaN: round it first."""
    fraction, exponent = torch.frexp(x.double())
    code = exponent - 1 + E8M0_BIAS
    return torch.where((fraction == 0.5) & (code >= 0) & (code < E8M0_NAN), code, E8M0_NAN).to(torch.uint8)


def decode_e8m0(codes: Tensor) -> Tensor:
    """2^(code - 127) as float32; 0xFF is NaN, and there is no zero."""
    subnormal = 1 << 22
    bits = (codes.int() << 23).clamp(min=subnormal)
    return torch.where(codes == E8M0_NAN, math.nan, bits.view(torch.float32))


@functools.cache
def _values(source: Format) -> Tensor:
    return torch.arange(256, dtype=torch.uint8, device="cpu").view(source.dtype).float()


def _narrow_to_odd(x: Tensor) -> Tensor:
    """Float64 to float32 such that rounding again gives what rounding once would."""
    nearest = x.float()
    toward_zero = nearest.view(torch.int32) - (nearest.abs() > x.abs()).int()
    return (toward_zero | (nearest != x).int()).view(torch.float32)
