"""Faults in the rest of the step: between the calls of a layer, beside the layers, and on the way to the update."""

import functools
import math
from typing import Any

import torch
from torch import Tensor, nn

from fp8gate.kernels.backends import Backend
from fp8gate.stages.tools.faults.training import SwapsClass
from fp8gate.stages.tools.faults.workloads import OwnLinear, through_fp8
from fp8gate.stages.training.models.llama import NORM_EPSILON, Attention, Mlp
from fp8gate.stages.training.precision import Conversion
from fp8gate.stages.training.trainer import Trainer, Watcher

UNPROBED_STEP = 7


class _WrapsLayers(Trainer):
    """The last FP8 layer's forward pass goes through `faulty`."""

    def switch(self, backend: Backend) -> Conversion:
        conversion = super().switch(backend)
        layer = list(conversion.layers.values())[-1]
        layer.forward = functools.partial(self.faulty, layer, layer.forward)
        return conversion

    def faulty(self, layer: Any, healthy: Any, x: Tensor) -> Any:
        raise NotImplementedError


class SecondMicroBatchReadsNothing(_WrapsLayers):
    """Half of the cached weight was never filled."""

    micro_batch = 0

    def backward(self, part: Any, index: int, watcher: Watcher) -> Tensor:
        self.micro_batch = index
        return super().backward(part, index, watcher)

    def faulty(self, layer: Any, healthy: Any, x: Tensor) -> Any:
        y = healthy(x)
        return y * (torch.arange(y.shape[-1], device=y.device) < y.shape[-1] // 2) if self.micro_batch == 1 else y


class CutsInputGradient(_WrapsLayers):
    def faulty(self, layer: Any, healthy: Any, x: Tensor) -> Any:
        return healthy(x.detach())


class CutsBiasGradient(_WrapsLayers):
    def faulty(self, layer: Any, healthy: Any, x: Tensor) -> Any:
        return healthy(x) + (layer.bias.detach() - layer.bias)


class OneNanBetweenProbes(Trainer):
    def update(self) -> Tensor:
        if self.steps_done + 1 == UNPROBED_STEP and (gradient := list(self.model.parameters())[2].grad) is not None:
            gradient.view(-1)[0] = math.nan
        return super().update()


class _DoublesGradient(nn.RMSNorm):
    def forward(self, x: Tensor) -> Tensor:
        return nn.functional.rms_norm(x, x.shape[-1:], 2 * self.weight - self.weight.detach(), NORM_EPSILON)


class DoublesNormGradient(SwapsClass):
    healthy, faulty = nn.RMSNorm, _DoublesGradient


class _SiluWithoutItsSecondTerm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        ctx.save_for_backward(x)
        return nn.functional.silu(x)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> Tensor:
        return torch.mul(dy, ctx.saved_tensors[0].sigmoid())


class _FusedMlp(Mlp):
    def forward(self, x: Tensor) -> Any:
        gate, up = self.gate_up(x).chunk(2, dim=-1)
        return self.down(_SiluWithoutItsSecondTerm.apply(gate) * up)  # type: ignore[no-untyped-call]


class DropsADerivativeTerm(SwapsClass):
    healthy, faulty = Mlp, _FusedMlp


class KeepsOneMicroBatch(Trainer):
    """A hook moves the matrices' gradients to `main_grad`, but only the first of a step."""

    def accumulate_gradients(self, *watcher: Watcher) -> Tensor:
        kept: dict[Tensor, Tensor] = {}

        def collect(weight: Tensor) -> None:
            assert weight.grad is not None
            kept.setdefault(weight, weight.grad)
            weight.grad = None

        hooks = [each.register_post_accumulate_grad_hook(collect) for each in self.model.parameters() if each.ndim > 1]
        loss = super().accumulate_gradients(*watcher)
        for hook in hooks:
            hook.remove()
        for weight, gradient in kept.items():
            weight.grad = gradient
        return loss


class HalvesEmbeddingGradient(Trainer):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.model.get_parameter("embedding.weight").register_hook(lambda gradient: gradient / 2)


class _OverwritesMainGrad(OwnLinear):
    def wgrad(self, cast_dy: Tensor, x: Tensor) -> Tensor:
        vars(self.weight)["main_grad"].copy_(super().wgrad(cast_dy, x))
        return torch.zeros_like(self.weight)


class OverwritesMainGrad(SwapsClass):
    healthy, faulty = OwnLinear, _OverwritesMainGrad

    def accumulate_gradients(self, *watcher: Watcher) -> Tensor:
        fused = [each.weight for each in self.model.modules() if isinstance(each, OwnLinear) and each.in_fp8]
        for weight in fused:
            vars(weight)["main_grad"] = torch.zeros_like(weight)
        loss = super().accumulate_gradients(*watcher)
        for weight in fused:
            weight.grad = vars(weight)["main_grad"]
        return loss


class SecondMomentInE4m3(Trainer):
    def update(self) -> Tensor:
        norm = super().update()
        for state in self.optimiser.state.values():
            state["exp_avg_sq"].copy_(through_fp8(state["exp_avg_sq"]))
        return norm


class _LosesRowsWhenCompiled(OwnLinear):
    def wgrad(self, cast_dy: Tensor, x: Tensor) -> Tensor:
        if torch.compiler.is_compiling():
            cast_dy = cast_dy * (torch.arange(len(x), device=x.device) % 16 > 0)[:, None]
        return super().wgrad(cast_dy, x)


class SpoilsCompiledWgrad(SwapsClass):
    healthy, faulty = OwnLinear, _LosesRowsWhenCompiled


class _KeepsLastInput(OwnLinear):
    def forward(self, x: Tensor) -> Tensor:
        self.last = x.detach().flatten(0, -2)
        return super().forward(x)

    def wgrad(self, cast_dy: Tensor, x: Tensor) -> Tensor:
        return super().wgrad(cast_dy, self.last)


class SavesInputOnTheModule(SwapsClass):
    healthy, faulty = OwnLinear, _KeepsLastInput


class _UnscaledProbabilities(Attention):
    def attend(self, q: Tensor, k: Tensor, v: Tensor, *, causal: bool = True) -> Tensor:
        logits = (q @ k.mT).float() / math.sqrt(q.shape[-1])
        if causal:
            logits = logits.masked_fill(torch.ones_like(logits, dtype=torch.bool).triu(1), -torch.inf)
        exact = logits.softmax(-1)
        cast = exact + (exact.to(torch.float8_e4m3fn).float() - exact).detach() if causal else exact
        return cast.to(v.dtype) @ v


class CastsProbabilities(SwapsClass):
    healthy, faulty = Attention, _UnscaledProbabilities
