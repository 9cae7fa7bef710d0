"""Does the candidate end as well as the baseline? Gaps and margins are in percent of the baseline's loss."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from fp8gate.validation.curve import Floats
from fp8gate.validation.findings import Finding, Status
from fp8gate.validation.stage_names import CONVERGENCE

RISK_PER_LOOK = 0.01
"""One-sided. Over three looks, a gap equal to the margin passes at most 3% of the time."""
PLANNED_LOOKS = 3
GROSS_GAP_PERCENT = 3.0
"""Fails with too few runs for a bound. Three times the widest spread over seeds measured on small models."""
MOST_SEEDS = 1000
"""A gap that this many seeds would not settle is called too close to the margin."""
SIMULATIONS = 4000
CEILING_FALLS_AFTER = 16
"""Seeds. More of them tighten the forks' bounds, which under a level ceiling would let more unseen harm pass."""
COLLAPSED_GAP_PERCENT = 100 * math.log(0.5)
"""Half the baseline's loss. No change of precision gains that much, but a leak or a wrong loss can."""
COLLAPSED = "the candidate's loss is under half the baseline's; look for leaked targets, or runs that differ"
MUCH_BETTER = "the candidate is better by more than the margin, so check that the arms differ in precision only"

Bounds = tuple[Floats, Floats]
"""Lower and upper, of each simulation."""
Flags = NDArray[np.bool_]


def gap(candidate: ArrayLike, baseline: ArrayLike) -> Floats:
    """100 ln(candidate / baseline): positive when the candidate's loss is higher."""
    with np.errstate(divide="ignore", invalid="ignore"):
        return np.asarray(100 * (np.log(candidate) - np.log(baseline)), dtype=np.float64)


def risk_for(looks: int) -> float:
    """The risk of each look, such that extra looks add nothing to the total."""
    return RISK_PER_LOOK * min(1, PLANNED_LOOKS / looks)


def ceiling(margin: float, seeds: int) -> float:
    """What the whole runs must surely be under, for a pass on the forks of this many seeds."""
    return margin * (1 + min(1, CEILING_FALLS_AFTER / seeds))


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


def _foreseen(estimate: Estimate, counts: Sequence[int], forks: Estimate | None = None) -> Iterator[Bounds]:
    """Simulated lower and upper bounds at each of these rising counts, as more runs join those already seen.

    Each simulation draws its own true gap and SD from what the runs so far leave possible. For whole runs, the
    true gap is drawn from their `forks`, which know it better.
    """
    random, seen = np.random.default_rng(1 if forks else 0), estimate.runs
    squares = np.full(SIMULATIONS, estimate.sd**2 * (seen - 1))
    sd = np.sqrt(squares / random.chisquare(seen - 1, SIMULATIONS))
    centre, error = (forks.mean, forks.standard_error) if forks else (estimate.mean, sd / math.sqrt(seen))
    truth, mean = random.normal(centre, error, SIMULATIONS), np.full(SIMULATIONS, estimate.mean)
    for count in counts:
        new = count - seen
        step = random.normal(truth, sd / math.sqrt(new)) - mean
        squares = squares + sd**2 * random.gamma((new - 1) / 2, 2, SIMULATIONS) + step**2 * seen * new / count
        mean, seen = mean + step * new / count, count
        reach = _t_quantile(count - 1, estimate.risk) * np.sqrt(squares / (count - 1) / count)
        yield mean - reach, mean + reach


def _outcomes(
    margin: float, counts: Sequence[int], bounds: Iterable[Bounds], of_whole_runs: Iterable[Bounds] | None
) -> Iterator[tuple[Flags, Flags]]:
    """At each count, the simulations that would pass and those that would fail."""
    whole = iter(of_whole_runs or ())
    for count, (lower, upper) in zip(counts, bounds, strict=True):
        passes, fails = upper < margin, lower > margin
        if of_whole_runs is not None:
            lower, upper = next(whole)
            passes &= (upper < ceiling(margin, count)) & ((lower + upper) / 2 < margin)
            fails |= lower > margin
        yield passes, fails


def _outlook(
    estimate: Estimate, margin: float, counts: Sequence[int], whole: Estimate | None
) -> Iterator[tuple[Flags, Flags]]:
    return _outcomes(margin, counts, _foreseen(estimate, counts), _foreseen(whole, counts, estimate) if whole else None)


