"""From finished arms to findings on convergence."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import replace

from fp8gate.conf.schema import Config, ParityConfig
from fp8gate.validation.arms import BASELINE, HELD_OUT, HELD_OUT_LOSS, IN_BF16, Arm
from fp8gate.validation.errors import CannotJudge
from fp8gate.validation.findings import Finding, Status, worst
from fp8gate.validation.pairs import EVALUATIONS, METRIC, Pair, breakdown, probe_findings, require_sound
from fp8gate.validation.rules import parity
from fp8gate.validation.rules.parity import GROSS_GAP_PERCENT
from fp8gate.validation.stage_names import CONVERGENCE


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


def judge_convergence(pairs: Sequence[Pair], settings: ParityConfig) -> list[Finding]:
    """One recipe's findings at one look. No seed is dropped: one that diverged fails the recipe."""
    candidates = [pair.candidate for pair in pairs]
    subject, steps = candidates[0].request.precision, candidates[0].request.steps
    findings = probe_findings(candidates)
    for arm in candidates:
        if (step := breakdown(arm)) is not None:
            message = f"seed {arm.request.seed} diverged or stopped being finite at step {step}; its baseline did not"
            return [Finding(CONVERGENCE, "parity", subject, Status.FAIL, message, limit=settings.margin), *findings]
    hours = device_hours(pairs)
    for check, (metric, name) in EVALUATIONS.items():
        if not pairs[0].has(metric):
            message = f"the {name} was not seen; log it, and name it in engine.metric_in_bf16"
            findings.append(Finding(CONVERGENCE, check, subject, Status.SKIPPED, message, required=False))
            continue
        gaps = [pair.gap(metric) for pair in pairs]
        if len(pairs) == 1:
            finding = _lone_pair(check, subject, f"{name} at step {steps}", gaps[0])
        else:
            estimate = parity.paired(gaps, parity.risk_for(settings.all_looks))
            measured = f"{name} at step {steps} over {len(pairs)} pairs"
            finding = parity.judge_parity(
                estimate, settings.margin, subject=subject, measured=measured, check=check, hours_per_run=hours
            )
        seeds = [arm.request.seed for arm in candidates]
        findings.append(replace(finding, details=finding.details | {"seeds": seeds, "gaps": gaps}))
    return findings


def device_hours(pairs: Sequence[Pair]) -> float:
    """What one pair costs."""
    manifests = [arm.manifest for pair in pairs for arm in (pair.candidate, pair.baseline)]
    return float(sum(each["seconds"] * each.get("devices", 1) for each in manifests) / len(pairs) / 3600)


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


def outlook(findings: Sequence[Finding], settings: ParityConfig) -> str:
    """The noise so far, and what it means for a recipe that is still open."""
    details = next(finding.details for finding in findings if finding.check == "parity")
    opening = f"{findings[0].subject} is open after {len(details['seeds'])} pairs"
    if not math.isfinite(sd := details.get("sd", math.nan)):
        return opening
    looks = [look for look in settings.planned_looks if look > 1]
    odds = parity.odds_of_passing(sd, settings.margin, looks)
    return f"{opening}: at an SD of {sd:.2f}, with no true gap the odds of a pass by {looks[-1]} pairs are {odds:.0%}"


def _lone_pair(check: str, subject: str, measured: str, gap: float) -> Finding:
    gross = not gap <= GROSS_GAP_PERCENT
    why = (
        f"beyond the gross limit of {GROSS_GAP_PERCENT:g}%" if gross else "one pair gives no noise estimate: add seeds"
    )
    status = Status.FAIL if gross else Status.INCONCLUSIVE
    return Finding(CONVERGENCE, check, subject, status, f"{measured}: gap {gap:+.3f}%; {why}", gap, GROSS_GAP_PERCENT)
