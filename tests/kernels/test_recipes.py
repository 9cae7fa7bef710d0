"""Recipes that treat their GEMMs differently."""

import copy
import json
from dataclasses import asdict, replace

import pytest
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from torch import nn
from torchao.float8 import Float8LinearConfig, convert_to_float8_training

from fp8gate.kernels.accumulators import Accumulation
from fp8gate.kernels.backends import Unsupported, open_backend
from fp8gate.kernels.backends.te_backward import save_weight_in_bf16
from fp8gate.kernels.bounds import measure
from fp8gate.kernels.quantise import Quantised, operand_of, quantise
from fp8gate.kernels.recipes import GEMMS, NAMED, OPERAND_FIELDS, PRECISIONS, RECIPES, Cast, Recipe, recipe_named
from fp8gate.stages.conformance import definition
from fp8gate.stages.conformance.alone.subjects import layer_of_backend
from fp8gate.stages.conformance.alone.suites import check_backend, check_layer

CASTS = st.sampled_from(
    [None, None, Cast(format="bf16"), Cast(format="e5m2"), Cast(block_rows=0), Cast(block_k=16, scale_rule="mx_up")]
)


def tensors():
    torch.manual_seed(0)
    return nn.Linear(160, 48, bias=False), torch.randn(96, 160).bfloat16(), 1e-4 * torch.randn(96, 48).bfloat16()


def step(layer, x, dy):
    x = x.clone().requires_grad_()
    y = layer(x)
    return y.detach(), *torch.autograd.grad(y, (x, layer.weight), dy.to(y.dtype))


def test_a_recipe_stored_before_there_were_exceptions_has_none():
    stored = {"name": "tensorwise", "flavour": "ocp", "gradient_format": "e5m2", "history": 0, "fast_fprop": True}
    assert Recipe(**stored) == RECIPES["tensorwise"]
    assert all(recipe.uniform and recipe.cast("wgrad", "input") == recipe for recipe in RECIPES.values())


def test_exceptions_survive_json():
    recipe = NAMED["rowwise_with_gw_hp"]
    assert {Recipe(**json.loads(json.dumps(asdict(recipe))))} == {recipe}


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("rowwise", dict.fromkeys(GEMMS, "bf16"), "no GEMM is left"),
        ("rowwise", {"fprop": "dequantised"}, "unknown fprop"),
        ("rowwise", {"wgrad": "bf16", "wgrad_input": Cast(block_rows=0)}, "no effect"),
        ("rowwise", {"wgrad_input": Cast(format="e2m1")}, "unknown wgrad_input.format"),
        ("rowwise", {"wgrad_input": Cast(format="bf16", block_k=32)}, "takes no block"),
        ("rowwise", {"wgrad_input": Cast(block_k=3)}, "power of two"),
        ("delayed", {"dgrad_gradient": Cast(format="e4m3")}, "one scale for the gradient"),
    ],
)
def test_exceptions_that_make_no_sense_are_refused(name, changes, message):
    with pytest.raises(ValueError, match=message):
        recipe_named(name, **changes)


@pytest.mark.parametrize("backend", ["emulated", "torchao"])
def test_rowwise_with_gw_hp_is_torchaos(backend):
    master, x, dy = tensors()
    # Rows so small that they underflow show whether dgrad gives the weight one scale.
    master.weight.data[:, :8] *= 2.0**-16
    config = replace(Float8LinearConfig.from_recipe_name("rowwise_with_gw_hp"), emulate=True)
    theirs = convert_to_float8_training(copy.deepcopy(master), config=config)
    ours = open_backend(backend, NAMED["rowwise_with_gw_hp"], "cpu").linear(master)
    for got, expected in zip(step(ours, x, dy), step(theirs, x, dy), strict=True):
        assert (got == expected).float().mean() > 0.99


def test_a_dequantised_backward_pass_multiplies_what_fprop_did():
    master, x, dy = tensors()
    recipe = recipe_named("blockwise", dgrad="dequantised", wgrad="dequantised")
    _, dx, dweight = step(open_backend("emulated", recipe, "cpu").linear(master), x, dy)
    weight, seen = (quantise(*each).dequantise() for each in ((master.weight, recipe, "weight"), (x, recipe, "input")))
    assert torch.equal(dx, (dy.float() @ weight).bfloat16())
    assert torch.equal(dweight.bfloat16(), (dy.float().T @ seen).bfloat16())


