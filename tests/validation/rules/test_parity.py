import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from fp8gate.validation.findings import Status
from fp8gate.validation.logs import read_runs
from fp8gate.validation.rules import parity

seeds, sizes = st.integers(0, 2**32 - 1), st.integers(2, 40)


@given(seeds, sizes)
def test_paired_bounds_match_scipy(seed, size):
    gaps = np.random.default_rng(seed).normal(0.1, 0.3, size)
    estimate = parity.paired(gaps)
    expected = stats.ttest_1samp(gaps, 0).confidence_interval(0.98)
    assert (estimate.lower, estimate.upper) == pytest.approx(expected)
    assert estimate.sd == pytest.approx(stats.tstd(gaps))


@given(seeds, sizes, sizes)
def test_unpaired_bounds_match_scipys_welch_test(seed, one, other):
    rng = np.random.default_rng(seed)
    candidate, baseline = rng.normal(0.1, 0.5, one), rng.normal(0, 0.2, other)
    estimate = parity.unpaired(candidate, baseline)
    expected = stats.ttest_ind(candidate, baseline, equal_var=False).confidence_interval(0.98)
    assert (estimate.lower, estimate.upper) == pytest.approx(expected)


@given(seeds, st.integers(2, 8), st.floats(-2, 2))
def test_the_status_is_that_of_two_one_sided_tests(seed, size, true_gap):
    gaps = np.random.default_rng(seed).normal(true_gap, 0.2, size)
    under, over = (stats.ttest_1samp(gaps, 0.25, alternative=side).pvalue < 0.01 for side in ("less", "greater"))
    assert parity.paired(gaps).against(0.25) == ("pass" if under else "fail" if over else "inconclusive")


def test_the_gap_is_a_log_ratio_in_percent():
    assert parity.gap([2 * math.e, 2], [2, 2]).tolist() == pytest.approx([100, 0])


def test_nan_never_passes():
    finding = parity.judge_parity(parity.paired([0, 0.01, math.nan]), 1, subject="x", measured="loss")
    assert finding.status is Status.INCONCLUSIVE


def test_one_run_gives_no_estimate():
    with pytest.raises(ValueError, match="two pairs"):
        parity.paired([0.1])
    with pytest.raises(ValueError, match="two runs"):
        parity.unpaired([0.1], [0.1, 0.2])


def test_a_much_better_candidate_warns():
    assert parity.judge_parity(parity.paired([-1, -1.1, -0.9]), 0.25, subject="x", measured="").status is Status.WARN


def test_the_range_of_seeds_holds_as_more_are_run():
    rng, settled = np.random.default_rng(0), []
    while len(settled) < 60:
        gaps = rng.normal(rng.uniform(-1, 2), 0.3, parity.MOST_SEEDS)
        if (estimate := parity.paired(gaps[:4])).against(0.5) is Status.INCONCLUSIVE:
            counts = [each or len(gaps) for each in parity.runs_to_settle(estimate, 0.5)]
            assert counts == sorted(counts)
            settled.append([parity.paired(gaps[:count]).against(0.5) is not Status.INCONCLUSIVE for count in counts])
    few, likely, many = np.mean(settled, axis=0)
    assert few < likely < many
    assert likely > 0.4
    assert many > 0.82


def test_the_odds_from_here_are_those_of_going_on_once_the_gap_is_well_known():
    rng = np.random.default_rng(0)
    seen = stats.zscore(rng.normal(size=200), ddof=1) + 0.34
    further = rng.normal(rng.normal(0.34, 200**-0.5, (4000, 1)), 1, (4000, 200))
    passed = stats.ttest_1samp(np.hstack([np.tile(seen, (4000, 1)), further]), 0.5, 1, alternative="less").pvalue < 0.01
    assert parity.odds_from_here(parity.paired(seen), 0.5, [200, 400]) == pytest.approx(passed.mean(), abs=0.03)


def test_odds_at_one_look_match_the_noncentral_t():
    expected = stats.nct.sf(stats.t.ppf(0.99, 7), 7, math.sqrt(8))
    assert parity.odds_of_passing(0.25, 0.25, [8]) == pytest.approx(expected, abs=0.03)


def test_extra_looks_add_no_risk():
    assert [looks * parity.risk_for(looks) for looks in (1, 3, 6)] == pytest.approx([0.01, 0.03, 0.03])


@pytest.mark.parametrize("paired", [True, False], ids=["paired", "unpaired"])
@pytest.mark.parametrize(
    ("runs", "looks"), [("aa-75", (3, 5, 8)), ("aa-75", (8, 16, 32)), ("aa-38-trainloss", (3, 5, 8))]
)
def test_a_gap_equal_to_the_margin_passes_at_most_3_percent_of_the_time(public_data, runs, looks, paired):
    logs = read_runs(public_data / "curves/modded-nanogpt" / runs)
    levels = 100 * np.log([log.held_out().values[-1] for log in logs])
    rng, margin, trials = np.random.default_rng(0), 0.25, 3000

    def passes():
        drawn = rng.permutation(levels)
        for count in looks:
            candidate, baseline = drawn[:count] + margin, drawn[-count:]
            estimate = parity.paired(candidate - baseline) if paired else parity.unpaired(candidate, baseline)
            if (status := estimate.against(margin)) is not Status.INCONCLUSIVE:
                return status is Status.PASS
        return False

    rate = sum(passes() for _ in range(trials)) / trials
    print(f"false passes: {rate:.2%}")
    assert 0 < rate <= 0.03


@pytest.mark.parametrize(("mean", "expected"), [(0.0, "pass"), (-5.0, "warn"), (-80.0, "inconclusive")])
def test_a_large_gain_is_doubted(mean, expected):
    estimate = parity.paired([mean - 0.01, mean, mean + 0.01])
    assert parity.judge_parity(estimate, 0.5, subject="delayed", measured="loss").status == expected
