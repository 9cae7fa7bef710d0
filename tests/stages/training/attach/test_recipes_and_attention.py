"""Recipes that differ by GEMM, torchao's MXFP8 layers, blocks kept in BF16, and attention, under `attach`."""

import sys
from dataclasses import asdict, replace
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torchao.float8 import (
    CastConfig,
    Float8LinearConfig,
    convert_to_float8_training,
    float8_linear,
    float8_training_tensor,
)
from torchao.prototype.mx_formats.utils import to_blocked

from fp8gate import attach
from fp8gate.kernels.attention.emulated import EmulatedAttention
from fp8gate.kernels.backends import open_backend
from fp8gate.kernels.formats import encode_e8m0
from fp8gate.kernels.quantise import quantise
from fp8gate.kernels.recipes import RECIPES, Cast, recipe_named
from fp8gate.stages.tools.faults.attention import ForgetsKeysDescale
from fp8gate.stages.training.engines.command.arm import _merged
from fp8gate.stages.training.probes.taps import attention_tap
from fp8gate.stages.training.probes.taps.te.tensors import codes_of
from fp8gate.validation.attestation import Order, read_records, write_order

TENSORWISE = RECIPES["tensorwise"]


def layers(count=2):
    torch.manual_seed(0)
    return nn.Sequential(*(nn.Linear(32, 32, bias=False) for _ in range(count)))


def on_torchao(name, model=None, keep=lambda name: True):
    config = replace(Float8LinearConfig.from_recipe_name(name), emulate=True)
    return convert_to_float8_training(model or layers(), config=config, module_filter_fn=lambda _, name: keep(name))


def emulated(recipe, model=None):
    return nn.Sequential(*map(open_backend("emulated", recipe, "cpu").linear, model or layers()))


def ordered(loop, model, recipe, **fields):
    settings = {"interval": 1000, "include": ["*"], "exclude": []} | fields
    write_order(loop.folder, Order(precision=recipe.name, recipe=asdict(recipe), steps=2, **settings))
    return attach(model, output=loop.folder)


def judged(loop, model, attachment):
    loop.train(model, 2)
    found = loop.found(attachment)
    return attachment.report().verdict, found


def not_passed(found):
    return {check: each.message for check, each in found.items() if each.status != "pass"}


def test_torchaos_wgrad_in_high_precision_is_read_from_its_layers(loop):
    model = on_torchao("rowwise_with_gw_hp")
    _, found = judged(loop, model, attach(model))
    assert not_passed(found) == {}
    assert (found["audit"].subject, found["audit"].value) == ("rowwise_with_gw_hp", pytest.approx(2 / 3))


@pytest.mark.parametrize(
    ("runs", "order", "cause"),
    [("rowwise", "rowwise_with_gw_hp", "wgrad=fp8"), ("rowwise_with_gw_hp", "rowwise", "wgrad=bf16")],
)
def test_a_gemm_in_another_precision_than_ordered_fails(loop, runs, order, cause):
    model = on_torchao(runs)
    verdict, found = judged(loop, model, attach(model, recipe=order))
    assert verdict == "fail"
    assert cause in found["audit"].message


@pytest.mark.parametrize(
    "recipe",
    [
        recipe_named("blockwise", dgrad="dequantised", wgrad="dequantised"),
        recipe_named("tensorwise", fprop="bf16"),
        recipe_named("rowwise", dgrad_gradient=Cast(format="e5m2"), wgrad_input=Cast(format="bf16")),
    ],
)
def test_any_exceptions_pass_when_they_are_ordered(loop, recipe):
    model = emulated(recipe)
    assert not_passed(judged(loop, model, ordered(loop, model, recipe))[1]) == {}


