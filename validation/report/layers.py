"""What the probes saw in each layer, as heat maps of layer by step."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from fp8gate.validation.arms import Arm
from fp8gate.validation.curve import Curve, Floats, Steps
from fp8gate.validation.report.charts import WIDE, label, svg
from fp8gate.validation.report.markup import Markup, tag

DECADES = {"error": (-2, 0), "saturation": (-5, -1), "underflow": (-4, 0)}
"""The powers of ten that each colour scale spans. They are fixed, so that two reports can be compared by eye."""
SHADES = ("#deeee6", "#e0f0c4", "#f3eba8", "#fbd884", "#f9b560", "#f08848", "#dc563c", "#b22a3c", "#6f1037")
NOT_FINITE, UNSEEN = "#000000", -1.0
MOST_ROWS, MOST_COLUMNS = 48, 16
LABELS, GUTTER, ROW, HEAD, FOOT = 250, 24, 14, 22, 56


@dataclass(frozen=True, eq=False)
class LayerReadings:
    """By kind, the worst value `[layer, step]` over the arms and over each layer's GEMMs or operands."""

    layers: list[str]
    steps: Steps
    grids: dict[str, Floats]
    """Infinity stands for any value that is not finite, and `UNSEEN` for none."""


def read_layers(arms: Sequence[Arm]) -> LayerReadings | None:
    rows: dict[str, int] = {}
    found: dict[str, list[tuple[int, Curve]]] = defaultdict(list)
    for arm in arms:
        for layer, kind, curve in _probed(arm):
            found[kind].append((rows.setdefault(layer, len(rows)), curve))
    if not rows:
        return None
    steps = np.unique(np.concatenate([curve.steps for curves in found.values() for _, curve in curves]))
    grids = {kind: np.full((len(rows), len(steps)), UNSEEN) for kind in DECADES}
    for kind, curves in found.items():
        down = np.repeat([row for row, _ in curves], [len(curve.steps) for _, curve in curves])
        across = np.searchsorted(steps, np.concatenate([curve.steps for _, curve in curves]))
        values = np.concatenate([curve.values for _, curve in curves])
        np.maximum.at(grids[kind], (down, across), np.where(np.isfinite(values), values, np.inf))
    return LayerReadings(list(rows), steps, grids)


def layer_errors(arms: Sequence[Arm]) -> dict[str, dict[str, float]]:
    """By recipe and layer, the largest error against BF16 in the recipe's first arm.

    One arm, since a largest value over all of them would grow with the number of seeds that a flow needed.
    """
    first = {arm.request.precision: arm for arm in reversed(arms)}
    seen = {recipe: read_layers([arm]) for recipe, arm in reversed(first.items())}
    return {
        recipe: {
            layer: error
            for layer, error in zip(readings.layers, readings.grids["error"].max(axis=1).tolist(), strict=True)
            if error != UNSEEN
        }
        for recipe, readings in seen.items()
        if readings
    }


def heat_maps(readings: LayerReadings) -> Markup:
    """The three kinds side by side. In a large model, a cell shows the worst of several layers and steps."""
    rows, columns = _groups(len(readings.layers), MOST_ROWS), _groups(len(readings.steps), MOST_COLUMNS)
    panel, bottom = (WIDE - LABELS) / len(DECADES), HEAD + ROW * len(rows)
    width, parts = (panel - GUTTER) / len(columns), []
    for index, row in enumerate(rows):
        more = f" +{row.stop - row.start - 1}" if row.stop - row.start > 1 else ""
        parts.append(label(readings.layers[row.start] + more, LABELS - 8, HEAD + ROW * index + 11, "end", 38))
    for place, (kind, grid) in enumerate(readings.grids.items()):
        left = LABELS + place * panel
        parts.append(label(kind, left, HEAD - 8, "start"))
        for across, column in enumerate(columns):
            x = left + across * width
            if across % -(-len(columns) // 5) == 0:
                parts.append(label(str(readings.steps[column.start]), x + width / 2, bottom + 14))
            for down, row in enumerate(rows):
                value, where = _worst(readings, grid, row, column)
                if value != UNSEEN:
                    note, y = tag("title", f"{100 * value:.3g}%, {where}"), HEAD + ROW * down
                    parts.append(tag("rect", note, x=x, y=y, width=width - 1, height=ROW - 1, fill=_shade(kind, value)))
        parts += _scale(kind, left, bottom + 24, panel - GUTTER)
    parts.append(label("step", LABELS - 8, bottom + 14, "end"))
    whole = slice(0, None)
    peaks = {kind: _worst(readings, grid, whole, whole) for kind, grid in readings.grids.items()}
    text = " ".join(
        f"Largest {kind}: {100 * value:.3g}%, in {where}." for kind, (value, where) in peaks.items() if value > 0
    )
    return tag("figure", svg("layer by step", WIDE, bottom + FOOT, parts), tag("p", text, class_="note"), class_="wide")


def _probed(arm: Arm) -> Iterator[tuple[str, str, Curve]]:
    for name, curve in arm.curves.items():
        if name.startswith("layers/") and name.count("/") >= 3:
            layer, _, kind = name.removeprefix("layers/").rsplit("/", 2)
            if kind in DECADES:
                yield layer, kind, curve


def _groups(count: int, most: int) -> list[slice]:
    size = -(-count // most)
    return [slice(start, min(start + size, count)) for start in range(0, count, size)]


def _worst(readings: LayerReadings, grid: Floats, rows: slice, columns: slice) -> tuple[float, str]:
    block = grid[rows, columns]
    down, across = divmod(int(block.argmax()), block.shape[1])
    where = f"{readings.layers[rows.start + down]} at step {readings.steps[columns.start + across]}"
    return float(block[down, across]), where


def _shade(kind: str, value: float) -> str:
    if math.isinf(value):
        return NOT_FINITE
    low, high = DECADES[kind]
    share = (math.log10(max(value, 10.0**low)) - low) / (high - low)
    return SHADES[min(int(share * len(SHADES)), len(SHADES) - 1)]


def _scale(kind: str, left: float, top: float, width: float) -> Iterator[Markup]:
    low, high = DECADES[kind]
    for index, shade in enumerate(SHADES):
        yield tag("rect", x=left + index * width / len(SHADES), y=top, width=width / len(SHADES), height=7, fill=shade)
    for share, anchor in ((0.0, "start"), (0.5, "middle"), (1.0, "end")):
        yield label(f"{100 * 10 ** (low + share * (high - low)):g}%", left + share * width, top + 21, anchor)