def runs_to_settle(
    estimate: Estimate, margin: float, whole: Estimate | None = None
) -> tuple[int | None, int | None, int | None]:
    """The runs in all by which the gap is settled with odds of 10%, 50% and 90%. None is over `MOST_SEEDS`.

    Here and below, `whole` is given if the estimate is from forks: those runs must get under their `ceiling` too.
    """
    counts = sorted({round(each) for each in np.geomspace(estimate.runs + 1, max(MOST_SEEDS, estimate.runs + 1))})
    odds = [np.mean(passes | fails) for passes, fails in _outlook(estimate, margin, counts, whole)]
    few, likely, many = (
        next((count for count, chance in zip(counts, odds, strict=True) if chance >= wanted), None)
        for wanted in (0.1, 0.5, 0.9)
    )
    return few, likely, many


def odds_from_here(estimate: Estimate, margin: float, looks: Sequence[int], whole: Estimate | None = None) -> float:
    """The chance that an open gap passes at one of the looks still to come, given what has been measured."""
    return _share_passed(_outlook(estimate, margin, [look for look in looks if look > estimate.runs], whole))


def _share_passed(outcomes: Iterable[tuple[Flags, Flags]]) -> float:
    passed, failed = np.zeros(SIMULATIONS, dtype=bool), np.zeros(SIMULATIONS, dtype=bool)
    for passes, fails in outcomes:
        passed |= ~failed & passes
        failed |= fails
    return float(passed.mean())


def advise(
    estimate: Estimate, margin: float, hours_per_run: float | None, whole: Estimate | None = None
) -> tuple[str, dict[str, Any]]:
    """What more seeds would do for an open gap, in words and as details of its finding."""
    if not math.isfinite(estimate.sd + (whole.sd if whole else 0)):
        return "a gap is not finite", {"runs_to_settle": None}
    few, likely, many = runs_to_settle(estimate, margin, whole)
    details = {"runs_to_settle": likely, "runs_to_settle_range": [few, many]}
    if likely is None:
        return "the gap is too close to the margin for more seeds to settle it", details
    if estimate.mean >= margin and estimate.lower > 0:
        return "the gap is real and its mean is over the margin, so more seeds will most likely fail it", details
    most = f"{many}" if many else f"over {MOST_SEEDS:,}"
    noise = f"{estimate.sd:.2g}" + (f" by forks and {whole.sd:.2g} in whole runs" if whole else "")
    advice = f"at an SD of {noise}, between {few} and {most} seeds in all would settle it, and {likely} have even odds"
    if hours_per_run is not None:
        advice += f" ({(likely - estimate.runs) * hours_per_run:.2g} more device-hours)"
    return advice + ", more likely as a failure" * (estimate.mean >= margin), details


def odds_of_passing(
    sd: float, margin: float, looks: Sequence[int], true_gap: float = 0.0, whole_sd: float | None = None
) -> float:
    """The chance of a pass at one of the looks, by simulation with normal noise. `whole_sd` is for forks."""
    random, risk = np.random.default_rng(0), risk_for(len(looks))

    def bounds(sd: float) -> list[Bounds]:
        gaps, found = random.normal(true_gap, sd, (SIMULATIONS, max(looks))), []
        for count in looks:
            seen = gaps[:, :count]
            reach = _t_quantile(count - 1, risk) * seen.std(axis=1, ddof=1) / math.sqrt(count)
            found.append((seen.mean(axis=1) - reach, seen.mean(axis=1) + reach))
        return found

    return _share_passed(_outcomes(margin, looks, bounds(sd), None if whole_sd is None else bounds(whole_sd)))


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
    details: dict[str, Any] = {
        "lower": estimate.lower,
        "upper": estimate.upper,
        "sd": estimate.sd,
        "runs": estimate.runs,
    }
    if status is Status.FAIL:
        message += "; the candidate is worse by more than the margin"
    elif status is Status.INCONCLUSIVE:
        advice, figures = advise(estimate, margin, hours_per_run)
        message, details = f"{message}; {advice}", details | figures
    else:
        status, doubt = doubt_a_gain(estimate.mean, margin)
        message += f"; {doubt}" if doubt else ""
        details |= {"doubt": doubt} if status is Status.INCONCLUSIVE else {}
    return Finding(CONVERGENCE, check, subject, status, message, estimate.mean, margin, details=details)


def doubt_a_gain(mean: float, margin: float) -> tuple[Status, str | None]:
    """The status of a gap that is surely under the margin, and why it is no plain pass."""
    if mean < COLLAPSED_GAP_PERCENT:
        return Status.INCONCLUSIVE, COLLAPSED
    return (Status.WARN, MUCH_BETTER) if mean < -margin else (Status.PASS, None)
