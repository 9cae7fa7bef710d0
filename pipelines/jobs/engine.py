"""In a worker: opening the engine, surveying the machine, and running a stage's job."""

import gc
import importlib
from pathlib import Path

from fp8gate.conf.schema import Config
from fp8gate.pipelines.reuse.tree_digests import WorkingFiles
from fp8gate.pipelines.reuse.used_files import watch_reads
from fp8gate.pipelines.runtime.garbage import rarely_collected
from fp8gate.pipelines.workers.local import Advance
from fp8gate.stages.protocol import Job, open_stage
from fp8gate.stages.training.engines.protocol import Engine, open_engine
from fp8gate.stages.training.setup import Setup
from fp8gate.validation.findings import Finding

_engine: Engine | None = None


def engine_for(config: Config, setup: Setup | None = None) -> Engine:
    """A worker loads the data once. With `setup`, it must still be as the flow found it."""
    global _engine
    if _engine is None or _engine.config != config:
        if config.names_own_code:
            watch_reads(WorkingFiles().root)
        is_first = _engine is None
        with rarely_collected():
            _engine = open_engine(config)
        if is_first:
            # The libraries stay for good, and each arm that records a graph would spend half a second scanning them.
            gc.freeze()
    if setup:
        _engine.require_unchanged(setup, WorkingFiles())
    return _engine


def load_libraries(advance: Advance) -> None:
    with rarely_collected():
        importlib.import_module("fp8gate.stages.training.engines.local")


def survey(advance: Advance, config: Config, out_of_bounds: Path | None = None) -> Setup:
    """Refuse what cannot run, before any work starts. No code may come from `out_of_bounds`."""
    from fp8gate.stages.training.import_target import require_no_imports_from

    engine = engine_for(config)
    setup = engine.survey(WorkingFiles())
    for name in config.stages:
        open_stage(name).require_fit(engine)
    if out_of_bounds and config.engine.built_in_loop:
        require_no_imports_from(out_of_bounds)
    return setup


def run_job(advance: Advance, config: Config, setup: Setup, job: Job) -> list[Finding]:
    done = 0.0

    def advance_by(share: float) -> None:
        nonlocal done
        advance(round(job.steps * (done + share)) - round(job.steps * done))
        done += share

    findings = job.function(engine_for(config, setup), advance_by, *job.arguments)
    engine_for(config, setup)
    advance_by(1 - done)
    return findings
