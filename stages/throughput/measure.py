"""Whole training steps in each precision, timed in turns on one model."""

import statistics
import time
from collections.abc import Sequence
from dataclasses import asdict, replace

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from fp8gate.kernels.backends import Backend
from fp8gate.stages.throughput.memory import peak_bytes
from fp8gate.stages.throughput.time_split import Split, explain, kernel_seconds, split_of
from fp8gate.stages.training.engines.local import LocalEngine
from fp8gate.stages.training.precision import Conversion
from fp8gate.stages.training.probes.flops import flop_shares
from fp8gate.stages.training.trainer import Trainer
from fp8gate.validation.arms import BASELINE, Sink
from fp8gate.validation.findings import Finding, Status
from fp8gate.validation.rules import parity
from fp8gate.validation.rules.speed import UNKNOWN, Timing, describe_rates, judge_speed
from fp8gate.validation.stage_names import THROUGHPUT

WARM_UP_STEPS = 3
"""Untimed: they compile kernels and fill the allocator's cache."""
PROFILED_STEPS = 2


def measure_throughput(trainer: Trainer, backends: Sequence[Backend]) -> list[Finding]:
    """`trainer` is a baseline's. Each step includes quantisation, the backward pass and the optimiser."""
    settings = trainer.config.throughput
    # The weights stay as they are, so every contender meets the same numbers.
    trainer.peak_rates = [0.0 for _ in trainer.peak_rates]
    contenders: dict[str, Conversion | None] = {BASELINE: None}
    for backend in backends:
        trainer.precision.use(None)
        contenders[backend.recipe.name] = trainer.switch(backend)
    memory = {}
    for name, conversion in contenders.items():
        _seconds_per_step(trainer, conversion, WARM_UP_STEPS)
        resident = tree_leaves([list(trainer.model.parameters()), list(trainer.optimiser.state.values())])
        memory[name] = peak_bytes(trainer.step, trainer.device, (each for each in resident if isinstance(each, Tensor)))
    seconds: dict[str, list[float]] = {name: [] for name in contenders}
    order = list(contenders)
    for turn in range(settings.rounds):
        first = turn % len(order)
        for name in order[first:] + order[:first]:
            seconds[name].append(_seconds_per_step(trainer, contenders[name], settings.steps))

    def rates(name: str) -> dict[str, float]:
        step = statistics.median(seconds[name])
        tokens = trainer.workload.tokens_per_step
        return {"step_seconds": step, "tokens_per_second": tokens / step, "peak_bytes": memory[name]}

    def split(name: str) -> Split | None:
        trainer.precision.use(contenders[name])
        return split_of(kernel_seconds(trainer.step, trainer.device, PROFILED_STEPS), statistics.median(seconds[name]))

    def recorded(finding: Finding) -> Finding:
        """With what a later commit's flow needs to compare itself with this one."""
        return replace(finding, details=finding.details | asdict(Timing.of(seconds[finding.subject])))

    baseline = Finding(
        THROUGHPUT, "speed", BASELINE, Status.PASS, describe_rates(rates(BASELINE)), details=rates(BASELINE)
    )
    findings = [recorded(baseline)]
    in_bf16 = None if all(backend.emulated for backend in backends) else split(BASELINE)
    for backend in backends:
        name = backend.recipe.name
        ratio = parity.paired(parity.gap(seconds[BASELINE], seconds[name]))
        cause, parts = UNKNOWN, {}
        # Every rank must take these steps, whatever its own profiler sees.
        own, share = (None, 1.0) if backend.emulated else (split(name), _converted_share(trainer))
        if in_bf16 and own and (cause := explain(in_bf16, own, share)) != UNKNOWN:
            parts = {f"{kind}_seconds": spent for kind, spent in asdict(own).items()}
            parts["quantisation_seconds"] = own.quantisation(in_bf16)
        speed = judge_speed(name, ratio, rates(name) | parts, backend.emulated, settings.least_speedup, cause)
        findings.append(recorded(speed))
    for backend in backends:
        backend.close()
    return findings


def _converted_share(trainer: Trainer) -> float:
    """Of the linear layers' FLOPs, those that now run in FP8."""
    active = trainer.precision.active
    with trainer.whole(), trainer.precision.in_bf16(), trainer.evaluating():
        shares = flop_shares(trainer.precision.bf16, lambda: trainer.loss(trainer.micro_batches()[0]))
    converted = sum(shares.get(name, 0.0) for name in (active.layers if active else ()))
    return converted / sum(shares.values()) if converted else 1.0


def _seconds_per_step(trainer: Trainer, conversion: Conversion | None, steps: int) -> float:
    trainer.precision.use(conversion)
    started = clock(trainer.device)
    for _ in range(steps):
        trainer.step()
    return (clock(trainer.device) - started) / steps


def clock(device: torch.device) -> float:
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return time.perf_counter()


def measure_speed(engine: LocalEngine, sink: Sink, recipes: Sequence[str]) -> list[Finding]:
    """A job for `LocalEngine.run`."""
    with engine.trainer(engine.config, seed=engine.config.parity.planned_seeds[0], backend=None) as trainer:
        return measure_throughput(trainer, [engine.backends[name] for name in recipes])
