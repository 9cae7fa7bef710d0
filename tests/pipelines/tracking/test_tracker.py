"""What stores differ in: the length of a tag, the name of an experiment, and an experiment that was deleted."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fp8gate.pipelines.tracking import history, long_tags
from fp8gate.pipelines.tracking import tracker as tracking
from fp8gate.validation.errors import CannotJudge
from fp8gate.validation.findings import Finding, Report, Status
from fp8gate.validation.gate.evidence import Evidence

TEXTS = st.builds(lambda text, copies: text * copies, st.text(max_size=5), st.integers(0, 3000))


@pytest.fixture(scope="module")
def store(new_project):
    with new_project().here():
        yield tracking.open_client()


@given(TEXTS, TEXTS)
def test_any_value_comes_back_from_tags_that_every_store_keeps(earlier, text):
    tags = {}
    for value in (earlier, text):
        tags |= long_tags.split("key", json.dumps({"text": value}, ensure_ascii=False))
    assert max(len(part.encode()) for part in tags.values()) <= 5000
    assert long_tags.read("key", tags) == {"text": text}


def test_long_evidence_and_a_long_waiver_come_back_whole(store):
    seeds = list(range(10**15, 10**15 + 600))
    tracker = tracking.Tracker(Evidence(profile="smoke", seeds=seeds), {})
    tracker.finish(Report([Finding("convergence", "parity", "blockwise", Status.FAIL, "é" * 600)]))
    history.decide(history.read_flow(tracker.run_id), "waiver", "\1" * 2000, "someone")
    stored = history.read_flow(tracker.run_id).evidence
    assert (stored.seeds, stored.verdict, stored.waiver.reason) == (seeds, "fail", "\1" * 2000)


def test_a_deleted_experiment_names_its_cure(store):
    store.delete_experiment(experiment := tracking.experiment_id(store))
    with pytest.raises(CannotJudge, match=f"mlflow experiments restore -x {experiment}"):
        tracking.Tracker(Evidence(profile="smoke"), {})
    store.restore_experiment(experiment)
    assert tracking.Tracker(Evidence(profile="smoke"), {}).experiment == experiment


@pytest.mark.parametrize(("uri", "name"), [("databricks://team", "/Shared/fp8gate"), ("sqlite:///a.db", "fp8gate")])
def test_databricks_gets_a_path_as_the_experiments_name(monkeypatch, uri, name):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", uri)
    assert tracking.experiment_name() == name
