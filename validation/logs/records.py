"""Rows of named values, whether from a table or from JSON: which is the step, the run, and each series."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import compress
from typing import Any

from fp8gate.validation.errors import CannotJudge
from fp8gate.validation.logs import names, numbers
from fp8gate.validation.logs.log import Note
from fp8gate.validation.logs.recording import Recording, Series

MOST_RUNS = 10_000
BLOCK_ROWS, LEAST_BLOCK_ROWS = 512, 8
RUN_COLUMNS = ("runid", "runuuid", "run", "runname")
SPLIT_COLUMNS = ("split", "phase", "mode", "stage", "subset", "set", "type", "event")
METRIC_COLUMNS = ("key", "metric", "metricname", "tag", "name")
WANDB_SEPARATOR = " - "
WANDB_BOUNDS = ("__min", "__max")
WANDB_COUNTER = Note("W&B's Step counts calls to log(), not training steps; runs line up only if they log alike")

Runs = dict[str, Recording]
"""By the run's name within its file; a file of one run uses the empty name."""


@dataclass(frozen=True)
class Column:
    index: int
    series: str
    run: str = ""


class RowLayout:
    """What each position in a row means. `place` is the word for a row in messages."""

    def __init__(
        self, header: Sequence[str], runs: Runs, format: str, also: Collection[str], *, place: str, commas_group: bool
    ) -> None:
        self._runs, self._format, self._also = runs, format, also
        self._place, self._commas_group = place, commas_group
        header = [name.strip() for name in header]
        keys = [names.key(name) for name in header]

        def find(choices: Sequence[str]) -> int | None:
            return next((keys.index(choice) for choice in choices if choice in keys), None)

        ranks = [
            (*rank, index)
            for index, name in enumerate(header)
            if WANDB_SEPARATOR not in name and (rank := names.axis_rank(name))
        ]
        self._step: int | None
        _, self._axis, self._step = min(ranks) if ranks else (0, "step", None)
        self._seed, self._split, self._value = find(["seed"]), find(SPLIT_COLUMNS), find(["value"])
        self._total, self._last_total = find(names.TOTALS), object()
        self._metric = None if self._value is None else find(METRIC_COLUMNS)
        self._labels = [index for index in (find(RUN_COLUMNS), self._seed) if index is not None]
        taken = {self._step, self._split, *self._labels}
        self._columns = [Column(index, name) for index, name in enumerate(header) if name and index not in taken]
        self._only_value = self._value is not None and not any(map(names.mentions_loss, header))
        self._wandb = any(name.lower().endswith(WANDB_BOUNDS) for name in header) or (
            sum(WANDB_SEPARATOR in name and names.mentions_loss(name) for name in header) > 1
        )
        if self._wandb:
            self._columns = _wandb_columns(self._columns, also)
        self._counter = self._step is not None and (
            header[self._step] == "_step" or (self._wandb and keys[self._step] == "step")
        )
        self._context = [index for index in (*self._labels, self._split, self._metric) if index is not None]
        self._last_filled: dict[int, Sequence[object]] = {}
        self._targets: dict[tuple[str, ...], list[tuple[int, Series]]] = {}
        self._owners: dict[tuple[str, ...], set[Recording]] = defaultdict(set)

    def add(self, row: Sequence[object], number: int) -> None:
        """`row` is as long as the header."""
        targets = self._find_targets(row)
        if not targets:
            return
        try:
            if self._step is None:
                raise ValueError("there is no step; add one named `step`")
            step, total = numbers.step_and_total(row[self._step], commas_group=self._commas_group)
        except ValueError as error:
            for index, series in targets:
                if row[index] is not None and str(row[index]).strip():
                    series.spoil(f"{self._place} {number}: {error}")
            return
        for index, series in targets:
            self._add_cell(series, step, row, index, number)
        if total is not None or self._total is not None:
            self._plan(row, total)

    def add_block(self, rows: Sequence[Sequence[Any]], numbered: Sequence[int]) -> bool:
        """What `add` does for each row, but column by column, which is faster. Returns false if it must decline."""
        if self._context or self._step is None or len(rows) < LEAST_BLOCK_ROWS:
            return False
        steps = numbers.plain_steps([row[self._step] for row in rows])
        if steps is None:
            return False
        for index, series in self._find_targets(rows[0]):
            cells, kept = [row[index] for row in rows], steps
            if self._wandb or len(series.blanks) > len(series.steps) + BLOCK_ROWS:
                # So sparse a series gets no note for its blanks.
                filled = [cell is not None and cell != "" for cell in cells]
                cells, kept = list(compress(cells, filled)), list(compress(steps, filled))
            if not series.add_cells(kept, cells):
                for step, row, number in zip(steps, rows, numbered, strict=True):
                    self._add_cell(series, step, row, index, number)
            elif len(kept) == len(steps):
                self._last_filled[index] = rows[-1]
        for row in rows[-2:] if self._total is not None else ():
            self._plan(row, None)
        return True

    def has_step(self, row: Sequence[object]) -> bool:
        try:
            return self._step is not None and numbers.step_and_total(row[self._step], commas_group=True)[0] >= 0
        except (ValueError, IndexError):
            return False

    def ends_cut(self, row: Sequence[str], last: int) -> bool:
        """Whether the cell at `last`, with which the file ends, matters and has lost its end."""
        cell = row[last]
        if last in self._context:
            known = {context[self._context.index(last)] for context in self._targets}
            return cell not in known and any(each.startswith(cell) for each in known)
        if last == self._step:
            ends = [series.steps[-2:] for _, series in self._find_targets(row) if len(series.steps) > 1]
            return any(before < latest and len(cell.strip()) < len(str(latest)) for before, latest in ends)
        wanted = [series for index, series in self._find_targets(row) if index == last and cell.strip()]
        return any(numbers.looks_cut(cell, series.recent) for series in wanted if not series.aside)

    def _plan(self, row: Sequence[object], total: int | None) -> None:
        """A column that changes from row to row counts something else than the steps to take."""
        if total is None and self._total is not None:
            cell, before, self._last_total = row[self._total], self._last_total, row[self._total]
            with suppress(ValueError):
                total = numbers.parse_step(cell, commas_group=self._commas_group) if cell == before else None
        for recording in self._owners[self._context_of(row)] if total and self._axis == "step" else ():
            recording.planned = total

    def _add_cell(self, series: Series, step: int, row: Sequence[object], index: int, number: int) -> None:
        if series.add_cell(step, row[index], self._place, number):
            self._last_filled[index] = row
        elif not self._wandb and not self._is_other_kind(row, index):
            series.blanks.append(step)

    def _is_other_kind(self, row: Sequence[object], index: int) -> bool:
        """Whether the row holds what rows with a value at `index` do not, as Lightning's rows of learning rates do."""
        last = self._last_filled.get(index, row)
        if "" not in last and None not in last:
            return False
        return any(before in ("", None) and now not in ("", None) for before, now in zip(last, row, strict=False))

    def _find_targets(self, row: Sequence[object]) -> list[tuple[int, Series]]:
        context = self._context_of(row)
        if context not in self._targets:
            self._targets[context] = self._new_targets(row)
        return self._targets[context]

    def _context_of(self, row: Sequence[object]) -> tuple[str, ...]:
        return tuple([str(row[index]) for index in self._context]) if self._context else ()

    def _new_targets(self, row: Sequence[object]) -> list[tuple[int, Series]]:
        """The series that each cell of such a row goes to."""

        def text(index: int | None) -> str:
            return "" if index is None or row[index] is None else str(row[index]).strip()

        label = " ".join(filter(None, map(text, self._labels)))
        split = text(self._split) if names.is_held_out(text(self._split)) else ""
        columns = self._columns
        if self._metric is not None and self._value is not None:
            columns = [Column(self._value, text(self._metric))]
        targets: list[tuple[int, Series]] = []
        for column in columns:
            recording = self._recording(column.run or label)
            self._owners[self._context_of(row)].add(recording)
            recording.seed = text(self._seed) or None
            name = f"{split} {column.series}" if split and not names.is_held_out(column.series) else column.series
            if self._only_value and self._metric is None and column.index == self._value:
                recording.losses[name] = bool(split)
            if series := recording.series(name, self._axis):
                if any(series is other for _, other in targets):
                    series.spoil(f"two columns are named {name!r}; rename one")
                targets.append((column.index, series))
                if self._counter:
                    recording.notes.append(WANDB_COUNTER)
        return targets

    def _recording(self, name: str) -> Recording:
        if name not in self._runs:
            if len(self._runs) >= MOST_RUNS:
                raise CannotJudge(f"it has more than the limit of {MOST_RUNS:,} runs")
            self._runs[name] = Recording("W&B export" if self._wandb else self._format, self._also)
            self._runs[name].has_cells = True
        return self._runs[name]


def _wandb_columns(columns: list[Column], also: Collection[str]) -> list[Column]:
    """A chart's columns are named `RUN - METRIC`. Asking for one by that whole name picks its run."""
    asked = [column for column in columns if WANDB_SEPARATOR in column.series and column.series in also]
    found = []
    for column in asked or columns:
        run, _, metric = column.series.rpartition(WANDB_SEPARATOR)
        if run and not metric.lower().endswith(WANDB_BOUNDS):
            found.append(Column(column.index, column.series if asked else metric, run))
    return found
