"""Published logs: each is read as an independent parse found it, and each known case gets its right answer."""

import csv
from dataclasses import replace

import numpy as np
import pytest

from fp8gate.validation.compare import choose_series, parity
from fp8gate.validation.compare.lone_run import inspect
from fp8gate.validation.compare.runs import compare
from fp8gate.validation.findings import Report
from fp8gate.validation.logs import read_log, read_runs


@pytest.fixture(scope="module")
def curves(public_data):
    return public_data / "curves"


def judged(candidates, baselines, **options):
    findings = compare(candidates, baselines, margin=0.25, **options).findings
    return Report(findings).verdict, {each.check: each for each in findings}


def splits(logs, sizes, count):
    rng = np.random.default_rng(0)
    for _ in range(count):
        order = [logs[index] for index in rng.permutation(len(logs))]
        yield order[: sizes[0]], order[-sizes[1] :]


def test_every_file_is_read_as_the_manifest_says(curves):
    rows = list(csv.DictReader((curves / "MANIFEST.tsv").read_text().splitlines(), delimiter="\t"))
    assert len(rows) > 100
    for row in rows:
        metric = row["series"].removesuffix(" (a loss)")
        curve = read_log(curves / row["file"], [metric]).curve(metric)
        ends = [float(row[key]) for key in ("first_step", "first_loss", "last_finite_step", "last_finite_loss")]
        assert [curve.steps[0], curve.values[0], curve.steps[-1], curve.values[-1]] == ends, row["file"]
        assert len(curve.steps) == int(row["n_points"]) - int(row["n_nonfinite"]), row["file"]


@pytest.mark.parametrize("paired", [False, True])
@pytest.mark.parametrize(("runs", "count"), [("aa-75", 40), ("aa-38-trainloss", 8)])
def test_repeats_of_one_configuration_neither_fail_nor_spike(curves, runs, count, paired):
    for sides in splits(read_runs(curves / "modded-nanogpt" / runs), (8, 8), count):
        verdict, found = judged(*sides, paired=paired)
        assert verdict != "fail"
        assert found["spikes"].status == "pass"


@pytest.mark.slow
@pytest.mark.parametrize("sizes", [(3, 3), (8, 8), (1, 8), (2, 8), (3, 20)], ids=str)
def test_a_gap_equal_to_the_margin_rarely_passes_on_any_number_of_runs(curves, sizes):
    def worse(log):
        curve = log.held_out()
        return replace(log, curves={curve.metric: replace(curve, values=curve.values * np.exp(0.0025))})

    logs = read_runs(curves / "modded-nanogpt/aa-75")
    options = {"paired": False, "margin": 0.25, "subject": "x", "axis": "step"}
    verdicts = [
        parity.judge(choose_series.choose([*map(worse, one), *other], None).judged, len(one), **options).status
        for one, other in splits(logs, sizes, 1000)
    ]
    print(f"false passes: {verdicts.count('pass') / len(verdicts):.2%}")
    assert verdicts.count("pass") <= 0.03 * len(verdicts)


def test_fp8_in_one_layer_type_passes(curves):
    verdict, found = judged(
        *(read_runs(curves / "modded-nanogpt/fp8-down-proj" / side) for side in ("fp8", "baseline"))
    )
    assert (verdict, round(found["parity"].value, 3)) == ("pass", 0.004)


def test_one_run_against_one(curves):
    twins = curves / "megatron-golden/twins-2024"
    baseline = read_runs(twins / "baseline16.json")
    verdict, found = judged(read_runs(twins / "fp8_nondet_gap.json"), baseline)
    assert (verdict, found["drift"].status, found["spikes"].status) == ("fail", "warn", "pass")
    verdict, found = judged(read_runs(twins / "fp8.json"), baseline)
    assert (verdict, round(found["parity"].value, 1)) == ("inconclusive", -0.2)


@pytest.mark.slow
def test_runs_that_stop_at_a_target_are_judged_at_their_last_shared_step(curves):
    results = [judged(*sides) for sides in splits(read_runs(curves / "mlperf"), (10, 10), 200)]
    assert all("282624" in found["parity"].message and found["length"].status == "warn" for _, found in results)
    share = np.mean([verdict == "inconclusive" for verdict, _ in results])
    print(f"inconclusive: {share:.0%}")
    assert 0.8 < share < 0.97


def test_real_spikes_are_found_and_padding_is_no_divergence(curves):
    found = {each.check: each for each in inspect(read_log(curves / "megatron-golden/spikes")).findings}
    assert found["spikes"].details["steps"] == [[2360, 3850]]
    assert (found["divergence"].status, found["reading"].status) == ("pass", "warn")


def test_real_divergence(curves):
    assert Report(inspect(read_log(curves / "megatron-stdout/104b_divergence.log")).findings).verdict == "fail"


def test_the_wandb_export_holds_eight_runs(curves):
    assert [list(log.curves) for log in read_runs(curves / "wandb")] == [["train/loss"]] * 8
