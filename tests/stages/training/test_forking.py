"""A fork must be the very run that a longer BF16 warm-up would have given."""

import gc
from dataclasses import replace

import pytest
import torch

from fp8gate.pipelines.settings import load_config
from fp8gate.stages.training.arm import Probes
from fp8gate.stages.training.engines.protocol import ArmJob, open_engine
from fp8gate.validation.arms import Request, fork_at
from fp8gate.validation.errors import CannotJudge
from fp8gate.validation.findings import failed

STEPS, FORK = 8, 4
SMALL = ["device=cpu", "recipes=[delayed]", "model.layers=1", "train.batch_size=2", "train.sequence_length=16"]
SMALL += [f"train.steps={STEPS}", "train.evaluation_batches=1", "train.evaluations=1"]


def train(engine, precision, variant="", **job):
    """The losses by name and step, and the manifest."""
    losses = {}

    def sink(step, metrics):
        losses.update({(name, step): value for name, value in metrics.items() if "loss" in name})

    manifest, findings = engine.train(ArmJob(request=Request(precision, 3, STEPS, variant), **job), None, sink)
    assert not failed(findings), findings
    return losses, manifest


def after_the_fork(losses):
    return {key: value for key, value in losses.items() if key[1] > FORK}


@pytest.mark.parametrize(
    "settings",
    [
        [],
        pytest.param(["model=moe"], marks=pytest.mark.slow),
        pytest.param(["engine=deepspeed", "engine.ranks=2", "engine.zero=2"], marks=pytest.mark.slow),
        pytest.param(["engine=deepspeed", "engine.ranks=2", "engine.zero=3"], marks=pytest.mark.slow),
    ],
    ids=["torch", "experts", "zero2", "zero3"],
)
def test_a_fork_equals_a_run_with_that_warm_up_bit_for_bit(settings, tmp_path, request):
    # At this warm-up, the whole run enters FP8 where the fork does.
    engine = open_engine(load_config([*SMALL, f"train.bf16_warmup={FORK / STEPS}", *settings]))
    request.addfinalizer(getattr(engine, "close", lambda: None))
    whole, _ = train(engine, "delayed")
    engine.config = replace(engine.config, train=replace(engine.config.train, bf16_warmup=0.02))
    baseline, _ = train(engine, "bf16", trunk=tmp_path, saved_steps=(2, FORK))
    fork, manifest = train(engine, "delayed", fork_at(FORK), trunk=tmp_path / str(FORK))
    assert fork == after_the_fork(whole) != after_the_fork(baseline)
    assert manifest["bf16_steps"] == FORK
    assert train(engine, "bf16", fork_at(FORK), trunk=tmp_path / str(FORK))[0] == after_the_fork(baseline)


def test_a_damaged_state_is_an_error_and_no_whole_run(tmp_path):
    engine = open_engine(load_config(SMALL))
    train(engine, "bf16", trunk=tmp_path, saved_steps=(FORK,))
    next(tmp_path.glob("*/*.pt")).write_bytes(b"")
    with pytest.raises(CannotJudge, match=f"delete {tmp_path} and run again"):
        train(engine, "delayed", fork_at(FORK), trunk=tmp_path / str(FORK))


def test_a_probed_step_leaves_no_autograd_node_alive():
    """One that lived on would keep the default stream, and then no CUDA graph could be recorded."""
    engine = open_engine(load_config([*SMALL, "train.bf16_warmup=0"]))
    with engine.trainer(engine.config, seed=0, backend=engine.backends["delayed"]) as trainer:

        def accumulators():
            return [torch.autograd.graph.get_gradient_edge(each).node for each in trainer.model.parameters()]

        probes, marked = Probes(trainer), accumulators()
        for index in range(len(marked)):
            marked[index].metadata["marked"] = True
        probes.step(lambda step, metrics: None)
        assert all("marked" in each.metadata for each in accumulators())
        del marked
        gc.collect()
        assert not any("marked" in each.metadata for each in accumulators())


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("backend", "recipe"),
    [
        *((backend, recipe) for backend in ("te", "native") for recipe in ("delayed", "tensorwise", "blockwise")),
        ("native", "rowwise"),
        ("torchao", "tensorwise"),
    ],
)
def test_steps_that_are_replayed_as_a_graph_change_no_bit(backend, recipe):
    settings = [f"backend={backend}", f"recipes=[{recipe}]", "train.steps=20", "train.bf16_warmup=0.25"]
    engine = open_engine(load_config(["device=cuda", "train.accumulation=2", *settings]))
    weights = []
    for replaying in (False, True):
        with engine.trainer(engine.config, seed=0, backend=engine.backends[recipe]) as trainer:
            probes = Probes(trainer)
            for step in range(20):
                if step in (5, 12):
                    probes.step(lambda step, metrics: None)
                else:
                    trainer.unwatched_step() if replaying else trainer.step()
                if step == 15:
                    trainer.evaluate()
            assert (trainer._recording is not None) == replaying
            weights.append(trainer.weights())
    assert torch.equal(*weights)
