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
from fp8gate.pipelines.jobs import stages as jobs
from fp8gate.pipelines.jobs.metric_stream import Stream
from fp8gate.pipelines.reuse import fingerprints, kept_results
from fp8gate.pipelines.reuse.survey import Setup, folder_name
from fp8gate.pipelines.runtime.progress import Meter
from fp8gate.pipelines.tracking.tracker import Tracker
from fp8gate.pipelines.workers.local import Relay, WorkerLost, Workers
from fp8gate.pipelines.workers.ray_transfer import CHECKPOINTS
from fp8gate.validation.arms import LONG, Arm, Request, read_arm
from fp8gate.validation.credentials import redacted
from fp8gate.validation.errors import CannotJudge
from fp8gate.validation.findings import Finding
from fp8gate.validation.stage_names import THROUGHPUT

K = TypeVar("K")
T = TypeVar("T")

CONFORMANCE_STEPS = 150
"""About what one recipe's conformance costs, for the progress bar."""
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
    expected: set[Request] = field(default_factory=set)
    tasks: int = 0

    @property
    def evidence(self) -> Path:
        """Where failing inputs are saved."""
        return self.home / "evidence" / self.tracker.run_id

    @property
    def usual_arms(self) -> list[Arm]:
        """Those that trained as the settings say: not the stress ladder's, nor those without a warm-up."""
        return [arm for request, arm in self.arms.items() if request.variant in ("", LONG)]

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
        self.arms.update(self.gather({request: train_arm.submit(request) for request in new}))

    def once(
        self, name: str, job: Callable[..., list[Finding]], *args: Any, recipes: Sequence[str] | None = None
    ) -> list[Finding]:
        """The findings of `job(advance, config, setup, *args)`, unless an earlier flow kept them.

        `recipes` are those that the job depends on; by default, all.
        """
        key = fingerprints.of_job(name, list(recipes or self.config.recipes), self.config, self.setup)
        with suppress(KeyError, TypeError, ValueError):
            if kept := [Finding.from_json(each) for each in kept_results.recall(self.home, key) or ()]:
                self.reused_jobs.append(name)
                return kept
        findings = self.workers.call(self.meter.advance, job, self.config, self.setup, *args)
        kept_results.keep(self.home, key, redacted([asdict(each) for each in findings]))
        return findings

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


@task(task_run_name="conformance of {recipe}", **_OPTIONS)
def check_conformance(recipe: str) -> list[Finding]:
    session = SESSION.get()
    findings = session.once(f"conformance of {recipe}", jobs.conformance, recipe, session.evidence, recipes=[recipe])
    session.meter.advance(CONFORMANCE_STEPS)
    return findings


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
        arguments = (session.config, session.setup, request, folder, session.evidence, work, stream)
        session.workers.call(session.meter.advance, jobs.arm, *arguments)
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


@task(task_run_name=THROUGHPUT, **_OPTIONS)
def measure_throughput(recipes: Sequence[str]) -> list[Finding]:
    return SESSION.get().once(THROUGHPUT, jobs.throughput, recipes, recipes=recipes)
