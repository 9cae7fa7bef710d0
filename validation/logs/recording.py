"""Where every reader puts the points it finds."""

import re
from array import array
from collections import deque
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np

from fp8gate.validation.curve import Curve, Steps
from fp8gate.validation.errors import CannotJudge
from fp8gate.validation.logs import blanks, dead_runs, names, numbers
from fp8gate.validation.logs.log import Log, Note
from fp8gate.validation.logs.restarts import settle

MOST_SERIES = 10_000
MOST_POINTS = 20_000_000
"""In one series: twenty times the steps of the longest public runs."""
RECENT_NUMBERS = 20
CUT_SHORT = Note("the last line is cut short and was left out", early=True)
_NOT_FINITE = re.compile(r"(?i)(?<![a-z])(?:nan|inf|infinity)(?![a-z])")


class Series:
    """Points in the order they were logged."""

    def __init__(self, name: str, axis: str, *, aside: bool = False) -> None:
        self.name, self.axis = name, axis
        self.aside = aside
        """A gradient norm that nobody asked for. It is read only to tell a dead run."""
        self.steps, self.values = array("q"), array("d")
        self.blanks = array("q")
        """The steps of rows that should have had a value."""
        self.recent: deque[str] = deque(maxlen=RECENT_NUMBERS)
        self.damage: str | None = None
        self._decimal_commas = False

    def add(self, step: int, value: float) -> None:
        if len(self.steps) >= MOST_POINTS:
            raise CannotJudge(f"{self.name!r} has more than the limit of {MOST_POINTS:,} points")
        self.steps.append(step)
        self.values.append(value)

    def add_cell(self, step: int, cell: object, place: str, number: int) -> bool:
        """Add a number or its text, found in line or record `number`. Returns false for a blank."""
        try:
            value = float(cell)  # type: ignore[arg-type]
            if cell is True or cell is False or (self._decimal_commas and "." in str(cell)):
                raise ValueError
        except (ValueError, TypeError, OverflowError):
            if cell is None or (isinstance(cell, str) and cell.strip().lower() in numbers.BLANKS):
                return False
            try:
                value = self._from_spreadsheet(str(cell))
            except ValueError as error:
                self.spoil(f"{place} {number}: {self.name!r} is {str(cell)[:40]!r}, {error}")
                return True
        if isinstance(cell, str):
            self.recent.append(cell)
        self.add(step, value)
        return True

    def add_cells(self, steps: Sequence[int], cells: Sequence[Any]) -> bool:
        """Add many cells at once if all are plain numbers. Returns false, having added none, if not."""
        kinds = set(map(type, cells))
        if len(self.steps) + len(cells) > MOST_POINTS or not (kinds == {str} or kinds <= {float, int}):
            return False
        plain = cells
        if self._decimal_commas:
            if kinds != {str} or "." in "".join(cells):
                return False
            plain = [cell.replace(",", ".") for cell in cells]
        try:
            self.values.extend(array("d", map(float, plain)))
        except (ValueError, OverflowError):
            return False
        self.steps.extend(steps)
        if kinds == {str}:
            self.recent.extend(cells[-RECENT_NUMBERS:])
        return True

    def spoil(self, reason: str) -> None:
        """The reason is raised only if this series is used."""
        self.damage = self.damage or reason

    def _from_spreadsheet(self, text: str) -> float:
        if not numbers.is_number(text):
            raise ValueError("which is not a number")
        if ("," in text) != ("." in text):
            other = "." if "," in text else ","
            if any(other in earlier and not ("," in earlier and "." in earlier) for earlier in self.recent):
                raise ValueError("but other values use the other decimal mark; save them without thousands marks")
            self._decimal_commas = "," in text
        return numbers.parse_number(text)


