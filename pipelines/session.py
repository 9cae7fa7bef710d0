"""The work that a flow does for its stages: training arms and running jobs, or reusing an earlier flow's."""

import copy
import shutil
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from prefect import flow

from fp8gate.conf.schema import Config
from fp8gate.pipelines.first_arms import FirstArms, with_missing_files
from fp8gate.pipelines.jobs import arm as arm_job
from fp8gate.pipelines.jobs.engine import run_job, survey
from fp8gate.pipelines.jobs.gpu_sharing import count_gpu_workers
from fp8gate.pipelines.jobs.metric_stream import Stream
from fp8gate.pipelines.prefect_records import NotPassed, log
from fp8gate.pipelines.preparation import Preparation
from fp8gate.pipelines.reuse import fingerprints, kept_results
from fp8gate.pipelines.reuse.arm_fingerprints import folder_name
from fp8gate.pipelines.reuse.trunks import Trunks, identity_of, is_current
from fp8gate.pipelines.runtime.home import make_home
from fp8gate.pipelines.tasks import WorkerCall, open_tasks, show_as_cached
from fp8gate.pipelines.tracking.tracker import Tracker
from fp8gate.pipelines.workers.local import Relay
from fp8gate.pipelines.workers.ray_transfer import CHECKPOINTS
from fp8gate.stages.convergence.design import fork_steps, uses_forks
from fp8gate.stages.protocol import Job
from fp8gate.stages.training.engines.protocol import ArmJob
from fp8gate.validation.arms import BASELINE, CONTROL, LONG, Arm, Request, read_arm
from fp8gate.validation.credentials import redacted
from fp8gate.validation.errors import CannotJudge
from fp8gate.validation.findings import Finding, Report


