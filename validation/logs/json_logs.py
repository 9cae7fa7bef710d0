"""JSON Lines, Hugging Face's `trainer_state.json`, Megatron's golden values and other JSON documents."""

import json
import re
from collections.abc import Collection, Iterable, Iterator
from itertools import groupby, islice
from operator import itemgetter
from typing import Any

from fp8gate.validation.errors import CannotJudge
from fp8gate.validation.logs import numbers
from fp8gate.validation.logs.log import Note
from fp8gate.validation.logs.recording import CUT_SHORT, MOST_SERIES, Recording
from fp8gate.validation.logs.records import BLOCK_ROWS, Layout, Runs

MOST_NESTING = 32
"""Levels of objects in one record. Real logs have up to three."""
RECORD_LISTS = ("log_history", "metrics", "history")
GOLDEN_PADDING = "nan"
_COMMENTS = ("//", "#", "```")
_PREAMBLE = r"(?:[ \t]*(?:(?://|#|```).*)?\n)*+[ \t]*"
_START = re.compile(_PREAMBLE + r"""(?=\{\s*["}]|\[\s*(?:\{|\]|\[\s*\d))""")
_TWO_LINES = re.compile(r"\{.*\}[ \t,]*\n" + _PREAMBLE + r"\{")
_TOO_DEEP = f"the JSON is nested deeper than the limit of {MOST_NESTING} levels"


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
    broken: str | None = None
    decode = json.JSONDecoder().raw_decode

    def records() -> Iterator[tuple[int, Any]]:
        nonlocal broken
        for number, line in enumerate(lines, 1):
            text = line.strip().rstrip(",")
            if not text or text.startswith(_COMMENTS):
                continue
            if broken:
                raise CannotJudge(broken)
            try:
                record, end = decode(text)
                if end < len(text):
                    raise CannotJudge(f"line {number} goes on after its JSON value; put one record on each line")
                yield number, record
            except RecursionError:
                raise CannotJudge(f"line {number}: {_TOO_DEEP}") from None
            except ValueError as error:
                broken = f"line {number} is not valid JSON: {getattr(error, 'msg', error)}"
                if text.endswith("}") and text.count("{") == text.count("}"):
                    raise CannotJudge(broken) from error

    runs = _read_records(records(), "JSON Lines", also, "line")
    if broken:
        for recording in runs.values():
            recording.notes.append(CUT_SHORT)
    return runs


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
        document = _records_in(document)
    elif all(isinstance(row, list) and len(row) == 3 for row in document):
        format = "TensorBoard export"
        document = ({"step": step, "value": value} for _, step, value in document)
    return _read_records(enumerate(document, 1), format, also, "record")


def _records_in(document: dict[str, Any]) -> Iterable[Any]:
    for name in RECORD_LISTS:
        if isinstance(records := document.get(name), list):
            return records
    columns = {name: column for name, column in document.items() if isinstance(column, list)}
    if len(columns) > 1 and len(set(map(len, columns.values()))) == 1:
        return (dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True))
    return [document] if "step" in document and not columns else []


def _read_records(records: Iterable[tuple[int, Any]], format: str, also: Collection[str], place: str) -> Runs:
    runs: Runs = {}
    layouts: dict[tuple[str, ...], Layout] = {}
    flat = (
        (tuple(fields), list(fields.values()), number)
        for number, record in records
        if isinstance(record, dict)
        for fields in [dict(_flatten(record, "", 1)) if dict in map(type, record.values()) else record]
    )
    for header, alike in groupby(flat, key=itemgetter(0)):
        if header not in layouts:
            if len(layouts) >= MOST_SERIES:
                raise CannotJudge(f"its records have more than the limit of {MOST_SERIES:,} different sets of keys")
            layouts[header] = Layout(header, runs, format, also, place=place, commas_group=True)
        while block := list(islice(alike, BLOCK_ROWS)):
            _, rows, numbered = zip(*block, strict=True)
            if not layouts[header].add_block(rows, numbered):
                for _, row, number in block:
                    layouts[header].add(row, number)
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
