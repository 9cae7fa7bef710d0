import json
import subprocess

import pytest

from fp8gate.pipelines.cli import main
from fp8gate.pipelines.runtime import git
from fp8gate.pipelines.tracking import history
from fp8gate.pipelines.tracking import tracker as tracking
from fp8gate.validation.atomic_files import write_json
from fp8gate.validation.findings import Finding, Report, Status
from fp8gate.validation.gate.evidence import Evidence

SUBJECT = "-=<b>\"quoted\" | 'subject'"


def flow(gap=0.1, torch="2.11", error=0.03, data="corpus", audited=True):
    status = Status.PASS if gap < 1 else Status.FAIL
    findings = [Finding("convergence", "parity", "blockwise", status, "gap", gap, 1.0)]
    findings += [Finding("convergence", "audit", "blockwise", Status.PASS, "in FP8")] * audited
    extra = {
        "config": {"recipes": ["blockwise"], "recipe": {"mxfp8": {"amax_floor": gap}}, "data": {"path": data}},
        "setup": {"versions": {"torch": torch}},
        "layer_errors": {"blockwise": {"steady": 0.04, "[red]moved": error}},
    }
    return Report(findings, [], extra)


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("FP8GATE_HOME", str(tmp_path / "home"))
    monkeypatch.delenv("MLFLOW_TRACKING_URI", raising=False)


def diff(tmp_path, a, b):
    write_json(tmp_path / "a.json", a.to_json())
    write_json(tmp_path / "b.json", b.to_json())
    return main(["diff", "a.json", "b.json", "--json", "out.json"]), json.loads((tmp_path / "out.json").read_text())


def test_an_upgrade_that_hurts(tmp_path, capsys):
    code, result = diff(tmp_path, flow(), flow(gap=1.6, torch="2.13", error=0.4))
    assert (code, result["verdict"]) == (1, "fail")
    assert result["settings"] == [{"key": "setup.versions.torch", "a": "2.11", "b": "2.13"}]
    assert result["layers"]["blockwise"][0] == {"key": "[red]moved", "a": 0.03, "b": 0.4}
    shown = " ".join(capsys.readouterr().out.split())
    assert "blockwise convergence/parity 0.1 pass 1.6 fail +1.5" in shown
    assert "blockwise [red]moved 0.03 0.4 +0.37" in shown
    assert "steady" not in shown


def test_a_check_that_stopped_being_made_is_shown(tmp_path, capsys):
    assert diff(tmp_path, flow(), flow(audited=False))[0] == 0
    assert "convergence/audit pass not run" in " ".join(capsys.readouterr().out.split())


def test_no_credential_is_shown(tmp_path, capsys):
    _, result = diff(tmp_path, flow(), flow(data="s3://me:hunter2@bucket/data"))
    assert result["settings"][0]["b"] == "s3://***@bucket/data"
    assert "hunter2" not in capsys.readouterr().out


@pytest.mark.parametrize("text", ["", "[]", "3", '{"schema": 1, "findings": [], "errors": ["it did not finish"]}'])
def test_a_file_that_is_no_flow_is_refused(tmp_path, capsys, text):
    (tmp_path / "a.json").write_text(text)
    assert main(["diff", "a.json", "a.json"]) == 2
    assert "a.json is not the report of a finished" in capsys.readouterr().err


@pytest.mark.parametrize(("name", "cause"), [("a.json", "no file"), ("0" * 32, "holds no runs"), ("v1", "or a commit")])
def test_a_name_that_is_nothing_is_refused(capsys, name, cause):
    assert main(["diff", name, name]) == 2
    assert cause in capsys.readouterr().err


def test_flows_are_found_by_commit_and_by_run_id_and_make_a_trend(tmp_path, capsys):
    as_author = ["git", "-c", "user.name=a", "-c", "user.email=a@example.com"]
    subprocess.run([*as_author, "init", "-q", "-b", "try/<fp8>"], check=True)
    subprocess.run([*as_author, "commit", "-q", "--allow-empty", "-m", SUBJECT], check=True)
    head = git.working_tree(tmp_path)
    assert (head.subject, head.branch) == (SUBJECT, "try/<fp8>")
    assert git.resolve(tmp_path, head.commit).branch is None

    def record(report, profile="smoke", dirty=False):
        evidence = Evidence(
            profile=profile, commit=head.commit, tree=head.tree, dirty=dirty, backends={"blockwise": "te"}
        )
        tracker = tracking.Tracker(evidence, {})
        if report:
            tracker.finish(report)
        return tracker

    first, _, _ = record(flow(gap=0.2)), record(flow(gap=0.7), profile="commit"), record(flow(gap=1.5))
    unfinished, dirty = record(None), record(flow(gap=0.3), dirty=True)
    assert main(["diff", first.run_id, "HEAD"]) == 1
    assert "0.2 pass 1.5 fail" in " ".join(capsys.readouterr().out.split())
    assert main(["diff", first.run_id, "HEAD", "--profile", "commit"]) == 0
    assert main(["diff", first.run_id, "HEAD", "--profile", "release"]) == 2
    assert main(["diff", first.run_id, unfinished.run_id]) == 2
    assert first.client.get_run(first.run_id).info.run_name == f"PASS smoke {head.commit[:10]}"
    trend = [(each.verdict, each.gaps["blockwise"], each.dirty) for each in history.trend(dirty.run_id)]
    assert trend == [("pass", 0.2, False), ("fail", 1.5, False), ("pass", 0.3, True)]
