"""The loop of `fp8gate serve`: it queues new commits in Prefect, and gives each free set of GPUs one flow."""

import contextlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime
from pathlib import Path
from typing import Any
from uuid import UUID

from prefect import State, states
from prefect.client.orchestration import SyncPrefectClient
from prefect.client.schemas.actions import ArtifactCreate
from prefect.client.schemas.responses import SetStateStatus
from prefect.exceptions import ObjectNotFound

from fp8gate.pipelines.per_commit.flow_process import FreshRun, Settings
from fp8gate.pipelines.per_commit.queue import Branch, Queued, superseded
from fp8gate.pipelines.runtime.home import new_log
from fp8gate.pipelines.tracking.tracker import StoreAway, open_client
from fp8gate.validation.credentials import redact
from fp8gate.validation.errors import CannotJudge
from fp8gate.validation.findings import Report, Verdict
from fp8gate.validation.report import Outcome, render_markdown

WATCHED = "watched"
ATTEMPTS = 3
"""Of a flow whose process is ended from outside, or that cannot reach MLflow."""
STATES: dict[Verdict, tuple[Callable[..., State[Any]], str]] = {
    Verdict.PASS: (states.Completed, "Passed"),
    Verdict.FAIL: (states.Failed, "Failed"),
    Verdict.INCONCLUSIVE: (states.Failed, "Inconclusive"),
    Verdict.ERROR: (states.Crashed, "Crashed"),
}


@dataclass(frozen=True)
class Job:
    request: Queued
    run: FreshRun


@dataclass(kw_only=True)
class Dispatcher:
    """The queue lives in Prefect, so it outlasts this process. Any step may be cut short by an outage, and repeated."""

    client: SyncPrefectClient
    kinds: Mapping[UUID, str]
    """By deployment."""
    branch: Branch
    settings: Settings
    slots: Sequence[Mapping[str, str]]
    """For each flow that may run at once, its environment variables."""
    claims: Path
    """Holds a file for each request that this server has taken and not answered."""
    say: Callable[[str], None]
    start: Callable[..., FreshRun] = FreshRun
    reach_mlflow: Callable[[], object] = open_client
    jobs: dict[int, Job] = field(default_factory=dict)
    head: str | None = None
    losses: dict[UUID, int] = field(default_factory=dict)

    def watch(self) -> None:
        if (head := str(self.branch.head().commit)) != self.head:
            deployment = next(key for key, kind in self.kinds.items() if kind == "commit")
            self.client.create_flow_run_from_deployment(deployment, parameters={"commit": head}, tags=[WATCHED])
            self.head = head

    def step(self) -> None:
        for slot, job in list(self.jobs.items()):
            if self._is_over(job):
                del self.jobs[slot]
        self.requeue_orphans()
        queue = self._queue()
        for earlier, later in superseded(queue, self.branch.repo).items():
            queue.remove(earlier)
            if self._claim(earlier.flow_run):
                why = f"by commit {later.commit[:10]}"
                self._answer(earlier, states.Cancelled(name="Superseded", message=why))
        for slot in range(len(self.slots)):
            while queue and slot not in self.jobs:
                # While MLflow is away, requests stay in the queue.
                self.reach_mlflow()
                if self._claim((request := queue.pop(0)).flow_run):
                    self._start(request, slot)

    def stop(self) -> None:
        for job in self.jobs.values():
            job.run.stop()
        self.jobs.clear()

    def requeue_orphans(self) -> None:
        """Put back what was taken and is not running, as after a restart. Its finished arms will be reused."""
        running = {job.request.flow_run for job in self.jobs.values()}
        for flow_run in {UUID(file.stem) for file in self.claims.glob("*.claim")} - running:
            with contextlib.suppress(ObjectNotFound):
                state = self.client.read_flow_run(flow_run).state
                if state and (state.is_pending() or state.is_running()):
                    self.client.set_flow_run_state(flow_run, states.Scheduled(name="Interrupted"), force=True)
                elif state and state.is_cancelling():
                    self.client.set_flow_run_state(flow_run, states.Cancelled(), force=True)
            self._release(flow_run)

    def _queue(self) -> list[Queued]:
        now = datetime.now(UTC)
        due = self.client.get_scheduled_flow_runs_for_deployments(list(self.kinds), now)
        queue = []
        for run in sorted(due, key=lambda run: run.expected_start_time or now):
            try:
                commit = str(self.branch.resolve(str(run.parameters.get("commit") or "")).commit)
            except CannotJudge as error:
                self.client.set_flow_run_state(run.id, states.Crashed(message=redact(str(error))))
                self.say(f"Refused a request: {error}")
            else:
                queue.append(Queued(run.id, self.kinds[UUID(str(run.deployment_id))], commit, WATCHED in run.tags))
        return queue

    def _claim(self, flow_run: UUID) -> bool:
        """Prefect lets a run become pending once, so of several servers only one gets it."""
        (self.claims / f"{flow_run}.claim").touch()
        if self.client.set_flow_run_state(flow_run, states.Pending()).status is SetStateStatus.ACCEPT:
            return True
        self._release(flow_run)
        return False

    def _release(self, flow_run: UUID) -> None:
        for suffix in (".json", ".claim"):
            (self.claims / f"{flow_run}{suffix}").unlink(missing_ok=True)

    def _start(self, request: Queued, slot: int) -> None:
        profile = (self.settings.value("profile") if request.kind == "commit" else None) or request.kind
        self.client.set_flow_run_name(request.flow_run, f"{request.kind} {request.commit[:10]}")
        self.client.set_flow_run_state(request.flow_run, states.Running())
        arguments, log = self.settings.arguments(request.commit, profile=profile), new_log(str(request.flow_run))
        run = self.start(arguments, self.claims / f"{request.flow_run}.json", log, self.slots[slot])
        self.jobs[slot] = Job(request, run)
        self.say(f"{request.kind} {request.commit[:10]}: started; see {log}")

    def _is_over(self, job: Job) -> bool:
        """A job that is over and has no answer becomes an orphan."""
        flow_run = job.request.flow_run
        try:
            state = self.client.read_flow_run(flow_run).state
        except ObjectNotFound:
            state = None
        if not (state and state.is_running()):
            job.run.stop()
            self.say(f"{job.request.kind} {job.request.commit[:10]}: stopped from Prefect")
            return True
        if job.run.process.is_alive():
            return False
        report = job.run.report()
        if job.run.lost or (report.verdict is Verdict.ERROR and self._mlflow_is_away()):
            self.losses[flow_run] = self.losses.get(flow_run, 0) + 1
            if self.losses[flow_run] < ATTEMPTS:
                return True
        self._publish(job.request, report)
        return True

    def _mlflow_is_away(self) -> bool:
        try:
            self.reach_mlflow()
        except CannotJudge as error:
            return isinstance(error, StoreAway)
        return False

    def _publish(self, request: Queued, report: Report) -> None:
        outcome, (kind, name) = Outcome(report), STATES[report.verdict]
        summary = ArtifactCreate(type="markdown", data=render_markdown(outcome), flow_run_id=request.flow_run)
        self.client.create_artifact(summary)
        self._answer(request, kind(name=name, message="Already judged. " * outcome.get("repeated", 0) + outcome.reason))

    def _answer(self, request: Queued, state: State[Any]) -> None:
        self.client.set_flow_run_state(request.flow_run, state, force=True)
        self._release(request.flow_run)
        self.say(f"{request.kind} {request.commit[:10]}: {state.name}: {state.message}")
