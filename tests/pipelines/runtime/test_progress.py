from types import SimpleNamespace

import pytest

from fp8gate.pipelines.runtime import progress


@pytest.mark.parametrize(
    ("seconds", "steps", "line"),
    [
        (60, 1, "training: 0%"),
        (60, 100, "training: 10%, about 9:00 left"),
        (900, 10, "training: 1%, about 1485:00 left"),
        (900, 0, "training: 0%"),
    ],
)
def test_the_time_left_is_given_once_the_start_no_longer_decides_it(monkeypatch, seconds, steps, line):
    clock, lines = SimpleNamespace(monotonic=lambda: 0.0), []
    monkeypatch.setattr(progress, "time", clock)
    with progress.Meter() as meter:
        meter.listener = lambda said, share: lines.append(said)
        meter.expect(1000)
        meter.begin("training")
        clock.monotonic = lambda: seconds
        meter.advance(steps)
    assert lines[-1] == line
