"""The stage passes healthy backends, and fails broken ones that the selftest's catalogue does not hold."""

import shlex
from dataclasses import replace

import pytest
import torch

from fp8gate.kernels.accumulators import Accumulation
from fp8gate.kernels.backends import open_backend
from fp8gate.kernels.backends.emulated import Emulated
from fp8gate.kernels.bounds import modelled_mm
from fp8gate.kernels.quantise import Quantised, quantise
from fp8gate.kernels.recipes import FLAVOURS, RECIPES, recipe_named
from fp8gate.stages.conformance.alone.saved_cases import load
from fp8gate.stages.conformance.alone.subjects import layer_of_backend
from fp8gate.stages.conformance.alone.suites import check_backend, replay, save_layer
from fp8gate.stages.conformance.case_results import as_report

CPU = torch.device("cpu")
CHECKS = {"casts", "scales", "fprop", "dgrad", "wgrad", "life", "repeats", "bias", "non-finite", "inputs"}


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def with_status(findings, status):
    return {each.check for each in findings if each.status == status}


def saved_case(command, tmp_path):
    (path,) = (path for path in tmp_path.glob("*.npz") if str(path) in shlex.split(command))
    return load(path).case


@pytest.mark.parametrize(
    ("name", "recipe"),
    [
        ("emulated", recipe_named("delayed", history=4, margin=1)),
        ("emulated", recipe_named("mxfp8", flavour="fnuz")),
        slow("emulated", recipe_named("blockwise", scale_rule="exact", amax_floor=1e-4)),
        slow("emulated", recipe_named("mxfp8", scale_rule="mx_down")),
        slow("emulated", recipe_named("mxfp8", scale_rule="mx_even", gradient_format="e5m2")),
        slow("emulated", recipe_named("delayed", history=1, scale_rule="pow2")),
        *(slow("emulated", recipe_named(name, flavour=flavour)) for name in RECIPES for flavour in FLAVOURS),
        *(slow("torchao", RECIPES[name]) for name in ("tensorwise", "rowwise")),
    ],
    ids=lambda each: getattr(each, "name", each),
)
def test_healthy_backends_pass_and_leave_no_trace(name, recipe, tmp_path):
    before = torch.get_rng_state()
    findings = check_backend(open_backend(name, recipe, CPU), seed=1, evidence=tmp_path)
    assert [each.message for each in findings if each.status != "pass"] == []
    assert {(each.stage, each.subject, each.check) for each in findings} == {
        ("conformance", recipe.name, check) for check in CHECKS
    }
    assert torch.equal(torch.get_rng_state(), before)
    assert not any(tmp_path.iterdir())


class RoundsTwice(Emulated):
    def quantise(self, x, role, scale=None):
        return super().quantise(x.bfloat16(), role, scale)


class TiesAwayFromZero(Emulated):
    def quantise(self, x, role, scale=None):
        descale = super().quantise(x, role, scale).descale
        scale = descale.reciprocal().nan_to_num()
        return Quantised(super().quantise(x.float() * (1 + 2**-22), role, scale).data, descale)


class BlocksTooWide(Emulated):
    """Only inside the layer, and with power-of-two scales: nothing changes but what underflows."""

    def quantise_both(self, x, role, scale=None):
        return tuple(quantise(each, replace(self.recipe, block_k=64), role) for each in (x, x.T))


class DgradInBf16Chunks(Emulated):
    def multiply(self, a, b, gemm):
        if gemm != "dgrad":
            return super().multiply(a, b, gemm)
        pairs = zip(a.dequantise().split(1024, 1), b.dequantise().split(1024, 1), strict=True)
        return sum((left @ right.T).bfloat16() for left, right in pairs)


class UndeclaredFastWgrad(Emulated):
    def accumulation(self, gemm):
        return Accumulation("hopper", 128)

    def multiply(self, a, b, gemm):
        if gemm == "wgrad" and a.data.shape[1] > 1024:
            return modelled_mm(a, b, Accumulation("hopper")).bfloat16()
        return super().multiply(a, b, gemm)


class HidesNan(Emulated):
    def quantise(self, x, role, scale=None):
        return super().quantise(x.nan_to_num(0, torch.inf, -torch.inf), role, scale)


class DecaysMasterWeights(Emulated):
    def linear(self, master):
        layer = super().linear(master)
        layer.register_forward_hook(lambda module, inputs, output: (module.weight.data.mul_(0.999), output)[1])
        return layer


class EvaluatesInBf16(Emulated):
    def linear(self, master):
        layer = super().linear(master)
        layer.register_forward_hook(lambda m, inputs, output: output if m.training else inputs[0] @ m.weight.T)
        return layer


