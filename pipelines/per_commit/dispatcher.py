"""The loop of `fp8gate serve`: it queues new commits in Prefect, and gives each free set of GPUs one flow run.

Prefect's engine runs each flow and sets its states. What its own runners lack is here: dropping superseded commits,
a set of GPUs for each flow, and going on after a restart.
"""

import contextlib
import os
import signal
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime
from pathlib import Path
from typing import Any
from uuid import UUID

from prefect import State, states
from prefect.client.orchestration import SyncPrefectClient
from prefect.client.schemas.responses import SetStateStatus
from prefect.exceptions import ObjectNotFound

from fp8gate.pipelines.per_commit.queue import Branch, Queued, superseded
from fp8gate.pipelines.per_commit.served_flow import ENTRY_POINT, environment_for
from fp8gate.pipelines.runtime.home import new_log
from fp8gate.pipelines.target import Arguments
from fp8gate.pipelines.tracking.tracker import StoreAway, open_client
from fp8gate.stages.training.engines.command.run_program import Supervised
from fp8gate.validation.credentials import redact, scrubbed
from fp8gate.validation.errors import CannotJudge, describe_exit

WATCHED = "watched"
ATTEMPTS = 3
"""Of a flow whose process is ended from outside, or that cannot reach MLflow."""


class FlowProcess:
    """Prefect's engine, on one flow run. It loads fp8gate's entry point, whatever the deployment says by now."""

    def __init__(self, flow_run: UUID, environment: Mapping[str, str], log: Path) -> None:
        self._logging = contextlib.ExitStack()
        self.log = self._logging.enter_context(scrubbed(log))
        whole = {**os.environ, **environment, "PREFECT__FLOW_ENTRYPOINT": ENTRY_POINT}
        self._program = Supervised([sys.executable, "-P", "-m", "prefect.engine", str(flow_run)], None, whole, log)

    def exit_code(self) -> int | None:
        return self._program.wait(0)

    def stop(self) -> None:
        self._program.stop()
        self._logging.close()


@dataclass(frozen=True)
class Started:
    request: Queued
    process: FlowProcess


@dataclass(kw_only=True)
class Dispatcher:
    """The queue lives in Prefect, so it outlasts this process. Any step may be cut short by an outage, and repeated."""

    client: SyncPrefectClient
    kinds: Mapping[UUID, str]
    """By deployment."""
    branch: Branch
    arguments: Arguments
    slots: Sequence[Mapping[str, str]]
    """For each flow that may run at once, its environment variables. There are none if a work pool runs the flows."""
    claims: Path
    """Holds a file for each request that this server has taken and not answered."""
    say: Callable[[str], None]
    start: Callable[..., FlowProcess] = FlowProcess
    reach_mlflow: Callable[[], object] = open_client
    jobs: dict[int, Started] = field(default_factory=dict)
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
            job.process.stop()
        self.jobs.clear()

    def requeue_orphans(self) -> None:
        """Put back what was taken and is not running, as after a restart. Its finished arms will be reused."""
        running = {job.request.flow_run for job in self.jobs.values()}
        for flow_run in {UUID(file.stem) for file in self.claims.glob("*.claim")} - running:
            with contextlib.suppress(ObjectNotFound):
                state = self.client.read_flow_run(flow_run).state
                # The engine calls a flow run crashed when it is told to stop.
                if state and (state.is_pending() or state.is_running() or state.is_crashed()):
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
        (self.claims / f"{flow_run}.claim").unlink(missing_ok=True)

    def _start(self, request: Queued, slot: int) -> None:
        name, log = f"{request.kind} {request.commit[:10]}", new_log(str(request.flow_run))
        self.client.update_flow_run(request.flow_run, name=name, parameters={"commit": request.commit})
        environment = environment_for(request.kind, self.branch.name, self.arguments) | dict(self.slots[slot])
        self.jobs[slot] = Started(request, self.start(request.flow_run, environment, log))
        self.say(f"{name}: started; see {log}")

    def _is_over(self, job: Started) -> bool:
        """A job that is over and still claimed becomes an orphan."""
        request, code = job.request, job.process.exit_code()
        try:
            state = self.client.read_flow_run(request.flow_run).state
        except ObjectNotFound:
            state = None
        if not state or state.is_cancelling() or state.is_cancelled():
            job.process.stop()
            with contextlib.suppress(ObjectNotFound):
                self._answer(request, states.Cancelled(message="stopped from Prefect"))
            return True
        if code is None:
            return False
        job.process.stop()
        judged = state.is_completed() or state.is_failed()
        if not judged and (-code in (signal.SIGKILL, signal.SIGTERM) or self._mlflow_is_away()):
            self.losses[request.flow_run] = self.losses.get(request.flow_run, 0) + 1
            if self.losses[request.flow_run] < ATTEMPTS:
                return True
        if state.is_final():
            self._tell(request, state)
        else:
            cause = f"the flow's process {describe_exit(code)}; see {job.process.log}"
            self._answer(request, states.Crashed(message=cause))
        return True

    def _mlflow_is_away(self) -> bool:
        try:
            self.reach_mlflow()
        except CannotJudge as error:
            return isinstance(error, StoreAway)
        return False

    def _answer(self, request: Queued, state: State[Any]) -> None:
        self.client.set_flow_run_state(request.flow_run, state, force=True)
        self._tell(request, state)

    def _tell(self, request: Queued, state: State[Any]) -> None:
        self._release(request.flow_run)
        self.say(f"{request.kind} {request.commit[:10]}: {state.name}: {state.message}")
