import itertools
from dataclasses import replace

import numpy as np
import pytest
from scipy import stats

from fp8gate.validation.compare.runs import compare
from fp8gate.validation.curve import Curve
from fp8gate.validation.errors import CannotJudge
from fp8gate.validation.findings import Report
from fp8gate.validation.logs import Log, Note
from fp8gate.validation.logs.log import ENDS_IN_TRACEBACK


def log_of(name, **series):
    curves = {key: Curve(key, np.asarray(steps), np.asarray(values, float)) for key, (steps, values) in series.items()}
    return Log(name, "test", curves, dict.fromkeys(curves, "step"), {key: "val" in key for key in curves})


@pytest.fixture
def runs():
    seeds = itertools.count()

    def runs(count, gap=0.0, *, last=1000, every=50, metrics=("val_loss",), change=lambda steps, values: values):
        def one(seed):
            rng, steps = np.random.default_rng(seed), np.arange(0, last + 1, every)
            level = (3 + 5 * np.exp(-steps / 150)) * np.exp(gap / 100)
            series = {key: (steps, change(steps, level * rng.normal(1, 2e-4, len(steps)))) for key in metrics}
            return log_of(f"run {seed}", **series)

        return [one(next(seeds)) for _ in range(count)]

    return runs


def judged(candidates, baselines, **options):
    findings = compare(candidates, baselines, margin=0.25, **options).findings
    return Report(findings).verdict, {each.check: each for each in findings}


def levels(logs):
    return 100 * np.log([log.held_out().values[-1] for log in logs])


@pytest.mark.parametrize("metrics", [("val_loss",), ("loss",)])
@pytest.mark.parametrize(
    ("sizes", "gap", "verdict"),
    [
        ((4, 4), 0, "pass"),
        ((4, 4), 0.25, "inconclusive"),
        ((4, 4), 0.5, "fail"),
        ((1, 1), 0, "inconclusive"),
        ((1, 1), 2.5, "inconclusive"),
        ((1, 1), 3.5, "fail"),
        ((1, 2), 0, "inconclusive"),
        ((1, 6), 0, "pass"),
        ((1, 6), 0.5, "fail"),
    ],
)
def test_verdicts(runs, metrics, sizes, gap, verdict):
    assert (
        judged(runs(sizes[0], gap, metrics=metrics, every=10), runs(sizes[1], metrics=metrics, every=10))[0] == verdict
    )


@pytest.mark.parametrize(
    ("count", "paired", "oracle"),
    [
        (5, True, stats.ttest_rel),
        (4, False, lambda one, other: stats.ttest_ind(one, other, equal_var=False)),
        (1, False, stats.ttest_ind),
    ],
)
def test_bounds_match_scipy(runs, count, paired, oracle):
    candidates, baselines = runs(count), runs(5)
    details = judged(candidates, baselines, paired=paired)[1]["parity"].details
    expected = oracle(levels(candidates), levels(baselines)).confidence_interval(0.98)
    assert (details["lower"], details["upper"]) == pytest.approx(expected)


def test_runs_are_paired_only_if_the_user_or_the_logs_say_so(runs):
    def seeded(seeds):
        return [replace(log, seed=seed) for log, seed in zip(runs(3), seeds, strict=True)]

    assert not compare(runs(3), runs(3), margin=1).paired
    assert not compare(seeded("123"), seeded("124"), margin=1).paired
    assert not compare(seeded("111"), seeded("111"), margin=1).paired
    result = compare(seeded("123"), seeded("312"), margin=1)
    assert (result.paired, [log.seed for log in result.baselines]) == (True, ["1", "2", "3"])
    with pytest.raises(CannotJudge, match="cannot be paired"):
        compare(runs(3), runs(4), margin=1, paired=True)


@pytest.mark.parametrize(
    "copy", [np.copy, lambda values: values[:-2], lambda values: values.round(3), lambda values: np.float32(values)]
)
@pytest.mark.parametrize("side", [0, 1])
def test_the_same_run_twice_is_refused(runs, copy, side):
    sides = runs(3), runs(3)
    curve = sides[0][0].held_out()
    values = copy(curve.values)
    sides[side].append(log_of("copy", eval_loss=(curve.steps[: len(values)], values)))
    with pytest.raises(CannotJudge, match="same run is given twice"):
        judged(*sides)


def test_different_lengths_hold_back_a_pass_unless_runs_stop_at_a_target(runs):
    verdict, found = judged(runs(3) + runs(1, last=900), runs(4))
    assert (verdict, found["length"].status) == ("inconclusive", "inconclusive")
    assert "--until 900" in found["length"].message
    verdict, found = judged([*runs(3), replace(runs(1, last=900)[0], at_target=True)], runs(4))
    assert (verdict, found["length"].status) == ("pass", "warn")
    assert "step 900" in found["parity"].message
    short, full = runs(4, last=500), runs(4)
    assert judged(short, full)[0] == judged(full, short)[0] == "inconclusive"
    assert judged(short, full, until=500)[0] == "pass"


