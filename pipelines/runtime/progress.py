"""Progress with the time left, on standard error."""

import threading
import time
from collections.abc import Callable
from typing import Self

from rich.progress import BarColumn, Progress, TextColumn

from fp8gate.pipelines.runtime.terminal import console, plain

SECONDS_PER_LINE = 20
"""Where there is no terminal to redraw."""
TELLING_SHARE, TELLING_SECONDS = 0.05, 600
"""The time left is given after either. Before that, a trainer's start-up would be taken for the pace of its steps."""


class Meter:
    """Counts work in training steps. The total grows when a verdict needs more seeds."""

    def __init__(self) -> None:
        self._screen = console(stderr=True)
        columns = (TextColumn("{task.description}", markup=False), BarColumn(), TextColumn("{task.fields[left]}"))
        self._bar = Progress(*columns, console=self._screen, transient=True, disable=not self._screen.is_terminal)
        self._task = self._bar.add_task("starting", total=None, left="")
        self._lock = threading.Lock()
        self._doing, self._total, self._done = "starting", 0, 0
        self._started = self._printed = time.monotonic()
        self.listener: Callable[[str, float | None], None] = lambda line, share: None
        """Hears each line, on a terminal too. A line of progress comes with the share of the work that is done."""

    def __enter__(self) -> Self:
        self._bar.__enter__()
        return self

    def __exit__(self, *_: object) -> None:
        if self._screen.is_terminal:
            self._bar.stop()

    def say(self, line: str) -> None:
        self._screen.print(plain(line))
        self.listener(line, None)

    def begin(self, doing: str) -> None:
        with self._lock:
            self._doing = doing
            self._show(at_once=True)

    def expect(self, steps: int) -> None:
        with self._lock:
            if not self._total:
                self._started = time.monotonic()
            self._total += steps

    def advance(self, steps: int) -> None:
        with self._lock:
            self._done += steps
            self._show(at_once=False)

    def _show(self, *, at_once: bool) -> None:
        now, total = time.monotonic(), max(self._total, self._done, 1)
        left = f"{self._done / total:.0%}"
        if self._done >= TELLING_SHARE * total or (self._done and now - self._started > TELLING_SECONDS):
            minutes, seconds = divmod(round((now - self._started) * (total - self._done) / self._done), 60)
            left += f", about {minutes}:{seconds:02} left"
        self._bar.update(self._task, description=self._doing, total=total, completed=self._done, left=left)
        if at_once or now - self._printed > SECONDS_PER_LINE:
            self._printed, line = now, f"{self._doing}: {left}"
            if not self._screen.is_terminal:
                self._screen.print(plain(line))
            self.listener(line, self._done / total)
