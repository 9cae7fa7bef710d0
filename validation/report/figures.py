"""The report's pictures. Each function yields nothing if the flow did not get as far as its data."""

import math
import time
from collections.abc import Iterator, Sequence
from itertools import cycle

import numpy as np

from fp8gate.validation.arms import BASELINE, TRAIN_LOSS, Arm
from fp8gate.validation.findings import Finding, Status
from fp8gate.validation.report.charts import MOST_DOTS, Interval, Line, interval_chart, legend, line_chart
from fp8gate.validation.report.layers import heat_maps, read_layers
from fp8gate.validation.report.markup import Markup, tag
from fp8gate.validation.report.outcome import Outcome, PastFlow, bounds, interval
from fp8gate.validation.rules import parity
from fp8gate.validation.rules.forks import extended

PALETTE = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9")
"""Distinct for colour-blind readers."""
NEUTRAL = "#30363d"
MOST_COMMIT_LABELS = 6


def losses(outcome: Outcome) -> Iterator[Markup]:
    arms = [arm for arm in outcome.arms if TRAIN_LOSS in arm.curves]
    if not arms:
        return
    colours = _colours(outcome)
    yield _note("The first seed is bold and the others are faint. A cross marks a loss that is not finite.")
    yield legend({name: colour for name, colour in colours.items() if any(_is(arm, name) for arm in arms)})
    for steps in sorted({arm.request.steps for arm in arms}):
        alike = [arm for arm in arms if arm.request.steps == steps]
        baselines = {arm.request.seed: arm.curves[TRAIN_LOSS] for arm in alike if _is(arm, BASELINE)}
        levels, gaps = [], []
        for arm in reversed(alike):
            curve, colour = arm.curves[TRAIN_LOSS], colours.get(arm.request.precision, NEUTRAL)
            faint = arm.request.seed != alike[0].request.seed
            levels.append(Line(curve.steps, curve.values, colour, faint))
            if not _is(arm, BASELINE) and (baseline := baselines.get(arm.request.seed)):
                shared, own, other = np.intersect1d(curve.steps, baseline.steps, return_indices=True)
                gaps.append(Line(shared, parity.gap(curve.values[own], baseline.values[other]), colour, faint))
        charts = [line_chart(f"Training loss, {steps:,} steps", levels, "step")]
        charts += [line_chart("Gap to the same seed in BF16, %", gaps, "step", level=0)] if gaps else []
        yield tag("div", *charts, class_="pair")


def gaps(outcome: Outcome) -> Iterator[Markup]:
    if not outcome.gaps:
        return
    margin = outcome.facts.margin or 0.0
    rows = [_row(each, f"{each.subject}, {each.check}", "+.3f", "%", each.status) for each in outcome.gaps]
    yield _note(
        "Held-out loss against BF16, in percent; positive is worse. A bar joins the 99% bounds, and must end left of "
        "the margin to pass. Small dots are seeds. A check named in_bf16 evaluates the same weights in BF16."
    )
    yield interval_chart("loss gap", rows, margin, f"margin, {margin:g}%", origin=0)
    if forked := [each for each in outcome.gaps if each.check == "parity" and "fork_gaps" in each.details]:
        yield _note(
            "A fork leaves its seed's BF16 run at that step, and ends in FP8. Faint lines are seeds, and dots their "
            "means. The hollow dot is the mean of the whole runs. The dashed lines are the line through the last two "
            "forks and the parabola through all three: at their left end, both must be surely under the margin. "
            "The whole runs must be surely under a ceiling of at most twice the margin."
        )
        colours = _colours(outcome)
        yield tag("div", *(_forks(each, colours.get(each.subject, NEUTRAL)) for each in forked), class_="pair")


def _forks(finding: Finding, colour: str) -> Markup:
    start, *steps = finding.details["fork_steps"]
    gaps, whole = (np.array(finding.details[key], dtype=float) for key in ("fork_gaps", "whole_gaps"))
    means, across = gaps.mean(axis=0), np.linspace(start, steps[-1], MOST_DOTS + 1)
    lines = [Line(steps, row, colour, faint=True) for row in gaps]
    for first in (0, 1):
        curve = [float(extended(steps[first:], means[first:], step)) for step in across]
        lines.append(Line(across, curve, colour, dashed=True))
    notes = [f"{mean:+.3f}% from step {step}" for step, mean in zip(steps, means, strict=True)]
    lines.append(Line(steps, means, colour, notes=notes))
    lines.append(Line([start], [whole.mean()], colour, notes=[f"{whole.mean():+.3f}% in whole runs"], hollow=[True]))
    title = f"{finding.subject}: gap against the fork's step, %"
    return line_chart(title, lines, "steps in BF16", level=finding.limit)


def layers(outcome: Outcome) -> Iterator[Markup]:
    seen = {name: read_layers([arm for arm in outcome.arms if _is(arm, name)]) for name in outcome.recipes}
    if not any(seen.values()):
        return
    yield _note(
        "Error is a GEMM's relative RMS difference from BF16 on the same operands. Saturation and underflow are shares "
        "of a tensor's values. A cell shows the worst over the seeds, and names its layer on hovering. Black is not "
        "finite; white was not probed."
    )
    for name, readings in seen.items():
        if readings:
            yield tag("details", tag("summary", f"{name}, {len(readings.layers)} layers"), heat_maps(readings), open="")


