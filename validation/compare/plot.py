"""Pictures of curves. Importing this module loads matplotlib."""

import warnings
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from fp8gate.validation.compare.runs import Comparison
from fp8gate.validation.curve import Curve, Floats, Steps
from fp8gate.validation.errors import CannotJudge
from fp8gate.validation.rules import parity, stability

BASELINE, CANDIDATE, GOOD, BAD = "#0072b2", "#d55e00", "#009e73", "#cc0000"
"""The first three stay distinct for colour-blind readers."""
MOST_BINS = 2_000
MOST_MARKS = 50
MOST_DOTS = 40


def plot_comparison(comparison: Comparison, title: str, path: Path) -> None:
    """The losses of every run, and under them the gap with the margin."""
    figure = Figure(figsize=(9, 6.5), layout="constrained")
    losses, gaps = figure.subplots(2, 1, sharex=True, height_ratios=(3, 2))
    judged, count = comparison.judged, len(comparison.candidates)
    _draw_runs(losses, judged.whole[count:], "baseline", BASELINE)
    _draw_runs(losses, judged.whole[:count], "candidate", CANDIDATE)
    _mark_trouble(losses, judged.whole[:count])
    _finish_losses(losses, judged.whole, judged.label, title)
    if comparison.step is not None:
        levels = np.array([parity.gap(curve.values, 1.0) for curve in judged.shared])
        with np.errstate(invalid="ignore"):
            runs = levels[:count] - (levels[count:] if comparison.paired else levels[count:].mean(axis=0))
            mean = runs.mean(axis=0)
        for run in runs if count > 1 else ():
            gaps.plot(*_thinned(judged.steps, run), color=CANDIDATE, alpha=0.25, linewidth=0.7)
        dots = "o" if len(mean) <= MOST_DOTS else ""
        gaps.plot(*_thinned(judged.steps, mean), color=CANDIDATE, marker=dots, markersize=3, label="mean gap")
        gaps.axvline(comparison.step, color="black", linestyle=":", label=f"judged at {comparison.step}")
    margin = comparison.margin
    gaps.axhspan(-margin, margin, color=GOOD, alpha=0.15, linewidth=0, label=f"margin, {margin:g}%")
    gaps.axhline(0, color="grey", linewidth=0.6)
    gaps.set(xlabel=comparison.axis, ylabel="gap, % (positive is worse)")
    gaps.legend()
    _save(figure, path)


def plot_run(curve: Curve, axis: str, title: str, path: Path) -> None:
    figure = Figure(figsize=(9, 4.5), layout="constrained")
    axes = figure.subplots()
    _draw_runs(axes, [curve], "run", BASELINE)
    _mark_trouble(axes, [curve])
    _finish_losses(axes, [curve], curve.metric, title)
    axes.set_xlabel(axis)
    _save(figure, path)


def _draw_runs(axes: Axes, curves: Sequence[Curve], side: str, colour: str) -> None:
    for index, curve in enumerate(curves):
        axes.plot(
            *_thinned(curve.steps, curve.values),
            color=colour,
            alpha=0.9 if len(curves) == 1 else 0.5,
            linewidth=1,
            marker="." if len(curve.steps) <= MOST_DOTS else "",
            label=None if index else side + f", {len(curves)} runs" * (len(curves) > 1),
        )


def _mark_trouble(axes: Axes, curves: Sequence[Curve]) -> None:
    spikes = sorted({step for curve in curves for step in stability.lone_spikes(curve)})
    divergences = sorted({step for curve in curves if (step := stability.divergence(curve)) is not None})
    for label, steps, style in (("spike", spikes, "--"), ("divergence", divergences, "-")):
        for index, step in enumerate(steps[:MOST_MARKS]):
            axes.axvline(step, color=BAD, linestyle=style, linewidth=0.8, alpha=0.6, label=None if index else label)


def _finish_losses(axes: Axes, curves: Sequence[Curve], label: str, title: str) -> None:
    if not any((curve.values <= 0).any() for curve in curves):
        axes.set_yscale("log")
        axes.yaxis.set_major_formatter("{x:g}")
        low, high = axes.get_ylim()
        axes.yaxis.set_minor_formatter("{x:g}" if high < 20 * low else "")
    axes.set_ylabel("".join(filter(str.isprintable, label)), parse_math=False)
    axes.set_title(title, parse_math=False, wrap=True)
    axes.legend(loc="upper right")


def _thinned(steps: Steps, values: Floats) -> tuple[Steps, Floats]:
    """A long curve's lowest and highest point in each bin, so that no spike is lost."""
    size = len(values) // MOST_BINS
    if size <= 2:
        return steps, values
    bins = values[: len(values) // size * size].reshape(-1, size)
    starts = np.arange(len(bins)) * size
    rest = np.arange(bins.size - 1, len(values))
    kept = np.unique(np.concatenate([starts + bins.argmin(axis=1), starts + bins.argmax(axis=1), rest]))
    return steps[kept], values[kept]


def _save(figure: Figure, path: Path) -> None:
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Glyph .* missing")
            figure.savefig(path, dpi=120)
    except OSError as error:
        raise CannotJudge(f"cannot write the plot {path}: {error.strerror}") from error
