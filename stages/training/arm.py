"""Training one arm, with probes and evaluations along the way."""

import functools
import math
import time
from contextlib import nullcontext
from dataclasses import asdict

import torch
from torch import Tensor

from fp8gate.kernels.backends import BACKENDS, Backend
from fp8gate.stages.training.probes.gemm_check import error_and_gain
from fp8gate.stages.training.probes.inspector import Inspector
from fp8gate.stages.training.probes.model_ledger import Expectation
from fp8gate.stages.training.probes.module_names import plain_name
from fp8gate.stages.training.probes.routing import RoutingWatch
from fp8gate.stages.training.probes.taps.declared_recipe import of_backend
from fp8gate.stages.training.probes.tensors import fingerprint, sampled
from fp8gate.stages.training.trainer import Trainer, Watcher
from fp8gate.validation.arms import BASELINE, HELD_OUT, HELD_OUT_LOSS, IN_BF16, TRAIN_LOSS, Manifest, SaveCase, Sink
from fp8gate.validation.attestation import Order
from fp8gate.validation.findings import Finding
from fp8gate.validation.stage_names import CONVERGENCE

STEPS_PER_REPORT = 10
"""Reading a loss makes the host wait for the device, so several are read at once."""


class LoopHooks:
    """Accompanies an arm's loop. This one does nothing; a long run's resumes, watches and stops it."""

    def begin(self, probes: "Probes", sink: Sink) -> Sink:
        """Before the first step. Returns the sink for the loop to use."""
        return sink

    def watch(self, step: int) -> Watcher:
        return nullcontext

    def pauses_after(self, step: int) -> bool:
        return False

    def goes_on(self) -> bool:
        """Called at each pause, when the sink has had every step so far."""
        return True

    def finish(self, manifest: Manifest, findings: list[Finding]) -> tuple[Manifest, list[Finding]]:
        return manifest, findings


def train_arm(
    trainer: Trainer, sink: Sink, save_case: SaveCase | None = None, hooks: LoopHooks | None = None
) -> tuple[Manifest, list[Finding]]:
    """Train to the end, or until the loss is not finite. Returns the manifest and the probes' findings."""
    train, started, hooks = trainer.config.train, time.perf_counter(), hooks or LoopHooks()
    probes = Probes(trainer, save_case)
    evaluations = {round(train.steps * (index + 1) / train.evaluations) for index in range(train.evaluations)}
    sink = hooks.begin(probes, sink)
    if not trainer.steps_done:
        sink(0, evaluate(trainer))
    unread: dict[int, dict[str, Tensor]] = {}
    for step in range(trainer.steps_done + 1, train.steps + 1):
        watcher = hooks.watch(step)
        if probes.is_due(step):
            unread[step] = probes.step(sink, watcher)
        else:
            unread[step] = trainer.unwatched_step() if watcher is nullcontext else trainer.step(watcher)
        if step % STEPS_PER_REPORT and step not in evaluations and not hooks.pauses_after(step):
            continue
        finite = _report(unread, sink)
        if finite and step in evaluations:
            sink(step, evaluate(trainer))
        if not (hooks.goes_on() and finite):
            break
    backend = trainer.backend
    manifest: Manifest = {
        "backend": backend.label if backend else None,
        "emulated": backend.emulated if backend else None,
        "recipe": asdict(backend.recipe) if backend else None,
        "steps_done": trainer.steps_done,
        "bf16_steps": train.bf16_steps if backend else trainer.steps_done,
        "tokens": trainer.steps_done * trainer.workload.tokens_per_step,
        "parameters": trainer.parameter_count(),
        "fp8_share": probes.fp8_share,
        "seconds": time.perf_counter() - started,
        "probe_seconds": probes.seconds,
    }
    return hooks.finish(manifest, probes.findings(CONVERGENCE))


def evaluate(trainer: Trainer) -> dict[str, float]:
    """FP8's own evaluation can hide damage that the same weights show in BF16, so a candidate gets both."""

    routing = RoutingWatch(trainer.model)

    def measure() -> dict[str, float]:
        with routing.watching():
            loss = trainer.evaluate()
        names = trainer.workload.metrics if trainer.steps_done == trainer.config.train.steps else ()
        return {HELD_OUT_LOSS: loss} | {HELD_OUT + name: trainer.measure(name) for name in names}

    own = in_bf16 = measure()
    if trainer.precision.active:
        with trainer.precision.in_bf16():
            in_bf16 = measure()
    return own | {name + IN_BF16: value for name, value in in_bf16.items()} | routing.of_evaluation()


