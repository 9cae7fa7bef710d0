from collections import defaultdict
from dataclasses import replace

import pytest
import torch

from fp8gate.pipelines.settings import load_config
from fp8gate.stages.throughput.measure import measure_throughput
from fp8gate.stages.throughput.memory import peak_bytes
from fp8gate.stages.training.arm import train_arm
from fp8gate.stages.training.engines.local import LocalEngine

SMALL = ["model.layers=1", "train.steps=12", "train.bf16_warmup=0.25", "train.evaluation_batches=1", "device=cpu"]


@pytest.fixture(scope="module")
def plan():
    return LocalEngine(load_config([*SMALL, "throughput.rounds=3", "throughput.steps=1"]))


def run(plan, recipe=None, seed=0, config=None):
    rows = defaultdict(dict)
    with plan.trainer(config or plan.config, seed=seed, backend=plan.backends.get(recipe)) as trainer:
        manifest, findings = train_arm(trainer, lambda step, metrics: rows[step].update(metrics))
    return rows, manifest, findings


def losses(rows):
    return [rows[step]["train/loss"] for step in sorted(rows) if step]


def test_a_candidate_is_its_baseline_until_the_switch_and_near_it_after(plan):
    baseline, (rows, manifest, findings) = losses(run(plan)[0]), run(plan, "delayed")
    assert losses(rows)[:3] == baseline[:3]
    assert all(0 < abs(ours / theirs - 1) < 0.01 for ours, theirs in zip(losses(rows)[3:], baseline[3:], strict=True))
    assert losses(run(plan, seed=1)[0])[0] != baseline[0]
    assert rows[12]["held_out/loss"] != rows[12]["held_out/loss_in_bf16"]
    assert (manifest["backend"], manifest["bf16_steps"], manifest["tokens"]) == ("emulated", 3, 12 * 256)
    assert {each.status for each in findings} == {"pass"}
    assert {f"layers/blocks.0.mlp.down/gradient/{key}" for key in ("amax", "scale", "saturation", "underflow")} <= set(
        rows[4]
    )


def test_the_share_of_flops_in_fp8_is_what_the_shapes_give(plan):
    layers, attention, head = 128 * (4 * 128 + 3 * 256), 2 * 64 * 128, 128 * 256
    assert run(plan, "tensorwise")[1]["fp8_share"] == pytest.approx(layers / (layers + attention + head))


def test_probing_every_step_changes_no_loss(plan):
    often = replace(plan.config, probes=replace(plan.config.probes, interval=1))
    assert losses(run(plan, "delayed", config=often)[0]) == losses(run(plan, "delayed")[0])


def test_accumulation_gives_the_large_batchs_gradient(plan):
    gradients = []
    for parts in (1, 4):
        trainer = plan.trainer(
            replace(plan.config, train=replace(plan.config.train, accumulation=parts)), seed=0, backend=None
        )
        trainer.accumulate_gradients()
        gradients.append(torch.cat([each.grad.flatten() for each in trainer.model.parameters()]))
    assert (gradients[1] - gradients[0]).norm() < 0.01 * gradients[0].norm()


def test_the_model_cannot_see_the_token_that_it_predicts(plan):
    model, tokens = plan.trainer(plan.config, seed=0, backend=None).model, torch.arange(16)[None]
    before, after = model(tokens), model(torch.where(tokens == 9, 200, tokens))
    assert torch.equal(before[:, :9], after[:, :9])
    assert not torch.equal(before[:, 10], after[:, 10])


def test_an_arm_stops_at_a_loss_that_is_not_finite(plan):
    with plan.trainer(plan.config, seed=0, backend=plan.backends["tensorwise"]) as trainer:
        trainer.model.embedding.weight.data.fill_(torch.nan)
        manifest, _ = train_arm(trainer, lambda step, metrics: None)
    assert manifest["steps_done"] < 12


def test_throughput_reports_every_contender_and_emulation_never_gates(plan):
    config = replace(plan.config, throughput=replace(plan.config.throughput, least_speedup=50.0))
    trainer = plan.trainer(config, seed=0, backend=None)
    baseline, candidate = measure_throughput(trainer, [plan.backends["delayed"]])
    assert (baseline.subject, candidate.subject, candidate.status) == ("bf16", "delayed", "warn")
    assert "says nothing about FP8 hardware" in candidate.message
    assert candidate.details["lower"] <= candidate.value <= candidate.details["upper"]
    assert candidate.details["peak_bytes"] > 16 * sum(each.numel() for each in trainer.model.parameters())


def test_peak_memory_counts_what_is_alive_at_once():
    def work():
        for _ in range(5):
            (torch.ones(1000) + 1).view(10, 100)

    assert peak_bytes(work, torch.device("cpu"), [torch.ones(250)]) == 9000


def test_wgrad_in_bf16_and_attention_in_fp8_are_trained_and_judged(plan):
    changes = ["recipes=[tensorwise]", "recipe.tensorwise.wgrad=bf16", "recipe.tensorwise.attention=fp8"]
    rows, manifest, findings = run(LocalEngine(load_config([*SMALL, *changes])), "tensorwise")
    assert [each.message for each in findings if each.status != "pass"] == []
    assert "attention" in {each.check for each in findings}
    assert 0.02 < rows[12]["layers/blocks.0.attention.core/output/error"] < 0.1
    assert manifest["fp8_share"] == pytest.approx(2 / 3 * run(plan, "tensorwise")[1]["fp8_share"])
