"""The real command, with its Prefect server, MLflow store and workers, in a scratch repository."""

import json
import os
import shutil
import signal
import sqlite3
import sys
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).resolve().parents[2] / "examples"
QUICK = """
recipes: [delayed]
device: cpu
model: {layers: 1}
train: {steps: 40, evaluations: 1, evaluation_batches: 4}
parity: {looks: [3], margin: 2.0}
throughput: {rounds: 3, steps: 1}
"""
QUICK_POLICY = "profile: smoke\nleast_steps: 40\nlargest_margin: 2.0\nleast_held_out_tokens: 1024\nleast_probes: 2\n"


@pytest.fixture(scope="module")
def passed(new_project):
    project = new_project()
    project.policy.write_text(QUICK_POLICY)
    project.good = project.commit(QUICK)
    assert project.gate("--policy", str(project.policy)) == 3
    return project, *project.run()


def test_a_healthy_recipe_passes_all_four_stages(passed):
    project, code, output, report = passed
    assert (code, report["schema"], report["verdict"], report["commit"]) == (0, 1, "pass", project.good), output
    stages = {each["stage"] for each in report["findings"] if each["subject"] == "delayed"}
    assert stages == {"conformance", "convergence", "stability", "throughput"}
    assert "say nothing about FP8 hardware" in output
    assert not any(noise in output for noise in ("INFO", "WARNING", "Warning:"))
    assert project.git("status", "--porcelain") == ""


def test_mlflow_holds_a_child_per_arm_with_the_same_metrics(passed):
    from mlflow import MlflowClient

    project, _, _, report = passed
    client = MlflowClient(f"sqlite:///{project.home / 'mlflow.db'}")
    parent = client.get_run(report["mlflow_run"])
    assert (parent.data.tags["fp8gate.verdict"], parent.data.tags["fp8gate.dirty"]) == ("pass", "false")
    assert parent.data.tags["mlflow.source.git.commit"] == project.good
    assert {"train.steps", "versions.torch", "hardware.name", "data_digest"} <= set(parent.data.params)
    children = client.search_runs([parent.info.experiment_id], f"tags.mlflow.parentRunId = '{parent.info.run_id}'")
    assert len(children) == 6
    for child in children:
        assert {"held_out/loss", "held_out/loss_in_bf16", "train/gradient_norm"} <= set(child.data.metrics)
        assert [each.step for each in client.get_metric_history(child.info.run_id, "train/loss")] == list(range(1, 41))


def test_prefect_holds_a_task_per_arm(passed):
    with sqlite3.connect(passed[0].home / "prefect" / "prefect.db") as database:
        tasks = database.execute("select name, state_type from task_run").fetchall()
    assert {
        ("bf16 seed 2, 40 steps", "COMPLETED"),
        ("conformance of delayed", "COMPLETED"),
        ("throughput", "COMPLETED"),
    } <= set(tasks)


def test_the_gate_passes_only_what_its_policy_allows(passed):
    project = passed[0]
    assert project.gate("--commit", project.good, "--policy", str(project.policy)) == 0
    assert project.gate("--commit", project.good, "--profile", "smoke") == 3, "the run is shrunken"
    assert project.gate("--commit", project.good) == 3, "release is the default"
    assert project.gate("--commit", "no-such-branch") == 2


def test_broken_training_fails_the_flow_and_the_gate_refuses_it(passed):
    project = passed[0]
    # So high a floor makes every gradient underflow, and the FP8 layers stop learning.
    bad = project.commit(QUICK + "recipe: {delayed: {history: 0, amax_floor: 1.0e+7}}\n")
    project.commit(QUICK)
    code, output, report = project.run("--commit", bad, "stages=[convergence]")
    failures = {each["check"] for each in report["findings"] if each["status"] == "fail"}
    assert (code, report["commit"]) == (1, bad), output
    assert {"parity", "signal"} <= failures
    assert {arm["precision"]: arm["reused"] for arm in report["arms"]} == {"bf16": True, "delayed": False}
    policy = ("--policy", str(project.policy))
    assert project.gate("--commit", bad, *policy) == 1
    assert project.gate(*policy) == 0, "HEAD has the good commit's tree"
    (project.repo / "helper.py").write_text("")
    assert project.gate(*policy) == 3, "the working tree is dirty"
    (project.repo / "helper.py").unlink()


def test_what_cannot_run_is_refused_in_one_line(new_project):
    code, output, report = new_project().run("backend=te", "device=cpu")
    assert (code, report["verdict"]) == (2, "error")
    assert output == "fp8gate: backend te needs a GPU with FP8 tensor cores; use backend=emulated on a CPU\n"


def test_a_commit_is_not_judged_with_the_working_trees_code(new_project):
    project = new_project()
    shutil.copytree(EXAMPLES / "own_model", project.repo / "python", ignore=shutil.ignore_patterns(".*", "__*"))
    project.commit("model: {_target_: my_project.Mixer, width: 32, context: 2}")
    # As an editable install would do.
    project.environment["PYTHONPATH"] = os.pathsep.join([str(project.repo / "python"), *filter(None, sys.path)])
    code, output, _ = project.run("--commit", "HEAD", "device=cpu")
    assert code == 2
    assert "my_project.py was imported from the working tree" in output


@pytest.mark.slow
def test_a_conformance_failure_stops_that_recipes_costly_stages(passed):
    code, _, report = passed[0].run(
        "recipes=[delayed,rowwise]", "recipe.rowwise.amax_floor=1e7", "--commit", passed[0].good
    )
    assert code == 1
    assert {(arm["precision"], arm["reused"]) for arm in report["arms"]} == {("bf16", True), ("delayed", True)}
    skipped = {(each["subject"], each["stage"]) for each in report["findings"] if each["status"] == "skipped"}
    assert skipped == {("rowwise", stage) for stage in ("convergence", "stability", "throughput")}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("send", "stop"), [(os.killpg, signal.SIGINT), (os.killpg, signal.SIGTERM), (os.kill, signal.SIGKILL)]
)
def test_a_stopped_flow_leaves_no_process_and_no_evidence(new_project, send, stop):
    project = new_project()
    project.commit(QUICK)
    process = project.start("train.steps=100000", "stages=[convergence]")
    assert any(line.startswith("training") for line in process.stderr)
    send(process.pid, stop)
    try:
        _, err = process.communicate(timeout=120)
    finally:
        process.kill()
    assert project.left_behind() == []
    assert process.returncode not in (0, 1)
    assert "Traceback" not in err
    assert json.loads(project.report.read_text())["verdict"] == "error"
    project.policy.write_text(QUICK_POLICY)
    assert project.gate("--policy", str(project.policy)) == 3


@pytest.mark.slow
@pytest.mark.parametrize("example", ["own_model", "diffusion", "own_layers"])
def test_the_examples_pass(new_project, example):
    project = new_project()
    shutil.copytree(EXAMPLES / example, project.repo, dirs_exist_ok=True)
    code, output, _ = project.run("device=cpu")
    assert code == 0, output
