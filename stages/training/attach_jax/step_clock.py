"""How long a JAX trainer's steps take, without making the host wait for the devices."""

import statistics
import time
from collections import deque

SPANS_KEPT = 1000


class Clock:
    """The host runs ahead of the devices, so time is read only at calls whose arguments are already computed."""

    def __init__(self) -> None:
        self._spans: deque[tuple[float, int]] = deque(maxlen=SPANS_KEPT)
        self._start: tuple[float, int] | None = None

    def caught_up(self, step: int) -> None:
        """Every step before this one has finished."""
        now = time.perf_counter()
        if self._start and step > self._start[1]:
            steps = step - self._start[1]
            self._spans.append(((now - self._start[0]) / steps, steps))
        self._start = now, step

    def restart(self, step: int) -> None:
        """Leaves out the time since the last reading, which went into a probe or a warm-up."""
        self._start = time.perf_counter(), step

    def median_seconds(self) -> float | None:
        seconds = [each for each, steps in self._spans for _ in range(steps)]
        return statistics.median(seconds) if seconds else None
