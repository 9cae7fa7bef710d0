"""Gradients that are cut off or written by hand outside the linear layers, and healthy code that resembles them."""

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from fp8gate.stages.tools.faults.workloads import OwnLinear, through_fp8, use_fp8


class Around(nn.Module):
    """A parent module whose code is `how(self, x)`."""

    def __init__(self, how, inner=None):
        super().__init__()
        self.how, self.inner = how, inner or nn.Identity()
        self.gain = nn.Parameter(torch.linspace(0.5, 1.5, 32))

    def forward(self, x):
        return self.how(self, x)


def in_no_grad(own, x):
    with torch.no_grad():
        shift = x * own.gain
    return x + shift


def in_reentrant_checkpoint(own, x):
    return x + checkpoint(lambda ones: ones * own.gain, torch.ones(32), use_reentrant=True)


@pytest.mark.filterwarnings("ignore:None of the inputs")
@pytest.mark.parametrize(
    ("how", "status"),
    [
        (lambda own, x: x * own.gain.detach(), "fail"),
        (lambda own, x: x * own.gain.data[5:6], "fail"),
        (lambda own, x: x + (x * own.gain).detach(), "fail"),
        (in_reentrant_checkpoint, "fail"),
        (in_no_grad, "inconclusive"),
    ],
)
def test_a_parameter_that_the_loss_depends_on_must_get_a_gradient(loop, how, status):
    found = loop.objections(loop.mlp(last=Around(how)), steps=2)
    assert list(found) == ["cut_off"]
    assert found["cut_off"].startswith(f"{status}: no gradient reaches last.gain at step 1")
    assert loop.objections(loop.mlp(last=Around(how)), steps=2, accept=["last"]) == {}


@pytest.mark.parametrize(
    "how",
    [
        lambda own, x: x + torch.zeros_like(own.gain),
        lambda own, x: ((x * own.gain).sum().item(), x)[1],
        lambda own, x: x * functional.one_hot((x + own.gain).argmax(-1), 32),
    ],
    ids=["its shape", "logged", "picks experts"],
)
def test_an_unused_parameter_need_not(loop, how):
    assert loop.objections(loop.mlp(last=Around(how)), steps=2) == {}


def test_nor_one_that_follows_an_ema_or_that_no_optimiser_holds(loop):
    model = loop.mlp(last=Around(lambda own, x: x * own.gain.detach()))
    assert loop.objections(model, steps=2, each_step=lambda _: model.last.gain.data.mul_(0.99)) == {}
    assert loop.objections(model, steps=2, optimiser=torch.optim.Adam(model[:-1].parameters())) == {}


def test_parameters_in_one_buffer_are_told_apart(loop):
    model = loop.mlp(last=Around(lambda own, x: x))
    nn.utils.vector_to_parameters(nn.utils.parameters_to_vector(model.parameters()), model.parameters())
    assert loop.objections(model, steps=2) == {}


def test_a_cut_inside_compiled_code_is_found(loop):
    torch.compiler.reset()
    model = loop.mlp(last=torch.compile(Around(lambda own, x: x * own.gain.detach()), backend="eager"))
    assert "last.gain" in loop.objections(model, steps=2)["cut_off"]


def test_a_norm_may_not_ignore_its_bias(loop):
    class Ignores(nn.LayerNorm):
        def forward(self, x):
            return functional.layer_norm(x, (32,), self.weight)

    assert "fail: no gradient reaches norm.bias" in loop.objections(loop.mlp(norm=Ignores(32)), steps=2)["cut_off"]


def test_an_fp8_layer_that_its_parent_bypasses_is_no_pass(loop):
    bypass = Around(lambda own, x: functional.linear(x, own.inner.weight, own.inner.bias), OwnLinear(32, 32))
    assert "last.inner (it should run in FP8" in loop.objections(loop.mlp(last=bypass), steps=1)["unjudged"]


def tanh_as(style, slope):
    """`slope(y)` is the derivative that it claims."""

    class Tanh(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, *_):
            ctx.save_for_backward(x.tanh())
            return x.tanh()

        @staticmethod
        def backward(ctx, dy):
            return dy * slope(*ctx.saved_tensors), *[None] * (len(ctx.needs_input_grad) - 1)

    def setup_context(ctx, inputs, output):
        ctx.save_for_backward(output)

    class InPlace(torch.autograd.Function):
        """As fused kernels do, unknown to autograd."""

        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return x.tanh()

        @staticmethod
        def backward(ctx, dy):
            (x,) = ctx.saved_tensors
            dy.data.mul_(x.data.copy_(slope(x.tanh())))
            return dy

    if style == "operator":
        operator = torch.library.custom_op("tests::tanh", torch.tanh, mutates_args=(), schema="(Tensor x) -> Tensor")
        operator.register_autograd(lambda ctx, dy: Tanh.backward(ctx, dy)[0], setup_context=setup_context)
        return operator
    if style == "setup_context":
        methods = {"forward": staticmethod(lambda x: x.tanh()), "setup_context": staticmethod(setup_context)}
        return type("Later", (Tanh,), methods).apply
    return {"tuple": lambda x: Tanh.apply(x, (1, 2)), "in place": InPlace.apply}.get(style, Tanh.apply)


