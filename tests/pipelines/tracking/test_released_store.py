"""A store that commit 6431b49 wrote gives the answers that it gave then. `released_store/remake.py` makes it again."""

import json
import lzma
import runpy
import sqlite3
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import pytest

from fp8gate.pipelines.reuse import fingerprints
from fp8gate.pipelines.settings import load_config
from fp8gate.pipelines.tracking import earlier_flows, history
from fp8gate.stages.training.data.sources import open_source
from fp8gate.stages.training.setup import Setup

FOLDER = Path(__file__).parent / "released_store"
REMAKE = runpy.run_path(str(FOLDER / "remake.py"))


@pytest.fixture(scope="module")
def released(new_project):
    project = new_project()
    text = lzma.decompress((FOLDER / "store.json.xz").read_bytes()).decode()
    store = json.loads(text.replace(REMAKE["PLACE"], str(project.folder)))
    assert {name: REMAKE["commit"](project.repo, files) for name, files in store["files"].items()} == store["commits"]
    for name, content in store["artifacts"].items():
        (project.home / name).parent.mkdir(parents=True)
        (project.home / name).write_text(content)
    with closing(sqlite3.connect(project.home / "mlflow.db")) as database:
        database.executescript(store["database"])
    project.policy.write_text(REMAKE["POLICY"])
    with project.here():
        yield project, store


def answer(project, *words):
    project.main(*words, "--json", project.report)
    return json.loads(project.report.read_text())


@pytest.mark.parametrize(
    ("name", "verdict"), [("healthy", "pass"), ("wrong dgrad", "fail"), ("worse baseline", "inconclusive")]
)
def test_the_gate(released, name, verdict):
    project, store = released
    now, then = (
        answer(project, "gate", "--commit", store["commits"][name], "--policy", project.policy),
        store["gate"][name],
    )
    assert now["verdict"] == verdict
    assert {key: now[key] for key in then} == then


def test_diff(released):
    project, store = released
    now = answer(project, "diff", store["commits"]["healthy"], store["commits"]["worse baseline"])
    assert store["diff"]["checks"]
    assert {key: now[key] for key in store["diff"]} == store["diff"]


def test_the_approved_baseline_is_found_for_the_same_settings_and_gives_the_same_gap(released):
    project, store = released
    run = store["runs"]["worse baseline"]
    report, config = json.loads(history.read_report(run)), load_config([], project.repo / "fp8gate.yaml")
    setup = replace(Setup(**report["setup"]), data_digest=open_source(config).digest)
    flow = replace(history.read_flow(run).evidence, workload=fingerprints.of_workload(config, setup), folder=".")
    (now,) = earlier_flows.judge_baseline(flow, run, project.repo)
    (then,) = (each for each in report["findings"] if each["check"] == "approved_baseline")
    assert (now.status, now.value, now.message) == ("fail", pytest.approx(then["value"]), then["message"])
