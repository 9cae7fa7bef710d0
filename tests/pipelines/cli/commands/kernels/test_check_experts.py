"""`check-experts`, on fp8gate's own sharded experts and on an independent implementation."""

import functools
import json
import shlex
from pathlib import Path

import pytest
import torch

from fp8gate.kernels.accumulators import Accumulation
from fp8gate.kernels.recipes import GEMMS, recipe_named
from fp8gate.pipelines.cli import main
from fp8gate.pipelines.cli.kernel_flags import load_target
from fp8gate.stages.conformance.alone.subjects import Subject
from fp8gate.stages.conformance.sharded.cases import Layer
from fp8gate.stages.conformance.sharded.check import ShardedCheck, check_sharded
from fp8gate.stages.conformance.sharded.shards import of_backend, of_function
from fp8gate.stages.tools.faults.experts import KeepsAmaxToItself
from fp8gate.stages.training.engines.rank_group import Ranks

SAMPLES = Path(__file__).parent / "user_code"
EXAMPLE = Path(__file__).parents[5] / "examples" / "expert_parallel"
LAYER = Layer(ranks=2, experts=4, top_k=2, inputs=160, outputs=32)
slow = functools.partial(pytest.param, marks=pytest.mark.slow)


@pytest.fixture(scope="module")
def ranks():
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(SAMPLES)
        with Ranks(2) as started:
            yield started


def check(ranks, implementation, recipe="rowwise", backward=True, **fields):
    sums = dict.fromkeys(GEMMS, Accumulation())
    subject = Subject(
        target="it", recipe=recipe_named(recipe, **fields), device=torch.device("cpu"), accumulations=sums
    )
    return check_sharded(
        ranks, ShardedCheck(implementation=implementation, subject=subject, layer=LAYER, backward=backward)
    )


def sample(name):
    return functools.partial(of_function, functools.partial(load_target, f"sample_experts:{name}"))


def failures(report):
    return {each.check: each.message for each in report.findings if each.status == "fail"}


@pytest.fixture
def fp8gate(tmp_path, monkeypatch):
    monkeypatch.setenv("FP8GATE_HOME", str(tmp_path))

    def run(line, folder=SAMPLES):
        monkeypatch.chdir(folder)
        code = main(["check-experts", *shlex.split(line), "--device", "cpu", "--json", str(tmp_path / "report.json")])
        return code, json.loads((tmp_path / "report.json").read_text())

    return run


@pytest.mark.parametrize(
    ("recipe", "fields"),
    [
        ("tensorwise", {}),
        ("blockwise", {}),
        slow("rowwise", {}),
        slow("mxfp8", {"flavour": "fnuz"}),
        slow("mxfp8", {"scale_rule": "mx_down"}),
        slow("blockwise", {"scale_rule": "exact", "amax_floor": 1e-4}),
    ],
)
def test_tokens_sent_in_fp8_give_one_ranks_result(ranks, recipe, fields):
    report = check(ranks, functools.partial(of_backend, "emulated"), recipe, **fields)
    assert [each.message for each in report.findings if each.status != "pass"] == []
    assert report.verdict == "pass"


def test_an_implementation_that_shares_no_code_passes(ranks):
    assert {each.status for each in check(ranks, sample("moe")).findings} == {"pass"}


@pytest.mark.parametrize(
    ("name", "checks", "text"),
    [
        ("misroutes_a_token", {"combined", "dgrad", "wgrad", "gates"}, "token 5 went to expert"),
        ("averages_wgrad", {"wgrad"}, "RMS error 50"),
        slow("drops_a_token", {"combined", "dgrad", "wgrad", "gates"}, "token 127 lacks the result of expert"),
        slow("gates_swapped", {"combined", "dgrad", "wgrad", "gates"}, "out of bounds"),
        slow("one_percent_large", {"combined", "dgrad", "wgrad", "gates"}, "too large"),
        slow("router_learns_nothing", {"gates"}, "gave NoneType"),
        slow("hides_nan", {"non-finite"}, "a NaN was hidden"),
        slow("sorts_in_place", {"inputs"}, "wrote to its choices"),
        slow("races", {"combined", "dgrad", "wgrad", "gates"}, "repeated calls"),
        slow("gives_nothing", {"combined", "dgrad", "wgrad", "gates", "non-finite"}, "gave NoneType"),
    ],
)
def test_a_fault_fails_its_own_checks(ranks, name, checks, text):
    failed = failures(check(ranks, sample(name)))
    assert failed
    assert set(failed) <= checks
    assert text in next(iter(failed.values()))


