"""`attach`: the checks and telemetry of an arm, inside the user's own training loop."""

import atexit
import hashlib
import os
import time
from collections import deque
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from fp8gate.stages.training import environment
from fp8gate.stages.training.attach import provenance
from fp8gate.stages.training.attach.degrade import degrade
from fp8gate.stages.training.attach.model_calls import Arguments, OutermostCall, is_inferring_shapes, unwrapped
from fp8gate.stages.training.attach.optimiser_steps import OptimiserSteps
from fp8gate.stages.training.attach.reporting import Publisher, order_and_folder, record_from
from fp8gate.stages.training.attach.step_clock import Clock
from fp8gate.stages.training.blocks import ends_of
from fp8gate.stages.training.probes.autograd_graph import backward_pass
from fp8gate.stages.training.probes.inspector import Inspector
from fp8gate.stages.training.probes.ledger import STEPS_TO_LEAVE_GRID
from fp8gate.stages.training.probes.model_ledger import Expectation
from fp8gate.stages.training.probes.module_names import named_modules, plain_name
from fp8gate.stages.training.probes.operators import is_being_recorded
from fp8gate.stages.training.probes.optimiser.rank_exchange import rank_and_count
from fp8gate.stages.training.probes.optimiser.weight_watch import STEPS_PER_LOOK
from fp8gate.stages.training.probes.taps.declared_recipe import ATTENTION, is_plain_layer, te_kind
from fp8gate.stages.training.probes.tensors import spread
from fp8gate.validation.attestation import Order, Record
from fp8gate.validation.findings import Finding, Report, Status
from fp8gate.validation.stage_names import CONVERGENCE

INTERVAL = 2000
"""A probed step has cost up to 33 others, so this keeps the whole under 3%."""
EXCLUDE = ("*head", "output", "*embed*", "*router*", "*.gate")
PROBES_KEPT = 1000
"""The latest probed steps whose telemetry a record holds."""
BATCH_ELEMENTS = 1 << 20
"""Of the first batch, whose digest shows whether two arms begin with the same data."""
MOST_PASSES = 256
"""That are probed in one step, so that a loop which never updates is not probed for ever."""
LONGEST_WAIT = 20
"""Times the passes of the longest step so far. After so many without an update, every step is being skipped."""


def attach(
    model: nn.Module | Sequence[nn.Module],
    *,
    recipe: str | None = None,
    exclude: Sequence[str] = EXCLUDE,
    interval: int = INTERVAL,
    output: str | os.PathLike[str] | None = None,
    accept: Sequence[str] = (),
    attention: Sequence[str] = (),
) -> "Attachment":
    """Check `model`, or a pipeline stage's chunks, while it trains. Call this on every rank, after wrapping it.

    In a flow, the flow's settings replace `recipe`, `exclude`, `interval` and `accept`. Alone, each layer is held to
    its own configuration; with `recipe`, every layer that `exclude` does not match must also run that recipe. FP8 work
    that no check can judge keeps the verdict from a pass, unless `accept` matches its module. Records go to `output`,
    by default the folder in `FP8GATE_OUTPUT`. `attention` names the modules to judge as FP8 attention.
    """
    models = [model] if isinstance(model, nn.Module) else list(model) if isinstance(model, Sequence) else []
    if not models or not all(isinstance(each, nn.Module) for each in models):
        raise TypeError(f"attach takes a torch module or a list of them, not {type(model).__name__}")
    order, folder = order_and_folder(recipe, exclude, interval, output, accept)
    named = [attention] if isinstance(attention, str) else list(attention)
    ends = [f"{plain_name(block)}.*" for block in ends_of(models, *order.blocks_in_bf16)]
    order = replace(order, attention=[*order.attention, *named], exclude=[*order.exclude, *ends])
    return Attachment(models, order, folder)


def _is_training_pass() -> bool:
    return torch.is_grad_enabled() and not is_being_recorded() and not is_inferring_shapes()


