"""The queue, in a real Prefect server. The flows are stand-ins that end when the test says so."""

import json
import signal
from dataclasses import replace
from types import SimpleNamespace
from unittest import mock
from uuid import uuid4

import pytest

from fp8gate.pipelines.per_commit.flow_process import for_many_commits
from fp8gate.pipelines.per_commit.queue import Branch
from fp8gate.pipelines.tracking.tracker import StoreAway
from fp8gate.validation.errors import CannotJudge
from fp8gate.validation.findings import Finding, Report, Status


class Flow:
    """Sets its run's states as Prefect's engine would."""

    def __init__(self, client, flow_run, environment, log):
        from prefect.states import Running

        self.client, self.flow_run, self.log, self.gpus = client, flow_run, log, environment.get("CUDA_VISIBLE_DEVICES")
        self.commit = client.read_flow_run(flow_run).parameters["commit"]
        self.overrides = json.loads(environment["FP8GATE_SERVE"])["overrides"]
        self.code, self.stopped = None, False
        client.set_flow_run_state(flow_run, Running())

    def end(self, status):
        from fp8gate.pipelines.prefect_records import state_of

        report = (
            Report([], ["no verdict"]) if status == "error" else Report([Finding("s", "c", "x", Status(status), "why")])
        )
        self.client.set_flow_run_state(self.flow_run, state_of(lambda: report))
        self.code = 0

    def exit_code(self):
        return self.code

    def stop(self):
        self.stopped = True


@pytest.fixture
def served(prefect_client, new_project):
    from fp8gate.pipelines.per_commit.deployments import deploy
    from fp8gate.pipelines.per_commit.dispatcher import Dispatcher

    client, project, flows = prefect_client, new_project(), []
    project.commit("first")
    arguments = for_many_commits(("profile=smoke", "backend=te"), None, project.repo)
    kinds = deploy(client, uuid4().hex, "main", None, arguments)

    def start(*arguments):
        flows.append(Flow(client, *arguments))
        return flows[-1]

    def ask(kind, commit):
        deployment = next(key for key in kinds if kinds[key] == kind)
        return client.create_flow_run_from_deployment(deployment, parameters={"commit": commit}).id

    def states():
        runs = sorted((run for run in client.read_flow_runs() if run.deployment_id in kinds), key=lambda r: r.created)
        return [run.state_name for run in runs]

    with project.here():
        dispatcher = Dispatcher(
            client=client,
            kinds=kinds,
            branch=Branch(project.repo, None),
            arguments=arguments,
            slots=[{}],
            claims=project.folder,
            say=print,
            start=start,
            reach_mlflow=lambda: None,
        )
        yield SimpleNamespace(project=project, dispatcher=dispatcher, flows=flows, ask=ask, states=states)


def test_one_job_runs_at_a_time_and_superseded_commits_are_dropped(served):
    project, dispatcher, flows = served.project, served.dispatcher, served.flows
    first = project.git("rev-parse", "HEAD")
    for change in (None, None, "second", "third"):
        if change:
            project.commit(change)
        dispatcher.watch()
        dispatcher.step()
    served.ask("release", "HEAD~")
    project.git("commit", "-q", "--amend", "-m", "as after a forced push")
    dispatcher.watch()
    served.ask("commit", first)
    dispatcher.step()
    assert served.states() == ["Running", "Superseded", "Superseded", "Scheduled", "Scheduled", "Scheduled"]
    for status in ("pass", "fail", "inconclusive", "pass"):
        flows[-1].end(status)
        dispatcher.step()
    assert served.states() == ["Passed", "Superseded", "Superseded", "Failed", "Inconclusive", "Passed"]
    assert [flow.commit for flow in flows] == [first, *project.git("rev-parse", "HEAD~", "HEAD").split(), first]
    assert [flow.overrides for flow in flows[:2]] == [["backend=te", f"profile={p}"] for p in ("smoke", "release")]


def test_each_set_of_gpus_has_one_job_and_each_request_one_server(served, tmp_path):
    one = replace(served.dispatcher, slots=[{"CUDA_VISIBLE_DEVICES": gpus} for gpus in ("0,1", "2")])
    requests = [served.ask("release", "main") for _ in range(3)]
    one.step()
    assert not replace(served.dispatcher, claims=tmp_path, jobs={})._claim(requests[0])
    served.flows[1].end("pass")
    one.step()
    assert [flow.gpus for flow in served.flows] == ["0,1", "2", "2"]


def test_a_killed_flow_is_tried_three_times_and_a_killed_server_goes_on(served):
    served.ask("nightly", "main")
    served.dispatcher.step()
    restarted = replace(served.dispatcher, jobs={})
    for _ in range(4):
        restarted.step()
        served.flows[-1].code = -signal.SIGKILL
    assert (len(served.flows), served.states()) == (4, ["Crashed"])


def test_a_request_waits_while_mlflow_is_away_and_no_other_error_is_retried(served):
    served.ask("release", "main")
    served.dispatcher.step()
    served.flows[0].end("error")
    with pytest.raises(StoreAway):
        replace(served.dispatcher, reach_mlflow=mock.Mock(side_effect=StoreAway)).step()
    assert served.states() == ["Interrupted"]
    served.dispatcher.step()
    served.flows[1].end("error")
    served.dispatcher.step()
    assert (len(served.flows), served.states()) == (2, ["Crashed"])


def test_cancelling_in_prefect_stops_the_flow(served, prefect_client):
    from prefect.states import Cancelling

    request = served.ask("release", "main")
    served.dispatcher.step()
    prefect_client.set_flow_run_state(request, Cancelling())
    served.dispatcher.step()
    assert ([flow.stopped for flow in served.flows], served.states()) == ([True], ["Cancelled"])


def test_a_process_that_ends_without_a_verdict_is_a_crash_and_is_not_retried(served):
    served.ask("release", "main")
    served.dispatcher.step()
    served.flows[0].code = 0
    served.dispatcher.step()
    assert (len(served.flows), served.states()) == (1, ["Crashed"])


def test_a_work_pool_must_exist_and_is_given_no_credentials(prefect_client, tmp_path):
    from fp8gate.pipelines.per_commit.deployments import deploy

    for overrides, cause in (((), "no work pool 'absent'"), (["cluster.address=ray://me:pw@host:1"], "credentials")):
        with pytest.raises(CannotJudge, match=cause):
            deploy(prefect_client, "name", "main", None, for_many_commits(overrides, None, tmp_path), "absent")


def test_a_remote_branch_is_fetched_and_its_tags_can_be_asked_for(new_project):
    origin, clone = new_project(), new_project()
    origin.commit("first")
    clone.git("remote", "add", "origin", str(origin.repo))
    clone.git("fetch", "-q", "origin")
    branch = Branch(clone.repo, "origin/main")
    assert origin.commit("second") == branch.head().commit
    tagged = origin.commit("third")
    origin.git("tag", "v1")
    assert branch.resolve("v1").commit == tagged
    assert list(clone.repo.iterdir()) == [clone.repo / ".git"]
