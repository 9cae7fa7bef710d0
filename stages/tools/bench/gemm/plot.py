"""The GEMM's measurements as one figure."""

import statistics
from collections.abc import Sequence
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from fp8gate.stages.tools.bench.gemm.cases import INPUTS
from fp8gate.stages.tools.bench.gemm.measure import (
    BF16,
    DEFAULT,
    FAST,
    FRONTIER_BLOCKS,
    LAYOUTS,
    Comparison,
    FrontierPoint,
    block_scaled_peer,
    ours,
)
from fp8gate.stages.tools.bench.gemm.rules import ERROR_LIMIT, SPEED_GOAL, worst_multiple

COLOURS = dict(zip(LAYOUTS, ("tab:blue", "tab:orange"), strict=True))
MARKERS = dict(zip(FRONTIER_BLOCKS, "os^v", strict=True))


def draw(comparisons: Sequence[Comparison], points: Sequence[FrontierPoint], title: str, path: Path) -> None:
    """Speed against K for each size, on the worse inputs; with a frontier, also error and what longer blocks cost."""
    sizes = sorted({each.case.size for each in comparisons})
    mosaic = [[str(size) for size in sizes for _ in range(2)]]
    if points:
        mosaic.append(["frontier"] * len(sizes) + ["quantisation"] * len(sizes))
    figure = Figure(figsize=(12, 4.4 * len(mosaic)), layout="constrained")
    panels = figure.subplot_mosaic(mosaic)  # type: ignore[arg-type]
    for size in sizes:
        _speeds(panels[str(size)], [each for each in comparisons if each.case.size == size])
    panels[str(sizes[0])].legend(fontsize="small", ncols=3, loc="lower left")
    if points:
        _frontier(panels["frontier"], comparisons, points)
        _quantisation(panels["quantisation"], points)
    figure.suptitle(title)
    figure.savefig(path, dpi=100)


def _speeds(panel: Axes, comparisons: Sequence[Comparison]) -> None:
    styles = {ours(layout): (colour, "-") for layout, colour in COLOURS.items()}
    styles |= {block_scaled_peer(layout): (colour, "--") for layout, colour in COLOURS.items()}
    styles |= {DEFAULT: ("tab:gray", "--"), BF16: ("black", "--")}
    depths = sorted({each.case.k for each in comparisons})
    for name, (colour, line) in styles.items():
        if all(name in each.measurements for each in comparisons):
            least = [
                min(each.measurements[name].speed or 0 for each in comparisons if each.case.k == k) for k in depths
            ]
            panel.plot(depths, least, line, color=colour, marker=".", label=name)
    panel.axhline(SPEED_GOAL, color="tab:green", linewidth=0.8)
    panel.set_xscale("log", base=2)
    panel.set_xticks(depths, map(str, depths))
    panel.set_ylim(bottom=0.3)
    panel.set(title=f"M = N = {comparisons[0].case.size}", xlabel="K", ylabel=f"speed / {FAST}")


def _frontier(panel: Axes, comparisons: Sequence[Comparison], points: Sequence[FrontierPoint]) -> None:
    for layout, colour in COLOURS.items():
        for interval, marker in MARKERS.items():
            found = [each.measurement for each in points if (each.layout, each.interval) == (layout, interval)]
            speeds, errors = [each.speed or 0 for each in found], [worst_multiple(each) for each in found]
            label = f"{LAYOUTS[layout]}-row blocks, promoted every {interval}"
            panel.scatter(speeds, errors, s=16, marker=marker, facecolors="none", edgecolors=colour, label=label)
    fast = [worst_multiple(each.measurements[FAST]) for each in comparisons]
    panel.scatter([1] * len(fast), fast, s=20, marker="x", color="tab:red", label=FAST)
    panel.axvline(SPEED_GOAL, color="tab:green", linewidth=0.8)
    panel.axhline(ERROR_LIMIT, color="tab:green", linewidth=0.8)
    panel.set_yscale("log", base=2)
    panel.set_yticks([1, 2, 4, 8], ["1", "2", "4", "8"])
    panel.set(title="Every case and block length", xlabel=f"speed / {FAST}", ylabel="RMS or max error / yardstick's")
    panel.legend(fontsize="x-small", loc="upper left")


def _quantisation(panel: Axes, points: Sequence[FrontierPoint]) -> None:
    for layout, colour in COLOURS.items():
        for inputs, line in zip(INPUTS, ("-", ":"), strict=True):
            found = [each for each in points if (each.layout, each.measurement.case.inputs) == (layout, inputs)]
            losses = [[each.quantisation_error for each in found if each.block_k == block] for block in FRONTIER_BLOCKS]
            percent = [100 * statistics.mean(each) for each in losses]
            panel.plot(
                FRONTIER_BLOCKS,
                percent,
                line,
                color=colour,
                marker=".",
                label=f"{LAYOUTS[layout]}-row blocks, {inputs}",
            )
    panel.set_xscale("log", base=2)
    panel.set_xticks(FRONTIER_BLOCKS, map(str, FRONTIER_BLOCKS))
    panel.set_ylim(bottom=0)
    panel.set(
        title="What longer blocks cost", xlabel="block length along K", ylabel="quantisation error of the product, %"
    )
    panel.legend(fontsize="small", loc="lower right")
