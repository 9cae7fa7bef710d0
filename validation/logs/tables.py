"""CSV, TSV and columns of text, as programs write them and as people save them."""

import csv
import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice

from fp8gate.validation.errors import CannotJudge
from fp8gate.validation.logs import names, numbers
from fp8gate.validation.logs.console.endings import is_crash
from fp8gate.validation.logs.log import Note
from fp8gate.validation.logs.recording import CUT_SHORT
from fp8gate.validation.logs.records import BLOCK_ROWS, RowLayout, Runs

SPACES = " "
DELIMITERS = ("\t", ";", ",", "|", SPACES)
MOST_TITLE_LINES = 50
SAMPLE_ROWS = 10
_COMMENTS = ("#", "```")
_DIGIT = re.compile(r"\d")


@dataclass(frozen=True)
class Shape:
    delimiter: str
    header: list[str]
    first_line: int
    """The index of the line after the header."""


def find_shape(head: str) -> Shape | None:
    """The table that `head`, the start of a file, begins, if any."""
    lines = head.split("\n", MOST_TITLE_LINES + 10 * SAMPLE_ROWS)[: MOST_TITLE_LINES + 10 * SAMPLE_ROWS]
    filled = [index for index, line in enumerate(lines) if _DIGIT.search(line) and not line.startswith(_COMMENTS)]
    for index, line in enumerate(lines[:MOST_TITLE_LINES]):
        below = [lines[later] for later in filled if later > index][:SAMPLE_ROWS]
        for delimiter in DELIMITERS:
            header = _cells(line.lstrip("# "), delimiter)
            if _heads(header, [_cells(row, delimiter) for row in below[:2]], delimiter):
                return Shape(delimiter, header, index + 1)
    for index in [index for index in filled if index < MOST_TITLE_LINES]:
        sample = [lines[later] for later in filled if later >= index][:SAMPLE_ROWS]
        for delimiter in DELIMITERS:
            rows = [_cells(line, delimiter) for line in sample]
            if len(rows) > 1 and all(len(row) == 2 and all(map(numbers.is_number, row)) for row in rows[:-1]):
                above = _cells(lines[index - 1], delimiter) if index else []
                if above and numbers.is_number(above[0]):
                    raise CannotJudge(f"line {index}: {lines[index - 1][:40]!r} is not a step and a loss")
                if len(rows) > 2 or len(filled) == 2:
                    named = len(above) == 2 and names.mentions_loss(above[1])
                    return Shape(delimiter, ["step", above[1] if named else "loss"], index)
    return None


def read(lines: Iterable[str], shape: Shape, also: Collection[str]) -> Runs:
    table = _Table(shape, also)
    rows = _numbered_rows(lines, shape, table)
    while block := list(islice(rows, BLOCK_ROWS)):
        cells, numbered, texts = zip(*block, strict=True)
        regular = texts[-1].endswith("\n") and set(map(len, cells)) == {table.last_width} == {len(shape.header)}
        if regular and table.layout.add_block(cells, numbered):
            table.crash = None
        else:
            for row, number, line in block:
                table.add(row, number, line)
    for recording in table.runs.values():
        recording.notes += [table.crash] if table.crash else []
        for omission in table.left_out:
            recording.leave_out(*omission)
    return table.runs


class _Table:
    def __init__(self, shape: Shape, also: Collection[str]) -> None:
        self.runs: Runs = {}
        self.layout = RowLayout(
            shape.header, self.runs, "table", also, place="line", commas_group=shape.delimiter == ","
        )
        self.last_width = 0
        self.left_out: list[tuple[int, str, str]] = []
        self.crash: Note | None = None
        """Set while the last row is followed by text that tells of one."""
        self._header = [name.strip() for name in shape.header]
        self._spaces = shape.delimiter == SPACES

    def add(self, row: list[str], number: int, line: str) -> None:
        cells, width = len(row), len(self._header)
        if not any(map(str.strip, row)):
            return
        if row[0].strip() == self._header[0] != "":
            if [name.strip() for name in row] != self._header:
                raise CannotJudge(f"line {number} starts a table with other columns; save it as its own file")
            return
        if not self.last_width and not any(_DIGIT.search(cell) or numbers.is_number(cell) for cell in row):
            return  # A row of units, or a rule under the header.
        if cells > width and any(map(str.strip, row[width:])):
            raise CannotJudge(
                f"line {number} has {cells} fields but the table has {width} columns; "
                "if numbers hold commas, quote them or separate the fields with semicolons"
            )
        row += [""] * (width - cells)
        if not line.endswith("\n") and (cells < self.last_width or self.layout.ends_cut(row, cells - 1)):
            for recording in self.runs.values():
                recording.notes.append(CUT_SHORT)
            return
        if cells < width and self._spaces:
            raise CannotJudge(f"line {number} has {cells} of {width} fields, and spaces cannot show which is blank")
        self.layout.add(row, number)
        if self.layout.has_step(row):
            self.last_width, self.crash = cells, None
            return
        self.left_out.append((number, "no step", line))
        if is_crash(line):
            self.crash = Note(f"line {number}, after the last step, tells of a crash", early=True)

    def looks_like_a_row(self, line: str, delimiter: str) -> bool:
        cells = _cells(line, delimiter)
        return len(cells) == len(self._header) and self.layout.has_step(cells)


def _numbered_rows(lines: Iterable[str], shape: Shape, table: _Table) -> Iterator[tuple[list[str], int, str]]:
    """Each row under the header, with the number and the text of its last line."""
    line, number, done = "", shape.first_line, shape.first_line

    def track() -> Iterator[str]:
        nonlocal line, number, done
        for line in islice(lines, shape.first_line, None):
            number += 1
            if number > done + 1:  # Inside a quoted cell.
                if table.looks_like_a_row(line, shape.delimiter):
                    raise CannotJudge(f"line {done + 1} opens a quote that takes in the row in line {number}; close it")
            elif line.startswith(_COMMENTS) and not table.looks_like_a_row(line, shape.delimiter):
                if len(_cells(text := line.lstrip("# "), shape.delimiter)) == len(shape.header) and _DIGIT.search(text):
                    table.left_out.append((number, "a # at its start", text))
                done = number
                continue
            yield line

    try:
        for row in _rows(track(), shape.delimiter):
            done = number
            yield row, number, line
    except csv.Error as error:
        raise CannotJudge(f"line {number}: {error}") from error


def _rows(lines: Iterable[str], delimiter: str) -> Iterator[list[str]]:
    if delimiter == SPACES:
        return map(str.split, lines)
    return csv.reader(lines, delimiter=delimiter, skipinitialspace=True)


def _cells(line: str, delimiter: str) -> list[str]:
    try:
        return next(_rows([line], delimiter), [])
    except csv.Error:
        return []


def _is_step(cell: str) -> bool:
    return numbers.is_number(cell.partition("/")[0])


def _heads(header: Sequence[str], rows: Sequence[Sequence[str]], delimiter: str) -> bool:
    """Whether `header` names a step that one of the first rows holds."""
    steps = [index for index, name in enumerate(header) if names.axis_rank(name)]
    if len(header) < 2 or not steps or any(numbers.is_number(name) or "':" in name for name in header):
        return False
    return any(
        len(row) > step and _is_step(row[step]) and (delimiter != SPACES or len(row) == len(header))
        for row in rows
        for step in steps
    )
