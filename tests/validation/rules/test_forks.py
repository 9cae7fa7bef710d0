import csv

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from fp8gate.validation.findings import Status
from fp8gate.validation.rules.forks import ForkedGaps, extended, judge_forks
from fp8gate.validation.rules.parity import risk_for

SHARES = np.array([0.02, 0.1, 0.2, 0.6])
"""Of the steps in BF16: the whole run, then the three forks."""
NOISE = np.array([0.26, 0.055, 0.016, 0.011])
"""The SDs in gaps.csv."""
FLOW_NOISE = np.array([0.35, 0.09, 0.04, 0.02])
"""Those of `commit` flows on Transformer Engine."""
HEALTHY = 0.16 - 0.11 * (SHARES - 0.02)
PROFILES = [(0.5, (3, 5, 8, 16)), (0.25, (8, 16, 32))]
HARMS = {
    "straight": (1 - SHARES) / 0.98,
    "level": np.ones(4),
    "parabolic": ((1 - SHARES) / 0.98) ** 2,
    "bent the other way": (1 - SHARES**2) / (1 - 0.02**2),
    "exponential": np.exp(-(SHARES - 0.02) / 0.3),
    "first fifth": np.clip((0.2 - SHARES) / 0.18, 0, 1),
}
"""The share of a harm that each fork sees."""


def forked(gaps, whole_runs=None, looks=3):
    gaps = np.asarray(gaps)
    return ForkedGaps(
        start=10, steps=(50, 100, 300), gaps=gaps[:, 1:], whole=gaps[:whole_runs, 0], risk=risk_for(looks)
    )


def verdict(gaps, margin, looks):
    """Look by look, with more whole runs after a doubt, as the stage does it."""
    whole_runs, doubt = looks[0], None
    for look in looks:
        whole_runs = look if doubt else whole_runs
        status, doubt = forked(gaps[:look], whole_runs, len(looks)).decide(margin)
        if doubt and whole_runs < look:
            whole_runs = look
            status, doubt = forked(gaps[:look], whole_runs, len(looks)).decide(margin)
        if status is not Status.INCONCLUSIVE:
            break
    return status


def normal(sds):
    return lambda rng, count: rng.normal(0, sds, (count, 4))


with_either_noise = pytest.mark.parametrize("noise", [normal(NOISE), normal(FLOW_NOISE)], ids=["quiet", "of flows"])


def share(status, truth, margin, looks, noise=None, trials=500):
    rng, draw = np.random.default_rng(0), noise or normal(NOISE)
    return np.mean([verdict(truth + draw(rng, looks[-1]), margin, looks) is status for _ in range(trials)])


@given(st.lists(st.floats(-1, 1), min_size=3, max_size=3), st.integers(0, 40))
def test_the_extension_is_numpys_polynomial(gaps, start):
    for first in (0, 1):
        steps, points = [50, 100, 300][first:], gaps[first:]
        expected = np.polyval(np.polyfit(steps, points, len(steps) - 1), start)
        assert extended(steps, np.array([points]), start) == pytest.approx([expected], abs=1e-6)


@pytest.mark.parametrize(("margin", "looks"), PROFILES)
@pytest.mark.parametrize("harm", HARMS)
@with_either_noise
def test_a_true_gap_equal_to_the_margin_passes_at_most_3_percent_of_the_time(noise, harm, margin, looks):
    assert share(Status.PASS, HEALTHY + (margin - HEALTHY[0]) * HARMS[harm], margin, looks, noise) <= 0.03


@pytest.mark.parametrize(("margin", "looks"), PROFILES)
def test_a_healthy_line_passes_and_a_harmed_one_fails(margin, looks):
    assert share(Status.PASS, HEALTHY, margin, looks, trials=300) > 0.9
    assert share(Status.FAIL, HEALTHY + margin * HARMS["straight"], margin, looks, trials=300) > 0.8


def test_the_commit_profile_decides_under_the_noise_of_real_flows():
    (margin, looks), noise = PROFILES[0], normal(FLOW_NOISE)
    assert share(Status.PASS, HEALTHY, margin, looks, noise, trials=300) > 0.95
    assert share(Status.FAIL, HEALTHY + margin * HARMS["straight"], margin, looks, noise, trials=300) > 0.5


@pytest.mark.parametrize(("margin", "looks"), PROFILES)
@with_either_noise
def test_a_harm_that_no_fork_sees_does_not_pass_at_twice_the_margin(noise, margin, looks):
    assert share(Status.PASS, np.add(HEALTHY, [2 * margin - HEALTHY[0], 0, 0, 0]), margin, looks, noise) <= 0.03


ONLY_EARLY = np.array([1, 0, 0, 0])


