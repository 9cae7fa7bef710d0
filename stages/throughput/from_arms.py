"""The speed of another trainer, from the arms that it has run anyway."""

import math
import statistics
from collections.abc import Sequence

from fp8gate.validation.arms import Arm
from fp8gate.validation.findings import Finding, Status
from fp8gate.validation.pairs import Pair
from fp8gate.validation.rules import parity
from fp8gate.validation.stage_names import THROUGHPUT


def judge_arm_speed(pairs: Sequence[Pair], least: float | None, *, side_by_side: bool) -> Finding:
    """Paired by seed. The arms did not take turns step by step, so a change in the machine's load counts as noise."""
    subject = pairs[0].candidate.request.precision
    if len(pairs) < 2:
        return Finding(THROUGHPUT, "speed", subject, Status.INCONCLUSIVE, "one pair gives no interval: add seeds")
    by_step = all(arm.manifest.get("step_seconds") for pair in pairs for arm in (pair.candidate, pair.baseline))

    def seconds(arm: Arm) -> float:
        return (by_step and arm.manifest["step_seconds"]) or arm.manifest["seconds"] / arm.request.steps

    own = [seconds(pair.candidate) for pair in pairs]
    ratio = parity.paired(parity.gap([seconds(pair.baseline) for pair in pairs], own))
    speedup, lower, upper = (math.exp(each / 100) for each in (ratio.mean, ratio.lower, ratio.upper))
    step = statistics.median(own)
    how = "by the median step" if by_step else "by the whole command's time, start-up and evaluation included"
    message = f"{speedup:.2f} times BF16's speed [{lower:.2f}, {upper:.2f}] {how}; {1000 * step:.1f} ms a step"
    emulated = any(pair.candidate.manifest.get("emulated") for pair in pairs)
    if emulated:
        status, least, message = Status.WARN, None, f"{message}; emulated, so this says nothing about FP8 hardware"
    elif least is not None:
        status = Status.PASS if lower >= least else Status.FAIL if upper < least else Status.INCONCLUSIVE
        message += f"; the least allowed is {least:g}"
    else:
        status, message = (Status.PASS, message) if lower > 1 else (Status.WARN, f"{message}; not shown to be faster")
    message += "; arms ran side by side, so each needs devices of its own for this to hold" * side_by_side
    details = {"step_seconds": step, "lower": lower, "upper": upper, "emulated": emulated}
    return Finding(THROUGHPUT, "speed", subject, status, message, speedup, least, details=details)
