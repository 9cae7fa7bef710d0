"""How long a trainer's steps take, without making the host wait for the device."""

import statistics
import time
from collections import deque

import torch

STEPS_KEPT = 1000


class Clock:
    def __init__(self) -> None:
        self._spans: deque[tuple[torch.cuda.Event | float, torch.cuda.Event | float]] = deque(maxlen=STEPS_KEPT)
        self._last: torch.cuda.Event | float | None = None

    def tick(self, device: torch.device, *, counts: bool) -> None:
        """At the end of each step."""
        now: torch.cuda.Event | float = time.perf_counter()
        if device.type == "cuda":
            now = torch.cuda.Event(enable_timing=True)
            now.record()
        if counts and self._last is not None:
            self._spans.append((self._last, now))
        self._last = now

    def median_seconds(self) -> float | None:
        seconds = []
        for start, end in self._spans:
            if isinstance(start, float) and isinstance(end, float):
                seconds.append(end - start)
            elif not isinstance(start, float) and not isinstance(end, float):
                end.synchronize()
                seconds.append(start.elapsed_time(end) / 1000)
        return statistics.median(seconds) if seconds else None
