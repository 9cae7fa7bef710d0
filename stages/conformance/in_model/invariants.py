"""Things that must not change a run: running it again, resuming it, recompute, evaluation and accumulation."""

import functools
import gc
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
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
FOLD = (1 << 18) - 5
"""Elements to which weights and gradients are folded. It is a prime, so that no two rows of a matrix line up."""
VARIATIONS = {
    "resume": "resuming from a checkpoint",
    "evaluation": "an evaluation in between",
    "observation": "a probe in between",
    "graph": "replaying steps as a CUDA graph",
    "recompute": "recomputing the blocks",
}
NOT_JUDGED = (
    ", but so it does without FP8, so this is not judged. The model has state of its own: keep that in buffers, "
    "change it only in training, and draw from torch's generator"
)


@dataclass(frozen=True)
class _Ending:
    """Where a short run ends."""

    weights: Tensor
    """Folded."""
    amaxes: int


def check_model(new_trainer: NewTrainer, config: Config, evidence: Path | None = None) -> list[Finding]:
    """Probe the real model over a few steps around the switch, then check the invariants on the same steps.

    One trainer lives at a time, and only folds of its weights outlive it, so a model that can train can be checked.
    """
    config = _changed(config, steps=STEPS, bf16_warmup=1 / STEPS, recompute=False)
    with _released(new_trainer(config)) as trainer:
        findings = _probed(trainer, evidence)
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


def _probed(trainer: Trainer, evidence: Path | None) -> list[Finding]:
    probes = Probes(trainer, functools.partial(save_layer, evidence) if evidence else None)
    trainer.step()
    while trainer.steps_done < INTERRUPTION:
        probes.step(lambda step, metrics: None)
    return probes.findings(CONFORMANCE)


def _reduction(trainer: Trainer, subject: str) -> list[Finding]:
    """An engine that loses a rank's or a micro-batch's gradient harms both arms alike, so parity cannot see it."""
    with trainer.precision.in_bf16():
        if (plain := trainer.plain_gradient()) is None:
            return []
        plain = folded(plain)
        error = max(trainer.of_all_ranks(error_and_gain(folded(trainer.gradient()), plain)[0]))
    status = Status.PASS if error <= REDUCTION_ERROR else Status.FAIL
    message = (
        f"the engine's gradient is {error:.2g} from the mean over ranks and micro-batches (limit {REDUCTION_ERROR:g})"
    )
    return [Finding(CONFORMANCE, "reduction", subject, status, message, error, REDUCTION_ERROR)]


class _Runs:
    """Short runs, each of which departs in one way from a plain one."""

    def __init__(self, new_trainer: NewTrainer, config: Config) -> None:
        self.new_trainer, self.config = new_trainer, config
        with _released(new_trainer(config)) as trainer:
            start, self.has_blocks = folded(trainer.weights()), bool(blocks_of(trainer.model))
            self.replays = isinstance(trainer, ReplayingTrainer)
            self._plain = self._finish(trainer)
        self.travelled = float((self._plain.weights - start).norm())

    def distance(self, variation: str) -> tuple[float, int]:
        """Of the weights, as a share of their update, and in the count of amaxes."""
        saved = self.interrupted() if variation == "resume" else {}
        with _released(self.new_trainer(_changed(self.config, recompute=variation == "recompute"))) as trainer:
            if saved:
                trainer.load_state_dict(saved)
                saved.clear()
            elif variation == "evaluation":
                _train(trainer, INTERRUPTION)
                evaluate(trainer)
            elif variation == "observation":
                _train(trainer, INTERRUPTION)
                Probes(trainer).step(lambda step, metrics: None)
            while variation == "graph" and trainer.steps_done < STEPS:
                trainer.unwatched_step()
            ending = self._finish(trainer)
            surplus = max(trainer.of_all_ranks(ending.amaxes - self._plain.amaxes), key=abs)
        return float((ending.weights - self._plain.weights).norm()) / self.travelled, surplus

    def interrupted(self) -> dict[str, Any]:
        """A checkpoint. It takes over the memory of a trainer that is then dropped, in the place of copying it."""
        with _released(self.new_trainer(self.config)) as trainer:
            _train(trainer, INTERRUPTION)
            return trainer.state_dict()

    def _finish(self, trainer: Trainer) -> _Ending:
        _train(trainer, STEPS)
        return _Ending(folded(trainer.weights()), _amaxes_kept(trainer))


