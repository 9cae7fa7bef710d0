"""What a flow needs before its first stage: workers, and their survey of the machine. Prefect is not loaded here."""

import importlib
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, replace
from pathlib import Path
from uuid import UUID

from fp8gate.conf.schema import Config
from fp8gate.pipelines.first_arms import with_missing_files
from fp8gate.pipelines.jobs.engine import load_libraries, survey
from fp8gate.pipelines.runtime.home import make_home, naming_a_full_disk, switch_off_telemetry
from fp8gate.pipelines.runtime.housekeeping import flow_log
from fp8gate.pipelines.runtime.progress import Meter
from fp8gate.pipelines.settings import load_policy, options
from fp8gate.pipelines.target import Arguments, Target, open_target
from fp8gate.pipelines.workers.local import Workers
from fp8gate.pipelines.workers.ray_cluster import open_workers
from fp8gate.stages.training.setup import Setup
from fp8gate.validation.errors import CannotJudge
from fp8gate.validation.findings import Report
from fp8gate.validation.gate.evidence import Evidence
from fp8gate.validation.gate.policy import foreseen


@dataclass(kw_only=True)
class Preparation:
    target: Target
    setup: Setup
    workers: Workers
    meter: Meter
    report: Report | None = None
    """The flow's, once it has one. It stands whatever then becomes of Prefect's server."""
    last_task: UUID | None = None
    """The Prefect task that ended last."""


_AHEAD: ContextVar[Preparation | None] = ContextVar("preparation", default=None)


@contextmanager
def prepared(arguments: Arguments) -> Iterator[Preparation]:
    """A command prepares while Prefect's server starts, and its flow takes that over. Any other flow does it now."""
    if ahead := _AHEAD.get():
        yield ahead
        return
    with open_target(arguments) as target, flow_log() as log, prepare(target, log) as preparation:
        yield preparation


@contextmanager
def prepare(target: Target, log: Path) -> Iterator[Preparation]:
    """Refuses what cannot run. The workers write to `log`."""
    config = target.config
    switch_off_telemetry()
    with (
        naming_a_full_disk(make_home()),
        open_workers(config, target.directory, log) as workers,
        Meter() as meter,
    ):
        workers.grow_to(1)
        with ThreadPoolExecutor(1) as thread:
            surveying = thread.submit(workers.call, meter.advance, survey, config, target.out_of_bounds)
            try:
                # These take as long to import here as torch does in the worker.
                for module in ("mlflow.tracking", "prefect.flow_engine"):
                    if not surveying.done():
                        importlib.import_module(module)
                setup = surveying.result()
            except BaseException as error:
                # This ends the survey, so that its thread is over before the workers' cluster is left.
                workers.close()
                if isinstance(error, CannotJudge):
                    error.args = (with_missing_files(str(error), target),)
                raise
        target.require_unmoved()
        token = _AHEAD.set(preparation := Preparation(target=target, setup=setup, workers=workers, meter=meter))
        try:
            yield preparation
        finally:
            _AHEAD.reset(token)


def load_other_workers(preparation: Preparation) -> None:
    """On a CPU, start the workers that the flow will want, and wait until they have imported torch."""
    config, workers = preparation.target.config, preparation.workers
    if preparation.setup.hardware["device"] != "cpu" or config.cluster.address or not config.engine.built_in_loop:
        return
    count = workers.spread("cpu", config.engine.ranks, config.workers)
    # The newest workers are the first to be given a job. What goes wrong in one is reported by its first real job.
    with ThreadPoolExecutor(count) as threads:
        for _ in range(count - 1):
            threads.submit(workers.call, preparation.meter.advance, load_libraries)


def introduction(target: Target, setup: Setup, evidence: Evidence) -> str:
    """What is about to be judged, and whether the gate would take the result."""
    config, file = target.config, target.file or "no config file"
    lines = [f"Judging {evidence.model}, in {target.again.repo.resolve()}, with {file}"]
    lines += [f"Profile {config.profile}, {target.revision}", "Each arm is a run of your own trainer"]
    if config.engine.built_in_loop:
        lines[1] += f": {setup.parameters / 1e6:.3g}M parameters on {setup.hardware['name']}"
        lines[2] = "Backends: " + ", ".join(f"{recipe} on {setup.backend_label(recipe)}" for recipe in config.recipes)
    notes = list(setup.notes)
    if target.revision.commit and (refusals := foreseen_refusals(evidence, config, setup)):
        notes.append(f"the gate's default {config.profile} policy would refuse this flow: {'; '.join(refusals)}")
    return "\n".join([*lines, *(f"Note: {note}" for note in notes)])


def foreseen_refusals(evidence: Evidence, config: Config, setup: Setup) -> list[str]:
    """Why the profile's default policy would refuse the flow, whatever it finds."""
    if config.profile not in options("policy"):
        return [f"no policy asks for the profile {config.profile}"]
    expected = replace(evidence, fp8_share=setup.fp8_share or 0.0)
    return foreseen(expected, config.stages, load_policy(config.profile, None, default=config.profile))
