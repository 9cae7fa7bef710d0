"""From a block's largest magnitude to its scale."""

import math

import torch
from torch import Tensor

from fp8gate.kernels.formats import E8M0_BIAS, Format, decode_e8m0, format_named
from fp8gate.kernels.recipes import Recipe

FLOAT32_LARGEST = torch.finfo(torch.float32).max
EXPONENT_BITS = 0x7F800000
MANTISSA_BITS = 0x007FFFFF


def scale_for(amax: Tensor, recipe: Recipe, role: str) -> Tensor:
    """The float32 scale of each amax. It is 1 where amax is not finite, so that the cast keeps the bad value."""
    target = format_named(recipe.format(role))
    if recipe.amax_floor:
        amax = amax.clamp(min=recipe.amax_floor)
    if recipe.scale_rule.startswith("mx_"):
        return torch.where(amax < math.inf, _mx_descale(amax, target, recipe.scale_rule).reciprocal(), 1.0)
    # `number / tensor` multiplies by a reciprocal, which is not correctly rounded.
    scale = torch.full_like(amax, target.largest / 2**recipe.margin).div_(amax).clamp_(max=FLOAT32_LARGEST)
    if recipe.scale_rule == "pow2":
        scale = (scale.view(torch.int32) & EXPONENT_BITS).view(torch.float32)
    return torch.where((amax > 0) & (amax < math.inf), scale, 1.0)


def _mx_descale(amax: Tensor, target: Format, rule: str) -> Tensor:
    """`mx_up` never clips. `mx_down` is the OCP rule. `mx_even` first rounds amax to the format's precision."""
    fraction, exponent = math.frexp(target.largest)
    carry = {
        "mx_up": MANTISSA_BITS - int((2 * fraction - 1) * 2**23),
        "mx_down": 0,
        "mx_even": 1 << (22 - target.mantissa_bits),
    }[rule]
    biased = ((amax.view(torch.int32) + carry) >> 23) - (exponent - 1)
    return decode_e8m0(biased.clamp(0, 2 * E8M0_BIAS))
