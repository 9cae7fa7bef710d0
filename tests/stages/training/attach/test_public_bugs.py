"""Ten public bug reports, rebuilt in a small trainer from their descriptions. All were chosen before any was tried."""

import contextlib
import copy

import pytest
import torch
from torch import nn
from torch.nn import functional

from fp8gate import attach
from fp8gate.kernels.backends import open_backend
from fp8gate.kernels.recipes import RECIPES
from fp8gate.stages.tools.faults.workloads import LanguageModel, OwnLinear, Residual, through_fp8, use_fp8


class Run:
    recipe = "tensorwise"

    def __init__(self, faulty):
        self.faulty = faulty

    def build(self, norm=None, layer=OwnLinear, act=None):
        block = Residual(norm or nn.RMSNorm(32), layer(32, 64), act or nn.GELU(), layer(64, 32))
        use_fp8(block, self.recipe)
        return LanguageModel(block)

    def optimiser(self, model):
        return torch.optim.AdamW(model.parameters(), lr=3e-3)

    def around_micro_batch(self, model):
        return contextlib.nullcontext()

    def after_step(self, step, optimiser):
        pass

    def verdict(self):
        torch.manual_seed(0)
        model = self.build()
        optimiser = self.optimiser(model)
        with attach(model, recipe=self.recipe) as attachment:
            for step in range(1, 13):
                for tokens in torch.randint(100, (2, 4, 16)):
                    with self.around_micro_batch(model):
                        functional.cross_entropy(model(tokens)["logits"].flatten(0, 1), tokens.flatten()).backward()
                optimiser.step()
                optimiser.zero_grad()
                self.after_step(step, optimiser)
            return attachment.report().verdict


class Ao1873(Run):
    """The converter makes a frozen weight trainable."""

    def build(self):
        model = super().build()
        layer = model.blocks[0][1].requires_grad_(False)
        layer.weight = nn.Parameter(layer.weight.detach(), requires_grad=self.faulty)
        return model


class Entrenar257(Run):
    """An RMSNorm's backward pass never computes the gradient of its weight."""

    def build(self):
        faulty = self.faulty

        class Scale(torch.autograd.Function):
            @staticmethod
            def forward(ctx, x, weight):
                ctx.save_for_backward(x, weight)
                return x * weight

            @staticmethod
            def backward(ctx, dy):
                x, weight = ctx.saved_tensors
                return dy * weight, torch.zeros_like(weight) if faulty else (dy * x).sum((0, 1))

        class Norm(nn.RMSNorm):
            def forward(self, x):
                return Scale.apply(functional.rms_norm(x, (32,)), self.weight)

        return super().build(norm=Norm(32))


class Float8Experimental73(Run):
    """Delayed scales are worked out at the first iteration only."""

    recipe = "delayed"

    def build(self):
        model, backend = super().build(layer=nn.Linear), open_backend("emulated", RECIPES["delayed"], "cpu")
        for index in (1, 3):
            layer = model.blocks[0][index] = backend.linear(model.blocks[0][index])

            def push(amaxes, scales=layer.delayed, healthy=layer.delayed.push):
                started, before = scales.history.any(), scales.scale.clone()
                healthy(amaxes)
                if self.faulty and started:
                    scales.scale.copy_(before)

            layer.delayed.push = push
        return model


class McoreBridge125(Run):
    """With weights loaded in FP8, the copy that dgrad reads is never filled, and dgrad is near zero."""

    def build(self):
        model = super().build()
        healthy = model.blocks[0][3].forward
        shrink = 1e-6 if self.faulty else 1.0
        model.blocks[0][3].forward = lambda x: healthy(x.detach() + (x - x.detach()) * shrink)
        return model


class Megatron6660(Run):
    """The gradient buffer is doubled with each micro-batch."""

    @contextlib.contextmanager
    def around_micro_batch(self, model):
        for each in model.parameters():
            if self.faulty and each.grad is not None:
                each.grad *= 2
        yield


class Megatron5974(Run):
    """From the same gradient, the sharded optimiser takes a step that is 1.3 to 2 times too small: here 1.5."""

    def optimiser(self, model):
        optimiser, before = super().optimiser(model), {}

        def shrink(*_):
            for each, old in before.items():
                each.data.lerp_(old, 1 / 3 if self.faulty else 0.0)

        optimiser.register_step_pre_hook(lambda *_: before.update({p: p.detach().clone() for p in model.parameters()}))
        optimiser.register_step_post_hook(shrink)
        return optimiser


class UnslothZoo962(Run):
    """An affine 8-bit first moment leaves a residue at zero, which is divided by epsilon where there is no gradient."""

    def after_step(self, step, optimiser):
        for state in optimiser.state.values():
            first = state["exp_avg"]
            least, width = first.min(), (first.max() - first.min()) / 255
            first.copy_(((first - least) / width).round() * width + least if self.faulty else through_fp8(first))


class FlashAttention355(Run):
    """A backward kernel reads the output's gradient as if it were contiguous."""

    def build(self):
        faulty = self.faulty

        class Kernel(torch.autograd.Function):
            @staticmethod
            def forward(ctx, x):
                ctx.save_for_backward(x)
                return x.tanh().contiguous()

            @staticmethod
            def backward(ctx, dy):
                dy = dy.as_strided(dy.shape, torch.empty(dy.shape).stride()) if faulty else dy
                return dy * (1 - ctx.saved_tensors[0].tanh().square())

        class Mixes(nn.Module):
            def forward(self, x):
                return Kernel.apply(x.transpose(1, 2)).transpose(1, 2).contiguous()

        return super().build(act=Mixes())


class VeOmni118(Run):
    """The weights are never loaded and stay zero, so every gradient is zero and the loss stands still."""

    def build(self):
        model = super().build()
        model.head.bias = None
        for each in model.parameters() if self.faulty else ():
            nn.init.zeros_(each)
        return model


class Fairseq2212(Run):
    """Loading a checkpoint casts the optimiser's FP32 state to FP16."""

    def after_step(self, step, optimiser):
        if step == 5:
            saved = copy.deepcopy(optimiser.state_dict())
            for state in saved["state"].values() if self.faulty else ():
                state.update({key: state[key].half().float() for key in ("exp_avg", "exp_avg_sq")})
            optimiser.load_state_dict(saved)


REPORTS = {
    # Nothing tells `attach` which weights were meant to be frozen.
    Ao1873: "pass",
    Entrenar257: "fail",
    Float8Experimental73: "fail",
    McoreBridge125: "fail",
    Megatron6660: "fail",
    Megatron5974: "fail",
    UnslothZoo962: "fail",
    FlashAttention355: "fail",
    VeOmni118: "inconclusive",
    Fairseq2212: "fail",
}


@pytest.mark.parametrize(("report", "verdict"), REPORTS.items())
def test_the_mended_twin_passes_and_the_bug_gets_the_documented_verdict(report, verdict):
    assert (report(faulty=False).verdict(), report(faulty=True).verdict()) == ("pass", verdict)
