"""Is a recipe's step faster than BF16's, and is it slower than it was at an earlier commit?"""

import math
import statistics
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

from fp8gate.validation.findings import Finding, Status
from fp8gate.validation.rules.parity import Estimate, gap, paired, welch
from fp8gate.validation.stage_names import THROUGHPUT

UNKNOWN = ("unknown", "the profile missed kernels, or another process on the GPU disturbed it")
"""The cause of a shortfall in speed, where none was found."""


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
        change = 100 * math.log(self.mean_seconds / earlier.mean_seconds)
        return welch(change, (self.sd**2, earlier.sd**2), (self.rounds, earlier.rounds))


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


def log_speedup(in_bf16: Sequence[float], own: Sequence[float]) -> Estimate:
    """100 ln(speed-up), from seconds that are paired by round or by seed."""
    return paired(gap(in_bf16, own))


def step_key(timed: str) -> float:
    """Stands for a description of what was timed among MLflow's metrics, which are numbers."""
    return float(zlib.crc32(timed.encode()))


def judge_speed(
    subject: str,
    log_ratio: Estimate,
    rates: dict[str, float],
    emulated: bool,
    least: float | None,
    cause: tuple[str, str] | None = UNKNOWN,
) -> Finding:
    """`log_ratio` is what `log_speedup` gives, and `cause` what `explain` gives, or None if none was looked for."""
    speedup, lower, upper = (math.exp(each / 100) for each in (log_ratio.mean, log_ratio.lower, log_ratio.upper))
    message = f"{speedup:.2f} times BF16's speed [{lower:.2f}, {upper:.2f}]; {describe_rates(rates)}"
    details: dict[str, object] = {**rates, "lower": lower, "upper": upper, "emulated": emulated}
    if emulated:
        message += "; emulated, so this says nothing about FP8 hardware"
        return Finding(THROUGHPUT, "speed", subject, Status.WARN, message, speedup, details=details)
    if least is not None:
        status = Status.PASS if lower >= least else Status.FAIL if upper < least else Status.INCONCLUSIVE
        message += f"; the least allowed is {least:g}"
    else:
        status = Status.PASS if lower > 1 else Status.WARN
    if cause is None:
        message += "" if lower > 1 else "; not shown to be faster"
    elif status is not Status.PASS or not lower > 1:
        why = "; cannot tell why" if cause == UNKNOWN else f", mainly through {cause[0]}"
        message += f"; {'held back' if lower > 1 else 'not faster'}{why}: {cause[1]}"
    details |= {"cause": cause[0]} if cause and cause != UNKNOWN else {}
    return Finding(THROUGHPUT, "speed", subject, status, message, speedup, least, details=details)


def describe_rates(rates: dict[str, float]) -> str:
    step = f"{1000 * rates['step_seconds']:.1f} ms a step"
    if "tokens_per_second" not in rates:
        return step
    return f"{rates['tokens_per_second']:,.0f} tokens/s, {step}, peak {rates['peak_bytes'] / 2**20:,.0f} MiB"
