from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from fp8gate.validation.gate.approved_baseline import judge_against_approved
from fp8gate.validation.gate.evidence import Decision, Evidence
from fp8gate.validation.gate.pooling import Pool, pool
from fp8gate.validation.rules.parity import risk_for


def asking(seeds=range(8), looks=(3, 5, 8), trial="code"):
    trials = {"bf16": "shared", "blockwise": trial}
    return Evidence(profile="smoke", trials=trials, seeds=list(seeds), looks=list(looks), asked=f"{seeds}{looks}")


def ran(request, earlier=(), looks_taken=None):
    if plan := pool(request, earlier):
        request = replace(request, seeds=list(plan.seeds), looks=list(plan.looks))
    return replace(request, verdict="inconclusive", looks=request.looks[:looks_taken])


FIRST = ran(asking())


def test_other_seeds_join_the_earlier_ones_and_every_look_counts():
    assert pool(asking(range(20, 28)), [FIRST]) == Pool((*range(8), *range(20, 28)), (11, 13, 16), 3, 8)
    assert pool(asking(range(20, 28)), [ran(asking(), looks_taken=1)]).looks == (6, 8, 11)


def test_picking_the_best_seeds_gets_them_all():
    assert pool(asking([1, 4, 6], [3]), [FIRST]) == Pool(tuple(range(8)), (8,), 2, 8)


@pytest.mark.parametrize(
    ("new", "earlier", "earlier_looks"),
    [
        (asking([1, 4, 6, 0, 2, 3, 5, 7], [3, 8]), ran(asking(looks=[8])), 0),
        (asking([0, 1, 2, 3, 4, 7, 5, 6], [3, 5, 6, 8]), FIRST, 2),
        (asking(looks=[3, 4, 5, 8]), FIRST, 2),
    ],
)
def test_no_look_can_be_added_among_the_seeds_already_seen(new, earlier, earlier_looks):
    assert pool(new, [earlier]) == Pool(tuple(range(8)), (8,), earlier_looks, 8)


@pytest.mark.parametrize(
    ("new", "earlier"),
    [
        (asking(), FIRST),
        (asking(range(16), (3, 5, 8, 16)), FIRST),
        (asking(range(32), (8, 16, 32)), ran(asking(looks=[8]))),
        (asking(range(20, 28), trial="other code"), FIRST),
        (asking(range(20, 28)), replace(FIRST, verdict=None)),
        (asking(range(20, 28)), replace(FIRST, waiver=Decision("a bad card", "me", 0))),
    ],
    ids=["a rerun", "one more look", "a flow in parts", "other code", "unfinished", "waived"],
)
def test_what_keeps_its_own_plan(new, earlier):
    assert pool(new, [earlier]) is None


REQUESTS = st.lists(st.integers(0, 12), min_size=3, max_size=8, unique=True).map(
    lambda seeds: asking(seeds, sorted({3, len(seeds)}))
)


@given(st.lists(st.tuples(REQUESTS, st.integers(1, 2)), min_size=2, max_size=5, unique_by=lambda each: each[0].asked))
def test_no_seed_that_was_seen_is_left_out_and_a_repeat_gets_the_same_plan(requests):
    flows, plans = [], []
    for request, looks in requests:
        plans.append(plan := pool(request, flows))
        seen = {seed for flow in flows for seed in flow.seeds_seen}
        assert seen | set(request.seeds) == set(plan.seeds[: plan.looks[-1]] if plan else request.seeds)
        flows.append(ran(request, flows, looks))
    assert [pool(request, flows) for request, _ in requests] == plans


def false_passes(plans, trials=100_000):
    """The share that pass at some look, with a true gap equal to the margin. Each plan is (looks, first seed, risk)."""
    gaps = np.random.default_rng(0).normal(size=(trials, 40))
    passed, failed = np.zeros((2, trials), dtype=bool)
    for looks, first, risk in plans:
        for look in looks:
            seen = gaps[:, first : first + look]
            t, limit = seen.mean(1) / stats.sem(seen, axis=1), stats.t.ppf(1 - risk, look - 1)
            passed, failed = passed | (~failed & (t < -limit)), failed | (~passed & (t > limit))
    return passed.mean()


def test_five_draws_of_seeds_pass_a_gap_at_the_margin_far_less_often_when_pooled():
    flows, pooled = [FIRST], [((3, 5, 8), 0, risk_for(3))]
    for first in range(8, 40, 8):
        plan = pool(request := asking(range(first, first + 8)), flows)
        pooled.append((plan.looks, 0, risk_for(plan.earlier_looks + len(plan.looks))))
        flows.append(ran(request, flows))
    assert false_passes(pooled) < 0.04
    assert false_passes([((3, 5, 8), first, risk_for(3)) for first in range(0, 40, 8)]) > 0.11


APPROVED = {0: 2.00, 1: 2.04, 2: 1.97}


@pytest.mark.parametrize(
    ("losses", "status"),
    [
        (APPROVED, "pass"),
        ({0: 1.80, 1: 1.84, 2: 1.77}, "pass"),
        ({0: 2.04, 1: 2.081, 2: 2.009}, "fail"),
        ({0: 2.01, 1: 2.03, 2: 1.975}, "warn"),
        ({0: 2.10, 1: 2.60, 2: 2.30}, "inconclusive"),
        ({7: 2.50, 8: 2.52, 9: 2.47}, "fail"),
        ({0: 2.5}, "inconclusive"),
    ],
    ids=["same", "better", "2% worse", "noisy", "worse and noisy", "other seeds", "one seed"],
)
def test_a_baseline_against_the_approved_one(losses, status):
    finding = judge_against_approved(losses, APPROVED, 0.5, source="flow a", cure="approve it")
    assert (finding.status, finding.required) == (status, True)
    assert ("approve it" in finding.message) == (status in ("fail", "inconclusive"))


def test_its_bound_is_the_paired_t_bound():
    losses = {2: 2.009, 0: 2.04, 1: 2.081, 5: 9.0}
    gaps = [100 * np.log(losses[seed] / loss) for seed, loss in APPROVED.items()]
    lower = stats.ttest_1samp(gaps, 0, alternative="greater").confidence_interval(0.99).low
    assert judge_against_approved(losses, APPROVED, 0.5, source="", cure="").details["lower"] == pytest.approx(lower)


@pytest.mark.parametrize("forks", [[0.1, 0.2, 0.6], [0.05, 0.2, 0.6]])
def test_the_same_seeds_under_another_design_are_another_look(forks):
    earlier = [FIRST, ran(replace(asking(), forks=[0.1, 0.2, 0.5], asked="late"), [FIRST])]
    assert pool(replace(asking(), forks=forks, asked="new"), earlier) == Pool(tuple(range(8)), (8,), 4, 8)
