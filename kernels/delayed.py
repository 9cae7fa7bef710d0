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

    def __init__(self, recipe: Recipe, device: torch.device) -> None:
        super().__init__()
        self.recipe = recipe
        self.register_buffer("scale", torch.ones(len(ROLES), device=device))
        self.register_buffer("history", torch.zeros(len(ROLES), recipe.history, device=device))

    def current(self) -> dict[str, Tensor]:
        """A copy of each role's scale, as a 1 x 1 grid."""
        copy = _opaque_copy(self.scale) if torch.compiler.is_compiling() else self.scale.clone()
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
    """A copy of several layers' scales, as `[roles, layers]`."""
    scales = [state.scale for state in states]
    return torch.stack([_opaque_copy(scale) for scale in scales] if torch.compiler.is_compiling() else scales, dim=1)


@torch.library.custom_op("fp8gate::opaque_copy", mutates_args=())
def _opaque_copy(scale: Tensor) -> Tensor:
    """The compiler would drop a plain copy, and a backward pass would then see scales that another has advanced."""
    return scale.clone()


_opaque_copy.register_fake(lambda scale: torch.empty_like(scale))
