import json

import pytest
import torch

from fp8gate.conf.decoder import DECODERS
from fp8gate.kernels.backends.emulated import Emulated
from fp8gate.pipelines.cli import main
from fp8gate.stages.tools.bench.step import models
from fp8gate.stages.tools.capacity.job import BlockWork

SMALL = ["bench", "step", "--device=cpu", "--batch=1", "--sequence=32"]


def bench(tmp_path, *flags):
    code = main([*SMALL, *flags, "--json", str(tmp_path / "report.json")])
    return code, json.loads((tmp_path / "report.json").read_text())


@pytest.mark.parametrize("whole", [[], pytest.param(["--whole"], marks=pytest.mark.slow)])
def test_every_recipe_is_timed_beside_bf16_and_emulation_never_gates(tmp_path, whole):
    code, report = bench(tmp_path, "--no-mlflow", "--least-speedup=9", f"--out={tmp_path}", *whole)
    baseline, *points = report["bench"]["points"]
    assert (code, baseline["recipe"], baseline["error"], len(points)) == (0, "bf16", 0, 5)
    for each in points:
        assert sum(each["split"].values()) == pytest.approx(each["seconds"])
        assert 0.03 < each["error"] < 0.2
        assert f"| {each['recipe']} " in (tmp_path / "step.md").read_text()
    speeds = [each for each in report["findings"] if each["check"] == "speed"][1:]
    assert {(each["status"], "quantisation_seconds" in each["details"]) for each in speeds} == {("warn", True)}


@pytest.mark.parametrize(
    ("name", "replacement", "words"),
    [
        ("multiply", lambda self, a, b, gemm: torch.zeros(len(a.data), len(b.data)), "its time means nothing"),
        ("multiply", lambda self, a, b, gemm: torch.full((len(a.data), len(b.data)), torch.nan), "means nothing"),
        ("linear", lambda self, master: master, "did not run in FP8"),
    ],
)
def test_a_contender_that_skips_its_work_fails_and_is_no_basis_for_a_plan(
    tmp_path, monkeypatch, capsys, name, replacement, words
):
    monkeypatch.setattr(Emulated, name, replacement)
    assert bench(tmp_path, "--no-mlflow", "--recipes=blockwise")[0] == 1
    assert words in capsys.readouterr().out
    assert main(["plan", "--bench", str(tmp_path / "report.json")]) == 2
    assert "no block was measured for blockwise" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("flag", "words"),
    [
        ("--backends=native", "needs a GPU"),
        ("--backends=cutlass", "unknown name 'cutlass'"),
        ("--modes=compiled", "eager mode only"),
        ("--model=mixtral-8x7b", "bench moe"),
        ("--shape=depth=3", "KEY=N"),
        ("--shape=heads=5,kv_heads=5", "must divide"),
        ("--rounds=1", "at least 3 rounds"),
        ("--batch=0", "whole number"),
        ("--least-speedup=nan", "positive number"),
    ],
)
def test_what_cannot_run_is_refused(capsys, flag, words):
    assert main([*SMALL, "--no-mlflow", flag]) == 2
    assert words in capsys.readouterr().err


def test_the_counted_work_is_the_models():
    shape = DECODERS["tiny"]
    model = models.Whole(shape, models.Block, torch.float32)
    assert sum(each.numel() for each in model.parameters() if each.ndim == 2) == shape.parameters
    with torch.utils.flop_counter.FlopCounterMode(display=False) as counter:
        model.blocks[0](torch.ones(2, 8, shape.width, requires_grad=True)).sum().backward()
    assert counter.get_flop_counts()["Global"][torch.ops.aten.mm] == BlockWork(shape, 2, 8).gemm_flops
    assert round(DECODERS["llama3-8b"].parameters / 1e9, 2) == 8.03
    assert round(DECODERS["mixtral-8x7b"].parameters / 1e9, 1) == 46.7


@pytest.mark.slow
def test_plan_finds_the_latest_benchmark_in_mlflow(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("FP8GATE_HOME", str(tmp_path / "home"))
    monkeypatch.delenv("MLFLOW_TRACKING_URI", raising=False)
    assert main(["plan"]) == 2
    assert "run `fp8gate bench step`" in capsys.readouterr().err
    assert bench(tmp_path, "--recipes=blockwise")[0] == bench(tmp_path, "--recipes=blockwise")[0] == 0
    latest = capsys.readouterr().err.split()[-1]
    assert main(["plan", "--model=tiny"]) == 0
    printed = capsys.readouterr().out
    assert f"From MLflow run {latest}" in printed
    assert "says nothing of a GPU run" in printed
