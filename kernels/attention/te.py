"""Transformer Engine's `fp8_dpa` behind the signature of the built-in models' attention."""

from typing import Any

from torch import Tensor
from torch.nn import functional

from fp8gate.kernels.attention.emulated import Fp8Attention
from fp8gate.kernels.recipes import Recipe

HEAD_WIDTH = 128
"""On Hopper, cuDNN's FP8 backward pass takes no other. Narrower heads are filled up with zeros, which add nothing."""


class TeAttention(Fp8Attention):
    """Call it inside its backend's `autocast`. If cuDNN has no FP8 kernel for a call, Transformer Engine raises."""

    def __init__(self, recipe: Recipe, te: Any, heads: int, width: int, key_heads: int | None = None) -> None:
        super().__init__(recipe)
        self.padding = max(0, HEAD_WIDTH - width)
        self.fused = te.DotProductAttention(
            heads, width + self.padding, num_gqa_groups=key_heads, qkv_format="bshd", softmax_scale=width**-0.5
        )

    def forward(self, q: Tensor, k: Tensor, v: Tensor, causal: bool = False) -> Tensor:
        by_token = [each.transpose(1, 2).bfloat16() for each in (q, k, v)]
        by_token = [functional.pad(each, (0, self.padding)) if self.padding else each for each in by_token]
        mask, window = ("causal", (-1, 0)) if causal else ("no_mask", (-1, -1))
        output: Tensor = self.fused(*(each.contiguous() for each in by_token), attn_mask_type=mask, window_size=window)
        return output.view(by_token[0].shape)[..., : q.shape[-1]].transpose(1, 2)