class Recording:
    """One run while it is read. Only losses and the series named in `also` are kept, to bound time and memory."""

    def __init__(self, format: str, also: Collection[str] = ()) -> None:
        self.format = format
        self.seed: str | None = None
        self.notes: list[Note] = []
        self.losses: dict[str, bool] = {}
        """Series that the format makes losses whatever their names, each with whether it is held out."""
        self.has_cells = False
        """In a table, NaN may stand for an empty cell."""
        self.planned: int | None = None
        self.finished = self.at_target = self.stopped_by_nan = False
        self.broken_gradients: list[int] = []
        """The steps with a gradient norm that is not finite, for readers that keep no series of it."""
        self._left_out: dict[tuple[str, bool], list[int]] = {}
        self._also = {names.key(name) for name in also}
        self._series: dict[str, Series | None] = {}

    def series(self, name: str, axis: str = "step", *, keep: bool = False) -> Series | None:
        """The series of that name, or None if it is not wanted."""
        if name not in self._series:
            if len(self._series) >= MOST_SERIES:
                raise CannotJudge(f"it has more than the limit of {MOST_SERIES:,} series")
            wanted = keep or self.wants(name)
            read = wanted or names.is_gradient_norm(name)
            self._series[name] = Series(name, axis, aside=not wanted) if read else None
        series = self._series[name]
        if series and series.axis != axis:
            series.spoil(f"{name!r} is logged both by {series.axis} and by {axis}")
        return series

    def wants(self, name: str) -> bool:
        return name in self.losses or names.is_loss(name) or names.key(name) in self._also

    def leave_out(self, line: int, holding: str, text: str = "") -> None:
        """Count a line that cannot be read, for one note on all of its kind. A NaN in its `text` blocks a pass."""
        self._left_out.setdefault((holding, bool(_NOT_FINITE.search(text))), [line, 0])[1] += 1

    def omissions(self) -> list[Note]:
        notes = []
        for (holding, has_nan), (first, count) in self._left_out.items():
            lines = f"line {first}" + f" and {count - 1} more like it" * (count > 1)
            notes.append(Note(f"left out {lines}, with {holding}" + ", and a NaN or infinity" * has_nan, has_nan))
        return notes

    def filled(self) -> list[str]:
        kept = (series for series in self._series.values() if series and not series.aside)
        return [series.name for series in kept if series.steps or series.damage]

    def is_empty(self) -> bool:
        return not self.filled()

    def seen(self) -> list[str]:
        return list(self._series)

    def finish(self, name: str) -> Log:
        curves, axes, damaged, notes = {}, {}, {}, list(dict.fromkeys([*self.notes, *self.omissions()]))
        for series in filter(None, map(self._series.get, self.filled())):
            if series.damage:
                damaged[series.name] = series.damage
            else:
                curves[series.name], more = settle(series.name, np.asarray(series.steps), np.asarray(series.values))
                axes[series.name] = series.axis
                notes += more
        losses = {
            each: self.losses.get(each, names.is_held_out(each))
            for each in (*curves, *damaged)
            if each in self.losses or names.is_loss(each)
        }
        training = [curves[each] for each, held in losses.items() if not held and each in curves]
        if self.has_cells and training and all(np.isfinite(curve.values).all() for curve in training):
            for each in [each for each, held in losses.items() if held and each in curves]:
                if evaluated := blanks.without_filler(curves[each]):
                    curves[each] = evaluated
                    notes.append(Note(f"{each} is NaN between its regular evaluations; read as blank", series=each))
        evaluations = [curves[each].steps for each, held in losses.items() if held and each in curves]
        for each, held in losses.items():
            if each in curves and (cells := self._series[each]) and cells.blanks:
                # A row may hold an evaluation without a training step, as at the very end.
                excused = np.concatenate([np.zeros(0, np.int64), *([] if held else evaluations)])
                notes += blanks.note_holes(curves[each], np.asarray(cells.blanks), excused)
        others = tuple(each for each, series in self._series.items() if series is None or series.aside)
        hidden_nans = self._find_hidden_nans([curves[each] for each in losses if each in curves], losses, notes)
        read = name, self.format, curves, axes, losses, damaged, others, tuple(notes), self.seed
        return Log(*read, self.planned, self.finished, self.at_target, hidden_nans)

    def _find_hidden_nans(self, curves: list[Curve], held_out: dict[str, bool], notes: list[Note]) -> dict[str, Steps]:
        """Adds its reasons to `notes`. A part of the loss, such as a penalty, may well be 0."""
        found, broken = {}, self._broken_gradient_steps()
        for curve in [curve for curve in curves if names.is_plain(curve.metric)] or curves[: len(curves) == 1]:
            if held_out[curve.metric] and not curve.values.any():
                continue  # Trainers log 0 where nothing is held out.
            steps, reasons = dead_runs.find_hidden_nans(curve, broken[:0] if held_out[curve.metric] else broken)
            notes += reasons
            found[curve.metric] = steps
        if self.stopped_by_nan and curves:
            last = max(curves, key=lambda curve: (curve.steps[-1], len(curve.steps)))
            found[last.metric] = np.append(found.get(last.metric, broken[:0]), last.steps[-1])
        return {name: steps for name, steps in found.items() if len(steps)}

    def _broken_gradient_steps(self) -> Steps:
        found = [np.asarray(self.broken_gradients, np.int64)]
        for series in self._series.values():
            if series and series.steps and names.is_gradient_norm(series.name):
                norm = Curve(series.name, np.asarray(series.steps), np.asarray(series.values))
                if not (self.has_cells and blanks.without_filler(norm)):
                    found.append(dead_runs.steps_without_gradient(norm))
        return np.concatenate(found)
