"""The real flow, stages and stores, with workers that make their arms and findings up."""

import os
from collections import Counter
from dataclasses import replace
from types import SimpleNamespace
from uuid import uuid4

import numpy as np
import pytest

from fp8gate.pipelines import preparation
from fp8gate.pipelines.jobs import arm as arm_job
from fp8gate.pipelines.jobs.engine import run_job, survey
from fp8gate.pipelines.reuse import used_files
from fp8gate.pipelines.runtime.prefect_server import await_records
from fp8gate.pipelines.settings import load_config
from fp8gate.pipelines.tracking import history
from fp8gate.pipelines.workers.local import WorkerLost, Workers
from fp8gate.stages.protocol import open_stage
from fp8gate.stages.training.setup import Setup
from fp8gate.validation.arms import LADDER, ArmWriter
from fp8gate.validation.errors import CannotJudge
from fp8gate.validation.findings import Finding, Status
from fp8gate.validation.report import Outcome
from fp8gate.validation.stage_names import STAGES

SETTINGS = ["train.steps=40", "parity.looks=[3,5,8]", "parity.margin=1", "recipes=[delayed,rowwise]"]
QUIET = [0.01, -0.01] * 4
"""Gaps by seed, in percent."""


class MadeUpWorkers(Workers):
    """`gaps` is by recipe, `breaks` has the ladder's rung by precision, and `troubles` a call's errors in turn."""

    def __init__(self, gaps=(), failing=(), breaks=(), troubles=()):
        super().__init__(None, None)
        self.gaps, self.failing, self.breaks, self.troubles = dict(gaps), failing, dict(breaks), dict(troubles)
        self.calls, self.code = Counter(), uuid4().hex

    def grow_to(self, count):
        pass

    def spread(self, device, ranks, workers):
        return 2

    def call(self, advance, function, config, *arguments):
        if function is survey:
            return self.survey(config)
        if function not in (arm_job.train, run_job):
            return []
        job = arguments[1]
        self.calls[name := job.name if function is run_job else str(job.request)] += 1
        if self.troubles.get(name):
            raise self.troubles[name].pop(0)
        if function is run_job:
            status = Status.FAIL if name in self.failing else Status.PASS
            return [Finding(name.split()[0], "made_up", recipe, status, "made up") for recipe in job.recipes]
        return self.write_arm(config, job, arguments[2])

    def survey(self, config):
        return Setup(
            hardware={"device": "cpu", "name": "made-up CPU", "architecture": "none"},
            versions={},
            variables={},
            code_digest=self.code,
            data_digest=self.code,
            workload_digest=None,
            parameters=10**6,
            epochs=None,
            backends=dict.fromkeys(config.recipes, "emulated"),
            emulated=config.recipes,
        )

    def write_arm(self, config, job, folder):
        request, manifest = job.request, {"seconds": 1.0, "bf16_steps": 1, "fp8_share": 0.9}
        for step in job.saved_steps:
            (job.trunk / str(step)).mkdir()
            manifest["trunk"] = {"name": job.trunk.name, "steps": list(job.saved_steps)}
        assert not request.fork or job.trunk.is_dir()
        gap = self.gaps.get(request.precision, [0] * 8 if request.precision == "bf16" else QUIET)[request.seed % 8]
        gap = gap(request.fork) if callable(gap) else gap
        losses = np.linspace(5, 2 + 0.01 * (request.seed % 8), request.steps + 1) * np.exp(gap / 100)
        evaluated, ladder = [0, request.steps], config.stability.ladder
        if request.variant == LADDER:
            evaluated = range(0, request.steps + 1, ladder.steps)
            losses[self.breaks[request.precision] * ladder.steps + 1 :] = 50
        with ArmWriter(folder, request) as writer:
            for step in range(1, request.steps + 1):
                ranges = {f"layers/only/input/{kind}": 0.0 for kind in ("saturation", "underflow")}
                writer(step, {"train/loss": losses[step], "train/gradient_norm": 1.0} | ranges)
            for step in evaluated:
                writer(step, dict.fromkeys(("held_out/loss", "held_out/loss_in_bf16"), losses[step]))
            writer.finish(manifest, [])

    def trained(self, precision):
        return sum(count for name, count in self.calls.items() if name.startswith(f"{precision} seed"))


