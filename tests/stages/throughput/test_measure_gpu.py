"""The throughput stage on FP8 hardware."""

import math

import pytest

from fp8gate.pipelines.settings import load_config
from fp8gate.stages.throughput import time_split
from fp8gate.stages.throughput.measure import measure_throughput
from fp8gate.stages.training.engines.local import LocalEngine

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize(
    ("backend", "recipes"), [("native", "[delayed,tensorwise,rowwise,blockwise]"), ("torchao", "[tensorwise,rowwise]")]
)
def test_a_missed_speed_up_fails_with_its_cause(backend, recipes, monkeypatch):
    """No figure here may decide, since other tests share the card."""
    monkeypatch.setattr(time_split, "CREDIBLE_RATIO", math.inf)
    settings = [f"backend={backend}", f"recipes={recipes}", "throughput.rounds=5", "throughput.steps=2"]
    plan = LocalEngine(load_config(["profile=commit", "model.layers=2", "throughput.least_speedup=100", *settings]))
    trainer = plan.trainer(plan.config, seed=0, backend=None)
    _, *candidates = measure_throughput(trainer, list(plan.backends.values()))
    assert len(candidates) == len(plan.backends)
    for each in candidates:
        print(backend, each.subject, each.message)
        assert each.status == "fail"
        assert f"mainly through {each.details['cause']}" in each.message
        assert 0 < each.details["gemm_seconds"] < each.details["step_seconds"]
