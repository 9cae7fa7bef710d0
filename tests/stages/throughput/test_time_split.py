import numpy as np
import pytest
import torch

from fp8gate.pipelines.settings import load_config
from fp8gate.stages.throughput.measure import measure_throughput
from fp8gate.stages.throughput.time_split import GAPS, Split, explain, kernel_seconds, split_of, without_overlap
from fp8gate.stages.training.engines.local import LocalEngine
from fp8gate.validation.rules import parity
from fp8gate.validation.rules.speed import judge_speed

SEEN_ON_AN_H200 = {
    "nvjet_sm90_qrtst_128x160_128x5_2x1_v_bz_coopA_algo2_TNT": "gemm",
    "block_scaled_gemm": "gemm",
    "cudnn_generated_fort_native_sdpa_sm90_flash_bprop_wgmma_f16_knob_26_64x64x128_1x4x1_cga1x1x1": "attention",
    "void cudnn::fusion::convert_dq_to_16bits<true>(void const*, void*)": "attention",
    "quantise_tile": "other",
    "triton_red_fused_abs_amax_cat_mul_silu_silu_backward_split_view_3": "other",
}


@pytest.mark.parametrize(("name", "kind"), [*SEEN_ON_AN_H200.items(), ("triton_poi_fused_flash_attention_0", "other")])
def test_kernels_are_sorted_by_name(name, kind):
    expected = {"gemm": 1, "attention": 0, "other": 0, "idle": 0}
    expected[kind] += 2
    assert vars(split_of({"sgemm": 1.0, name: 2.0}, 3.0)) == expected


def test_a_kernel_that_starts_early_is_not_counted_twice():
    spent = without_overlap([(9, 12, "c"), (0, 5, "a"), (1, 7, "b")])
    assert [each for each in spent if each[1]] == [("a", 5), ("b", 2), (GAPS, 2), ("c", 3)]


@pytest.mark.parametrize(
    ("gaps", "seconds", "expected"),
    [(0.0, 12.0, (10, 2, 0)), (50.0, 30.0, (8, 2, 20)), (1.0, 5.0, (4, 1, 0))],
    ids=["a throttled clock", "a slow host", "a slower profile"],
)
def test_the_parts_add_up_to_the_time_without_the_profiler(gaps, seconds, expected):
    split = split_of({"gemm": 8.0, "add": 2.0, GAPS: gaps}, seconds)
    assert (split.gemm, split.other, split.idle) == pytest.approx(expected)
    assert split_of({"add": 2.0}, seconds) is None


def test_a_real_profile_tells_products_from_the_rest():
    x = torch.ones(64, 64)
    assert split_of(kernel_seconds(lambda: x + x, x.device, 2), 1.0) is None
    split = split_of(kernel_seconds(lambda: x @ x + x, x.device, 2), 1000.0)
    assert min(split.gemm, split.other, split.idle) > 0 == split.attention


@pytest.mark.parametrize(
    ("bf16", "fp8", "share", "cause"),
    [
        ((8, 2, 0), (8, 3, 0), 1.0, "small GEMMs"),
        ((8, 2, 0), (4, 3, 5), 1.0, "small GEMMs"),
        ((8, 2, 0), (4, 8, 0), 1.0, "quantisation"),
        ((1, 9, 0), (0.5, 9.6, 0), 1.0, "time outside the GEMMs"),
        ((9, 1, 0), (8.5, 1.6, 0), 0.1, "time outside the GEMMs"),
    ],
)
def test_a_step_that_is_not_faster_is_told_why(bf16, fp8, share, cause):
    splits = [Split(gemm=gemm, attention=0, other=other, idle=idle) for gemm, other, idle in (bf16, fp8)]
    ratio = parity.paired(100 * np.log(splits[0].total / splits[1].total) + np.array([-0.1, 0, 0.1]))
    rates = {"step_seconds": 1, "tokens_per_second": 1, "peak_bytes": 1}
    for least, status in ((None, "warn"), (1.1, "fail")):
        finding = judge_speed("x", ratio, rates, False, least, explain(*splits, share))
        assert (finding.status, finding.details["cause"]) == (status, cause)
        assert f"not faster, mainly through {cause}: " in finding.message


@pytest.mark.parametrize(("gemm", "share"), [(0.1, 0.9), (1.0, 0.9), (2.0, 0.9), (3.9, 1.0), (10.0, 0.0)])
def test_profiles_that_cannot_both_be_right_give_no_cause(gemm, share):
    splits = [Split(gemm=each, attention=0, other=1, idle=99 - each) for each in (10.0, gemm)]
    rates = {"step_seconds": 1, "tokens_per_second": 1, "peak_bytes": 1}
    finding = judge_speed("x", parity.paired([-0.1, 0, 0.1]), rates, False, None, explain(*splits, share))
    assert "cannot tell why" in finding.message
    assert "cause" not in finding.details


@pytest.mark.parametrize("model", ["tiny", pytest.param("moe", marks=pytest.mark.slow)])
def test_the_stage_profiles_its_own_steps_to_name_the_cause(model, monkeypatch):
    def counted(step, device, steps):
        """The real kernels at a microsecond each, so that the machine's load decides nothing."""
        return dict.fromkeys(kernel_seconds(step, device, steps), 1e-6)

    monkeypatch.setattr("fp8gate.stages.throughput.measure.kernel_seconds", counted)
    sizes = [
        "model.layers=1",
        "train.batch_size=2",
        "train.sequence_length=16",
        "throughput.rounds=3",
        "throughput.steps=1",
    ]
    plan = LocalEngine(
        load_config([f"model={model}", "device=cpu", "recipes=[tensorwise]", "throughput.least_speedup=100", *sizes])
    )
    backend = plan.backends["tensorwise"]
    backend.emulated = False
    baseline, candidate = measure_throughput(plan.trainer(plan.config, seed=0, backend=None), [backend])
    assert candidate.status != "pass"
    assert f"mainly through {candidate.details['cause']}" in candidate.message
    parts = [candidate.details[f"{part}_seconds"] for part in ("gemm", "attention", "other", "idle")]
    assert sum(parts) == pytest.approx(candidate.details["step_seconds"])
    assert baseline.details["rounds"] == candidate.details["rounds"] == 3
