"""Whole flows under DeepSpeed and the user's trainer, on a work pool, and as a browser shows them in Prefect."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path
from unittest import mock

import httpx
import pytest
import yaml

from fp8gate.pipelines.runtime.prefect_server import prefect_server
from fp8gate.validation.stage_names import STAGES

SHORT = {
    "recipes": ["tensorwise"],
    "device": "cpu",
    "train": {"steps": 30, "evaluations": 1, "evaluation_batches": 2, "learning_rate": 3e-3},
    "parity": {"looks": [3], "margin": 5.0},
    "throughput": {"rounds": 3, "steps": 1},
}
BUILT_IN = SHORT | {"model": {"layers": 1, "width": 64, "ffn_width": 128}}
COMMAND = SHORT | {
    "engine": {"kind": "command", "command": ["{python}", "train.py", "{precision}", "{seed}", "{steps}"]}
}
TRAINER = """
import sys

import torch
from torch import nn
from torchao.float8 import Float8LinearConfig, convert_to_float8_training

import fp8gate

precision, seed, steps = sys.argv[1], int(sys.argv[2]), int(sys.argv[3])
torch.manual_seed(99)
teacher, held_out = torch.randn(32, 32), torch.randn(4096, 32)
torch.manual_seed(seed)
model = nn.Sequential(nn.Linear(32, 64, bias=False), nn.GELU(), nn.Linear(64, 32, bias=False))
if precision != "bf16":
    convert_to_float8_training(model, config=Float8LinearConfig(emulate=True))
fp8gate.attach(model)
optimiser = torch.optim.AdamW(model.parameters(), lr=1e-2)


def loss_on(x):
    with torch.autocast("cpu", torch.bfloat16):
        logits = model(x)
    return nn.functional.cross_entropy(logits.float(), (x @ teacher).argmax(1))


for step in range(1, steps + 1):
    (loss := loss_on(torch.randn(256, 32))).backward()
    optimiser.step()
    optimiser.zero_grad()
    print(f"step {step} | loss {loss.item():.6f}")
with torch.no_grad():
    print(f"step {steps} | val_loss {loss_on(held_out).item():.6f}")
"""


@pytest.fixture(scope="module")
def served(prefect_home):
    """A Prefect server with pages, and a client of its API."""
    with (
        mock.patch.dict(os.environ, PREFECT_API_URL=""),
        prefect_server(prefect_home, prefect_home / "log", ("127.0.0.1", 0)) as url,
        httpx.Client(base_url=url, trust_env=False, timeout=300) as api,
    ):
        api.get("/hello")
        yield api


@pytest.fixture(scope="module")
def project(new_project, served):
    project = new_project()
    project.environment |= {
        "PREFECT_API_URL": str(served.base_url).rstrip("/"),
        "PREFECT_HOME": str(project.folder / "prefect"),
    }
    return project


def newest_run(api, **conditions):
    conditions["parent_task_run_id"] = {"is_null_": True}
    return api.post("/flow_runs/filter", json={"flow_runs": conditions, "sort": "START_TIME_DESC"}).json()[0]


def stages_of(api, run):
    query = {"flow_runs": {"parent_flow_run_id": {"any_": [run["id"]]}}, "sort": "START_TIME_ASC"}
    return {each["name"]: each for each in api.post("/flow_runs/filter", json=query).json()}


def assert_four_stages_passed(api, run):
    assert run["state_name"] == "Passed"
    assert [(name, each["state_name"]) for name, each in stages_of(api, run).items()] == [
        (name, "Passed") for name in STAGES
    ]


@pytest.fixture(scope="module")
def by_command(project, served):
    project.commit(yaml.safe_dump(COMMAND), **{"train.py": TRAINER})
    return *project.run(), newest_run(served)


def test_a_flow_under_the_users_trainer(by_command, served):
    code, output, report, run = by_command
    assert (code, report["setup"]["backends"]) == (0, {"tensorwise": "torchao"}), output
    assert_four_stages_passed(served, run)


def test_a_flow_under_deepspeed_from_the_python_call(project, served):
    pytest.importorskip("deepspeed")
    project.commit(yaml.safe_dump(BUILT_IN))
    script = """