@pytest.mark.parametrize(("margin", "looks"), PROFILES)
@pytest.mark.parametrize("whole_sd", [0.7, 2])
def test_erratic_whole_runs_do_not_hide_a_harm_of_twice_the_margin(whole_sd, margin, looks):
    truth, noise = HEALTHY + (2 * margin - HEALTHY[0]) * ONLY_EARLY, normal([whole_sd, *FLOW_NOISE[1:]])
    assert share(Status.PASS, truth, margin, looks, noise, trials=1000) <= 0.03


def test_the_looks_of_a_budget_pass_no_more_of_a_harm_that_no_fork_sees():
    (margin, looks), noise = PROFILES[1], normal(FLOW_NOISE)
    truth = HEALTHY + (margin - HEALTHY[0]) * ONLY_EARLY
    usual, on_a_budget = (share(Status.PASS, truth, margin, each, noise) for each in (looks, (*looks, 64, 128)))
    # Three standard errors of the difference between two such shares.
    assert on_a_budget < usual + 0.085
    assert share(Status.PASS, HEALTHY, margin, (*looks, 64, 128), noise, trials=300) > 0.85


@pytest.mark.parametrize(("seeds", "ceiling"), [(4, 1), (16, 1), (32, 0.75), (128, 0.5625)])
def test_whole_runs_must_be_surely_under_a_ceiling_that_falls_towards_the_margin(seeds, ceiling):
    signs = np.tile([1, -1], seeds // 2)
    reach = stats.t.ppf(0.99, seeds - 1) * stats.sem(signs)

    def judged(upper):
        gaps = HEALTHY + np.outer(signs, [(upper - HEALTHY[0]) / reach, 0.002, 0.001, 0.001])
        return judge_forks(forked(gaps), 0.5, subject="x", measured="loss")

    under, over = judged(ceiling - 0.001), judged(ceiling + 0.001)
    assert (under.status, over.status) == (Status.PASS, Status.INCONCLUSIVE)
    # Whole runs alone would have to be under the margin itself, so the cure is more seeds.
    assert f"their bound under {ceiling:.3g}%" in over.message
    assert "parity.design" not in over.message
    assert seeds < over.details["runs_to_settle"] < 2 * seeds


def test_the_seeds_that_would_settle_open_forks_count_the_erratic_whole_runs_too():
    rng, settled = np.random.default_rng(0), []
    while len(settled) < 40:
        gaps = HEALTHY + normal([1, *FLOW_NOISE[1:]])(rng, 1000)
        finding = judge_forks(forked(gaps[:16]), 0.25, subject="x", measured="loss")
        if count := finding.details.get("runs_to_settle"):
            settled.append(forked(gaps[:count]).decide(0.25)[0] is not Status.INCONCLUSIVE)
    assert 0.3 <= np.mean(settled) <= 0.7


def test_a_mean_that_noise_may_have_put_over_the_margin_asks_for_seeds_and_not_for_whole_runs():
    finding = judge_forks(forked(HEALTHY + 0.4 * ONLY_EARLY + QUIET), 0.5, subject="x", measured="loss")
    assert (finding.status, "parity.design" in finding.message) == (Status.INCONCLUSIVE, False)
    assert finding.details["runs_to_settle"] > 5


UNDERFLOW = np.array([1.46, 0.98, 0.77, 0.54])
"""The gaps of `model=moe` under delayed scales that are far too small. Both estimates fall short of the first."""


def noise_of_experts(rng, count):
    """As measured with `UNDERFLOW`."""
    covariance = [[202, 82, 80, 14], [82, 158, 99, 4], [80, 99, 109, 14], [14, 4, 14, 20]]
    return rng.multivariate_normal(np.zeros(4), np.divide(covariance, 1000), count)


@pytest.mark.parametrize("looks", [looks for _, looks in PROFILES])
def test_forks_that_stay_noisy_do_not_pass_a_gap_at_the_margin_that_they_understate(looks):
    assert share(Status.PASS, UNDERFLOW, UNDERFLOW[0], looks, noise_of_experts, trials=1000) <= 0.03


def test_where_forks_stay_noisy_a_healthy_recipe_passes_on_its_whole_runs():
    assert share(Status.PASS, HEALTHY, 1.0, PROFILES[0][1], noise_of_experts, trials=300) > 0.95


def test_a_noisy_line_asks_for_whole_runs_and_says_why():
    gaps = np.tile(np.outer([1, -1, 0, 0], [0.4, 0.2, 0.2, 0.01]), (4, 1)) + HEALTHY
    few, all_of_them = (judge_forks(forked(gaps, count), 0.5, subject="x", measured="loss") for count in (3, 16))
    assert (few.status, all_of_them.status) == (Status.INCONCLUSIVE, Status.PASS)
    assert few.details["upper"] < 0.5
    assert few.details["doubt"] == "the line's SD of 0.21 is not well under the whole runs' 0.4"
    still_open = judge_forks(forked(gaps[:4], 3), 0.5, subject="x", measured="loss")
    assert (still_open.details["doubt"], still_open.details["runs_to_settle"] > 4) == (None, True)


@pytest.fixture(scope="module")
def measured(public_data):
    """By candidate: the gaps of ten seeds at `SHARES`, and the whole-run gaps of all 44."""
    if not (file := public_data / "gaps.csv").exists():
        pytest.skip("needs the measured gaps")
    rows = [row for row in csv.DictReader(file.read_text().splitlines()) if row["steps"] == "500"]

    def gaps(candidate, at):
        own = (row for row in rows if (row["candidate"], float(row["fp8_from"])) == (candidate, at))
        return [float(row["gap"]) for row in sorted(own, key=lambda row: int(row["seed"]))]

    return {
        name: (np.array([gaps(name, at)[:10] for at in SHARES]).T, np.array(gaps(name, 0.02)))
        for name in ("fp8", "control")
    }


@pytest.mark.parametrize("candidate", ["fp8", "control"])
def test_on_measured_gaps_the_estimate_is_that_of_many_whole_runs(measured, candidate):
    gaps, whole = measured[candidate]
    finding = judge_forks(forked(gaps), 0.25, subject=candidate, measured="loss")
    assert finding.value == pytest.approx(whole.mean(), abs=whole.std() / len(whole) ** 0.5)
    assert finding.details["lower"] < whole.mean() < finding.details["upper"]


@pytest.mark.parametrize("looks", [(3, 5, 8, 16), (8, 16, 32)])
@pytest.mark.parametrize("candidate", ["fp8", "control"])
def test_on_measured_gaps_a_margin_equal_to_the_true_gap_passes_at_most_3_percent(measured, candidate, looks):
    gaps, whole = measured[candidate]

    def resampled(rng, count):
        # A little noise keeps a seed that is drawn three times from giving an SD of zero.
        forks = gaps[rng.integers(len(gaps), size=count), 1:] + rng.normal(0, NOISE[1:] / 3, (count, 3))
        return np.column_stack([rng.choice(whole, count), forks])

    assert share(Status.PASS, 0, whole.mean(), looks, resampled) <= 0.03


QUIET = np.outer([1, -1, 0, 1, -1], [0.3, 0.002, 0.001, 0.001])


@pytest.mark.parametrize(
    ("truth", "whole_noise", "status", "words"),
    [
        (HEALTHY, 1, "pass", "excludes a further harm of over 0.50 before step 50"),
        (np.add(HEALTHY, [0.4, 0, 0, 0]), 1, "inconclusive", "the whole runs' mean is over the margin"),
        (np.add(HEALTHY, [0.3, 0, 0, 0]), 0.2, "inconclusive", "the whole runs end 0.300 above"),
        (np.add(HEALTHY, [0.1, 0, 0, 0]), 0.1, "pass", "whole runs give +0.260%"),
        (np.add(HEALTHY, [2, 0, 0, 0]), 1, "fail", "gap +2.160%"),
        (np.add(HEALTHY, [0.1, 0.1, 0, 0]), 1, "inconclusive", "grows faster than a line"),
        (np.add(HEALTHY, [0, 0.6, 0.6, 0.6]), 0.1, "inconclusive", "the whole runs are under it"),
        (np.add(HEALTHY, [0, np.nan, 0, 0]), 1, "inconclusive", "not finite"),
        (HEALTHY - 1, 1, "warn", "better by more than the margin"),
    ],
)
def test_whole_runs_and_bends_can_deny_the_forks_their_verdict(truth, whole_noise, status, words):
    finding = judge_forks(forked(truth + QUIET * [whole_noise, 1, 1, 1]), 0.5, subject="x", measured="loss")
    assert (finding.status, words in finding.message) == (status, True), finding.message


@pytest.mark.parametrize(
    ("harm", "noise", "words"),
    [
        ([0.31, 0, 0, 0], [0.06, 0, 0, 0], "the whole runs end 0.310 above"),
        ([0.1, 0.07, 0, 0], [0.3, 0.0135, 0, 0], "grows faster than a line"),
    ],
)
def test_more_looks_do_not_lift_a_doubt(harm, noise, words):
    gaps = HEALTHY + harm + np.outer([1, -1, 0], noise)
    for looks in (3, 4, 7):
        status, doubt = forked(gaps, looks=looks).decide(0.5)
        assert (status, words in str(doubt)) == (Status.INCONCLUSIVE, True)
