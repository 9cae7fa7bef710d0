"""Flows on made-up arms: those without evidence, the change since an ancestor, and what MLflow then shows."""

import os
import re
import signal
import socket
import time
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from fp8gate.pipelines import preparation
from fp8gate.pipelines.tracking import history, results_table
from fp8gate.pipelines.tracking import tracker as tracking
from fp8gate.validation.arms import ArmWriter
from fp8gate.validation.findings import Finding, Report, Status
from fp8gate.validation.report import Outcome

from .conftest import free_port
from .test_flow_wiring import SETTINGS, MadeUpWorkers

LAYERS = [f"blocks.{block}.{name}" for block in range(2) for name in ("attention.qkv", "mlp.up", "mlp.down")]
FAULTY = "blocks.1.mlp.up"
SPEEDUPS = {"delayed": 1.18, "rowwise": 1.31}
POLICY = "profile: smoke\nstages: [convergence]\nleast_steps: 40\nleast_probes: 2\n"


class ProbedWorkers(MadeUpWorkers):
    """Every commit has the same data. `gap` and the `errors` by layer are those of rowwise."""

    def __init__(self, gap=0.05, errors=()):
        super().__init__()
        self.gap, self.errors = gap, dict(errors)

    def survey(self, config):
        setup = super().survey(config)
        return type(setup)(**vars(setup) | {"data_digest": "the same", "emulated": ()})

    def call(self, advance, function, config, *arguments):
        if len(arguments) > 1 and getattr(arguments[1], "name", None) == "throughput":
            speeds = {name: (each, {"lower": each - 0.02, "upper": each + 0.02}) for name, each in SPEEDUPS.items()}
            return [
                Finding("throughput", "speed", name, Status.PASS, "made up", value, details=details)
                for name, (value, details) in speeds.items()
            ]
        return super().call(advance, function, config, *arguments)

    def write_arm(self, config, job, folder):
        request = job.request
        name, noise = request.precision, np.random.default_rng([request.seed, len(request.precision)])
        gap = {"bf16": 0, "rowwise": self.gap}.get(name, 0.12) + (name != "bf16") * noise.normal(0, 0.01)
        losses = (2 + 3 * 0.85 ** np.arange(request.steps + 1) + 0.01 * request.seed) * np.exp(gap / 100)
        errors = dict.fromkeys(LAYERS, 0.04) | {LAYERS[0]: 0.05} | (self.errors if name == "rowwise" else {})
        with ArmWriter(folder, request) as writer:
            for step in range(1, request.steps + 1):
                writer(step, {"train/loss": losses[step], "train/gradient_norm": 1.0})
            for step in (0, request.steps):
                writer(step, dict.fromkeys(("held_out/loss", "held_out/loss_in_bf16"), losses[step]))
            for layer, error in errors.items() if name != "bf16" else ():
                ranges = {f"layers/{layer}/input/{kind}": 0.0 for kind in ("saturation", "underflow")}
                writer(request.steps, {f"layers/{layer}/wgrad/error": error * noise.uniform(0.97, 1.03)} | ranges)
            audit = [Finding("convergence", "audit", name, Status.PASS, "made up", 0.9)] * (name != "bf16")
            clock = [(0, time.time() - 80), (request.steps, time.time())]
            writer.finish({"seconds": 80.0, "bf16_steps": 1, "fp8_share": 0.9, "clock": clock}, audit)


def flow(project, workers, *overrides, **options):
    from fp8gate.pipelines.flow import validate
    from fp8gate.pipelines.prefect_records import NotPassed

    with project.here(), pytest.MonkeyPatch.context() as patch:
        patch.setattr(preparation, "open_workers", lambda *_: workers)
        try:
            return validate([*SETTINGS, *overrides], **options)
        except NotPassed as refusal:
            return refusal.report


def changes(report):
    return {each.subject: each for each in report.findings if each.check == "change"}


def rows(project):
    with project.here():
        client = tracking.open_client()
        return client.search_runs([tracking.experiment_id(client, results_table.experiment_name())])


