"""A candidate's expert load and routing against its baseline's."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from fp8gate.validation.arms import Arm
from fp8gate.validation.findings import Finding, Status
from fp8gate.validation.rules.detectors import FIFTHS
from fp8gate.validation.stage_names import STABILITY

TRAIN_EVENNESS = "train/expert_evenness"
ROUTING = "routing/"
"""Then come a layer's name and one of the following, each measured on the held-out batches."""
LOAD, EVENNESS, ENTROPY, CHANGED = "load", "evenness", "entropy", "changed_in_bf16"

RATIO_WARNING = 0.8
"""Of a candidate's evenness to its baseline's, and either way of their router entropies."""
RATIO_FAILURE = 2 / 3
"""Of evenness, in each of two or more pairs: the candidate keeps a third fewer experts at work, whatever the seed."""
MOST_CHANGED = 0.1
"""Share of the routes that differ when the candidate's weights are evaluated in BF16."""

Pairs = Sequence[tuple[Arm, Arm]]
"""Each a candidate and its baseline."""


@dataclass(frozen=True, order=True)
class RoutingValue:
    value: float
    where: str


def judge_routing(pairs: Pairs, subject: str) -> list[Finding]:
    """No finding for a model without experts."""
    recorded = {frozenset(_names(arm, EVENNESS) + _names(arm, ENTROPY)) for pair in pairs for arm in pair}
    if not any(recorded):
        return []
    if len(recorded) > 1:
        message = "some arms have no record of their routing; delete them to run them again"
        return [Finding(STABILITY, check, subject, Status.SKIPPED, message) for check in ("expert_load", "routing")]
    return [_load(pairs, subject), _routing(pairs, subject)]


def _load(pairs: Pairs, subject: str) -> Finding:
    by_pair = [min([*_ratios(*pair, EVENNESS), *_training_ratios(*pair)]) for pair in pairs]
    least = min(by_pair)
    message = f"the experts' load is at least {least.value:.2f} times as even as the baseline's, {least.where}"
    if len(pairs) > 1 and max(by_pair).value < RATIO_FAILURE:
        message += f"; under {RATIO_FAILURE:.2f} with every seed, so the routing collapses in FP8"
        return Finding(STABILITY, "expert_load", subject, Status.FAIL, message, least.value, RATIO_FAILURE)
    status = Status.PASS if least.value >= RATIO_WARNING else Status.WARN
    message += f" (limit {RATIO_WARNING:g})"
    return Finding(STABILITY, "expert_load", subject, status, message, least.value, RATIO_WARNING)


def _routing(pairs: Pairs, subject: str) -> Finding:
    entropy = max((each for pair in pairs for each in _ratios(*pair, ENTROPY)), key=_distance)
    message = (
        f"the router's entropy is {entropy.value:.2f} times the baseline's at the furthest, {entropy.where} "
        f"(limit {RATIO_WARNING:g} either way)"
    )
    changes = [
        RoutingValue(float(np.nan_to_num(value, nan=1.0)), _where(name, step, arm))
        for arm, _ in pairs
        for name in _names(arm, CHANGED)
        for step, value in zip(arm.curves[name].steps, arm.curves[name].values, strict=True)
    ]
    if not changes:
        return Finding(STABILITY, "routing", subject, Status.SKIPPED, f"{message}; no routes were compared with BF16")
    changed = max(changes)
    message += f"; in BF16 at most {changed.value:.1%} of the routes change, {changed.where} (limit {MOST_CHANGED:.0%})"
    calm = changed.value <= MOST_CHANGED and _distance(entropy) <= 1 / RATIO_WARNING
    status, details = Status.PASS if calm else Status.WARN, {"entropy_ratio": entropy.value}
    return Finding(STABILITY, "routing", subject, status, message, changed.value, MOST_CHANGED, details=details)


def _ratios(candidate: Arm, baseline: Arm, kind: str) -> Iterator[RoutingValue]:
    """In each layer, at each evaluation after the untrained model's."""
    for name in _names(candidate, kind):
        own, other = candidate.curves[name], baseline.curves[name]
        for step, mine, theirs in zip(*np.intersect1d(own.steps, other.steps, return_indices=True), strict=True):
            if step:
                yield RoutingValue(_ratio(own.values[mine], other.values[theirs]), _where(name, step, candidate))


def _training_ratios(candidate: Arm, baseline: Arm) -> Iterator[RoutingValue]:
    """Between the evaluations: the medians of each fifth of the run, in the least even layer."""
    own, other = candidate.curves.get(TRAIN_EVENNESS), baseline.curves.get(TRAIN_EVENNESS)
    if own is None or other is None:
        return
    steps, mine, theirs = np.intersect1d(own.steps, other.steps, return_indices=True)
    for part in np.array_split(np.arange(len(steps)), min(FIFTHS, len(steps))):
        ratio = _ratio(np.median(own.values[mine[part]]), np.median(other.values[theirs[part]]))
        yield RoutingValue(ratio, f"over steps {steps[part[0]]} to {steps[part[-1]]} of seed {candidate.request.seed}")


def _ratio(own: float, other: float) -> float:
    """Zero, the worst, where it cannot be taken."""
    if own == other:
        return 1.0
    return float(own / other) if np.isfinite(own) and other > 0 else 0.0


def _distance(ratio: RoutingValue) -> float:
    return max(ratio.value, 1 / ratio.value) if ratio.value > 0 else np.inf


def _names(arm: Arm, kind: str) -> list[str]:
    return [name for name in arm.curves if name.startswith(ROUTING) and name.endswith(f"/{kind}")]


def _where(name: str, step: int, arm: Arm) -> str:
    return f"in {name.removeprefix(ROUTING).rpartition('/')[0]} at step {step} of seed {arm.request.seed}"
