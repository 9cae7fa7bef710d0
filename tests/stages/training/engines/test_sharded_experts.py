"""Two CPU ranks that each hold half of the experts. The oracle is the plain engine, which holds them all."""

import importlib
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from fp8gate.pipelines.settings import load_config
from fp8gate.stages.training.engines.protocol import open_engine
from fp8gate.validation.errors import CannotJudge

SMALL = [
    *("model=moe", "model.layers=1", "model.width=64", "model.ffn_width=32", "train.sequence_length=32", "device=cpu"),
    *("train.steps=8", "train.bf16_warmup=0", "train.gradient_clip=0.1", "train.evaluation_batches=1"),
    "recipes=[tensorwise,blockwise,delayed]",
]
SHARDED = ["engine=expert_parallel", "engine.ranks=2"]


def no_sink(step, metrics):
    pass


@pytest.fixture(scope="module")
def jobs():
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(Path(__file__).parent / "rank_jobs")
        yield importlib.import_module("expert_jobs")


@pytest.fixture(scope="module")
def ranks(jobs):
    engine = open_engine(load_config([*SMALL, *SHARDED]))
    yield engine
    engine.close()


def distance(value, reference):
    return float((value - reference).norm() / reference.norm())


def flat(state):
    return torch.cat([state[name].flatten() for name in sorted(state)])


@pytest.mark.parametrize("recipe", ["tensorwise", "blockwise", "delayed"])
def test_two_ranks_agree_with_one(jobs, ranks, recipe):
    """With only the experts in FP8 every cast is the same, and other layers' wgrads are rounded to BF16 in halves."""
    alone = open_engine(load_config([*SMALL, "layers.include=[*.mlp.*]"]))
    gradient, metrics, state, held, count = ranks.run(
        jobs.steps, no_sink, replace(ranks.config, layers=alone.config.layers), recipe, 2
    )
    expected, their_metrics, their_state, _, their_count = jobs.steps(alone, no_sink, alone.config, recipe, 2)
    assert distance(gradient, expected) < 2.0**-8
    for own, theirs in zip(metrics, their_metrics, strict=True):
        assert theirs["train/gradient_norm"] > alone.config.train.gradient_clip
        for name in ("train/loss", "train/gradient_norm"):
            assert distance(own[name], theirs[name]) < 2.0**-8
    assert (state.keys(), count) == (their_state.keys(), their_count)
    assert distance(flat(state), flat(their_state)) < 2.0**-8
    assert [[name.split(".")[-2] for name in own if ".down." in name] for own in held] == [["0", "1"], ["2", "3"]]


def test_experts_that_work_in_runs_agree_with_one_rank(jobs):
    settings = [*SMALL, "layers.include=[*.mlp.*]", "model.experts=8"]
    alone, sharded = open_engine(load_config(settings)), open_engine(load_config([*settings, *SHARDED]))
    try:
        gradient, *_ = sharded.run(jobs.steps, no_sink, sharded.config, "delayed", 1)
    finally:
        sharded.close()
    assert distance(gradient, jobs.steps(alone, no_sink, alone.config, "delayed", 1)[0]) < 2.0**-8


@pytest.mark.slow
def test_the_invariants_hold(jobs, ranks):
    findings = ranks.run(jobs.conformance, no_sink, "delayed")
    assert {"layers", "resume", "reduction", "recompute", "amax_ranks"} < {each.check for each in findings}
    assert [(each.check, each.status) for each in findings if each.status != "pass"] == [("gradient_sums", "warn")]


def test_averaging_different_experts_gradients_fails(jobs, ranks):
    findings = ranks.run(jobs.with_experts_averaged, no_sink)
    assert [each.check for each in findings if each.status == "fail"] == ["reduction"]


@pytest.mark.parametrize(("shift", "status"), [(0, "pass"), (2, "fail")])
def test_tokens_must_reach_the_rank_that_holds_their_expert(jobs, ranks, shift, status):
    found = {each.check: each.status for each in ranks.run(jobs.routing, no_sink, shift)}
    assert found == {"router": "pass", "routing": status}


def test_a_pattern_for_one_ranks_expert_is_refused(jobs, ranks):
    config = replace(ranks.config, layers=replace(ranks.config.layers, exclude=("*.down.3",)))
    with pytest.raises(CannotJudge, match="matches one rank's experts only"):
        ranks.run(jobs.steps, no_sink, config, "tensorwise", 1)


@pytest.mark.parametrize(
    ("overrides", "why"),
    [(["device=cpu"], "the experts of model=moe"), ([*SMALL, "model.experts=3"], "must divide by engine.ranks=2")],
)
def test_a_model_that_cannot_be_shared_out_is_refused(overrides, why):
    with pytest.raises(CannotJudge, match=why):
        open_engine(load_config([*overrides, *SHARDED]))