@pytest.fixture(scope="module")
def three(new_project, prefect_client):
    """Three commits. The second makes one layer of rowwise worse, and the third changes nothing."""
    project, commits, reports = new_project(), [], []
    for subject, workers in (
        ("Add rotary embeddings", ProbedWorkers()),
        ("Drop the MLP's input norm", ProbedWorkers(0.4, {FAULTY: 0.19})),
        ("Put the norm back", ProbedWorkers()),
    ):
        commits.append(project.commit(message=subject, notes=subject))
        reports.append(flow(project, workers))
    return SimpleNamespace(project=project, commits=commits, reports=reports)


def test_a_rise_under_the_margin_names_its_layer_at_the_top_of_the_summary(three):
    first, worse, mended = three.reports
    assert (changes(first), worse.verdict) == ({}, "pass")
    assert {name: each.status for name, each in changes(worse).items()} == {"delayed": "pass", "rowwise": "warn"}
    assert changes(worse)["rowwise"].value == pytest.approx(0.35)
    assert {(each.status, each.details["commit"]) for each in changes(mended).values()} == {("pass", three.commits[1])}
    verdict, _, change, culprit = Path(worse.extra["reports"], "summary.md").read_text().split("\n\n")[:4]
    assert verdict == "## fp8gate: PASS"
    assert change.startswith(
        f"**Change:** `rowwise: worse than at commit {three.commits[0][:10]}: the error of {FAULTY}"
    )
    assert culprit == f"**Culprit:** `{FAULTY} wgrad` in `rowwise`"


def test_the_table_has_a_row_for_each_commit_and_recipe_in_an_experiment_of_its_own(three):
    table = {(each.data.params["commit"], each.data.params["recipe"]): each.data for each in rows(three.project)}
    assert len(rows(three.project)) == len(table) == 6
    row = table[three.commits[1], "rowwise"]
    gap = next(each for each in three.reports[1].findings if (each.subject, each.check) == ("rowwise", "parity"))
    expected = {"gap": gap.value, "gap_upper": gap.details["upper"], "speedup": 1.31, "fp8_share": 0.9}
    assert {key: row.metrics[key] for key in expected} == pytest.approx(expected, abs=0.001)
    assert (row.tags["verdict"], row.tags["worst_layer"]) == ("PASS", FAULTY)
    with three.project.here():
        client = tracking.open_client()
        own = client.search_runs([tracking.experiment_id(client)])
    assert len(own) == sum(1 + len(each.extra["arms"]) for each in three.reports)


def test_a_flows_run_has_its_summary_and_dataset_and_its_arms_their_own_times(three):
    with three.project.here():
        client = tracking.open_client()
    run = client.get_run(three.reports[0].extra["mlflow_run"])
    assert run.data.tags["mlflow.note.content"].startswith("## fp8gate: PASS")
    assert [each.dataset.digest for each in run.inputs.dataset_inputs] == ["the same"]
    arm = client.search_runs([run.info.experiment_id], f"tags.mlflow.parentRunId = '{run.info.run_id}'")[0].info
    for name in ("train/loss", "curves/train_loss"):
        stamps = sorted(each.timestamp for each in client.get_metric_history(arm.run_id, name))
        assert np.diff([arm.start_time, *stamps]) == pytest.approx([2000] * 40, abs=50)
        assert stamps[-1] == pytest.approx(arm.end_time, abs=2)


