import copy
from dataclasses import replace

import pytest
import torch
from torch import nn
from torchao.float8 import Float8LinearConfig, convert_to_float8_training

from fp8gate.kernels.backends import Unsupported, open_backend
from fp8gate.kernels.linear import RoundedLinear
from fp8gate.kernels.recipes import FLAVOURS, RECIPES, recipe_named


def tensors(size=1.0, tokens=96):
    torch.manual_seed(0)
    return nn.Linear(160, 48, bias=False), torch.randn(2, tokens // 2, 160), size * torch.randn(2, tokens // 2, 48)


def step(layer, x, dy):
    x = x.clone().requires_grad_()
    y = layer(x)
    return y.detach(), *torch.autograd.grad(y, (x, layer.weight), dy)


def error(got, expected):
    return ((got.float() - expected.float()).norm() / expected.float().norm()).item()


@pytest.mark.parametrize("name", ["tensorwise", "rowwise"])
def test_the_layer_is_torchaos(name):
    master, x, dy = tensors(1e-4)
    config = replace(Float8LinearConfig.from_recipe_name(name), emulate=True)
    theirs = convert_to_float8_training(copy.deepcopy(master), config=config)
    ours = open_backend("emulated", RECIPES[name], "cpu").linear(master)
    for got, expected in zip(*(step(each, x.bfloat16(), dy.bfloat16()) for each in (ours, theirs)), strict=True):
        # torchao divides by the scale where we multiply by its inverse, which can move a result to the next BF16.
        torch.testing.assert_close(got, expected, rtol=2**-7, atol=1e-6 * expected.abs().max().item())
        assert (got == expected).float().mean() > 0.99


@pytest.mark.parametrize("flavour", FLAVOURS)
@pytest.mark.parametrize("name", RECIPES)
def test_all_three_gemms_carry_fp8s_error_and_no_more(name, flavour):
    master, x, dy = tensors()
    layer = open_backend("emulated", recipe_named(name, flavour=flavour), "cpu").linear(master)
    step(layer, x, dy)
    assert all(0.02 < error(*both) < 0.07 for both in zip(step(layer, x, dy), step(master, x, dy), strict=True))
    assert layer.weight is master.weight


def test_small_gradients_vanish_at_the_first_delayed_step_unless_it_is_primed():
    master, x, dy = tensors(1e-7)
    backend, exact = open_backend("emulated", RECIPES["delayed"], "cpu"), step(master, x, dy)[2]
    assert error(step(backend.linear(master), x, dy)[2], exact) == 1
    primed = backend.linear(master)
    backend.prime({primed: (x.abs().max().item(), dy.abs().max().item())})
    assert error(step(primed, x, dy)[2], exact) < 0.07
    assert master.weight.grad is None


def test_a_delayed_scale_follows_the_largest_amax_in_its_window():
    master, x, dy = tensors()
    backend = open_backend("emulated", recipe_named("delayed", history=2, margin=1), "cpu")
    layer, scales = backend.linear(master), []
    for largest in (4.0, 1.0, 2.0, 0.0, 0.0):
        step(layer, torch.full_like(x, largest), dy)
        with torch.no_grad():
            layer(1000 * x)
        scales.append(backend.delayed_state(layer)["input"].scale.item())
    assert scales == [56, 56, 112, 112, 112]


def test_a_frozen_layer_still_updates_its_delayed_scales():
    master, x, _ = tensors()
    backend = open_backend("emulated", RECIPES["delayed"], "cpu")
    layer = backend.linear(master.requires_grad_(False))
    layer(torch.full_like(x, 2.0))
    assert backend.delayed_state(layer)["input"].scale == 224


def test_the_bias_is_added_and_trained_in_high_precision():
    master = nn.Linear(32, 16)
    y = open_backend("emulated", RECIPES["mxfp8"], "cpu").linear(master)(torch.zeros(5, 32))
    y.sum().backward()
    assert torch.equal(y, master.bias.expand(5, 16))
    assert master.bias.grad.tolist() == [5] * 16


def test_the_cpus_bf16_layer_is_bf16_arithmetic():
    master, x, dy = tensors()
    real = step(copy.deepcopy(master).bfloat16(), x.bfloat16(), dy.bfloat16())
    for got, expected in zip(step(RoundedLinear(master), x, dy), real, strict=True):
        assert (got == expected).float().mean() > 0.99


@pytest.mark.parametrize(
    ("backend", "recipe", "reason"),
    [
        ("te", RECIPES["delayed"], "needs a GPU"),
        ("native", RECIPES["tensorwise"], "needs a GPU"),
        ("torchao", RECIPES["delayed"], "tensorwise and rowwise only"),
        ("torchao", recipe_named("rowwise", scale_rule="exact"), "scale_rule=pow2"),
        ("torchao", recipe_named("rowwise", flavour="fnuz"), "flavour=ocp"),
        ("cutlass", RECIPES["rowwise"], "unknown backend"),
    ],
)
def test_a_backend_says_why_it_cannot_run(backend, recipe, reason):
    with pytest.raises(Unsupported, match=reason):
        open_backend(backend, recipe, "cpu")


def test_emulation_is_always_labelled():
    assert open_backend("auto", RECIPES["rowwise"], "cpu").label == "emulated"
    assert open_backend("torchao", RECIPES["rowwise"], "cpu").label == "torchao (emulated)"
