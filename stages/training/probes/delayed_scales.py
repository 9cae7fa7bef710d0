"""Is delayed scaling's state what the tensors of one step say it must be?"""

import math
from collections.abc import Mapping

import torch
from torch import distributed

from fp8gate.kernels.backends import DelayedState
from fp8gate.kernels.recipes import Recipe
from fp8gate.kernels.scales import scale_for


def snapshot(states: Mapping[str, DelayedState]) -> dict[str, DelayedState]:
    return {role: DelayedState(each.scale.clone().view(1, 1), each.history.clone()) for role, each in states.items()}


def unprimed(before: DelayedState) -> str | None:
    if before.history.any():
        return None
    return f"was cast at scale {float(before.scale):g} with an empty amax history; prime it before the switch"


def stale(role: str, amaxes: list[float], before: DelayedState, after: DelayedState, recipe: Recipe) -> str | None:
    """What is wrong with one role's state around a step whose calls had these amaxes, if anything.

    A layer may record one amax for each call, or the largest of several.
    """
    if not (all(0 < amax < math.inf for amax in amaxes) and before.history.isfinite().all()):
        return None
    if recipe.history > len(amaxes) + 1:
        # Transformer Engine keeps the first entry free for the step under way.
        counts = range(1, len(amaxes) + 1)
        shifts = [count for count in counts if torch.equal(after.history[1:-count], before.history[1 + count :])]
        largest, newest = max(amaxes), float(after.history[-max(shifts, default=1) :].max())
        # Another rank's tensor may have held the amax.
        shared = distributed.is_initialized() and distributed.get_world_size() > 1
        if not (newest >= largest if shared else largest in after.history[-max(shifts, default=len(amaxes)) :]):
            return f"had amax {largest:.4g}, but its history ends with {newest:.4g}"
        if not shifts:
            return "had its amax history changed by more than one entry for each call"
    if len(amaxes) > 1 and not after.history[0] and before.history[1 : len(amaxes) + 1].any():
        return None  # The scale also rests on an amax that has just left the history.
    oldest = before.history[1:2].sum() if not after.history[0] else 0.0
    due = scale_for(after.history.amax().clamp(min=oldest), recipe, role)
    if not torch.isclose(after.scale.squeeze(), due, rtol=2.0**-22, atol=0):
        return f"has scale {float(after.scale):.6g} where its amax history calls for {float(due):.6g}"
    return None
