import numpy as np
import pytest
from scipy import stats

from fp8gate.validation.findings import Finding, Status
from fp8gate.validation.rules.change import Quality, judge_change


def judged(now, then):
    return judge_change("blockwise", now, then, 0.5, commit="a" * 40, run="b" * 32)


def of_gaps(gaps, first_seed=0, errors=()):
    return Quality({"parity": dict(enumerate(gaps, first_seed))}, dict(errors))


@pytest.mark.parametrize(("first_seed", "test"), [(0, stats.ttest_rel), (9, stats.ttest_ind)])
def test_the_rise_is_paired_by_seed_or_else_welchs(first_seed, test):
    now, then = np.random.default_rng(0).normal([[0.4], [0]], 0.05, (2, 5))
    expected = test(now, then, **{"equal_var": False} if first_seed else {}).confidence_interval(0.98)
    finding = judged(of_gaps(now, first_seed), of_gaps(then))
    assert (finding.details["lower"], finding.details["upper"]) == pytest.approx(expected)
    assert (finding.status, finding.counts) == (Status.WARN, False)


def test_noise_alone_is_seldom_called_a_rise():
    draws = np.random.default_rng(0).normal(0.1, 0.2, (1000, 2, 3))
    assert sum(judged(of_gaps(now), of_gaps(then)).status is Status.WARN for now, then in draws) <= 20


@pytest.mark.parametrize("shift", [0, 0.04, -1])
def test_the_same_arms_a_trifle_and_a_fall_are_no_rise(shift):
    assert judged(of_gaps(np.array([0.1, 0.2, 0.3]) + shift), of_gaps([0.1, 0.2, 0.3])).status is Status.PASS


def test_the_layer_that_rose_most_is_named_and_one_that_is_only_noisy_is_not():
    then = {"a/fprop": [0.03, 0.04], "b.c/wgrad": [0.03, 0.04], "noisy/dgrad": [0.02, 0.3], "zero/dgrad": [0, 0]}
    now = {"a/fprop": [0.06, 0.07], "b.c/wgrad": [0.2, 0.3], "noisy/dgrad": [0.3, 0.9], "zero/dgrad": [0, 0]}
    details = judged(Quality({}, now), Quality({}, then)).details
    assert (details["layer"], details["part"], details["layers"]) == ("b.c", "wgrad", ["b.c", "a"])


def test_a_rise_in_the_gap_points_to_a_layer_that_is_new_in_fp8():
    then = of_gaps([0.1, 0.11, 0.1], errors={"a/fprop": [0.03, 0.04]})
    now = of_gaps([0.4, 0.4, 0.41], errors={"a/fprop": [0.03, 0.04], "head/dgrad": [0.1, 0.2]})
    assert judged(now, then).details["layer"] == "head"


@pytest.mark.parametrize("gaps", [[0.1], [0.1, None], [0.1, float("nan")]])
def test_gaps_that_give_no_bounds_are_not_compared(gaps):
    details = {"seeds": list(range(len(gaps))), "gaps": gaps}
    assert Quality.of("r", [Finding("convergence", "parity", "r", Status.FAIL, "", details=details)], {}) is None
