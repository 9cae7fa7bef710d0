import math
from pathlib import Path

import numpy as np
import pytest
from scipy import stats

from fp8gate.pipelines.settings import load_config
from fp8gate.stages.convergence.judging import (
    judge_baseline,
    judge_convergence,
    judge_metrics,
    needs_more_seeds,
    outlook,
)
from fp8gate.stages.stability.judging import judge_long_run, judge_stability
from fp8gate.validation.arms import Arm, Request
from fp8gate.validation.curve import Curve
from fp8gate.validation.errors import CannotJudge
from fp8gate.validation.findings import Finding, Report, Status
from fp8gate.validation.pairs import Pair
from fp8gate.validation.rules import parity
from fp8gate.validation.rules.speed import judge_speed

STEPS = np.arange(1, 201)
SETTINGS = load_config().parity


def arm(precision, seed, gap=0.0, gap_in_bf16=None, start=5.0, changed=None, findings=()):
    noise = np.random.default_rng([seed, len(precision)]).normal(1, 0.001, len(STEPS))
    series = {
        "train/loss": (STEPS, (2 + 3 / STEPS) * noise),
        "train/gradient_norm": (STEPS, noise),
        "held_out/loss": ([0, 200], [start, 2 * math.exp(gap / 100)]),
        "held_out/loss_in_bf16": ([0, 200], [start, 2 * math.exp((gap if gap_in_bf16 is None else gap_in_bf16) / 100)]),
        "layers/a.b/input/saturation": ([4], [0.0]),
        "layers/a.b/gradient/underflow": ([4], [0.01]),
    } | (changed or {})
    curves = {name: Curve(name, np.array(steps), np.array(values)) for name, (steps, values) in series.items()}
    return Arm(Path(), Request(precision, seed, 200), {"seconds": 1800}, curves, list(findings))


def pairs(gaps, **last):
    """`last` applies to the last candidate."""
    candidates = [
        arm("blockwise", seed, gap, **(last if seed == len(gaps) - 1 else {})) for seed, gap in enumerate(gaps)
    ]
    return [Pair(candidate, arm("bf16", seed)) for seed, candidate in enumerate(candidates)]


def by_check(findings):
    return {each.check: each for each in findings}


@pytest.mark.parametrize(
    ("gaps", "verdict"),
    [
        ([0.1, 0.0, 0.05], "pass"),
        ([2.1, 2.0, 2.05], "fail"),
        ([0.9, 0.1, 0.5], "inconclusive"),
        ([0.0], "inconclusive"),
        ([3.5], "fail"),
    ],
)
def test_the_verdict_follows_the_t_bound(gaps, verdict):
    findings = judge_convergence(pairs(gaps), SETTINGS)
    assert Report(findings).verdict == verdict
    assert needs_more_seeds(findings) == (verdict == "inconclusive")
    if len(gaps) > 1:
        upper = stats.ttest_1samp(gaps, 0, alternative="less").confidence_interval(0.99).high
        assert by_check(findings)["parity"].details["upper"] == pytest.approx(upper)


def test_an_open_verdict_states_its_cost_and_its_odds():
    findings = judge_convergence(pairs([0.9, 0.1, 0.5]), SETTINGS)
    found = by_check(findings)["parity"]
    (few, many), likely = found.details["runs_to_settle_range"], found.details["runs_to_settle"]
    assert f"between {few} and {many} seeds in all would settle it" in found.message
    assert f"{likely} have even odds ({likely - 3} more device-hours)" in found.message
    assert "at a gap of +0.500% [-1.108, +2.108], the odds of a pass by 8 seeds are" in outlook(findings, SETTINGS)


def test_a_gap_over_the_margin_is_given_poor_odds_and_no_hope_in_more_seeds():
    findings = judge_convergence(pairs([1.0, 1.1, 1.2, 1.3, 1.4]), SETTINGS)
    assert "the gap is real" in by_check(findings)["parity"].message
    assert outlook(findings, SETTINGS).endswith("under 1%")


def test_extra_looks_widen_the_bound():
    many = load_config(["parity.looks=[3,5,8,16,32,64]"]).parity
    usual, wider = (by_check(judge_convergence(pairs([0.1, 0, 0.2]), each))["parity"] for each in (SETTINGS, many))
    assert wider.details["upper"] == pytest.approx(0.1 + stats.t.ppf(0.995, 2) * 0.1 / math.sqrt(3))
    assert wider.details["upper"] > usual.details["upper"]


def test_damage_that_shows_only_in_bf16_fails():
    damaged = [Pair(arm("blockwise", seed, 0.01 * seed, 2 + 0.01 * seed), arm("bf16", seed)) for seed in range(3)]
    found = by_check(judge_convergence(damaged, SETTINGS))
    assert (found["parity"].status, found["parity_in_bf16"].status) == ("pass", "fail")


def test_a_candidate_that_is_much_better_warns():
    assert by_check(judge_convergence(pairs([-2, -2.1, -2.05]), SETTINGS))["parity"].status == "warn"