@settings(max_examples=60, deadline=None, derandomize=True)
@given(
    st.sampled_from(["tensorwise", "rowwise", "mxfp8"]),
    st.tuples(st.sampled_from(PRECISIONS[:2]), *[st.sampled_from(PRECISIONS)] * 2),
    st.tuples(*[CASTS] * 6),
)
def test_the_layer_and_both_oracles_agree_on_any_exceptions(name, precisions, casts):
    modes = dict(zip(GEMMS, precisions, strict=True))
    own = {key: cast for key, cast in zip(OPERAND_FIELDS, casts, strict=True) if modes[key[:5]] == "fp8"}
    try:
        recipe = recipe_named(name, **modes, **own)
    except ValueError:
        assume(False)
    master, x, dy = tensors()
    weight = master.weight.detach()
    operands = {
        "fprop": ((x, "input"), (weight, "weight")),
        "dgrad": ((dy, "gradient"), (weight.T, "weight")),
        "wgrad": ((dy.T, "gradient"), (x.T, "input")),
    }
    for gemm, result in zip(GEMMS, step(open_backend("emulated", recipe, "cpu").linear(master), x, dy), strict=True):
        defined = [definition.operand(tensor, recipe, gemm, role) for tensor, role in operands[gemm]]
        assert measure(result, *defined, Accumulation()).ok
        for (tensor, role), expected in zip(operands[gemm], defined, strict=True):
            assert torch.equal(operand_of(tensor, recipe, gemm, role).dequantise(), expected.dequantise())


@pytest.mark.parametrize("parts", [1, 2, 16])
@pytest.mark.parametrize("draw", [torch.randn, torch.rand])
def test_a_gpus_bf16_gemm_may_split_its_sum_but_not_use_fp8_or_grow(parts, draw):
    torch.manual_seed(0)
    a, b = draw(2, 128, 2048).bfloat16().float()
    operands = Quantised.in_bf16(a), Quantised.in_bf16(b), Accumulation("hopper", 128)
    split = sum(
        (left @ right.T).bfloat16().float() for left, right in zip(*(x.chunk(parts, 1) for x in (a, b)), strict=True)
    )
    assert measure(split.bfloat16(), *operands).ok
    assert not measure(1.02 * split, *operands).ok
    if draw is torch.randn:
        assert not measure(quantise(a, RECIPES["rowwise"], "input").dequantise() @ b.T, *operands).ok


@pytest.mark.parametrize(
    ("backend", "recipe"),
    [
        ("emulated", NAMED["rowwise_with_gw_hp"]),
        *(
            pytest.param(*each, marks=pytest.mark.slow)
            for each in (
                ("torchao", NAMED["rowwise_with_gw_hp"]),
                ("torchao", recipe_named("tensorwise", wgrad="bf16")),
                ("emulated", recipe_named("delayed", history=4, wgrad="bf16")),
                ("emulated", recipe_named("tensorwise", dgrad="dequantised", wgrad="dequantised")),
            )
        ),
    ],
)
def test_backends_conform_with_exceptions(backend, recipe):
    findings = check_backend(open_backend(backend, recipe, "cpu"))
    assert [each.message for each in findings if each.status != "pass"] == []


@pytest.mark.slow
@pytest.mark.parametrize(("runs", "declared"), [("fp8", "bf16"), ("bf16", "fp8"), ("dequantised", "bf16")])
def test_a_wgrad_in_another_precision_than_declared_fails(runs, declared):
    subject = layer_of_backend(open_backend("emulated", recipe_named("rowwise", wgrad=runs), "cpu"))
    report = check_layer(replace(subject, recipe=recipe_named("rowwise", wgrad=declared)))
    assert {each.check for each in report.findings if each.status == "fail"} == {"wgrad"}


def test_torchao_refuses_the_exceptions_that_it_lacks():
    with pytest.raises(Unsupported, match="dgrad=fp8"):
        open_backend("torchao", recipe_named("rowwise", dgrad="bf16"), "cpu")


def test_only_the_weight_is_saved_in_bf16_for_transformer_engine():
    master, x, dy = tensors()
    rounded = master.weight.detach().bfloat16()

    class Gemms(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, weight):
            ctx.save_for_backward(x, weight)
            return x @ weight.T

        @staticmethod
        def backward(ctx, gradient):
            x, weight = ctx.saved_tensors
            return gradient.bfloat16() @ weight, gradient.T @ x

    master.__class__ = type("Saving", (nn.Linear,), {"forward": lambda self, x: Gemms.apply(x, self.weight)})
    save_weight_in_bf16(master)
    assert torch.equal(step(master, x.float(), dy)[1], (dy @ rounded).float())
