"""An outlier that grows slowly in the SwiGLU product of a built-in model."""

from typing import Any

import torch
from torch import Tensor

from fp8gate.stages.training.trainer import Trainer

STARTING_SHARE = 0.25
"""Of the run."""
DOUBLINGS = 24
"""From there to the end: enough to push every other channel out of E4M3's range."""


class GrowsAnOutlier(Trainer):
    """One channel's row of the last up projection grows. Nothing reads that channel, so BF16 never notices."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        last = f"blocks.{len(self.model.get_submodule('blocks')._modules) - 1}.mlp"
        self._up, self._down = (self.model.get_parameter(f"{last}.{name}.weight") for name in ("gate_up", "down"))
        self._row = self._up[-1].detach().clone()
        self._down.detach()[:, -1] = 0

    @torch.no_grad()
    def update(self) -> Tensor:
        assert self._down.grad is not None
        self._down.grad[:, -1] = 0
        norm = super().update()
        progress = ((self.steps_done + 1) / self.config.train.steps - STARTING_SHARE) / (1 - STARTING_SHARE)
        self._up[-1] = self._row * 2 ** (DOUBLINGS * max(0.0, progress))
        return norm
