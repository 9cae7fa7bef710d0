"""`fp8gate bench moe`: its routings, its crossover, and the command."""

import contextlib
import json
import math
from functools import partial

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from fp8gate.kernels.backends.emulated import Emulated
from fp8gate.pipelines.cli import main
from fp8gate.stages.throughput.time_split import Split
from fp8gate.stages.tools.bench.moe import cases, whole_layer
from fp8gate.stages.tools.bench.moe import report as moe_report
from fp8gate.stages.tools.bench.moe.cases import Shape, loads_for, read_loads, shapes_of, sizes_for
from fp8gate.stages.tools.bench.moe.contenders import LOOP, Contender
from fp8gate.stages.tools.bench.moe.measure import Case, Point
from fp8gate.validation.errors import CannotJudge

SHAPE = Shape(model="m", experts=8, n=128, k=128)
NATIVE = Contender("native", "blockwise")
SMALL = ["bench", "moe", "--device", "cpu", "--no-mlflow", "--shapes", "32x48", "--experts", "3", "--rounds", "1"]
SMALL += ["--tokens", "5", "--recipes", "blockwise"]


def curve(speedups, contender=NATIVE, error=0.04, casts=0.6):
    return [
        Point(
            case=Case(shape=SHAPE, routing="balanced", tokens=128 << i),
            contender=contender,
            seconds=1 / each,
            speedup=each,
            error=error,
            split=Split(gemm=(1 - casts) / each, attention=0, other=casts / each, idle=0),
        )
        for i, each in enumerate(speedups)
    ]


def judged(speedups, **changes):
    points = curve([1] * len(speedups), LOOP, 0.0, 0.0) + curve(speedups, **changes)
    return {each.check: each for each in moe_report.judge(points, on_gpu=True) if "native" in each.subject}


def test_a_model_has_a_gated_up_projection_and_a_down_projection():
    assert [(each.n, each.k) for each in shapes_of("deepseek-v3", 8)] == [(4096, 7168), (7168, 2048)]


@given(st.lists(st.floats(0, 1e9), min_size=1, max_size=40).filter(any), st.integers(1, 20_000))
def test_sizes_keep_the_mean_and_the_proportions(loads, tokens):
    sizes = sizes_for(loads, tokens)
    assert sum(sizes) == tokens * len(loads)
    assert all(abs(size - load / sum(loads) * sum(sizes)) <= 1.001 for size, load in zip(sizes, loads, strict=True))


def test_a_recording_gives_its_run_of_median_skew():
    assert loads_for("recorded", 2, [[5, 5, 0, 9, 7], [0, 0, 1, 3]]) == [1, 3]
    with pytest.raises(CannotJudge, match="no 4 experts"):
        loads_for("recorded", 4, [[1, 2, 3], [0, 0, 0, 0]])


@pytest.mark.parametrize("text", ["[1, 0.5]", "[[1, 0.5]]", '\ufeff{"schema": 1, "counts": [[1, 0.5]]}\r\n'])
def test_recordings_in_each_form(text, tmp_path):
    (tmp_path / "loads").write_text(text, encoding="utf-8")
    assert read_loads(tmp_path / "loads") == [[1, 0.5]]


@pytest.mark.parametrize(
    "text", ["", "1,2", "[]", "{}", "[1, -1]", "[NaN]", "[true]", '["1"]', "[[1], 2]", '{"schema": 2, "counts": [1]}']
)
def test_bad_recordings_are_named(text, tmp_path):
    (tmp_path / "loads").write_text(text)
    with pytest.raises(CannotJudge, match="loads"):
        read_loads(tmp_path / "loads")


@pytest.mark.parametrize(
    ("speedups", "expected"),
    [([0.5, 2], 128 * 2**0.5), ([1.1, 1.2], 128), ([1.1, 0.8, 1.25], 256 * 2**0.5), ([1.2, 0.99], None)],
)
def test_the_crossover_is_where_fp8_stays_ahead(speedups, expected):
    assert moe_report.crossover(curve(speedups)) == pytest.approx(expected)


def test_fp8_that_never_pays_is_a_warning_with_its_cause():
    assert judged([0.5, 1.3])["crossover"].status == "pass"
    finding = judged([0.5, 0.8])["crossover"]
    assert (finding.status, finding.value) == ("warn", None)
    assert "At 256 the main cause is quantisation" in finding.message


@pytest.mark.parametrize("error", [0.16, math.nan])
def test_wrong_results_fail_and_have_no_crossover(error):
    assert {check: each.status for check, each in judged([2, 2], error=error).items()} == {"error": "fail"}


