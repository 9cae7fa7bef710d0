"""Line and interval charts, as inline SVG."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from fp8gate.validation.curve import Floats
from fp8gate.validation.report.markup import Markup, tag

WIDTH, HEIGHT, LEFT, RIGHT, TOP, BOTTOM = 500, 250, 54, 22, 10, 38
WIDE, ROW, LABELS, FIGURES = 1020, 26, 230, 250
MOST_BINS = 150
MOST_DOTS = 40
LARGEST = 1e30
"""Values are clipped to this, so that an axis's length stays finite."""


@dataclass(frozen=True, eq=False)
class Line:
    x: ArrayLike
    y: ArrayLike
    colour: str
    faint: bool = False
    dashed: bool = False
    notes: Sequence[str] = ()
    """What hovering over each point shows."""
    hollow: Sequence[bool] = ()


@dataclass(frozen=True)
class Interval:
    label: str
    value: float
    lower: float
    upper: float
    figures: str
    status: str
    points: Sequence[float] = ()


class Axis:
    """From values to pixels. It covers all the finite `values`; anything beyond is drawn at its end."""

    def __init__(self, values: ArrayLike, start: float, end: float, padding: float = 0.05) -> None:
        array = np.asarray(values, dtype=np.float64)
        finite = array[np.isfinite(array)].clip(-LARGEST, LARGEST)
        low, high = (float(finite.min()), float(finite.max())) if finite.size else (0.0, 1.0)
        room = (high - low) * padding if high - low > 1e-9 * max(abs(high), 1) else max(abs(high) / 10, 0.5)
        self.low, self.high, self.start, self.end = low - room, high + room, start, end

    def __call__(self, value: float) -> float:
        share = (min(max(value, self.low), self.high) - self.low) / (self.high - self.low)
        return float(self.start + share * (self.end - self.start))

    def ticks(self) -> dict[float, str]:
        rough = (self.high - self.low) / 6
        unit = 10.0 ** math.floor(math.log10(rough))
        step = next(unit * each for each in (1, 2, 5, 10) if unit * each >= rough)
        multiples = range(math.ceil(self.low / step), math.floor(self.high / step) + 1)
        return {each * step: f"{each * step:g}" for each in multiples}


def line_chart(
    title: str,
    lines: Sequence[Line],
    x_label: str,
    *,
    x_ticks: Mapping[float, str] | None = None,
    powers_of_ten: bool = False,
    level: float | None = None,
) -> Markup:
    """`level` is a limit or reference to draw across. With `powers_of_ten`, the lines hold logarithms."""
    points = [_thinned(np.asarray(line.x, dtype=np.float64), np.asarray(line.y, dtype=np.float64)) for line in lines]
    x = Axis(np.concatenate([[], *(xs for xs, _ in points)]), LEFT, WIDTH - RIGHT, 0.02)
    heights = np.concatenate([[] if level is None else [level], *(ys for _, ys in points)])
    y = Axis(heights, HEIGHT - BOTTOM, TOP)
    powers = (
        {float(each): f"1e{each}" for each in range(math.ceil(y.low), math.floor(y.high) + 1)} if powers_of_ten else {}
    )
    parts = []
    for value, text in (powers or y.ticks()).items():
        parts.append(tag("line", x1=LEFT, x2=WIDTH - RIGHT, y1=y(value), y2=y(value), class_="grid"))
        parts.append(label(f"{10**value:.2g}" if powers_of_ten and not powers else text, LEFT - 6, y(value) + 4, "end"))
    parts += [label(text, x(value), HEIGHT - BOTTOM + 16) for value, text in (x_ticks or x.ticks()).items()]
    parts.append(label(x_label, (LEFT + WIDTH - RIGHT) / 2, HEIGHT - 4))
    if level is not None:
        parts.append(tag("line", x1=LEFT, x2=WIDTH - RIGHT, y1=y(level), y2=y(level), class_="level"))
    for line, (xs, ys) in zip(lines, points, strict=True):
        parts += _draw(line, xs, ys, x, y)
    return tag("figure", tag("figcaption", title), svg(title, WIDTH, HEIGHT, parts))


