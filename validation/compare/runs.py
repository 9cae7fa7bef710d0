"""The parity and stability verdict on runs that exist only as logs."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import compress

import numpy as np

from fp8gate.validation.compare import choose_series, lengths, lone_run, parity
from fp8gate.validation.compare.choose_series import Series
from fp8gate.validation.curve import Curve
from fp8gate.validation.errors import CannotJudge
from fp8gate.validation.findings import Finding, Status, failed
from fp8gate.validation.logs import Log
from fp8gate.validation.rules import stability
from fp8gate.validation.stage_names import CONVERGENCE

SUBJECT = "candidate"


@dataclass(frozen=True, eq=False)
class Comparison:
    """If the runs are paired, the two lists are in the same order."""

    candidates: list[Log]
    baselines: list[Log]
    judged: Series
    """The candidates' curves, then the baselines'."""
    axis: str
    paired: bool
    margin: float
    findings: list[Finding]

    @property
    def step(self) -> int | None:
        """The last step that all runs share."""
        return int(self.judged.steps[-1]) if len(self.judged.steps) else None


def compare(
    candidates: Sequence[Log],
    baselines: Sequence[Log],
    *,
    margin: float,
    metric: str | None = None,
    paired: bool = False,
    until: int | None = None,
) -> Comparison:
    """`paired` pairs the runs in order; without it, they are paired if both sides log the same distinct seeds."""
    candidates, baselines = ([log.revealed() for log in side] for side in (candidates, baselines))
    baselines, paired = _pair(candidates, baselines, in_order=paired)
    logs, count = [*candidates, *baselines], len(candidates)
    if until is not None:
        logs = [_until(log, until) for log in logs]
    choice = choose_series.choose(logs, metric)
    judged, watched = choice.judged, [choice.judged, *choice.others]
    axis = logs[0].axes[judged.whole[0].metric]
    _refuse_broken_baseline(logs[count:], [each.whole[count:] for each in watched])

    used = [curve for each in watched for curve in each.whole]
    findings = lone_run.reading_findings(logs, used, SUBJECT, blocked=Status.INCONCLUSIVE)
    findings += _repeated_seeds(candidates, baselines)
    if choice.caveat:
        findings.append(lone_run.fallback_finding(choice.caveat, judged.label, SUBJECT))
    if until is not None:
        message = f"only what was logged up to {axis} {until} is compared, as asked"
        findings.append(Finding("logs", "until", SUBJECT, Status.WARN, message))
    if diverged := _divergence(candidates, [each.whole[:count] for each in watched], metric):
        message = f"no parity: {len(diverged)} of {count} candidate runs diverged, and no seed is dropped"
        findings += [*diverged, Finding(CONVERGENCE, "parity", SUBJECT, Status.FAIL, message, limit=margin)]
        return Comparison(logs[:count], logs[count:], judged, axis, paired, margin, findings)

    _refuse_unaligned(logs, judged)
    choose_series.refuse_repeats(logs, choice)
    findings += lengths.judge(logs, judged, SUBJECT)
    # A series that is not named like a loss must itself show that it falls.
    findings.append(_progress(watched if judged.whole[0].metric in logs[0].losses else [judged], count, margin))
    for each in watched:
        # Another loss cannot give a pass, but a held-out or a later one may still show a failure.
        if each is judged or (len(each.steps) > 1 and (each.held_out or each.steps[-1] > judged.steps[-1])):
            finding = parity.judge(each, count, paired=paired, margin=margin, subject=SUBJECT, axis=axis)
            findings += [finding] if each is judged or failed([finding]) else []
    findings += _ending(logs, judged, count, paired=paired, margin=margin)
    findings += lone_run.merge(f for each in watched for f in _stability(each, count, paired=paired, margin=margin))
    return Comparison(logs[:count], logs[count:], judged, axis, paired, margin, findings)


def _pair(candidates: Sequence[Log], baselines: Sequence[Log], *, in_order: bool) -> tuple[Sequence[Log], bool]:
    if not candidates or not baselines:
        raise CannotJudge("each side needs at least one run")
    if in_order and len(candidates) != len(baselines):
        raise CannotJudge(f"{len(candidates)} candidate runs cannot be paired with {len(baselines)} baseline runs")
    by_seed = {log.seed: log for log in baselines}
    seeds = [log.seed for log in candidates]
    if None not in by_seed and len(by_seed) == len(baselines) == len(seeds) and set(seeds) == set(by_seed):
        return [by_seed[seed] for seed in seeds], True
    return baselines, in_order


def _until(log: Log, last: int) -> Log:
    curves = {
        name: Curve(name, curve.steps[curve.steps <= last], curve.values[curve.steps <= last])
        for name, curve in log.curves.items()
        if curve.steps[0] <= last
    }
    if not curves and not log.damaged:
        raise CannotJudge(f"{log.name} has no value up to {last}; raise --until")
    losses = {name: held for name, held in log.losses.items() if name in curves or name in log.damaged}
    reached = bool(log.curves) and not lengths.stops_before(list(log.curves.values()), last)
    return replace(log, curves=curves, losses=losses, finished=log.finished or reached)


def _refuse_broken_baseline(logs: Sequence[Log], watched: Sequence[Sequence[Curve]]) -> None:
    for index, log in enumerate(logs):
        for curve in [*(curves[index] for curves in watched), *lone_run.non_finite_losses(log)]:
            if (step := stability.divergence(curve)) is not None:
                raise CannotJudge(
                    f"the baseline is broken: {curve.metric} of {log.name} diverges or is not finite at step {step}; "
                    "only a loss that falls can be judged, and --until ends the comparison earlier"
                )


def _divergence(logs: Sequence[Log], watched: Sequence[Sequence[Curve]], metric: str | None) -> list[Finding]:
    """The first diverged loss of each candidate run, even in a series or at a step that the others lack."""
    findings = []
    for index, log in enumerate(logs):
        curves = [*(curves[index] for curves in watched), *lone_run.non_finite_losses(log)]
        if metric is None:
            metrics = {curve.metric for curve in curves}
            curves += [curve for curve in (log.held_out(), log.training()) if curve and curve.metric not in metrics]
        if diverged := next((curve for curve in curves if stability.divergence(curve) is not None), None):
            finding = next(each for each in stability.check_run(diverged, SUBJECT) if each.check == "divergence")
            findings.append(replace(finding, message=f"{log.name}: {finding.message}"))
    return findings


def _refuse_unaligned(logs: Sequence[Log], judged: Series) -> None:
    started = len(judged.steps) > 1 or (len(judged.steps) == 1 and judged.steps[0] > 1)
    if not started:
        ranges = {
            f"{curve.steps[0]} to {curve.steps[-1]} in {len(curve.steps)} points": log.name
            for log, curve in zip(logs, judged.whole, strict=True)
        }
        examples = "; ".join(f"{name} has {steps}" for steps, name in list(ranges.items())[: lone_run.RUNS_NAMED])
        raise CannotJudge(f"the runs share no step of {judged.label} after the start: {examples}")


def _repeated_seeds(*sides: Sequence[Log]) -> list[Finding]:
    for side in sides:
        seeds = [log.seed for log in side if log.seed is not None]
        if len(set(seeds)) < len(seeds):
            message = "runs of one side share a seed, so their spread may understate the noise over seeds"
            return [Finding("logs", "seeds", SUBJECT, Status.WARN, message)]
    return []


def _ending(logs: Sequence[Log], judged: Series, count: int, *, paired: bool, margin: float) -> list[Finding]:
    """A failure of the runs that go on to the end, which a shorter one would hide. They cannot give a pass."""
    whole = lengths.longest(judged)
    if paired:
        whole = [one and other for one, other in zip(whole[:count], whole[count:], strict=True)] * 2
    # Runs that stop at a target are long because they are bad.
    if all(whole) or not (any(whole[:count]) and any(whole[count:])) or any(log.at_target for log in logs):
        return []
    series = choose_series.gather(list(compress(logs, whole)), list(compress(judged.whole, whole)))
    if series is None or series.steps[-1] <= judged.steps[-1]:
        return []
    axis = logs[0].axes[judged.whole[0].metric]
    finding = parity.judge(series, sum(whole[:count]), paired=paired, margin=margin, subject=SUBJECT, axis=axis)
    return [replace(finding, message=f"without the short runs, {finding.message}")] if failed([finding]) else []


def _progress(witnesses: Sequence[Series], count: int, margin: float) -> Finding:
    """If the baseline gains less than the margin, a candidate that learns nothing at all would pass."""
    watched = next((each for each in witnesses if len(each.steps) > 1), witnesses[0])
    falls = []
    for curve in watched.whole[count:]:
        values = curve.values[curve.steps <= watched.steps[-1]]
        size = max(1, len(values) // parity.TRAINING_TAIL_PARTS)
        start, end = float(np.mean(values[:size])), float(np.mean(values[-size:]))
        falls.append(100 * (start - end) / abs(start) if start else 0.0)
    message = f"the baseline's {watched.label} falls by {min(falls):.3g}%"
    status = Status.PASS
    if not min(falls) > margin:
        status = Status.INCONCLUSIVE
        message += f", not more than the margin of {margin:g}%; parity needs a loss that falls, so train for longer"
    return Finding(CONVERGENCE, "progress", SUBJECT, status, message, min(falls), margin)


def _stability(watched: Series, count: int, *, paired: bool, margin: float) -> list[Finding]:
    candidates, baselines = watched.shared[:count], watched.shared[count:]
    findings = []
    if len(watched.steps) and paired:
        pairs = list(zip(candidates, baselines, strict=True))
        findings = stability.check_pairs(pairs, subject=SUBJECT, margin=margin)
    elif len(watched.steps):
        findings = stability.check_groups(candidates, baselines, subject=SUBJECT, margin=margin)
    if any(len(curve.steps) > len(watched.steps) for curve in watched.whole[:count]):
        # A spike may lie between or after the shared steps.
        findings += stability.check_alone(watched.whole[:count], watched.whole[count:], subject=SUBJECT)
    return findings
