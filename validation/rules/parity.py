"""Does the candidate end as well as the baseline? Gaps and margins are in percent of the baseline's loss."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from fp8gate.validation.curve import Floats
from fp8gate.validation.findings import Finding, Status
from fp8gate.validation.stage_names import CONVERGENCE

RISK_PER_LOOK = 0.01
"""One-sided. Over three looks, a gap equal to the margin passes at most 3% of the time."""
PLANNED_LOOKS = 3
GROSS_GAP_PERCENT = 3.0
"""Fails with too few runs for a bound. Three times the widest spread over seeds measured on small models."""
MOST_SEEDS = 10_000
"""A gap that this many seeds would not settle is called too close to the margin."""


def gap(candidate: ArrayLike, baseline: ArrayLike) -> Floats:
    """100 ln(candidate / baseline): positive when the candidate's loss is higher."""
    with np.errstate(divide="ignore", invalid="ignore"):
        return np.asarray(100 * (np.log(candidate) - np.log(baseline)), dtype=np.float64)


def risk_for(looks: int) -> float:
    """The risk of each look, such that extra looks add nothing to the total."""
    return RISK_PER_LOOK * min(1, PLANNED_LOOKS / looks)


def _t_quantile(freedom: ArrayLike, risk: float) -> Floats:
    from scipy.special import stdtrit

    return np.asarray(stdtrit(freedom, 1 - risk), dtype=np.float64)


@dataclass(frozen=True)
class Estimate:
    """A mean with one-sided t bounds. `runs` counts pairs, or the smaller side."""

    mean: float
    standard_error: float
    freedom: float
    runs: int
    risk: float = RISK_PER_LOOK

    @property
    def reach(self) -> float:
        return float(_t_quantile(self.freedom, self.risk)) * self.standard_error

    @property
    def lower(self) -> float:
        return self.mean - self.reach

    @property
    def upper(self) -> float:
        return self.mean + self.reach

    @property
    def sd(self) -> float:
        return self.standard_error * math.sqrt(self.runs)

    def against(self, margin: float) -> Status:
        """Pass if surely under the margin, fail if surely over it. NaN is neither."""
        if self.upper < margin:
            return Status.PASS
        return Status.FAIL if self.lower > margin else Status.INCONCLUSIVE

    def __str__(self) -> str:
        return f"{self.mean:+.3f}% [{self.lower:+.3f}, {self.upper:+.3f}]"


def paired(gaps: ArrayLike, risk: float = RISK_PER_LOOK) -> Estimate:
    """From one gap per seed."""
    values = np.asarray(gaps, dtype=np.float64)
    if len(values) < 2:
        raise ValueError("a paired estimate needs at least two pairs")
    error = float(values.std(ddof=1)) / math.sqrt(len(values))
    return Estimate(float(values.mean()), error, len(values) - 1, len(values), risk)


def unpaired(candidate: ArrayLike, baseline: ArrayLike, risk: float = RISK_PER_LOOK) -> Estimate:
    """Welch's estimate of the difference in means. For losses, pass `gap(losses, 1)` of each side."""
    sides = [np.asarray(side, dtype=np.float64) for side in (candidate, baseline)]
    if min(map(len, sides)) < 2:
        raise ValueError("an unpaired estimate needs at least two runs a side")
    difference = float(sides[0].mean() - sides[1].mean())
    return welch(difference, [float(side.var(ddof=1)) for side in sides], list(map(len, sides)), risk)


def welch(
    difference: float, variances: Sequence[float], counts: Sequence[float], risk: float = RISK_PER_LOOK
) -> Estimate:
    """Welch's estimate of a difference between two means, from each side's sample variance and number of runs."""
    of_means = [variance / count for variance, count in zip(variances, counts, strict=True)]
    spread = sum(variance**2 / (count - 1) for variance, count in zip(of_means, counts, strict=True))
    runs = int(min(counts))
    freedom = sum(of_means) ** 2 / spread if spread else runs - 1
    return Estimate(difference, math.sqrt(sum(of_means)), freedom, runs, risk)


def runs_to_settle(estimate: Estimate, margin: float) -> int | None:
    """How many runs in all would put the interval on one side of the margin, if mean and SD hold."""
    counts = np.arange(estimate.runs + 1, MOST_SEEDS)
    freedom = (counts - 1) * estimate.freedom / (estimate.runs - 1)
    enough = _t_quantile(freedom, estimate.risk) * estimate.sd / np.sqrt(counts) < abs(margin - estimate.mean)
    return int(counts[enough][0]) if enough.any() else None


def odds_of_passing(sd: float, margin: float, looks: Sequence[int], true_gap: float = 0.0) -> float:
    """The chance that a candidate passes at one of the looks, by simulation with normal noise."""
    gaps = np.random.default_rng(0).normal(true_gap, sd, (4000, max(looks)))
    passed, open_ = np.zeros(len(gaps), dtype=bool), np.ones(len(gaps), dtype=bool)
    for count in looks:
        seen = gaps[:, :count]
        reach = _t_quantile(count - 1, risk_for(len(looks))) * seen.std(axis=1, ddof=1) / math.sqrt(count)
        passed |= open_ & (seen.mean(axis=1) + reach < margin)
        open_ &= ~passed & (seen.mean(axis=1) - reach <= margin)
    return float(passed.mean())


def judge_parity(
    estimate: Estimate,
    margin: float,
    *,
    subject: str,
    measured: str,
    check: str = "parity",
    hours_per_run: float | None = None,
) -> Finding:
    """`measured` names the loss and the runs, as in "held-out loss at step 500 over 5 pairs"."""
    status = estimate.against(margin)
    message = f"{measured}: gap {estimate}, margin {margin:g}%"
    details: dict[str, float | None] = {
        "lower": estimate.lower,
        "upper": estimate.upper,
        "sd": estimate.sd,
        "runs": estimate.runs,
    }
    if status is Status.FAIL:
        message += "; the candidate is worse by more than the margin"
    elif status is Status.INCONCLUSIVE:
        needed = details["runs_to_settle"] = runs_to_settle(estimate, margin)
        if needed is None:
            message += "; the gap is too close to the margin for more seeds to settle it"
        else:
            message += f"; at an SD of {estimate.sd:.2f}, about {needed} seeds in all would settle it"
            if hours_per_run is not None:
                message += f" ({(needed - estimate.runs) * hours_per_run:.2g} more device-hours)"
    elif estimate.mean < -margin:
        status = Status.WARN
        message += "; the candidate is better by more than the margin, so check that the arms differ in precision only"
    return Finding(CONVERGENCE, check, subject, status, message, estimate.mean, margin, details=details)
