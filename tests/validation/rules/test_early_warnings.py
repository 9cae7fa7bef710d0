import math
import pickle

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fp8gate.validation.curve import Curve
from fp8gate.validation.rules.early_warnings import EarlyWarnings, replay
from fp8gate.validation.rules.live_divergence import Guard

STEPS = np.arange(10, 1001, 10)


def findings_of(quantity, values):
    curves = [Curve(f"watch/a.b/input/{quantity}", STEPS, values), Curve("train/loss", STEPS, 1.0 * STEPS)]
    return {each.check: each for each in replay(curves, 1000).findings("delayed")}


@pytest.mark.parametrize(
    ("quantity", "check", "usual", "high"),
    [
        ("amax", "amax_growth", 3.0, 25.0),
        ("overshoot", "stale_scales", 1.0, 2.5),
        ("headroom", "stale_scales", 20.0, 300.0),
        ("saturation", "rising_saturation", 0.0, 0.002),
        ("underflow", "rising_underflow", 0.01, 0.06),
        ("outlier", "swiglu_outliers", 8.0, 60.0),
        ("logit", "attention_logits", 20.0, 120.0),
    ],
)
def test_a_lasting_rise_names_its_layer_and_two_odd_batches_do_not(quantity, check, usual, high):
    found = findings_of(quantity, np.where(STEPS >= 600, high, usual))
    assert (found[check].status, found[check].value) == ("warn", high)
    assert found.pop(check).details == {"layer": "a.b", "part": "input", "step": 620}
    assert {(each.status, each.required) for each in found.values()} == {("skipped", False)}
    assert all(name.replace("_", " ") in each.message for name, each in found.items())
    assert findings_of(quantity, np.where(np.isin(STEPS, [600, 610]), high, usual))[check].status == "pass"


def test_growth_while_the_run_settles_and_an_idle_start_raise_nothing():
    assert findings_of("amax", np.minimum(STEPS, 150.0) ** 3)["amax_growth"].status == "pass"
    assert findings_of("amax", np.where(STEPS > 500, 7.0, 0.0))["amax_growth"].status == "pass"


@given(st.integers(0, 2**32 - 1))
def test_warnings_as_they_come_are_those_of_the_finished_run(seed):
    walks = np.exp(np.random.default_rng(seed).normal(0.02, 0.3, (2, len(STEPS))).cumsum(axis=1))
    names, live = ["watch/a/input/amax", "watch/b/softmax/logit"], EarlyWarnings(1000)
    said = [
        alarm
        for step, values in zip(STEPS.tolist(), walks.T.tolist(), strict=True)
        for alarm in live.see(step, dict(zip(names, values, strict=True)))
    ]
    assert set(said) == set(replay([Curve(*each) for each in zip(names, [STEPS] * 2, walks, strict=True)], 1000).alarms)


def guarded(losses, patience=50):
    guard = Guard(patience)
    for step, loss in enumerate(losses, 1):
        guard.see(step, float(loss), 1.0)
    return guard


def healthy(seed, noise, steps=1000):
    return 2 + 3 / np.sqrt(np.arange(1, steps + 1)) + np.random.default_rng(seed).normal(0, noise, steps)


@pytest.mark.parametrize("noise", [0.0, 0.05, 0.5, 2.0])
def test_no_noise_stops_a_healthy_run(noise):
    assert [guarded(healthy(seed, noise)).reason for seed in range(5)] == [None] * 5


def test_a_spike_passes_and_a_lasting_rise_is_traced_to_its_first_step():
    losses = healthy(0, 0.05)
    losses[399:430] += 2
    assert not guarded(losses[:420]).calm
    assert guarded(losses).calm
    losses[699:] += 2
    assert guarded(losses[:745]).reason is None
    assert guarded(losses).reason.endswith("from step 700 to step 750")


def test_a_gradient_that_is_not_finite_stops_the_run_at_once():
    guard = guarded(healthy(0, 0.05, 10))
    guard.see(11, 2.0, math.inf)
    guard.see(12, math.nan, math.nan)
    assert (guard.onset, guard.reason) == (11, "the gradient is not finite at step 11")


def test_neither_grows_with_the_length_of_the_run():
    def size(steps):
        warnings = EarlyWarnings(steps)
        for step in range(steps):
            warnings.see(step, {"watch/a/input/amax": 1.0})
        return len(pickle.dumps((warnings, guarded(healthy(0, 0.05, steps)))))

    assert size(3000) < 1.1 * size(300)
