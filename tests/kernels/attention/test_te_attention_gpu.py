"""Transformer Engine's `fp8_dpa`, alone and inside a built-in model."""

import math
import re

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
PROBABILITIES = 8
"""Their slot among the forward scales."""


def bad(findings):
    return [each.message for each in findings if each.status not in ("pass", "warn")]


def in_the_model(*overrides):
    pytest.importorskip("transformer_engine.pytorch")
    settings = ["profile=commit", "backend=te", "recipes=[delayed]", "recipe.delayed.attention=fp8", *overrides]
    engine = LocalEngine(config := load_config(settings))
    findings = check_model(lambda each: engine.trainer(each, seed=0, backend=engine.backends["delayed"]), config)
    return {each.check: each for each in findings}


def alone(largest_probability_scale):
    te = pytest.importorskip("transformer_engine.pytorch")
    recipe, modules = recipe_named("delayed", attention="fp8", history=1), {}
    backend = open_backend("te", recipe, "cuda")

    def attention(q, k, v, causal=False):
        # In a model, the backward pass of the first linear layer does this.
        te.quantization.FP8GlobalStateManager.reduce_and_update_fp8_tensors(forward=False)
        if (sizes := (q.shape[1], q.shape[3], k.shape[1])) not in modules:
            modules[sizes] = TeAttention(recipe, te, *sizes)
        if state := modules[sizes].fused.fp8_meta.get("scaling_fwd"):
            state.scale[PROBABILITIES].clamp_(max=largest_probability_scale)
        with backend.autocast():
            return modules[sizes](q, k, v, causal)

    try:
        return check_attention(
            attention, Subject(target="te", recipe=recipe, device=torch.device("cuda"), accumulations={})
        )
    finally:
        backend.close()


@pytest.mark.parametrize(
    ("largest_probability_scale", "case", "gain", "cases_run"),
    [(math.inf, "short rows", "0.5", 1), (448, "long rows", "0.96", 7)],
    ids=["clipped probabilities", "sums without promotion"],
)
def test_alone_it_fails_where_it_loses_probability_mass(largest_probability_scale, case, gain, cases_run):
    """docs/measurements/attention.md gives both causes. A causal mask holds the scale at 448."""
    if torch.backends.cudnn.version() != 91900:
        pytest.skip("these were seen with cuDNN 9.19.0")
    found = {each.check: each for each in alone(largest_probability_scale).findings}
    assert re.match(f'output in "{case}" .*: {gain}', found["output"].message)
    for name in ("dq", "dk", "dv"):
        assert found[name].status == "pass"
        assert f"({cases_run} case" in found[name].message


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
