"""From the summed gradients to the new weights: master copies, optimisers' states and their hooks."""

import pytest
import torch
from torch import nn

from fp8gate.kernels.quantise import quantise
from fp8gate.kernels.recipes import RECIPES
from fp8gate.stages.tools.faults.workloads import OwnLinear, through_fp8
from fp8gate.stages.training.probes.taps.fp8_values import codes_in, run_around


def through(recipe, x):
    return quantise(x.view(-1, x.shape[-1]), RECIPES[recipe], "input").dequantise().view_as(x)


@pytest.mark.parametrize("recipe", ["tensorwise", "rowwise", "blockwise", "mxfp8"])
def test_values_that_passed_through_fp8_are_told_from_others(recipe):
    x = torch.randn(16, 256, generator=torch.Generator().manual_seed(0))
    for place in range(0, x.numel(), 37):
        assert codes_in(run_around(through(recipe, x), place), 2.0**-21) >= 8
        assert codes_in(run_around(through(recipe, x).bfloat16(), place), 2.0**-6) is not None
        assert codes_in(run_around(x, place), 2.0**-6) is None


def test_gradients_of_the_opposite_sign_are_no_common_factor(loop):
    model = loop.mlp()
    for each in model.parameters():
        each.register_hook(torch.neg)
    assert "-1 times as large" in loop.objections(model, steps=1)["gradient_sums"]


def test_nor_are_wgrads_that_are_all_wrong_alike(loop):
    class Doubles(OwnLinear):
        def wgrad(self, cast_dy, x):
            return 2 * super().wgrad(cast_dy, x)

    model = loop.mlp(norm=nn.Identity(), up=Doubles(32, 64, bias=False), down=Doubles(64, 32, bias=False))
    assert "wgrad" in loop.objections(model, steps=1)["layers"]


class Exchanges(torch.optim.Adam):
    """Its gradients pass through `exchange`, as one bucket."""

    def __init__(self, model, exchange):
        super().__init__(model.parameters())

        def hook(*_):
            gradients = [each.grad for each in model.parameters()]
            nn.utils.vector_to_parameters(exchange(nn.utils.parameters_to_vector(gradients)), gradients)

        self.register_step_pre_hook(hook)


@pytest.mark.parametrize(("penalty", "checks"), [(0, []), (1e6, ["gradient_sums"])])
def test_one_scale_for_a_bucket_may_not_wipe_out_a_matrix(loop, penalty, checks):
    model = loop.mlp()
    how = {"call": lambda x: model(x) + penalty * (model.down.bias - model.down.bias.detach())}
    assert list(loop.objections(model, steps=1, optimiser=Exchanges(model, through_fp8), **how)) == checks


@pytest.mark.parametrize(("steps", "checks"), [(10, []), (11, ["finite"])])
def test_replacing_gradients_that_are_not_finite_is_no_cure_if_they_never_are(loop, steps, checks):
    model = loop.mlp()
    how = {"call": lambda x: model(x) + (0 * model.norm.weight).sqrt()}
    optimiser = Exchanges(model, lambda bucket: bucket.nan_to_num(0.0, 0.0, 0.0))
    assert list(loop.objections(model, steps=steps, optimiser=optimiser, **how)) == checks


class OnCopies:
    """Adam on FP32 copies of the parameters, or on one flat copy."""

    def __init__(self, model, *, flat=False, write=torch.Tensor.copy_, shift=0):
        self.model, self.flat, self.write, self.shift = model, flat, write, shift
        self.copies = [nn.Parameter(each.detach().clone()) for each in self.packed(list(model.parameters()))]
        self.adam, self.zero_grad = torch.optim.Adam(self.copies, lr=3e-3), model.zero_grad

    def packed(self, tensors):
        return [nn.utils.parameters_to_vector(tensors)] if self.flat else tensors

    def step(self):
        parameters = list(self.model.parameters())
        for copy, gradient in zip(self.copies, self.packed([each.grad for each in parameters]), strict=True):
            copy.grad = gradient.roll(self.shift)
        self.adam.step()
        values = nn.utils.parameters_to_vector(self.copies).detach().split([each.numel() for each in parameters])
        for parameter, new in zip(parameters, values, strict=True):
            self.write(parameter.data, new.view_as(parameter))


@pytest.mark.parametrize(
    ("how", "check", "text"),
    [
        ({"flat": True}, None, None),
        ({"write": lambda old, new: old.copy_(through_fp8(new) if new.ndim == 2 else new)}, None, None),
        ({"flat": True, "shift": 1}, "gradient_sums", "up.weight gradient"),
        ({"write": lambda old, new: old[:16].copy_(new[:16])}, "masters", "it is not written back"),
    ],
)
def test_the_model_and_the_optimisers_copies_stay_in_step(loop, how, check, text):
    model = loop.mlp()
    found = loop.objections(model, optimiser=OnCopies(model, **how))
    assert text in found[check] if check else found == {}


@pytest.mark.parametrize(("layer", "recipe"), [("head", "tensorwise"), ("up", "mxfp8")])
@pytest.mark.parametrize(("steps", "checks"), [(range(13), ["masters"]), ([1], [])], ids=["always", "once"])
def test_no_master_may_keep_passing_through_fp8(loop, layer, recipe, steps, checks):
    model = loop.mlp(head=nn.Linear(32, 32))
    weight = model.get_submodule(layer).weight.data
    found = loop.objections(model, each_step=lambda step: step in steps and weight.copy_(through(recipe, weight)))
    assert list(found) == checks


class Lion(torch.optim.Optimizer):
    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 1e-3})

    def step(self):
        for each in self.param_groups[0]["params"]:
            moment = self.state[each].setdefault("exp_avg", torch.zeros_like(each))
            each.data.sub_(moment.lerp(each.grad, 0.1).sign(), alpha=1e-3)
            moment.lerp_(each.grad, 0.01)


@pytest.mark.parametrize("kind", [Lion, torch.optim.RMSprop, torch.optim.Adagrad, torch.optim.NAdam])
@pytest.mark.parametrize("underflows", [False, True])
def test_the_state_of_other_optimisers_than_adam_may_not_underflow(loop, kind, underflows):
    model = loop.mlp()
    optimiser = kind(model.parameters())

    def store(_):
        for value in (value for state in optimiser.state.values() for value in state.values() if value.ndim):
            value.copy_(value.to(torch.float8_e4m3fn if underflows else torch.bfloat16))

    assert list(loop.objections(model, steps=8, optimiser=optimiser, each_step=store)) == ["update"] * underflows


def test_a_moment_that_overflows_between_probes_fails_though_the_weights_stay_finite(loop):
    model, steps = loop.mlp(), []
    model.up.weight.register_hook(lambda gradient: gradient * 1e30 if steps[-1] == 23 else gradient)
    found = loop.objections(
        model, steps=24, optimiser=(_ := torch.optim.Adam(model.parameters())), each_step=steps.append
    )
    assert all(each.isfinite().all() for each in model.parameters())
    assert "up.weight exp_avg_sq" in found["finite"]


def test_an_optimisers_own_hook_may_set_its_learning_rate(loop):
    model = loop.mlp()
    optimiser = torch.optim.Adam(model.parameters(), lr=1.0)
    optimiser.register_step_pre_hook(lambda own, *_: own.param_groups[0].update(lr=own.param_groups[0]["lr"] / 100))
    assert loop.objections(model, steps=2, optimiser=optimiser) == {}
    assert len(optimiser._optimizer_step_pre_hooks) == 1
