"""Things that must not change a run: running it again, resuming it, recompute, evaluation and accumulation."""

import copy
import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from fp8gate.conf.schema import Config
from fp8gate.kernels.backends import Backend
from fp8gate.stages.arm import Probes, evaluate
from fp8gate.stages.probes.gemms import error_and_gain
from fp8gate.stages.probes.reductions import check_model_reductions
from fp8gate.stages.trainer import Trainer, blocks_of
from fp8gate.validation.findings import Finding, Status, failed

NewTrainer = Callable[[Config], Trainer]

STEPS = 5
"""One in BF16, then the switch, and enough more for stale state to show."""
INTERRUPTION = 3
"""The step after which a run is resumed or evaluated."""
NOISE_ALLOWANCE = 4.0
"""Times the distance between two identical runs, where kernels are not deterministic."""
LARGEST_NOISE = 0.25
"""That distance, as a share of how far training moved the weights. Reordered sums stay well under it."""
ACCUMULATION_ERROR = 0.3
"""Relative RMS. Micro-batches get other scales, so two gradients each carry their own FP8 noise of about 0.1."""
ACCUMULATION_GAIN = 0.05
"""That noise shortens a projection by about its square."""


def check_model(new_trainer: NewTrainer, config: Config, evidence: Path | None = None) -> list[Finding]:
    """Probe the real model over a few steps around the switch, then check the invariants on the same steps."""
    config = _changed(config, steps=STEPS, bf16_warmup=1 / STEPS, recompute=False)
    with new_trainer(config) as trainer:
        probes = Probes(trainer, evidence)
        trainer.step()
        while trainer.steps_done < INTERRUPTION:
            probes.step(lambda step, metrics: None)
        findings = probes.findings("conformance")
        assert trainer.backend
        subject = trainer.backend.recipe.name
        findings += check_model_reductions(trainer.model, trainer.device, subject)
    finding = functools.partial(Finding, "conformance", subject=subject)
    if failed(findings):
        return findings
    try:
        with _deterministic():
            return findings + _invariants(new_trainer, config, finding)
    except RuntimeError as error:
        if "deterministic" not in str(error):
            raise
    return findings + _invariants(new_trainer, config, finding)


def _invariants(new_trainer: NewTrainer, config: Config, finding: Callable[..., Finding]) -> list[Finding]:
    with new_trainer(config) as trainer:
        start, has_blocks = _weights(trainer), bool(blocks_of(trainer.model))
        _train(trainer, INTERRUPTION)
        saved = copy.deepcopy(trainer.state_dict())
        plain = _train(trainer, STEPS)
    travelled = float((plain - start).norm())

    def distance(other: Config, steer: Callable[[Trainer], object] = lambda trainer: None) -> float:
        with new_trainer(other) as trainer:
            steer(trainer)
            return float((_train(trainer, STEPS) - plain).norm()) / travelled

    def evaluated(trainer: Trainer) -> None:
        _train(trainer, INTERRUPTION)
        evaluate(trainer)

    def watched(trainer: Trainer) -> None:
        _train(trainer, INTERRUPTION)
        Probes(trainer).step(lambda step, metrics: None)

    if not 0 < travelled < float("inf"):
        return [finding("rerun", status=Status.INCONCLUSIVE, message=f"{STEPS} steps moved the weights by {travelled}")]
    noise = distance(config)
    if noise == 0:
        status, message = Status.PASS, "a rerun ends with the same weights, bit for bit"
    else:
        status = Status.WARN if noise <= LARGEST_NOISE else Status.FAIL
        message = f"a rerun ends {noise:.2g} of the way away (limit {LARGEST_NOISE:g}): a kernel is not deterministic"
    findings = [finding("rerun", status=status, message=message, value=noise, limit=LARGEST_NOISE)]
    variations = {
        "resume": ("resuming from a checkpoint", distance(config, lambda each: each.load_state_dict(saved))),
        "evaluation": ("an evaluation in between", distance(config, evaluated)),
        "observation": ("a probe in between", distance(config, watched)),
    }
    if has_blocks:
        variations["recompute"] = ("recomputing the blocks", distance(_changed(config, recompute=True)))
    else:
        message = "the model has no list of blocks to recompute"
        findings.append(finding("recompute", status=Status.SKIPPED, message=message, required=False))
    limit = NOISE_ALLOWANCE * noise
    for check, (change, moved) in variations.items():
        same = moved <= limit
        outcome = "changes nothing" if same else f"moves the weights by {moved:.2g} of their update (limit {limit:.2g})"
        status = Status.PASS if same else Status.FAIL
        findings.append(finding(check, status=status, message=f"{change} {outcome}", value=moved, limit=limit))
    return [*findings, _accumulation(new_trainer, config, saved, finding)]


def _accumulation(
    new_trainer: NewTrainer, config: Config, saved: dict[str, Any], finding: Callable[..., Finding]
) -> Finding:
    parts = config.train.accumulation
    # Halving the micro-batch never needs more memory; doubling it is the fallback.
    other = 2 * parts if config.train.batch_size % (2 * parts) == 0 else parts // 2 if parts % 2 == 0 else None
    gradients = []
    for accumulation in (parts, other) if other else ():
        with new_trainer(_changed(config, accumulation=accumulation)) as trainer:
            if not _fits(trainer.backend, trainer.workload.tokens_per_step // accumulation):
                break
            trainer.load_state_dict(copy.deepcopy(saved))
            if trainer.draws_random_numbers():
                break
            trainer.accumulate_gradients()
            gradients.append(
                torch.cat([each.grad.flatten() for each in trainer.model.parameters() if each.grad is not None])
            )
    if len(gradients) < 2:
        message = "accumulation is not compared: the batch cannot be split evenly, or the loss draws random numbers"
        return finding("accumulation", status=Status.SKIPPED, message=message, required=False)
    error, gain = error_and_gain(gradients[1], gradients[0])
    status = Status.PASS if error <= ACCUMULATION_ERROR and abs(gain - 1) <= ACCUMULATION_GAIN else Status.FAIL
    message = (
        f"the gradient over {other} micro-batches against {parts}: error {error:.2g} (limit {ACCUMULATION_ERROR:g}), "
        f"gain {gain:.3f} (limit 1 ± {ACCUMULATION_GAIN:g})"
    )
    return finding("accumulation", status=status, message=message, value=error, limit=ACCUMULATION_ERROR)


def _fits(backend: Backend | None, tokens: int) -> bool:
    return backend is None or tokens % backend.multiple == 0


def _changed(config: Config, **train: Any) -> Config:
    return replace(config, train=replace(config.train, **train))


def _train(trainer: Trainer, until: int) -> Tensor:
    while trainer.steps_done < until:
        trainer.step()
    return _weights(trainer)


def _weights(trainer: Trainer) -> Tensor:
    return torch.cat([each.detach().flatten() for group in trainer.optimiser.param_groups for each in group["params"]])


@contextmanager
def _deterministic() -> Iterator[None]:
    """Attention's backward pass on a GPU sums in an order of its own unless it is told not to."""
    before = torch.get_deterministic_debug_mode()
    torch.set_deterministic_debug_mode("error")
    try:
        yield
    finally:
        torch.set_deterministic_debug_mode(before)