def _report(unread: dict[int, dict[str, Tensor]], sink: Sink) -> bool:
    """Send and forget the steps' metrics. False if a loss is not finite."""
    rows = {step: {name: float(value) for name, value in metrics.items()} for step, metrics in unread.items()}
    unread.clear()
    for step, row in rows.items():
        sink(step, row)
    return all(math.isfinite(row[TRAIN_LOSS]) for row in rows.values())


class Probes:
    """Takes a trainer's steps under an inspector's eye."""

    def __init__(self, trainer: Trainer, save_case: SaveCase | None = None) -> None:
        self.trainer = trainer
        self.seconds = 0.0
        """Spent in watched steps, the steps themselves included."""
        config, backend = trainer.config, trainer.backend
        layout, declared = trainer.precision.layout, of_backend(backend) if backend else None
        with trainer.whole():
            fp8, left_out = layout.select(config.layers, backend.multiple) if backend else ([], {})
        order = Order(
            precision=backend.recipe.name if backend else BASELINE,
            recipe=vars(backend.recipe) if backend else None,
            interval=config.probes.interval,
            include=list(config.layers.include),
            exclude=list(config.layers.exclude),
            accept=list(config.probes.accept),
            attention=list(config.probes.attention),
        )
        save = functools.partial(save_case, backend) if save_case and backend and backend.name in BACKENDS else None
        layers = {plain_name(name): declared if name in fp8 else None for name in layout.masters}
        expectation = Expectation(order=order, layers=layers, save=save)
        self.inspector = Inspector({"": trainer.model}, expectation, lambda: trainer.steps_done + 1)
        self.inspector.ledger.left_out |= left_out
        self.inspector.update.follow_from(trainer.steps_done + 1)
        trainer.optimiser.register_step_pre_hook(self.inspector.before_update)
        trainer.optimiser.register_step_post_hook(self.inspector.after_update)

    def is_due(self, step: int) -> bool:
        train = self.trainer.config.train
        regular = step % self.trainer.config.probes.interval == 0 and step > train.bf16_steps
        return regular or step in (train.bf16_steps + 1, train.steps)

    def step(self, sink: Sink, also: Watcher = nullcontext) -> dict[str, Tensor]:
        trainer, inspector = self.trainer, self.inspector
        if trainer.backend and trainer.switch_is_due:
            with trainer.whole():
                self._switch(trainer.backend)
        if trainer.device.type == "cuda":
            torch.cuda.synchronize(trainer.device)
        started = time.perf_counter()
        inspector.begin(warming_up=bool(trainer.backend and not trainer.precision.active))
        try:
            # A watcher of its own tells the trainer that this step is probed.
            metrics = trainer.step(lambda: also())
        finally:
            inspector.end()
        sink(trainer.steps_done, inspector.ledger.metrics)
        self.seconds += time.perf_counter() - started
        return metrics

    def _switch(self, backend: Backend) -> None:
        weights = {name: each.get_parameter("weight") for name, each in self.trainer.precision.layout.masters.items()}
        before = {name: (fingerprint(weight), sampled(weight, 0)) for name, weight in weights.items()}
        self.trainer.switch(backend)
        for name, weight in weights.items():
            if not torch.equal(fingerprint(weight), before[name][0]):
                change = error_and_gain(sampled(weight, 0), before[name][1])[0]
                text = f"the switch to FP8 changed the master weights by {change:.2%}"
                self.inspector.ledger.note("masters", name, "weight", text, self.trainer.steps_done + 1)

    @property
    def fp8_share(self) -> float:
        """Of the GEMM FLOPs."""
        return self.inspector.ledger.fp8_share

    def findings(self, stage: str) -> list[Finding]:
        with self.trainer.whole():
            own = self.inspector.findings(stage, self.trainer.steps_done)
        return self.trainer.pooled(own)
