import json
import math
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fp8gate.pipelines.settings import load_policy
from fp8gate.validation.arms import ArmWriter, Request, read_arm
from fp8gate.validation.errors import CannotJudge
from fp8gate.validation.findings import Finding, Report, Status
from fp8gate.validation.gate.evidence import Decision, Evidence
from fp8gate.validation.gate.policy import Policy, judge, shortfalls
from fp8gate.validation.stage_names import STAGES

RELEASE = load_policy(None, None, default="release")
STARTED = Evidence(
    profile="release",
    dirty=False,
    attested=True,
    margin=0.25,
    least_progress=20.0,
    steps=500,
    long_steps=1700,
    pairs=8,
    parameters=10**8,
    backends={"blockwise": "te"},
    versions={"transformer_engine": "2.12.0"},
    hardware={"architecture": "sm_90"},
)


def finished(errors=(), **statuses):
    findings = [
        Finding(stage, "audit", "blockwise", Status(statuses.get(stage, "pass")), "why", 0.8) for stage in STAGES
    ]
    return STARTED.concluded(Report(findings, list(errors)))


def gate(*flows, here=None, **policy):
    flows = dict(zip("abc", flows, strict=False))
    return judge(flows, replace(RELEASE, **policy), subject="c0ffee", command="the cure", here=here)


def told(report):
    return " ".join(each.message for each in report.findings)


@given(st.lists(st.tuples(st.sampled_from(Status), st.booleans()), max_size=5), st.booleans())
def test_exit_codes_follow_the_contract(checks, crashed):
    report = Report(
        [Finding("s", "c", "x", status, "m", required=required) for status, required in checks], ["!"] * crashed
    )
    required = [status for status, required in checks if required]
    open_ = not required or "skipped" in required or "inconclusive" in required
    expected = 1 if any(status == "fail" for status, _ in checks) else 2 if crashed else 3 if open_ else 0
    assert report.verdict.exit_code == expected
    assert Report.from_json(json.loads(json.dumps(report.to_json()))) == report


def test_a_full_pass_passes_and_no_evidence_does_not():
    assert gate(finished(throughput="warn")).verdict == "pass"
    assert gate().verdict == "inconclusive"
    assert "the cure" in gate().findings[-1].message


