"""In a worker: training one arm on the engine, and writing its folder."""

import functools
import time
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path

from filelock import FileLock

from fp8gate.conf.schema import Config
from fp8gate.pipelines.jobs.engine import engine_for
from fp8gate.pipelines.jobs.metric_stream import Batcher, Rows
from fp8gate.pipelines.reuse import trunks
from fp8gate.pipelines.reuse.arm_fingerprints import inputs_of
from fp8gate.pipelines.reuse.tree_digests import WorkingFiles
from fp8gate.pipelines.workers.local import Advance
from fp8gate.stages.training.engines.protocol import ArmJob, Engine
from fp8gate.stages.training.setup import Setup
from fp8gate.validation.arms import LONG, TRAIN_LOSS, ArmWriter
from fp8gate.validation.errors import CannotJudge


def train(
    advance: Advance,
    config: Config,
    setup: Setup,
    job: ArmJob,
    folder: Path,
    saved_cases: Path | None = None,
    stream: Callable[[Rows], object] | None = None,
) -> None:
    """`folder` is the arm's, two levels below the home."""
    from fp8gate.stages.conformance.alone.suites import save_layer

    save_case = functools.partial(save_layer, saved_cases) if saved_cases else None
    job = replace(job, outputs=folder.parent.parent / "outputs", save_case=save_case)
    write_arm(engine_for(config, setup), job, folder, setup, advance, stream)


def write_arm(
    engine: Engine, job: ArmJob, folder: Path, setup: Setup, advance: Advance, stream: Callable[[Rows], object] | None
) -> None:
    """A long arm sends `stream` its metrics as it trains, and only one flow at a time uses its checkpoints."""
    request, files, done = job.request, WorkingFiles(), 0
    if request.fork and not job.trunk:
        raise CannotJudge("another flow has removed the state that its baseline saved; run again")
    long = request.variant == LONG
    batcher = Batcher(stream) if long and stream else None
    work = job.checkpoints if long else None
    with FileLock(work.with_name(f".{work.name}.lock")) if work else nullcontext():
        if long and folder.is_dir():
            return
        with ArmWriter(folder, request) as writer:
            clock = [(0, time.time())]

            def sink(step: int, metrics: Mapping[str, float]) -> None:
                nonlocal done
                writer(step, metrics)
                if batcher:
                    batcher(step, metrics)
                if TRAIN_LOSS in metrics and step > done:
                    advance(step - done)
                    done = step
                    # Another trainer's metrics all arrive when it has ended.
                    if engine.config.engine.built_in_loop and step >= clock[-1][0] + max(10, request.steps // 100):
                        clock.append((step, time.time()))

            manifest, findings = engine.train(replace(job, folder=writer.draft), files, sink)
            manifest["clock"] = [*(each for each in clock if each[0] < done), (done, time.time())]
            engine.require_unchanged(setup, files)
            if job.saved_steps and job.trunk:
                manifest["trunk"] = trunks.describe(job.trunk, job.saved_steps, engine.config)
            manifest["sharing"] = job.sharing
            writer.finish(manifest | {"inputs": inputs_of(request, engine.config, setup)}, findings)