def test_a_flow_without_evidence_shares_the_cache_and_nothing_else(new_project, prefect_client, monkeypatch, capsys):
    monkeypatch.setenv("FP8GATE_EXPERIMENT", "our team")
    project = new_project()
    project.commit()
    project.policy.write_text(POLICY)
    failed = flow(project, ProbedWorkers(4), "stages=[convergence]", no_evidence=True)
    tried = flow(project, workers := ProbedWorkers(), "stages=[convergence]", "parity.seeds=[5,1,2]", no_evidence=True)
    assert (failed.verdict, tried.verdict, project.gate("--policy", project.policy)) == ("fail", "pass", 3)
    assert tried.extra["command"].endswith("--no-evidence")
    for command, report in (("approve", tried), ("waive", failed)):
        assert project.main(command, report.extra["mlflow_run"], "--reason", "why not") == 2
        assert "holds evidence" in capsys.readouterr().err
    with project.here():
        assert list(history.flows({})) == []

    real = flow(project, workers, "stages=[convergence]", once=True)
    assert "repeated" not in real.extra
    assert {each["seed"]: each["reused"] for each in real.extra["arms"]} == {0: False, 1: True, 2: True}
    assert project.gate("--policy", project.policy) == 0
    flow(project, workers, "stages=[convergence]")
    verdicts = sorted(each.data.tags["verdict"] for each in rows(project) if each.data.params["recipe"] == "rowwise")
    assert verdicts == ["FAIL (no evidence)", "PASS", "PASS (no evidence)"]
    with project.here():
        assert {"our team", "our team results"} < {each.name for each in tracking.open_client().search_experiments()}


def seeds_of(report):
    return sorted({each["seed"] for each in report.extra["arms"]})


def test_seeds_that_were_tried_without_evidence_cannot_be_picked_from(new_project, prefect_client):
    project, workers, only = new_project(), ProbedWorkers(), "stages=[convergence]"
    project.commit()
    flow(project, workers, only, "parity.seeds=[10,11,12,13,14]", "parity.looks=[5]", no_evidence=True)
    picked = [flow(project, workers, only, "parity.seeds=[10,12,14]") for _ in range(2)]
    assert [seeds_of(each) for each in picked] == [[10, 11, 12, 13, 14]] * 2


@pytest.mark.parametrize("seeds", [[0, 1, 2], [20, 21, 22]], ids=["the default ones", "new ones"])
def test_seeds_that_were_not_picked_are_judged_alone(new_project, prefect_client, seeds):
    project, workers, only = new_project(), ProbedWorkers(), "stages=[convergence]"
    project.commit()
    flow(project, workers, only, "parity.seeds=[1,2,7]", no_evidence=True)
    assert seeds_of(flow(project, workers, only, f"parity.seeds={seeds}")) == seeds


def test_an_ancestor_that_was_judged_before_it_was_squashed_is_the_one_compared_with(new_project, prefect_client):
    project, worse = new_project(), ProbedWorkers(0.4, {FAULTY: 0.19})
    project.commit(notes="first")
    flow(project, ProbedWorkers())
    project.commit(notes="worse")
    assert changes(flow(project, worse))["rowwise"].status == "warn"
    project.git("commit", "--amend", "-m", "Squashed")
    squashed = project.git("rev-parse", "HEAD").strip()
    project.commit(notes="harmless")
    change = changes(flow(project, worse))["rowwise"]
    assert (change.status, change.details["commit"]) == ("pass", squashed)


def test_of_an_ancestors_flows_the_one_with_the_same_settings_is_compared_with(new_project, prefect_client):
    project, usual = new_project(), ProbedWorkers(0.4)
    project.commit(notes="first")
    own = flow(project, usual).extra["mlflow_run"]
    flow(project, ProbedWorkers(0.05), "layers.exclude=[blocks.1.*]")
    project.commit(notes="harmless")
    change = changes(flow(project, usual))["rowwise"]
    assert (change.status, change.details["run"]) == ("pass", own)
    change = changes(flow(project, ProbedWorkers(0.7), "recipe.rowwise.amax_floor=0.1"))["rowwise"]
    assert change.status == "warn"
    assert change.message.endswith("other settings: recipe")


def test_a_commit_whose_gap_is_not_finite_is_not_shown_as_no_worse(new_project, prefect_client):
    project = new_project()
    project.commit(notes="first")
    flow(project, ProbedWorkers())
    commit = project.commit(notes="diverges")
    assert changes(flow(project, ProbedWorkers(np.inf)))["rowwise"].status == "warn"
    row = next(each.data for each in rows(project) if each.info.run_name == f"{commit[:10]} rowwise")
    assert (row.tags["verdict"], row.tags["change"][:5]) == ("FAIL", "WORSE")


