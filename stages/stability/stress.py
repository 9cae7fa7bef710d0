"""From finished arms to findings on the stress ladder and on the BF16 warm-up."""

import statistics
from collections.abc import Sequence

from fp8gate.conf.schema import Config
from fp8gate.validation.arms import HELD_OUT_LOSS, Arm
from fp8gate.validation.findings import Finding, Status, failed
from fp8gate.validation.pairs import EVALUATIONS, Pair, breakdown, probe_findings
from fp8gate.validation.rules import parity
from fp8gate.validation.rules.detectors import DIVERGENCE_PERCENT
from fp8gate.validation.rules.stability import LEAST_RUNS_TO_BLAME
from fp8gate.validation.stage_names import STABILITY

FAILING_RATIO = 4.0
"""Between the learning rates at which BF16 and FP8 break. Healthy pairs differ by a factor of 2 now and then."""


def breaking_rung(arm: Arm, rungs: int) -> int:
    """Counted from 0: the rung from which the held-out loss never comes back near its lowest. `rungs` if none."""
    losses = arm.curves[HELD_OUT_LOSS].values.tolist()
    lowest, held = losses[0], 0
    for rung, loss in enumerate(losses[1:], 1):
        if loss <= lowest + abs(lowest) * DIVERGENCE_PERCENT / 100:
            lowest, held = min(lowest, loss), rung
    return min(held, rungs)


def judge_ladder(pairs: Sequence[Pair], config: Config) -> Finding:
    ladder, subject = config.stability.ladder, pairs[0].candidate.request.precision
    own = [breaking_rung(pair.candidate, ladder.rungs) for pair in pairs]
    others = [breaking_rung(pair.baseline, ladder.rungs) for pair in pairs]
    ratios = [ladder.factor ** (other - rung) for rung, other in zip(own, others, strict=True)]

    def where(breaks: list[int]) -> str:
        return ", ".join(f"{ladder.factor**rung:.4g}" if rung < ladder.rungs else "none" for rung in breaks)

    seen = f"by seed, FP8 breaks at {where(own)} and BF16 at {where(others)} times the learning rate"
    if min(others) == 0:
        status, outcome = Status.INCONCLUSIVE, "the baseline breaks on the first rung, so lower the learning rate"
    elif min(own + others) == ladder.rungs:
        status, outcome = Status.WARN, "nothing breaks, so the two are not compared; raise stability.ladder.rungs"
    elif min(ratios) >= FAILING_RATIO and len(pairs) >= LEAST_RUNS_TO_BLAME:
        status, outcome = Status.FAIL, f"FP8 breaks at a rate {min(ratios):.3g} times lower than BF16, or more"
    elif statistics.median_low(ratios) > 1:
        status, outcome = Status.WARN, "FP8 breaks before BF16"
    else:
        status, outcome = Status.PASS, "FP8 does not break before BF16"
    details = {"rungs": own, "baseline_rungs": others, "seeds": [pair.candidate.request.seed for pair in pairs]}
    message, ratio = f"stress ladder: {outcome}: {seen}", float(statistics.median_low(ratios))
    return Finding(STABILITY, "ladder", subject, status, message, ratio, FAILING_RATIO, details=details)


def judge_warmup(pairs: Sequence[Pair]) -> Finding:
    """Each pair's candidate ran FP8 from the first step, and its baseline is the usual candidate.

    The run under judgement has its warm-up, so nothing here can fail it.
    """
    subject, steps = pairs[0].baseline.request.precision, pairs[0].baseline.manifest["bf16_steps"]

    def finding(status: Status, outcome: str, value: float | None = None, **details: float) -> Finding:
        message = f"without its {steps} BF16 step{'s' * (steps != 1)}, {outcome}"
        return Finding(STABILITY, "warmup", subject, status, message, value, required=False, details=details)

    if broken := [pair.candidate.request.seed for pair in pairs if breakdown(pair.candidate) is not None]:
        return finding(Status.WARN, f"{len(broken)} of {len(pairs)} seeds diverge: the warm-up is needed")
    if failed(probed := probe_findings(pair.candidate for pair in pairs)):
        return finding(Status.WARN, next(each.message for each in probed if each.status is Status.FAIL))
    gaps = max(([pair.gap(metric) for pair in pairs] for metric, _ in EVALUATIONS.values()), key=sum)
    if len(gaps) == 1:
        return finding(Status.INCONCLUSIVE, f"the held-out loss ends {gaps[0]:+.3f}% away in one pair", gaps[0])
    estimate = parity.paired(gaps)
    worth = "they help" if estimate.lower > 0 else "they hurt" if estimate.upper < 0 else "no effect shows"
    outcome = f"the held-out loss changes by {estimate} over {len(gaps)} pairs: {worth}"
    return finding(Status.PASS, outcome, estimate.mean, lower=estimate.lower, upper=estimate.upper)