class OverwritesGradient(Emulated):
    """Loses the first micro-batch's gradient when a second arrives."""

    def linear(self, master):
        master.weight.register_hook(lambda new: new if master.weight.grad is None else new - master.weight.grad)
        return super().linear(master)


class HistoryOneLonger(Emulated):
    def linear(self, master):
        return Emulated(replace(self.recipe, history=self.recipe.history + 1), CPU).linear(master)

    def delayed_state(self, layer):
        return {}


@pytest.mark.parametrize(
    ("backend", "recipe", "failing"),
    [
        (TiesAwayFromZero, RECIPES["tensorwise"], {"casts", "fprop", "dgrad", "wgrad"}),
        (BlocksTooWide, RECIPES["mxfp8"], {"fprop", "dgrad", "wgrad"}),
        (UndeclaredFastWgrad, RECIPES["blockwise"], {"wgrad"}),
        slow(HistoryOneLonger, recipe_named("delayed", history=8), {"life"}),
        slow(RoundsTwice, RECIPES["rowwise"], {"casts"}),
        slow(DgradInBf16Chunks, RECIPES["tensorwise"], {"dgrad"}),
        slow(HidesNan, RECIPES["blockwise"], {"non-finite"}),
        slow(DecaysMasterWeights, RECIPES["tensorwise"], {"inputs"}),
        slow(EvaluatesInBf16, RECIPES["rowwise"], {"life"}),
        slow(OverwritesGradient, RECIPES["tensorwise"], {"life"}),
    ],
    ids=lambda each: getattr(each, "__name__", ""),
)
def test_a_fault_fails_its_own_checks_and_replays(backend, recipe, failing, tmp_path):
    broken, healthy = backend(recipe, CPU), Emulated(recipe, CPU)
    findings = check_backend(broken, evidence=tmp_path)
    assert with_status(findings, "fail") == failing
    for finding in (each for each in findings if each.status == "fail"):
        assert finding.details["replay"] in finding.message
        case = saved_case(finding.details["replay"], tmp_path)
        assert replay(case, layer_of_backend(broken), broken).verdict == "fail"
        assert replay(case, layer_of_backend(healthy), healthy).verdict == "pass"


def test_saturating_infinity_as_transformer_engine_does_is_a_warning():
    class Saturates(Emulated):
        def quantise(self, x, role, scale=None):
            return super().quantise(x.float().clamp(-3.4e38, 3.4e38), role, scale)

    findings = check_backend(Saturates(RECIPES["delayed"], CPU))
    assert with_status(findings, "warn") == {"non-finite"}
    assert as_report(findings).verdict == "pass"


def test_a_backend_that_crashes_cannot_be_judged():
    class Crashes(Emulated):
        def quantise(self, x, role, scale=None):
            raise RuntimeError("no kernel image")

    report = as_report(check_backend(Crashes(RECIPES["mxfp8"], CPU)))
    assert report.verdict == "error"
    assert "no kernel image" in report.errors[0]


class WgradSmall(Emulated):
    def multiply(self, a, b, gemm):
        return super().multiply(a, b, gemm) * (0.88 if gemm == "wgrad" else 1)


@pytest.mark.parametrize("recipe", ["blockwise", "delayed"])
def test_a_live_layers_tensors_are_cut_down_and_replayed(recipe, tmp_path):
    random = torch.Generator().manual_seed(0)
    x, weight, dy = (torch.randn(shape, generator=random) for shape in ((4, 50, 96), (70, 96), (4, 50, 70)))
    scales = {"input": torch.tensor([[77.7]]), "weight": 300.1, "gradient": 9e3} if recipe == "delayed" else None
    broken, healthy = WgradSmall(RECIPES[recipe], CPU), Emulated(RECIPES[recipe], CPU)
    case = saved_case(save_layer(tmp_path, broken, "blocks.3.mlp.down", x, weight, dy, scales), tmp_path)
    assert case.steps[-1].shape == (16, 16, 16)
    (failure,) = (each for each in replay(case, layer_of_backend(broken)).findings if each.status == "fail")
    assert failure.message.startswith('wgrad in "blocks.3.mlp.down"')
    assert replay(case, layer_of_backend(healthy)).verdict == "pass"
    whole = saved_case(save_layer(tmp_path, healthy, "blocks.3.mlp.down", x, weight, dy, scales), tmp_path)
    assert torch.equal(whole.steps[-1].x, x.flatten(0, 1))


class CutsBiasGradient(Emulated):
    def linear(self, master):
        layer = super().linear(master)
        if master.bias is not None:
            master.bias.register_hook(torch.zeros_like)
        return layer


def test_a_bias_without_a_gradient_fails():
    findings = check_backend(CutsBiasGradient(RECIPES["tensorwise"], torch.device("cpu")))
    assert [each.check for each in findings if each.status == "fail"] == ["bias"]