@pytest.mark.parametrize(("upper", "shown"), [(0.9, "no worse"), (1.1, "unclear")])
def test_bounds_that_allow_a_rise_by_the_margin_are_not_shown_as_no_worse(upper, shown):
    change = Finding("convergence", "change", "rowwise", Status.PASS, "", details={"lower": -0.1, "upper": upper})
    report = Report([change], extra={"config": {"recipes": ["rowwise"], "parity": {"margin": 1.0}}})
    assert results_table._tags(Outcome(report), "rowwise")["change"] == shown


def test_each_folder_has_its_own_rows(new_project, prefect_client):
    project = new_project()
    for folder in ("a", "b"):
        (project.repo / folder).mkdir()
        (project.repo / folder / "notes").write_text(folder)
    project.commit()
    for folder in ("a", "b", "b"):
        flow(project, ProbedWorkers(), repo=folder)
    assert sorted(each.data.params.get("folder") or "" for each in rows(project)) == ["a", "a", "b", "b"]


@pytest.mark.slow
def test_in_a_browser_the_table_shows_the_best_recipe_the_worse_commit_and_its_layer(three, page):
    """FP8GATE_SCREENSHOTS names a folder for the pictures."""

    def shoot(name):
        if folder := os.environ.get("FP8GATE_SCREENSHOTS"):
            page.wait_for_timeout(3000)
            page.screenshot(path=Path(folder, f"{name}.png"))

    def listening():
        with suppress(OSError), socket.create_connection(("127.0.0.1", port)):
            return True

    def cell(row, column):
        return page.locator(f'[row-index="{row}"] [col-id="{column}"]').first

    server = three.project.spawn("ui", "--port", port := free_port())
    try:
        address = re.search(r"http://\S+", server.stdout.readline())[0]
        three.project.wait_for(listening)
        page.set_viewport_size({"width": 1800, "height": 600})
        page.goto(address)
        page.locator('[data-component-id="mlflow.assistant.chat_panel.close"]').click()
        worse = page.locator("[row-index]", has_text="WORSE than")
        row = worse.get_attribute("row-index")
        shoot("mlflow-table")
        assert cell(row, "tags.`worst_layer`").inner_text() == FAULTY
        name = page.locator(f'[row-index="{row}"]').get_by_role("link", name=f"{three.commits[1][:10]} rowwise")
        assert name.count() == 1

        page.locator('.ag-header-cell[col-id="metrics.`speedup`"]').get_by_text("speedup").click()
        page.wait_for_url(re.compile("orderByKey=metrics"))
        three.project.wait_for(
            lambda: [cell(each, "metrics.`speedup`").inner_text() for each in range(3)] == ["1.31"] * 3, 120
        )
        assert "rowwise" in page.locator('[row-index="0"]').get_by_role("link").first.inner_text()

        page.set_viewport_size({"width": 1500, "height": 1100})
        page.get_by_role("link", name=f"{three.commits[1][:10]} rowwise").click()
        page.get_by_text("Culprit:").wait_for()
        shoot("mlflow-row")
        page.goto(f"{address.partition('#')[0]}#/experiments/1/runs/{three.reports[1].extra['mlflow_run']}")
        page.get_by_text("Python's standard library").first.wait_for()
        shoot("mlflow-flow")
        assert three.commits[1][:6] in page.inner_text("body").rpartition("Source")[2]
        page.get_by_role("link", name="rowwise seed 0, 40 steps").first.click()
        page.get_by_role("tab", name="Model metrics").click()
        page.get_by_text("curves/train_loss").first.wait_for()
        shoot("mlflow-arm")
        text = page.inner_text("body")
        assert text.index("curves/train_loss") < text.index("layers/")
    finally:
        os.killpg(server.pid, signal.SIGKILL)
        server.communicate()
