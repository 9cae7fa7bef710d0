"""`ShardedExperts` against one process that holds every token and expert: on CPU ranks, and on one GPU."""

import functools
import importlib
from pathlib import Path

import pytest
import torch

from fp8gate.kernels import sliced
from fp8gate.kernels.accumulators import Accumulation
from fp8gate.kernels.expert_mlp import SwigluExperts
from fp8gate.kernels.grouped import Experts, offsets_of
from fp8gate.kernels.grouped_gemm import cast_routed
from fp8gate.kernels.quantise import quantise
from fp8gate.kernels.recipes import GEMMS, RECIPES
from fp8gate.kernels.routing import routes_of
from fp8gate.stages.conformance.alone.subjects import Subject
from fp8gate.stages.conformance.sharded.cases import Layer
from fp8gate.stages.conformance.sharded.check import ShardedCheck, check_sharded
from fp8gate.stages.training.engines.rank_group import Ranks

NAMES = ("blockwise", "rowwise", "tensorwise")
GROUPS = {"cpu": (2, "cpu", "gloo"), "cuda-gloo": (2, "cuda", "gloo"), "cuda-nccl": (1, "cuda", "nccl")}
"""NCCL refuses two ranks on one GPU."""
gpu = functools.partial(pytest.param, marks=pytest.mark.gpu)
with_and_without_swiglu = pytest.mark.parametrize("swiglu", [False, True], ids=["linear", "swiglu"])


class Group:
    """Starts its ranks again after a test that ended them."""

    def __init__(self, count, device, collectives):
        self.jobs, self.device = importlib.import_module("sharded_jobs"), device
        self.start = functools.partial(Ranks, count, device, seconds=120, collectives=collectives)
        self.ranks = self.start()

    def call(self, job, *arguments, **setup):
        if self.ranks.closed:
            self.ranks = self.start()
        return self.ranks.call(getattr(self.jobs, job), self.jobs.Setup(self.device, **setup), *arguments)


@pytest.fixture(scope="module", params=["cpu", gpu("cuda-gloo"), gpu("cuda-nccl")])
def group(request):
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(Path(__file__).parent / "rank_jobs")
        started = Group(*GROUPS[request.param])
        yield started
        started.ranks.close()


def differences(got, expected):
    return [name for name in expected if not torch.equal(got[name], expected[name])]


def assert_as_on_one_rank(group, splits, **setup):
    for results, alone in group.call("split_and_alone", splits, **setup):
        assert [differences(each, results[0]) for each in results] == [[]] * len(splits)
        if group.device == "cuda":
            # The kernel adds a row's 40 products in another order than torch does.
            torch.testing.assert_close(results[0]["dgates"], alone.pop("dgates"), rtol=1e-4, atol=1e-4)
        assert differences(results[0], alone) == []


@with_and_without_swiglu
@pytest.mark.parametrize("recipe", NAMES)
def test_arrived_codes_give_the_bits_of_a_second_cast_in_any_split(group, recipe, swiglu):
    assert_as_on_one_rank(group, [1, 2, 5], recipe=recipe, swiglu=swiglu)


@pytest.mark.parametrize(
    "setup",
    [
        {"experts": "emulated", "recipe": "mxfp8"},
        {"experts": "emulated", "recipe": "tensorwise", "swiglu": True},
        {"experts": "bf16", "sends_fp8": False, "swiglu": True},
        {"sends_fp8": False, "swiglu": True},
    ],
    ids=["mxfp8", "emulated-swiglu", "bf16", "unquantised"],
)
def test_experts_that_take_values_do_not_depend_on_the_split(group, setup):
    assert_as_on_one_rank(group, [1, 3], **setup)


@pytest.mark.parametrize("recipe", ["blockwise", "tensorwise"])
@pytest.mark.parametrize(
    "setup",
    [{"tokens": (60, 0)}, {"idle": (0, 1, 5, 6)}, {"idle": (5, 6, 7, 8, 9)}, {"tokens": (1, 1)}],
    ids=["no-tokens", "idle-run", "idle-rank", "one-token"],
)
def test_ranks_issue_the_same_collectives_whatever_their_tokens(group, setup, recipe):
    assert_as_on_one_rank(group, [1, 2], recipe=recipe, swiglu=True, **setup)
    first, *others = group.call("events_of", 2, recipe=recipe, swiglu=True, **setup)
    assert [kind for kind, *_ in first].count("start") == 1 + 4 * 2
    assert all(each == first for each in others)


@pytest.mark.parametrize("recipe", NAMES)
def test_sharded_swiglu_experts_give_the_bits_of_the_fused_layer(group, recipe):
    for sharded, fused in group.call("beside_the_fused_layer", recipe=recipe, swiglu=True, top_k=3, exact_gates=False):
        # That wgrad casts the values that arrived, where the fused layer has the tokens themselves.
        del fused["first dweight"]
        assert differences(sharded, fused) == []


@pytest.mark.parametrize("recipe", NAMES)
def test_fprop_multiplies_the_codes_that_were_sent(group, recipe):
    for largest, casts in group.call("largest_codes_and_casts", recipe=recipe):
        assert 112 < largest <= 224
        assert casts == ["gathered"]


