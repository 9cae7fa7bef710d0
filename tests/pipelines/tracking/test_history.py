"""Flows recorded in a real MLflow store, without training: what later flows and commands make of them."""

import json
import shutil
from dataclasses import replace
from importlib import metadata
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fp8gate.pipelines import publish
from fp8gate.pipelines.reuse import kept_results
from fp8gate.pipelines.runtime import git
from fp8gate.pipelines.runtime.home import first_start, new_log
from fp8gate.pipelines.tracking import earlier_flows, history, outbox
from fp8gate.pipelines.tracking import tracker as tracking
from fp8gate.validation.arms import ArmWriter, Request, read_arm
from fp8gate.validation.credentials import redact, scrubbed
from fp8gate.validation.errors import CannotJudge
from fp8gate.validation.findings import Finding, Report, Status
from fp8gate.validation.gate.evidence import Evidence

GOOD, WORSE = [2.0, 2.1, 1.9], [2.2, 2.31, 2.09]


@pytest.fixture(scope="module")
def empty_store(new_project):
    with (project := new_project()).here():
        tracking.open_client()
    return project.home / "mlflow.db"


@pytest.fixture
def project(new_project, empty_store):
    project = new_project()
    project.policy.write_text("profile: smoke\nstages: [convergence]\nleast_steps: 0\nleast_pairs: 0\n")
    project.commit("one")
    project.home.mkdir()
    shutil.copy(empty_store, project.home)
    with project.here():
        yield project


def evidence(project, commit="HEAD", **fields):
    revision = git.resolve(project.repo, commit)
    usual = {"dirty": False, "attested": True, "margin": 1.0, "workload": "w", "fingerprint": "f", "seeds": [0, 1, 2]}
    return Evidence(profile="smoke", commit=revision.commit, tree=revision.tree, **usual | fields)


def report_of(status="pass", check="parity"):
    return Report([Finding("convergence", check, "blockwise", Status(status), "because", 0.5)])


def record(project, status="pass", check="parity", **fields):
    tracker = tracking.Tracker(evidence(project, **fields), {})
    tracker.finish(report_of(status, check))
    return tracker.run_id


def gate(project):
    return project.gate("--policy", project.policy)


def test_a_failure_outlasts_an_empty_commit_and_its_deletion_but_not_a_waiver(project, capsys):
    failed = record(project, "fail")
    project.commit()
    passed = record(project)
    tracking.open_client().delete_run(failed)
    assert gate(project) == 1
    for wrong in ([passed, "--reason=x"], [failed, "--reason= "], [failed], ["HEAD", "--reason=x"], [failed, passed]):
        assert project.main("waive", *wrong) == 2
    assert gate(project) == 1
    assert project.main("waive", failed, "--by=ops", "--reason=-=<b>'bad\" card\x1b, see https://me:pw@wiki/1") == 0
    assert project.main("waive", failed, "--reason=another story") == 2
    capsys.readouterr()
    assert gate(project) == 0
    assert "ops waived it: -=<b>'bad\" card?, see https://***@wiki/1" in capsys.readouterr().out


def test_a_pass_survives_a_squash_merge_but_not_an_upgrade(project, tmp_path, monkeypatch):
    def install(version):
        folder = tmp_path / version / f"transformer_engine-{version}.dist-info"
        folder.mkdir(parents=True)
        (folder / "METADATA").write_text(f"Name: transformer_engine\nVersion: {version}\n")
        monkeypatch.syspath_prepend(folder.parent)

    install("2.12.0")
    project.git("checkout", "-q", "-b", "topic")
    project.commit("two")
    project.commit("three")
    versions = {"transformer_engine": "2.12.0", "torch": metadata.version("torch"), "fp8gate": "0.0.1"}
    record(project, versions=versions, backends={"blockwise": "te"})
    project.git("checkout", "-q", "main")
    assert gate(project) == 3
    project.git("merge", "-q", "--squash", "topic")
    project.commit()
    assert gate(project) == 0
    install("2.13.0")
    assert gate(project) == 3


@pytest.mark.parametrize(
    ("policy", "flow", "status", "cure"),
    [
        ("", None, "pass", ""),
        ("largest_margin: 0.1\nleast_pairs: 4", None, "pass", " parity.margin=0.1 'parity.looks=[4,8,16]'"),
        ("stages: [convergence]", {"steps": 40, "pairs": 3}, "pass", " train.steps=150"),
        ("", {"steps": 150, "pairs": 3}, "pass", " 'stages=[conformance,convergence,stability,throughput]'"),
        ("stages: [convergence]", {"steps": 150, "pairs": 3}, "inconclusive", " 'parity.seeds=[3,4,5]'"),
    ],
)
def test_the_gate_names_the_command_that_would_satisfy_it(project, capsys, policy, flow, status, cure):
    project.policy.write_text(f"profile: smoke\n{policy}")
    if flow:
        record(project, status, **flow)
    assert gate(project) == 3
    assert f"supply one with: fp8gate run profile=smoke{cure} --commit" in capsys.readouterr().out


