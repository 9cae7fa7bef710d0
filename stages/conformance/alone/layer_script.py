"""A layer's test as a script of steps, and the scales that the recipe gives each step."""

import math
from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from fp8gate.kernels.recipes import ROLES, USES, Recipe
from fp8gate.stages.conformance import definition

ACTIONS = {
    "train": "",
    "unchecked": "",
    "batched": "with a batch axis",
    "frozen_input": "with an input that needs no gradient",
    "frozen_weight": "with frozen weights",
    "evaluate": "in evaluation",
    "resume": "after a state_dict round trip into a new layer",
    "recompute": "with the forward pass recomputed",
    "overlap": "with the next forward pass run before its backward pass",
    "accumulate": "adding to the gradient of the step before",
    "biased": "with a bias",
    "extreme": "where the scale would overflow FP32",
    "write_data": "after the weights were changed through `.data`",
}
"""How a step is run, and how a message says so. `overlap` is followed by `accumulate`."""

Scales = tuple[float | None, ...]
"""One per role; None where a tensor's own amax decides."""
OWN_AMAX: Scales = (None, None, None)


@dataclass(frozen=True, eq=False)
class Step:
    """`x[tokens, in]`, `weight[out, in]` and `dy[tokens, out]`, as float32 on the CPU."""

    x: Tensor
    weight: Tensor
    dy: Tensor
    action: str = "train"
    note: str = ""
    times: int = 1
    lenient: bool = False
    """Whether a difference is only a warning, because the recipe leaves this behaviour open."""

    @property
    def tensors(self) -> tuple[Tensor, Tensor, Tensor]:
        return self.x, self.weight, self.dy

    @property
    def shape(self) -> tuple[int, int, int]:
        """Tokens, inputs, outputs."""
        return self.x.shape[0], self.x.shape[1], self.weight.shape[0]

    @property
    def bias(self) -> Tensor:
        """For a step that has one: about as large as the outputs, and of BF16 values."""
        size = self.x.square().mean().sqrt() * self.weight.norm(dim=1)
        return torch.mul(2 * size, torch.arange(1, len(size) + 1).sin()).bfloat16().float()

    def holding(self, tensors: Iterable[Tensor]) -> "Step":
        x, weight, dy = tensors
        return replace(self, x=x, weight=weight, dy=dy)


@dataclass(frozen=True, eq=False)
class LayerCase:
    """The life of one new layer."""

    name: str
    steps: tuple[Step, ...]
    check: str = ""
    """The check that its outcomes count toward; by default each GEMM's own."""
    need: str = "core"
    layout: str = "contiguous"
    rounds: int = 1
    """How often the steps are run through."""

    @property
    def is_biased(self) -> bool:
        return self.steps[-1].action == "biased"


class History:
    """Delayed scaling as the recipe defines it: each step casts with what the steps before it saw."""

    def __init__(self, recipe: Recipe) -> None:
        self._recipe = recipe
        self.amaxes = [deque[float](maxlen=recipe.history) for _ in ROLES]
        self._scales: list[float | None] = [None for _ in ROLES]

    def choices(self) -> list[Scales]:
        """The legal scales of the next step. Before it has seen an amax, a layer may use 1 or the tensor's own."""
        known = tuple(self._scales)
        if not self._recipe.history or None not in known:
            return [known]
        return [tuple(1.0 if scale is None else scale for scale in known), known]

    def record(self, step: Step) -> None:
        if not self._recipe.history or step.action == "evaluate":
            return
        for index, (role, tensor) in enumerate(zip(ROLES, step.tensors, strict=True)):
            amax = tensor.abs().max().item() if tensor.numel() else 0.0
            self.amaxes[index].append(math.inf if math.isnan(amax) else amax)
            if 0 < (top := max(self.amaxes[index])) < math.inf:
                self._scales[index] = definition.delayed_scale(top, self._recipe, role)


def settled(case: LayerCase, recipe: Recipe) -> LayerCase:
    """The case with zeros for the few values that two correct layers might round differently.

    Layers differ in the last bit of a scale, as `x / descale` differs from `x * scale`, and that moves a value
    across a tie. Ties are tested where the scale is a power of two.
    """
    if recipe.scale_rule != "exact" and recipe.uniform:
        return case
    history, steps = History(recipe), []
    for step in case.steps:
        if step.action != "unchecked":
            pairs = zip(ROLES, step.tensors, history.choices()[-1], strict=True)
            step = step.holding(off_ties(tensor, recipe, role, scale) for role, tensor, scale in pairs)
        steps.append(step)
        for _ in range(min(step.times, recipe.history + 1)):
            history.record(step)
    return replace(case, steps=tuple(steps))


def off_ties(x: Tensor, recipe: Recipe, role: str, scale: float | None) -> Tensor:
    if x.numel() == 0 or not x.isfinite().all():
        return x
    along, across = (recipe.cast(gemm, role) for gemm in USES[role])
    near = definition.near_ties(x, along, role, scale) if along else x.new_zeros(x.shape, dtype=torch.bool)
    if across and not (across == along and across.per_tensor):
        near |= definition.near_ties(x.T, across, role, scale).T
    return x.masked_fill(near, 0.0)
