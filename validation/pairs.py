"""A candidate beside its baseline, and what every stage asks of the two."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from fp8gate.validation.arms import HELD_OUT_LOSS, HELD_OUT_LOSS_BF16, TRAIN_LOSS, Arm, worst_of_each
from fp8gate.validation.errors import CannotJudge
from fp8gate.validation.findings import Finding
from fp8gate.validation.rules import parity
from fp8gate.validation.rules.detectors import DIVERGENCE_PERCENT, FIFTHS, LEAST_NOISE_POINTS, divergence

KNOWN_NOISE_STEPS = FIFTHS * LEAST_NOISE_POINTS
"""From this length on, the divergence rule can always allow for a curve's noise."""


METRIC = "metric_"


EVALUATIONS = {
    "parity": (HELD_OUT_LOSS, "held-out loss"),
    "parity_in_bf16": (HELD_OUT_LOSS_BF16, "held-out loss of the same weights in BF16"),
}


@dataclass(frozen=True)
class Pair:
    """Two arms that share initial weights, data order and schedule."""

    candidate: Arm
    baseline: Arm

    def gap(self, metric: str) -> float:
        return float(parity.gap(self.candidate.final(metric), self.baseline.final(metric)))

    def has(self, metric: str) -> bool:
        """Only a trainer of the user's own may leave out the evaluation in BF16."""
        optional = metric == HELD_OUT_LOSS_BF16 and "attached" in self.candidate.manifest
        return metric in self.candidate.curves or not optional


def breakdown(arm: Arm) -> int | None:
    """The first step at which a loss is not finite, or from which it diverges.

    A short run's training loss is too noisy to show divergence, so its held-out loss, on fixed batches, has to.
    """
    steps = []
    for name in (TRAIN_LOSS, HELD_OUT_LOSS, HELD_OUT_LOSS_BF16):
        curve = arm.curves.get(name)
        if curve is None or (
            name == TRAIN_LOSS and len(curve.steps) < KNOWN_NOISE_STEPS and np.isfinite(curve.values).all()
        ):
            continue
        steps.append(divergence(curve))
        if name != TRAIN_LOSS and 0 < curve.values.min() * (1 + DIVERGENCE_PERCENT / 100) < curve.values[-1]:
            steps.append(int(curve.steps[-1]))
    return min((step for step in steps if step is not None), default=None)


def require_sound(baseline: Arm) -> None:
    if (step := breakdown(baseline)) is not None:
        raise CannotJudge(f"the baseline diverged at step {step} ({baseline.request}); mend the BF16 run first")
    if (loss := baseline.final(HELD_OUT_LOSS)) <= 0:
        raise CannotJudge(f"a gap in percent needs a positive loss, but {baseline.request} ends at {loss:g}")


def origin_of(arm: Arm) -> str:
    return f"seed {arm.request.seed}" + f", forked after step {arm.request.fork}" * bool(arm.request.fork)


def probe_findings(arms: Iterable[Arm]) -> list[Finding]:
    """Of each check inside the model, the worst finding over the arms."""
    by_seed: dict[str, list[Finding]] = defaultdict(list)
    for arm in arms:
        by_seed[origin_of(arm)] += arm.findings
    return worst_of_each(by_seed)
