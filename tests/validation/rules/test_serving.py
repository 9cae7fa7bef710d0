from dataclasses import replace

import numpy as np
import pytest

from fp8gate.validation.findings import Report, Status
from fp8gate.validation.gate.evidence import Evidence
from fp8gate.validation.gate.policy import Policy, judge
from fp8gate.validation.report import Outcome, render_html, render_markdown
from fp8gate.validation.rules.serving import VARIANTS, Answers, estimates, judge_variant

MARGINS = {"loss": 1.0, "kl": 1.0, "accuracy": 0.3, "agreement": 10.0}
LENGTH = 64


def simulated(random, windows, gap=0.0, lost=0.0, flips=0.0):
    """Windows of uneven difficulty, with a true gap in percent and a true loss of accuracy in points."""
    loss, zero = random.gamma(9, 0.3, windows), np.zeros(windows)
    worse, better = (random.binomial(LENGTH, share, windows) / LENGTH for share in (flips + lost / 100, flips))
    noisy = loss * np.exp(gap / 100) + random.normal(0, 0.02 * bool(gap), windows)
    candidate = Answers(noisy, 0.5 - worse + better, zero, worse + better, worse + better)
    return candidate, Answers(loss, zero + 0.5, zero, zero, zero), windows * LENGTH


def statuses(candidate, baseline, tokens):
    return {each.check: each.status for each in judge_variant("ocp", candidate, baseline, tokens, MARGINS, subject="x")}


@pytest.mark.parametrize("windows", [8, 64])
@pytest.mark.parametrize("flips", [0, 0.02])
def test_a_loss_equal_to_the_margin_rarely_passes(windows, flips):
    random = np.random.default_rng(0)
    trials = [estimates(*simulated(random, windows, gap=1.0, lost=0.3, flips=flips)) for _ in range(1000)]
    for measure in ("loss", "accuracy"):
        assert np.mean([each[measure].upper < MARGINS[measure] for each in trials]) <= 0.02


def test_no_flip_in_few_tokens_is_not_certainty():
    random = np.random.default_rng(0)
    assert statuses(*simulated(random, 8))["ocp/accuracy"] is Status.INCONCLUSIVE
    assert set(statuses(*simulated(random, 64)).values()) == {Status.PASS}


def test_each_measure_can_fail_alone():
    candidate, baseline, tokens = simulated(np.random.default_rng(0), 256)
    for measure, change in {
        "loss": {"loss": baseline.loss * 1.02},
        "kl": {"kl": baseline.loss * 0.02},
        "accuracy": {"correct": baseline.correct - 0.005},
        "agreement": {"disagreeing": baseline.correct / 4},
    }.items():
        found = statuses(replace(candidate, **change), baseline, tokens)
        assert {check: each for check, each in found.items() if each != "pass"} == {f"ocp/{measure}": "fail"}
    candidate.loss[3] = np.nan
    assert statuses(candidate, baseline, tokens) == {"ocp/loss": Status.FAIL}


def report(variants=VARIANTS, **margins):
    answers = simulated(np.random.default_rng(0), 64)
    return Report([one for each in variants for one in judge_variant(each, *answers, MARGINS | margins, subject="x")])


def test_the_gate_holds_a_flow_to_the_policys_variants_and_margins():
    def gate(found, **policy):
        flow = Evidence(profile="smoke", dirty=False, attested=True, margin=1.0).concluded(found)
        rules = Policy(profile="smoke", stages=("serving",), largest_margin=1.0, **policy)
        return judge({"run": Evidence.from_json(flow.to_json())}, rules, subject="tree", command="run").verdict

    assert gate(report()) == "pass"
    assert gate(report(["ocp"])) == gate(report(accuracy=2.0)) == gate(report(loss=5.0)) == "inconclusive"
    assert gate(report(["ocp"], accuracy=2.0), serving_variants=("ocp",), largest_accuracy_margin=2.0) == "pass"


def test_the_reports_have_a_row_for_each_variant():
    outcome = Outcome(report())
    assert "| x | fnuz\\_kv | +0.00 [" in render_markdown(outcome)
    assert "<td>fnuz_kv</td>" in render_html(outcome)
