"""Faults in the model, the converter and the training loop. They work on any backend."""

import functools
import math
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from fp8gate.conf.schema import LayersConfig
from fp8gate.kernels.backends import Backend
from fp8gate.kernels.backends.emulated import Emulated
from fp8gate.kernels.linear import SharedLinear
from fp8gate.kernels.quantise import quantise
from fp8gate.kernels.recipes import RECIPES
from fp8gate.stages.training.models.llama import Attention
from fp8gate.stages.training.precision import Conversion, Precision
from fp8gate.stages.training.probes.autograd_graph import next_node_number, nodes_since
from fp8gate.stages.training.trainer import Trainer, Watcher

LATE_STEP = 15
"""After the conformance stage's few steps, so that only the probes of a whole arm can see the fault."""


class _NarrowAttention(Attention):
    def attend(self, q: Tensor, k: Tensor, v: Tensor, *, causal: bool = True) -> Tensor:
        logits = (q @ k.mT).float() / math.sqrt(q.shape[-1])
        if causal:
            logits = logits.masked_fill(torch.ones_like(logits, dtype=torch.bool).triu(1), -torch.inf)
        weights = (logits - logits.amax(-1, keepdim=True)).exp()
        return (weights / weights.sum(-1, keepdim=True).bfloat16()).to(v.dtype) @ v


class _NarrowRMSNorm(nn.RMSNorm):
    def forward(self, x: Tensor) -> Tensor:
        return x * (x.square().mean(-1, keepdim=True).bfloat16().float() + 1e-5).rsqrt() * self.weight


class SwapsClass(Trainer):
    healthy: type[nn.Module]
    faulty: type[nn.Module]

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        for module in self.model.modules():
            if type(module) is self.healthy:
                module.__class__ = self.faulty


class SoftmaxSumInBf16(SwapsClass):
    healthy, faulty = Attention, _NarrowAttention


class NormSumInBf16(SwapsClass):
    healthy, faulty = nn.RMSNorm, _NarrowRMSNorm


class NeverPrimes(Trainer):
    def prime(self, conversion: Conversion) -> None:
        pass


class RecomputesInBf16(Trainer):
    def recompute(self, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        def in_either(*args: Any) -> Any:
            if not torch.is_grad_enabled():
                return forward(*args)
            with self.precision.in_bf16():
                return forward(*args)

        return checkpoint(in_either, *args, use_reentrant=True) if torch.is_grad_enabled() else forward(*args)


class ForgetsHistory(Trainer):
    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        if conversion := self.precision.active:
            for layer in conversion.layers.values():
                for each in conversion.backend.delayed_state(layer).values():
                    each.history.zero_()


class RoundsMasters(Trainer):
    def switch(self, backend: Backend) -> Conversion:
        conversion = super().switch(backend)
        _round_masters(conversion)
        return conversion


class KeepsMastersInFp8(Trainer):
    def step(self, watcher: Watcher = nullcontext) -> dict[str, Tensor]:
        metrics = super().step(watcher)
        if self.precision.active:
            _round_masters(self.precision.active)
        return metrics


@torch.no_grad()
def _round_masters(conversion: Conversion) -> None:
    for layer in conversion.layers.values():
        weight = layer.get_parameter("weight")
        weight.copy_(quantise(weight, conversion.backend.recipe, "weight").dequantise())


class ShrinksOneWgradLate(Trainer):
    def switch(self, backend: Backend) -> Conversion:
        conversion = super().switch(backend)
        layer = list(conversion.layers.values())[-1]
        healthy = layer.forward

        def forward(x: Tensor) -> Tensor:
            first, y = next_node_number(), healthy(x)
            for node in nodes_since(first, [y]) if self.steps_done >= LATE_STEP else ():
                ends = [getattr(end, "variable", None) is layer.weight for end, _ in node.next_functions]
                node.register_hook(functools.partial(_shrunk, ends))
            return y  # type: ignore[no-any-return]

        layer.forward = forward
        return conversion


def _shrunk(chosen: list[bool], gradients: tuple[Tensor, ...], _: object) -> tuple[Tensor, ...]:
    return tuple(each * 0.9 if is_chosen else each for each, is_chosen in zip(gradients, chosen, strict=True))


class _SkipsLayers(Precision):
    def convert(self, backend: Backend, layers: LayersConfig) -> Conversion:
        return super().convert(backend, replace(layers, exclude=(*layers.exclude, "*mlp*")))


class _ConvertsEverything(Precision):
    def convert(self, backend: Backend, layers: LayersConfig) -> Conversion:
        return super().convert(backend, replace(layers, exclude=()))


class _Fp8ForBf16(Precision):
    def bf16_layer(self, master: nn.Linear) -> nn.Module:
        return Emulated(RECIPES["tensorwise"], self.device).linear(master)


class _Fp16Linear(SharedLinear):
    def forward(self, x: Tensor) -> Tensor:
        with torch.autocast(x.device.type, enabled=False):
            return (x.half().float() @ self.weight.half().float().T).half().float()


class _Fp16ForBf16(Precision):
    def bf16_layer(self, master: nn.Linear) -> nn.Module:
        return _Fp16Linear(master)


class SkipsLayers(Trainer):
    precision_class = _SkipsLayers


class ConvertsTheHead(Trainer):
    precision_class = _ConvertsEverything


class BaselineInFp8(Trainer):
    precision_class = _Fp8ForBf16


class BaselineInFp16(Trainer):
    precision_class = _Fp16ForBf16
