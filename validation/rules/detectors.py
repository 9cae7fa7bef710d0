"""Spikes, divergence and drift as numbers. Each detector takes time linear in the curve's length."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from fp8gate.validation.curve import Curve, Floats
from fp8gate.validation.rules.parity import gap

# The spike rule raises no alarm on 38 public healthy runs, all of which a plain 6 SD rule flags,
# and finds the known spikes of a public Mixtral run.
SPIKE_SDS = 6.0
HISTORY_POINTS = 50
LEAST_HISTORY_POINTS = 4
LONE_SPIKE_PERCENT, LONE_SPIKE_POINTS = 5.0, 2
PAIRED_SPIKE_PERCENT, PAIRED_SPIKE_POINTS = 2.0, 3

DIVERGENCE_PERCENT = 20.0
"""Above the end of every healthy public pre-training run, and below the public 104B divergence."""
DIVERGENCE_POINTS = 3
LEAST_NOISE_POINTS, MOST_NOISE_POINTS = 20, 200
"""Fewer points do not tell a curve's noise from its descent; more reach back to when the noise was larger."""
SD_PER_MAD = 1.4826
"""For normal noise."""
FIFTHS = 5
_WINDOWS_AT_ONCE = 16_384


def lone_spikes(curve: Curve) -> list[int]:
    """The first step of each spike. Non-finite values are left to `divergence`."""
    finite = np.isfinite(curve.values)
    starts = _spike_starts(curve.values[finite], LONE_SPIKE_POINTS, share=LONE_SPIKE_PERCENT / 100)
    return [int(step) for step in curve.steps[finite][starts]]


def paired_spikes(curve: Curve, reference: Curve) -> list[int]:
    """The first step of each spike in the gap of `curve` over `reference`, which has the same steps."""
    gaps = gap(curve.values, reference.values)
    finite = np.isfinite(gaps)
    starts = _spike_starts(gaps[finite], PAIRED_SPIKE_POINTS, height=PAIRED_SPIKE_PERCENT)
    return [int(step) for step in curve.steps[finite][starts]]


def divergence(curve: Curve) -> int | None:
    """The first non-finite step, or the step from which the loss stays far above its lowest, whichever is first."""
    broken = np.flatnonzero(~np.isfinite(curve.values))
    values = curve.values[: broken[0]] if len(broken) else curve.values
    if len(values) > DIVERGENCE_POINTS:
        medians, lowest, noise = _levels(values)
        ceiling = lowest + max(abs(lowest) * DIVERGENCE_PERCENT / 100, SPIKE_SDS * noise)
        if medians[-1] > ceiling:
            first = int(np.flatnonzero(medians <= ceiling)[-1]) + 1
            return int(curve.steps[first + np.argmax(values[first:] > ceiling)])
    return int(curve.steps[broken[0]]) if len(broken) else None


def ends_high(curve: Curve) -> bool:
    """Whether a finite curve ends far above its lowest, even if only within its noise or at its last point."""
    if len(curve.values) <= DIVERGENCE_POINTS:
        return False
    medians, lowest, noise = _levels(curve.values)
    rise = abs(lowest) * DIVERGENCE_PERCENT / 100
    return bool(medians[-1] > lowest + rise or curve.values[-1] > lowest + max(rise, SPIKE_SDS * noise))


def fifths(curve: Curve) -> tuple[float, float]:
    """The mean of 100 ln(loss) over the middle fifth of the points and over the last fifth."""
    levels = gap(curve.values, 1.0)
    size = max(1, len(levels) // FIFTHS)
    start = (len(levels) - size) // 2
    with np.errstate(invalid="ignore"):
        return float(levels[start : start + size].mean()), float(levels[-size:].mean())


def _levels(values: Floats) -> tuple[Floats, float, float]:
    """Running medians, the lowest of them, and the SD of the point-to-point noise around it.

    The lowest median of a noisy loss, such as a diffusion model's, lies far below its level by chance alone.
    """
    medians = _medians(sliding_window_view(values, DIVERGENCE_POINTS))
    best = int(medians.argmin())
    before = values[max(0, best - MOST_NOISE_POINTS) : max(best + DIVERGENCE_POINTS, len(values) // FIFTHS)]
    noise = _robust_sd(np.diff(before)[None])[0] / np.sqrt(2) if len(before) >= LEAST_NOISE_POINTS else 0.0
    return medians, float(medians[best]), float(noise)


def _medians(rows: Floats) -> Floats:
    """Sorting short rows is several times faster than `np.median`."""
    ordered, width = np.sort(rows, axis=1), rows.shape[1]
    return ordered[:, (width - 1) // 2] / 2 + ordered[:, width // 2] / 2


def _robust_sd(rows: Floats) -> Floats:
    return SD_PER_MAD * _medians(np.abs(rows - _medians(rows)[:, None]))


def _spike_starts(values: Floats, points: int, *, height: float = 0.0, share: float = 0.0) -> list[int]:
    """Where `points` values in a row stand out from their history, by `height` plus a `share` of its median."""
    high = np.zeros(len(values), dtype=bool)

    def mark(start: int, histories: Floats) -> None:
        centres = _medians(histories)
        rises = values[start : start + len(histories)] - centres
        tall = np.flatnonzero(rises > height + share * np.abs(centres))
        high[start + tall] = rises[tall] > SPIKE_SDS * _robust_sd(histories[tall])

    for index in range(LEAST_HISTORY_POINTS, min(HISTORY_POINTS, len(values))):
        mark(index, values[None, :index])
    for start in range(HISTORY_POINTS, len(values), _WINDOWS_AT_ONCE):
        stop = min(start + _WINDOWS_AT_ONCE, len(values))
        mark(start, sliding_window_view(values[start - HISTORY_POINTS : stop - 1], HISTORY_POINTS))
    edges = np.flatnonzero(np.diff(high, prepend=False, append=False))
    starts, stops = edges[::2], edges[1::2]
    return [int(start) for start in starts[stops - starts >= points]]
