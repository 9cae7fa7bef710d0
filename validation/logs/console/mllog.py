"""MLPerf's `:::MLLOG` lines."""

import json
import re
from collections.abc import Collection, Sequence

from fp8gate.validation.errors import CannotJudge
from fp8gate.validation.logs import numbers
from fp8gate.validation.logs.console.templates import Template
from fp8gate.validation.logs.log import Note
from fp8gate.validation.logs.recording import CUT_SHORT, Recording

MARKER = ":::MLLOG"
QUALITY = "eval_accuracy"
"""MLPerf's name for any benchmark's quality, which for language and diffusion models is the held-out loss."""
AXES = {"samples_count": "samples", "step_num": "step", "step": "step", "epoch_num": "epoch"}


class Reader:
    def __init__(self, also: Collection[str]) -> None:
        self._recording = Recording("MLPerf mllog", also)
        self._decode = json.JSONDecoder().raw_decode
        self._quality: Sequence[float] | None = None
        self._status: str | None = None
        """Empty from the run's start until it stops."""

    def add(self, line: str, number: int) -> Template | None:
        """Read a line, and return its template if it is a plain value at a step."""
        try:
            event, _ = self._decode(line.partition(MARKER)[2].lstrip())
            name, value, metadata = str(event["key"]), event["value"], dict(event.get("metadata") or {})
        except (ValueError, KeyError, TypeError, RecursionError) as error:
            if not line.endswith("\n"):
                self._recording.notes.append(CUT_SHORT)
            elif QUALITY in line or "loss" in line:
                raise CannotJudge(f"line {number} is not a valid mllog event: {error}") from error
            return None
        if name == "seed":
            self._recording.seed = self._recording.seed or str(value)
        elif name == "run_start":
            self._status = ""
        elif name == "run_stop":
            self._status = str(metadata.get("status", "success"))
        axis = next((axis for axis in AXES if axis in metadata), None)
        if axis is None or value is None:
            return None
        for each, cell in value.items() if isinstance(value, dict) else [(name, value)]:
            if series := self._recording.series(each, AXES[axis], keep=each == QUALITY):
                if each == QUALITY:
                    self._quality = series.values
                try:
                    series.add_cell(numbers.parse_step(metadata[axis]), cell, "line", number)
                except ValueError as error:
                    series.spoil(f"line {number}: {error}")
                places = [re.search(rf'"{key}": *([\d.e+-]+)[,}}]', line) for key in (axis, "value")]
                if each == name and name.replace("_", "").isalpha() and places[0] and places[1]:
                    plain = places[0][1] == str(metadata[axis]) and places[0][1].isdecimal() and not series.damage
                    if plain and line.count('"value"') == 1:
                        return Template(slice(*places[0].span(1)), ((series, slice(*places[1].span(1)), False),))
        return None

    def finish(self) -> Recording:
        self._recording.at_target = self._status == "success"
        if self._status not in (None, "success"):
            message = f"the run stopped with status {self._status!r}" if self._status else "it has no run_stop event"
            self._recording.notes.append(Note(message, early=True))
        values = self._quality
        if values is not None and not (values and values[0] < values[-1] <= 1):
            self._recording.losses[QUALITY] = True  # A true accuracy would rise, and stay under 1.
        return self._recording
