"""DeepSpeed with real FP8 kernels. Two ranks share the one GPU through Gloo."""

import json

import pytest

from fp8gate.pipelines.settings import load_config
from fp8gate.stages.conformance.checks import check_in_model
from fp8gate.stages.throughput.measure import measure_speed
from fp8gate.stages.training.engines.protocol import ArmJob, open_engine
from fp8gate.stages.training.engines.run_arm import run_arm
from fp8gate.validation.arms import LONG, Request

pytestmark = pytest.mark.gpu
SMALL = [
    *("engine=deepspeed", "engine.timeout=90", "model.layers=1", "train.batch_size=8", "train.evaluation_batches=1"),
    *("recipes=[delayed]", "stability.checkpoint_interval=10", "throughput.rounds=3", "throughput.model=own"),
]


@pytest.mark.parametrize(("backend", "stage", "ranks"), [("te", 3, 1), ("te", 2, 2), ("native", 3, 2)])
def test_the_probes_and_invariants_hold(tmp_path, backend, stage, ranks):
    pytest.importorskip("deepspeed")
    (file := tmp_path / "ds.json").write_text(
        json.dumps({"zero_optimization": {"stage3_param_persistence_threshold": 0}})
    )
    own = [f"backend={backend}", f"engine.zero={stage}", f"engine.ranks={ranks}", f"engine.config={file}"]
    plan = open_engine(load_config([*SMALL, *own, *["engine.collectives=gloo"] * (ranks > 1)]))
    try:
        manifest, findings = plan.run(
            run_arm, lambda *row: None, ArmJob(request=Request("delayed", 0, 20, LONG), checkpoints=tmp_path / "work")
        )
        print(*(f"{each.check} {each.status}: {each.message}" for each in findings), sep="\n", flush=True)
        findings += plan.run(check_in_model, lambda *row: None, "delayed", 0, None)
        assert [each.message for each in findings if each.status != "pass"] == []
        assert ("amax_ranks" in {each.check for each in findings}) == (ranks > 1)
        assert (manifest["backend"], manifest["emulated"], manifest["steps_done"]) == (backend, False, 20)
        assert plan.run(measure_speed, lambda *row: None, ["delayed"])[1].value > 0
    finally:
        plan.close()