def test_on_a_cpu_errors_are_judged_and_speed_is_not(tmp_path, capsys):
    (tmp_path / "loads").write_text("[7, 0, 1]")
    files = ["--loads", str(tmp_path / "loads"), "--out", str(tmp_path), "--json", str(tmp_path / "report.json")]
    assert main([*SMALL, *files]) == 3
    report = json.loads((tmp_path / "report.json").read_text())
    outcomes = {(each["check"], each["status"]) for each in report["findings"] if each["required"]}
    assert outcomes == {("error", "pass"), ("crossover", "skipped")}
    points = [each for each in report["bench"]["points"] if each["recipe"] == "blockwise"]
    assert [each["routing"] for each in points] == ["balanced", "skewed", "recorded"]
    assert all(0.02 < each["error"] < 0.06 and each["flops"] == 6 * 3 * 5 * 32 * 48 for each in points)
    assert (tmp_path / "moe.md").read_text() in capsys.readouterr().out
    assert (tmp_path / "moe.png").read_bytes().startswith(b"\x89PNG")


def test_a_model_also_has_its_whole_layer_timed_and_stored_apart(monkeypatch, tmp_path):
    monkeypatch.setitem(cases.MODELS, "mixtral-8x7b", (64, 32))
    options = ["--models", "mixtral-8x7b", "--experts", "4", "--tokens", "20", "--routing", "skewed"]
    assert main([*SMALL, *options, "--json", str(tmp_path / "report.json")]) == 3
    record = json.loads((tmp_path / "report.json").read_text())["bench"]
    (layer,) = (each for each in record["layer_points"] if each["recipe"] == "blockwise")
    assert (layer["top_k"], layer["flops"]) == (2, 6 * 4 * 20 * 3 * 64 * 32)
    assert 0.04 < layer["error"] < 0.1
    assert not any("layer" in each["model"] for each in record["points"])


@pytest.mark.parametrize("multiple", [1, 16])
def test_the_rivals_steps_around_padded_groups_give_the_plain_layer(multiple, monkeypatch):
    monkeypatch.setattr(torch, "compile", lambda function, **_: function)
    torch.manual_seed(0)
    shape = cases.WholeLayer(model="m", experts=3, n=32, k=16, top_k=2)
    draw = lambda *sides: torch.randn(sides).bfloat16()  # noqa: E731
    weights, tokens = whole_layer.weights_for(shape, draw), whole_layer.batch_for(shape, [21, 0, 9], draw)

    def grouped(weight, rows, sizes):
        return torch.cat([part @ matrix.T for part, matrix in zip(rows.split(sizes), weight, strict=True)])

    gemms, routed = [partial(grouped, weight) for weight in weights], whole_layer._padded(tokens, multiple)
    rival = whole_layer._around(gemms, weights, tokens, lambda: routed, contextlib.nullcontext)
    with whole_layer.opened(LOOP, weights) as loop:
        got, expected = (each.parts(each.run()) for each in (rival, loop(tokens)))
    assert len(got) == 7
    assert all((ours - right).norm() < 0.01 * right.norm() for ours, right in zip(got, expected, strict=True))


def test_one_skipped_row_among_many_fails(monkeypatch, capsys):
    healthy = Emulated.multiply

    def skips_a_row(*arguments):
        return (
            healthy(*arguments).index_fill(0, torch.tensor(0), 0) if arguments[-1] == "fprop" else healthy(*arguments)
        )

    many = [*SMALL, "--routing", "balanced", "--tokens", "512"]
    assert main(many) == 3
    monkeypatch.setattr(Emulated, "multiply", skips_a_row)
    assert main(many) == 1
    assert "one row is" in " ".join(capsys.readouterr().out.split())


def test_a_wrong_weight_gradient_fails_and_is_not_recorded(monkeypatch, tmp_path):
    healthy = Emulated.multiply
    monkeypatch.setattr(Emulated, "multiply", lambda *each: healthy(*each) * (0.8 if each[-1] == "wgrad" else 1))
    assert main([*SMALL, "--routing", "balanced", "--json", str(tmp_path / "report.json")]) == 1
    assert {each["recipe"] for each in json.loads((tmp_path / "report.json").read_text())["bench"]["points"]} == {
        "bf16"
    }


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        (["--shapes", "100x128"], "multiples of 16"),
        (["--shapes", "128"], "NxK"),
        (["--tokens", "0"], "whole number"),
        (["--models", "llama"], "unknown name 'llama'"),
        (["--routing", "recorded"], "--loads"),
        (["--loads", "missing.json"], "cannot read missing.json"),
        (["--backends", "emulated,te"], "backend te needs a GPU"),
    ],
)
def test_bad_options_cannot_be_judged(bad, message, capsys):
    assert main([*SMALL, *bad]) == 2
    assert message in capsys.readouterr().err


@pytest.mark.gpu
def test_on_hopper_the_grouped_kernel_is_timed_against_each_bf16(tmp_path):
    options = ["--device", "cuda", "--shapes", "256x384", "--tokens", "100", "--backends", "native"]
    assert main([*SMALL, *options, "--json", str(tmp_path / "report.json")]) == 0
    points = json.loads((tmp_path / "report.json").read_text())["bench"]["points"]
    assert {"torch", "loop", "native"} <= {each["backend"] for each in points}
    assert all(0 < each["quantise_seconds"] < each["seconds"] for each in points if each["backend"] == "native")
