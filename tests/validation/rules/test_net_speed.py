import numpy as np
import pytest
from scipy import optimize

from fp8gate.validation.findings import Finding, Status
from fp8gate.validation.rules import parity
from fp8gate.validation.rules.net_speed import judge_net_speed, loss_slope

SPEED = Finding("throughput", "speed", "r", Status.PASS, "", 1.2, details={"lower": 1.2, "upper": 1.2})


def loss(tokens):
    """A scaling law with a floor, which the estimate does not know of."""
    return 1.7 + 1.5 * tokens**-0.3


def net(gaps, losses, longer):
    gap = parity.judge_parity(parity.paired(gaps), 1.0, subject="r", measured="")
    return judge_net_speed(SPEED, gap, loss_slope(losses, longer, 1.5))


def test_the_bounds_hold_the_true_net_speed_up():
    tokens = optimize.brentq(lambda each: loss(each) * np.exp(0.5 / 100) - loss(1), 1, 2)
    random, found = np.random.default_rng(0), []
    for _ in range(300):
        short, long = (loss(each) * random.normal(1, 0.002, 3) for each in (1, 1.5))
        found.append(net(random.normal(0.5, 0.05, 3), short, long))
    assert np.mean([each.details["lower"] <= 1.2 / tokens <= each.details["upper"] for each in found]) > 0.94
    assert np.mean([each.value for each in found]) == pytest.approx(1.2 / tokens, rel=0.005)


def test_a_negative_gap_earns_nothing():
    assert net([-0.5, -0.51, -0.49], [2.0, 2.01], [1.9, 1.91]).value == 1.2


def test_a_loss_that_no_longer_falls_gives_no_figure_and_one_that_may_not_no_lower_bound():
    assert net([0.3, 0.31, 0.29], [2.0, 2.0], [2.01, 2.0]).status is Status.INCONCLUSIVE
    doubtful = net([0.3, 0.31, 0.29], [2.0, 2.0], [2.01, 1.9])
    assert (doubtful.status, doubtful.details["lower"], doubtful.counts) == (Status.WARN, 0, False)
