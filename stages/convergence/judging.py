"""From finished arms to findings on convergence."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from fp8gate.conf.schema import Config, ParityConfig
from fp8gate.validation.arms import BASELINE, HELD_OUT, HELD_OUT_LOSS, IN_BF16, Arm
from fp8gate.validation.errors import CannotJudge
from fp8gate.validation.findings import Finding, Status, worst
from fp8gate.validation.pairs import EVALUATIONS, METRIC, Pair, breakdown, origin_of, probe_findings, require_sound
from fp8gate.validation.rules import parity
from fp8gate.validation.rules.forks import USE_WHOLE, ForkedGaps, judge_forks
from fp8gate.validation.rules.parity import GROSS_GAP_PERCENT
from fp8gate.validation.stage_names import CONVERGENCE

RESUMED_SHARE = 0.1
"""Of the margin: by how much resuming alone may move the loss. With deterministic kernels it does not move it."""


def judge_baseline(arms: Sequence[Arm], settings: ParityConfig) -> list[Finding]:
    """Raises `CannotJudge` if there is nothing sound to compare with."""
    for arm in arms:
        require_sound(arm)
    starts = [float(arm.manifest.get("first_loss", arm.curves[HELD_OUT_LOSS].values[0])) for arm in arms]
    progress = min(100 * (1 - arm.final(HELD_OUT_LOSS) / start) for arm, start in zip(arms, starts, strict=True))
    enough = progress >= settings.least_progress
    message = f"the baseline's held-out loss fell by {progress:.1f}% (at least {settings.least_progress:g}% needed)"
    message += "" if enough else "; parity means nothing before the model learns, so raise train.steps"
    status = Status.PASS if enough else Status.INCONCLUSIVE
    learned = Finding(CONVERGENCE, "progress", BASELINE, status, message, progress, settings.least_progress)
    return [learned, *probe_findings(arms)]


def judge_resumed(resumed: Pair, settings: ParityConfig) -> Finding:
    """The candidate is a fork that stayed in BF16. What moves its loss would move every other fork's too."""
    sound = breakdown(resumed.candidate) is None
    gap, limit = resumed.gap(HELD_OUT_LOSS) if sound else math.nan, RESUMED_SHARE * settings.margin
    message = f"resumed in BF16 after step {resumed.candidate.request.fork}, a baseline ends {gap:+.3f}% from itself"
    message += f" (limit {limit:g}% either way)"
    if abs(gap) <= limit:
        return Finding(CONVERGENCE, "forking", BASELINE, Status.PASS, message, gap, limit)
    message += f"; save the optimiser, the schedule and the place in the data too, or use {USE_WHOLE}"
    return Finding(CONVERGENCE, "forking", BASELINE, Status.INCONCLUSIVE, message, gap, limit)


def resumes_exactly(findings: Sequence[Finding]) -> bool:
    """From the baseline's findings: whether a fork's gap is due to its precision alone."""
    return all(each.status is Status.PASS for each in findings if each.check == "forking")


def judge_convergence(
    pairs: Sequence[Pair], settings: ParityConfig, forks: Sequence[Pair] = (), *, resumes: bool = True
) -> list[Finding]:
    """One recipe's findings at one look. No seed is dropped: one that diverged fails the recipe.

    `pairs` are whole runs. With `forks`, they are those of the first seeds only. Unless the baseline `resumes` to
    its own end, the forks' losses say nothing about FP8, and only their probes count.
    """
    findings = probe_findings(pair.candidate for pair in (*pairs, *forks))
    forks = forks if resumes else ()
    candidates = [pair.candidate for pair in (*pairs, *forks)]
    subject, steps = candidates[0].request.precision, candidates[0].request.steps
    for arm in candidates:
        if (step := breakdown(arm)) is not None:
            message = f"{origin_of(arm)} diverged or stopped being finite at step {step}; its baseline did not"
            return [Finding(CONVERGENCE, "parity", subject, Status.FAIL, message, limit=settings.margin), *findings]
    seeds = list(dict.fromkeys(arm.request.seed for arm in candidates))
    hours, risk = device_hours([*pairs, *forks]), parity.risk_for(settings.all_looks)
    for check, (metric, name) in EVALUATIONS.items():
        if not pairs[0].has(metric):
            message = f"the {name} was not seen; log it, and name it in engine.metric_in_bf16"
            findings.append(Finding(CONVERGENCE, check, subject, Status.SKIPPED, message, required=False))
            continue
        gaps, measured = [pair.gap(metric) for pair in pairs], f"{name} at step {steps}"
        shared: dict[str, Any] = {"subject": subject, "check": check, "hours_per_run": hours}
        if forks:
            measured += f", from the forks of {len(seeds)} seeds"
            finding = judge_forks(forked_gaps(pairs, forks, metric, risk), settings.margin, measured=measured, **shared)
        elif len(pairs) == 1:
            finding = _lone_pair(check, subject, measured, gaps[0])
        else:
            measured += f" over {len(pairs)} pairs"
            finding = parity.judge_parity(parity.paired(gaps, risk), settings.margin, measured=measured, **shared)
        findings.append(replace(finding, details={"seeds": seeds, "gaps": gaps} | finding.details))
    return findings


