"""`attach` under tensor and sequence parallelism, FSDP2 and a pipeline, on CPU ranks."""

import importlib
from pathlib import Path

import pytest
import torch
from torch import distributed, nn
from torch.distributed import pipelining
from torchao.float8 import Float8LinearConfig, convert_to_float8_training

from fp8gate import attach
from fp8gate.stages.training.engines.rank_group import Ranks

ACROSS_RANKS = {"shared_scales", "rank_sums", "replicas"}


@pytest.fixture(scope="module")
def jobs():
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(Path(__file__).parent / "rank_jobs")
        # The jobs change torchao for good, so this process gets only their names.
        yield importlib.import_module("parallel_calls")


@pytest.fixture(scope="module")
def two(jobs):
    with Ranks(2) as ranks:
        yield lambda *args: ranks.call(jobs.call, *args)


@pytest.fixture(scope="module")
def four(jobs):
    with Ranks(4) as ranks:
        yield lambda *args: ranks.call(jobs.call, *args)


def with_status(report, status):
    return {each.check: each.message for each in report.findings if each.status == status}


def assert_pass(reports, checks):
    for report in reports:
        assert report.verdict == "pass", [each.message for each in report.findings if each.status != "pass"]
        assert with_status(report, "pass").keys() >= {"layers", "audit", *checks}


@pytest.mark.parametrize("recipe", ["tensorwise", "rowwise_with_gw_hp"])
def test_tensor_and_sequence_parallelism_pass(two, recipe):
    assert_pass(reports := two("findings", recipe), ACROSS_RANKS)
    assert with_status(reports[0], "pass")["audit"].startswith("12 of 13 linear layers")


def test_a_pipeline_passes(two):
    assert_pass(two("findings", "tensorwise", "healthy", True), ())


@pytest.mark.parametrize(
    ("recipe", "fault", "check", "place", "cause"),
    [
        ("tensorwise", "own_amax", "shared_scales", "blocks.0.attention.q input", "differs on rank 1 from rank 0"),
        ("tensorwise", "forgets_a_reduction", "rank_sums", "blocks.1.down fprop", "is not, on rank 1, the sum"),
        ("rowwise", "lets_a_replica_drift", "replicas", "blocks.0.mlp_norm.weight", "differs on rank 1 from rank 0"),
        ("rowwise", "sums_different_shards", "gradient_sums", "blocks.0.up.weight", "on rank 0 is not"),
        ("rowwise", "halves_one_shard", "gradient_sums", "blocks.0.up.weight", "on rank 1 is not"),
    ],
)
def test_a_fault_fails_with_its_rank_and_layer(two, recipe, fault, check, place, cause):
    message = with_status(two("findings", recipe, fault)[1], "fail")[check]
    assert message.startswith(place)
    assert cause in message


def test_a_missing_reduction_of_dgrad_fails(two):
    assert_pass(two("of_mlp", False), ACROSS_RANKS)
    assert with_status(two("of_mlp", True)[0], "fail")["rank_sums"].startswith("1 dgrad")


def test_the_reductions_inside_stand_ins_for_megatrons_layers(two):
    assert with_status(two("of_megatron", None)[0], "pass")["rank_sums"].startswith("the reduced results of 2 layers")
    for mode, place in (("column", "0 dgrad"), ("row", "1 fprop")):
        assert with_status(two("of_megatron", mode)[0], "fail")["rank_sums"].startswith(place)


@pytest.mark.slow
def test_fsdp2_with_fp8_gathering_over_tensor_parallelism_passes(four):
    assert_pass(four("findings", "tensorwise"), ACROSS_RANKS)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "check", "place", "cause"),
    [
        ("keeps_gathered_weights", "masters", "blocks.1.attention.q weight", "the shard that the optimiser updates"),
        ("amax_over_the_tensor_group", "shared_scales", "blocks.0.attention.q weight", "on rank 2 from rank 0"),
    ],
)
def test_a_fault_in_gathering_fails_with_its_layer(four, fault, check, place, cause):
    message = with_status(four("findings", "tensorwise", fault)[0], "fail")[check]
    assert message.startswith(place)
    assert cause in message


@pytest.mark.parametrize("unwritten", [1e-42, 1e-25, float("nan")])
def test_the_call_in_which_a_pipeline_infers_its_shapes_is_no_training_pass(monkeypatch, unwritten):
    def filled(*args, empty=torch.empty_strided, **kwargs):
        tensor = empty(*args, **kwargs)
        return tensor.fill_(unwritten) if tensor.is_floating_point() else tensor.zero_()

    monkeypatch.setattr(torch, "empty_strided", filled)
    torch.manual_seed(0)
    chunks = [nn.Sequential(nn.Linear(64, 64, bias=False), nn.GELU()) for _ in range(2)]
    for chunk in chunks:
        convert_to_float8_training(chunk, config=Float8LinearConfig(emulate=True))
    optimiser = torch.optim.SGD(nn.ModuleList(chunks).parameters(), lr=0.1)
    distributed.init_process_group("gloo", store=distributed.HashStore(), rank=0, world_size=1)
    try:
        stages = [pipelining.PipelineStage(chunk, index, 2, torch.device("cpu")) for index, chunk in enumerate(chunks)]
        schedule = pipelining.ScheduleLoopedBFS(stages, 2, loss_fn=nn.functional.mse_loss)
        with attach(chunks) as attachment:
            schedule.step(torch.randn(64, 64), target=torch.randn(64, 64))
            optimiser.step()
    finally:
        distributed.destroy_process_group()
    assert_pass([attachment.report()], {"gradient_sums"})
    assert attachment._tokens == 64
