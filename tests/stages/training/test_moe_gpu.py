"""Experts on FP8 hardware."""

import functools

import pytest
import torch

from fp8gate.kernels.grouped import Experts, offsets_of
from fp8gate.pipelines.cli import main
from fp8gate.pipelines.settings import load_config
from fp8gate.stages.conformance.in_model.experts import check_experts
from fp8gate.stages.conformance.in_model.invariants import check_model
from fp8gate.stages.training.arm import train_arm
from fp8gate.stages.training.engines.local import LocalEngine

pytestmark = pytest.mark.gpu
RUNS = {"te": ("blockwise", "delayed", "tensorwise"), "native": ("blockwise", "delayed", "tensorwise", "rowwise")}
SMALL = ["profile=commit", "model=moe", "model.layers=1", "model.experts=4", "train.evaluation_batches=1"]


@pytest.mark.parametrize("sizes", [(300, 17, 129, 66), (0, 5, 0, 1), (128, 0, 0, 0)])
def test_the_baselines_grouped_gemm_equals_a_gemm_for_each_expert(sizes):
    experts = Experts.of(len(sizes), 256, 128, torch.device("cuda"))
    x, dy = (torch.randn(sum(sizes), side, device="cuda", dtype=torch.bfloat16) for side in (256, 128))
    inputs = [x.requires_grad_(), *experts.parameters()]
    # Freed memory that an unwritten gradient would show.
    torch.full((len(sizes), 128, 256), torch.nan, device="cuda", dtype=torch.bfloat16)
    with torch.autocast("cuda", torch.bfloat16):
        grouped = experts(x, offsets_of(sizes, x.device))
        apart = torch.cat([layer(part) for layer, part in zip(experts, x.split(sizes), strict=True)])
    assert "GroupedMm" in grouped.grad_fn.name()
    got, due = ([y, *torch.autograd.grad(y, inputs, dy)] for y in (grouped, apart))
    torch.testing.assert_close(got, due, rtol=2**-6, atol=1e-3)


def test_the_baseline_passes_its_audit():
    plan = LocalEngine(load_config([*SMALL, "train.steps=4", "train.evaluations=1", "recipes=[tensorwise]"]))
    _, (audit, *_) = train_arm(plan.trainer(plan.config, seed=0, backend=None), lambda *_: None)
    assert (audit.status, audit.message[:9]) == ("pass", "11 layers")


@pytest.mark.parametrize(("name", "recipe"), [(name, recipe) for name in RUNS for recipe in RUNS[name]])
def test_experts_conform_alone_and_inside_the_model(name, recipe):
    plan = LocalEngine(load_config([*SMALL, f"backend={name}", f"recipes=[{recipe}]"]))
    new_trainer = functools.partial(plan.trainer, seed=0, backend=plan.backends[recipe])
    findings = check_experts(new_trainer, plan.config)
    print(*(f"{name} {recipe} {each.status} {each.message}" for each in findings), sep="\n")
    findings += check_model(new_trainer, plan.config)
    print(*(f"{name} {recipe} {each.status} {each.message}" for each in findings if each.check == "audit"))
    assert [each.message for each in findings if each.status != "pass"] == []
    assert {"grouped", "routing", "layers", "resume", "recompute"} <= {each.check for each in findings}


@pytest.mark.parametrize("line", ["native --recipe blockwise --ranks 2", "te --recipe tensorwise --ranks 1"])
def test_sharded_experts_give_one_ranks_result(line):
    assert main(["check-experts", *line.split()]) == 0