@pytest.mark.parametrize(
    ("flow", "policy", "reason"),
    [
        (STARTED, {}, "did not finish"),
        (finished(errors=["disk full"]), {}, "crashed (disk full)"),
        (finished(convergence="inconclusive"), {}, "convergence was inconclusive"),
        (finished(stability="skipped"), {}, "stability was skipped"),
        (replace(finished(), stages={"conformance": "pass"}), {}, "left out convergence"),
        (replace(finished(), profile="smoke"), {}, "there are flows for smoke"),
        (replace(finished(), dirty=True), {}, "uncommitted"),
        (replace(finished(), attested=False), {}, "unattested"),
        (replace(finished(), emulated=["blockwise"]), {}, "emulated blockwise"),
        (replace(finished(), margin=0.3), {}, "margin is 0.3%"),
        (replace(finished(), steps=499), {}, "499 steps"),
        (replace(finished(), long_steps=0), {}, "long run"),
        (replace(finished(), pairs=3), {}, "3 pairs"),
        (replace(finished(), parameters=10**6), {}, "parameters"),
        (finished(), {"recipes": ("delayed",)}, "left out delayed"),
        (finished(), {"backend": "native"}, "backend is te"),
        (finished(), {"architecture": "sm_100"}, "architecture is sm_90"),
        (finished(), {"versions": {"transformer_engine": "2.13.0"}}, "2.12.0, not 2.13.0"),
        (finished(), {"workload": "w1"}, "workload is unknown, not w1"),
        (finished(), {"stages": ("serving",)}, "left out serving"),
        (finished(), {"least_fp8_share": 0.9}, "0.8 of its GEMM FLOPs"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_anything_less_is_refused_with_its_reason(flow, policy, reason):
    report = gate(flow, **policy)
    assert report.verdict == "inconclusive"
    assert reason in told(report)


def test_a_failure_stands_whatever_else_passed_unless_its_tree_was_dirty():
    failure = finished(throughput="fail")
    assert gate(finished(), failure).verdict == gate(failure, finished(), stages=("conformance",)).verdict == "fail"
    assert gate(replace(failure, dirty=True), finished()).verdict == "pass"


THEN = {"torch": "2.11.0+cu128", "transformer_engine": "2.12.0", "numpy": "2.3.0", "transformers": "5.0.0"}


@pytest.mark.parametrize(
    ("change", "policy", "pass_counts", "failure_stands"),
    [
        ({}, {}, True, True),
        ({"torch": "2.11.0+cpu"}, {}, True, True),
        ({"transformers": None}, {}, True, True),
        ({"numpy": "2.4.0"}, {}, False, True),
        ({"torch": "2.13.0+cu128"}, {}, False, False),
        ({"transformer_engine": "2.13.0"}, {}, False, False),
        ({"transformer_engine": "2.12.0+abc123"}, {}, False, False),
        ({"transformer_engine": None}, {}, False, True),
        ({"transformer_engine": None}, {"versions": {"transformer_engine": "2.12.0"}}, True, True),
        ({"transformer_engine": "2.13.0"}, {"versions": {"transformer_engine": "2.12.0"}}, True, True),
        ({}, {"versions": {"transformer_engine": "2.13.0"}}, False, False),
        ({"transformer_engine": "2.13.0"}, {"same_libraries": False}, True, True),
    ],
)
def test_evidence_belongs_to_its_libraries(change, policy, pass_counts, failure_stands):
    here = {name: version for name, version in (THEN | change).items() if version}
    passed, failed = (replace(finished(convergence=status), versions=THEN) for status in ("pass", "fail"))
    assert gate(passed, here=here, **policy).verdict == ("pass" if pass_counts else "inconclusive")
    assert gate(failed, here=here, **policy).verdict == ("fail" if failure_stands else "inconclusive")


def of_two_recipes(errors=None, **statuses):
    """The statuses are those of the convergence stage, by subject."""
    subjects = ("bf16", "blockwise", "delayed")
    findings = [
        Finding(
            stage, "audit", name, Status(statuses.get(name, "pass") if stage == "convergence" else "pass"), "why", 0.8
        )
        for stage in STAGES
        for name in subjects
        if (stage, statuses.get(name)) != ("convergence", "absent")
    ]
    started = replace(STARTED, backends={"blockwise": "native", "delayed": "te"}, versions=THEN | {"triton": "3.5.0"})
    return started.concluded(Report(findings, list(errors or ()), error_subjects=errors or {}))


@pytest.mark.parametrize(
    ("failed", "library", "stands"),
    [
        (["blockwise"], "triton", True),
        (["blockwise"], "transformer_engine", True),
        (["blockwise", "delayed"], "transformer_engine", True),
        (["bf16"], "transformer_engine", True),
        (["delayed"], "transformer_engine", False),
        (["blockwise", "delayed"], "torch", False),
    ],
)
def test_an_upgrade_lifts_a_failure_only_if_all_that_failed_computed_with_that_library(failed, library, stands):
    failure = of_two_recipes(**dict.fromkeys(failed, "fail"))
    for flow in (failure, replace(failure, failing=[]))[: 3 - len(failed)]:
        assert (gate(flow, here=flow.versions | {library: "99"}).verdict == "fail") == stands


@pytest.mark.parametrize(
    ("flow", "verdict"),
    [
        (of_two_recipes(delayed="inconclusive"), "pass"),
        (of_two_recipes({"out of memory": ["delayed"]}, delayed="skipped"), "pass"),
        (replace(of_two_recipes(), emulated=["delayed"]), "pass"),
        (replace(of_two_recipes(), altered={"delayed": ["history"]}), "pass"),
        (replace(of_two_recipes(), fp8_share=0.1, fp8_shares={"blockwise": 0.8, "delayed": 0.1}), "pass"),
        (of_two_recipes(delayed="fail"), "fail"),
        (of_two_recipes(blockwise="inconclusive"), "inconclusive"),
        (of_two_recipes(blockwise="absent", delayed="skipped"), "inconclusive"),
        (of_two_recipes(bf16="inconclusive"), "inconclusive"),
        (of_two_recipes({"out of memory": ["blockwise"]}), "inconclusive"),
        (STARTED.concluded(Report([], ["the store is away"])), "inconclusive"),
    ],
)
def test_a_policy_that_names_recipes_is_met_by_their_results(flow, verdict):
    assert gate(flow).verdict != "pass"
    assert gate(flow, recipes=("blockwise",)).verdict == verdict


def test_evidence_for_one_folder_does_not_count_for_another():
    passed, failed = (replace(finished(convergence=status), folder="a") for status in ("pass", "fail"))
    for folder, verdicts in {"a": ["pass", "fail"], "b": ["inconclusive"] * 2, ".": ["inconclusive"] * 2}.items():
        reports = [judge({"r": flow}, RELEASE, subject="c", command="", folder=folder) for flow in (passed, failed)]
        assert [each.verdict for each in reports] == verdicts
    assert "there are flows for the folder a" in told(reports[0])


def test_a_waiver_lifts_one_failure_and_is_no_pass():
    failure = finished(convergence="fail")
    waived = replace(failure, waiver=Decision("a bad card", "ops", 0))
    assert gate(waived).verdict == gate(waived, stages=("conformance",)).verdict == "inconclusive"
    assert gate(finished(), waived).verdict == "pass"
    assert "ops waived it: a bad card" in told(gate(finished(), waived))
    assert gate(finished(), waived, failure).verdict == gate(finished(), waived, allow_waivers=False).verdict == "fail"


def test_approving_a_baseline_lifts_no_other_failure():
    approved = replace(finished(convergence="fail"), approval=Decision("a smaller model", "ops", 0))
    assert gate(finished(), replace(approved, failed=["approved_baseline"])).verdict == "pass"
    assert gate(finished(), replace(approved, failed=["approved_baseline", "parity"])).verdict == "fail"


def test_a_pass_that_left_out_an_open_flows_seeds_does_not_count():
    trial = {"trials": {"blockwise": "same"}, "looks": [3]}
    open_ = replace(finished(convergence="inconclusive"), seeds=[0, 1, 2], **trial)
    assert "pools them" in told(refused := gate(replace(finished(), seeds=[7, 8, 9], **trial), open_))
    assert refused.verdict == "inconclusive"
    assert gate(replace(finished(), seeds=[0, 1, 2, 7, 8, 9], **trial), open_).verdict == "pass"


def test_a_policy_file_changes_the_profiles_policy(tmp_path):
    file = tmp_path / "policy.yaml"
    file.write_text("profile: commit\nrecipes: [blockwise]\n")
    policy = load_policy(None, file, default="release")
    assert (policy.largest_margin, policy.recipes) == (0.5, ("blockwise",))
    for text, message in [
        ("allow_emulatd: true", "unknown key"),
        ("stages: []", "stages must"),
        ("profile: smoke", "asks"),
    ]:
        file.write_text(text)
        with pytest.raises(CannotJudge, match=message):
            load_policy("release", file, default="release")


def test_records_of_a_later_format_are_refused_by_name():
    assert Evidence.from_json(json.loads(json.dumps(finished().to_json()))) == finished()
    for kind in (Evidence, Report):
        with pytest.raises(CannotJudge, match="schema 2; upgrade"):
            kind.from_json({"schema": 2})


def test_an_arm_appears_whole_or_not_at_all(tmp_path):
    folder, request = tmp_path / "arm", Request("bf16", 0, 2)
    with ArmWriter(folder, request) as writer:
        writer(1, {"train/loss": 3.0})
    assert list(tmp_path.iterdir()) == []
    with ArmWriter(folder, request) as writer:
        writer(1, {"train/loss": 3.0})
        writer(2, {"train/loss": math.inf})
        writer.finish({}, [])
    assert math.isnan(read_arm(folder).final("train/loss"))
    (folder / "metrics.jsonl").write_text('{"step": 1, "train/loss": 3.0}\n')
    with pytest.raises(CannotJudge, match="1 of its 2 rows"):
        read_arm(folder)


@pytest.mark.parametrize(
    ("forks", "policy", "refusal"),
    [
        ([], {}, None),
        ([0.1, 0.2, 0.6], {}, None),
        ([0.1, 0.2, 0.6], {"design": "whole"}, "its parity design is forks, not whole"),
        ([], {"design": "forks"}, "its parity design is whole, not forks"),
        ([0.3, 0.45, 0.6], {}, "later than [0.1, 0.2, 0.6]"),
        ([0.3, 0.45, 0.6], {"latest_forks": (0.3, 0.5, 0.6)}, None),
    ],
)
def test_a_policy_can_ask_for_either_design_and_refuses_late_forks(forks, policy, refusal):
    report = gate(replace(finished(), forks=forks), **policy)
    assert report.verdict == ("inconclusive" if refusal else "pass")
    assert (refusal or "passed") in told(report)


def test_what_a_commit_accepts_unchecked_counts_only_if_the_policy_allows_it():
    places = {"places": {"blocks.0.attention": "FP8 in attention.py:41"}}
    accepted = Finding("conformance", "accepted", "delayed", Status.WARN, "accepted without a check", details=places)
    flow = Evidence(profile="smoke").concluded(Report([accepted]))
    refusals = [
        [
            each
            for each in shortfalls(flow, Policy(profile="smoke", largest_margin=1.0, allow_unjudged=allowed))
            if "accepted" in each
        ]
        for allowed in (False, True)
    ]
    assert "blocks.0.attention" in refusals[0][0]
    assert refusals[1] == []


def test_one_recipes_share_of_flops_does_not_stand_for_anothers():
    findings = [Finding(stage, "audit", "blockwise", Status.PASS, "why", 0.8) for stage in STAGES]
    findings += [Finding(stage, "other", "delayed", Status.PASS, "why") for stage in STAGES]
    flow = replace(STARTED, backends={"blockwise": "te", "delayed": "te"}).concluded(Report(findings))
    verdicts = [gate(flow, recipes=(name,), binding=("least_fp8_share",)).verdict for name in flow.backends]
    assert verdicts == ["pass", "inconclusive"]