def test_a_wgrad_that_is_declared_in_bf16_and_runs_in_fp8_fails(loop):
    model = emulated(recipe_named("rowwise", wgrad="bf16"))
    model[1].exceptions = emulated(recipe_named("rowwise", dgrad_weight=Cast(block_rows=1)))[1].exceptions
    verdict, found = judged(loop, model, attach(model))
    assert verdict == "fail"
    assert found["audit"].message.startswith("1 wgrad, first seen at step 1: should run in BF16")


@pytest.mark.parametrize("wrapped", [False, True])
@pytest.mark.parametrize("wgrad_with_hp", [False, True])
def test_torchaos_mxfp8_layers_are_judged(loop, wrapped, wgrad_with_hp):
    pytest.importorskip("torchao.prototype.moe_training.mxfp8_linear")
    from torchao.prototype.moe_training.config import MXFP8TrainingOpConfig
    from torchao.prototype.moe_training.mxfp8_linear import MXFP8Linear
    from torchao.quantization import quantize_
    from torchao.quantization.quantize_.common import KernelPreference

    settings = {"kernel_preference": KernelPreference.EMULATED, "wgrad_with_hp": wgrad_with_hp}
    model = layers() if wrapped else nn.Sequential(*(MXFP8Linear(32, 32, bias=False, **settings) for _ in range(2)))
    if wrapped:
        quantize_(model, MXFP8TrainingOpConfig(**settings))
    verdict, found = judged(loop, model, attach(model))
    assert verdict == "pass", not_passed(found)
    assert (found["audit"].subject, found["audit"].value) == ("mxfp8", pytest.approx(2 / 3 if wgrad_with_hp else 1))


@pytest.mark.parametrize("transposed", [False, True])
def test_swizzled_mx_scales_are_read_as_torchao_writes_them(transposed):
    torch.manual_seed(0)
    cast = quantise(torch.randn(160, 224) * torch.randn(160, 224).mul(4).exp(), RECIPES["mxfp8"], "input")
    swizzled = to_blocked(encode_e8m0(cast.descale))
    storage = type("MXFP8TensorStorage", (SimpleNamespace,), {"__module__": "transformer_engine.pytorch"})(
        _fp8_dtype=SimpleNamespace(name="kFloat8E4M3"),
        _with_gemm_swizzled_scales=True,
        _rowwise_data=cast.data.view(torch.uint8),
        _rowwise_scale_inv=swizzled.view(256, 8),
        _columnwise_data=cast.data.view(torch.uint8).T,
        _columnwise_scale_inv=swizzled.view(8, 256),
    )
    assert torch.equal(codes_of(storage, transposed=transposed).dequantise(), cast.dequantise())


@pytest.mark.parametrize(("converted", "verdict"), [("12", "pass"), ("123", "fail"), ("1", "fail")])
def test_the_blocks_at_the_ends_must_stay_in_bf16(loop, converted, verdict):
    model = nn.Sequential(*(layers(1) for _ in range(4)))
    model = on_torchao("tensorwise", model, lambda name: name[0] in converted)
    assert judged(loop, model, ordered(loop, model, TENSORWISE, blocks_in_bf16=[1, 1]))[0] == verdict


@pytest.mark.parametrize(("skipped", "status"), [(False, "pass"), (True, "fail")])
def test_a_pipelines_stage_may_hold_no_fp8_layer_but_may_not_skip_one(loop, skipped, status):
    records = []
    for model, exclude in ((on_torchao("tensorwise"), []), (layers(), ["0"] if skipped else ["*"])):
        judged(loop, model, ordered(loop, model, TENSORWISE, exclude=exclude))
        records.append(replace(read_records(loop.folder)[0], rank=len(records)))
    assert next(each.status for each in _merged(records, 0.5) if each.check == "audit") == status


class Core(nn.Module):
    """Attention as a user's module, which says nothing of its recipe."""

    def __init__(self, function):
        super().__init__()
        self.function = lambda *args: function(*args)

    def forward(self, q, k, v, causal=False):
        return self.function(q, k, v, causal)


