"""From finished arms to findings on stability."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from fp8gate.validation.arms import GRADIENT_NORM, TRAIN_LOSS, Arm
from fp8gate.validation.errors import CannotJudge
from fp8gate.validation.findings import Finding, Status
from fp8gate.validation.pairs import EVALUATIONS, Pair, breakdown, probe_findings, require_sound
from fp8gate.validation.rules import early_warnings, parity
from fp8gate.validation.rules.parity import GROSS_GAP_PERCENT
from fp8gate.validation.rules.routing import judge_routing
from fp8gate.validation.rules.stability import DRIFT_WARNING_PERCENT, check_pairs
from fp8gate.validation.stage_names import STABILITY

NORM_RATIO = 2.0
"""Between the arms' median gradient norms over the last fifth, either way. Healthy pairs stay within 1.1."""
RANGE_LIMITS = {"saturation": 0.01, "underflow": 0.2}
"""Shares of one tensor's values. Above them, a cast's range no longer suits the tensor."""


def judge_stability(pairs: Sequence[Pair], margin: float) -> list[Finding]:
    candidates = [pair.candidate for pair in pairs]
    subject = candidates[0].request.precision
    findings = [_range(candidates, subject, kind) for kind in RANGE_LIMITS]
    for arm in candidates:
        if stopped := arm.manifest.get("stopped"):
            onset, message = float(stopped["step"]), f"seed {arm.request.seed} {_stop(arm)}"
            return [
                Finding(STABILITY, "divergence", subject, Status.FAIL, message, onset, details=dict(stopped)),
                *findings,
            ]
        if (step := breakdown(arm)) is not None:
            message = f"seed {arm.request.seed} diverged or stopped being finite at step {step}"
            return [Finding(STABILITY, "divergence", subject, Status.FAIL, message, float(step)), *findings]
    curves = [(pair.candidate.curves[TRAIN_LOSS], pair.baseline.curves[TRAIN_LOSS]) for pair in pairs]
    routing = judge_routing([(pair.candidate, pair.baseline) for pair in pairs], subject)
    return [*check_pairs(curves, subject=subject, margin=margin), _gradient_norm(pairs, subject), *findings, *routing]


def judge_long_run(pair: Pair, margin: float) -> list[Finding]:
    """The same checks on one long pair, with its probes, its early warnings and its final gap."""
    if "stopped" in pair.baseline.manifest:
        raise CannotJudge(f"the baseline ({pair.baseline.request}) {_stop(pair.baseline)}; mend the BF16 run first")
    require_sound(pair.baseline)
    findings = judge_stability([pair], margin) + probe_findings([pair.candidate])
    if breakdown(pair.candidate) is None and "stopped" not in pair.candidate.manifest:
        findings.append(_final_gap(pair, margin))
    findings += _early_warnings(pair)
    length = f"long run of {pair.candidate.request.steps} steps"
    return [
        replace(each, stage=STABILITY, check=f"long_{each.check}", message=f"{length}: {each.message}")
        for each in findings
    ]


def _stop(arm: Arm) -> str:
    stopped = arm.manifest["stopped"]
    checkpoint = f"the last good checkpoint is {stopped['checkpoint']}" if stopped["checkpoint"] else "no checkpoint"
    return f"was stopped: {stopped['reason']}; {checkpoint}; the offending batch is in {stopped['batches']}"


def _early_warnings(pair: Pair) -> list[Finding]:
    """A warning says so if the baseline raises it too: then the model does it, and FP8 only has to bear it."""
    own, other = (
        early_warnings.replay(arm.curves.values(), arm.request.steps) for arm in (pair.candidate, pair.baseline)
    )
    shared = {(early_warnings.RULES[alarm.quantity].check, alarm.layer) for alarm in other.alarms}
    return [
        replace(each, message=f"{each.message} (the baseline shows it too)")
        if each.status is Status.WARN and (each.check, each.details["layer"]) in shared
        else each
        for each in own.findings(pair.candidate.request.precision)
    ]


def _final_gap(pair: Pair, margin: float) -> Finding:
    """One pair cannot show parity, but it can show that the short runs' parity does not last."""
    gap = max(pair.gap(metric) for metric, _ in EVALUATIONS.values() if pair.has(metric))
    message = f"the held-out loss ends {gap:+.3f}% from its baseline's"
    if gap <= margin:
        status = Status.PASS
    elif gap <= DRIFT_WARNING_PERCENT:
        status, message = Status.WARN, f"{message}, above the margin but within one pair's usual noise"
    elif gap <= GROSS_GAP_PERCENT:
        status = Status.INCONCLUSIVE
        message += f"; settle it over seeds with train.steps={pair.candidate.request.steps}"
    else:
        status, message = Status.FAIL, f"{message}, beyond the gross limit of {GROSS_GAP_PERCENT:g}%"
    return Finding(STABILITY, "gap", pair.candidate.request.precision, status, message, gap, margin)


def _gradient_norm(pairs: Sequence[Pair], subject: str) -> Finding:
    def late(arm: Arm) -> float:
        norms = arm.curves[GRADIENT_NORM].values
        return float(np.median(norms[-math.ceil(len(norms) / 5) :]))

    if not all(GRADIENT_NORM in arm.curves for pair in pairs for arm in (pair.candidate, pair.baseline)):
        message = "the trainer logs no gradient norm"
        return Finding(STABILITY, "gradient_norm", subject, Status.SKIPPED, message, required=False)
    for pair in pairs:
        norms = pair.candidate.curves[GRADIENT_NORM]
        if not (finite := np.isfinite(norms.values)).all():
            message = (
                f"seed {pair.candidate.request.seed}: the gradient is not finite at step {norms.steps[~finite][0]}"
            )
            return Finding(STABILITY, "gradient_norm", subject, Status.FAIL, message)
    gaps = parity.gap([late(pair.candidate) for pair in pairs], [late(pair.baseline) for pair in pairs])
    ratio = float(np.exp(np.median(gaps) / 100))
    message = (
        f"over the last fifth, the gradient norm is {ratio:.2f} times the baseline's (limit {NORM_RATIO:g} either way)"
    )
    status = Status.PASS if 1 / NORM_RATIO <= ratio <= NORM_RATIO else Status.WARN
    return Finding(STABILITY, "gradient_norm", subject, status, message, ratio, NORM_RATIO)


def _range(arms: Sequence[Arm], subject: str, kind: str) -> Finding:
    readings = [
        (float(curve.values.max()), name, int(curve.steps[curve.values.argmax()]), arm.request.seed)
        for arm in arms
        for name, curve in arm.curves.items()
        if name.startswith("layers/") and name.endswith(f"/{kind}")
    ]
    if not readings:
        probed = all(arm.manifest.get("attached", True) for arm in arms)
        return Finding(STABILITY, kind, subject, Status.SKIPPED, f"no layer's {kind} was seen", required=probed)
    share, name, step, seed = max(readings)
    _, layer, role, _ = name.rsplit("/", 3)
    limit = RANGE_LIMITS[kind]
    message = (
        f"{kind} is at most {share:.2%}, in the {role} of {layer} at step {step} of seed {seed} (limit {limit:.0%})"
    )
    return Finding(STABILITY, kind, subject, Status.PASS if share <= limit else Status.WARN, message, share, limit)
