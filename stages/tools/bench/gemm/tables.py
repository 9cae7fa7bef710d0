"""The GEMM's measurements as tables."""

import statistics
from collections.abc import Iterable, Sequence

from fp8gate.stages.tools.bench.gemm.measure import FAST, LAYOUTS, Comparison, FrontierPoint, Measurement, ours
from fp8gate.stages.tools.bench.gemm.rules import GOAL_LAYOUT, passes, worst_multiple

Rows = list[list[str]]
"""The first is the heading."""


def by_title(comparisons: Sequence[Comparison], points: Sequence[FrontierPoint]) -> dict[str, Rows]:
    sections = {
        "Speed, as a multiple of cuBLAS with fast accumulation" if _timed(comparisons) else "Time": speeds(comparisons),
        "Error, as a multiple of the yardstick's: RMS / max / floored, the worst over sizes and inputs": errors(
            comparisons
        ),
    }
    if points:
        sections["Frontier, over all cases"] = frontier(points)
        sections["Frontier by K at the longest block: speed at each size, and the worst error"] = frontier_by_k(points)
    return sections


def speeds(comparisons: Sequence[Comparison]) -> Rows:
    if not _timed(comparisons):
        names = [ours(layout) for layout in LAYOUTS]
        rows = [[*_case(each), *(f"{1e3 * each.measurements[n].seconds:.2f}" for n in names)] for each in comparisons]
        return [["M=N", "K", "Inputs", *(f"{name}, ms" for name in names)], *rows]
    names = [name for name in _contenders(comparisons) if name != FAST]
    rows = []
    for each in comparisons:
        rate = 2 * each.case.size**2 * each.case.k / each.measurements[FAST].seconds / 1e12
        ratios = [f"{each.measurements[name].speed:.3f}" if name in each.measurements else "-" for name in names]
        rows.append(
            [*_case(each), f"{rate:.0f}", "yes" if passes(each.measurements[ours(GOAL_LAYOUT)]) else "no", *ratios]
        )
    return [["M=N", "K", "Inputs", f"{FAST}, TFLOP/s", "Passes", *names], *rows]


def errors(comparisons: Sequence[Comparison]) -> Rows:
    depths = sorted({each.case.k for each in comparisons})
    rows = []
    for name in _contenders(comparisons):
        found = [each.measurements[name] for each in comparisons if name in each.measurements]
        rows.append([name, *(_worst([each for each in found if each.case.k == k]) for k in depths)])
    return [["", *(f"K={k}" for k in depths)], *rows]


def frontier(points: Sequence[FrontierPoint]) -> Rows:
    kinds = list(dict.fromkeys(each.measurement.case.inputs for each in points))
    rows = []
    for (layout, block_k, interval), group in _by_setting(points).items():
        found = [each.measurement for each in group]
        ratios = [each.speed or 0 for each in found]
        losses = [[each.quantisation_error for each in group if each.measurement.case.inputs == kind] for kind in kinds]
        setting = [f"{LAYOUTS[layout]}x{block_k}", str(interval)]
        outcome = [
            f"{min(ratios):.2f} to {max(ratios):.2f}",
            _worst(found),
            f"{sum(map(passes, found))} of {len(found)}",
        ]
        rows.append([*setting, *outcome, *(f"{100 * statistics.mean(each):.2f}%" for each in losses)])
    head = ["Blocks of b", "Promoted every", "Speed", "Error: RMS / max / floored", "Cases passed"]
    return [[*head, *(f"Quantisation error, {kind}" for kind in kinds)], *rows]


def frontier_by_k(points: Sequence[FrontierPoint]) -> Rows:
    longest = max(each.block_k for each in points)
    sizes = sorted({each.measurement.case.size for each in points})
    depths = sorted({each.measurement.case.k for each in points})
    rows = []
    for (layout, _, interval), group in _by_setting(each for each in points if each.block_k == longest).items():
        cells = []
        for k in depths:
            found = [each.measurement for each in group if each.measurement.case.k == k]
            ratios = (min(each.speed or 0 for each in found if each.case.size == size) for size in sizes)
            cells.append(f"{', '.join(f'{each:.2f}' for each in ratios)}; {max(map(worst_multiple, found)):.2f}")
        rows.append([f"{LAYOUTS[layout]}x{longest}", str(interval), *cells])
    return [["Blocks of b", "Promoted every", *(f"K={k}" for k in depths)], *rows]


def _timed(comparisons: Sequence[Comparison]) -> bool:
    return all(FAST in each.measurements for each in comparisons)


def _contenders(comparisons: Sequence[Comparison]) -> list[str]:
    return list(dict.fromkeys(name for each in comparisons for name in each.measurements))


def _case(comparison: Comparison) -> list[str]:
    return [str(comparison.case.size), str(comparison.case.k), comparison.case.inputs]


def _worst(found: Sequence[Measurement]) -> str:
    columns = zip(*((each.multiples.rms, each.multiples.max, each.multiples.floored) for each in found), strict=True)
    # Adding zero times the sum lets a NaN through, which `max` would drop.
    return " / ".join(f"{max(column) + 0 * sum(column):.2f}" for column in columns) or "-"


def _by_setting(points: Iterable[FrontierPoint]) -> dict[tuple[str, int, int], list[FrontierPoint]]:
    groups: dict[tuple[str, int, int], list[FrontierPoint]] = {}
    for each in sorted(points, key=lambda each: (-LAYOUTS[each.layout], each.block_k, each.interval)):
        groups.setdefault((each.layout, each.block_k, each.interval), []).append(each)
    return groups
