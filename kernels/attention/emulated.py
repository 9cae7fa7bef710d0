"""FP8 attention in plain torch, with the six casts of Transformer Engine's `fp8_dpa`.

The queries, keys and values share one scale, and so do their gradients. The probabilities, the output, its gradient
and the logits' gradient have one each. Every scale comes from its tensor's own amax, and every sum is in FP32.
"""

import math
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from fp8gate.kernels.blocks import amax
from fp8gate.kernels.formats import decode, encode
from fp8gate.kernels.recipes import Recipe
from fp8gate.kernels.scales import scale_for

ROLE_OF = {"qkv": "input", "p": "input", "o": "input", "do": "gradient", "ds": "gradient", "dqkv": "gradient"}
"""Whose format each cast takes."""


class Fp8Attention(nn.Module):
    """Takes `[batch, heads, length, width]`. Keys and values may have fewer heads, each serving a run of queries'."""

    def __init__(self, recipe: Recipe) -> None:
        super().__init__()
        self.recipe = recipe

    def forward(self, q: Tensor, k: Tensor, v: Tensor, causal: bool = False) -> Tensor:
        raise NotImplementedError


class EmulatedAttention(Fp8Attention):
    def __init__(self, recipe: Recipe) -> None:
        super().__init__(recipe)
        self._scaling = replace(recipe, history=0, margin=0)

    def forward(self, q: Tensor, k: Tensor, v: Tensor, causal: bool = False) -> Tensor:
        with torch.autocast(q.device.type, enabled=False):
            output: Tensor = _Passes.apply(q, k, v, causal, self)  # type: ignore[no-untyped-call]
        return output

    def cast(self, name: str, *tensors: Tensor) -> list[Tensor]:
        """The tensors' values after a cast with one scale, in FP32. `name` is a key of `ROLE_OF`."""
        role = ROLE_OF[name]
        scale = scale_for(torch.stack([amax(each) for each in tensors]).amax().view(1), self._scaling, role)
        target = self.recipe.format(role)
        return [decode(encode(each.float() * scale, target), target) / scale for each in tensors]

    def probabilities(self, q: Tensor, k: Tensor, causal: bool) -> Tensor:
        logits: Tensor = q @ k.mT * q.shape[-1] ** -0.5
        return (logits.masked_fill_(self.hidden(logits), -math.inf) if causal else logits).softmax(-1)

    def hidden(self, logits: Tensor) -> Tensor:
        """What a causal mask hides: every key after its query."""
        return torch.ones(logits.shape[-2:], dtype=torch.bool, device=logits.device).triu(1)


class _Passes(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, causal: bool, layer: EmulatedAttention) -> Tensor:
        dtype, (q, k, v) = q.dtype, layer.cast("qkv", q, k, v)
        # Query heads get an axis of their own, along which their shared keys and values broadcast.
        q, k, v = q.unflatten(1, (k.shape[1], -1)), k.unsqueeze(2), v.unsqueeze(2)
        (p,) = layer.cast("p", layer.probabilities(q, k, causal))
        (output,) = layer.cast("o", p @ v)
        ctx.save_for_backward(q, k, v, output)
        ctx.layer, ctx.causal = layer, causal
        return output.flatten(1, 2).bfloat16().to(dtype)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        layer, (q, k, v, output) = ctx.layer, ctx.saved_tensors
        with torch.autocast(q.device.type, enabled=False):
            do = layer.cast("do", gradient)[0].reshape(output.shape)
            p = layer.probabilities(q, k, ctx.causal)
            (ds,) = layer.cast("ds", p * (do @ v.mT - (do * output).sum(-1, keepdim=True)) * q.shape[-1] ** -0.5)
            (p,) = layer.cast("p", p)
            gradients = layer.cast("dqkv", (ds @ k).flatten(1, 2), (ds.mT @ q).sum(2), (p.mT @ do).sum(2))
        return *(each.bfloat16().to(gradient.dtype) for each in gradients), None, None