def gemm_errors(outcome: Outcome) -> Iterator[Markup]:
    if not outcome.gemm_errors:
        return
    lines, keys = [], []
    for each, colour in zip(outcome.gemm_errors, cycle(PALETTE)):
        errors = {k: error for k, error in each.errors.items() if error > 0}
        notes = [f"{error:.2g} at K = {k}" for k, error in errors.items()]
        shade = colour if each.users else NEUTRAL
        lines.append(Line(np.log2(list(errors)), np.log10(list(errors.values())), shade, False, not each.users, notes))
        keys += [legend({each.accumulation: shade}), _note(", ".join(each.users) or "for comparison")]
    ticks = {math.log2(k): f"{k:,}" for k in outcome.gemm_errors[0].errors}
    text = "Modelled, not measured: each GEMM's declared accumulation, on standard normal E4M3 operands."
    if outcome.facts.emulated:
        text += " Emulated recipes added in FP32 here, and are shown as Hopper would add them."
    yield _note(text)
    chart = line_chart("Relative RMS error of the sum (modelled)", lines, "K", x_ticks=ticks, powers_of_ten=True)
    yield tag("div", chart, tag("div", *keys), class_="pair")


def speedups(outcome: Outcome) -> Iterator[Markup]:
    rows = []
    for each in outcome.speeds:
        emulated = outcome.is_emulated(each.subject) or bool(each.details.get("emulated"))
        name = each.subject + " (emulated)" * emulated
        rows.append(_row(each, name, ".2f", "x", "emulated" if emulated else each.status))
    if rows:
        text = "Whole training steps, as a multiple of BF16's speed, with 99% bounds."
        text += f" {outcome.timed}" * bool(outcome.timed)
        emulation = " Emulated timings say nothing about FP8 hardware, and never gate."
        yield _note(text + emulation * any(row.status == "emulated" for row in rows))
        yield interval_chart("speed-up", rows, 1.0, "BF16", origin=0)


def trend(outcome: Outcome) -> Iterator[Markup]:
    flows = outcome.trend
    if len(flows) < 2:
        return
    colours = {name: colour for name, colour in _colours(outcome).items() if name != BASELINE}
    every = -(-len(flows) // MOST_COMMIT_LABELS)
    ticks = {float(index): _commit(flows[index]) for index in range(len(flows) - 1, -1, -every)}
    emulated = " (some emulated)" * any(set(flow.emulated) & set(flow.speedups) & set(colours) for flow in flows)
    charts = []
    for title, values, level in (
        ("Loss gap, %, and this flow's margin", [flow.gaps for flow in flows], outcome.facts.margin),
        (f"Speed-up{emulated}", [flow.speedups for flow in flows], 1.0),
    ):
        if lines := [line for name in colours if (line := _history(flows, values, name, colours[name]))]:
            ends = Line([0, len(flows) - 1], [level or 0.0] * 2, "none", faint=True)
            charts.append(line_chart(title, [*lines, ends], "commit", x_ticks=ticks, level=level))
    yield _note(
        f"The last {len(flows)} flows of this profile, oldest first. A hollow point had another model size, length or "
        "hardware; + marks uncommitted changes."
    )
    yield tag("p", *(tag("span", f"{_commit(f)} {f.verdict}", class_=f"chip {f.verdict}") for f in flows))
    yield legend(colours)
    yield tag("div", *charts, class_="pair")


def _history(flows: Sequence[PastFlow], values: Sequence[dict[str, float]], name: str, colour: str) -> Line | None:
    if not (held := [index for index, each in enumerate(values) if name in each]):
        return None
    notes = [
        f"{name}{' (emulated)' * (name in flows[i].emulated)}: {values[i][name]:.3g} at {_commit(flows[i])}, "
        + time.strftime("%Y-%m-%d %H:%M UTC", time.gmtime(flows[i].time))
        for i in held
    ]
    return Line(held, [values[i][name] for i in held], colour, notes=notes, hollow=[not flows[i].alike for i in held])


def _commit(flow: PastFlow) -> str:
    return (flow.commit or "none")[:7] + "+" * flow.dirty


def _row(finding: Finding, name: str, style: str, unit: str, status: Status | str) -> Interval:
    seeds = [each for each in finding.details.get("gaps", ()) if each is not None]
    figures = f"{interval(finding, style, unit)} {status}"
    return Interval(name, finding.value or 0.0, *bounds(finding), figures, status, seeds)


def _colours(outcome: Outcome) -> dict[str, str]:
    return {BASELINE: NEUTRAL} | dict(zip(outcome.recipes, cycle(PALETTE)))


def _is(arm: Arm, precision: str) -> bool:
    return arm.request.precision == precision


def _note(text: str) -> Markup:
    return tag("p", text, class_="note")
