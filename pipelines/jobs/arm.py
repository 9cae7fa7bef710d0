"""In a worker: training one arm on the plan's engine, and writing its folder."""

from collections.abc import Callable, Mapping
from contextlib import nullcontext
from pathlib import Path
from typing import Any

from filelock import FileLock

from fp8gate.pipelines.jobs.metric_stream import Batcher, Rows
from fp8gate.pipelines.workers.local import Advance
from fp8gate.stages.training.engines.local import Plan
from fp8gate.stages.training.long_run import run_request
from fp8gate.validation.arms import LONG, TRAIN_LOSS, ArmWriter, Request


def write_arm(
    plan: Plan,
    request: Request,
    folder: Path,
    inputs: Mapping[str, Any],
    *,
    evidence: Path,
    work: Path | None,
    advance: Advance,
    stream: Callable[[Rows], object] | None,
) -> None:
    """A long arm keeps its checkpoints in `work`, which one flow uses at a time, and sends `stream` its metrics."""
    long = request.variant == LONG
    batcher = Batcher(stream) if long and stream else None
    with FileLock(work.with_name(f".{work.name}.lock")) if long and work else nullcontext():
        if long and folder.is_dir():
            return
        with ArmWriter(folder, request) as writer:

            def sink(step: int, metrics: Mapping[str, float]) -> None:
                writer(step, metrics)
                if batcher:
                    batcher(step, metrics)
                if TRAIN_LOSS in metrics:
                    advance(1)

            manifest, findings = plan.run(run_request, sink, request, evidence, work, writer.draft)
            writer.finish(manifest | {"inputs": inputs}, findings)