def test_one_bad_seed_fails_the_recipe():
    broken = pairs([0, 0.01, 0], changed={"train/loss": ([1, 2, 3], [5, 4, math.nan]), "held_out/loss": ([0], [5])})
    assert "seed 2 diverged" in by_check(judge_convergence(broken, SETTINGS))["parity"].message
    assert Report(judge_stability(broken, 1.0)).verdict == "fail"
    probed = pairs([0, 0.01, 0], findings=[Finding("convergence", "layers", "blockwise", Status.FAIL, "wgrad is off")])
    assert by_check(judge_convergence(probed, SETTINGS))["layers"].message == "seed 2: wgrad is off"


def test_a_truncated_arm_and_a_broken_baseline_cannot_be_judged():
    with pytest.raises(CannotJudge, match="no held_out/loss at its last step"):
        judge_convergence(pairs([0, 0.01, 0], changed={"held_out/loss": ([0, 100], [5, 2])}), SETTINGS)
    with pytest.raises(CannotJudge, match="baseline diverged at step 2"):
        judge_baseline([arm("bf16", 0, changed={"train/loss": ([1, 2], [5, math.inf])})], SETTINGS)


def test_a_short_runs_batch_noise_is_no_divergence_but_a_rising_held_out_loss_is():
    noisy = {"train/loss": (STEPS[:12], [3.2, 1.9, 2.8, 3.6, 4.2, 3.7, 4.6, 2.9, 2.5, 3.6, 3.8, 2.2])}
    twins = [Pair(arm("blockwise", seed, changed=noisy), arm("bf16", seed, changed=noisy)) for seed in range(3)]
    assert (
        Report(judge_baseline([pair.baseline for pair in twins], SETTINGS) + judge_stability(twins, 1.0)).verdict
        == "pass"
    )
    with pytest.raises(CannotJudge, match="baseline diverged at step 200"):
        judge_baseline([arm("bf16", 0, changed={"held_out/loss": ([0, 100, 200], [5, 2, 2.5])})], SETTINGS)
    rising = noisy | {"train/loss": (STEPS[:12], np.array(noisy["train/loss"][1]) * np.linspace(1, 1.5, 12))}
    worse = [Pair(arm("blockwise", 0, changed=rising), twins[0].baseline)]
    assert by_check(judge_stability(worse, 1.0))["divergence"].status == "fail"


def test_a_baseline_that_barely_learned_holds_back_a_pass():
    assert Report(judge_baseline([arm("bf16", 0), arm("bf16", 1)], SETTINGS)).verdict == "pass"
    assert Report(judge_baseline([arm("bf16", 0), arm("bf16", 1, start=2.1)], SETTINGS)).verdict == "inconclusive"


@pytest.mark.parametrize(
    ("changed", "check", "status"),
    [
        ({}, "spikes", "pass"),
        ({"train/loss": (STEPS, (2 + 3 / STEPS) * np.where(abs(STEPS - 120) < 3, 1.1, 1))}, "spikes", "warn"),
        ({"train/gradient_norm": (STEPS, np.where(STEPS == 50, np.inf, 1))}, "gradient_norm", "fail"),
        ({"layers/a.b/input/saturation": ([4], [0.3])}, "saturation", "warn"),
        ({"layers/a.b/gradient/underflow": ([4], [0.9])}, "underflow", "warn"),
    ],
)
def test_stability_reads_each_signal(changed, check, status):
    found = by_check(judge_stability(pairs([0, 0, 0], changed=changed), 1.0))
    assert found.pop(check).status == status
    assert {each.status for each in found.values()} == {"pass"}


@pytest.mark.parametrize(("gap", "status"), [(0.1, "pass"), (0.5, "warn"), (2, "inconclusive"), (4, "fail")])
def test_the_long_runs_final_gap(gap, status):
    assert by_check(judge_long_run(pairs([gap])[0], 0.25))["long_gap"].status == status


@pytest.mark.parametrize(
    ("direction", "change", "verdict"),
    [("higher", -2, "fail"), ("higher", 2, "pass"), ("lower", 2, "fail"), ("lower", math.nan, "fail")],
)
def test_the_users_metric_is_judged_in_its_direction(direction, change, verdict):
    config = load_config([f"+metrics.score={{_target_:a.b,direction:{direction},margin:0.5}}"])

    def scored(precision, seed, score):
        return arm(precision, seed, changed={f"held_out/score{each}": ([200], [score]) for each in ("", "_in_bf16")})

    runs = [Pair(scored("blockwise", seed, 70 + change + seed / 100), scored("bf16", seed, 70)) for seed in range(3)]
    assert Report(judge_metrics(runs, config)).verdict == verdict


@pytest.mark.parametrize(
    ("speedups", "least", "status"),
    [
        ([1.3, 1.31, 1.29], None, "pass"),
        ([0.8, 0.81, 0.79], None, "warn"),
        ([1.3, 1.31, 1.29], 1.2, "pass"),
        ([1.1, 1.11, 1.09], 1.2, "fail"),
        ([1.1, 1.5, 1.3], 1.2, "inconclusive"),
    ],
)
def test_speed_on_hardware_gates_only_when_asked(speedups, least, status):
    rates = {"step_seconds": 0.1, "tokens_per_second": 10, "peak_bytes": 1}
    assert judge_speed("x", parity.paired(100 * np.log(speedups)), rates, False, least).status == status
