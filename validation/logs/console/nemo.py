"""NeMo 1, which prints its metrics inside a progress bar, and again in full if DLLogger is on."""

import re
from collections.abc import Collection

from fp8gate.validation.logs import names
from fp8gate.validation.logs.console.patterns import BAR, BROKEN_GRADIENT, NUMBER
from fp8gate.validation.logs.recording import CUT_SHORT, Recording

FORMAT = "NeMo console"
_IN_BAR = re.compile(rf", ([\w/ ]{{1,60}})=({NUMBER})(?=[,\]])")
_DLLOGGER = re.compile(r"dll \S{10} [\d:.]+ \S (\d{1,18}) ")
_IN_DLLOGGER = re.compile(rf"(\w[\w/ ]{{0,60}}?) : ({NUMBER})(?=\s)")


class Reader:
    def __init__(self, also: Collection[str]) -> None:
        self.step: int | None = None
        self._rounded, self._exact = Recording(FORMAT, also), Recording(FORMAT, also)
        self._lag: int | None = None
        """How far the bar's count is ahead of the step, once the bar's values are up to date."""
        self._planned: int | None = None
        self._finished = self._step_was_rounded = False

    def add(self, line: str, number: int) -> bool:
        """Returns whether the line is NeMo's."""
        logged = _DLLOGGER.search(line)
        bar = BAR.search(line) if "global_step=" in line else None
        if bar:
            self._add_bar(dict(_IN_BAR.findall(line)), int(bar[1]), int(bar[2]), number)
        if logged:
            self.step = int(logged[1])
            self._exact.broken_gradients += [self.step] * bool(BROKEN_GRADIENT.search(line, logged.end()))
            for name, value in _IN_DLLOGGER.findall(line, logged.end()):
                if self._exact.wants(name) and (series := self._exact.series(name)):
                    series.add_cell(self.step, value, "line", number)
        return bool(bar or logged)

    def finish(self) -> Recording:
        recording = self._rounded if self._exact.is_empty() else self._exact
        recording.planned, recording.finished = self._planned, self._finished
        return recording

    def _add_bar(self, fields: dict[str, str], count: int, total: int, number: int) -> None:
        """The bar is drawn when its count rises, still with the old values, and again when they change."""
        recording = self._rounded
        if not (shown := fields.get("global_step", ""))[:1].isdecimal():
            recording.notes.append(CUT_SHORT)
            return
        step = int(min(float(shown.replace(",", ".")), 1e18))
        if "e" not in shown:
            lag = count - step
            self._lag = min(lag, self._lag) if self._lag is not None and abs(lag - self._lag) == 1 else lag
        else:  # tqdm shows 1001.0 as 1e+3.
            step = max(0, count - (1 if self._lag is None else self._lag))
        self.step, self._planned, self._finished = step, step + total - count, count == total
        for name, value in fields.items():
            if names.is_gradient_norm(name) and value[-1] in "nf":
                recording.broken_gradients.append(step)
            if not (recording.wants(name) and (series := recording.series(name))):
                continue
            if names.is_held_out(name) and series.recent and series.recent[-1] == value:
                continue  # The last evaluation stays in the bar.
            if series.steps and series.steps[-1] == step and (self._step_was_rounded or series.recent[-1] == value):
                del series.steps[-1], series.values[-1]
            series.add_cell(step, value, "line", number)
        self._step_was_rounded = "e" in shown