@pytest.mark.parametrize(("last", "verdict"), [(900, "inconclusive"), (1000, "pass")])
def test_a_run_that_crashed_before_the_end_never_passes(runs, last, verdict):
    assert judged([*runs(3), replace(runs(1, last=last)[0], notes=(ENDS_IN_TRACEBACK,))], runs(4))[0] == verdict


def test_a_lower_final_accuracy_never_passes(runs):
    def scored(level):
        scores = [Curve("accuracy", np.array([1000]), np.array([level + seed / 1e5])) for seed in range(4)]
        return [
            replace(log, curves=log.curves | {"accuracy": score}, axes=log.axes | {"accuracy": "step"})
            for log, score in zip(runs(4, metrics=["loss"]), scores, strict=True)
        ]

    assert judged(scored(0.5), scored(0.9), metric="accuracy")[0] == "inconclusive"


def test_different_intervals_meet_on_shared_steps(runs):
    assert compare(runs(3, every=20), runs(3, every=30), margin=1).step == 960
    with pytest.raises(CannotJudge, match="share no step"):
        judged(runs(3, every=97), runs(3, every=89))


@pytest.mark.parametrize("options", [{}, {"until": 900}])
def test_a_nan_fails_even_beyond_the_shared_steps(runs, options):
    broken = runs(1, last=1100, change=lambda steps, values: np.where(steps > 1000, np.nan, values))
    verdict, found = judged(runs(3) + broken, runs(4), **options)
    assert verdict == "fail"
    assert broken[0].name in found["divergence"].message


def test_a_nan_fails_in_a_series_that_the_baseline_lacks(runs):
    (odd,) = runs(1, metrics=("val_loss", "loss"))
    odd.curves["loss"].values[7] = np.nan
    assert judged([*runs(3), odd], runs(4))[0] == "fail"


def test_spikes_between_the_shared_steps_are_seen(runs):
    spiking = runs(3, every=2, change=lambda steps, values: np.where((steps > 810) & (steps < 820), 2, 1) * values)
    assert judged(spiking, runs(3))[1]["spikes"].status == "fail"


def test_a_gap_in_the_last_point_of_a_training_loss_is_not_averaged_away(runs):
    late = runs(4, metrics=["loss"], every=2, change=lambda steps, values: np.where(steps == 1000, 1.02, 1) * values)
    assert judged(late, runs(4, metrics=["loss"], every=2))[0] == "fail"


def test_a_broken_baseline_cannot_be_judged(runs):
    with pytest.raises(CannotJudge, match="baseline is broken"):
        judged(runs(3), runs(3, change=lambda steps, values: np.where(steps > 800, 9, values)))


def test_a_metric_that_does_not_fall_never_passes(runs):
    def rising(steps, values):
        return 1 - values / 100

    assert judged(runs(4, change=rising), runs(4, change=rising))[1]["progress"].status == "inconclusive"


def test_coarse_rounding_is_no_proof_of_a_small_gap():
    def rounded(first):
        return log_of(str(first), val_loss=(range(8), [first, 4, 3, 2, 1.6, 1.4, 1.3, 1.2]))

    assert judged([rounded(each) for each in (5, 6, 7)], [rounded(each) for each in (8, 9, 10)])[0] == "inconclusive"


def test_a_doubtful_log_never_passes(runs):
    doubtful = replace(runs(1)[0], notes=(Note("padded", blocks=True, series="val_loss"),))
    assert judged([*runs(3), doubtful], runs(4))[0] == judged(runs(4), [*runs(3), doubtful])[0] == "inconclusive"


def test_the_held_out_loss_is_preferred_and_never_set_against_another(runs):
    both = {"metrics": ("loss", "val_loss")}
    assert compare(runs(3, **both), runs(3, **both), margin=1).judged.label == "val_loss"
    assert "no held-out loss" in judged(runs(3, **both), runs(3, metrics=["loss"]))[1]["series"].message
    for metrics, cause in [
        (["loss"], "share no loss"),
        (["val_bpb"], "different losses"),
        (["val_a_loss", "val_b_loss"], "several held-out"),
    ]:
        with pytest.raises(CannotJudge, match=cause):
            judged(runs(3), runs(3, metrics=metrics))


def test_steps_are_never_set_against_samples(runs):
    with pytest.raises(CannotJudge, match="count progress differently"):
        judged(runs(3), [replace(log, axes={"val_loss": "samples"}) for log in runs(3)])
