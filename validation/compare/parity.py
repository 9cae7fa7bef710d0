"""Parity from logs, where the runs may be few, unpaired, rounded, or have a training loss only."""

import math
from dataclasses import replace

import numpy as np

from fp8gate.validation.compare.choose_series import Series
from fp8gate.validation.curve import Floats, resolution
from fp8gate.validation.findings import Finding, Status
from fp8gate.validation.rules import detectors, parity
from fp8gate.validation.rules.parity import GROSS_GAP_PERCENT
from fp8gate.validation.stage_names import CONVERGENCE

LEAST_RUNS_FOR_NOISE = 3
TRAINING_TAIL_PARTS = 20
"""A training loss is one batch's, so its last twentieth is averaged. That keeps 97% of a gap that grows evenly."""


def judge(series: Series, candidates: int, *, paired: bool, margin: float, subject: str, axis: str) -> Finding:
    """The first `candidates` curves of the series are the candidate's, and all values are finite."""
    values = np.array([curve.values for curve in series.shared])
    sizes = candidates, len(values) - candidates
    runs = f"{candidates} pair{'s' * (candidates > 1)}" if paired else f"{sizes[0]} against {sizes[1]} unpaired runs"
    points = 1 if series.held_out else max(1, len(series.steps) // TRAINING_TAIL_PARTS)
    what = f"{series.label} at {axis} {series.steps[-1]}"
    if not (values[:, -points:] > 0).all():
        return _open(subject, margin, None, f"{what} is not positive, so it has no gap in percent")
    late = [detectors.fifths(curve)[1] for curve in series.shared]
    tail = float(np.mean(late[:candidates]) - np.mean(late[candidates:]))
    if min(sizes) < LEAST_RUNS_FOR_NOISE and tail > GROSS_GAP_PERCENT:
        message = (
            f"{what}, {runs}: gap {tail:+.2f}% over the last fifth, beyond the gross limit of {GROSS_GAP_PERCENT:g}%"
        )
        return Finding(CONVERGENCE, "parity", subject, Status.FAIL, message, tail, GROSS_GAP_PERCENT)
    if min(sizes) == 1 and max(sizes) < LEAST_RUNS_FOR_NOISE:
        message = f"{what}, {runs}: gap {tail:+.2f}% over the last fifth, but so few runs do not show the noise"
        return _open(subject, margin, tail, f"{message}; give at least {LEAST_RUNS_FOR_NOISE} seeds a side")
    unit = 100 * max(resolution(curve.values) for curve in series.whole) / float(values[:, -1].min())

    def over(last: int, measured: str) -> Finding:
        levels = parity.gap(values[:, -last:], 1.0).mean(axis=1)
        estimate = _estimate(levels[:candidates], levels[candidates:], paired=paired)
        # Runs that round to one value show no noise, yet each side may be off by half a unit.
        estimate = replace(estimate, standard_error=max(estimate.standard_error, unit / math.sqrt(6 * last)))
        return parity.judge_parity(estimate, margin, subject=subject, measured=f"{measured}, {runs}")

    at_end = over(1, what)
    if points == 1 or at_end.status is Status.FAIL:
        return at_end
    return over(points, f"{what} (mean of the last {points} points)")


def _open(subject: str, margin: float, value: float | None, message: str) -> Finding:
    return Finding(CONVERGENCE, "parity", subject, Status.INCONCLUSIVE, message, value, margin)


def _estimate(candidate: Floats, baseline: Floats, *, paired: bool) -> parity.Estimate:
    if paired:
        return parity.paired(candidate - baseline)
    fewest = min(len(candidate), len(baseline))
    if fewest >= LEAST_RUNS_FOR_NOISE:
        return parity.unpaired(candidate, baseline)
    # One run says nothing of its side's noise and two say little, so that side borrows from the other.
    freedom = len(candidate) + len(baseline) - 2
    variance = sum(float(side.var()) * len(side) for side in (candidate, baseline)) / freedom
    error = math.sqrt(variance * (1 / len(candidate) + 1 / len(baseline)))
    pooled = parity.Estimate(float(candidate.mean() - baseline.mean()), error, freedom, 2)
    return pooled if fewest == 1 else max(pooled, parity.unpaired(candidate, baseline), key=lambda each: each.reach)
