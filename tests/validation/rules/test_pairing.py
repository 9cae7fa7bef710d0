from pathlib import Path

import numpy as np
import pytest

from fp8gate.validation.arms import TRAIN_LOSS, Arm, Request, fork_at
from fp8gate.validation.curve import Curve
from fp8gate.validation.pairs import Pair
from fp8gate.validation.rules.pairing import judge_arms

STEPS = np.arange(1, 501)


def pair(seed, fork, *, logs_after=None, fp8_after=None, every=1, digits=6):
    rng = np.random.default_rng([seed, fork])
    losses = 2 + 3 / STEPS + np.random.default_rng(seed).normal(0, 0.02, STEPS.size)
    in_fp8 = losses + rng.normal(0, 0.002, STEPS.size) * ((fp8_after or fork) < STEPS)

    def arm(request, values, after):
        logged = (STEPS % every == 0) & (after < STEPS)
        curves = {TRAIN_LOSS: Curve(TRAIN_LOSS, STEPS[logged], values[logged].round(digits))}
        return Arm(Path(), request, {"attached": False}, curves, [])

    request = Request("tensorwise", seed, STEPS.size, fork_at(fork))
    return Pair(arm(request, in_fp8, fork if logs_after is None else logs_after), arm(request.baseline, losses, 0))


def pairing(forks):
    return judge_arms([], forks)[1]


@pytest.mark.parametrize("every", [1, 10, 50])
@pytest.mark.parametrize(
    "fault",
    [{"logs_after": 300, "fp8_after": 300}, {"logs_after": 0, "fp8_after": 300}, {"fp8_after": 300}],
    ids=["resumes from the latest state", "and repeats that state's log", "stays in BF16 for a while"],
)
def test_forks_that_enter_fp8_late_cannot_pass(fault, every):
    finding = pairing([pair(seed, 50, every=every, **fault) for seed in range(3)])
    assert finding.status == "inconclusive"
    assert "after step 50 log no loss that differs from their baseline's up to step 300" in finding.message


@pytest.mark.parametrize(("every", "digits"), [(1, 6), (1, 2), (10, 2), (10, 3), (50, 3), (100, 4)])
def test_a_sparse_or_rounded_log_does_not_make_a_fork_late(every, digits):
    for first in range(0, 90, 3):
        seeds = range(first, first + 3)
        forks = [pair(seed, fork, every=every, digits=digits) for seed in seeds for fork in (50, 100, 300)]
        assert "log no loss" not in pairing(forks).message


@pytest.mark.parametrize(
    ("every", "tied_seeds", "status"), [(100, 1, "pass"), (100, 3, "inconclusive"), (10, 1, "fail")]
)
def test_a_few_tied_losses_do_not_prove_that_a_fork_stayed_in_bf16(every, tied_seeds, status):
    forks = [pair(seed, 300, every=every, fp8_after=500 if seed < tied_seeds else None) for seed in range(3)]
    assert pairing(forks).status == status
