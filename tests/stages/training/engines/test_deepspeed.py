"""Two CPU ranks under ZeRO. The oracle is the plain engine on one rank, which knows nothing of ranks."""

import importlib
import json
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from fp8gate.pipelines.settings import load_config
from fp8gate.stages.tools.faults.amax_group import ReducesOverItsOwnGroup
from fp8gate.stages.training.engines.data_parallel import RankTrainer
from fp8gate.stages.training.engines.deepspeed_json import deepspeed_settings
from fp8gate.stages.training.engines.protocol import open_engine
from fp8gate.validation.arms import LONG, Request
from fp8gate.validation.errors import CannotJudge

SMALL = [
    *("model.layers=1", "model.width=64", "model.ffn_width=64", "train.sequence_length=32", "device=cpu"),
    *("train.steps=8", "train.bf16_warmup=0.25", "train.evaluations=1", "train.evaluation_batches=1"),
    *("train.accumulation=2", "recipes=[delayed,tensorwise]"),
    *("stability.checkpoint_interval=4", "stability.watch_interval=3"),
]
TWO_RANKS = ["engine=deepspeed", "engine.ranks=2"]
REQUEST = Request("delayed", 0, 8, LONG)
STAGES = pytest.mark.parametrize("stage", [1, 2, 3])


def no_sink(step, metrics):
    pass


@pytest.fixture(scope="module")
def jobs():
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(Path(__file__).parent / "rank_jobs")
        yield importlib.import_module("zero_jobs")


@pytest.fixture(scope="module")
def ranks(jobs):
    plan = open_engine(load_config([*SMALL, *TWO_RANKS]))
    yield plan
    plan.close()


@pytest.fixture(scope="module")
def alone():
    return open_engine(load_config(SMALL))


@pytest.fixture(scope="module")
def on_ranks(ranks, tmp_path_factory):
    """ZeRO 3 would keep every weight of so small a model whole, unless told not to."""

    def run(job, stage, *args, overrides=(), zero=None, **others):
        file = tmp_path_factory.mktemp("settings") / "ds.json"
        zero = {"stage": stage, "stage3_param_persistence_threshold": 0} | (zero or {})
        file.write_text(json.dumps({"zero_optimization": zero} | others))
        config = load_config([*SMALL, *TWO_RANKS, f"engine.config={file}", *overrides])
        return ranks.run(job, no_sink, config, deepspeed_settings(config, config.engine, 4), *args)

    return run


def with_parts(plan, parts):
    return replace(plan.config, train=replace(plan.config.train, accumulation=parts))


def distance(value, reference):
    return float((value - reference).norm() / reference.norm())


def series(rows, name):
    return torch.tensor([metrics[name] for _, metrics in rows if name in metrics], dtype=torch.float64)


def assert_equal(ours, theirs):
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)


def in_optimisers_order(plan, gradient):
    model = plan.workload.model()
    parts = gradient.split([each.numel() for each in model.parameters()])
    matrices_first = sorted(zip(model.parameters(), parts, strict=True), key=lambda each: each[0].ndim < 2)
    return torch.cat([part for _, part in matrices_first])


@STAGES
def test_two_ranks_run_the_gemms_of_twice_the_micro_batches(jobs, on_ranks, alone, stage):
    """With scales from the current amax, only the order of four FP32 sums differs."""
    gradient, _, held = on_ranks(jobs.first_step, stage, "tensorwise")
    reference, _, whole = jobs.first_step(alone, no_sink, with_parts(alone, 4), None, "tensorwise")
    assert distance(gradient, in_optimisers_order(alone, reference)) < 4 * 2.0**-24
    assert held == (0 if stage == 3 else whole)


@STAGES
def test_two_ranks_share_the_delayed_scales_of_one(jobs, on_ranks, alone, stage):
    """Every cast is then the same, and a wgrad differs by the rounding of its two halves to BF16."""
    gradient, states, _ = on_ranks(jobs.first_step, stage, "delayed")
    reference, (expected,), _ = jobs.first_step(alone, no_sink, alone.config, None, "delayed")
    assert 0 < distance(gradient, in_optimisers_order(alone, reference)) < 2.0**-8
    # A rank's loss is a mean over half the tokens, so its gradients are exactly twice as large.
    doubled = {key: (2 * each[0], each[1] / 2) for key, each in expected.items() if key[1] == "gradient"}
    assert len(doubled) == 4
    for own in states:
        assert_equal(own, expected | doubled)


@pytest.fixture(scope="module")
def one_rank_runs(jobs, alone, tmp_path_factory):
    folder = tmp_path_factory.mktemp("alone") / "work"
    return [jobs.long_run(alone, no_sink, with_parts(alone, parts), None, REQUEST, folder) for parts in (2, 4)]


