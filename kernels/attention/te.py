"""Transformer Engine's `fp8_dpa` behind the signature of the built-in models' attention. It has not run on a GPU."""

from typing import Any

from torch import Tensor

from fp8gate.kernels.attention.emulated import Fp8Attention
from fp8gate.kernels.recipes import Recipe


class TeAttention(Fp8Attention):
    """Call it inside its backend's `autocast`. If cuDNN has no FP8 kernel for a call, Transformer Engine raises."""

    def __init__(self, recipe: Recipe, te: Any, heads: int, width: int) -> None:
        super().__init__(recipe)
        self.fused = te.DotProductAttention(heads, width, qkv_format="bshd")

    def forward(self, q: Tensor, k: Tensor, v: Tensor, causal: bool = False) -> Tensor:
        by_token = [each.transpose(1, 2).bfloat16().contiguous() for each in (q, k, v)]
        mask, window = ("causal", (-1, 0)) if causal else ("no_mask", (-1, -1))
        output: Tensor = self.fused(*by_token, attn_mask_type=mask, window_size=window)
        return output.view(by_token[0].shape).transpose(1, 2)
