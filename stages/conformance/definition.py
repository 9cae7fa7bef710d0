"""What a recipe means, written plainly and apart from the quantisers that it judges.

Codes come from their bit fields, rounding is a search among them, and scales are worked out in NumPy.
"""

import functools
import math
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fp8gate.kernels.formats import FORMATS
from fp8gate.kernels.quantise import Quantised
from fp8gate.kernels.recipes import Recipe

Floats = NDArray[np.float32]

FIELDS = {"e4m3": (3, 7), "e5m2": (2, 15), "e4m3fnuz": (3, 8), "e5m2fnuz": (2, 16)}
"""Mantissa bits and exponent bias."""
SIGN = 0x80
E5M2_INFINITY = 0x7C
MX_EXPONENTS = np.arange(-127, 128)
TIE_DISTANCE = 2.0**-19
"""Relative: 16 FP32 last places, more than any order of computing and applying a scale can move a value."""


def code_value(code: int, name: str) -> float:
    bits, bias = FIELDS[name]
    sign = -1.0 if code & SIGN else 1.0
    exponent, mantissa = divmod(code & ~SIGN, 1 << bits)
    if (name.endswith("fnuz") and code == SIGN) or (name == "e4m3" and code & ~SIGN == 0x7F):
        return math.nan
    if name == "e5m2" and exponent == 31:
        return math.nan if mantissa else sign * math.inf
    leading = 1 << bits if exponent else 0
    return sign * math.ldexp(leading + mantissa, max(exponent, 1) - bias - bits)


@functools.cache
def code_values(name: str) -> Floats:
    return np.array([code_value(code, name) for code in range(256)], dtype=np.float32)


def magnitudes(name: str) -> Floats:
    """Zero and the finite positive values, rising. Each one's index is its code."""
    positive = code_values(name)[:SIGN]
    return positive[np.isfinite(positive)]


def ties(name: str) -> Floats:
    values = magnitudes(name)
    return (values[:-1] + values[1:]) / np.float32(2)


def largest(name: str) -> float:
    return float(magnitudes(name)[-1])


def nearest_codes(x: Floats, name: str) -> NDArray[np.uint8]:
    """Nearest, ties to the even code. Finite values saturate; infinity stays so in `e5m2` and is NaN in the rest."""
    size, between = np.abs(x), np.append(ties(name), np.float32(np.nan))
    below = np.searchsorted(between[:-1], size).astype(np.uint8)
    codes = below + ((between[below] == size) & (below % 2 == 1))
    fnuz = name.endswith("fnuz")
    codes[~np.isfinite(x)] = SIGN if fnuz else 0x7F
    if name == "e5m2":
        codes[np.isinf(x)] = E5M2_INFINITY
    negative = np.signbit(x) & (codes != 0) if fnuz else np.signbit(x)
    signed: NDArray[np.uint8] = codes | (negative * np.uint8(SIGN))
    return signed


@functools.cache
def _codes_by_upper_bits(name: str) -> NDArray[np.uint8]:
    return nearest_codes((np.arange(1 << 16, dtype=np.uint32) << 16).view(np.float32), name)


def _looked_up(x: Floats, name: str) -> NDArray[np.uint8]:
    """`nearest_codes`, several times faster. Rounding needs no more of the lower 16 bits than whether any is set."""
    bits = np.ascontiguousarray(x).view(np.uint32)
    codes: NDArray[np.uint8] = _codes_by_upper_bits(name).take((bits >> 16) | ((bits & 0xFFFF) != 0))
    return codes


def block_amaxes(x: Floats, block: tuple[int, int]) -> Floats:
    grid = np.abs(x)
    for axis in (1, 0):
        if block[axis] != 1:
            grid = np.maximum.reduceat(grid, np.arange(0, x.shape[axis], block[axis] or x.shape[axis]), axis=axis)
    return grid


