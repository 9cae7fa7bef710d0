"""Transformer Engine's `backward_override`, which runs dgrad and wgrad in high precision."""

import functools
from typing import Any

from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks

from fp8gate.kernels.recipes import BF16

OVERRIDES = {"fp8": None, BF16: "high_precision", "dequantised": "dequantized"}
"""By the precision of dgrad and wgrad, which Transformer Engine sets together."""


def save_weight_in_bf16(layer: nn.Module) -> None:
    """Under `high_precision`, a `te.Linear` hands its weight to dgrad as it is, and no GEMM takes FP32 beside BF16."""
    layer.forward = functools.partial(_forward, layer)


def _forward(layer: nn.Module, *args: Any, **kwargs: Any) -> Any:
    weight = layer.get_parameter("weight")

    def pack(saved: Tensor) -> Tensor:
        return saved.detach().bfloat16() if saved.data_ptr() == weight.data_ptr() else saved.detach()

    with saved_tensors_hooks(pack, lambda saved: saved):
        return type(layer).forward(layer, *args, **kwargs)
