"""Is a recipe's step slower than it was at an earlier commit? Slow-downs are in percent of the earlier time."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

from fp8gate.validation.findings import Finding, Status
from fp8gate.validation.rules.parity import Estimate
from fp8gate.validation.stage_names import THROUGHPUT


@dataclass(frozen=True)
class Timing:
    """A contender's rounds in one flow. The fields are among the details of its `speed` finding."""

    mean_seconds: float
    """Geometric."""
    sd: float
    """Of 100 ln(seconds)."""
    rounds: float

    @classmethod
    def of(cls, seconds: Sequence[float]) -> Self:
        spread = statistics.stdev(100 * math.log(each) for each in seconds)
        return cls(statistics.geometric_mean(seconds), spread, float(len(seconds)))

    def since(self, earlier: Self) -> Estimate:
        """Welch's estimate of 100 ln(this time / the earlier one)."""
        sides = (self, earlier)
        variances = [each.sd**2 / each.rounds for each in sides]
        spread = sum(variance**2 / (each.rounds - 1) for variance, each in zip(variances, sides, strict=True))
        rounds = int(min(self.rounds, earlier.rounds))
        freedom = sum(variances) ** 2 / spread if spread else rounds - 1
        change = 100 * math.log(self.mean_seconds / earlier.mean_seconds)
        return Estimate(change, math.sqrt(sum(variances)), freedom, rounds)


def judge_slowdown(
    subject: str, own: Estimate, in_bf16: Estimate | None, most: float, *, source: str, emulated: bool
) -> Finding:
    """`own` and `in_bf16` come from `Timing.since`, and `source` names the earlier flow."""
    slower, lower, upper = (_percent(each) for each in (own.mean, own.lower, own.upper))
    status = own.against(100 * math.log1p(most / 100))
    message = f"a step takes {slower:+.1f}% [{lower:+.1f}, {upper:+.1f}] against {source}"
    if emulated:
        message += "; emulated, so this says nothing about FP8 hardware"
        return Finding(THROUGHPUT, "slowdown", subject, Status.WARN, message, slower)
    message += f"; the most allowed is {most:g}%"
    if status is Status.INCONCLUSIVE:
        message += "; more throughput.rounds may settle it"
    elif status is Status.FAIL:
        if in_bf16:
            where = "the machine or shared code" if in_bf16.mean > own.mean / 2 else "the FP8 path"
            message += f"; BF16's takes {_percent(in_bf16.mean):+.1f}%, which points to {where}"
        message += "; to accept it, run this commit without throughput.most_slowdown"
    details = {"lower": lower, "upper": upper, "held": float(status is Status.PASS)}
    return Finding(THROUGHPUT, "slowdown", subject, status, message, slower, most, details=details)


def _percent(log_ratio: float) -> float:
    return 100 * math.expm1(min(log_ratio / 100, 100))
