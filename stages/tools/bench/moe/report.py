"""A sweep as crossovers, findings, tables and stored points."""

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict
from typing import Any

from fp8gate.stages.throughput import time_split
from fp8gate.stages.tools.bench.moe.cases import Shape
from fp8gate.stages.tools.bench.moe.contenders import Contender
from fp8gate.stages.tools.bench.moe.measure import ERROR_LIMIT, ROW_ERROR_LIMIT, Point
from fp8gate.validation.arms import BASELINE
from fp8gate.validation.findings import Finding, Status
from fp8gate.validation.stage_names import THROUGHPUT

Curves = dict[Contender, list[Point]]
"""Each in the order of its tokens."""


def panels(points: Iterable[Point]) -> dict[tuple[Shape, str], Curves]:
    """By shape and routing."""
    found: dict[tuple[Shape, str], Curves] = {}
    for each in sorted(points, key=lambda each: each.case.tokens):
        found.setdefault((each.case.shape, each.case.routing), {}).setdefault(each.contender, []).append(each)
    return found


def crossover(curve: Sequence[Point]) -> float | None:
    """Tokens per expert from which FP8 stays ahead, interpolated on a log scale; at least the least that were swept."""
    if curve[-1].speedup < 1:
        return None
    for below, above in reversed(list(itertools.pairwise(curve))):
        if below.speedup < 1:
            way = math.log(1 / below.speedup) / math.log(above.speedup / below.speedup)
            return below.case.tokens * math.pow(above.case.tokens / below.case.tokens, way)
    return float(curve[0].case.tokens)


def judge(points: Sequence[Point], *, on_gpu: bool) -> Iterator[Finding]:
    """Wrong results fail. FP8 that never pays is a warning, with the reason."""
    for (shape, routing), curves in panels(points).items():
        for contender, curve in curves.items():
            subject, right = f"{shape} {routing} {contender}", all(each.right for each in curve)
            worst = max(curve, key=lambda each: math.inf if math.isnan(each.error) else each.error)
            message = (
                f"At {worst.case.tokens} tokens per expert, an expert's result is {worst.error:.1%} from a plain BF16 "
                f"product's (limit {ERROR_LIMIT:.0%})."
            )
            if off := next((each for each in curve if each.row_error > ROW_ERROR_LIMIT), None):
                message += f" At {off.case.tokens}, one row is {off.row_error:.0%} off (limit {ROW_ERROR_LIMIT:.0%})."
            status = Status.PASS if right else Status.FAIL
            yield Finding(THROUGHPUT, "error", subject, status, message, worst.error, ERROR_LIMIT)
            if contender.recipe == BASELINE or not right:
                continue
            if on_gpu and contender.backend != "emulated":
                yield _crossover(subject, curve, fastest_bf16(curves))
            else:
                message = "FP8 was emulated, so its speed says nothing: run this on a GPU with FP8 tensor cores."
                yield Finding(THROUGHPUT, "crossover", subject, Status.SKIPPED, message)


def _crossover(subject: str, curve: Sequence[Point], baselines: Sequence[Point]) -> Finding:
    tokens, last = crossover(curve), curve[-1]
    lead = f"Faster than BF16 from {_tokens(curve)} tokens per expert" if tokens else "Does not stay faster than BF16"
    message = f"{lead}; {last.speedup:.2f} times as fast at {last.case.tokens}."
    slower = [(own, base) for own, base in zip(curve, baselines, strict=True) if own.speedup < 1]
    for own, base in slower[-1:]:
        if own.split and base.split:
            cause, figures = time_split.explain(base.split, own.split)
            message += f" At {own.case.tokens} the main cause is {cause}: {figures}."
    details = {f"speedup at {each.case.tokens}": each.speedup for each in curve}
    status = Status.PASS if tokens else Status.WARN
    return Finding(THROUGHPUT, "crossover", subject, status, message, tokens, details=details)


def fastest_bf16(curves: Curves) -> list[Point]:
    rivals = (curve for contender, curve in curves.items() if contender.recipe == BASELINE)
    return [min((each for each in at if each.right), key=lambda each: each.seconds) for at in zip(*rivals, strict=True)]


def in_fp8(curves: Curves) -> Curves:
    return {contender: curve for contender, curve in curves.items() if contender.recipe != BASELINE}


def sweep_rows(curves: Curves) -> list[list[str]]:
    """A row for each number of tokens, under a heading."""
    candidates = in_fp8(curves)
    rows = [["Tokens per expert", "Fastest BF16", "TFLOP/s", *map(str, candidates)]]
    for base, *rest in zip(fastest_bf16(curves), *candidates.values(), strict=True):
        rate = base.case.shape.flops(base.case.tokens) / base.seconds / 1e12
        rows.append([str(base.case.tokens), base.contender.backend, f"{rate:.3g}", *map(_cell, rest)])
    return rows


def crossover_rows(points: Sequence[Point]) -> list[list[str]]:
    candidates = list(dict.fromkeys(each.contender for each in points if each.contender.recipe != BASELINE))
    rows = [["GEMM", "Routing", *map(str, candidates)]]
    for (shape, routing), curves in panels(points).items():
        rows.append([str(shape), routing, *(_tokens(curves[each]) if each in curves else "-" for each in candidates)])
    return rows


def stored(point: Point) -> dict[str, Any]:
    """One of the record's `points`."""
    case, split = point.case, point.split
    return {
        **asdict(case.shape),
        "routing": case.routing,
        "tokens_per_expert": case.tokens,
        **point.contender._asdict(),
        "flops": case.shape.flops(case.tokens),
        "seconds": point.seconds,
        "quantise_seconds": split.other if split and point.contender.recipe != BASELINE else None,
        "idle_seconds": split.idle if split else None,
        "speedup": point.speedup,
        "error": point.error,
    }


def _cell(point: Point) -> str:
    if not point.right:
        return "wrong"
    return f"{point.speedup:.2f}" + (f" ({point.split.other / point.seconds:.0%})" if point.split else "")


def _tokens(curve: Sequence[Point]) -> str:
    if not all(each.right for each in curve):
        return "wrong"
    if (tokens := crossover(curve)) is None:
        return "none"
    return f"{tokens:.0f} or fewer" if min(each.speedup for each in curve) >= 1 else f"{float(f'{tokens:.2g}'):.0f}"
