"""A sweep as one figure."""

from collections.abc import Sequence
from pathlib import Path

from matplotlib.figure import Figure

from fp8gate.kernels.recipes import RECIPES
from fp8gate.stages.tools.bench.moe.measure import Point
from fp8gate.stages.tools.bench.moe.report import in_fp8, panels

COLOURS = {name: f"C{index}" for index, name in enumerate(RECIPES)}
LINES = {"native": "-", "te": "--", "torchao": "-.", "emulated": ":"}
MOST_COLUMNS = 4


def draw(points: Sequence[Point], title: str, path: Path) -> None:
    """Speed-up against tokens per expert, with a panel for each shape and routing."""
    found = panels(points)
    columns = min(len(found), MOST_COLUMNS if len(found) > MOST_COLUMNS else 2)
    rows = -(-len(found) // columns)
    figure = Figure(figsize=(max(10, 3.6 * columns), 3.2 * rows + 1), layout="constrained")
    top, lines = 1.1 * max(each.speedup for each in points if each.right), {}
    for index, ((shape, routing), curves) in enumerate(found.items(), 1):
        panel = figure.add_subplot(rows, columns, index)
        for contender, curve in in_fp8(curves).items():
            right = [each for each in curve if each.right]
            (lines[str(contender)],) = panel.plot(
                [each.case.tokens for each in right],
                [each.speedup for each in right],
                LINES[contender.backend],
                color=COLOURS[contender.recipe],
                marker=".",
            )
        tokens = [each.case.tokens for each in next(iter(curves.values()))]
        panel.axhline(1, color="black", linewidth=0.8)
        panel.set_xscale("log", base=2)
        panel.set_xticks(tokens, map(str, tokens), fontsize="x-small")
        panel.set_ylim(0, top)
        panel.set_title(f"{shape}, {routing}", fontsize="small")
    figure.supylabel("speed / fastest BF16, quantisation included", fontsize="medium")
    figure.legend(lines.values(), lines.keys(), loc="outside right center", fontsize="small")
    figure.supxlabel("tokens per expert", fontsize="medium")
    figure.suptitle(title, fontsize="medium")
    figure.savefig(path, dpi=100)
