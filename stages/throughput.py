"""Whole training steps in each precision, timed in turns on one model."""

import math
import statistics
import time
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from fp8gate.kernels.backends import Backend
from fp8gate.stages.memory import peak_bytes
from fp8gate.stages.precision import Conversion
from fp8gate.stages.trainer import Trainer
from fp8gate.validation import parity
from fp8gate.validation.arms import BASELINE
from fp8gate.validation.findings import Finding, Status

WARM_UP_STEPS = 3
"""Untimed: they compile kernels and fill the allocator's cache."""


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

    findings = [
        Finding("throughput", "speed", BASELINE, Status.PASS, _describe(rates(BASELINE)), details=rates(BASELINE))
    ]
    for backend in backends:
        name = backend.recipe.name
        ratio = parity.paired(parity.gap(seconds[BASELINE], seconds[name]))
        findings.append(judge_speed(name, ratio, rates(name), backend.emulated, settings.least_speedup))
        backend.close()
    return findings


def judge_speed(
    subject: str, log_ratio: parity.Estimate, rates: dict[str, float], emulated: bool, least: float | None
) -> Finding:
    """`log_ratio` is 100 ln(speed-up), paired by round."""
    speedup, lower, upper = (math.exp(each / 100) for each in (log_ratio.mean, log_ratio.lower, log_ratio.upper))
    message = f"{speedup:.2f} times BF16's speed [{lower:.2f}, {upper:.2f}]; {_describe(rates)}"
    if emulated:
        status, message = Status.WARN, f"{message}; emulated, so this says nothing about FP8 hardware"
    elif least is not None:
        status = Status.PASS if lower >= least else Status.FAIL if upper < least else Status.INCONCLUSIVE
        message += f"; the least allowed is {least:g}"
    elif lower > 1:
        status = Status.PASS
    else:
        status, message = Status.WARN, f"{message}; not faster: FP8 pays only where large GEMMs fill most of a step"
    details = rates | {"lower": lower, "upper": upper, "emulated": emulated}
    return Finding(
        "throughput", "speed", subject, status, message, speedup, None if emulated else least, details=details
    )


def _seconds_per_step(trainer: Trainer, conversion: Conversion | None, steps: int) -> float:
    trainer.precision.use(conversion)
    started = _clock(trainer.device)
    for _ in range(steps):
        trainer.step()
    return (_clock(trainer.device) - started) / steps


def _clock(device: torch.device) -> float:
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return time.perf_counter()


def _describe(rates: dict[str, float]) -> str:
    return (
        f"{rates['tokens_per_second']:,.0f} tokens/s, {1000 * rates['step_seconds']:.1f} ms a step, "
        f"peak {rates['peak_bytes'] / 2**20:,.0f} MiB"
    )