class Attends(nn.Module):
    def __init__(self, core):
        super().__init__()
        torch.manual_seed(0)
        self.qkv, self.core = emulated(TENSORWISE, [nn.Linear(32, 64, bias=False)]), core

    def forward(self, x):
        q, k, v = self.qkv(x).view(1, 64, 4, 16).transpose(1, 2).split([2, 1, 1], dim=1)
        return self.core(q, k, v, causal=True).transpose(1, 2).reshape(x.shape)


def test_fp8_attention_is_judged_only_if_it_is_named(loop):
    model = Attends(Core(EmulatedAttention(TENSORWISE)))
    verdict, found = judged(loop, model, attach(model))
    assert (verdict, list(found["unjudged"].details["places"])) == ("inconclusive", ["core"])
    _, found = judged(loop, model, attach(model, attention="core"))
    assert (not_passed(found), found["attention"].status) == ({}, "pass")


@pytest.mark.parametrize(
    ("function", "part"),
    [
        (ForgetsKeysDescale(TENSORWISE), "dk"),
        (lambda q, k, v, causal: EmulatedAttention(TENSORWISE)(q, k, v), "output"),
        (lambda q, k, v, causal: EmulatedAttention(TENSORWISE)(q, k, v.detach(), causal), "dv"),
    ],
)
def test_a_fault_in_named_attention_fails(loop, function, part):
    model = Attends(Core(function))
    verdict, found = judged(loop, model, attach(model, attention=["core"]))
    assert verdict == "fail"
    assert found["attention"].message.startswith(f"core {part}, first seen at step 1")


def test_attention_that_is_ordered_in_fp8_must_be_seen_and_be_so(loop):
    recipe, plain = replace(TENSORWISE, attention="fp8"), nn.functional.scaled_dot_product_attention
    model = Attends(Core(lambda q, k, v, causal: plain(q, k, v, is_causal=causal, enable_gqa=True)))
    assert judged(loop, model, ordered(loop, model, recipe))[0] == "inconclusive"
    _, found = judged(loop, model, ordered(loop, model, recipe, attention=["core"]))
    assert "should run in FP8 but ran in BF16" in found["audit"].message


@pytest.mark.parametrize(("mask", "verdict"), [("causal", "pass"), ("no_mask", "fail"), ("padding", "inconclusive")])
def test_a_stand_in_for_transformer_engines_attention(loop, monkeypatch, mask, verdict):
    """It has the attributes and the layout of release 2.21's class, and always masks causally."""

    def forward(self, q, k, v):
        return (
            EmulatedAttention(TENSORWISE)(*(x.permute(1, 2, 0, 3) for x in (q, k, v)), True)
            .permute(2, 0, 1, 3)
            .flatten(2)
        )

    recipe = SimpleNamespace(
        fp8_dpa=True, delayed=lambda: True, amax_history_len=16, margin=0, fp8_format=SimpleNamespace(name="HYBRID")
    )
    state = SimpleNamespace(get_fp8_recipe=lambda: recipe, is_fp8_enabled=lambda: True)
    monkeypatch.setitem(
        sys.modules, "transformer_engine.pytorch.quantization", SimpleNamespace(FP8GlobalStateManager=state)
    )
    fields = {"qkv_format": "sbhd", "attn_mask_type": mask, "attention_dropout": 0.0, "softmax_scale": 0.25}
    fields |= {"__module__": "transformer_engine.pytorch", "forward": forward, "fp8_meta": {"recipe": recipe}}

    class Permutes(nn.Module):
        def __init__(self):
            super().__init__()
            self.fused = type("DotProductAttention", (nn.Module,), fields)()

        def forward(self, q, k, v, causal):
            return self.fused(*(x.permute(2, 0, 1, 3) for x in (q, k, v))).view(64, 1, 2, 16).permute(1, 2, 0, 3)

    model = Attends(Permutes())
    assert judged(loop, model, attach(model))[0] == verdict