@pytest.fixture(scope="module")
def project(new_project):
    return new_project()


@pytest.fixture
def run(prefect_client, project, monkeypatch):
    from prefect.client.schemas.filters import FlowRunFilter

    from fp8gate.pipelines.calibrate import calibrate
    from fp8gate.pipelines.flow import validate
    from fp8gate.pipelines.prefect_records import NotPassed

    def run(workers, *overrides, calibrating=False):
        monkeypatch.setattr(preparation, "open_workers", lambda *_: workers)
        with project.here():
            state = (calibrate if calibrating else validate)([*SETTINGS, *overrides], return_state=True)
        try:
            report = state.result()
        except NotPassed as refusal:
            report = refusal.report
        flow_run = state.state_details.flow_run_id
        subflows = prefect_client.read_flow_runs(flow_run_filter=FlowRunFilter(parent_flow_run_id={"any_": [flow_run]}))
        stages = {each.name: each for each in sorted(subflows, key=lambda each: each.created)}
        states = {name: each.state_name for name, each in stages.items()}
        return SimpleNamespace(state=state, report=report, flow_run=flow_run, stages=stages, states=states)

    return run


def found(report, check):
    return {each.subject: each for each in report.findings if each.check == check}


def test_a_pass_is_completed_with_four_stages_logs_and_artifacts_and_its_rerun_is_cached(run, prefect_client, project):
    from prefect.client.schemas.filters import FlowRunFilter, LogFilter

    first = run(workers := MadeUpWorkers())
    assert (first.state.name, first.state.is_completed(), first.report.verdict) == ("Passed", True, "pass")
    assert list(first.states.items()) == [(stage, "Passed") for stage in STAGES]
    assert prefect_client.read_flow_run(first.flow_run).parameters["overrides"] == SETTINGS
    await_records(None)
    for stage, subflow in first.stages.items():
        logs = prefect_client.read_logs(LogFilter(flow_run_id={"any_": [subflow.id]}))
        assert any(each.message.startswith("PASS delayed") for each in logs), stage
    of_flow = FlowRunFilter(id={"any_": [first.flow_run]})
    artifacts = {each.type: each.data for each in prefect_client.read_artifacts(flow_run_filter=of_flow)}
    assert artifacts["progress"] == 100
    assert artifacts["markdown"].startswith("## fp8gate: PASS")
    assert "rowwise" in artifacts["table"]

    calls, again = workers.calls.total(), run(workers)
    assert (workers.calls.total(), again.report.findings[:20]) == (calls, first.report.findings[:20])
    of_stages = FlowRunFilter(id={"any_": [each.id for each in again.stages.values()]})
    project.wait_for(
        lambda: (
            [each.state_name for each in prefect_client.read_task_runs(flow_run_filter=of_stages)] == ["Cached"] * calls
        ),
        120,
    )


def test_seeds_are_added_look_by_look_for_the_open_recipes_alone(run):
    gaps = {"rowwise": [0.3, -0.3, 0, 0, 0, 0, 0, 0], "blockwise": [0.9, -0.9, 0, 0.3, -0.3, 0, 0, 0]}
    outcome = run(workers := MadeUpWorkers(gaps), "recipes=[delayed,rowwise,blockwise]")
    pairs = {name: len(each.details["seeds"]) for name, each in found(outcome.report, "parity").items()}
    assert pairs == {"delayed": 3, "rowwise": 5, "blockwise": 8}
    assert {name: workers.trained(name) for name in (*pairs, "bf16")} == pairs | {"bf16": 8}
    assert outcome.state.name == "Passed"


def test_a_gap_that_the_last_look_leaves_open_is_red(run):
    outcome = run(MadeUpWorkers({"rowwise": [1.5, 0.5] * 4}), "stages=[convergence]")
    assert (outcome.state.name, outcome.state.is_failed()) == ("Inconclusive", True)
    assert outcome.state.message.startswith("rowwise: ")


