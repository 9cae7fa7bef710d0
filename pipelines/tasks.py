"""The flow's Prefect tasks. Each hands one job to a worker."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

from prefect import task
from prefect.cache_policies import NO_CACHE
from prefect.futures import PrefectFuture

from fp8gate.conf.schema import Config
from fp8gate.pipelines import jobs
from fp8gate.pipelines.progress import Meter
from fp8gate.pipelines.setup import Setup, folder_name
from fp8gate.pipelines.tracking import Tracker
from fp8gate.pipelines.workers import Workers
from fp8gate.validation.arms import Arm, Request, read_arm
from fp8gate.validation.errors import CannotJudge
from fp8gate.validation.findings import Finding

K = TypeVar("K")
T = TypeVar("T")

CONFORMANCE_STEPS = 150
"""About what one recipe's conformance costs, for the progress bar."""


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
    expected: set[Request] = field(default_factory=set)
    tasks: int = 0

    @property
    def evidence(self) -> Path:
        """Where failing inputs are saved."""
        return self.home / "evidence" / self.tracker.run_id

    @contextmanager
    def noting_errors(self, doing: object) -> Iterator[None]:
        """What cannot be judged keeps the flow from passing, but not from judging the rest."""
        try:
            yield
        except CannotJudge as error:
            self.errors.append(f"{doing}: {error}")

    def gather(self, futures: Mapping[K, PrefectFuture[T]], describe: Callable[[K], object] = str) -> dict[K, T]:
        """The results of the tasks that gave one."""
        self.tasks += len(futures)
        results = {}
        for key, future in futures.items():
            with self.noting_errors(describe(key)):
                results[key] = future.result()
        return results

    def expect(self, requests: Iterable[Request]) -> None:
        """Count these arms in the time left, each once."""
        new = set(requests) - self.expected
        self.expected |= new
        self.meter.expect(sum(request.steps for request in new if not self.folder(request).is_dir()))

    def train(self, requests: Iterable[Request], doing: str) -> None:
        """Add these arms to `arms`, side by side."""
        new = [request for request in dict.fromkeys(requests) if request not in self.arms]
        self.expect(new)
        self.meter.begin(doing)
        for request in self.gather({request: train_arm.submit(request) for request in new}):
            self.arms[request] = read_arm(self.folder(request))

    def folder(self, request: Request) -> Path:
        return self.home / "arms" / folder_name(request, self.config, self.setup)


SESSION: ContextVar[Session] = ContextVar("session")
_OPTIONS: dict[str, Any] = {"cache_policy": NO_CACHE, "persist_result": False}


@task(task_run_name="conformance of {recipe}", **_OPTIONS)
def check_conformance(recipe: str) -> list[Finding]:
    session = SESSION.get()
    advance = session.meter.advance
    findings = session.workers.call(advance, jobs.conformance, session.config, session.setup, recipe, session.evidence)
    advance(CONFORMANCE_STEPS)
    return findings


@task(task_run_name="{request}", **_OPTIONS)
def train_arm(request: Request) -> Path:
    """A finished arm with the same fingerprint is reused."""
    session = SESSION.get()
    folder = session.folder(request)
    if folder.is_dir():
        session.reused.append(request)
    else:
        arguments = (session.config, session.setup, request, folder, session.evidence)
        session.workers.call(session.meter.advance, jobs.arm, *arguments)
    session.tracker.log_arm(read_arm(folder))
    return folder


@task(task_run_name="throughput", **_OPTIONS)
def measure_throughput(recipes: Sequence[str]) -> list[Finding]:
    session = SESSION.get()
    return session.workers.call(session.meter.advance, jobs.throughput, session.config, session.setup, recipes)
