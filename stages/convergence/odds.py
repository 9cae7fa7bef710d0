"""What a few pairs say of a workload: the odds of a pass, what one costs, and whether damage would be noticed."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import ArrayLike

from fp8gate.conf.schema import ParityConfig
from fp8gate.stages.convergence.judging import device_hours, forked_gaps, in_percent, judge_convergence
from fp8gate.validation.curve import Floats
from fp8gate.validation.findings import Finding, Status, failed, first_worst
from fp8gate.validation.pairs import EVALUATIONS, Pair
from fp8gate.validation.rules import parity

STAGE = "calibration"
GOOD_ODDS = 0.9
SD_CONFIDENCE = 0.9
"""One-sided. An SD from five pairs is so rough that the true one may be twice as large."""
MOST_PAIRS = 1000
COUNTS = np.arange(2, MOST_PAIRS + 1)


def judge_odds(pairs: Sequence[Pair], settings: ParityConfig, forks: Sequence[Pair] = ()) -> list[Finding]:
    """A pass needs every estimate to pass, so the odds are those of the one that stands worst."""
    subject, margin = pairs[0].candidate.request.precision, settings.margin
    looks = [look for look in settings.planned_looks if look > 1]
    estimates, of_whole_runs, doubted = [], [], False
    for metric in (name for name, _ in EVALUATIONS.values() if pairs[0].has(name)):
        if forks:
            forked = forked_gaps(pairs, forks, metric, parity.RISK_PER_LOOK)
            of_whole_runs.append(parity.paired(forked.whole))
            estimates += [parity.paired(forked.on_line), parity.paired(forked.on_parabola)]
            estimates += of_whole_runs[-1:] * forked.noisy
            # A mean over the margin would keep the forks from passing, so then a weaker sign is enough.
            risk = 1 - GOOD_ODDS if of_whole_runs[-1].mean >= margin else parity.RISK_PER_LOOK
            doubted |= replace(forked.unseen, risk=risk).lower > 0
        else:
            estimates.append(parity.paired([each.gap(metric) for each in pairs]))
    # Whole runs are the measure of the gap once they contradict the forks.
    noise = max(of_whole_runs if doubted else estimates, key=lambda each: each.upper)
    whole = None if doubted else max(of_whole_runs, key=lambda each: each.sd, default=None)
    sd, largest_sd, gap = noise.sd, _largest_sd(noise), max(noise.mean, 0.0)

    def odds(gap: float, sd_of: Callable[[parity.Estimate], float] = lambda each: each.sd) -> float:
        whole_sd = sd_of(whole) if whole else None
        return parity.odds_of_passing(sd_of(noise), margin, looks, gap, whole_sd) if looks else 0.0

    chance, hours = odds(gap), device_hours([*pairs, *forks])
    chances = {"no_gap": odds(0), "largest_sd": odds(gap, _largest_sd)}
    measured = f"over {len(pairs)} pairs the gap is {noise}, with an SD of {sd:.3f} (at most {largest_sd:.3f})"
    measured += f", by forks; the whole runs' SD is {whole.sd:.3f}" if whole else ""
    measured += ", by whole runs, which end above the forks" * doubted
    outlook = (
        f"at a margin of {margin:g}% and up to {settings.planned_looks[-1]} pairs, a healthy candidate passes "
        f"{in_percent(chances['no_gap'])} of the time with no true gap, {in_percent(chance)} with the gap measured, "
        f"and {in_percent(chances['largest_sd'])} if the SD is also at its largest"
    )
    risk = parity.risk_for(settings.all_looks)
    if whole:
        needed = forked_seeds_for_good_odds(sd, whole.sd, margin, gap, risk)
    else:
        needed = pairs_for_good_odds(sd, margin - gap, risk)
    if needed is None:
        why = "is at the margin or past it" if gap >= margin else "is too near the margin for this noise"
        cost = f"no number of pairs up to {MOST_PAIRS} gives {GOOD_ODDS:.0%} odds: the gap {why}"
    else:
        cost = f"{needed} pairs give {GOOD_ODDS:.0%} odds, and take {needed * hours:.2g} device-hours"
    enough = Status.PASS if chance >= GOOD_ODDS else Status.WARN
    return [
        Finding(STAGE, "noise", subject, Status.PASS, measured, sd, details={"gap": noise.mean, "largest": largest_sd}),
        Finding(STAGE, "odds", subject, enough, outlook, chance, GOOD_ODDS, details=chances),
        Finding(
            STAGE,
            "cost",
            subject,
            Status.PASS if needed else Status.WARN,
            cost,
            needed,
            details={"hours_per_pair": hours},
        ),
    ]


def pairs_for_good_odds(sd: float, room: float, risk: float) -> int | None:
    """The fewest pairs at which one look passes with `GOOD_ODDS`, if the true gap is `room` under the margin."""
    return _fewest(_odds_by_count(sd, room, risk))


def forked_seeds_for_good_odds(sd: float, whole_sd: float, margin: float, gap: float, risk: float) -> int | None:
    """Likewise for forks whose estimate has this `sd`, while the whole runs must be under their ceiling."""
    rooms = [parity.ceiling(margin, count) - gap for count in COUNTS.tolist()]
    # At a risk of a half, the bound is the mean, which must be under the margin itself.
    whole = np.minimum(_odds_by_count(whole_sd, rooms, risk), _odds_by_count(whole_sd, margin - gap, 0.5))
    return _fewest(_odds_by_count(sd, margin - gap, risk) * whole)


def _odds_by_count(sd: float, room: ArrayLike, risk: float) -> Floats:
    from scipy import stats

    shift = np.clip(np.divide(room, max(sd, 1e-12)) * np.sqrt(COUNTS), 0, 1e4)
    return np.asarray(stats.nct.sf(stats.t.ppf(1 - risk, COUNTS - 1), COUNTS - 1, shift))


def _fewest(odds: Floats) -> int | None:
    return next(iter(COUNTS[odds >= GOOD_ODDS].tolist()), None)


def judge_control(pairs: Sequence[Pair], settings: ParityConfig) -> list[Finding]:
    """The candidates of `pairs` are degraded. A flow must reject them; the loss alone may be too blunt to."""
    subject, found = pairs[0].candidate.request.precision, judge_convergence(pairs, settings)
    by_loss = first_worst(each for each in found if each.check in EVALUATIONS and each.required)
    probes = [each for each in found if each.check not in EVALUATIONS]
    if failed(probes):
        status, message = Status.PASS, f"the probes reject the degraded control: {first_worst(probes).message}"
    elif by_loss.status is Status.FAIL:
        status, message = Status.PASS, "the loss rejects the degraded control, but the probes do not"
    else:
        status, message = Status.FAIL, "the degraded control is not rejected, so a pass on this workload means little"
    how = {Status.FAIL: "rejects it", Status.INCONCLUSIVE: "would not pass it at this look"}.get(
        by_loss.status, "would pass it"
    )
    sharp = Status.PASS if by_loss.status is Status.FAIL else Status.WARN
    return [
        Finding(STAGE, "control", subject, status, message.partition(". Replay it")[0]),
        Finding(
            STAGE,
            "control_loss",
            subject,
            sharp,
            f"the loss alone {how}: {by_loss.message}",
            by_loss.value,
            settings.margin,
        ),
    ]


def _largest_sd(estimate: parity.Estimate) -> float:
    from scipy.special import chdtri

    return estimate.sd * math.sqrt(estimate.freedom / float(chdtri(estimate.freedom, SD_CONFIDENCE)))