def test_attention_may_be_given_its_tensors_by_keyword_in_any_order(loop):
    model = Attends(Core(EmulatedAttention(TENSORWISE)))
    model.core.register_forward_pre_hook(
        lambda _, args, kwargs: ((), dict(zip("vkq", args[::-1], strict=True)) | kwargs), with_kwargs=True
    )
    assert not_passed(judged(loop, model, attach(model, attention="core"))[1]) == {}


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize(("part", "verdict"), [(None, "pass"), ("output", "fail"), ("dq", "fail")])
def test_a_head_that_is_not_sampled_is_judged_on_its_first_queries(loop, monkeypatch, causal, part, verdict):
    def function(q, k, v, causal):
        second = torch.tensor([0.0, 1.0]).view(2, 1, 1)
        q = q + (q.detach() - q) * second * (part == "dq")
        return EmulatedAttention(TENSORWISE)(q, k, v, causal) * (1 + second * (part == "output"))

    class TwoHeads(Attends):
        def forward(self, x):
            q, k, v = self.qkv(x)[:, :48].reshape(1, 64, 6, 8).transpose(1, 2).chunk(3, dim=1)
            return self.core(q, k, v, causal).transpose(1, 2).reshape(64, 16).repeat(1, 2)

    monkeypatch.setattr(attention_tap, "LOGITS", 1)
    model = TwoHeads(Core(function))
    got, found = judged(loop, model, attach(model, attention="core"))
    assert got == verdict
    assert part is None or found["attention"].message.startswith(f"core {part}")


@pytest.mark.parametrize(("written_as", "verdict"), [(None, "pass"), (torch.float8_e4m3fn, "fail")])
def test_fnuz_bytes_must_not_be_written_with_the_other_bias(loop, monkeypatch, written_as, verdict):
    forward, gradient = (CastConfig(target_dtype=each) for each in (torch.float8_e4m3fnuz, torch.float8_e5m2fnuz))
    casts = {"cast_config_input": forward, "cast_config_weight": forward, "cast_config_grad_output": gradient}
    model = convert_to_float8_training(layers(), config=Float8LinearConfig(emulate=True, **casts))
    if written_as:
        monkeypatch.setattr(float8_training_tensor, "to_fp8_saturated", lambda x, dtype: x.to(written_as).view(dtype))
    assert judged(loop, model, attach(model))[0] == verdict


def test_wgrads_of_zero_are_not_taken_for_clipping(loop, monkeypatch):
    product = float8_linear.matmul_with_hp_or_float8_args
    backward = product.backward

    def zeroed(ctx, dy):
        dx, dw, *others = backward(ctx, dy)
        return dx, 0 * dw, *others

    monkeypatch.setattr(product, "backward", staticmethod(zeroed))
    model = on_torchao("rowwise_with_gw_hp")
    assert judged(loop, model, attach(model))[0] == "fail"


@pytest.mark.parametrize("place", [(0, 0), (1, 1), (62, 301), (63, 510)])
@pytest.mark.parametrize("spoilt", ["input", "gradient"])
def test_a_nan_outside_the_sample_is_not_blamed_on_the_layer_whose_scale_it_spoils(spoilt, place):
    """A pipeline infers its shapes on memory that was never written, and a skipped step may overflow in one row."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(512, 512, bias=False))
    convert_to_float8_training(model, config=Float8LinearConfig(emulate=True))
    optimiser = torch.optim.SGD(model.parameters(), lr=0.01)
    with attach(model) as attachment:
        for is_spoilt in (True, False):
            tensors = {"input": torch.randn(64, 512), "gradient": torch.randn(64, 512)}
            if is_spoilt:
                tensors[spoilt][place] = torch.nan
            optimiser.zero_grad()
            model(tensors["input"].requires_grad_()).backward(tensors["gradient"])
        optimiser.step()
    assert [each.message for each in attachment.report().findings if each.status not in ("pass", "warn")] == []
