"""The deliberate damage of a calibration's control: layers that truncate their inputs and gradients."""

from typing import Any

import torch
from torch import Tensor, nn

KEPT_BITS = 1
"""Of the mantissa. E4M3 has three and rounds to the nearest, so this loses about a sixth of each value."""
_MASK = -(1 << (23 - KEPT_BITS))


def degrade(layer: nn.Module) -> nn.Module:
    """Inside all of the layer's hooks, so that the probes meet it as they would a broken kernel."""
    healthy = layer.forward

    def forward(x: Tensor, *args: Any, **kwargs: Any) -> Any:
        output = healthy(x + (_truncated(x) - x).detach(), *args, **kwargs)
        y = output[0] if isinstance(output, tuple) else output
        if not y.requires_grad:
            return output
        y.register_hook(_truncated)
        return (y.clone(), *output[1:]) if isinstance(output, tuple) else y.clone()

    layer.forward = forward
    return layer


def _truncated(x: Tensor) -> Tensor:
    return (x.detach().float().view(torch.int32) & _MASK).view(torch.float32).to(x.dtype)
