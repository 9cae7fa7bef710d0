"""A model's own FP8 layers as a backend. They stay in place, and the user's hook switches them."""

import functools
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from fp8gate.kernels.backends.base import Backend, DelayedState, require_fp8_hardware, views_of
from fp8gate.kernels.blocks import amax
from fp8gate.kernels.delayed import DelayedScales
from fp8gate.kernels.quantise import Quantised
from fp8gate.kernels.recipes import Recipe


@dataclass(frozen=True, kw_only=True)
class OwnLayers:
    classes: tuple[type[nn.Module], ...]
    switch: Callable[[nn.Module, Recipe | None], object]
    tensor_cores: bool
    multiple: int


class Own(Backend):
    """Such a layer's delayed scales cannot be read, so a shadow works out what they must be."""

    name = "own"
    shows_state = False

    def __init__(self, recipe: Recipe, device: torch.device, layers: OwnLayers) -> None:
        super().__init__(recipe, device)
        if layers.tensor_cores:
            require_fp8_hardware(self.name, recipe, device)
        self.layers, self.emulated, self.multiple = layers, not layers.tensor_cores, layers.multiple
        self._shadows: weakref.WeakKeyDictionary[nn.Module, DelayedScales] = weakref.WeakKeyDictionary()
        self._in_fp8 = False

    def quantise(self, x: Tensor, role: str, scale: Tensor | None = None) -> Quantised:
        raise NotImplementedError("a model's own layers show their casts only through their results")

    def linear(self, master: nn.Linear) -> nn.Module:
        if self.recipe.history and master not in self._shadows:
            self._shadows[master] = DelayedScales(self.recipe, self.device)
            master.register_forward_hook(self._follow)
        return master

    def build(self, cls: Callable[..., nn.Module], inputs: int, outputs: int, bias: bool = False) -> nn.Module:
        """A lone layer, switched to the recipe."""
        layer = cls(inputs, outputs, bias=bias).to(self.device)
        self.layers.switch(layer, self.recipe)
        return layer

    def activate(self, model: nn.Module, fp8: bool) -> None:
        self._in_fp8 = fp8
        self.layers.switch(model, self.recipe if fp8 else None)

    def delayed_state(self, layer: nn.Module) -> dict[str, DelayedState]:
        return views_of(self._shadows.get(layer))

    def _follow(self, layer: nn.Module, inputs: tuple[Any, ...], output: Tensor) -> None:
        if self._in_fp8 and output.requires_grad:
            seen = [amax(inputs[0].to(output.dtype)), amax(layer.get_parameter("weight"))]
            output.register_hook(functools.partial(_push, self._shadows[layer], seen))


def _push(shadow: DelayedScales, seen: list[Tensor], gradient: Tensor) -> None:
    shadow.push(torch.stack([*seen, amax(gradient)]))
