"""What the GEMM has to reach, as findings."""

import math
from collections.abc import Iterable, Iterator, Sequence

from fp8gate.stages.tools.bench.gemm.measure import (
    FAST,
    LAYOUTS,
    ROW_MAJOR,
    Comparison,
    FrontierPoint,
    Measurement,
    block_scaled_peer,
    ours,
)
from fp8gate.validation.findings import Finding, Status

ERROR_LIMIT = 2.0
"""Times the yardstick's RMS and max error. At long K, cuBLAS's fast accumulation reaches 3 and 8 times them."""
SPEED_GOAL = 0.95
"""Of cuBLAS with fast accumulation: about what its own default mode keeps."""
GOAL_LAYOUT = "128x128"


def worst_multiple(measurement: Measurement) -> float:
    """NaN if either is."""
    rms, most = measurement.multiples.rms, measurement.multiples.max
    return rms if rms > most else most + 0 * rms


def passes(measurement: Measurement) -> bool:
    return worst_multiple(measurement) <= ERROR_LIMIT and (measurement.speed or 0) >= SPEED_GOAL


def judge(comparison: Comparison) -> Iterator[Finding]:
    """Both layouts must be accurate and beat block-scaled cuBLAS; 128x128 must also keep up with fast accumulation."""
    for layout in LAYOUTS:
        names = (ours(layout), ROW_MAJOR) if layout == GOAL_LAYOUT else (ours(layout),)
        yield _error(f"{comparison.case} {layout}", comparison.path, (comparison.measurements[name] for name in names))
        if layout == GOAL_LAYOUT:
            yield _speed(comparison, layout, "speed", FAST, SPEED_GOAL)
        yield _speed(comparison, layout, "speed-against-block-scaled", block_scaled_peer(layout), 1.0)


def judge_frontier(points: Sequence[FrontierPoint]) -> Iterator[Finding]:
    """One finding for each case."""
    for case in dict.fromkeys(each.measurement.case for each in points):
        yield _error(
            f"{case} frontier", "hopper", (each.measurement for each in points if each.measurement.case == case)
        )


def _error(subject: str, path: str, measurements: Iterable[Measurement]) -> Finding:
    worst = max(measurements, key=lambda each: math.inf if math.isnan(worst_multiple(each)) else worst_multiple(each))
    multiple = worst_multiple(worst)
    message = (
        f"The {path} path's error is {multiple:.2f} times an exact sum's (limit {ERROR_LIMIT:g}) in {worst.contender}."
    )
    status = Status.PASS if multiple <= ERROR_LIMIT else Status.FAIL
    return Finding("bench", "error", subject, status, message, multiple, ERROR_LIMIT)


def _speed(comparison: Comparison, layout: str, check: str, peer: str, goal: float) -> Finding:
    subject = f"{comparison.case} {layout}"
    if comparison.path != "hopper":
        message = "The portable path ran, which is exact but not fast: speed is judged on a Hopper GPU."
        return Finding("bench", check, subject, Status.SKIPPED, message, limit=goal)
    if peer not in comparison.measurements:
        message = f"{peer} could not run: {comparison.absent[peer]}"
        return Finding("bench", check, subject, Status.SKIPPED, message, limit=goal)
    ratio = comparison.measurements[peer].seconds / comparison.measurements[ours(layout)].seconds
    status = Status.PASS if ratio >= goal else Status.FAIL
    message = f"It runs at {ratio:.4f} of the speed of {peer} (goal {goal:g})."
    return Finding("bench", check, subject, status, message, ratio, goal)
