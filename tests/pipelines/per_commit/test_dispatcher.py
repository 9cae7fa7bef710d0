"""The queue, in a real Prefect server. The flows are stand-ins that end when the test says so."""

import os
from dataclasses import replace
from types import SimpleNamespace
from unittest import mock
from uuid import uuid4

import pytest

from fp8gate.pipelines.per_commit.flow_process import Settings
from fp8gate.pipelines.per_commit.queue import Branch
from fp8gate.pipelines.runtime.prefect_server import connected, prefect_server
from fp8gate.pipelines.tracking.tracker import StoreAway
from fp8gate.validation.findings import Finding, Report, Status

pytestmark = pytest.mark.slow


class Flow:
    def __init__(self, arguments, report, log, environment):
        self.arguments, self.gpus = arguments, environment.get("CUDA_VISIBLE_DEVICES")
        self.commit = arguments[-1].removeprefix("--commit=")
        self.status, self.lost, self.stopped = None, False, False
        self.process = SimpleNamespace(is_alive=lambda: not (self.status or self.lost or self.stopped))

    def report(self):
        if self.status in (None, "error"):
            return Report([], ["no verdict"])
        return Report([Finding("s", "c", "x", Status(self.status), "why")])

    def stop(self):
        self.stopped = True


@pytest.fixture(scope="module")
def client(tmp_path_factory):
    folder = tmp_path_factory.mktemp("prefect")
    with mock.patch.dict(os.environ, PREFECT_API_URL=""), prefect_server(folder, folder / "log") as url:
        from prefect import get_client

        with connected(url, folder / "log"), get_client(sync_client=True) as client:
            yield client


@pytest.fixture
def served(client, new_project):
    from fp8gate.pipelines.per_commit.deployments import deploy
    from fp8gate.pipelines.per_commit.dispatcher import Dispatcher

    project, flows = new_project(), []
    project.commit("first")
    kinds = deploy(client, uuid4().hex, "main", None)

    def start(*arguments):
        flows.append(Flow(*arguments))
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
            settings=Settings(project.repo, ("profile=smoke", "backend=te")),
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
        flows[-1].status = status
        dispatcher.step()
    assert served.states() == ["Passed", "Superseded", "Superseded", "Failed", "Inconclusive", "Passed"]
    assert [flow.commit for flow in flows] == [first, *project.git("rev-parse", "HEAD~", "HEAD").split(), first]
    assert [flow.arguments[1:3] for flow in flows[:2]] == [["backend=te", f"profile={p}"] for p in ("smoke", "release")]


def test_each_set_of_gpus_has_one_job_and_each_request_one_server(served, tmp_path):
    one = replace(served.dispatcher, slots=[{"CUDA_VISIBLE_DEVICES": gpus} for gpus in ("0,1", "2")])
    requests = [served.ask("release", "main") for _ in range(3)]
    one.step()
    assert not replace(served.dispatcher, claims=tmp_path, jobs={})._claim(requests[0])
    served.flows[1].status = "pass"
    one.step()
    assert [flow.gpus for flow in served.flows] == ["0,1", "2", "2"]


def test_a_killed_flow_is_tried_three_times_and_a_killed_server_goes_on(served):
    served.ask("nightly", "main")
    served.dispatcher.step()
    restarted = replace(served.dispatcher, jobs={})
    for _ in range(4):
        restarted.step()
        served.flows[-1].lost = True
    assert (len(served.flows), served.states()) == (4, ["Crashed"])


def test_a_request_waits_while_mlflow_is_away_and_no_other_error_is_retried(served):
    served.ask("release", "main")
    served.dispatcher.step()
    served.flows[0].status = "error"
    with pytest.raises(StoreAway):
        replace(served.dispatcher, reach_mlflow=mock.Mock(side_effect=StoreAway)).step()
    assert served.states() == ["Interrupted"]
    served.dispatcher.step()
    served.flows[1].status = "error"
    served.dispatcher.step()
    assert (len(served.flows), served.states()) == (2, ["Crashed"])


def test_cancelling_in_prefect_stops_the_flow(served, client):
    from prefect.states import Cancelling

    request = served.ask("release", "main")
    served.dispatcher.step()
    client.set_flow_run_state(request, Cancelling())
    served.dispatcher.step()
    assert ([flow.stopped for flow in served.flows], served.states()) == ([True], ["Cancelled"])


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