def test_a_failure_is_red_and_stops_that_recipes_later_stages(run):
    outcome = run(workers := MadeUpWorkers(failing=["conformance of rowwise"]))
    assert (outcome.state.name, outcome.state.is_failed(), outcome.states["conformance"]) == ("Failed", True, "Failed")
    assert (workers.trained("rowwise"), workers.trained("delayed")) == (0, 3)
    skipped = {(each.subject, each.stage) for each in outcome.report.findings if each.status == "skipped"}
    assert skipped == {("rowwise", stage) for stage in STAGES[1:]}


def test_the_ladder_fails_a_recipe_that_breaks_early_and_spares_one_that_has_failed(run):
    workers = MadeUpWorkers({"blockwise": [4.01, 3.99] * 4}, breaks={"bf16": 5, "delayed": 5, "rowwise": 2})
    ladder = ("stability.ladder.rungs=6", "stability.ladder.steps=5", "stability.ladder.factor=2")
    outcome = run(workers, "recipes=[delayed,rowwise,blockwise]", "stages=[convergence,stability]", *ladder)
    assert {name: each.status for name, each in found(outcome.report, "ladder").items()} == {
        "delayed": "pass",
        "rowwise": "fail",
    }
    assert found(outcome.report, "parity")["blockwise"].status == "fail"
    assert not any(name.startswith("blockwise") and name.endswith(LADDER) for name in workers.calls)


@pytest.mark.parametrize(("losses", "state"), [(2, "Passed"), (3, "Crashed")])
def test_a_lost_workers_arm_is_tried_three_times(run, losses, state):
    arm = "rowwise seed 1, 40 steps"
    outcome = run(workers := MadeUpWorkers(troubles={arm: [WorkerLost("killed")] * losses}), "stages=[convergence]")
    assert (workers.calls[arm], outcome.state.name) == (3, state)


def test_a_crash_is_not_retried_and_counts_against_its_own_recipe_alone(run):
    arm = "rowwise seed 1, 40 steps"
    outcome = run(workers := MadeUpWorkers(troubles={arm: [CannotJudge("as in delayed")]}))
    assert (workers.calls[arm], outcome.state.is_crashed(), outcome.report.errors) == (
        1,
        True,
        [f"{arm}: as in delayed"],
    )
    assert [Outcome(outcome.report).row(name)[-1].text for name in ("delayed", "rowwise")] == ["PASS", "ERROR"]


def test_a_refusal_is_a_crashed_run_whose_message_has_no_credentials(prefect_client, project):
    from fp8gate.pipelines.flow import validate

    with project.here():
        state = validate(["device=https://me:pw@host"], return_state=True)
    assert state.is_crashed()
    assert "https://***@host" in state.message


def test_calibrate_is_a_flow_on_the_same_tasks_and_trains_a_damaged_arm_again(run, project):
    first = run(workers := MadeUpWorkers(), "recipes=[delayed]", calibrating=True)
    assert (workers.trained("bf16"), workers.trained("delayed"), list(first.states)) == (6, 33, ["calibration"])
    assert found(first.report, "design")["delayed"].details["settings"] == ["parity.design=whole"]
    damaged = min(project.home.glob("arms/bf16-seed1000000-*/metrics.jsonl"), key=os.path.getmtime)
    damaged.write_text("")
    workers.troubles["bf16 seed 1000000, 40 steps"] = [WorkerLost("killed")]
    assert run(workers, "recipes=[delayed]", calibrating=True).report.findings == first.report.findings
    assert workers.trained("bf16") == 8


