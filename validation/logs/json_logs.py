"""JSON Lines, Hugging Face's `trainer_state.json`, Megatron's golden values and other JSON documents."""

import json
import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import chain, groupby, islice
from typing import Any

from fp8gate.validation.errors import CannotJudge
from fp8gate.validation.logs import numbers
from fp8gate.validation.logs.log import Note
from fp8gate.validation.logs.recording import CUT_SHORT, MOST_SERIES, Recording
from fp8gate.validation.logs.records import BLOCK_ROWS, RowLayout, Runs

MOST_NESTING = 32
"""Levels of objects in one record. Real logs have up to three."""
RECORD_LISTS = ("log_history", "metrics", "history")
GOLDEN_PADDING = "nan"
_COMMENTS = ("//", "#", "```")
_PREAMBLE = r"(?:[ \t]*(?:(?://|#|```).*)?\n)*+[ \t]*"
_START = re.compile(_PREAMBLE + r"""(?=\{\s*["}]|\[\s*(?:\{|\]|\[\s*\d))""")
_TWO_LINES = re.compile(r"\{.*\}[ \t,]*\n" + _PREAMBLE + r"\{")
_TOO_DEEP = f"the JSON is nested deeper than the limit of {MOST_NESTING} levels"

Block = tuple[list[Any], Sequence[int]]
"""Lines or records, and their numbers."""


class TextFollows(Exception):
    """The file starts with JSON, such as a printed config, but goes on as a console log."""

    def __init__(self, text: str) -> None:
        self.text = text


def is_json(head: str) -> bool:
    return bool(_START.match(head))


def is_json_lines(head: str) -> bool:
    start = _START.match(head)
    return bool(start and _TWO_LINES.match(head, start.end()))


def read_lines(lines: Iterable[str], also: Collection[str]) -> Runs:
    parser = _LineParser()
    runs = _read_records(map(parser.parse, _blocks(lines)), "JSON Lines", also, "line")
    if parser.broken:
        for recording in runs.values():
            recording.notes.append(CUT_SHORT)
    return runs


class _LineParser:
    def __init__(self) -> None:
        self.broken: str | None = None
        """Why a line is not JSON. That is an error only if another line follows."""

    def parse(self, block: Block) -> Block:
        """All lines in one call if that works, since it is faster; else one by one."""
        lines, numbered = block
        with suppress(ValueError, RecursionError):
            records = json.loads(f"[{','.join(lines)}]")
            if len(records) == len(lines) and not self.broken:
                return records, numbered
        parsed = {number: self._parse_line(line, number) for line, number in zip(lines, numbered, strict=True)}
        return list(parsed.values()), list(parsed)

    def _parse_line(self, line: str, number: int) -> Any:
        text = line.strip().rstrip(",")
        if not text or text.startswith(_COMMENTS):
            return None
        if self.broken:
            raise CannotJudge(self.broken)
        try:
            return json.loads(text)
        except RecursionError:
            raise CannotJudge(f"line {number}: {_TOO_DEEP}") from None
        except ValueError as error:
            self.broken = f"line {number} is not valid JSON: {getattr(error, 'msg', error)}"
            if text.endswith("}") and text.count("{") == text.count("}"):
                raise CannotJudge(self.broken) from error
            return None


def _blocks(items: Iterable[Any]) -> Iterator[Block]:
    remaining, first = iter(items), 1
    while block := list(islice(remaining, BLOCK_ROWS)):
        yield block, range(first, first + len(block))
        first += len(block)


def read_document(text: str, also: Collection[str]) -> Runs:
    start = _START.match(text)
    try:
        document, end = json.JSONDecoder().raw_decode(text, start.end() if start else 0)
    except RecursionError:
        raise CannotJudge(_TOO_DEEP) from None
    except ValueError as error:
        raise CannotJudge(f"it is not valid JSON, or is cut short: {error}") from error
    if rest := text[end:].strip().strip("`,"):
        if rest.startswith(("{", "[{")):
            raise CannotJudge("it holds several JSON values that span lines; put one record on each line")
        raise TextFollows(rest + "\n" * text.endswith("\n"))
    del text
    format = "JSON"
    if isinstance(document, dict):
        if golden := {name: each for name, each in document.items() if isinstance(each, dict) and "values" in each}:
            return {"": _read_golden(golden, also)}
        format = "Hugging Face trainer state" if "log_history" in document else format
        runs = _read_records(_blocks(_records_in(document)), format, also, "record")
        for recording in runs.values():
            _note_plan(recording, document)
        return runs
    if all(isinstance(row, list) and len(row) == 3 for row in document):
        format = "TensorBoard export"
        document = ({"step": step, "value": value} for _, step, value in document)
    return _read_records(_blocks(document), format, also, "record")


