import math
import re
from html.parser import HTMLParser

import numpy as np
import pytest

from fp8gate.validation.atomic_files import strict
from fp8gate.validation.findings import Finding, Report, Status
from fp8gate.validation.report import GemmErrors, Outcome, PastFlow, render_html
from fp8gate.validation.report.charts import Line, line_chart
from fp8gate.validation.report.layers import MOST_ROWS, NOT_FINITE, SHADES, layer_errors

HOSTILE = "-=<script src=x>\"'&|`</title><img onerror=1>"


class Page(HTMLParser):
    def __init__(self, outcome):
        super().__init__()
        self.elements, self.text, self.source = [], "", render_html(outcome)
        self.feed(self.source)

    def handle_starttag(self, tag, attrs):
        self.elements.append((tag, dict(attrs)))

    def handle_data(self, data):
        self.text += data + "\n"


def past(commit, gap):
    return PastFlow(commit=commit, dirty=False, time=0, verdict="pass", gaps={"blockwise": gap}, speedups={})


def test_a_pass_tells_its_story_in_order(make_outcome, make_arm):
    arms = [make_arm("blockwise", probes={2: {"mlp/fprop/error": 0.04}}), make_arm("bf16")]
    modelled = [GemmErrors("hopper, never promoted", ("blockwise fprop",), {256: 1e-4, 4096: 2e-3})]
    page = Page(make_outcome(arms=arms, trend=[past("b" * 40, 0.2), past("a" * 40, 0.1)], gemm_errors=modelled))
    story = [
        "fp8gate: PASS",
        "at most +0.30%",
        "margin 1%, 3 steps, 1M parameters on CPU; ",
        "Gap to the same seed",
        "+0.100% [-0.100, +0.300] pass",
        "Largest error: 4%, in mlp at step 2",
        "Modelled, not measured",
        "blockwise (emulated)",
        "bbbbbbb pass",
        "Stages not asked for: stability",
        "Recipes not asked for: mxfp8",
        "Training beyond 3 steps",
        "fp8gate run\n",
    ]
    places = [page.text.replace("\n;", ";").index(each) for each in story]
    assert places == sorted(places)
    assert not re.search(r"href|src=|url\(|https?:|<script", page.source)


@pytest.mark.parametrize(
    ("status", "errors", "opening"),
    [
        (Status.FAIL, ["a crash"], "fp8gate: FAIL\nblockwise: the cause"),
        (Status.SKIPPED, ["a crash"], "fp8gate: ERROR\na crash"),
        (Status.SKIPPED, [], "fp8gate: INCONCLUSIVE\nblockwise: the cause"),
    ],
)
def test_the_verdict_comes_with_its_reason(make_outcome, status, errors, opening):
    text = Page(make_outcome(Finding("stability", "stage", "blockwise", status, "the cause"), errors=errors)).text
    assert opening in text
    assert "PASS" not in text


def test_a_recipe_that_was_never_judged_does_not_borrow_the_baselines_pass(make_outcome):
    outcome = make_outcome(findings=[Finding("convergence", "progress", "bf16", Status.PASS, "it learned")])
    assert outcome.row("blockwise")[-1].text == "INCONCLUSIVE"


def test_a_report_with_nothing_but_a_crash():
    text = Page(Outcome(Report([], ["the command did not finish"]))).text
    assert "ERROR\nthe command did not finish" in text
    assert "No arm finished." in text


def test_values_that_are_not_finite_are_marked_and_never_become_coordinates(make_outcome, make_arm):
    broken = make_arm("blockwise", losses=(3.0, 1e308, math.nan), probes={2: {"mlp/fprop/error": math.inf}})
    details = {"lower": -math.inf, "upper": math.nan, "gaps": [math.nan]}
    gap = Finding("convergence", "parity", "blockwise", Status.FAIL, "diverged", math.inf, details=details)
    outcome = make_outcome(gap, arms=[broken, make_arm("bf16")], trend=[past("a", math.nan), past(None, 0.0)])
    page = Page(outcome)
    assert "not finite at 3" in page.text
    assert NOT_FINITE in [each.get("fill") for _, each in page.elements]
    geometry = [value for _, each in page.elements for key, value in each.items() if re.fullmatch(r"d|c?[xy]\d?", key)]
    assert not re.search("nan|inf", " ".join(geometry))
    assert "FAIL" in render_html(Outcome(Report.from_json(strict(outcome.report.to_json()))))


def test_users_text_stays_text(make_outcome, make_arm):
    arms = [make_arm("blockwise", probes={1: {f"{HOSTILE}/fprop/error": 0.1}})]
    extra = {"commit_subject": HOSTILE + "\udcff\x1b", "branch": HOSTILE, "command": HOSTILE}
    page = Page(make_outcome(Finding("s", "c", HOSTILE, Status.FAIL, HOSTILE), arms=arms, extra=extra))
    assert not {"script", "img"} & {tag for tag, _ in page.elements}
    assert f"on {HOSTILE}\n".replace("\n", f": {HOSTILE}\ufffd\ufffd") in page.text
    assert f"in {HOSTILE} at step 1" in page.text
    assert b"\x1b" not in page.source.encode()


def test_one_bad_layer_shows_among_the_1400_of_a_deep_model(make_outcome, make_arm):
    healthy = {f"blocks.{block}.{part}/wgrad/error": 0.03 for block in range(200) for part in "qkvogud"}
    probes = dict.fromkeys(range(10, 210, 10), healthy) | {130: healthy | {"blocks.137.u/wgrad/error": 0.9}}
    page = Page(make_outcome(arms=[make_arm("blockwise", probes=probes)]))
    assert "90%, blocks.137.u at step 130" in page.text
    cells = [each for tag, each in page.elements if tag == "rect" and each["height"] != "7"]
    assert [each["fill"] for each in cells].count(SHADES[-1]) == 1
    assert len({each["y"] for each in cells}) <= MOST_ROWS


def test_layer_errors_are_those_of_each_recipes_first_arm(make_arm):
    first = make_arm("blockwise", 0, probes={1: {"a/b/fprop/error": 0.1}, 2: {"a/b/wgrad/error": 0.2}})
    second = make_arm("blockwise", 1, probes={1: {"a/b/fprop/error": 0.5}})
    assert layer_errors([first, second, make_arm("bf16")]) == {"blockwise": {"a/b": 0.2}}


def test_a_long_curve_is_thinned_and_keeps_its_spike():
    values = np.ones(100_000)
    values[54_321] = 9
    path = re.search(r' d="([^"]+)"', line_chart("", [Line(np.arange(len(values)), values, "red")], ""))[1]
    heights = re.findall(r" ([\d.]+)", path)
    assert len(heights) < 400
    assert len(set(heights)) == 2