def forked_gaps(pairs: Sequence[Pair], forks: Sequence[Pair], metric: str, risk: float) -> ForkedGaps:
    gaps = {(pair.candidate.request.seed, pair.candidate.request.fork): pair.gap(metric) for pair in forks}
    seeds = dict.fromkeys(pair.candidate.request.seed for pair in (*pairs, *forks))
    steps = sorted({step for _, step in gaps})
    return ForkedGaps(
        start=pairs[0].candidate.manifest["bf16_steps"],
        steps=steps,
        gaps=np.array([[gaps[seed, step] for step in steps] for seed in seeds]),
        whole=np.array([pair.gap(metric) for pair in pairs]),
        risk=risk,
    )


def device_hours(pairs: Sequence[Pair]) -> float:
    """What one seed of these pairs costs."""
    arms = {arm for pair in pairs for arm in (pair.candidate, pair.baseline)}
    return sum(arm.device_hours for arm in arms) / len({arm.request.seed for arm in arms})


def judge_metrics(pairs: Sequence[Pair], config: Config) -> list[Finding]:
    """The user's own evaluations, under the rule for the loss but in their own units."""
    subject, findings = pairs[0].candidate.request.precision, []
    if any(breakdown(pair.candidate) is not None for pair in pairs):
        return []
    for (name, metric), suffix in itertools.product(config.metrics.items(), ("", IN_BF16)):
        key, sign = HELD_OUT + name + suffix, -1 if metric.direction == "higher" else 1
        if not all(math.isfinite(pair.baseline.final(key)) for pair in pairs):
            raise CannotJudge(f"the baseline's {name} is not finite")
        losses = [sign * (pair.candidate.final(key) - pair.baseline.final(key)) for pair in pairs]
        mean, details = sum(losses) / len(losses), {}
        status, bounds = Status.INCONCLUSIVE if math.isfinite(mean) else Status.FAIL, ""
        if len(pairs) > 1 and math.isfinite(mean):
            estimate = parity.paired(losses, parity.risk_for(config.parity.all_looks))
            status, bounds = estimate.against(metric.margin), f" [{estimate.lower:+.4g}, {estimate.upper:+.4g}]"
            details = {"lower": estimate.lower, "upper": estimate.upper, "sd": estimate.sd, "runs": estimate.runs}
        measured = f"{name}{' of the same weights in BF16' if suffix else ''} over {len(pairs)} pairs"
        message = f"{measured}: worse than the baseline by {mean:+.4g}{bounds}, margin {metric.margin:g}"
        check = METRIC + name + suffix
        findings.append(Finding(CONVERGENCE, check, subject, status, message, mean, metric.margin, details=details))
    return findings


def needs_more_seeds(findings: Sequence[Finding]) -> bool:
    of_parity = (finding for finding in findings if finding.check in EVALUATIONS or finding.check.startswith(METRIC))
    return worst(findings) is not Status.FAIL and worst(of_parity) is Status.INCONCLUSIVE


def needs_whole_runs(findings: Sequence[Finding]) -> bool:
    """Under forks: the whole runs cast doubt on them, or one of the user's metrics, which they judge, is open."""
    still_open = (each for each in findings if each.status is Status.INCONCLUSIVE)
    return any(each.details.get("doubt") or each.check.startswith(METRIC) for each in still_open)


def outlook(findings: Sequence[Finding], settings: ParityConfig) -> str:
    """The odds of a recipe that is still open, from the gap and the noise measured so far."""
    measured = [each for each in findings if each.check in EVALUATIONS and "seeds" in each.details]
    count, last = len(measured[0].details["seeds"]), settings.planned_looks[-1]
    opening = f"{findings[0].subject} is open after {count} seeds"
    if doubt := next((each.details["doubt"] for each in measured if each.details.get("doubt")), None):
        return f"{opening}: {doubt}"
    still_open = [each for each in measured if each.status is Status.INCONCLUSIVE]
    if not (still_open and count > 1):
        return opening
    risk = parity.risk_for(settings.all_looks)
    series = (each.details.get(key) for each in still_open for key in ("gaps", "gaps_on_parabola"))
    estimate = max((parity.paired(gaps, risk) for gaps in series if gaps), key=lambda each: each.upper)
    of_whole_runs = (parity.paired(gaps, risk) for each in measured if (gaps := each.details.get("whole_gaps")))
    whole = max(of_whole_runs, key=lambda each: each.upper, default=None)
    odds = in_percent(parity.odds_from_here(estimate, settings.margin, settings.planned_looks, whole))
    return f"{opening}: at a gap of {estimate}, the odds of a pass by {last} seeds are {odds}"


def in_percent(odds: float) -> str:
    """A simulation cannot show certainty."""
    return "over 99%" if odds > 0.99 else "under 1%" if odds < 0.01 else f"{odds:.0%}"


def _lone_pair(check: str, subject: str, measured: str, gap: float) -> Finding:
    gross = not gap <= GROSS_GAP_PERCENT
    why = (
        f"beyond the gross limit of {GROSS_GAP_PERCENT:g}%" if gross else "one pair gives no noise estimate: add seeds"
    )
    status = Status.FAIL if gross else Status.INCONCLUSIVE
    return Finding(CONVERGENCE, check, subject, status, f"{measured}: gap {gap:+.3f}%; {why}", gap, GROSS_GAP_PERCENT)