def interval_chart(title: str, rows: Sequence[Interval], level: float, level_label: str, origin: float) -> Markup:
    """A bar from bound to bound for each row, with a line at `level`. The axis always reaches `origin`."""
    values = [each for row in rows for each in (row.value, row.lower, row.upper, *row.points)]
    x, bottom = Axis([origin, level, *values], LABELS, WIDE - FIGURES), ROW * (len(rows) + 1)
    parts = []
    for value, text in x.ticks().items():
        parts += [
            tag("line", x1=x(value), x2=x(value), y1=20, y2=bottom, class_="grid"),
            label(text, x(value), bottom + 16),
        ]
    parts += [tag("line", x1=x(level), x2=x(level), y1=20, y2=bottom, class_="level"), label(level_label, x(level), 13)]
    for index, row in enumerate(rows):
        middle, marks = ROW * (index + 1.5), []
        if not (math.isnan(row.lower) or math.isnan(row.upper)):
            marks.append(tag("line", x1=x(row.lower), x2=x(row.upper), y1=middle, y2=middle, class_="bar"))
        marks += [tag("circle", cx=x(each), cy=middle + 7, r=1.8) for each in row.points if not math.isnan(each)]
        if not math.isnan(row.value):
            marks.append(tag("circle", cx=x(row.value), cy=middle, r=5))
        parts += [tag("g", *marks, class_=f"mark {row.status}"), label(row.label, LABELS - 12, middle + 4, "end", 34)]
        parts.append(label(row.figures, WIDE - FIGURES + 12, middle + 4, "start"))
    return tag("figure", svg(title, WIDE, bottom + 22, parts), class_="wide")


def legend(colours: Mapping[str, str]) -> Markup:
    keys = (tag("span", tag("i", style=f"background:{colour}"), name) for name, colour in colours.items())
    return tag("p", *keys, class_="legend")


def svg(title: str, width: float, height: float, parts: Iterable[Markup]) -> Markup:
    return tag("svg", *parts, viewBox=f"0 0 {width} {height}", role="img", aria_label=title)


def label(text: str, x: float, y: float, anchor: str = "middle", most: int = 80) -> Markup:
    """Too long a text loses its middle, and shows whole on hovering."""
    shown = [text] if len(text) <= most else [f"{text[: most // 2]}…{text[1 - most // 2 :]}", tag("title", text)]
    return tag("text", *shown, x=x, y=y, text_anchor=anchor)


def _draw(line: Line, xs: Floats, ys: Floats, x: Axis, y: Axis) -> Iterator[Markup]:
    path, move = [], "M"
    for across, up in zip(xs.tolist(), ys.tolist(), strict=True):
        if math.isfinite(up):
            path.append(f"{move}{x(across):.1f} {y(up):.1f}")
        move = "L" if math.isfinite(up) else "M"
    style = "line" + " faint" * line.faint + " dashed" * line.dashed
    yield tag("path", d="".join(path), stroke=line.colour, class_=style)
    finite = np.isfinite(ys)
    if not finite.all():
        note = tag("title", f"not finite at {xs[~finite][0]:g}")
        yield tag("text", "\u00d7", note, x=x(xs[~finite][0]), y=TOP + 10, class_="cross", style=f"fill:{line.colour}")
    for index in np.flatnonzero(finite).tolist() if len(xs) <= MOST_DOTS and not line.faint else ():
        notes = [tag("title", line.notes[index])] if line.notes else []
        fill = "white" if line.hollow and line.hollow[index] else line.colour
        yield tag("circle", *notes, cx=x(xs[index]), cy=y(ys[index]), r=3, fill=fill, stroke=line.colour)


def _thinned(x: Floats, y: Floats) -> tuple[Floats, Floats]:
    """Each bin keeps its least and its largest value, so no spike is lost. NaN counts as both."""
    if len(x) <= 2 * MOST_BINS:
        return x, y
    size = -(-len(y) // MOST_BINS)
    bins = np.pad(y, (0, -len(y) % size), mode="edge").reshape(-1, size)
    starts = size * np.arange(len(bins))
    kept = np.unique(np.concatenate([[0, len(y) - 1], starts + bins.argmin(axis=1), starts + bins.argmax(axis=1)]))
    return x[kept], y[kept]