def test_a_baseline_is_held_to_the_first_pass_until_another_is_approved(project):
    def judged(losses, **fields):
        found = earlier_flows.judge_baseline(evidence(project, baseline_losses=losses, **fields), "id", project.repo)
        return [each.status for each in found]

    first = project.git("rev-parse", "HEAD")
    record(project, baseline_losses=[1.0, 1.1, 0.9], dirty=True)
    assert judged(GOOD) == []
    record(project, baseline_losses=GOOD)
    project.commit("a little worse")
    record(project, baseline_losses=[1.008 * each for each in GOOD])
    project.commit("and again")
    assert judged([1.016 * each for each in GOOD]) == ["fail"], "small losses do not add up unseen"
    assert judged(WORSE, workload="another") == []
    record(project, "fail", "approved_baseline", baseline_losses=WORSE)
    assert gate(project) == 1
    assert project.main("approve", "HEAD", "--reason=fewer experts") == 0
    assert (judged(WORSE), gate(project)) == (["pass"], 3)
    assert judged(WORSE, workload="another") == ["warn"]
    assert judged(WORSE, commit=first) == ["fail"], "the approval came after that commit"


@pytest.mark.parametrize("fields", [{"dirty": True, "baseline_losses": GOOD}, {}], ids=["dirty", "untrained"])
def test_only_a_clean_flows_baseline_can_be_approved(project, fields):
    assert project.main("approve", record(project, **fields), "--reason=x") == 2


def test_a_verdict_is_repeated_only_for_the_same_tree_and_fingerprint(project, tmp_path):
    tracking.Tracker(evidence(project), {}).finish(Report([], ["a crash"]))
    tracking.Tracker(evidence(project), {})
    record(project, dirty=True)
    assert earlier_flows.earlier_verdict(evidence(project)) is None
    failed = record(project, "fail")
    project.commit()
    assert earlier_flows.earlier_verdict(evidence(project)).verdict == "fail"
    assert earlier_flows.earlier_verdict(evidence(project, fingerprint="upgraded")) is None
    assert earlier_flows.earlier_verdict(evidence(project, dirty=True)) is None
    project.main("waive", failed, "--reason=x")
    assert earlier_flows.earlier_verdict(evidence(project)), "judged again, it would be a new failure without a waiver"
    project.main("approve", record(project, "fail", "approved_baseline", baseline_losses=GOOD), "--reason=x")
    assert earlier_flows.earlier_verdict(evidence(project)) is None


def break_down(monkeypatch, tracker, method):
    def refuse(*arguments, **keywords):
        raise ConnectionError("gone")

    monkeypatch.setattr(tracker.client, method, refuse)


@pytest.mark.parametrize("method", ["log_batch", "log_dict", "update_run", "set_terminated"])
def test_cut_off_while_it_is_recorded_a_pass_does_not_count_and_a_failure_does(project, monkeypatch, method):
    for status, code in (("pass", 3), ("fail", 1)):
        tracker = tracking.Tracker(evidence(project), {})
        break_down(monkeypatch, tracker, method)
        with pytest.raises(tracking.StoreAway):
            tracker.finish(report_of(status))
        assert gate(project) == code
    record(project)
    assert (outbox.waiting(), gate(project)) == ([], 1)


def test_what_mlflow_missed_of_an_arm_is_sent_once_at_the_end(project, tmp_path):
    request, tracker = Request("bf16", 0, 3), tracking.Tracker(evidence(project), {})
    rows = [(step, {"train/loss": 1 / step}) for step in (1, 2, 3)]
    with ArmWriter(tmp_path / "arm", request) as writer:
        for row in rows:
            writer(*row)
        writer.finish({}, [])
    tracker.log_rows(request, rows[:1])
    with pytest.MonkeyPatch.context() as patch:
        break_down(patch, tracker, "log_batch")
        tracker.log_rows(request, rows[1:2])
        tracker.log_arm(read_arm(tmp_path / "arm"))
    tracker.finish(report_of())
    (child,) = tracker.client.search_runs([tracker.experiment], f"tags.mlflow.parentRunId = '{tracker.run_id}'")
    assert child.info.status == "FINISHED"
    assert sorted(each.step for each in tracker.client.get_metric_history(child.info.run_id, "train/loss")) == [1, 2, 3]


