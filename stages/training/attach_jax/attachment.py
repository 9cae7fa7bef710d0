"""`attach_jax`: the checks and telemetry of an arm, around the user's own JAX training step."""

import atexit
import functools
import os
import time
from collections import deque
from collections.abc import Callable, Hashable, Sequence
from pathlib import Path
from typing import Any, Generic, ParamSpec, Self, TypeVar

import jax

from fp8gate.kernels.recipes import Recipe
from fp8gate.stages.training.attach.attachment import EXCLUDE, INTERVAL, PROBES_KEPT
from fp8gate.stages.training.attach.reporting import Publisher, order_and_folder
from fp8gate.stages.training.attach_jax.checks.step_ledger import StepLedger
from fp8gate.stages.training.attach_jax.probes import Probes
from fp8gate.stages.training.attach_jax.records import Workload, record_of
from fp8gate.stages.training.attach_jax.step_clock import Clock
from fp8gate.stages.training.attach_jax.tracing import ARRAYS, NUMBERS, StepArguments, Traced, trace
from fp8gate.stages.training.probes.ledger import STEPS_TO_LEAVE_GRID
from fp8gate.stages.training.probes.optimiser.weight_watch import STEPS_PER_LOOK
from fp8gate.validation.attestation import Record
from fp8gate.validation.findings import Finding, Report

P = ParamSpec("P")
R = TypeVar("R")


def attach_jax(
    step: Callable[P, R],
    *,
    recipe: str | Recipe | None = None,
    exclude: Sequence[str] = EXCLUDE,
    interval: int = INTERVAL,
    output: str | os.PathLike[str] | None = None,
    accept: Sequence[str] = (),
) -> "AttachedStep[P, R]":
    """Check a training step while it trains. Call the result in its place, in every process.

    In a flow, the flow's settings replace `recipe`, `exclude`, `interval` and `accept`. Alone, the FP8 that the step
    holds is judged; with `recipe`, every layer that `exclude` does not match must also run that recipe. FP8 work that
    no check can judge keeps the verdict from a pass, unless `accept` matches its place. Records go to `output`, by
    default the folder in `FP8GATE_OUTPUT`.
    """
    if not callable(step):
        raise TypeError(f"attach_jax takes the function that runs a training step, not {type(step).__name__}")
    order, folder = order_and_folder(recipe, exclude, interval, output, accept)
    any_flavour = order.steps is None and isinstance(recipe, str)
    return AttachedStep(step, StepLedger(order, any_flavour=any_flavour), folder)


