"""Faults in casts and scales."""

from dataclasses import replace

import torch
from torch import Tensor

from fp8gate.kernels.backends.emulated import Emulated
from fp8gate.kernels.blocks import block_amax, times_grid
from fp8gate.kernels.formats import Format, decode, encode, format_named
from fp8gate.kernels.quantise import Quantised, quantise
from fp8gate.kernels.scales import scale_for

SIGN = 0x80


class _InTwoSteps(Emulated):
    """The healthy cast, with its two halves open to being overridden."""

    def quantise(self, x: Tensor, role: str, scale: Tensor | None = None) -> Quantised:
        x, target = x.detach().float(), format_named(self.recipe.format(role))
        scale = self.scale(block_amax(x, self.recipe.block(role)), role, target) if scale is None else scale
        return Quantised(self.codes(times_grid(x, scale), target).view(target.dtype), scale.reciprocal())

    def scale(self, amax: Tensor, role: str, target: Format) -> Tensor:
        return scale_for(amax, self.recipe, role)

    def codes(self, scaled: Tensor, target: Format) -> Tensor:
        return encode(scaled, target.name)


class Truncates(_InTwoSteps):
    def codes(self, scaled: Tensor, target: Format) -> Tensor:
        nearest = encode(scaled, target.name)
        return nearest - (decode(nearest, target.name).abs() > scaled.abs()).to(torch.uint8)


class Overflows(_InTwoSteps):
    def codes(self, scaled: Tensor, target: Format) -> Tensor:
        rounds_past_largest = scaled.abs() > target.largest * (1 + 2.0 ** -(target.mantissa_bits + 1))
        return encode(torch.where(rounds_past_largest, scaled * torch.inf, scaled), target.name)


class DividesByZero(_InTwoSteps):
    def scale(self, amax: Tensor, role: str, target: Format) -> Tensor:
        return torch.where(amax == 0, torch.inf, super().scale(amax, role, target))


class FloorsHigh(_InTwoSteps):
    def scale(self, amax: Tensor, role: str, target: Format) -> Tensor:
        return super().scale(amax.clamp(min=1e-4), role, target)


class RoundsExponentToNearest(_InTwoSteps):
    def scale(self, amax: Tensor, role: str, target: Format) -> Tensor:
        return torch.exp2(-torch.log2(amax / target.largest).round().clamp(-127, 127))


class AssumesOcpRange(_InTwoSteps):
    def scale(self, amax: Tensor, role: str, target: Format) -> Tensor:
        return scale_for(amax, replace(self.recipe, flavour="ocp"), role)


class WritesOcpBytes(_InTwoSteps):
    def codes(self, scaled: Tensor, target: Format) -> Tensor:
        codes = encode(scaled, target.name.removesuffix("fnuz"))
        return torch.where(codes == SIGN, 0, codes)


class KeepsSignOfZero(_InTwoSteps):
    def codes(self, scaled: Tensor, target: Format) -> Tensor:
        return encode(scaled, target.name) | (scaled < 0).to(torch.uint8) * SIGN


class ForwardInE5m2(Emulated):
    def quantise(self, x: Tensor, role: str, scale: Tensor | None = None) -> Quantised:
        return quantise(x, replace(self.recipe, forward_format="e5m2"), role, scale)


class LetsScaleOverflow(_InTwoSteps):
    def scale(self, amax: Tensor, role: str, target: Format) -> Tensor:
        healthy = super().scale(amax, role, target)
        return torch.where(healthy == torch.finfo(torch.float32).max, torch.inf, healthy)
