"""The flow's Prefect tasks. Each hands one job to a worker."""

import shutil
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, TypeVar

from prefect import State, task
from prefect.cache_policies import NO_CACHE
from prefect.futures import PrefectFuture

from fp8gate.conf.schema import Config
from fp8gate.pipelines.jobs.arm import train
from fp8gate.pipelines.jobs.engine import run_job
from fp8gate.pipelines.jobs.metric_stream import Stream
from fp8gate.pipelines.reuse import fingerprints, kept_results
from fp8gate.pipelines.reuse.arm_fingerprints import folder_name
from fp8gate.pipelines.runtime.progress import Meter
from fp8gate.pipelines.tracking.tracker import Tracker
from fp8gate.pipelines.workers.local import Relay, WorkerLost, Workers
from fp8gate.pipelines.workers.ray_transfer import CHECKPOINTS
from fp8gate.stages.protocol import Job
from fp8gate.stages.training.engines.protocol import ArmJob
from fp8gate.stages.training.setup import Setup
from fp8gate.validation.arms import LONG, Arm, Request, read_arm
from fp8gate.validation.credentials import redacted
from fp8gate.validation.errors import CannotJudge
from fp8gate.validation.findings import Finding

K = TypeVar("K")
T = TypeVar("T")

RETRIES = 2
"""Of a job whose worker was ended from outside. A crash or a failed check is never retried: it may be the fault."""


@dataclass(kw_only=True)
class Session:
    """What a flow's tasks share. It is kept out of their arguments, which Prefect would copy and store."""

    config: Config
    setup: Setup
    home: Path
    workers: Workers
    tracker: Tracker
    meter: Meter
    arms: dict[Request, Arm] = field(default_factory=dict)
    errors: list[str] = field(default_factory=list)
    reused: list[Request] = field(default_factory=list)
    reused_jobs: list[str] = field(default_factory=list)
    expected: set[Request | str] = field(default_factory=set)
    tried: set[Request] = field(default_factory=set)
    tasks: int = 0

    @property
    def saved_cases(self) -> Path:
        """Where failing inputs are saved."""
        return self.home / "evidence" / self.tracker.run_id

    @property
    def usual_arms(self) -> list[Arm]:
        """Those that trained as the settings say: not the stress ladder's, nor those without a warm-up."""
        return [arm for request, arm in self.arms.items() if request.variant in ("", LONG)]

    @contextmanager
    def noting_errors(self, doing: object, *recipes: str) -> Iterator[None]:
        """What cannot be judged keeps the flow from passing, but not from judging the rest."""
        try:
            yield
        except CannotJudge as error:
            if (line := f"{doing}: {error}") not in self.errors:
                self.errors.append(line)

    def gather(self, futures: Mapping[K, PrefectFuture[T]], describe: Callable[[K], object] = str) -> dict[K, T]:
        """The results of the tasks that gave one."""
        self.tasks += len(futures)
        results = {}
        for key, future in futures.items():
            with self.noting_errors(describe(key)):
                results[key] = future.result()
        return results

    def expect(self, work: Iterable[Request | Job]) -> None:
        """Count these arms and jobs in the time left, each once."""
        for each in work:
            if (key := each.name if isinstance(each, Job) else each) not in self.expected:
                self.expected.add(key)
                self.meter.expect(0 if isinstance(each, Request) and self.folder(each).is_dir() else each.steps)

    def train(self, requests: Iterable[Request], doing: str) -> None:
        if new := [request for request in dict.fromkeys(requests) if request not in self.tried]:
            self.tried.update(new)
            self.expect(new)
            self.meter.begin(doing)
            self.arms.update(self.gather({request: train_arm.submit(request) for request in new}))

    def run(self, jobs: Sequence[Job], doing: str) -> dict[str, list[Finding]]:
        self.expect(jobs)
        self.meter.begin(doing)
        return self.gather({job.name: do_job.submit(job) for job in jobs})

    def say(self, line: str) -> None:
        self.meter.say(line)

    def folder(self, request: Request) -> Path:
        return self.home / "arms" / folder_name(request, self.config, self.setup)


SESSION: ContextVar[Session] = ContextVar("session")


def _worker_was_lost(task: object, run: object, state: State[Any]) -> bool:
    if lost := isinstance(state.data, WorkerLost):
        SESSION.get().meter.say(f"Note: {state.data}; trying again")
    return lost


_OPTIONS: dict[str, Any] = {
    "cache_policy": NO_CACHE,
    "persist_result": False,
    "retries": RETRIES,
    "retry_condition_fn": _worker_was_lost,
}


@task(task_run_name="{request}", **_OPTIONS)
def train_arm(request: Request) -> Arm:
    """A finished arm with the same fingerprint is reused."""
    session = SESSION.get()
    folder = session.folder(request)
    if arm := _kept_arm(folder):
        session.reused.append(request)
    else:
        work = session.home / CHECKPOINTS / folder.name
        stream = Relay(Stream(request, session.tracker.log_rows, session.meter.say))
        arguments = (
            session.config,
            session.setup,
            ArmJob(request=request, checkpoints=work),
            folder,
            session.saved_cases,
            stream,
        )
        session.workers.call(session.meter.advance, train, *arguments)
        arm = read_arm(folder)
    session.tracker.log_arm(arm)
    return arm


def _kept_arm(folder: Path) -> Arm | None:
    """One that is damaged, as after a power cut, makes room for a new one."""
    if not folder.is_dir():
        return None
    try:
        return read_arm(folder)
    except CannotJudge:
        shutil.rmtree(folder, ignore_errors=True)
        return None


@task(task_run_name="{job.name}", **_OPTIONS)
def do_job(job: Job) -> list[Finding]:
    session = SESSION.get()
    key = fingerprints.of_job(job.name, list(job.recipes), session.config, session.setup) if job.reusable else None
    with suppress(KeyError, TypeError, ValueError):
        if key and (kept := [Finding.from_json(each) for each in kept_results.recall(session.home, key) or ()]):
            session.reused_jobs.append(job.name)
            session.meter.advance(job.steps)
            return kept
    findings = session.workers.call(session.meter.advance, run_job, session.config, session.setup, job)
    if key:
        kept_results.keep(session.home, key, redacted([asdict(each) for each in findings]))
    return findings