class AttachedStep(Generic[P, R]):
    """Called like the step. Its public part is `report` and `close`; as a context manager, it closes on leaving."""

    def __init__(self, step: Callable[P, R], ledger: StepLedger, output: Path | None) -> None:
        self.__wrapped__, self._order, self._ledger = step, ledger.order, ledger
        self._probes: Probes | None = None
        self._workload, self._clock = Workload(), Clock()
        self._steps, self._probe_seconds, self._closed = 0, 0.0, False
        self._calls: dict[Hashable, bool] = {}
        """By the shapes of a call's arguments, whether the values of its Python numbers can change the program."""
        self._programs: dict[Hashable, Traced] = {}
        """Those that were probed, by their outlines."""
        self._program_of: dict[Hashable, Traced] = {}
        """By the shapes of a call's arguments, the one of them that it last ran."""
        self._latest: tuple[Sequence[Any], dict[str, Any], Any] | None = None
        self._has_objects = False
        self._metrics: deque[dict[str, Any]] = deque(maxlen=PROBES_KEPT)
        self._publisher = Publisher(ledger.order, output, self._record)
        self._pid = os.getpid()
        atexit.register(self.close)

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        leaves, tree = jax.tree.flatten((args, kwargs))
        if self._closed or any(isinstance(each, jax.core.Tracer) for each in leaves):
            return self.__wrapped__(*args, **kwargs)
        self._latest, step = None, self._steps + 1
        self._ledger.begin(step)
        shapes = tree, *map(_signature, leaves)
        quiet = self._calls.get(shapes) is False and not (self._probes and self._probes.window)
        if quiet and step % STEPS_PER_LOOK and not self._is_due(step) and not self._order.degrade:
            if all(_is_ready(each) for each in leaves):
                self._clock.caught_up(step)
            result = self.__wrapped__(*args, **kwargs)
        else:
            result = self._watched_call(shapes, leaves, args, kwargs)
        self._steps = step
        self._workload.count(shapes)
        if self._probes:
            self._probes.count_call(self._program_of.get(shapes))
        # Objects are updated in place. Other arguments would keep the old weights in memory.
        self._latest = (args, kwargs, result) if self._has_objects else ((), {}, result)
        if step == self._order.bf16_steps:
            self._clock = Clock()
        if self._order.steps is not None and step in (self._order.steps, self._order.steps + 1):
            self._publish(final=True)
        return result

    def __getattr__(self, name: str) -> Any:
        """Such as a jitted step's `lower`."""
        return getattr(object.__getattribute__(self, "__wrapped__"), name)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def report(self) -> Report:
        """This process's findings so far."""
        return Report(self._findings())

    def close(self) -> None:
        """Write or print the findings. Later calls go straight to the step. It runs by itself when the process ends."""
        if self._closed or os.getpid() != self._pid:
            return
        atexit.unregister(self.close)
        if self._steps != self._order.steps:
            self._publish(final=True)
        self._closed, self._latest = True, None

    def _is_due(self, step: int) -> bool:
        """The second step is the first with a delayed scale. FP8 that has not run yet is sought at powers of two."""
        first = self._order.bf16_steps + 1
        regular = step > first and step % self._order.interval == 0
        searching = bool(self._probes and self._probes.unseen_branches) and step.bit_count() == 1
        wanted = self._probes is not None and step <= self._probes.wanted_until
        planned = step in (1, first, first + 1, first + STEPS_TO_LEAVE_GRID, self._order.steps)
        return regular or searching or wanted or planned

    def _watched_call(self, shapes: Hashable, leaves: list[Any], args: Any, kwargs: Any) -> R:
        """A call that is probed or looked at, that follows a probed one, or that may run a new program."""
        ledger, step = self._ledger, self._ledger.step
        probes = self._probes = self._probes or Probes(ledger)
        arguments, traced, probed, waited = None, None, False, 0.0
        with ledger.guarded():
            known, self._calls[shapes] = shapes in self._calls, self._calls.get(shapes, False)
            started = time.perf_counter()
            arguments = StepArguments(args, kwargs)
            self._has_objects = bool(arguments.objects())
            settling, looking = probes.window is not None, step % STEPS_PER_LOOK == 0
            if looking and not settling:
                # The time that the host spends ahead of the devices belongs to the steps.
                jax.block_until_ready([each for each in leaves if not _is_ready(each)])
                self._clock.caught_up(step)
                started = time.perf_counter()
            probes.settle(arguments.flat(numbers=False))
            if looking:
                probes.look(arguments.flat(numbers=False))
            due = self._is_due(step) or probes.window is not None
            if due or not known or self._calls[shapes] or self._order.degrade:
                traced = trace(self.__wrapped__, arguments)
                self._calls[shapes] = not traced.numbers
                probed = due or traced.outline() not in self._programs
                self._program_of[shapes] = self._programs.setdefault(traced.outline(), traced)
            if traced and probed:
                jax.block_until_ready([each for each in leaves if isinstance(each, jax.Array)])
                if not (settling or looking):
                    self._clock.caught_up(step)
                started, inputs = time.perf_counter(), arguments.flat(numbers=traced.numbers)
                self._workload.see(shapes, probes.replay_of(traced), inputs)
                hlo = functools.partial(self._compiled_text, traced, inputs, args, kwargs)
                probes.before(self._program_of[shapes], traced, inputs, hlo)
            elif settling or looking:
                self._clock.restart(step)
            elif all(map(_is_ready, leaves)):
                self._clock.caught_up(step)
            waited = time.perf_counter() - started
        if self._order.degrade and arguments and traced:
            inputs = arguments.flat(numbers=traced.numbers)
            result: R = arguments.deliver(traced, probes.replay_of(traced).results(list(inputs.values())))
        else:
            result = self.__wrapped__(*args, **kwargs)
        self._probe_seconds += waited
        if probed and arguments:
            self._end_probe(probes, arguments, result)
        elif step % STEPS_PER_LOOK == 0 and self._order.steps is None:
            self._publisher.tell(self._findings(), jax.process_index(), jax.process_count())
        return result

    def _end_probe(self, probes: Probes, arguments: StepArguments, result: Any) -> None:
        ledger = self._ledger
        with ledger.guarded():
            results = arguments.results(result)
            jax.block_until_ready([each for each in results.values() if not _is_ready(each)])
            started = time.perf_counter()
            probes.after(results)
            self._probe_seconds += time.perf_counter() - started
        if ledger.metrics:
            self._metrics.append({"step": ledger.step, **ledger.metrics})
            ledger.metrics = {}
        if self._order.steps is None:
            self._steps = ledger.step
            self._publish(final=False)
        self._clock.restart(ledger.step + 1)

    def _compiled_text(self, traced: Traced, inputs: dict[Any, Any], args: Any, kwargs: Any) -> str:
        """Of the step's own program if it is jitted, which the call then finds compiled."""
        if isinstance(self.__wrapped__, jax.stages.Wrapped) and not self._has_objects:
            lowered = self.__wrapped__.lower(*args, **kwargs)
        else:
            lowered = jax.jit(jax.extend.core.jaxpr_as_fun(traced.jaxpr)).lower(*inputs.values())
        return lowered.compile().as_text() or ""

    def _findings(self) -> list[Finding]:
        probes, latest = self._probes, self._latest
        # Another process may not be asking, and would have to take part.
        if probes and latest and jax.process_count() == 1:
            with self._ledger.guarded():
                probes.look_at_results(StepArguments(*latest[:2]).results(latest[2]), self._steps)
        return self._ledger.report(probes.doubts() if probes else {})

    def _publish(self, *, final: bool) -> None:
        # Before the first step, asking would start JAX's backend.
        rank, ranks = (jax.process_index(), jax.process_count()) if self._steps else (0, 1)
        self._publisher.publish(self._findings(), rank, ranks, final=final)

    def _record(self, findings: list[Finding]) -> Record:
        devices = self._probes.devices if self._probes else jax.local_devices()[:1]
        times = self._clock.median_seconds(), self._probe_seconds
        return record_of(self._ledger, self._workload, devices, self._steps, times, findings, list(self._metrics))


def _signature(leaf: Any) -> Any:
    if isinstance(leaf, ARRAYS):
        return leaf.shape, leaf.dtype
    return type(leaf) if isinstance(leaf, NUMBERS) or not _hashable(leaf) else leaf


def _hashable(leaf: object) -> bool:
    try:
        hash(leaf)
    except TypeError:
        return False
    return True


def _is_ready(leaf: Any) -> bool:
    return not hasattr(leaf, "is_ready") or leaf.is_deleted() or leaf.is_ready()
