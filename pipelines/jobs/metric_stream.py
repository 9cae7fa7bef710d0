"""A long arm's metrics on their way to MLflow while it trains. Neither end holds more than one batch of them."""

import time
from collections.abc import Callable, Mapping

from fp8gate.validation.arms import Request
from fp8gate.validation.rules.early_warnings import EarlyWarnings

Rows = list[tuple[int, dict[str, float]]]
MOST_VALUES = 1000
"""In a batch; it is what MLflow takes in one request."""
SECONDS_PER_BATCH = 10
WARNINGS_SAID = 5


class Batcher:
    """In the worker: a sink that sends its rows in batches. The finished arm brings the last few."""

    def __init__(self, send: Callable[[Rows], object]) -> None:
        self._send = send
        self._rows: Rows = []
        self._values, self._since = 0, time.monotonic()

    def __call__(self, step: int, metrics: Mapping[str, float]) -> None:
        self._rows.append((step, dict(metrics)))
        self._values += len(metrics)
        if self._values >= MOST_VALUES or time.monotonic() - self._since > SECONDS_PER_BATCH:
            self._send(self._rows)
            self._rows, self._values, self._since = [], 0, time.monotonic()


class Stream:
    """In the flow: logs the rows, and says the first early warnings as they come."""

    def __init__(self, request: Request, log: Callable[[Request, Rows], object], say: Callable[[str], object]) -> None:
        self._request, self._log, self._say = request, log, say
        self._said, self._warnings = 0, EarlyWarnings(request.steps)

    def __call__(self, rows: Rows) -> None:
        self._log(self._request, rows)
        for alarm in (alarm for step, metrics in rows for alarm in self._warnings.see(step, metrics)):
            self._said += 1
            if self._said <= WARNINGS_SAID:
                self._say(f"Early warning in {self._request}: {alarm}")
