"""A hand-written trainer under `attach`: habits that must pass, and faults between the batch and the new weights."""

import pytest
import torch
from torch import nn
from torch.nn import functional

from fp8gate import attach
from fp8gate.stages.tools.faults.workloads import AdamInFp8, OwnLinear, through_fp8, use_fp8


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.embedding, self.norm = nn.Embedding(64, 32), nn.RMSNorm(32)
        self.up, self.act, self.down = OwnLinear(32, 64), nn.GELU(), OwnLinear(64, 32)
        self.head = nn.Linear(32, 64)
        use_fp8(self, "tensorwise")

    def forward(self, tokens):
        x = self.embedding(tokens)
        return self.head(x + self.down(self.act(self.up(self.norm(x)))))


class Trainer:
    recipe, steps, accept = "tensorwise", 12, ()

    def build(self):
        return Net()

    def optimisers(self):
        return [torch.optim.AdamW(self.model.parameters(), lr=3e-3)]

    def loss(self):
        tokens = torch.randint(64, (4, 16), generator=self.random)
        return functional.cross_entropy(self.model(tokens).flatten(0, 1).float(), (tokens.flatten() * 3) % 64)

    def gradients(self, step):
        for _ in range(2):
            self.loss().backward()

    def before_update(self):
        pass

    def step(self, step):
        self.gradients(step)
        self.before_update()
        for optimiser in self.all:
            optimiser.step()
        self.model.zero_grad()

    def train(self, watched=True):
        self.model, self.random = self.build(), torch.Generator().manual_seed(0)
        self.all = self.optimisers()
        attachment = attach(self.model, recipe=self.recipe, accept=self.accept) if watched else None
        for step in range(1, self.steps + 1):
            self.step(step)
        self.weights = torch.cat([each.detach().flatten() for each in self.model.parameters()])
        if attachment:
            attachment.close()
            self.report = attachment.report()
            self.open = {each.check: each for each in self.report.findings if each.status not in ("pass", "warn")}
        return self


class ClipsByNorm(Trainer):
    def before_update(self):
        nn.utils.clip_grad_norm_(self.model.parameters(), 0.05)


class ClipsByValue(Trainer):
    def before_update(self):
        nn.utils.clip_grad_value_(self.model.parameters(), 0.01)


class ClipsEachParameter(Trainer):
    def before_update(self):
        for each in self.model.parameters():
            nn.utils.clip_grad_norm_(each, 0.1)


class DecaysByHand(Trainer):
    def before_update(self):
        for each in self.model.parameters():
            each.grad.add_(each.detach(), alpha=0.01)


class HasTwoOptimisers(Trainer):
    def optimisers(self):
        matrices, others = ([p for p in self.model.parameters() if (p.ndim == 2) == kind] for kind in (True, False))
        return [torch.optim.Muon(matrices, lr=0.01), AdamInFp8(others, lr=3e-3)]


class GivesAClosure(Trainer):
    def step(self, step):
        self.all[0].step(lambda: self.gradients(step))
        self.model.zero_grad()


class SkipsOverflows(Trainer):
    def step(self, step):
        self.scaler = getattr(self, "scaler", None) or torch.amp.GradScaler("cpu", init_scale=2.0**10)
        self.scaler.scale(self.loss() * (torch.inf if step in (1, 5) else 1)).backward()
        self.scaler.step(self.all[0])
        self.scaler.update()
        self.model.zero_grad()


class KeepsFp32Copies(Trainer):
    def optimisers(self):
        self.copies = [nn.Parameter(each.detach().clone()) for each in self.model.parameters()]
        return [torch.optim.AdamW(self.copies, lr=3e-3)]

    def before_update(self):
        for copy, each in zip(self.copies, self.model.parameters(), strict=True):
            copy.grad = each.grad

    def step(self, step):
        super().step(step)
        for copy, each in zip(self.copies, self.model.parameters(), strict=True):
            self.write_back(copy, each)

    def write_back(self, copy, parameter):
        parameter.data.copy_(copy)


class LogsAGradient(Trainer):
    def gradients(self, step):
        loss = self.loss()
        torch.autograd.grad(loss, self.model.down.weight, retain_graph=True)
        loss.backward()


class StepsInBackward(Trainer):
    def optimisers(self):
        own = {each: torch.optim.SGD([each], lr=0.1) for each in self.model.parameters()}

        def update(parameter):
            own[parameter].step()
            own[parameter].zero_grad()

        for each in own:
            each.register_post_accumulate_grad_hook(update)
        return []

    def gradients(self, step):
        self.loss().backward()


class AccumulatesInFp8(Trainer):
    def before_update(self):
        for each in self.model.parameters():
            each.grad = through_fp8(each.grad)


class StacksItsProjections(Trainer):
    class Stacked(nn.Linear):
        def forward(self, x):
            return torch.einsum("...k,snk->...sn", x, self.weight).flatten(-2)

    def build(self):
        model = Net()
        model.head = self.Stacked(32, 32, bias=False)
        model.head.weight = nn.Parameter(torch.randn(2, 32, 32) / 6)
        return model


