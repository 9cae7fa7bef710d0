"""Training the arm that a request names, in fp8gate's own loop."""

import copy
from dataclasses import replace
from typing import TYPE_CHECKING

from fp8gate.conf.schema import Config
from fp8gate.kernels.backends import Backend
from fp8gate.stages.training.arm import LoopHooks, train_arm
from fp8gate.stages.training.attach.degrade import degrade
from fp8gate.stages.training.engines.protocol import ArmJob
from fp8gate.stages.training.forking import ForkedTraining, SaveStates, StartFromState
from fp8gate.stages.training.kept_weights import keeps_weights, save_weights
from fp8gate.stages.training.long_run import LongRun
from fp8gate.stages.training.trainer import Trainer
from fp8gate.validation.arms import BASELINE, LADDER, LONG, NO_WARMUP, Manifest, Request, Sink
from fp8gate.validation.findings import Finding

if TYPE_CHECKING:
    from fp8gate.stages.training.engines.local import LocalEngine


def run_arm(engine: "LocalEngine", sink: Sink, job: ArmJob) -> tuple[Manifest, list[Finding]]:
    """A job for `LocalEngine.run`."""
    request = job.request
    backend = None if request.precision == BASELINE else engine.backends[request.precision]
    if backend and job.degraded:
        backend = _degraded(backend)
    with engine.trainer(config_for(request, engine.config), seed=request.seed, backend=backend) as trainer:
        if request.variant == LADDER:
            trainer.ladder = engine.config.stability.ladder.multiple
            # Its probes meet tensors that have been broken on purpose, which are not worth saving.
            return train_arm(trainer, sink)
        outcome = train_arm(trainer, sink, job.save_case, _hooks_for(trainer, job))
        if job.folder and keeps_weights(engine.config, request):
            with trainer.whole(), trainer.precision.in_bf16():
                state = trainer.model_state()
                if trainer.rank == 0:
                    save_weights(state, job.folder)
        return outcome


def _hooks_for(trainer: Trainer, job: ArmJob) -> LoopHooks | None:
    if job.trunk and job.request.fork:
        return StartFromState(trainer, job.trunk, job.request.fork)
    if job.trunk:
        return SaveStates(trainer, {step: job.trunk / str(step) for step in job.saved_steps})
    return LongRun(trainer, job.checkpoints) if job.request.variant == LONG and job.checkpoints else None


def config_for(request: Request, config: Config) -> Config:
    train = replace(config.train, steps=request.steps)
    if request.fork:
        train = ForkedTraining(**vars(train), fork=request.fork)
    elif request.variant == NO_WARMUP:
        train = replace(train, bf16_warmup=0.0)
    elif request.variant == LADDER:
        # FP8 starts on the first rung, however many there are.
        rungs = config.stability.ladder.rungs
        train = replace(train, evaluations=rungs, bf16_warmup=train.bf16_warmup / rungs)
    return replace(config, train=train)


def _degraded(healthy: Backend) -> Backend:
    backend = copy.copy(healthy)
    vars(backend)["linear"] = lambda master: degrade(healthy.linear(master))
    return backend
