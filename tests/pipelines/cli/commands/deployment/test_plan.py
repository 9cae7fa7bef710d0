"""`plan`, from a record that `bench step` wrote on an H200."""

import json
from pathlib import Path

import pytest

from fp8gate.pipelines.cli import main

RECORDS = Path(__file__).resolve().parents[5] / "benchmarks" / "records"
BLOCK = RECORDS / "h200-block.json"
EIGHT = ("--gpus=8", "--link=100")
LLAMA = 8_029_995_008


@pytest.fixture
def plan(tmp_path):
    def run(*flags, files=(BLOCK,)):
        code = main(["plan", *flags, "--json", str(tmp_path / "plan.json"), "--bench", *map(str, files)])
        report = json.loads((tmp_path / "plan.json").read_text())
        if code == 2:
            return report["errors"][0]
        own = report["plan"]["projections"][0]
        parts = {key: {each["name"]: each["amount"] for each in own[key]} for key in ("time", "memory")}
        bases = {each["name"]: each["basis"] for each in own["time"]}
        return {"code": code, "bases": bases, **parts, "found": {each["check"]: each for each in report["findings"]}}

    return run


@pytest.mark.parametrize("case", "ABC")
def test_training_steps_that_it_was_not_calibrated_on(plan, case):
    record = json.loads((RECORDS / f"{case}.json").read_text())["bench"]
    shape = ",".join(f"{key}={size}" for key, size in record["case"]["shape"].items())
    flags = [f"--shape={shape}", *(f"--{key}={record['case'][key]}" for key in ("batch", "sequence"))]
    for point in record["points"]:
        found = plan(*flags, f"--recipe={point['recipe']}", f"--mode={point['mode']}")["found"]
        assert found["time"]["value"] == pytest.approx(point["seconds"], rel=0.15)
        assert found["memory"]["value"] == pytest.approx(point["peak_bytes"], rel=0.15)


def test_what_is_measured_is_marked_apart_from_what_is_modelled(plan):
    bases = plan(*EIGHT)["bases"]
    assert [bases[key] for key in ("attention", "loss", "data-parallel communication")] == [
        "measured",
        "measured rate",
        "modelled",
    ]
    assert plan("--batch=2")["bases"]["attention"] == "measured rate"
    assert "several GPUs" in plan(*EIGHT)["found"]["basis"]["message"]
    assert "times apart" in plan("--model=tiny")["found"]["basis"]["message"]


def test_hours_follow_from_whole_steps(plan):
    time = plan(*EIGHT, "--accumulation=2", f"--tokens={10 * 8 * 2 * 16384 + 1}")["found"]["time"]
    assert time["details"]["gpu_hours"] == pytest.approx(8 * 11 * time["value"] / 3600)
    assert 1.2 < time["details"]["speedup"] < 1.44


def test_a_ring_sends_each_gradient_twice_less_its_own_share(plan):
    expected = 2 * 7 / 8 * 4 * LLAMA / 100e9
    assert plan(*EIGHT)["time"]["data-parallel communication"] == pytest.approx(expected)
    assert plan(*EIGHT, "--overlap=0.75")["time"]["data-parallel communication"] == pytest.approx(expected / 4)


@pytest.mark.parametrize(("zero", "size"), [(0, 16), (1, 8 + 8 / 8), (2, 4 + 12 / 8), (3, 16 / 8)])
def test_zero_shards_the_sixteen_bytes_of_a_parameter(plan, zero, size):
    memory = plan(*EIGHT, f"--zero={zero}", "--accumulation=2")["memory"]
    assert sum(memory[key] for key in ("FP32 weights", "AdamW's state", "gradients")) == pytest.approx(size * LLAMA)


def test_a_run_that_may_not_fit_does_not_pass(plan):
    assert plan()["code"] == 1
    lean = (*EIGHT, "--zero=3", "--recompute")
    peak = plan(*lean)["found"]["memory"]["value"] / 2**30
    assert [plan(*lean, f"--memory={factor * peak}")["code"] for factor in (0.99, 1.1, 1.2)] == [1, 3, 0]


def test_experts_take_their_rate_from_bench_moe(plan, tmp_path):
    flags = ("--model=mixtral-8x7b", *EIGHT, "--batch=1")
    assert "bench moe" in plan(*flags)
    usual = {"backend": "native", "recipe": "blockwise", "routing": "balanced", "experts": 8, "n": 4096, "k": 14336}
    points = [
        usual | {"tokens_per_expert": tokens, "seconds": 6 * 8 * tokens * 4096 * 14336 / rate}
        for tokens, rate in ((512, 4e14), (2048, 8e14))
    ]
    record = {"schema": 1, "target": "moe", "hardware": {"name": "NVIDIA H200"}, "points": points}
    (moe := tmp_path / "moe.json").write_text(json.dumps({"bench": record}))
    flops = 32 * 6 * 4096 * 2 * 3 * 4096 * 14336
    alone, spread = (plan(*flags, f"--expert-parallel={each}", files=(BLOCK, moe)) for each in (1, 8))
    assert alone["time"]["experts, with their quantisation"] == pytest.approx(flops / 6e14)
    assert spread["time"]["experts, with their quantisation"] == pytest.approx(flops / 8e14)
    assert spread["time"]["expert-parallel communication"] == pytest.approx(32 * 4 * 8192 * 7 / 8 * 8192 / 100e9)
    assert spread["memory"]["FP32 weights"] < alone["memory"]["FP32 weights"] / 6


@pytest.mark.parametrize(
    ("flag", "words"),
    [
        ("--gpus=2", "needs --link"),
        ("--expert-parallel=2", "must divide"),
        ("--overlap=nan", "between 0 and 1"),
        ("--recipe=rowwise", "no block was measured for rowwise"),
        ("--hardware=H100", "no block was measured"),
    ],
)
def test_bad_requests_are_refused(plan, flag, words):
    assert words in plan(flag)


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ('"bench":{', '"other":{', "not a finished report"),
        ('"bench":{"schema":1', '"bench":{"schema":2', "upgrade fp8gate"),
        ('"rates":', '"gone":', "it lacks 'rates'"),
        ('"host_seconds":', '"host_seconds":-', "positive number"),
        ('"findings":[', '"findings":', "not a JSON report"),
        ("NVIDIA H200", "NVIDIA H100", "choose one with --hardware"),
    ],
)
def test_bad_records_are_refused(plan, tmp_path, old, new, words):
    (changed := tmp_path / "changed.json").write_text(BLOCK.read_text().replace(old, new))
    assert words in plan(files=(BLOCK, changed))


def test_later_fields_and_other_encodings_change_nothing(plan, tmp_path):
    (changed := tmp_path / "changed.json").write_text(BLOCK.read_text().replace('"mode":', '"new":1,"mode":'), "utf-16")
    assert plan(files=(changed,)) == plan()