class CompilesAStatefulModel(Trainer):
    class Counts(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("calls", torch.zeros(()))

        def forward(self, x):
            self.calls += 1
            return functional.dropout(functional.gelu(x), 0.1) * (1 + self.calls / 100)

    def build(self):
        model = Net()
        model.act = self.Counts()
        torch.compiler.reset()
        return torch.compile(model, backend="eager")


HEALTHY = [
    ClipsByNorm,
    ClipsByValue,
    ClipsEachParameter,
    DecaysByHand,
    HasTwoOptimisers,
    GivesAClosure,
    SkipsOverflows,
    KeepsFp32Copies,
    LogsAGradient,
    StepsInBackward,
    AccumulatesInFp8,
    StacksItsProjections,
    CompilesAStatefulModel,
]


@pytest.mark.parametrize("trainer", HEALTHY)
def test_a_healthy_habit_passes_and_keeps_every_bit(trainer):
    run = trainer().train()
    assert {check: each.message for check, each in run.open.items()} == {}
    assert "gradient_sums" in {each.check for each in run.report.findings}
    assert torch.equal(run.weights, trainer().train(watched=False).weights)


class NeverClears(Trainer):
    def step(self, step):
        self.gradients(step)
        self.all[0].step()


class ClearsBetweenMicroBatches(Trainer):
    def gradients(self, step):
        for _ in range(2):
            self.model.zero_grad()
            self.loss().backward()


class NeverWritesBack(KeepsFp32Copies):
    def write_back(self, copy, parameter):
        if parameter is not self.model.up.weight:
            super().write_back(copy, parameter)


class LeavesOutANorm(Trainer):
    def optimisers(self):
        return [torch.optim.AdamW(each for each in self.model.parameters() if each is not self.model.norm.weight)]


class CastsGradientsUnscaled(Trainer):
    def before_update(self):
        for each in self.model.parameters():
            each.grad = each.grad.to(torch.float8_e4m3fn).float()


class ScalesAGradientInAHook(Trainer):
    def build(self):
        model = Net()
        model.norm.register_forward_hook(lambda _, __, y: (y + y.detach()) / 2)
        return model


class DiesAtTheLastStep(Trainer):
    def gradients(self, step):
        super().gradients(step)
        self.model.norm.weight.grad[0] = torch.inf if step == self.steps else 0.0 + self.model.norm.weight.grad[0]


@pytest.mark.parametrize(
    ("trainer", "check", "text"),
    [
        (NeverClears, "gradient_sums", "first seen at step 11: is not, for the optimiser, the sum of its 2 parts"),
        (ClearsBetweenMicroBatches, "gradient_sums", "are cleared before the optimiser has them"),
        (NeverWritesBack, "masters", "up.weight values, first seen at step 11: differs from the copy"),
        (LeavesOutANorm, "masters", "norm weight, first seen at step 11: gets gradients but is as it was"),
        (CastsGradientsUnscaled, "gradient_sums", "first seen at step 1"),
        (ScalesAGradientInAHook, "gradients", "norm output, first seen at step 1: has its gradient changed by a hook"),
        (DiesAtTheLastStep, "finite", "norm.weight values, first seen at step 12"),
    ],
)
def test_a_fault_beside_the_layers_fails(trainer, check, text):
    finding = trainer().train().open[check]
    assert finding.status == "fail"
    assert text in finding.message


def test_weights_that_never_move_are_no_pass():
    class Stands(Trainer):
        def optimisers(self):
            return [torch.optim.AdamW(self.model.parameters(), lr=0.0)]

    run = Stands().train()
    assert (run.report.verdict, list(run.open)) == ("inconclusive", ["movement"])


class CastsAnActivation(Trainer):
    class Cast(nn.Module):
        def __init__(self):
            super().__init__()
            self.mix = nn.Parameter(torch.eye(64))

        def forward(self, x):
            return (x + (through_fp8(x) - x).detach()) @ self.mix

    steps = 2

    def build(self):
        model = Net()
        model.act = self.Cast()
        return model


def test_fp8_that_no_check_judged_is_named_stays_in_the_share_and_can_be_accepted():
    run = CastsAnActivation().train()
    assert (run.report.verdict, list(run.open["unjudged"].details["places"])) == ("inconclusive", ["act"])
    assert "workloads.py" in run.open["unjudged"].message

    accepting = CastsAnActivation()
    accepting.accept = ["act"]
    found = {each.check: each for each in accepting.train().report.findings}
    assert (accepting.report.verdict, found["accepted"].status) == ("pass", "warn")
    assert found["audit"].value == pytest.approx(2 / 5)


def test_a_layer_whose_recipe_nobody_names_is_not_failed():
    trainer = Trainer()
    trainer.recipe, trainer.steps = None, 1
    assert trainer.train().report.verdict == "inconclusive"
    assert "give attach its recipe" in trainer.open["unjudged"].message


@pytest.mark.parametrize(("factor", "dtype_is_fixed", "fails"), [(2, True, False), (2, False, False), (3, False, True)])
def test_a_kernel_that_takes_bf16_alone_is_not_failed_for_what_it_does_to_fp32(factor, dtype_is_fixed, fails):
    class Double(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x * (-7 if dtype_is_fixed and x.dtype != torch.bfloat16 else 2)

        @staticmethod
        def backward(ctx, dy):
            return dy * factor

    class WithKernel(Net):
        def forward(self, tokens):
            return Double.apply(super().forward(tokens).bfloat16())

    class UsesIt(Trainer):
        def build(self):
            return WithKernel()

    assert [each.status for each in UsesIt().train().open.values()] == ["fail"] * fails
