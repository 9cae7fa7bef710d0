"""`attach`: the checks and telemetry of an arm, inside the user's own training loop."""

import atexit
import hashlib
import json
import os
import sys
import time
from collections import deque
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook
from torch.utils._pytree import tree_leaves

from fp8gate.kernels.recipes import recipe_named
from fp8gate.stages.training import environment
from fp8gate.stages.training.attach import provenance
from fp8gate.stages.training.attach.declared_recipe import ATTENTION, is_plain_layer, te_kind
from fp8gate.stages.training.attach.degrade import degrade
from fp8gate.stages.training.attach.model_calls import Arguments, Entry, unwrapped
from fp8gate.stages.training.attach.probed_step import Watch, named_modules
from fp8gate.stages.training.attach.rank_ledger import Account
from fp8gate.stages.training.attach.step_clock import Clock
from fp8gate.stages.training.probes.ledger import STEPS_TO_LEAVE_GRID
from fp8gate.validation.arms import BASELINE
from fp8gate.validation.attestation import OUTPUT_VARIABLE, Order, Record, read_order, write_record
from fp8gate.validation.findings import Finding, Report, Status

INTERVAL = 2000
"""A probed step has cost up to 33 others, so this keeps the whole under 3%."""
EXCLUDE = ("*head", "output", "*embed*", "*router*", "*.gate")
PROBES_KEPT = 1000
"""The latest probed steps whose telemetry a record holds."""


def attach(
    model: nn.Module | Sequence[nn.Module],
    *,
    recipe: str | None = None,
    exclude: Sequence[str] = EXCLUDE,
    interval: int = INTERVAL,
    output: str | os.PathLike[str] | None = None,
) -> "Attachment":
    """Check `model`, or a pipeline stage's chunks, while it trains. Call this on every rank, after wrapping it.

    In a flow, the flow's settings replace `recipe`, `exclude` and `interval`. Alone, each layer is held to its own
    configuration; with `recipe`, every layer that `exclude` does not match must also run that recipe. Records go to
    `output`, by default the folder in `FP8GATE_OUTPUT`.
    """
    models = [model] if isinstance(model, nn.Module) else list(model) if isinstance(model, Sequence) else []
    if not models or not all(isinstance(each, nn.Module) for each in models):
        raise TypeError(f"attach takes a torch module or a list of them, not {type(model).__name__}")
    if not (isinstance(interval, int) and interval >= 1):
        raise ValueError(f"interval must be a whole number of steps, at least 1; got {interval!r}")
    folder = output or os.environ.get(OUTPUT_VARIABLE)
    order = read_order(Path(folder)) if folder else None
    if order is None:
        fields = asdict(recipe_named(recipe)) if recipe not in (None, BASELINE) else None
        patterns = [exclude] if isinstance(exclude, str) else list(exclude)
        order = Order(precision=recipe, recipe=fields, interval=interval, include=["*"], exclude=patterns)
    return Attachment(models, order, Path(folder).absolute() if folder else None)


