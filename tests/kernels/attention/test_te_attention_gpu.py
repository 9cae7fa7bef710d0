"""Transformer Engine's `fp8_dpa`, alone and inside a built-in model."""

import pytest
import torch

from fp8gate.kernels.attention.te import TeAttention
from fp8gate.kernels.backends import open_backend
from fp8gate.kernels.recipes import recipe_named
from fp8gate.pipelines.settings import load_config
from fp8gate.stages.conformance.alone.subjects import Subject
from fp8gate.stages.conformance.attention.check import check_attention
from fp8gate.stages.conformance.in_model.invariants import check_model
from fp8gate.stages.training.engines.local import LocalEngine

pytestmark = pytest.mark.gpu


def bad(findings):
    return [each.message for each in findings if each.status not in ("pass", "warn")]


def in_the_model(*overrides):
    pytest.importorskip("transformer_engine.pytorch")
    settings = ["profile=commit", "backend=te", "recipes=[delayed]", "recipe.delayed.attention=fp8", *overrides]
    engine = LocalEngine(config := load_config(settings))
    findings = check_model(lambda each: engine.trainer(each, seed=0, backend=engine.backends["delayed"]), config)
    return {each.check: each for each in findings}


def test_it_conforms_alone():
    te = pytest.importorskip("transformer_engine.pytorch")
    recipe, modules = recipe_named("delayed", attention="fp8", history=1), {}
    backend = open_backend("te", recipe, "cuda")

    def attention(q, k, v, causal=False):
        # In a model, the backward pass of the first linear layer does this.
        te.quantization.FP8GlobalStateManager.reduce_and_update_fp8_tensors(forward=False)
        if (sizes := (q.shape[1], q.shape[3], k.shape[1])) not in modules:
            modules[sizes] = TeAttention(recipe, te, *sizes)
        with backend.autocast():
            return modules[sizes](q, k, v, causal)

    try:
        report = check_attention(
            attention, Subject(target="te", recipe=recipe, device=torch.device("cuda"), accumulations={})
        )
    finally:
        backend.close()
    print(*(f"{each.status} {each.check} {each.value} {each.message}" for each in report.findings), sep="\n")
    assert not bad(report.findings)
    assert not report.errors
    assert {each.check for each in report.findings if each.status == "pass"} >= {"output", "dq", "dk", "dv"}


@pytest.mark.parametrize("heads", [6, 12])
def test_it_conforms_inside_the_model_from_the_first_fp8_step(heads):
    found = in_the_model(f"model.heads={heads}")
    assert not bad(found.values())
    assert found["attention"].message.startswith("3 attention modules are within")
    assert {"resume", "recompute", "evaluation"} <= found.keys()


def test_a_missing_descale_in_its_backward_pass_is_located(monkeypatch):
    backends = pytest.importorskip("transformer_engine.pytorch.attention.dot_product_attention.backends")

    def doubled(*args, healthy=backends.fused_attn_bwd, **kwargs):
        dq, *rest = healthy(*args, **kwargs)
        dq._scale_inv = 2 * dq._scale_inv
        return dq, *rest

    monkeypatch.setattr(backends, "fused_attn_bwd", doubled)
    finding = in_the_model("model.heads=6")["attention"]
    assert finding.status == "fail"
    assert finding.message.startswith("blocks.2.attention.core.fused dq")