def _note_plan(recording: Recording, document: dict[str, Any]) -> None:
    with suppress(ValueError):
        if planned := numbers.parse_step(document.get("max_steps")):
            recording.planned = planned
            reached = numbers.parse_step(document.get("global_step"))
            recording.finished = reached >= planned
            if not recording.finished:
                recording.notes.append(Note(f"its global_step is {reached} of {planned}", early=True))


def _records_in(document: dict[str, Any]) -> Iterable[Any]:
    for name in RECORD_LISTS:
        if isinstance(records := document.get(name), list):
            return records
    columns = {name: column for name, column in document.items() if isinstance(column, list)}
    if len(columns) > 1 and len(set(map(len, columns.values()))) == 1:
        return (dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True))
    return [document] if "step" in document and not columns else []


def _read_records(blocks: Iterable[Block], format: str, also: Collection[str], place: str) -> Runs:
    runs: Runs = {}
    layouts: dict[tuple[str, ...], RowLayout] = {}
    strays: list[tuple[int, str]] = []
    for records, numbered in blocks:
        if set(map(type, records)) != {dict} or dict in set(map(type, chain.from_iterable(map(dict.values, records)))):
            pairs = zip(records, numbered, strict=True)
            strays += [(number, str(record)[:200]) for record, number in pairs if not isinstance(record, dict | None)]
            records = [dict(_flatten(record, "", 1)) if isinstance(record, dict) else {} for record in records]
        done = 0
        for header, alike in groupby(records, key=tuple):
            if header not in layouts:
                if len(layouts) >= MOST_SERIES:
                    raise CannotJudge(f"its records have more than the limit of {MOST_SERIES:,} sets of keys")
                layouts[header] = RowLayout(header, runs, format, also, place=place, commas_group=True)
            rows = list(map(tuple, map(dict.values, alike)))
            places, done = numbered[done : done + len(rows)], done + len(rows)
            if not layouts[header].add_block(rows, places):
                for row, number in zip(rows, places, strict=True):
                    layouts[header].add(row, number)
    for recording in runs.values():
        for number, text in strays:
            recording.leave_out(number, "a JSON value that is not an object", text)
    return runs


def _flatten(record: dict[str, Any], prefix: str, depth: int) -> Iterator[tuple[str, Any]]:
    if depth > MOST_NESTING:
        raise CannotJudge(_TOO_DEEP)
    for name, value in record.items():
        if isinstance(value, dict):
            yield from _flatten(value, f"{prefix}{name}/", depth + 1)
        else:
            yield prefix + name, value


def _read_golden(document: dict[str, dict[str, Any]], also: Collection[str]) -> Recording:
    """Megatron pads a run that ended early with the text "nan"; a NaN that the run produced is a bare NaN."""
    recording = Recording("Megatron golden values", also)
    for name, stored in document.items():
        if not (series := recording.series(name)):
            continue
        try:
            points = sorted(_golden_points(stored), key=lambda point: point[0])
        except (ValueError, TypeError, KeyError) as error:
            series.spoil(f"{name!r} needs `values`, and for a list `start_step` and `step_interval`: {error}")
            continue
        end = points[-1][0] if points else 0
        while points and points[-1][1] == GOLDEN_PADDING:
            points.pop()
        if points and points[-1][0] < end:
            message = f'{name} stops at step {points[-1][0]} and is padded with "nan" up to {end}: the run ended early'
            recording.notes.append(Note(message, blocks=True, series=name))
        for step, value in points:
            series.add_cell(step, "nan" if value is None else value, "step", step)
    return recording


def _golden_points(stored: dict[str, Any]) -> Iterator[tuple[int, Any]]:
    values = stored["values"]
    if isinstance(values, dict):
        return ((numbers.parse_step(step), value) for step, value in values.items())
    start, interval = numbers.parse_step(stored["start_step"]), numbers.parse_step(stored["step_interval"])
    return ((numbers.parse_step(start + index * interval), value) for index, value in enumerate(values))
