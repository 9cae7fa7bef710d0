"""The state of delayed scaling."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from fp8gate.kernels.recipes import ROLES, Recipe
from fp8gate.kernels.scales import scale_for


class DelayedScales(nn.Module):
    """One row per role. `history` ends with the newest amax, and `scale` is what the next cast uses."""

    scale: Tensor
    history: Tensor
    last_of_group: Tensor | None = None
    """What `current_scales` last gave for the layers of which this is the first."""

    def __init__(self, recipe: Recipe, device: torch.device) -> None:
        super().__init__()
        self.recipe = recipe
        self.register_buffer("scale", torch.ones(len(ROLES), device=device))
        self.register_buffer("history", torch.zeros(len(ROLES), recipe.history, device=device))

    def current(self) -> dict[str, Tensor]:
        """Each role's scale from `current_scales`, as a 1 x 1 grid."""
        copy = _opaque_copy(self.scale) if torch.compiler.is_compiling() else current_scales([self])
        return dict(zip(ROLES, copy.view(-1, 1, 1).unbind(), strict=True))

    @torch.no_grad()
    def push(self, amaxes: Tensor) -> None:
        """Record one amax per role. A scale stays as it is while its history is all zero or not finite."""
        self.history.copy_(torch.cat([self.history[:, 1:], amaxes[:, None]], dim=1))
        largest = self.history.amax(dim=1)
        fresh = torch.cat(
            [scale_for(largest[:2], self.recipe, "input"), scale_for(largest[2:], self.recipe, "gradient")]
        )
        self.scale.copy_(torch.where((largest > 0) & (largest < math.inf), fresh, self.scale))


def current_scales(states: Sequence[DelayedScales]) -> Tensor:
    """A copy of several layers' scales, as `[roles, layers]`. A recomputed pass gets those of the last forward pass."""
    if torch.compiler.is_compiling():
        return torch.stack([_opaque_copy(state.scale) for state in states], dim=1)
    last = states[0].last_of_group
    if is_recomputing() and last is not None and last.shape[1] == len(states):
        return last
    scales = torch.stack([state.scale for state in states], dim=1)
    if not (is_recomputing() or torch.is_inference_mode_enabled()):
        states[0].last_of_group = scales
    return scales


def is_recomputing() -> bool:
    """Whether this forward pass runs inside a backward one, in which a later call may have advanced the scales."""
    return not torch.compiler.is_compiling() and torch._C._current_graph_task_id() != -1


@torch.library.custom_op("fp8gate::opaque_copy", mutates_args=())
def _opaque_copy(scale: Tensor) -> Tensor:
    """The compiler would drop a plain copy, and a backward pass would then see scales that another has advanced."""
    return scale.clone()


_opaque_copy.register_fake(lambda scale: torch.empty_like(scale))
