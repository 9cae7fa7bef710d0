import itertools
from xml.etree import ElementTree

import pytest
from markdown_it import MarkdownIt

from fp8gate.validation.findings import Finding, Report, Status, Verdict
from fp8gate.validation.report import render_junit, render_markdown

HOSTILE = "- = <b>\"'& | `` ` [x](y) @team #1\n# title\n```"


def junit(report):
    return ElementTree.fromstring(render_junit(report).encode())


def test_junit_is_green_exactly_when_the_verdict_is_a_pass():
    kinds = [Finding("s", "c", "r", status, "m", required=each) for status in Status for each in (True, False)]
    for count, errors in itertools.product(range(3), ([], ["crash"])):
        for findings in itertools.combinations(kinds, count):
            root = junit(report := Report(list(findings), errors))
            failures, crashes = (len(root.findall(f".//{name}")) for name in ("failure", "error"))
            assert (failures + crashes == 0) == (report.verdict is Verdict.PASS), report
            assert (int(root.get("failures")), int(root.get("errors"))) == (failures, crashes)
            assert int(root.get("tests")) == len(root.findall(".//testcase"))


@pytest.mark.parametrize("status", [Status.SKIPPED, Status.INCONCLUSIVE])
def test_junit_skips_only_what_is_not_required(status):
    root = junit(
        Report([Finding("s", "needed", "r", status, "m"), Finding("s", "extra", "r", status, "m", required=False)])
    )
    assert {case.get("name"): case[0].tag for case in root.iter("testcase")} == {"needed": "error", "extra": "skipped"}


def test_junit_keeps_users_text():
    case = junit(Report([Finding("s", "<c>", '"r"', Status.FAIL, HOSTILE + "\x00\udcff")])).find(".//testcase")
    assert (case.get("name"), case.get("classname")) == ("<c>", 'fp8gate.s."r"')
    assert case[0].text == f"fail: {HOSTILE}\ufffd\ufffd"


def test_markdown_holds_the_verdict_the_table_and_the_command(make_outcome):
    text = render_markdown(make_outcome())
    assert text.startswith("## fp8gate: PASS\n")
    assert "| blockwise | emulated\\* | pass | +0.10 [-0.10, +0.30] n=3 | - | 0.50x\\* [0.40, 0.60] | PASS |" in text
    assert text.endswith("```sh\nfp8gate run\n```\n")


def test_markdown_keeps_users_text_inside_code(make_outcome):
    extra = {"commit_subject": HOSTILE, "branch": HOSTILE, "command": HOSTILE}
    outcome = make_outcome(Finding("s", "c", HOSTILE, Status.FAIL, HOSTILE), errors=[HOSTILE], extra=extra)
    blocks = MarkdownIt().enable("table").parse(render_markdown(outcome))
    inline = [child for block in blocks for child in block.children or ()]
    assert {each.type for each in inline} <= {"text", "code_inline", "strong_open", "strong_close"}
    assert not [each.content for each in inline if each.type == "text" and "team" in each.content]
    assert " ".join(HOSTILE.split()) in [each.content for each in inline]
    assert [block.content for block in blocks if block.type == "fence"] == [HOSTILE + "\n"]


def test_markdown_fits_a_comment_and_puts_failures_first(make_outcome):
    warnings = [Finding("s", "c", "blockwise", Status.WARN, "w" * 5000)] * 500
    text = render_markdown(make_outcome(*warnings, Finding("s", "c", "blockwise", Status.FAIL, "the cause")))
    assert len(text) < 65_536
    assert "### Findings\n\n- **FAIL** `blockwise: the cause`" in text
    assert "and 481 more" in text