class Attachment:
    """Its public part is `report`, `step` and `close`. As a context manager, it closes on leaving."""

    def __init__(self, models: Sequence[nn.Module], order: Order, output: Path | None) -> None:
        self._order, self._output, self._account = order, output, Account(order)
        self._models = {f"chunk{i}" if len(models) > 1 else "": unwrapped(each) for i, each in enumerate(models)}
        self._steps = self._tokens = 0
        self._forward_seen = self._probed = self._closed = False
        self._watch: Watch | None = None
        self._clock, self._probe_start, self._probe_seconds = Clock(), 0.0, 0.0
        self._metrics: deque[dict[str, Any]] = deque(maxlen=PROBES_KEPT)
        self._first_batch: str | None = None
        self._config: dict[str, Any] = {}
        self._printed: list[tuple[str, Status]] = []
        self._device = torch.device("cpu")
        self._entries = [Entry(each, self._before, self._after) for each in self._models.values()]
        self._identify()
        self._hooks = (
            register_optimizer_step_pre_hook(lambda *_: self._end_probe()),
            register_optimizer_step_post_hook(self._after_optimiser),
        )
        self._pid = os.getpid()
        atexit.register(self.close)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def report(self) -> Report:
        """This rank's findings so far."""
        return Report(self._account.conclusions())

    def step(self) -> None:
        """End a step. Only a loop that updates its weights without a torch optimiser needs to call this."""
        if not self._forward_seen:
            return
        self._end_probe()
        self._steps += 1
        self._clock.tick(self._device, counts=not self._probed and self._steps > self._order.bf16_steps)
        probed, self._forward_seen, self._probed = self._probed, False, False
        last = self._order.steps
        if probed and last is None:
            self._publish(final=False)
        elif last is not None and self._steps in (last, last + 1):
            # Not left to the exit: the children of `multiprocessing` skip their exit handlers.
            self._publish(final=True)

    def close(self) -> None:
        """Write or print the findings, and take the hooks off. It runs by itself when the process ends."""
        if self._closed or os.getpid() != self._pid:
            return
        self._closed = True
        atexit.unregister(self.close)
        self._end_probe()
        for hook in self._hooks:
            hook.remove()
        for entry in self._entries:
            entry.close()
        if self._steps != self._order.steps:
            self._publish(final=True)

    def _identify(self) -> None:
        """At the start and at the first call, since the process group may be gone by the exit."""
        self._rank, self._ranks = provenance.rank_and_count()
        self._topology = provenance.topology(self._models.values())
        self._seed = torch.initial_seed()
        parameters = [each for model in self._models.values() for each in model.parameters()]
        self._parameters = sum(each.numel() for each in parameters)
        self._device = next((each.device for each in parameters if each.is_cuda), self._device)
        for model in self._models.values():
            self._account.weights.find_shards(model)

    def _is_due(self, step: int) -> bool:
        first = self._order.bf16_steps + 1
        regular = step > first and step % self._order.interval == 0
        return regular or step in (1, first, first + STEPS_TO_LEAVE_GRID, self._order.steps)

    def _before(self, entry: Entry, arguments: Arguments) -> None:
        training, step = torch.is_grad_enabled(), self._steps + 1
        if self._watch:
            self._watch.paused = not training
        if not training:
            return
        if entry is self._entries[0]:
            self._count_tokens(arguments)
        if not self._forward_seen:
            self._forward_seen = True
            if step == 1:
                self._identify()
            if self._order.degrade and step == self._order.bf16_steps + 1:
                self._degrade()
            if self._is_due(step):
                self._account.step, self._probed, self._probe_start = step, True, time.perf_counter()
                with self._account.probing("the model"):
                    self._watch = Watch(self._account, self._models, compiled=entry.compiled)
        if self._watch:
            self._watch.before(entry, arguments)

    def _degrade(self) -> None:
        for name, module in named_modules(self._models):
            multiplies = is_plain_layer(module) or te_kind(module) not in (None, ATTENTION)
            if multiplies and self._account.is_selected(name):
                degrade(module)

    def _after(self, output: object) -> None:
        if self._watch:
            self._watch.after(output)
            self._watch.paused = False

    def _count_tokens(self, arguments: Arguments) -> None:
        """Token IDs count one each; of other inputs, each example does."""
        batch = next((each for each in tree_leaves(arguments) if isinstance(each, Tensor) and each.ndim), None)
        if batch is not None:
            self._tokens += len(batch) if batch.is_floating_point() else batch.numel()
            if self._first_batch is None:
                self._first_batch = ""
                with self._account.probing("the first batch"):
                    self._first_batch = hashlib.sha256(batch.detach().double().cpu().numpy().tobytes()).hexdigest()

    def _after_optimiser(self, optimiser: torch.optim.Optimizer, *_: object) -> None:
        if self._forward_seen and not torch.compiler.is_compiling():
            self._config = self._config or provenance.settings_of(optimiser)
            self.step()

    def _end_probe(self) -> None:
        if torch.compiler.is_compiling() or not self._watch:
            return
        watch, self._watch = self._watch, None
        watch.close()
        self._probe_seconds += time.perf_counter() - self._probe_start
        if self._account.metrics:
            self._metrics.append({"step": self._account.step, **self._account.metrics})
            self._account.metrics = {}

    def _publish(self, *, final: bool) -> None:
        findings = self._account.conclusions()
        if self._order.steps is None:
            self._print(findings, final=final)
        if self._output:
            try:
                write_record(self._output, self._record(findings))
            except OSError as error:
                print(f"fp8gate: cannot write to {self._output}: {error.strerror}", file=sys.stderr)

    def _print(self, findings: list[Finding], *, final: bool) -> None:
        """Whenever a status changes, and at the end. Other ranks than the first tell only what does not pass."""
        statuses = [(each.check, each.status) for each in findings]
        if final or statuses != self._printed:
            self._printed = statuses
            for each in findings:
                if not self._rank or each.status not in (Status.PASS, Status.WARN):
                    where = f"fp8gate rank {self._rank}" if self._ranks > 1 else "fp8gate"
                    print(f"{where}: {each.status.upper()} {each.subject}: {each.message}", file=sys.stderr)

    def _record(self, findings: list[Finding]) -> Record:
        account, order = self._account, self._order
        foreign = provenance.foreign_code(order.sources) if order.steps else ["it ran outside a flow"]
        config = self._config | {"parameters": self._parameters}
        return Record(
            rank=self._rank,
            ranks=self._ranks,
            tree=None if foreign else order.tree,
            foreign=foreign,
            seed=self._seed,
            config=config,
            config_hash=hashlib.sha256(json.dumps(config, sort_keys=True).encode()).hexdigest(),
            first_batch=self._first_batch,
            steps=self._steps,
            tokens=self._tokens,
            parameters=self._parameters,
            topology=self._topology,
            hardware=environment.hardware(self._device),
            versions=environment.versions(environment.TRAINERS),
            variables=environment.variables(),
            backends=sorted(account.backends),
            emulated=account.emulated,
            fp8_flops=account.fp8_flops,
            flops=float(account.flops.total()),
            step_seconds=self._clock.median_seconds(),
            probe_seconds=self._probe_seconds,
            findings=findings,
            metrics=list(self._metrics),
        )