class Attachment:
    """Its public part is `report`, `step` and `close`. As a context manager, it closes on leaving."""

    def __init__(self, models: Sequence[nn.Module], order: Order, output: Path | None) -> None:
        self._order, self._publisher = order, Publisher(order, output, self._record)
        self._models = {f"chunk{i}" if len(models) > 1 else "": unwrapped(each) for i, each in enumerate(models)}
        self._steps = self._tokens = self._passes = self._most_passes = 0
        self._forward_seen = self._probed = self._awaited = self._closed = False
        cure = "name it in probes.accept" if order.steps else "name it in attach's `accept`"
        self._inspector = Inspector(self._models, Expectation(order=order, cure=cure), self._step_under_way)
        self._ledger = self._inspector.ledger
        self._clock, self._probe_start, self._probe_seconds = Clock(), 0.0, 0.0
        self._metrics: deque[dict[str, Any]] = deque(maxlen=PROBES_KEPT)
        self._first_batch: str | None = None
        self._config: dict[str, Any] = {}
        self._device = torch.device("cpu")
        self._entries = [OutermostCall(each, self._before, self._after) for each in self._models.values()]
        self._identify()
        self._optimisers = OptimiserSteps(self._inspector.before_update, self._after_optimiser)
        self._pid = os.getpid()
        atexit.register(self.close)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def report(self) -> Report:
        """This rank's findings so far."""
        if self._inspector.passes is None:
            self._inspector.end()
        return Report(self._findings())

    def step(self) -> None:
        """End a step. Only a loop that updates its weights without a torch optimiser needs to call this."""
        if not self._forward_seen:
            return
        if backward_pass() == -1:
            self._end_probe()
        self._steps += 1
        self._most_passes, self._passes = max(self._most_passes, self._passes), 0
        looks, followed = self._steps % STEPS_PER_LOOK == 0, self._inspector.update.is_following(self._steps)
        self._clock.tick(self._device, counts=not (self._probed or followed) and self._steps > self._order.bf16_steps)
        probed, self._forward_seen, self._probed = self._probed, False, False
        if looks:
            with self._ledger.probing("the weights"):
                self._inspector.look(self._steps)
        if self._order.steps is None and (probed or (looks and self._ledger.problems["finite"])):
            self._publish(final=False)
        self._publish_if_last()

    def _publish_if_last(self) -> None:
        """Not left to the exit: the children of `multiprocessing` skip their exit handlers."""
        if (last := self._order.steps) is not None and self._steps in (last, last + 1):
            self._publish(final=True)

    def close(self) -> None:
        """Write or print the findings, and take the hooks off. It runs by itself when the process ends."""
        if self._closed or os.getpid() != self._pid:
            return
        self._closed = True
        atexit.unregister(self.close)
        is_published = self._steps == self._order.steps and not (self._inspector.awaits_optimiser or self._passes)
        self._end_probe()
        self._inspector.end()
        self._optimisers.close()
        for entry in self._entries:
            entry.close()
        if not is_published:
            self._publish(final=True)

    def _identify(self) -> None:
        """At the start and at the first call, since the process group may be gone by the exit."""
        self._rank, self._ranks = rank_and_count()
        self._topology = provenance.topology(self._models.values())
        self._seed = torch.initial_seed()
        parameters = [each for model in self._models.values() for each in model.parameters()]
        self._parameters = sum(each.numel() for each in parameters)
        self._device = next((each.device for each in parameters if each.is_cuda), self._device)

    def _is_due(self, step: int) -> bool:
        first = self._order.bf16_steps + 1
        regular = step > first and step % self._order.interval == 0
        return regular or step in (1, first, first + STEPS_TO_LEAVE_GRID, self._order.steps)

    def _step_under_way(self) -> int:
        """A second optimiser steps after the first has ended the step."""
        return self._steps + self._forward_seen

    def _before(self, entry: OutermostCall, arguments: Arguments) -> None:
        inspector, training, step, begins = self._inspector, _is_training_pass(), self._steps + 1, False
        if training and not self._forward_seen:
            self._end_probe()
            inspector.end()
            self._forward_seen = True
            if step == 1:
                self._identify()
            if self._order.degrade and step == self._order.bf16_steps + 1:
                self._degrade()
            if begins := self._is_due(step):
                self._probed, self._probe_start = True, time.perf_counter()
                warming_up = self._order.recipe is not None and step <= self._order.bf16_steps
                inspector.begin(warming_up=warming_up, compiled=entry.wrapped)
        if training and entry is self._entries[0]:
            self._passes += entry.model.training
            self._count_tokens(arguments)
        if inspector.passes and inspector.passes.passes >= MOST_PASSES:
            inspector.end_passes(f"a step has more than {MOST_PASSES} passes")
        if inspector.passes:
            inspector.passes.step.paused = not training
            # The probes' own hook on the model comes too late for the call that installs it.
            if begins or entry.wrapped:
                inspector.passes.enter(entry.model, *arguments)

    def _degrade(self) -> None:
        for name, module in named_modules(self._models):
            multiplies = is_plain_layer(module) or te_kind(module) not in (None, ATTENTION)
            if multiplies and self._ledger.is_selected(name):
                degrade(module)

    def _after(self, entry: OutermostCall, output: object) -> None:
        if passes := self._inspector.passes:
            if entry.wrapped:
                passes.leave(entry.model, output)
            passes.step.paused = False
        if self._forward_seen and _is_training_pass():
            with self._ledger.probing("the model's output"):
                self._inspector.weights.see_output(self._steps + 1, output)

    def _count_tokens(self, arguments: Arguments) -> None:
        """Token IDs count one each; of other inputs, each example does."""
        batch = next((each for each in tree_leaves(arguments) if isinstance(each, Tensor) and each.ndim), None)
        if batch is not None:
            self._tokens += len(batch) if batch.is_floating_point() else batch.numel()
            if self._first_batch is None:
                self._first_batch = ""
                with self._ledger.probing("the first batch"):
                    some = batch.detach().flatten()[spread(batch.numel(), 0, BATCH_ELEMENTS)]
                    self._first_batch = hashlib.sha256(some.double().cpu().numpy().tobytes()).hexdigest()

    def _after_optimiser(self, optimiser: torch.optim.Optimizer) -> None:
        inspector, was_awaited = self._inspector, self._inspector.awaits_optimiser or self._awaited
        inspector.after_update(optimiser)
        if inspector.is_updating:
            return  # This was the step of a parent class.
        self._awaited = inspector.awaits_optimiser
        if inspector.passes is None and not self._awaited:
            inspector.end()
        if self._forward_seen:
            self._config = self._config or provenance.settings_of(optimiser)
            self.step()
        elif was_awaited:
            self._publish_if_last()

    def _end_probe(self) -> None:
        self._inspector.end_passes()
        if self._probe_start:
            self._probe_seconds, self._probe_start = self._probe_seconds + time.perf_counter() - self._probe_start, 0.0
            if self._ledger.metrics:
                self._metrics.append({"step": self._ledger.step, **self._ledger.metrics})

    def _findings(self) -> list[Finding]:
        findings = self._inspector.findings(CONVERGENCE, self._steps)
        if self._steps and self._passes > max(STEPS_PER_LOOK, LONGEST_WAIT * self._most_passes):
            message = f"no update followed the last {self._passes} training passes, so every step is being skipped"
            findings.append(Finding(CONVERGENCE, "skips", self._ledger.subject, Status.INCONCLUSIVE, message))
        elif self._ledger.steps and not self._steps:
            message = "no step has ended: step a torch optimiser, or call this attachment's step()"
            findings.append(Finding(CONVERGENCE, "skips", self._ledger.subject, Status.INCONCLUSIVE, message))
        return findings

    def _publish(self, *, final: bool) -> None:
        self._publisher.publish(self._findings(), self._rank, self._ranks, final=final)

    def _record(self, findings: list[Finding]) -> Record:
        return record_from(
            self._ledger,
            self._config | {"parameters": self._parameters},
            rank=self._rank,
            ranks=self._ranks,
            seed=self._seed,
            first_batch=self._first_batch,
            steps=self._steps,
            tokens=self._tokens,
            parameters=self._parameters,
            topology=self._topology,
            hardware=environment.hardware(self._device),
            versions=environment.versions(environment.TRAINERS),
            variables=environment.variables(),
            step_seconds=self._clock.median_seconds(),
            probe_seconds=self._probe_seconds,
            findings=findings,
            metrics=list(self._metrics),
        )