@pytest.mark.parametrize("style", ["loss", "tuple", "setup_context", "operator", "in place"])
@pytest.mark.parametrize(("power", "checks"), [(2, []), (1, ["gradients"])])
def test_a_function_is_held_to_its_slope_however_it_is_written(loop, style, power, checks):
    tanh = tanh_as(style, lambda y: 1 - y**power)
    model = loop.mlp(last=Around(lambda own, x: x if style == "loss" else tanh(x * 1)))
    call = (lambda x: tanh(model(x))) if style == "loss" else None
    assert list(loop.objections(model, call=call)) == checks


@pytest.mark.parametrize(("wrong_call", "checks"), [(None, []), (2, ["gradients"]), (3, ["gradients"])])
def test_a_module_is_checked_in_its_later_micro_batches_and_may_reuse_its_gradient(loop, wrong_call, checks):
    class Scale(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, factor):
            ctx.factor = factor
            return x * 2

        @staticmethod
        def backward(ctx, dy):
            dy.data.mul_(ctx.factor)
            return dy, None

    class Doubles(nn.Module):
        calls = -1

        def forward(self, x):
            self.calls += 1
            return Scale.apply(x, 3 if self.calls % 4 == wrong_call else 2)

    assert list(loop.objections(loop.mlp(act=Doubles()), steps=11, micro_batches=4)) == checks


@pytest.mark.parametrize(("sums_repeats", "checks"), [(True, []), (False, ["gradients"])])
def test_an_embedding_with_padding_is_judged_in_its_other_rows(loop, sums_repeats, checks):
    class Gather(torch.autograd.Function):
        @staticmethod
        def forward(ctx, weight, tokens):
            ctx.tokens = tokens
            return weight[tokens]

        @staticmethod
        def backward(ctx, dy):
            gradient = torch.zeros(8, 32).index_put((ctx.tokens,), dy, accumulate=sums_repeats)
            return gradient.index_fill(0, torch.tensor(0), 0.0), None

    class Embedding(nn.Embedding):
        def forward(self, x):
            return Gather.apply(self.weight, x[:, :8].argmax(1))

    assert list(loop.objections(loop.mlp(norm=Embedding(8, 32, padding_idx=0)), steps=1)) == checks


def test_a_norm_without_parameters_may_not_detach_its_statistics(loop):
    class BareNorm(nn.Module):
        def forward(self, x):
            return x / x.detach().square().mean(-1, keepdim=True).sqrt()

    assert "last input" in loop.objections(loop.mlp(last=BareNorm()), steps=1)["gradients"]


def test_compiled_code_may_not_skip_a_cast(loop):
    class Skips(OwnLinear):
        def wgrad(self, cast_dy, x):
            return cast_dy.T @ (x if torch.compiler.is_compiling() else through_fp8(x))

    torch.compiler.reset()
    use_fp8(layer := Skips(64, 32), "tensorwise")
    model = loop.mlp(down=torch.compile(layer, backend="aot_eager"))
    assert "its input is not cast to FP8" in loop.objections(model, steps=1)["compiled"]


@pytest.mark.parametrize(("same_numbers", "checks"), [(True, []), (False, ["gradients"])])
def test_a_recomputed_pass_must_be_the_first_one(loop, same_numbers, checks):
    def recomputed(own, x):
        return checkpoint(own.inner, x, use_reentrant=True, preserve_rng_state=same_numbers)

    model = loop.mlp(last=Around(recomputed, nn.Sequential(nn.Dropout(0.2), OwnLinear(32, 32))))
    assert list(loop.objections(model, steps=1, micro_batches=2)) == checks


def test_fp8_in_a_hook_on_a_layers_output_is_not_the_layers(loop):
    def hooked(own, x):
        (y := own.inner(x)).register_hook(through_fp8)
        return y

    found = loop.objections(loop.mlp(last=Around(hooked, OwnLinear(32, 32))), steps=1)
    assert "judged: last (FP8 in the backward pass" in found["unjudged"]


def test_fp8_in_a_second_loss_is_not_taken_for_that_of_the_gradients(loop):
    def second_loss(x):
        (y := model(x)).sum().backward(retain_graph=True)
        return y + (through_fp8(y) - y).detach()

    model = loop.mlp()
    assert "judged: loss (FP8 in" in loop.objections(model, steps=1, call=second_loss)["unjudged"]