class Session:
    """The `Work` of one flow. Without a tracker, its arms are kept but not shown in MLflow."""

    def __init__(self, preparation: Preparation, config: Config, name: str, tracker: Tracker | None = None) -> None:
        """`name` is that of its folder of saved cases."""
        self.preparation, self.config, self.tracker, self.home = preparation, config, tracker, make_home()
        self.setup, self.meter = preparation.setup, preparation.meter
        self.saved_cases = self.home / "evidence" / name
        workers, device = preparation.workers, self.setup.hardware["device"]
        wanted = config.workers
        if not wanted and (device, config.engine.kind, config.cluster.address) == ("cuda", "torch", None):
            wanted = workers.call(self.meter.advance, count_gpu_workers, config)
        count = workers.spread(device, config.engine.ranks, wanted)
        self.tasks = open_tasks(preparation, count)
        self._first_arms = FirstArms(config)
        # fp8gate's own loop was tried in the survey, so its other workers need not wait for the first arm.
        self._first_count = count if config.engine.built_in_loop else 1
        self._start_afresh()

    def _start_afresh(self) -> None:
        self.arms: dict[Request, Arm] = {}
        self.reused_arms: set[Request] = set()
        self.reused_jobs: list[str] = []
        self.report = Report([])
        """The findings and errors so far."""
        self._expected: set[Request | str] = set()
        self._tried: set[Request] = set()

    def under(self, config: Config) -> "Session":
        """Work on the same workers, under other recipes, layers or seeds. Raises `CannotJudge` for what cannot run."""
        other = copy.copy(self)
        other.config = config
        other._start_afresh()
        if config.engine.built_in_loop:
            found = self.preparation.workers.call(self.meter.advance, survey, config)
            other.setup = replace(self.setup, backends=found.backends, emulated=found.emulated)
        return other

    @property
    def stopped(self) -> bool:
        """Whether a first baseline crashed or showed a mistake in the set-up. Nothing is trained after that."""
        return self._first_arms.refused

    @property
    def usual_arms(self) -> list[Arm]:
        """Those that trained as the settings say: not the stress ladder's, nor those without a warm-up."""
        return [arm for request, arm in self.arms.items() if request.variant in ("", LONG)]

    def say(self, line: str) -> None:
        self.meter.say(line)

    @contextmanager
    def noting_errors(self, doing: object, *recipes: str) -> Iterator[None]:
        try:
            yield
        except CannotJudge as error:
            if (
                line := f"{doing}: {with_missing_files(str(error), self.preparation.target)}"
            ) not in self.report.errors:
                self.report.errors.append(line)
                if recipes and set(recipes) <= set(self.config.recipes):
                    self.report.error_subjects[line] = list(recipes)

    def expect(self, work: Iterable[Request | Job]) -> None:
        """Count these arms and jobs in the time left, each once."""
        for each in work:
            if (key := each.name if isinstance(each, Job) else each) not in self._expected:
                self._expected.add(key)
                self.meter.expect(0 if isinstance(each, Request) and self.folder(each).is_dir() else each.steps)

    def folder(self, request: Request) -> Path:
        name = folder_name(request, self.config, self.setup)
        if request.fork and (baseline := self._baseline_of(request)):
            name += f"-{identity_of(baseline)}"
        return self.home / "arms" / name

    def train(self, requests: Iterable[Request], doing: str) -> None:
        """Forks come last, since they start from what their baselines save."""
        new = [each for each in dict.fromkeys(requests) if each not in self._tried]
        forks = [each for each in new if each.fork]
        self.expect(new)
        with Trunks(self.home) as trunks:
            jobs = {each: ArmJob(request=each) for each in (*(fork.baseline for fork in forks), *new) if not each.fork}
            for baseline in dict.fromkeys(fork.baseline for fork in forks):
                if steps := self._steps_to_save([fork for fork in forks if fork.baseline == baseline], trunks):
                    jobs[baseline] = ArmJob(request=baseline, trunk=trunks.new(), saved_steps=steps)
            self._check_first_arms(jobs, trunks, doing)
            self._train(jobs.values(), doing)
            self._train([self._fork_job(each, trunks) for each in forks if each.baseline in self.arms], doing)

    def _check_first_arms(self, jobs: dict[Request, ArmJob], trunks: Trunks, doing: str) -> None:
        while baseline := self._first_arms.next_for(list(jobs)):
            job = jobs.get(baseline) or ArmJob(request=baseline)
            if uses_forks(self.config) and not job.trunk and not self.folder(baseline).is_dir():
                # Its forks may be asked for later.
                job = replace(job, trunk=trunks.new(), saved_steps=tuple(fork_steps(self.config)))
            others = sorted(jobs.values(), key=lambda each: each.request.precision != BASELINE)
            self._train([job, *(each for each in others if each.request != baseline)][: self._first_count], doing)
            with self.noting_errors(BASELINE):
                self._first_arms.check(self.arms.get(baseline))

    def _baseline_of(self, fork: Request) -> Arm | None:
        return self.arms.get(fork.baseline) or _kept_arm(self.folder(fork.baseline))

    def _steps_to_save(self, forks: Sequence[Request], trunks: Trunks) -> tuple[int, ...]:
        """None if a kept baseline will do. One whose states are gone or out of date makes room for a new one."""
        request = forks[0].baseline
        if baseline := self._baseline_of(forks[0]):
            kept = {each for each in forks if _kept_arm(self.folder(each))}
            missing = {each.fork for each in forks if each not in kept}
            if not missing or ((states := trunks.of(baseline, missing)) and is_current(baseline, states, self.config)):
                return ()
            shutil.rmtree(baseline.folder, ignore_errors=True)
            self.arms.pop(request, None)
            self._tried.discard(request)
            self.reused_arms.discard(request)
            self._expected -= {request, *kept}
        return tuple(sorted({each.fork for each in forks}))

    def _fork_job(self, fork: Request, trunks: Trunks) -> ArmJob:
        trunk = trunks.of(self.arms[fork.baseline], {fork.fork})
        # On Ray, all that a job's path holds travels with it. Only the user's own trainer needs every step's state.
        if trunk and self.config.engine.built_in_loop:
            trunk /= str(fork.fork)
        return ArmJob(request=fork, trunk=trunk)

    def _train(self, jobs: Iterable[ArmJob], doing: str) -> None:
        by_request = {job.request: job for job in jobs if job.request not in self._tried}
        if self.stopped or not (new := {str(each): each for each in by_request}):
            return
        self._tried.update(new.values())
        self.expect(new.values())
        self.meter.begin(doing)
        arms = {each: arm for each in new.values() if (arm := _kept_arm(self.folder(each)))}
        self.reused_arms.update(arms)
        ending = self.tasks.run([self._arm_call(by_request[each]) for each in new.values() if each not in arms])
        for arm in arms.values():
            self._show_as_cached(str(arm.request))
            self._track(arm)
        for call, result in ending:
            request = new[call.title]
            with self.noting_errors(request, request.precision):
                result()
                arms[request] = read_arm(self.folder(request))
                log(f"Trained {request}")
                self._track(arms[request])
        # In the order in which they were asked for, so that a report does not depend on which ended first.
        self.arms.update({each: arms[each] for each in new.values() if each in arms})

    def run(self, jobs: Sequence[Job], doing: str) -> dict[str, list[Finding]]:
        self.expect(jobs)
        self.meter.begin(doing)
        by_name = {job.name: job for job in jobs}
        found = {job.name: kept for job in jobs if (kept := self._kept_findings(job))}
        for name in found:
            self.reused_jobs.append(name)
            self._show_as_cached(name)
            self.meter.advance(by_name[name].steps)
        calls = [WorkerCall(job.name, run_job, (self.config, self.setup, job)) for job in jobs if job.name not in found]
        for call, result in self.tasks.run(calls):
            job = by_name[call.title]
            with self.noting_errors(job.name, *job.recipes):
                found[job.name] = result()
                if job.reusable:
                    kept_results.keep(self.home, self._key(job), redacted([asdict(each) for each in found[job.name]]))
        return {name: found[name] for name in by_name if name in found}

    def _arm_call(self, job: ArmJob) -> WorkerCall:
        request, sharing = job.request, self.preparation.workers.sharing
        folder, control = self.folder(request), request.variant == CONTROL
        job = replace(job, checkpoints=self.home / CHECKPOINTS / folder.name, degraded=control, sharing=sharing)
        stream = Relay(Stream(request, self.tracker.log_rows, self.say)) if self.tracker else None
        arguments = (self.config, self.setup, job, folder, None if control else self.saved_cases, stream)
        return WorkerCall(str(request), arm_job.train, arguments)

    def _track(self, arm: Arm) -> None:
        if self.tracker:
            self.tracker.log_arm(arm)

    def _show_as_cached(self, title: str) -> None:
        self.preparation.last_task = show_as_cached(title, return_state=True).state_details.task_run_id

    def _key(self, job: Job) -> str:
        return fingerprints.of_job(job.name, list(job.recipes), self.config, self.setup)

    def _kept_findings(self, job: Job) -> list[Finding]:
        with suppress(KeyError, TypeError, ValueError):
            if job.reusable:
                return [Finding.from_json(each) for each in kept_results.recall(self.home, self._key(job)) or ()]
        return []


SESSION: ContextVar[Session] = ContextVar("session")


def subflow(session: Session, name: str, function: Callable[..., Any], **parameters: Any) -> None:
    """Run `function` as a subflow whose tasks go to the session's workers.

    The session holds processes and connections, so it cannot be a parameter: the function finds it in `SESSION`.
    """
    token = SESSION.set(session)
    try:
        options: dict[str, Any] = {"task_runner": session.tasks.runner, "persist_result": False}
        state = flow(name=f"fp8gate {name}", flow_run_name=name, **options)(function)(**parameters, return_state=True)
    finally:
        SESSION.reset(token)
    try:
        state.result()
    except NotPassed:
        return


@contextmanager
def current_session() -> Iterator[Session]:
    """Inside a subflow."""
    session = SESSION.get()
    try:
        yield session
    except BaseException:
        # Prefect waits for its task threads, and they wait for the workers.
        session.preparation.workers.close()
        raise


def _kept_arm(folder: Path) -> Arm | None:
    """One that is damaged, as after a power cut, makes room for a new one."""
    if not folder.is_dir():
        return None
    try:
        return read_arm(folder)
    except CannotJudge:
        shutil.rmtree(folder, ignore_errors=True)
        return None
