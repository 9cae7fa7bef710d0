"""From a trainer's log to an arm's curves, with steps counted from 1."""

from pathlib import Path

import numpy as np

from fp8gate.conf.command import CommandConfig
from fp8gate.validation.arms import BASELINE, GRADIENT_NORM, HELD_OUT_LOSS, HELD_OUT_LOSS_BF16, TRAIN_LOSS, Request
from fp8gate.validation.curve import Curve
from fp8gate.validation.errors import CannotJudge
from fp8gate.validation.logs import Log, names, read_log
from fp8gate.validation.rules.set_up import ONE_STEP_TOO_MANY

GRADIENT_NORMS = ("grad norm", "gradient norm", "train grad norm", "train gradient norm")
LEAST_LOGGED = 0.9
"""The share of the steps that the training loss must reach: trainers log it every so many."""


def read_curves(file: Path, engine: CommandConfig, request: Request) -> tuple[dict[str, Curve], list[str]]:
    """Also returns why the log may hide a failure. Raises `CannotJudge` for a run of another length."""
    log = read_log(file, also=[*GRADIENT_NORMS, *filter(None, (engine.metric, engine.metric_in_bf16))]).revealed()
    if (training := log.training()) is None:
        raise CannotJudge(f"{file} has no training loss; {log.contents()}")
    found = {TRAIN_LOSS: training}
    wanted = set(map(names.key, GRADIENT_NORMS))
    if norms := [curve for name, curve in log.curves.items() if names.key(name) in wanted]:
        found[GRADIENT_NORM] = norms[0]
    diverged = not np.isfinite(training.values).all()
    try:
        found |= _held_out(log, engine, request)
    except CannotJudge:
        if not diverged:
            raise
    start, last = engine.checkpoint_step, engine.checkpoint_step + request.steps
    from_zero = training.steps[0] in (start, start + request.fork) and training.steps[-1] < last
    curves = {}
    for name, curve in found.items():
        if (axis := log.axes[curve.metric]) != "step":
            raise CannotJudge(f"{file} counts {curve.metric!r} in {axis}s; name a log that has steps in engine.log")
        kept = curve.steps >= start
        steps = curve.steps[kept] - start + (from_zero and curve.steps[-1] < last)
        reached = int(steps[-1]) if len(steps) else 0
        least = {TRAIN_LOSS: LEAST_LOGGED * request.steps, GRADIENT_NORM: 0}.get(name, request.steps)
        if reached > request.steps:
            hint = "set engine.checkpoint_step" if engine.checkpoint else "does the trainer read {steps}?"
            hint = ONE_STEP_TOO_MANY if reached == request.steps + 1 else hint
            raise CannotJudge(f"{curve.metric!r} goes on to step {curve.steps[-1]}, past step {last}; {hint}")
        if reached < least and not diverged:
            raise CannotJudge(f"the run is short: {curve.metric!r} ends at step {curve.steps[-1]} of {last}")
        if len(steps):
            curves[name] = Curve(name, steps, curve.values[kept])
    return curves, [note.message for note in log.notes if note.blocks]


def _held_out(log: Log, engine: CommandConfig, request: Request) -> dict[str, Curve]:
    if engine.metric:
        own = log.curve(engine.metric)
    else:
        other = names.key(engine.metric_in_bf16 or "")
        candidates = [name for name in log.held_out_names() if names.key(name) != other]
        if len(candidates) != 1:
            raise CannotJudge(f"{log.name} needs one held-out loss, or engine.metric to name it; {log.contents()}")
        own = log.curve(candidates[0])
    if request.precision == BASELINE:
        return {HELD_OUT_LOSS: own, HELD_OUT_LOSS_BF16: own}
    return {HELD_OUT_LOSS: own} | (
        {HELD_OUT_LOSS_BF16: log.curve(engine.metric_in_bf16)} if engine.metric_in_bf16 else {}
    )
