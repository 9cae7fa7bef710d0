"""Things that must not change a run: running it again, resuming it, recompute, evaluation and accumulation."""

import copy
import functools
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from fp8gate.conf.schema import Config
from fp8gate.stages.conformance.alone.suites import save_layer
from fp8gate.stages.conformance.in_model.reductions import check_model_reductions
from fp8gate.stages.training.arm import Probes, evaluate
from fp8gate.stages.training.graph_replay import ReplayingTrainer
from fp8gate.stages.training.probes.gemm_check import error_and_gain
from fp8gate.stages.training.trainer import Trainer, blocks_of
from fp8gate.validation.findings import Finding, Status, failed
from fp8gate.validation.stage_names import CONFORMANCE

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
REDUCTION_ERROR = 0.03
"""Relative RMS. An engine may sum in BF16, and each of 100 such additions adds 0.002 in quadrature."""


def check_model(new_trainer: NewTrainer, config: Config, evidence: Path | None = None) -> list[Finding]:
    """Probe the real model over a few steps around the switch, then check the invariants on the same steps."""
    config = _changed(config, steps=STEPS, bf16_warmup=1 / STEPS, recompute=False)
    with new_trainer(config) as trainer:
        probes = Probes(trainer, functools.partial(save_layer, evidence) if evidence else None)
        trainer.step()
        while trainer.steps_done < INTERRUPTION:
            probes.step(lambda step, metrics: None)
        findings = probes.findings(CONFORMANCE)
        assert trainer.backend
        subject = trainer.backend.recipe.name
        with trainer.whole():
            findings += check_model_reductions(trainer.model, trainer.device, subject)
        findings += _reduction(trainer, subject)
    finding = functools.partial(Finding, CONFORMANCE, subject=subject)
    if failed(findings):
        return findings
    try:
        with _deterministic():
            return findings + _invariants(new_trainer, config, finding)
    except RuntimeError as error:
        if "deterministic" not in str(error):
            raise
    return findings + _invariants(new_trainer, config, finding)


def _reduction(trainer: Trainer, subject: str) -> list[Finding]:
    """An engine that loses a rank's or a micro-batch's gradient harms both arms alike, so parity cannot see it."""
    with trainer.precision.in_bf16():
        if (plain := trainer.plain_gradient()) is None:
            return []
        error = max(trainer.of_all_ranks(error_and_gain(trainer.gradient(), plain)[0]))
    status = Status.PASS if error <= REDUCTION_ERROR else Status.FAIL
    message = (
        f"the engine's gradient is {error:.2g} from the mean over ranks and micro-batches (limit {REDUCTION_ERROR:g})"
    )
    return [Finding(CONFORMANCE, "reduction", subject, status, message, error, REDUCTION_ERROR)]


def _invariants(new_trainer: NewTrainer, config: Config, finding: Callable[..., Finding]) -> list[Finding]:
    with new_trainer(config) as trainer:
        start, has_blocks = trainer.weights(), bool(blocks_of(trainer.model))
        replays = isinstance(trainer, ReplayingTrainer)
        _train(trainer, INTERRUPTION)
        saved = copy.deepcopy(trainer.state_dict())
        plain, amaxes = _train(trainer, STEPS), _amaxes_kept(trainer)
    travelled = float((plain - start).norm())

    def distance(other: Config, steer: Callable[[Trainer], object] = lambda trainer: None) -> tuple[float, int]:
        """Of the weights, as a share of their update, and in the count of amaxes."""
        with new_trainer(other) as trainer:
            steer(trainer)
            moved = float((_train(trainer, STEPS) - plain).norm()) / travelled
            return moved, max(trainer.of_all_ranks(_amaxes_kept(trainer) - amaxes), key=abs)

    def evaluated(trainer: Trainer) -> None:
        _train(trainer, INTERRUPTION)
        evaluate(trainer)

    def watched(trainer: Trainer) -> None:
        _train(trainer, INTERRUPTION)
        Probes(trainer).step(lambda step, metrics: None)

    def replayed(trainer: Trainer) -> None:
        while trainer.steps_done < STEPS:
            trainer.unwatched_step()

    if not 0 < travelled < float("inf"):
        return [finding("rerun", status=Status.INCONCLUSIVE, message=f"{STEPS} steps moved the weights by {travelled}")]
    noise, _ = distance(config)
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
    if replays:
        variations["graph"] = ("replaying steps as a CUDA graph", distance(config, replayed))
    if has_blocks:
        variations["recompute"] = ("recomputing the blocks", distance(_changed(config, recompute=True)))
    else:
        message = "the model has no list of blocks to recompute"
        findings.append(finding("recompute", status=Status.SKIPPED, message=message, required=False))
    limit = NOISE_ALLOWANCE * noise
    for check, (change, (moved, surplus)) in variations.items():
        status, outcome = Status.PASS, "changes nothing"
        if not moved <= limit:
            status, outcome = Status.FAIL, f"moves the weights by {moved:.2g} of their update (limit {limit:.2g})"
        elif surplus:
            status, outcome = Status.FAIL, f"changes the count of amaxes in delayed scaling's history by {surplus:+}"
        findings.append(finding(check, status=status, message=f"{change} {outcome}", value=moved, limit=limit))
    return [*findings, _accumulation(new_trainer, config, saved, finding)]


