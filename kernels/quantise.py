"""The reference quantiser: plain torch, any device, any recipe."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from fp8gate.kernels.blocks import block_amax, times_grid
from fp8gate.kernels.formats import decode, encode, format_named, format_of, is_surely_finite
from fp8gate.kernels.recipes import Recipe
from fp8gate.kernels.scales import FLOAT32_LARGEST, scale_for


@dataclass(frozen=True, eq=False)
class Quantised:
    """A GEMM operand: FP8 `data[rows, K]` and its float32 grid, with `value = data * descale`.

    The operand of a GEMM that runs in BF16 has BF16 `data`, and a descale of 1.
    """

    data: Tensor
    descale: Tensor
    amax: Tensor | None = None
    """Of the tensor that was cast, from a quantiser that found it in passing."""

    @classmethod
    def in_bf16(cls, x: Tensor) -> "Quantised":
        return cls(x.detach().bfloat16(), x.new_ones((1, 1), dtype=torch.float32))

    @property
    def is_bf16(self) -> bool:
        return self.data.dtype == torch.bfloat16

    def widened(self) -> "Quantised":
        """As a BF16 GEMM takes it."""
        return self if self.is_bf16 else Quantised.in_bf16(self.dequantise())

    def dequantise(self, dtype: torch.dtype = torch.float32) -> Tensor:
        """Exact in float64."""
        if self.is_bf16:
            return self.data.to(dtype, copy=True)
        values = decode(self.data.view(torch.uint8), format_of(self.data).name)
        return times_grid(values.to(dtype), self.descale.to(dtype))

    def transposed(self) -> "Quantised":
        """The same values. Only for square blocks is that what quantising the transpose gives."""
        return Quantised(self.data.T, self.descale.T)


def stand_in(like: Tensor, shape: Sequence[int]) -> Tensor:
    """Takes the gradient of rows that exist only as a cast. It needs no memory, and whatever reads it gets NaN."""
    return like.new_full((), math.nan).expand(*shape)


def quantise(x: Tensor, recipe: Recipe, role: str, scale: Tensor | None = None) -> Quantised:
    """Cast `x[rows, K]` as the recipe says for its role. Delayed scaling passes its `scale[1, 1]`."""
    x = x.detach().float()
    if scale is None:
        scale = scale_for(block_amax(x, recipe.block(role)), recipe, role)
        scaled = times_grid(x, scale)
    elif not is_surely_finite(scaled := x * scale):
        # A stale scale can push a finite value past float32; it must still saturate.
        scaled = torch.where(x.isinf(), x, scaled.clamp_(-FLOAT32_LARGEST, FLOAT32_LARGEST))
    target = format_named(recipe.format(role))
    return Quantised(encode(scaled, target.name).view(target.dtype), scale.reciprocal())


def operand_of(x: Tensor, recipe: Recipe, gemm: str, role: str, scale: Tensor | None = None) -> Quantised:
    """What `gemm` multiplies in the place of `x[rows, K]`, with the recipe's exceptions applied."""
    reused = recipe.reuses_fprop(gemm, role)
    if (own := recipe.cast("fprop" if reused else gemm, role)) is None:
        return Quantised.in_bf16(x)
    cast = quantise(x.T, own, role, scale).transposed() if reused else quantise(x, own, role, scale)
    return cast if recipe.in_fp8(gemm) else cast.widened()
