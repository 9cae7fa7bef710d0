import statistics

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fp8gate.validation.curve import Curve
from fp8gate.validation.rules import detectors, stability


def curve(values):
    return Curve("loss", 10 * np.arange(len(values)), np.asarray(values, dtype=float))


def healthy(seed, points=200):
    return 3 + 3 * np.exp(-np.arange(points) / 20) + np.random.default_rng(seed).normal(0, 0.003, points)


def bumped(values, start, stop, factor):
    values = values.copy()
    values[start:stop] *= factor
    return values


def judged(candidates, baselines=None, margin=0.25):
    baselines = baselines or [healthy(100 + seed, len(values)) for seed, values in enumerate(candidates)]
    pairs = [(curve(one), curve(other)) for one, other in zip(candidates, baselines, strict=True)]
    return {each.check: each for each in stability.check_pairs(pairs, subject="x", margin=margin)}


def plain_spikes(values):
    """The rule as it is written, one point at a time."""
    high = [False] * 4
    for index in range(4, len(values)):
        history = values[max(0, index - 50) : index]
        centre = statistics.median(history)
        sd = 1.4826 * statistics.median(abs(value - centre) for value in history)
        high.append(values[index] - centre > max(6 * sd, 0.05 * centre))
    return [10 * index for index in range(4, len(values) - 1) if high[index] and high[index + 1] > high[index - 1]]


@given(st.integers(0, 10_000), st.integers(1, 200))
def test_spikes_match_the_plain_rule(seed, points):
    rng = np.random.default_rng(seed)
    values = rng.normal(3, 0.03, points) + np.repeat(rng.random(points) < 0.1, 2)[:points] * rng.random(points)
    assert stability.lone_spikes(curve(values)) == plain_spikes(values.tolist())


def test_a_spike_is_found_where_two_chunks_meet():
    edge = detectors.HISTORY_POINTS + detectors._WINDOWS_AT_ONCE
    assert stability.lone_spikes(curve(bumped(healthy(0, edge + 99), edge - 1, edge + 1, 1.1))) == [10 * (edge - 1)]


@pytest.mark.parametrize(
    ("values", "step"),
    [
        (healthy(0), None),
        (bumped(healthy(0), 150, 200, 1.3), 1500),
        (bumped(healthy(0), 150, 200, 1.15), None),
        (bumped(healthy(0), 150, 160, 3), None),
        (bumped(healthy(0), 70, 71, np.nan), 700),
        (bumped(healthy(0), 199, 200, np.inf), 1990),
        (bumped(bumped(healthy(0), 150, 200, 2), 190, 200, np.nan), 1500),
        ([np.nan], 0),
    ],
)
def test_divergence(values, step):
    assert stability.divergence(curve(values)) == step


def test_noise_is_no_divergence_but_a_rise_beyond_it_is():
    noisy = [np.random.default_rng(seed).normal(1, 0.15, 1000) for seed in range(50)]
    assert [stability.divergence(curve(values)) for values in noisy] == [None] * 50
    assert all(stability.divergence(curve(bumped(values, 900, 1000, 3))) for values in noisy)


def test_a_blow_up_at_the_last_point_warns():
    assert stability.check_run(curve(bumped(healthy(0), 199, 200, 2)), "x")[0].status == "warn"


def test_healthy_pairs_pass_each_check():
    found = judged([healthy(seed) for seed in range(3)])
    assert {check: each.status for check, each in found.items()} == dict.fromkeys(
        ["divergence", "spikes", "drift"], "pass"
    )


@pytest.mark.parametrize(
    ("pairs", "spiking", "status"), [(3, 2, "fail"), (3, 1, "warn"), (4, 2, "warn"), (2, 2, "warn")]
)
def test_spikes_fail_in_most_of_three_or_more_pairs(pairs, spiking, status):
    found = judged([bumped(healthy(seed), 120, 123, 1.03 if seed < spiking else 1) for seed in range(pairs)])["spikes"]
    assert found.status == status
    assert "step 1200" in found.message


def test_spikes_do_not_fail_if_the_baseline_has_as_many():
    sides = [[bumped(healthy(at + seed), at, at + 3, 1.03) for seed in range(3)] for at in (120, 160)]
    assert judged(*sides)["spikes"].status == "warn"


def test_a_spike_in_both_arms_cancels():
    sides = [[bumped(healthy(first + seed), 120, 125, 1.5) for seed in range(3)] for first in (0, 9)]
    assert judged(*sides)["spikes"].status == "pass"


@pytest.mark.parametrize(
    ("pairs", "start", "end", "status"),
    [(3, 0, 2, "fail"), (3, 0, 0.4, "pass"), (3, -3, -1, "pass"), (1, 0, 4, "warn"), (1, 0, 2, "pass")],
)
def test_drift(pairs, start, end, status):
    found = judged([healthy(seed) * np.exp(np.linspace(start, end, 200) / 100) for seed in range(pairs)])["drift"]
    assert found.status == status
    assert found.value == pytest.approx(0.4 * (end - start), abs=0.08)


def test_nan_fails_and_passes_nothing():
    found = judged([healthy(0), healthy(1), bumped(healthy(2), 50, 51, np.nan)])
    assert [each.status for each in found.values()] == ["fail", "inconclusive", "inconclusive"]


@pytest.mark.parametrize("points", [0, 1, 3])
@pytest.mark.filterwarnings("error")
def test_too_short_is_never_a_pass(points):
    findings = [*judged([healthy(seed, points) for seed in range(3)]).values()]
    findings += stability.check_run(curve(healthy(0, points)), "x")
    assert {each.status for each in findings} == {"inconclusive"}


def test_a_high_end_that_the_paired_baseline_shares_is_no_warning():
    steps, noise = np.arange(200), np.random.default_rng(0).normal(3, 0.3, 200)
    noise[-3:] = 3.6
    baseline, worse = Curve("loss", steps, noise), Curve("loss", steps, np.where(steps > 196, 1.05 * noise, noise))
    assert stability.check_pairs([(baseline, baseline)], subject="x", margin=1)[0].status == "pass"
    assert stability.check_pairs([(worse, baseline)], subject="x", margin=1)[0].status == "warn"