@pytest.mark.parametrize("recipe", ["tensorwise", slow("blockwise")])
def test_a_whole_mlp_sharded_equals_one_rank_bit_for_bit_and_sends_a_byte_a_value(ranks, recipe):
    for sharded, alone, messages in ranks.call(load_target("sample_experts:mlp_both_ways"), recipe):
        assert torch.equal(sharded, alone)
        # Counts, then 256 codes and a descale for each block, then results.
        assert messages[1:] == [(torch.uint8, 256 + {"tensorwise": 4, "blockwise": 8}[recipe]), (torch.float32, 256)]


def test_a_scale_for_each_rank_is_not_the_recipes(ranks):
    implementation = functools.partial(of_backend, "emulated", kind=KeepsAmaxToItself)
    assert "combined" in failures(check(ranks, implementation, "tensorwise", backward=False))


def test_a_layer_that_never_casts_fails(ranks):
    assert "combined" in failures(check(ranks, functools.partial(of_backend, None), backward=False))


def test_a_missing_backward_pass_must_be_declared(ranks):
    assert check(ranks, sample("inference_only")).verdict == "inconclusive"
    assert check(ranks, sample("inference_only"), backward=False).verdict == "pass"


@pytest.mark.slow
def test_the_example_passes_on_three_ranks_and_is_timed(fp8gate):
    code, report = fp8gate("my_experts:moe --recipe rowwise --ranks 3 --experts 6 --top-k 3 --tokens 64", EXAMPLE)
    timed = {each["check"]: each["details"] for each in report["findings"] if each["stage"] == "throughput"}
    assert (code, set(timed), report["layer"]["ranks"]) == (0, {"speed_forward", "speed_both"}, 3)
    assert all(each["seconds"] > 0 and each["lower"] < each["upper"] for each in timed.values())


@pytest.mark.slow
@pytest.mark.parametrize(
    ("target", "cause"),
    [
        ("sample_experts:crashes", "rank 1 of 2: IndexError: no such buffer"),
        ("sample_experts:hangs --timeout 15", "the ranks hang"),
        ("sample_experts:absent", "cannot load sample_experts:absent"),
    ],
)
def test_a_rank_that_crashes_or_hangs_cannot_be_judged(fp8gate, target, cause):
    code, report = fp8gate(f"{target} --recipe rowwise")
    assert code == 2
    assert cause in report["errors"][0]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("emulated --recipe delayed", "use tensorwise"),
        ("emulated --recipe blockwise --block-rows 128", "span several tokens"),
        ("emulated --recipe rowwise --experts 5", "must divide by --ranks"),
        ("emulated --recipe rowwise --experts 2 --top-k 3", "more than the 2 experts"),
        ("emulated --recipe rowwise --ranks 0", "--ranks must be from 1"),
        ("my_moe --recipe rowwise", "or give MODULE:FUNCTION"),
        ("native --recipe rowwise", "needs a GPU"),
    ],
)
def test_bad_input_names_its_cause(fp8gate, line, cause):
    code, report = fp8gate(line)
    assert code == 2
    assert cause in report["errors"][0]


@pytest.mark.gpu
@pytest.mark.parametrize(("recipe", "count"), [("blockwise", 1), ("blockwise", 2), ("tensorwise", 2), ("rowwise", 2)])
def test_the_native_kernels_pass(recipe, count, tmp_path, monkeypatch):
    monkeypatch.setenv("FP8GATE_HOME", str(tmp_path))
    line = f"check-experts native --recipe {recipe} --ranks {count} --device cuda"
    assert main(line.split()) == 0