def _invariants(new_trainer: NewTrainer, config: Config, finding: Callable[..., Finding]) -> list[Finding]:
    runs = _Runs(new_trainer, config)
    if not 0 < runs.travelled < math.inf:
        message = f"{STEPS} steps moved the weights by {runs.travelled}"
        return [finding("rerun", status=Status.INCONCLUSIVE, message=message)]
    model_alone = functools.cache(lambda: _Runs(functools.partial(_model_alone, new_trainer), config))

    def is_the_models_own(variation: str) -> bool:
        """Whether it has state that this variation disturbs, as a generator of its own is, whatever the precision."""
        if variation in ("observation", "graph") or not 0 < model_alone().travelled < math.inf:
            return False
        noise = 0.0 if variation == "rerun" else model_alone().distance("rerun")[0]
        return model_alone().distance(variation)[0] > NOISE_ALLOWANCE * noise

    noise, _ = runs.distance("rerun")
    if noise == 0:
        status, message = Status.PASS, "a rerun ends with the same weights, bit for bit"
    elif noise <= LARGEST_NOISE or not is_the_models_own("rerun"):
        status = Status.WARN if noise <= LARGEST_NOISE else Status.FAIL
        message = f"a rerun ends {noise:.2g} of the way away (limit {LARGEST_NOISE:g}): a kernel is not deterministic"
    else:
        status, message = Status.WARN, f"a rerun ends {noise:.2g} of the way away{NOT_JUDGED}"
    findings = [finding("rerun", status=status, message=message, value=noise, limit=LARGEST_NOISE)]
    limit = NOISE_ALLOWANCE * noise
    for check, change in VARIATIONS.items():
        if check == "graph" and not runs.replays:
            continue
        if check == "recompute" and not runs.has_blocks:
            message = "the model has no list of blocks to recompute"
            findings.append(finding(check, status=Status.SKIPPED, message=message, required=False))
            continue
        try:
            (moved, surplus), status, outcome = runs.distance(check), Status.PASS, "changes nothing"
        except RuntimeError as error:
            if check != "recompute" or "inplace operation" not in str(error):
                raise
            message = "a block changes its input in place, so it cannot be recomputed"
            findings.append(finding(check, status=Status.SKIPPED, message=message, required=False))
            continue
        if surplus:
            status, outcome = Status.FAIL, f"changes the count of amaxes in delayed scaling's history by {surplus:+}"
        elif not moved <= limit:
            status, outcome = Status.FAIL, f"moves the weights by {moved:.2g} of their update (limit {limit:.2g})"
            if is_the_models_own(check):
                status, outcome = Status.WARN, outcome + NOT_JUDGED
        findings.append(finding(check, status=status, message=f"{change} {outcome}", value=moved, limit=limit))
    return [*findings, _accumulation(runs, finding)]


def _model_alone(new_trainer: NewTrainer, config: Config) -> Trainer:
    """Without FP8, and with an optimiser that is beyond doubt."""
    trainer = new_trainer(config)
    trainer.backend = None
    if config.optimiser and trainer.ranks == 1:
        trainer.optimiser = torch.optim.AdamW(trainer.model.parameters(), lr=config.train.learning_rate)
        trainer.peak_rates = [config.train.learning_rate]
    return trainer


def _accumulation(runs: _Runs, finding: Callable[..., Finding]) -> Finding:
    """Twice the micro-batches, which never needs more memory. BF16 shows what dropout or masking adds."""
    config, saved = runs.config, runs.interrupted()
    parts, gradients = config.train.accumulation, []
    for count in (parts, 2 * parts):
        size = math.lcm(config.train.batch_size, count)
        with _released(runs.new_trainer(_changed(config, accumulation=count, batch_size=size))) as trainer:
            assert trainer.backend
            workload, pieces = trainer.workload, count * trainer.ranks
            if workload.data.batch_size % pieces or workload.tokens_per_step // pieces % trainer.backend.multiple:
                message = f"a batch of {workload.data.batch_size} cannot be split into {pieces} for this backend"
                return finding("accumulation", status=Status.SKIPPED, message=message, required=False)
            trainer.load_state_dict(saved)
            with trainer.precision.in_bf16():
                in_bf16 = folded(trainer.gradient())
            gradients.append((folded(trainer.gradient()), in_bf16))
    (error, gain), (bf16_error, bf16_gain) = map(error_and_gain, gradients[1], gradients[0])
    compared = f"the gradient over {2 * parts} micro-batches against {parts}"
    if bf16_error > ACCUMULATION_ERROR:
        message = f"{compared} differs by {bf16_error:.2g} in BF16 too: the loss depends on how a batch is split"
        return finding("accumulation", status=Status.WARN, message=message, value=bf16_error)
    if (rounding := error_and_gain(*gradients[0])[0]) > ACCUMULATION_ERROR / 2:
        # As near a minimum, where most of what is left of the gradient is rounding.
        limit, shift = bf16_error + 2 * rounding, max(ACCUMULATION_GAIN, 2 * rounding**2)
    else:
        limit, shift = bf16_error + ACCUMULATION_ERROR, ACCUMULATION_GAIN
    status = Status.PASS if error <= limit and abs(gain - bf16_gain) <= shift else Status.FAIL
    message = f"{compared}: error {error:.2g} (limit {limit:.2g}), gain {gain:.3f} ({bf16_gain:.3f} in BF16)"
    return finding("accumulation", status=status, message=message, value=error, limit=limit)


def folded(flat: Tensor) -> Tensor:
    """The sum of a long vector's pieces, in FP64. Equal vectors stay equal, and distances stay about what they were."""
    total = flat.new_zeros(min(len(flat), FOLD), dtype=torch.float64)
    for piece in flat.split(FOLD):
        total[: len(piece)] += piece
    return total


@contextmanager
def _released(trainer: Trainer) -> Iterator[Trainer]:
    """Frees its memory on leaving. A trainer hangs in reference cycles, which Python collects only now and then."""
    is_large = sum(each.numel() for each in trainer.model.parameters()) > FOLD * 8
    try:
        with trainer:
            yield trainer
    finally:
        vars(trainer).clear()
        if is_large:
            gc.collect()


def _amaxes_kept(trainer: Trainer) -> int:
    """An amax that is lost or pushed twice changes no weight until the history's window moves past it."""
    if not ((conversion := trainer.precision.active) and conversion.backend.shows_state):
        return 0
    states = (each for layer in conversion.layers.values() for each in conversion.backend.delayed_state(layer).values())
    return int(sum(each.history.count_nonzero() for each in states))


def _changed(config: Config, **train: Any) -> Config:
    return replace(config, train=replace(config.train, **train))


def _train(trainer: Trainer, until: int) -> None:
    while trainer.steps_done < until:
        trainer.step()


@contextmanager
def _deterministic() -> Iterator[None]:
    """Attention's backward pass on a GPU sums in an order of its own unless it is told not to."""
    before = torch.get_deterministic_debug_mode()
    torch.set_deterministic_debug_mode("error")
    try:
        yield
    finally:
        torch.set_deterministic_debug_mode(before)
