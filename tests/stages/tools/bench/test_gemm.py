"""`fp8gate bench gemm`: its measures, its rules, and the command."""

import json
import math

import pytest
import torch

from fp8gate.pipelines.cli import main
from fp8gate.stages.throughput.timing import seconds_per_call
from fp8gate.stages.tools.bench.gemm import measure, plot, rules, tables
from fp8gate.stages.tools.bench.gemm.cases import INPUTS, Case, Errors

CPU = torch.device("cpu")
CASE = Case(size=128, k=256, inputs="normal")
SMALL = ["bench", "gemm", "--sizes", "128", "--k", "256", "--rounds", "1"]


def measured(name, speed, rms=1.0, most=1.0, case=CASE):
    errors = Errors(rms=rms, max=most, floored=9.0)
    return measure.Measurement(
        case=case, contender=name, seconds=1 / speed, speed=speed, errors=errors, multiples=errors
    )


def comparison(speed=0.96, peer=0.7, rms=1.0, most=1.0, case=CASE):
    found = [measured(name, 1.0, case=case) for name in (measure.FAST, measure.ROW_MAJOR)]
    for layout in measure.LAYOUTS:
        found.append(measured(measure.ours(layout), speed, rms, most, case))
        found += [measured(measure.block_scaled_peer(layout), peer, case=case)] if peer else []
    absent = {} if peer else {measure.block_scaled_peer(layout): "too old" for layout in measure.LAYOUTS}
    return measure.Comparison(
        case=case, path="hopper", measurements={each.contender: each for each in found}, absent=absent
    )


def test_errors_follow_their_definitions():
    reference = torch.tensor([[0.0, 0.0, 0.0, 4.0]], dtype=torch.float64)
    errors = Errors.of(torch.tensor([[0.75, 0.0, 0.0, 5.0]]), reference)
    assert errors == Errors(rms=1.25 / 4, max=1 / 4, floored=0.75 / 2)


def test_inputs_repeat_and_one_in_a_hundred_is_an_outlier():
    case = Case(size=256, k=1024, inputs="heavy-tailed")
    a, b = case.draw(CPU)
    assert torch.equal(a, case.draw(CPU)[0])
    assert not torch.equal(a, b)
    # An outlier exceeds 6 unless its normal part is under 0.06, which 4.8% are.
    assert (a.abs() > 6).float().mean().item() == pytest.approx(0.00952, rel=0.1)


def test_contenders_take_turns_in_every_round():
    calls = []
    seconds_per_call({name: lambda name=name: calls.append(name) for name in "abc"}, CPU, rounds=8, launches=2)
    rounds = ["".join(calls[start : start + 6]) for start in range(0, len(calls), 6)]
    assert ["".join(sorted(each)) for each in rounds] == ["aabbcc"] * 8
    assert len(set(rounds)) > 1


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({}, set()),
        ({"speed": 0.949}, {("speed", "fail")}),
        ({"peer": 0.97}, {("speed-against-block-scaled", "fail")}),
        ({"peer": None}, {("speed-against-block-scaled", "skipped")}),
        ({"rms": 2.01}, {("error", "fail")}),
        ({"most": 2.01}, {("error", "fail")}),
        ({"rms": math.nan}, {("error", "fail")}),
        ({"most": math.nan}, {("error", "fail")}),
    ],
)
def test_each_rule_fails_alone(changes, expected):
    findings = list(rules.judge(comparison(**changes)))
    assert len(findings) == 5
    assert {(each.check, each.status) for each in findings if each.status != "pass"} == expected


def test_a_pass_with_longer_blocks_is_listed_under_its_block(tmp_path):
    cases = [Case(size=128, k=256, inputs=each) for each in INPUTS]
    points = [
        measure.FrontierPoint(
            layout=layout,
            block_k=block_k,
            interval=block_k,
            quantisation_error=0.03,
            measurement=measured("", 0.7 if block_k == 128 else 0.99, case=case),
        )
        for case in cases
        for layout in measure.LAYOUTS
        for block_k in measure.FRONTIER_BLOCKS
    ]
    comparisons = [comparison(case=case) for case in cases]
    rows = tables.by_title(comparisons, points)["Frontier, over all cases"]
    passed = {row[0]: row[4] for row in rows if row and row[-1] == "3.00%"}
    assert (passed["1x128"], passed["1x256"]) == ("0 of 2", "2 of 2")
    plot.draw(comparisons, points, "title", tmp_path / "gemm.png")
    assert (tmp_path / "gemm.png").read_bytes().startswith(b"\x89PNG")


def test_on_a_cpu_errors_are_judged_and_speed_is_not(tmp_path, capsys):
    assert main([*SMALL, "--device", "cpu", "--out", str(tmp_path), "--json", str(tmp_path / "report.json")]) == 3
    report = json.loads((tmp_path / "report.json").read_text())
    outcomes = {(each["check"], each["status"]) for each in report["findings"]}
    assert outcomes == {("error", "pass"), ("speed", "skipped"), ("speed-against-block-scaled", "skipped")}
    assert [each["path"] for each in report["bench"]["cases"]] == ["portable"] * 2
    assert report["bench"]["versions"]["torch"].startswith(torch.__version__.partition("+")[0])
    assert (tmp_path / "gemm.md").read_text() in capsys.readouterr().out


@pytest.mark.parametrize("row_major", [False, True])
def test_a_kernel_that_is_wrong_for_one_order_of_descales_fails(row_major, monkeypatch):
    healthy = measure.block_scaled_mm

    def wrong(a, a_descale, *b):
        return healthy(a, a_descale, *b) * (1.01 if a_descale.is_contiguous() == row_major else 1)

    monkeypatch.setattr(measure, "block_scaled_mm", wrong)
    assert main([*SMALL, "--device", "cpu"]) == 1


@pytest.mark.parametrize(("rms", "status"), [(1.4, "pass"), (2.01, "fail"), (math.nan, "fail")])
def test_the_frontier_is_judged_by_its_worst_point(rms, status):
    settings = {"layout": "1x128", "block_k": 256, "interval": 256, "quantisation_error": 0.03}
    points = [measure.FrontierPoint(**settings, measurement=measured("", 1.0, each)) for each in (1.0, rms, 1.1)]
    assert [each.status for each in rules.judge_frontier(points)] == [status]


@pytest.mark.parametrize("bad", [["--sizes", "100"], ["--k", "0"], ["--k", "big"], ["--rounds", "0"]])
def test_bad_options_cannot_be_judged(bad, capsys):
    assert main([*SMALL, *bad]) == 2
    assert bad[0] in capsys.readouterr().err


@pytest.mark.gpu
def test_on_hopper_every_peer_and_the_frontier_run(tmp_path):
    shape = ["--sizes", "512", "--k", "2048"]
    main([*SMALL, *shape, "--out", str(tmp_path), "--json", str(tmp_path / "report.json")])
    report = json.loads((tmp_path / "report.json").read_text())
    assert {each["status"] for each in report["findings"] if each["check"] == "error"} == {"pass"}
    assert [(each["path"], each["absent"]) for each in report["bench"]["cases"]] == [("hopper", {})] * 2
    assert len(report["bench"]["frontier"]) == 2 * 2 * 10
    assert (tmp_path / "gemm.png").is_file()
