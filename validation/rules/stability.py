"""Does training stay stable? Findings on divergence, spikes and drift."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from fp8gate.validation.curve import Curve
from fp8gate.validation.findings import Finding, Status
from fp8gate.validation.rules import detectors, parity
from fp8gate.validation.rules.detectors import divergence, lone_spikes
from fp8gate.validation.stage_names import STABILITY
from fp8gate.validation.wording import some

__all__ = ["check_alone", "check_groups", "check_pairs", "check_run", "divergence", "lone_spikes"]

DRIFT_WARNING_PERCENT = 1.0
"""Pairs of healthy public GPT-2 runs drift by up to 0.64%."""
LEAST_RUNS_TO_BLAME = 3
"""Healthy runs spike now and then, so fewer runs than this cannot put a spike down to the precision."""
UNPAIRED_SPIKE_LEAD = 0.5
"""A share of runs. Without pairing, spikes from the data do not cancel, so the candidate must lead by this much."""
SHARED_PERCENT = detectors.PAIRED_SPIKE_PERCENT
"""A candidate that ends nearer than this to its paired baseline ends as high as it only because of their batches."""
STEPS_NAMED = 5


def check_run(curve: Curve, subject: str) -> list[Finding]:
    """A lone curve fails if it diverges, and warns if it spikes."""
    return check_alone([curve], [], subject=subject)


def check_alone(candidates: Sequence[Curve], baselines: Sequence[Curve], *, subject: str) -> list[Finding]:
    """Divergence and spikes, with each curve on its own steps. The baselines only show how usual spikes are."""
    return [_divergence(candidates, subject), _lone_spikes(candidates, baselines, subject)]


def check_pairs(pairs: Sequence[tuple[Curve, Curve]], *, subject: str, margin: float) -> list[Finding]:
    """Each pair is (candidate, baseline) on the same steps. The caller has dealt with a broken baseline."""
    if any(not np.array_equal(candidate.steps, baseline.steps) for candidate, baseline in pairs):
        raise ValueError("the two curves of a pair must have the same steps")
    candidates, baselines = [pair[0] for pair in pairs], [pair[1] for pair in pairs]
    spikes = _spikes(
        [detectors.paired_spikes(candidate, baseline) for candidate, baseline in pairs],
        [detectors.paired_spikes(baseline, candidate) for candidate, baseline in pairs],
        subject,
        _obstacle(candidates + baselines, detectors.LEAST_HISTORY_POINTS + detectors.PAIRED_SPIKE_POINTS),
        f"the gap in {_metric(candidates)}",
        lead=0.0,
    )
    return [
        _divergence(candidates, subject, baselines),
        spikes,
        _drift(candidates, baselines, subject, margin, paired=True),
    ]


def check_groups(
    candidates: Sequence[Curve], baselines: Sequence[Curve], *, subject: str, margin: float
) -> list[Finding]:
    """The checks of `check_pairs` for runs that are not paired. All curves have the same steps."""
    drift = _drift(candidates, baselines, subject, margin, paired=False)
    return [*check_alone(candidates, baselines, subject=subject), drift]


def _finding(check: str, subject: str, status: Status, message: str, **fields: Any) -> Finding:
    return Finding(STABILITY, check, subject, status, message, **fields)


def _metric(curves: Sequence[Curve]) -> str:
    return curves[0].metric if curves else "the loss"


def _obstacle(curves: Sequence[Curve], points: int, *, positive: bool = True) -> str | None:
    """Why these curves cannot pass a check that needs so many points."""
    shortest = min((len(curve.values) for curve in curves), default=0)
    if shortest < points:
        return f"that takes {points} points and a run has {shortest}; log the loss more often"
    if not all(np.isfinite(curve.values).all() for curve in curves):
        return "some values are not finite"
    if positive and not all((curve.values > 0).all() for curve in curves):
        return "a gap in percent needs positive values"
    return None


def _where(steps_by_run: Sequence[Sequence[int]]) -> str:
    """As in "at step 40", or "in 2 of 3 runs (run 1 at steps 40, 90; run 3 at step 7)"."""

    def at(steps: Sequence[int]) -> str:
        return f"at step{'s' * (len(steps) > 1)} {some(steps, STEPS_NAMED)}"

    if len(steps_by_run) == 1:
        return at(steps_by_run[0])
    hit = [f"run {number} {at(steps)}" for number, steps in enumerate(steps_by_run, 1) if steps]
    return f"in {len(hit)} of {len(steps_by_run)} runs ({'; '.join(hit[:STEPS_NAMED])})"


def _divergence(curves: Sequence[Curve], subject: str, twins: Sequence[Curve] = ()) -> Finding:
    """`twins` are the baselines on the same batches. A rise that they share comes from the data."""
    metric, rise = _metric(curves), f"{detectors.DIVERGENCE_PERCENT:g}% above its lowest"
    judged = [(curve, not twins or _beyond(curve, twins[index])) for index, curve in enumerate(curves)]
    steps = [[step] if own and (step := divergence(each)) is not None else [] for each, own in judged]
    if any(steps):
        finite = all(np.isfinite(curve.values).all() for curve in curves)
        how = f"stays more than {rise}" if finite else "reaches NaN or infinity"
        message = f"divergence: {metric} diverges {_where(steps)} and {how}"
        return _finding("divergence", subject, Status.FAIL, message, details={"steps": steps})
    if obstacle := _obstacle(curves, detectors.DIVERGENCE_POINTS + 1, positive=False):
        return _finding("divergence", subject, Status.INCONCLUSIVE, f"cannot tell if {metric} diverges: {obstacle}")
    ends = [[int(each.steps[-1])] if own and detectors.ends_high(each) else [] for each, own in judged]
    if any(ends):
        message = f"{metric} ends more than {rise} {_where(ends)}, but too briefly or noisily to call it divergence"
        return _finding("divergence", subject, Status.WARN, message)
    return _finding("divergence", subject, Status.PASS, f"{metric} stays finite and does not diverge")


def _beyond(curve: Curve, twin: Curve) -> bool:
    """Whether a curve's last points stand above its twin's, or any is not finite."""
    last = slice(-detectors.DIVERGENCE_POINTS, None)
    if not (len(curve.values) and np.isfinite(curve.values).all()):
        return True
    return not np.median(parity.gap(curve.values[last], twin.values[last])) <= SHARED_PERCENT


def _lone_spikes(candidates: Sequence[Curve], baselines: Sequence[Curve], subject: str) -> Finding:
    obstacle = _obstacle(candidates, detectors.LEAST_HISTORY_POINTS + detectors.LONE_SPIKE_POINTS, positive=False)
    own, others = ([lone_spikes(curve) for curve in side] for side in (candidates, baselines))
    return _spikes(own, others, subject, obstacle, _metric(candidates), lead=UNPAIRED_SPIKE_LEAD)


def _spikes(
    own: list[list[int]], others: list[list[int]], subject: str, obstacle: str | None, what: str, *, lead: float
) -> Finding:
    """`own` and `others` hold the steps of each candidate's and each baseline's spikes."""
    hit, others_hit = sum(map(bool, own)), sum(map(bool, others))
    fields = {"value": float(sum(map(len, own))), "details": {"steps": own}}
    message = f"{what} spikes {_where(own)}" if hit else f"no spike in {what}"
    if hit and others:
        message += f"; the baseline spikes in {others_hit} of {len(others)}"
    enough = min(len(own), len(others)) >= LEAST_RUNS_TO_BLAME
    if enough and 2 * hit > len(own) and hit / len(own) - others_hit / len(others) > lead:
        return _finding("spikes", subject, Status.FAIL, message + "; look for overflow or stale scales there", **fields)
    if obstacle:
        message = f"{message}, and {obstacle}" if hit else f"cannot tell if {what} spikes: {obstacle}"
        return _finding("spikes", subject, Status.INCONCLUSIVE, message, **fields)
    return _finding("spikes", subject, Status.WARN if hit else Status.PASS, message, **fields)


def _drift(
    candidates: Sequence[Curve], baselines: Sequence[Curve], subject: str, margin: float, *, paired: bool
) -> Finding:
    metric = _metric(candidates)
    if obstacle := _obstacle([*candidates, *baselines], detectors.FIFTHS):
        return _finding("drift", subject, Status.INCONCLUSIVE, f"cannot tell if {metric} drifts: {obstacle}")
    own, others = (np.array([detectors.fifths(curve) for curve in side]) for side in (candidates, baselines))
    middle, late = map(float, own.mean(axis=0) - others.mean(axis=0))
    drift, lower, limit = late - middle, -math.inf, DRIFT_WARNING_PERCENT
    shown = f"{drift:+.3f}%"
    if min(len(own), len(others)) > 1:
        rises = own[:, 1] - own[:, 0], others[:, 1] - others[:, 0]
        estimate = parity.paired(rises[0] - rises[1]) if paired else parity.unpaired(*rises)
        lower, limit, shown = estimate.lower, margin, str(estimate)
    message = f"drift {shown}: the gap in {metric} is {middle:+.2f}% in the middle fifth and {late:+.2f}% in the last"
    status = Status.PASS
    if lower > margin and late > 0:
        status, message = Status.FAIL, f"{message}; it grows by more than the margin of {margin:g}%"
    elif drift > DRIFT_WARNING_PERCENT and (lower == -math.inf or late > margin):
        status, message = Status.WARN, f"{message}; a longer run may end worse"
    return _finding("drift", subject, status, message, value=drift, limit=limit, details={"late_gap": late})
