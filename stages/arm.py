"""Training one arm, with probes and evaluations along the way."""

import functools
import math
import time
from collections import Counter
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from fp8gate.kernels.backends import BACKENDS, Backend
from fp8gate.stages.conformance import save_layer
from fp8gate.stages.layout import bias_of
from fp8gate.stages.probes.flops import flop_shares
from fp8gate.stages.probes.inspector import Inspector, Problem, Watched
from fp8gate.stages.trainer import Trainer
from fp8gate.validation.arms import BASELINE, HELD_OUT, HELD_OUT_LOSS, IN_BF16, TRAIN_LOSS
from fp8gate.validation.findings import Finding

Sink = Callable[[int, Mapping[str, float]], None]
"""Takes a step, counted from 1, and its metrics. Step 0 is the untrained model."""
STEPS_PER_REPORT = 10
"""Reading a loss makes the host wait for the device, so several are read at once."""


def train_arm(trainer: Trainer, sink: Sink, evidence: Path | None = None) -> tuple[dict[str, Any], list[Finding]]:
    """Train to the end, or until the loss is not finite. Returns the manifest and the probes' findings."""
    train, started = trainer.config.train, time.perf_counter()
    probes = Probes(trainer, evidence)
    evaluations = {round(train.steps * (index + 1) / train.evaluations) for index in range(train.evaluations)}
    sink(0, evaluate(trainer))
    unread: dict[int, dict[str, Tensor]] = {}
    for step in range(1, train.steps + 1):
        unread[step] = probes.step(sink) if probes.is_due(step) else trainer.step()
        if step % STEPS_PER_REPORT and step not in evaluations:
            continue
        if not _report(unread, sink):
            break
        if step in evaluations:
            sink(step, evaluate(trainer))
    backend = trainer.backend
    manifest = {
        "backend": backend.label if backend else None,
        "emulated": backend.emulated if backend else None,
        "recipe": vars(backend.recipe) if backend else None,
        "steps_done": trainer.steps_done,
        "bf16_steps": train.bf16_steps if backend else trainer.steps_done,
        "tokens": trainer.steps_done * trainer.workload.tokens_per_step,
        "parameters": sum(each.numel() for each in trainer.model.parameters()),
        "fp8_share": probes.fp8_share,
        "seconds": time.perf_counter() - started,
        "probe_seconds": probes.seconds,
    }
    return manifest, probes.findings("convergence")


def evaluate(trainer: Trainer) -> dict[str, float]:
    """FP8's own evaluation can hide damage that the same weights show in BF16, so a candidate gets both."""

    def measure() -> dict[str, float]:
        names = trainer.workload.metrics if trainer.steps_done == trainer.config.train.steps else ()
        return {HELD_OUT_LOSS: trainer.evaluate()} | {HELD_OUT + name: trainer.measure(name) for name in names}

    own = in_bf16 = measure()
    if trainer.precision.active:
        with trainer.precision.in_bf16():
            in_bf16 = measure()
    return own | {name + IN_BF16: value for name, value in in_bf16.items()}


def _report(unread: dict[int, dict[str, Tensor]], sink: Sink) -> bool:
    """Send and forget the steps' metrics. False if a loss is not finite."""
    rows = {step: {name: float(value) for name, value in metrics.items()} for step, metrics in unread.items()}
    unread.clear()
    for step, row in rows.items():
        sink(step, row)
    return all(math.isfinite(row[TRAIN_LOSS]) for row in rows.values())


class Probes:
    """Takes a trainer's steps under an inspector's eye."""

    def __init__(self, trainer: Trainer, evidence: Path | None = None) -> None:
        self.trainer = trainer
        self.seconds = 0.0
        """Spent in watched steps, the steps themselves included."""
        layout, backend = trainer.precision.layout, trainer.backend
        fp8, self.left_out = layout.select(trainer.config.layers, backend.multiple) if backend else ([], {})
        uses = Counter(id(each) for _, each in trainer.model.named_parameters(remove_duplicate=False))
        layers = {
            name: Watched(
                master.get_parameter("weight"),
                bias_of(master),
                fp8=name in fp8,
                shared=uses[id(master.weight)] > 1,
                rounded=name not in layout.own or trainer.device.type != "cpu",
            )
            for name, master in layout.masters.items()
        }
        save = (
            functools.partial(save_layer, evidence, backend)
            if evidence and backend and backend.name in BACKENDS
            else None
        )
        self.inspector = Inspector(trainer.model, layers, trainer.backend, save)

    def is_due(self, step: int) -> bool:
        train = self.trainer.config.train
        regular = step % self.trainer.config.probes.interval == 0 and step > train.bf16_steps
        return regular or step in (train.bf16_steps + 1, train.steps)

    def step(self, sink: Sink) -> dict[str, Tensor]:
        trainer = self.trainer
        if trainer.backend and trainer.switch_is_due:
            self._switch(trainer.backend)
        if trainer.device.type == "cuda":
            torch.cuda.synchronize(trainer.device)
        started = time.perf_counter()
        metrics = trainer.step(functools.partial(self.inspector.watch, trainer.steps_done + 1, sink))
        self.seconds += time.perf_counter() - started
        return metrics

    def _switch(self, backend: Backend) -> None:
        before = {name: layer.weight.detach().clone() for name, layer in self.inspector.layers.items()}
        self.trainer.switch(backend)
        for name, layer in self.inspector.layers.items():
            if not torch.allclose(layer.weight, before[name], rtol=0, atol=0, equal_nan=True):
                change = float((layer.weight.detach() - before[name]).norm() / before[name].norm())
                text = f"the switch to FP8 changed the master weights by {change:.2%}"
                self.inspector.problems["masters"].append(Problem(self.trainer.steps_done + 1, name, "weight", text))

    @functools.cached_property
    def fp8_share(self) -> float:
        """Of the GEMM FLOPs. Read it when the training is over."""
        trainer = self.trainer
        if not (in_fp8 := self.inspector.ran_in_fp8()):
            return 0.0
        with trainer.precision.in_bf16(), trainer.evaluating():
            shares = flop_shares(trainer.precision.bf16, lambda: trainer.loss(trainer.micro_batches()[0]))
        return sum(shares[name] for name in in_fp8)

    def findings(self, stage: str) -> list[Finding]:
        backend = self.trainer.backend
        return self.inspector.findings(
            stage, backend.recipe.name if backend else BASELINE, self.fp8_share, self.left_out
        )
