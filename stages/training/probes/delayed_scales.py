"""Is delayed scaling's state what the tensors of one step say it must be?"""

from collections.abc import Mapping

import torch
from torch import Tensor, distributed

from fp8gate.kernels.backends import DelayedState
from fp8gate.kernels.blocks import amax
from fp8gate.kernels.recipes import Recipe
from fp8gate.kernels.scales import scale_for


def snapshot(states: Mapping[str, DelayedState]) -> dict[str, DelayedState]:
    return {role: DelayedState(each.scale.clone().view(1, 1), each.history.clone()) for role, each in states.items()}


def stale(role: str, tensor: Tensor, before: DelayedState, after: DelayedState, recipe: Recipe) -> str | None:
    """What is wrong with one role's state around a step that cast `tensor`, if anything."""
    seen = amax(tensor)
    if not (seen > 0 and seen.isfinite() and before.history.isfinite().all()):
        return None
    if not before.history.any():
        return f"was cast at scale {float(before.scale):g} with an empty amax history; prime it before the switch"
    if distributed.is_initialized() and distributed.get_world_size() > 1:
        # Another rank's tensor may have held the amax.
        seen = torch.maximum(seen, after.history[-1])
    # Transformer Engine keeps the first entry free for the step under way.
    if recipe.history > 1 and not torch.equal(after.history[1:], torch.cat([before.history[2:], seen[None]])):
        if after.history[-1] == seen:
            return "had its amax history changed by more than this step's one entry"
        return f"had amax {float(seen):.4g}, but its history ends with {float(after.history[-1]):.4g}"
    oldest = before.history[1:2].sum() if not after.history[0] else 0.0
    due = scale_for(after.history.amax().clamp(min=oldest), recipe, role)
    if not torch.isclose(after.scale.squeeze(), due, rtol=2.0**-22, atol=0):
        return f"has scale {float(after.scale):.6g} where its amax history calls for {float(due):.6g}"
    return None