def test_only_an_outage_is_tried_again(monkeypatch):
    monkeypatch.setattr(tracking, "RETRY_SECONDS", (0, 0))
    for error, retries in ((ConnectionError("gone"), 2), (PermissionError("no"), 0)):
        notes = []

        def action(error=error):
            with tracking.reaching_mlflow():
                raise error

        with pytest.raises(CannotJudge):
            tracking.patiently(action, notes.append)
        assert len(notes) == retries


def test_the_largest_evidence_comes_back_whole(project):
    seeds = list(range(1000))
    tracker = tracking.Tracker(evidence(project, seeds=seeds), {})
    tracker.evidence = replace(tracker.evidence, baseline_losses=[1.2345678] * 32)
    tracker.finish(Report([Finding("convergence", "parity", "x", Status.FAIL, '"é\udcff' * 900)]))
    assert history.read_flow(tracker.run_id).evidence.seeds == seeds


@pytest.mark.parametrize("broken", [None, "render_html", "attach"])
def test_a_report_that_cannot_be_published_costs_no_other(project, monkeypatch, broken):
    def crash(*arguments):
        raise ValueError("at https://me:pw@host/x")

    tracker, notes, attached = tracking.Tracker(evidence(project), {}), [], []
    tracker.finish(report := report_of("fail"))
    session = SimpleNamespace(
        home=project.home, tracker=tracker, usual_arms=[], meter=SimpleNamespace(say=notes.append)
    )
    monkeypatch.setattr(publish, "_gemm_errors", lambda session: [])
    monkeypatch.setattr(publish, "attach", lambda outcome: attached.append(publish.render_markdown(outcome)))
    if broken:
        monkeypatch.setattr(publish, broken, crash)
    folder = publish.publish(report, session, tracker)
    written = {"junit.xml", "summary.md"} | ({"report.html"} if broken != "render_html" else set())
    assert {file.name for file in folder.iterdir()} == written
    assert written <= {each.path for each in tracker.client.list_artifacts(tracker.run_id)}
    assert attached == [(folder / "summary.md").read_text()] * (broken != "attach")
    assert [note.endswith("at https://***@host/x") for note in notes] == [True] * bool(broken)


@pytest.mark.parametrize("text", ["", '{"schema": 1, "res', "[]", '{"schema": 2, "result": [1]}', '{"schema": 1}'])
def test_a_kept_result_that_cannot_be_read_is_as_good_as_none(tmp_path, text):
    kept_results.keep(tmp_path, "key", [1.5])
    file = tmp_path / "results" / "key.json"
    assert json.loads(file.read_text()) == {"schema": 1, "result": [1.5]}
    assert kept_results.recall(tmp_path, "key") == [1.5]
    file.write_text(text)
    assert kept_results.recall(tmp_path, "key") is None


def test_a_database_is_set_aside_only_if_its_first_start_was_cut_short(tmp_path):
    def start(text, *, cut_short):
        with first_start(database):
            with database.open("a") as file:
                file.write(text)
            if cut_short:
                raise KeyboardInterrupt

    database = tmp_path / "store.db"
    with pytest.raises(KeyboardInterrupt):
        start("half ", cut_short=True)
    start("whole ", cut_short=False)
    with pytest.raises(KeyboardInterrupt):
        start("used ", cut_short=True)
    start("again", cut_short=False)
    assert (database.read_text(), (tmp_path / "damaged-store.db").read_text()) == ("whole used again", "half ")


@given(
    st.sampled_from(
        [
            "postgresql://me:{}@db:5432/runs",
            "see 'https://:{}@host/x'",
            "https://host/a.parquet?X-Amz-Signature={}&b=1",
            "mssql://db/runs?driver=x;PWD={}",
        ]
    ),
    st.text("ab1:/@%+=#?", max_size=8),
)
def test_no_password_survives_redaction(template, tail):
    assert "SECRET" not in redact(template.format(f"SECRET{tail}SECRET"))


def test_addresses_without_credentials_are_left_alone_and_logs_are_scrubbed(project):
    harmless = "http://127.0.0.1:5000/api?run=1 by me@example.invalid, https://host:443/@scope/x"
    with scrubbed(new_log()) as log:
        log.write_bytes(b"\xff cannot reach https://token@host\n" + harmless.encode())
    assert log.read_text() == f"\ufffd cannot reach https://***@host\n{harmless}"
    assert log.stat().st_mode & 0o077 == 0
