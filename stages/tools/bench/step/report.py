"""The findings and the table of `bench step`."""

from collections.abc import Sequence

from fp8gate.stages.throughput.time_split import Split, explain
from fp8gate.stages.tools.bench.step.cases import Case, Point
from fp8gate.stages.training.probes.gemm_check import BF16_ERROR
from fp8gate.validation.arms import BASELINE
from fp8gate.validation.findings import Finding, Status
from fp8gate.validation.rules import parity
from fp8gate.validation.rules.speed import UNKNOWN, judge_speed
from fp8gate.validation.stage_names import THROUGHPUT

GROSS_ERRORS = {False: 0.5, True: 0.8}
"""Of the worst weight gradient against BF16's, by `Case.whole`. A lost gradient gives 1. Healthy recipes give 0.15 in
one block, and 0.4 through 32."""
COLUMNS = ("Backend", "Recipe", "Mode", "ms", "Speed-up", "GEMMs, ms", "Attention, ms", "Quantisation, ms")
MORE_COLUMNS = ("Quantisation's share", "Host, ms", "Peak, GiB", "Gradient error")


def judge(points: Sequence[Point], case: Case, least: float | None) -> list[Finding]:
    """Speed-ups are over the fastest BF16 contender."""
    fastest, findings = _fastest_baseline(points), []
    for point in points:
        name = str(point.contender)
        rates = {"step_seconds": point.seconds, "tokens_per_second": case.tokens / point.seconds}
        rates["peak_bytes"] = float(point.peak_bytes)
        if point.recipe == BASELINE:
            message = f"{1000 * point.seconds:.1f} ms a step"
            findings.append(Finding(THROUGHPUT, "speed", name, Status.PASS, message, required=False, details=rates))
            continue
        cause = UNKNOWN
        if splits := _splits(point, points):
            cause = explain(*splits)
            rates["quantisation_seconds"] = splits[1].quantisation(splits[0])
        ratio = parity.paired(parity.gap(fastest.samples, point.samples))
        findings.append(judge_speed(name, ratio, rates, point.emulated, least, cause))
        findings.append(_judge_error(point, GROSS_ERRORS[case.whole]))
    return findings


def _judge_error(point: Point, limit: float) -> Finding:
    """A time counts only if the step computed the gradients, and did so in FP8."""
    status, message = Status.FAIL, f"the worst weight gradient is {point.error:.3g} from BF16's, in relative RMS"
    if point.error <= BF16_ERROR:
        message += ", so the step did not run in FP8"
    elif point.error <= limit:
        status = Status.PASS
    else:
        message += f" (limit {limit}), so its time means nothing; run the conformance stage"
    return Finding(THROUGHPUT, "error", str(point.contender), status, message, point.error, limit)


def rows(points: Sequence[Point]) -> list[list[str]]:
    """With the heading first."""
    fastest, table = _fastest_baseline(points), [[*COLUMNS, *MORE_COLUMNS]]
    for point in points:
        parts = [f"{1000 * point.split[kind]:.2f}" if point.split else "-" for kind in ("gemm", "attention")]
        casts = ["-", "-"]
        if point.recipe != BASELINE and (splits := _splits(point, points)):
            seconds = splits[1].quantisation(splits[0])
            casts = [f"{1000 * seconds:.2f}", f"{seconds / point.seconds:.1%}"]
        backend = point.backend + " (emulated)" * (point.emulated and point.backend != "emulated")
        speed = [f"{1000 * point.seconds:.2f}", f"{fastest.seconds / point.seconds:.2f}"]
        costs = [f"{1000 * point.host_seconds:.1f}", f"{point.peak_bytes / 2**30:.2f}"]
        error = "-" if point.recipe == BASELINE else f"{point.error:.3f}"
        table.append([backend, point.recipe, point.mode, *speed, *parts, *casts, *costs, error])
    return table


def _fastest_baseline(points: Sequence[Point]) -> Point:
    return min((each for each in points if each.recipe == BASELINE), key=lambda each: each.seconds)


def _splits(point: Point, points: Sequence[Point]) -> tuple[Split, Split] | None:
    """Its baseline's and its own."""
    baseline = next(each for each in points if each.contender == point.contender.baseline)
    return (Split(**baseline.split), Split(**point.split)) if baseline.split and point.split else None