@STAGES
def test_training_agrees_with_one_rank_and_resumes_exactly(jobs, on_ranks, one_rank_runs, stage, tmp_path):
    rows, findings, _, states = on_ranks(jobs.long_run, stage, REQUEST, tmp_path / "whole")
    checks = ["layers", "audit", "signal", "masters", "scales", "update", "finite", "amax_ranks"]
    # ZeRO 1 and 2 give the optimiser a flat buffer that starts with whole parameters, which the probes recognise.
    checks += ["gradient_sums"] * (stage < 3)
    assert {each.check: each.status for each in findings} == dict.fromkeys(checks, "pass")
    # Rounding differences grow with training, so the yardstick is one rank's own under another split of the batch.
    (expected, *_, ((weights, _),)), (other_rows, *_, ((other_weights, _),)) = one_rank_runs
    assert distance(states[0][0], weights) < distance(other_weights, weights)
    for name in ("train/loss", "train/gradient_norm", "held_out/loss"):
        assert distance(series(rows, name), series(expected, name)) < 2.0**-8
    assert distance(series(rows, "train/loss"), series(expected, "train/loss")) < distance(
        series(other_rows, "train/loss"), series(expected, "train/loss")
    )

    work = tmp_path / "resumed"
    assert on_ranks(jobs.long_run, stage, REQUEST, work, 6) is None
    assert sorted(file.name for file in work.glob("*.pt")) == ["step4-rank0.pt", "step4-rank1.pt"]
    resumed_rows, resumed_findings, manifest, resumed_states = on_ranks(jobs.long_run, stage, REQUEST, work)
    assert manifest["resumed_at"] == [4]
    assert_equal(resumed_states, states)
    assert [(step, row) for step, row in resumed_rows if "memory/host_bytes" not in row] == [
        (step, row) for step, row in rows if "memory/host_bytes" not in row
    ]
    assert resumed_findings[0] == findings[0]


@pytest.mark.parametrize(("trainer_class", "status"), [(RankTrainer, "pass"), (ReducesOverItsOwnGroup, "fail")])
def test_only_amax_ranks_sees_an_amax_reduced_over_the_wrong_ranks(jobs, ranks, trainer_class, status):
    findings = {each.check: each for each in ranks.run(jobs.amax_fault, no_sink, trainer_class, ranks.config)}
    found = findings.pop("amax_ranks")
    assert found.status == status
    assert {each.status for each in findings.values()} == {"pass"}
    assert ("reduce amax over all 2 data-parallel ranks" in found.message) == (status == "fail")


def test_an_engine_that_loses_a_ranks_gradient_fails_conformance(jobs, on_ranks):
    findings = on_ranks(jobs.check_model_without_a_rank, 2)
    assert [each.check for each in findings if each.status == "fail"] == ["reduction"]


@pytest.mark.slow
def test_ranks_fall_back_together_when_one_checkpoint_is_lost(jobs, on_ranks, tmp_path):
    often = ["stability.checkpoint_interval=2"]
    *_, states = on_ranks(jobs.long_run, 2, REQUEST, tmp_path / "whole")
    on_ranks(jobs.long_run, 2, REQUEST, tmp_path, 7, overrides=often)
    (tmp_path / "step6-rank1.pt").write_bytes(b"cut short")
    _, _, manifest, resumed = on_ranks(jobs.long_run, 2, REQUEST, tmp_path, overrides=often)
    assert manifest["resumed_at"] == [4]
    assert_equal(resumed, states)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("stage", "recipe", "changes"),
    [
        (1, "tensorwise", {}),
        (2, "delayed", {"zero": {"offload_optimizer": {"device": "cpu"}}}),
        (2, "delayed", {"bf16": {"enabled": True}}),
        (3, "delayed", {"bf16": {"enabled": True}}),
        (3, "delayed", {}),
    ],
)
def test_the_invariants_hold_under_zero(jobs, on_ranks, stage, recipe, changes):
    findings = on_ranks(jobs.check_model, stage, recipe, overrides=["train.accumulation=1"], **changes)
    assert {"resume", "reduction", "recompute", "accumulation"} < {each.check for each in findings}
    assert [each.message for each in findings if each.status != "pass"] == []


@pytest.mark.slow
def test_a_lost_rank_ends_its_arm_and_the_next_arm_gets_new_ranks(jobs, ranks, on_ranks):
    with pytest.raises(CannotJudge, match="rank 1 of 2 was killed by SIGKILL"):
        ranks.run(jobs.lose_a_rank, no_sink)
    assert on_ranks(jobs.first_step, 2, "tensorwise")[0].isfinite().all()


def test_a_batch_that_the_ranks_cannot_share_is_refused():
    with pytest.raises(
        CannotJudge, match=r"a batch of 4 does not divide over engine.ranks=4 with train.accumulation=2"
    ):
        open_engine(load_config([*SMALL, "engine=deepspeed", "engine.ranks=4"]))
