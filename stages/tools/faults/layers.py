"""Faults in the state that a layer keeps between steps."""

from dataclasses import replace

import torch
from torch import Tensor, nn

from fp8gate.kernels.backends import Unsupported
from fp8gate.kernels.backends.emulated import Emulated
from fp8gate.kernels.blocks import amax
from fp8gate.kernels.linear import Linear
from fp8gate.kernels.quantise import Quantised
from fp8gate.kernels.recipes import ROLES, Recipe


class QuantisesWeightsOnce(Emulated):
    """Gives each layer kernels of its own, which remember its first weight."""

    cached: tuple[Quantised, Quantised] | None = None

    def linear(self, master: nn.Linear) -> nn.Module:
        return Linear(master, type(self)(self.recipe, self.device))

    def quantise_both(self, x: Tensor, role: str, scale: Tensor | None = None) -> tuple[Quantised, Quantised]:
        fresh = super().quantise_both(x, role, scale)
        if role != "weight":
            return fresh
        self.cached = self.cached or fresh
        return self.mix(self.cached[0], fresh[0]), self.mix(self.cached[1], fresh[1])

    def mix(self, cached: Quantised, fresh: Quantised) -> Quantised:
        return cached


class OldBytesNewScale(QuantisesWeightsOnce):
    def mix(self, cached: Quantised, fresh: Quantised) -> Quantised:
        return replace(cached, descale=fresh.descale)


class FreezesGradientScale(Emulated):
    def linear(self, master: nn.Linear) -> nn.Module:
        layer = Linear(master, self)
        assert layer.delayed
        scales, push, gradient = layer.delayed, layer.delayed.push, ROLES.index("gradient")

        def push_but_keep(amaxes: Tensor) -> None:
            primed, before = bool(scales.history[gradient].any()), scales.scale[gradient].clone()
            push(amaxes)
            scales.scale[gradient] = before if primed else scales.scale[gradient]

        scales.push = push_but_keep  # type: ignore[method-assign]
        return layer


class PushesAgainInRecompute(Emulated):
    def linear(self, master: nn.Linear) -> nn.Module:
        def push(layer: Linear, inputs: tuple[Tensor, ...], output: Tensor) -> None:
            if layer.delayed and torch._C._current_graph_task_id() != -1:
                layer.delayed.push(torch.stack([amax(inputs[0]), amax(layer.weight), amax(output) * 0]))

        layer = Linear(master, self)
        layer.register_forward_hook(push)
        return layer


class Hidden(Emulated):
    def __init__(self, recipe: Recipe, device: torch.device) -> None:
        raise Unsupported("the backend's library cannot be imported")