def test_fp32_tokens_keep_the_exact_scale_that_one_rank_gives_them(group):
    for sharded, alone in group.call("with_fp32_tokens", recipe="tensorwise"):
        assert torch.equal(sharded, alone)


def test_each_gemm_runs_while_other_rows_travel_in_both_passes(group):
    def there_and_back(out, back):
        middle = [("wait", *out), ("gemm",), ("start", *back)]
        return [("start", *out)] * 3 + middle * 3 + [("wait", *back)] * 3

    counts, codes = (torch.int64, 5 + 2), (torch.uint8, 144 + 2 * 4)
    results, gradients = (torch.bfloat16, 40), (torch.bfloat16, 144)
    expected = [("start", *counts), ("wait", *counts), *there_and_back(codes, results)]
    for events in group.call("events_of", 3):
        assert events == expected + there_and_back(results, gradients)


def test_only_several_ranks_split_their_experts(group):
    for events in group.call("events_of", None):
        assert events.count(("gemm",)) == 2 * group.ranks.count


@with_and_without_swiglu
def test_a_hook_on_one_rank_sees_its_rows_and_changes_no_bit(group, swiglu):
    by_rank = group.call("watched_on_rank_0", swiglu=swiglu)
    _, _, (seen,), rows, _ = by_rank[0]
    assert torch.equal(seen, rows)
    for watched, unwatched, _, _, starts in by_rank:
        assert differences(watched, unwatched) == []
        assert len(starts) == 1 + 4


@pytest.mark.parametrize("experts", ["one launch", "emulated"])
@pytest.mark.parametrize(
    ("method", "recipe"), [("cast", "blockwise"), ("over_all_ranks", "tensorwise"), ("routes", "blockwise")]
)
def test_a_subclass_is_obeyed_and_sees_the_experts_in_their_order(group, method, recipe, experts):
    assert all(got == due for got, due in group.call("with_a_subclass", method, recipe=recipe, experts=experts))


def test_a_recomputed_pass_gives_the_same_bits(group):
    for recomputed, plain in group.call("recomputed", swiglu=True):
        assert differences(recomputed, plain) == []


def test_a_run_may_be_frozen_on_one_rank(group):
    for gradient, usual in group.call("with_a_frozen_run"):
        assert usual.any()
        assert torch.equal(gradient, usual)


@pytest.mark.parametrize("lack", ["tokens", "weights", "rows"])
def test_a_rank_with_no_gradient_of_its_own_serves_the_others(group, lack):
    by_rank = group.call("where_the_last_rank_lacks", lack, swiglu=True, idle=(5, 6, 7, 8, 9) * (lack == "rows"))
    for got, usual, collectives in by_rank:
        assert differences(usual, got) == []
        assert collectives == by_rank[0][2]
        assert [kind for kind, *_ in collectives].count("wait") == len(collectives) / 2


def test_bad_arguments_are_refused_before_a_kernel_reads_them(group):
    for messages in group.call("refusals"):
        assert ["expected x[tokens, K]" in each for each in messages] == [True, True, False]
        assert "chose an expert outside" in messages[2]


def test_swiglu_experts_come_in_pairs():
    with pytest.raises(ValueError, match="gate_up has 2 experts, but down has 3"):
        SwigluExperts(Experts.of(2, 8, 16), Experts.of(3, 8, 8))


@pytest.mark.parametrize("device", ["cpu", gpu("cuda")])
@pytest.mark.parametrize("name", ["blockwise", "rowwise"])
def test_the_gathering_quantiser_and_the_sliced_layout_keep_the_reference_cast(name, device):
    torch.manual_seed(0)
    x = (torch.randn(150, 264) * 2 ** (8 * torch.rand(150, 1))).bfloat16().to(device)
    order = routes_of(torch.rand(150, 4).topk(2).indices.to(device), 4).order
    offsets, expected = offsets_of([0, 130, 3, 0, 167], x.device), quantise(x[order // 2], RECIPES[name], "input")
    got = cast_routed(x, order, offsets, RECIPES[name], None)
    assert torch.equal(got.data.view(torch.uint8), expected.data.view(torch.uint8))
    assert torch.equal(got.descale, expected.descale)
    back = sliced.to_rows(*sliced.from_rows(expected, offsets), offsets, 264)
    assert torch.equal(back.dequantise(), expected.dequantise())


@pytest.mark.parametrize("name", ["blockwise", pytest.param("tensorwise", marks=pytest.mark.slow)])
def test_the_check_passes_one_launch_experts_in_two_runs(name, monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parent / "rank_jobs")
    sums, layer = dict.fromkeys(GEMMS, Accumulation()), Layer(ranks=2, experts=8, top_k=2, inputs=160, outputs=32)
    subject = Subject(target="it", recipe=RECIPES[name], device=torch.device("cpu"), accumulations=sums)
    implementation = importlib.import_module("sharded_jobs").native_on_a_cpu
    with Ranks(2) as ranks:
        report = check_sharded(ranks, ShardedCheck(implementation=implementation, subject=subject, layer=layer))
    assert [each.message for each in report.findings if each.status != "pass"] == []
    assert report.verdict == "pass"