def _accumulation(
    new_trainer: NewTrainer, config: Config, saved: dict[str, Any], finding: Callable[..., Finding]
) -> Finding:
    """Twice the micro-batches, which never needs more memory. BF16 shows what dropout or masking adds."""
    parts, gradients = config.train.accumulation, []
    for count in (parts, 2 * parts):
        size = math.lcm(config.train.batch_size, count)
        with new_trainer(_changed(config, accumulation=count, batch_size=size)) as trainer:
            assert trainer.backend
            workload, pieces = trainer.workload, count * trainer.ranks
            if workload.data.batch_size % pieces or workload.tokens_per_step // pieces % trainer.backend.multiple:
                message = f"a batch of {workload.data.batch_size} cannot be split into {pieces} for this backend"
                return finding("accumulation", status=Status.SKIPPED, message=message, required=False)
            trainer.load_state_dict(copy.deepcopy(saved))
            with trainer.precision.in_bf16():
                in_bf16 = trainer.gradient()
            gradients.append((trainer.gradient(), in_bf16))
    (error, gain), (bf16_error, bf16_gain) = map(error_and_gain, gradients[1], gradients[0])
    compared = f"the gradient over {2 * parts} micro-batches against {parts}"
    if bf16_error > ACCUMULATION_ERROR:
        message = f"{compared} differs by {bf16_error:.2g} in BF16 too: the loss depends on how a batch is split"
        return finding("accumulation", status=Status.WARN, message=message, value=bf16_error)
    limit = ACCUMULATION_ERROR + bf16_error
    status = Status.PASS if error <= limit and abs(gain - bf16_gain) <= ACCUMULATION_GAIN else Status.FAIL
    message = f"{compared}: error {error:.2g} (limit {limit:.2g}), gain {gain:.3f} ({bf16_gain:.3f} in BF16)"
    return finding("accumulation", status=status, message=message, value=error, limit=limit)


def _amaxes_kept(trainer: Trainer) -> int:
    """An amax that is lost or pushed twice changes no weight until the history's window moves past it."""
    if not ((conversion := trainer.precision.active) and conversion.backend.shows_state):
        return 0
    states = (each for layer in conversion.layers.values() for each in conversion.backend.delayed_state(layer).values())
    return int(sum(each.history.count_nonzero() for each in states))


def _changed(config: Config, **train: Any) -> Config:
    return replace(config, train=replace(config.train, **train))


def _train(trainer: Trainer, until: int) -> Tensor:
    while trainer.steps_done < until:
        trainer.step()
    return trainer.weights()


@contextmanager
def _deterministic() -> Iterator[None]:
    """Attention's backward pass on a GPU sums in an order of its own unless it is told not to."""
    before = torch.get_deterministic_debug_mode()
    torch.set_deterministic_debug_mode("error")
    try:
        yield
    finally:
        torch.set_deterministic_debug_mode(before)