def test_run_and_gate_say_what_was_judged_and_a_crash_holds_back_its_own_recipe_alone(run, project, capsys):
    (project.repo / "one").mkdir()
    project.commit("device: cpu", **{"one/readme": ""})
    project.policy.write_text("profile: smoke\nleast_steps: 40\nleast_probes: 2\nrecipes: [delayed]\n")
    capsys.readouterr()
    run(MadeUpWorkers(troubles={"rowwise seed 1, 40 steps": [CannotJudge("out of memory")]}))
    said = capsys.readouterr().err
    assert f"Judging fp8gate's built-in llama model, not one of yours, in {project.repo}, with fp8gate.yaml" in said
    assert "default smoke policy would refuse this flow: it has 40 steps, under 150" in said
    assert project.gate("--policy", project.policy) == 0
    assert "not one of yours, in the top folder, with fp8gate.yaml" in capsys.readouterr().out
    assert project.main("gate", "--repo", "one", "--policy", project.policy) == 3
    project.policy.write_text(project.policy.read_text().replace("delayed", "rowwise"))
    assert project.gate("--policy", project.policy) == 3


@pytest.mark.parametrize("stage", ["conformance", "convergence"])
@pytest.mark.parametrize("no_evidence", [False, True])
def test_a_failure_stands_when_a_later_stage_ends_the_flow(run, project, monkeypatch, capsys, stage, no_evidence):
    from fp8gate.pipelines.flow import validate

    project.commit("device: cpu", notes=uuid4().hex)
    project.policy.write_text("profile: smoke\nleast_steps: 40\nleast_probes: 2\n")
    run(MadeUpWorkers())
    assert project.gate("--policy", project.policy) == 0
    faults = {"failing": ["conformance of rowwise"]} if stage == "conformance" else {"gaps": {"rowwise": [4, 4.1] * 4}}
    monkeypatch.setattr(preparation, "open_workers", lambda *_: MadeUpWorkers(**faults))
    monkeypatch.setattr(type(open_stage("stability")), "judge", lambda *_: 1 / 0)
    with project.here():
        assert validate(SETTINGS, no_evidence=no_evidence, return_state=True).is_crashed()
    assert project.gate("--policy", project.policy) == (0 if no_evidence else 1)
    assert project.main("diff", "HEAD", "HEAD") == (0 if no_evidence else 2)
    assert ("has no report here" in " ".join(capsys.readouterr().err.split())) != no_evidence


def test_an_edit_before_the_survey_gives_no_evidence_for_the_commit(run, project):
    project.commit(notes="clean")
    workers = MadeUpWorkers()
    workers.grow_to = lambda count: (project.repo / "notes").write_text("edited")
    with pytest.raises(CannotJudge, match="changed while the flow was starting"):
        run(workers)
    project.git("checkout", "notes")


def test_a_flow_that_ran_ignored_code_is_no_evidence_for_the_commit(run, project, capsys):
    commit = project.commit("device: cpu", **{".gitignore": "lib\n"})
    (project.repo / "lib").mkdir()
    (project.repo / "lib/mm.py").write_text("kernel = 1")
    workers = MadeUpWorkers()
    setup = replace(workers.survey(load_config(SETTINGS)), workload_digest=workers.code)
    workers.survey = lambda config: setup
    with project.here():
        used_files.note(workers.code, [project.repo / "lib/mm.py"], project.repo)
    outcome = run(workers, "stages=[convergence]")
    project.policy.write_text("profile: smoke\nleast_steps: 40\nleast_probes: 2\nstages: [convergence]\n")
    assert project.gate("--policy", project.policy, "--commit", commit) == 3
    assert "does not count: it ran lib/mm.py, which git ignores" in " ".join(capsys.readouterr().out.split())
    assert (outcome.state.name, outcome.report.extra["dirty"]) == ("Passed", True)
    with project.here():
        assert outcome.report.extra["mlflow_run"] in [each.run_id for each in history.flows({"fp8gate.dirty": "true"})]


@pytest.mark.parametrize(("arms", "pairs", "state"), [(25, 8, "Inconclusive"), (40, 16, "Passed")])
def test_a_budget_takes_further_looks_while_they_fit(run, arms, pairs, state):
    budget = (f"parity.budget={arms / 3600}", "stages=[convergence]", "recipes=[delayed]")
    outcome = run(MadeUpWorkers({"delayed": [1.0, 0.0] * 4}), *budget)
    assert (outcome.state.name, found(outcome.report, "parity")["delayed"].details["runs"]) == (state, pairs)
