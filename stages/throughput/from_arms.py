"""The speed of another trainer, from the arms that it has run anyway."""

import statistics
from collections.abc import Sequence
from dataclasses import replace

from fp8gate.validation.arms import Arm
from fp8gate.validation.findings import Finding, Status
from fp8gate.validation.pairs import Pair
from fp8gate.validation.rules.speed import judge_speed, log_speedup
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
    ratio = log_speedup([seconds(pair.baseline) for pair in pairs], own)
    emulated = any(pair.candidate.manifest.get("emulated") for pair in pairs)
    speed = judge_speed(subject, ratio, {"step_seconds": statistics.median(own)}, emulated, least, None)
    how = "by the median step" if by_step else "by the whole command's time, start-up and evaluation included"
    how += "; arms ran side by side, so each needs devices of its own for this to hold" * side_by_side
    return replace(speed, message=f"{speed.message}; timed {how}")