import json, sys
import fp8gate
report = fp8gate.run(["engine=deepspeed", "engine.ranks=2"], commit="HEAD")
refused = fp8gate.run(["device=tpu"])
print(json.dumps([report.verdict, report.extra["config"]["engine"]["kind"], refused.verdict, "torch" in sys.modules]))
"""
    done = subprocess.run(
        [sys.executable, "-c", script], cwd=project.repo, env=project.environment, capture_output=True, text=True
    )
    assert json.loads(done.stdout.splitlines()[-1]) == ["pass", "deepspeed", "error", False], done.stdout + done.stderr
    assert_four_stages_passed(served, newest_run(served))


def open_run(page, api, run, tab):
    page.goto(str(api.base_url.join(f"/runs/flow-run/{run['id']}")))
    page.get_by_text(tab, exact=True).locator("visible=true").first.click()


def is_red(element):
    colours = element.evaluate("""element => {
        const canvas = document.createElement("canvas").getContext("2d");
        const style = getComputedStyle(element.closest(".state-badge") ?? element);
        return [style.color, style.backgroundColor].map(colour => {
            canvas.clearRect(0, 0, 1, 1);
            canvas.fillStyle = colour;
            canvas.fillRect(0, 0, 1, 1);
            return [...canvas.getImageData(0, 0, 1, 1).data];
        });
    }""")
    return any(red > 1.5 * max(green, blue) for red, green, blue, _ in colours)


@pytest.mark.slow
def test_a_browser_shows_the_stages_with_their_logs_and_a_failure_in_red(project, served, by_command, page):
    project.commit(
        yaml.safe_dump(BUILT_IN | {"recipes": ["tensorwise", "rowwise"], "recipe": {"rowwise": {"amax_floor": 1e7}}})
    )
    assert project.run()[0] == 1
    for run, state in ((by_command[-1], "Passed"), (newest_run(served), "Failed")):
        open_run(page, served, run, "Subflow Runs")
        assert is_red(page.get_by_text(state, exact=True).first) == (state == "Failed")
        for stage in STAGES:
            page.get_by_role("link", name=stage, exact=True).first.wait_for()
        if state == "Failed" and (file := os.environ.get("FP8GATE_SCREENSHOT")):
            page.get_by_text("Dismiss").click()
            page.wait_for_timeout(5000)
            page.screenshot(path=file)
        for subflow in stages_of(served, run).values():
            open_run(page, served, subflow, "Logs")
            page.get_by_text(re.compile("(PASS|WARN) tensorwise, ")).first.wait_for()


@pytest.mark.slow
def test_a_process_work_pool_runs_served_commits_and_the_documented_deployment(project, served):
    def prefect(*arguments, start=subprocess.check_call):
        return start(
            [sys.executable, "-m", "prefect", "--no-prompt", *arguments], cwd=project.folder, env=project.environment
        )

    def ended(deployment):
        # Other tests leave deployments of the same name in this database.
        query = {"deployments": {"name": {"any_": [deployment]}}, "work_pools": {"name": {"any_": ["gpus"]}}}
        (found,) = served.post("/deployments/filter", json=query).json()
        runs = served.post("/flow_runs/filter", json={"flow_runs": {"deployment_id": {"any_": [found["id"]]}}}).json()
        return [each for each in runs if each["end_time"]]

    commit = project.commit(yaml.safe_dump(BUILT_IN))
    guide = (Path(__file__).parents[2] / "docs" / "guides" / "prefect.md").read_text()
    (deployment,) = yaml.safe_load(re.search(r"(?s)```yaml\n(.*?)```", guide)[1])["deployments"]
    deployment |= {"name": "own", "parameters": deployment["parameters"] | {"overrides": ["profile=smoke"]}}
    deployment["pull"][0]["prefect.deployments.steps.git_clone"]["repository"] = project.repo.as_uri()
    deployment["work_pool"]["job_variables"]["env"] = {"FP8GATE_HOME": str(project.home)}
    (project.folder / "prefect.yaml").write_text(yaml.safe_dump({"deployments": [deployment]}))
    prefect("work-pool", "create", "gpus", "--type", "process")
    prefect("deploy", "--all")
    worker = prefect("worker", "start", "--pool", "gpus", "--limit", "1", start=subprocess.Popen)
    serve = project.spawn("serve", "profile=smoke", "--work-pool=gpus", "--nightly=never")
    try:
        assert any(line.count("Serving") for line in serve.stdout)
        (run,) = project.wait_for(lambda: ended("commit"))
        assert (run["name"], run["work_pool_name"]) == (f"commit {commit[:10]}", "gpus")
        assert_four_stages_passed(served, run)
        prefect("deployment", "run", "fp8gate/own")
        (run,) = project.wait_for(lambda: ended("own"))
        assert (run["state_name"], run["state"]["message"][:14]) == ("Passed", "Already judged")
    finally:
        # Prefect's worker turns SIGTERM into Ctrl-C, which it ignores if pytest does.
        worker.kill()
        serve.terminate()
        for process in (serve, worker):
            process.communicate(timeout=120)
