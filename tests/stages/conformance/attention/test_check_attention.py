import json
import runpy
from pathlib import Path

import pytest
import torch

from fp8gate.kernels.attention.emulated import EmulatedAttention
from fp8gate.kernels.recipes import RECIPES, recipe_named
from fp8gate.pipelines.cli import main
from fp8gate.pipelines.settings import load_config
from fp8gate.stages.conformance.alone.subjects import Subject
from fp8gate.stages.conformance.attention import check
from fp8gate.stages.conformance.attention.cases import cases
from fp8gate.stages.conformance.attention.check import check_attention
from fp8gate.stages.tools.faults.catalogue import FAULTS

SAMPLES = runpy.run_path(str(Path(__file__).with_name("attention_samples.py")))
Tiled = SAMPLES["Tiled"]


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def checked(function, recipe=RECIPES["tensorwise"], **options):
    subject = Subject(target="test", recipe=recipe, device=torch.device("cpu"), accumulations={})
    return check_attention(function, subject, **options)


def with_status(findings, status):
    return {each.check for each in findings if each.status == status}


def test_the_command_passes_an_online_softmax(tmp_path, monkeypatch):
    monkeypatch.chdir(Path(__file__).parent)
    line = ["check-attention", "attention_samples:tiled", "--recipe", "tensorwise", "--device", "cpu"]
    assert main([*line, "--json", str(tmp_path / "report.json")]) == 0
    findings = json.loads((tmp_path / "report.json").read_text())["findings"]
    assert {each["check"] for each in findings if each["status"] == "pass"} >= {"output", "dq", "dk", "dv", "precision"}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("function", "recipe"),
    [
        (Tiled(64, reverse=True, probability_scale=448.0, sums_cast_probabilities=True), RECIPES["delayed"]),
        (Tiled(gradient_format=torch.float8_e4m3fn, powers_of_two=True), RECIPES["blockwise"]),
        (EmulatedAttention(fnuz := recipe_named("tensorwise", flavour="fnuz")), fnuz),
    ],
)
def test_other_orders_and_scales_pass(function, recipe):
    report = checked(function, recipe, seed=1)
    assert ([each.message for each in report.findings if each.status != "pass"], report.errors) == ([], [])


@pytest.mark.parametrize(
    ("fault", "failed"),
    [
        ("no mask backward", {"dq", "dk", "dv"}),
        ("dk 5% large", {"dk"}),
        ("wrong heads", {"output", "dq", "dk", "dv"}),
        ("drops the last key", {"output", "dq", "dk", "dv"}),
        ("truncates", {"output"}),
        slow("loses mass backward", {"dv"}),
        slow("unscaled ds", {"dq", "dk"}),
        slow("counts padding", {"output"}),
    ],
)
def test_a_fault_fails(fault, failed):
    found = with_status(checked(Tiled(fault=fault)).findings, "fail")
    assert found >= failed
    assert "output" in failed or found == failed


@pytest.mark.parametrize(
    ("name", "first"),
    [
        slow("loses-mass", "output"),
        ("dq-not-descaled", "dq"),
        ("dk-not-descaled", "dk"),
        ("dv-not-descaled", "dv"),
        ("sees-next-key", "output"),
    ],
)
def test_the_self_tests_faults_fail(name, first):
    findings = FAULTS[f"attention-{name}"].check(load_config(["recipes=[tensorwise]"]), 0)
    assert next(each.check for each in findings if each.status == "fail") == first


def test_zeros_fail():
    assert with_status(checked(SAMPLES["zeros"]).findings, "fail") == {"output", "dq", "dk", "dv"}


def test_a_function_without_a_backward_pass_fails_with_the_cure():
    report = checked(torch.no_grad(Tiled().__call__))
    assert "--forward-only" in next(each.message for each in report.findings if each.check == "dq")


@pytest.mark.slow
def test_attention_in_bf16_is_pointed_out():
    report = checked(SAMPLES["in_bf16"], backward=False)
    assert (report.verdict, with_status(report.findings, "warn")) == ("pass", {"precision"})


@pytest.fixture
def without_long_rows(monkeypatch):
    def short(*args, **options):
        return (case for case in cases(*args, **options) if case.problem.k.shape[2] <= 256)

    monkeypatch.setattr(check, "cases", short)


@pytest.mark.parametrize(
    ("function", "case"),
    [
        (Tiled(fault="weak mask"), "beside hidden ones"),
        (Tiled(fault="maximum from 0"), "logits near -128"),
        (Tiled(fault="first row's descale", powers_of_two=True), "of different sizes"),
        (Tiled(fault="fixed ds scale"), "large gradients"),
        (Tiled(fault="ignores strides"), "token by token"),
        (Tiled(fault="e5m2"), "--forward-format"),
    ],
)
def test_a_fault_that_only_one_case_shows_fails(without_long_rows, function, case):
    assert case in next(each.message for each in checked(function).findings if each.status == "fail")


def test_a_delayed_scale_may_remember_every_earlier_case(without_long_rows):
    assert checked(SAMPLES["Delayed"](), RECIPES["delayed"], backward=False).verdict == "pass"


def test_a_function_that_multiplies_its_inputs_must_say_so(without_long_rows):
    report = checked(SAMPLES["with_scaled_queries"])
    assert report.verdict == "inconclusive"
    assert "--transforms-inputs" in report.findings[0].message
    assert checked(SAMPLES["with_scaled_queries"], transforms_inputs=True).verdict == "pass"
    assert checked(Tiled(fault="no mask backward"), transforms_inputs=True).verdict == "fail"
