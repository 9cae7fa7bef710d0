"""Tells a file's format from its content, never from its name, and reads it."""

import io
from collections.abc import Collection
from pathlib import Path

from fp8gate.validation.logs import json_logs, tables, tensorboard
from fp8gate.validation.logs.console import reader as console
from fp8gate.validation.logs.log import Log, NotALog, Note, listing
from fp8gate.validation.logs.recording import Recording
from fp8gate.validation.logs.records import Runs
from fp8gate.validation.logs.source import Source, open_source

RUN_SEPARATOR = "#"


def read_file(path: Path, also: Collection[str]) -> dict[str, Log]:
    """The file's runs, by their names within it."""
    with open_source(path) as source:
        return finish(_read(source, also), str(path), also)


def finish(runs: Runs, name: str, also: Collection[str]) -> dict[str, Log]:
    filled = {run: recording for run, recording in runs.items() if not recording.is_empty()}
    if not filled:
        seen = list(dict.fromkeys(series for recording in runs.values() for series in recording.seen()))
        wanted = f"a loss or {listing(also)}" if also else "a loss"
        if seen:
            raise NotALog(f"no values for {wanted} were found; choose one of {listing(seen)} with --metric")
        raise NotALog(f"no step with {wanted} was found; a table needs a `step` column and at least one row of data")
    if empty := [run for run in runs if run and run not in filled]:
        next(iter(filled.values())).notes.append(Note(f"the file's runs {listing(empty)} have no loss", blocks=True))
    return {
        run: recording.finish(f"{name}{RUN_SEPARATOR}{run}" if run and len(filled) > 1 else name)
        for run, recording in filled.items()
    }


def _read(source: Source, also: Collection[str]) -> Runs:
    if tensorboard.is_events(source.first_bytes):
        recording = Recording(tensorboard.FORMAT, also)
        tensorboard.read(source.blocks(), recording, also)
        return {"": recording}
    if not (head := source.head):
        raise NotALog("the file is empty")
    if json_logs.is_json_lines(head):
        return json_logs.read_lines(source.lines(), also)
    if json_logs.is_json(head):
        try:
            return json_logs.read_document(source.document(), also)
        except json_logs.TextFollows as rest:
            return {"": console.read(io.StringIO(rest.text), also)}
    if shape := tables.find_shape(head):
        return tables.read(source.lines(), shape, also)
    return {"": console.read(source.lines(), also)}