def spread(grid: NDArray[Any], block: tuple[int, int], shape: tuple[int, ...]) -> NDArray[Any]:
    """The entry of each element's block."""
    for axis in (0, 1):
        if block[axis] > 1:
            grid = grid.take(np.arange(shape[axis]) // block[axis], axis=axis)
    return np.broadcast_to(grid, shape)


@np.errstate(all="ignore")
def scales(amaxes: Floats, recipe: Recipe, role: str) -> Floats:
    name = recipe.format(role)
    amaxes = np.maximum(amaxes, np.float32(recipe.amax_floor))
    if recipe.scale_rule.startswith("mx_"):
        scale = np.ldexp(1.0, -_mx_exponents(amaxes.astype(np.float64), name, recipe.scale_rule))
        return np.where(np.isfinite(amaxes), scale, 1).astype(np.float32)
    scale = np.minimum(np.float32(largest(name) / 2**recipe.margin) / amaxes, np.finfo(np.float32).max)
    if recipe.scale_rule == "pow2":
        scale = np.ldexp(0.5, np.frexp(scale)[1])
    return np.where(np.isfinite(amaxes) & (amaxes > 0), scale, 1).astype(np.float32)


def _mx_exponents(amaxes: NDArray[np.float64], name: str, rule: str) -> NDArray[Any]:
    """The least E8M0 descale under which amax stays within what the rule tolerates."""
    next_binade = 2.0 ** math.frexp(largest(name))[1]
    rounds_to_next_binade = next_binade * (1 - 2.0 ** -(FIELDS[name][0] + 2))
    edge = {"mx_up": largest(name), "mx_down": next_binade, "mx_even": rounds_to_next_binade}[rule]
    found = np.searchsorted(np.ldexp(edge, MX_EXPONENTS), amaxes, side="left" if rule == "mx_up" else "right")
    exponents: NDArray[Any] = MX_EXPONENTS[np.minimum(found, len(MX_EXPONENTS) - 1)]
    return exponents


def delayed_scale(amax: float, recipe: Recipe, role: str) -> float:
    return float(scales(np.array([amax], dtype=np.float32), recipe, role)[0])


@np.errstate(all="ignore")
def cast(x: Tensor, recipe: Recipe, role: str, scale: float | None = None) -> Quantised:
    """`x[rows, K]` as the recipe defines it, on the CPU. Delayed scaling passes its scale."""
    name = recipe.format(role)
    scaled, grid = _scaled(x, recipe, role, scale)
    codes = torch.from_numpy(_looked_up(scaled, name))
    return Quantised(codes.view(FORMATS[name].dtype), torch.from_numpy(np.ascontiguousarray(np.float32(1) / grid)))


@np.errstate(all="ignore")
def operand(x: Tensor, recipe: Recipe, gemm: str, role: str, scale: float | None = None) -> Quantised:
    """What `gemm` multiplies in the place of `x[rows, K]`: FP8 codes, or BF16 values if it does not run in FP8."""
    reused = recipe.reuses_fprop(gemm, role)
    values = x.detach().float().cpu()
    if own := recipe.cast("fprop" if reused else gemm, role):
        codes = cast(x.T if reused else x, own, role, scale)
        if recipe.in_fp8(gemm):
            return codes
        unscaled = code_values(own.format(role))[codes.data.view(torch.uint8).numpy()]
        values = torch.from_numpy(unscaled * spread(codes.descale.numpy(), own.block(role), unscaled.shape))
        values = values.T if reused else values
    return Quantised(values.bfloat16(), torch.ones(1, 1))


def near_ties(x: Tensor, recipe: Recipe, role: str, scale: float | None = None) -> Tensor:
    """Elements whose code depends on the last bits of a scale that is not a power of two."""
    name = recipe.format(role)
    scaled, grid = _scaled(x, recipe, role, scale)
    inexact = spread(np.frexp(grid)[0] != 0.5, recipe.block(role), scaled.shape)
    # No FP8 value lies this near a tie, so rounding to one more bit than the format has finds the tie.
    size = np.minimum(np.abs(scaled), np.float32(largest(name)))
    bits, bias = FIELDS[name]
    half_steps = np.ldexp(size, bits + 2 - np.maximum(np.frexp(size)[1], 2 - bias))
    whole = np.rint(half_steps)
    return torch.from_numpy(inexact & (whole % 2 == 1) & (np.abs(half_steps - whole) <= TIE_DISTANCE * whole))


@np.errstate(all="ignore")
def _scaled(x: Tensor, recipe: Recipe, role: str, scale: float | None) -> tuple[Floats, Floats]:
    values, block = x.detach().float().cpu().numpy(), recipe.block(role)
    grid = scales(block_amaxes(values, block), recipe, role) if scale is None else np.full((1, 1), scale, np.float32)
    scaled = values * spread(grid, block, values.shape)
    if scale is not None:
        scaled = np.where(
            np.isinf(values), values, np.clip(scaled, -np.finfo(np.float32).max, np.finfo(np.float32).max)
        )
    return scaled, grid
