"""What a few pairs say of a workload: the odds of a pass, what one costs, and whether damage would be noticed."""

import math
from collections.abc import Sequence

from fp8gate.conf.schema import ParityConfig
from fp8gate.stages.convergence.judging import device_hours, forked_gaps, in_percent, judge_convergence
from fp8gate.validation.findings import Finding, Status, failed, first_worst
from fp8gate.validation.pairs import EVALUATIONS, Pair
from fp8gate.validation.rules import parity

STAGE = "calibration"
GOOD_ODDS = 0.9
SD_CONFIDENCE = 0.9
"""One-sided. An SD from five pairs is so rough that the true one may be twice as large."""
MOST_PAIRS = 1000


def judge_odds(pairs: Sequence[Pair], settings: ParityConfig, forks: Sequence[Pair] = ()) -> list[Finding]:
    """A pass needs every estimate to pass, so the odds are those of the one that stands worst."""
    subject, margin = pairs[0].candidate.request.precision, settings.margin
    looks = [look for look in settings.planned_looks if look > 1]
    estimates, under_ceiling = [], []
    for metric in (name for name, _ in EVALUATIONS.values() if pairs[0].has(name)):
        if forks:
            forked = forked_gaps(pairs, forks, metric, parity.RISK_PER_LOOK)
            estimates += [parity.paired(forked.on_line), parity.paired(forked.on_parabola)]
            estimates += [parity.paired(forked.whole)] * forked.noisy
            under_ceiling.append(parity.paired(forked.whole))
        else:
            estimates.append(parity.paired([each.gap(metric) for each in pairs]))
    noise = max(estimates, key=lambda each: each.upper)
    sd, largest_sd, gap = noise.sd, _largest_sd(noise), max(noise.mean, 0.0)

    def odds(sd: float, gap: float) -> float:
        if not looks:
            return 0.0
        of_whole_runs = [parity.odds_of_passing(each.sd, margin, looks, gap, slack=margin) for each in under_ceiling]
        return min([parity.odds_of_passing(sd, margin, looks, gap), *of_whole_runs])

    chance, hours = odds(sd, gap), device_hours([*pairs, *forks])
    measured = f"over {len(pairs)} pairs the gap is {noise}, with an SD of {sd:.3f} (at most {largest_sd:.3f})"
    measured += ", by forks" * bool(forks)
    outlook = (
        f"at a margin of {margin:g}% and up to {settings.planned_looks[-1]} pairs, a healthy candidate passes "
        f"{in_percent(odds(sd, 0))} of the time with no true gap, {in_percent(chance)} with the gap measured, "
        f"and {in_percent(odds(largest_sd, gap))} if the SD is also at its largest"
    )
    risk = parity.risk_for(settings.all_looks)
    if under_ceiling:
        needed = forked_seeds_for_good_odds(sd, max(each.sd for each in under_ceiling), margin, gap, risk)
    else:
        needed = pairs_for_good_odds(sd, margin - gap, risk)
    if needed is None:
        cost = f"no number of pairs up to {MOST_PAIRS} gives {GOOD_ODDS:.0%} odds: the gap is at the margin or past it"
    else:
        cost = f"{needed} pairs give {GOOD_ODDS:.0%} odds, and take {needed * hours:.2g} device-hours"
    enough = Status.PASS if chance >= GOOD_ODDS else Status.WARN
    chances = {"no_gap": odds(sd, 0), "largest_sd": odds(largest_sd, gap)}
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


def forked_seeds_for_good_odds(sd: float, whole_sd: float, margin: float, gap: float, risk: float) -> int | None:
    """The forks, whose estimate has this `sd`, must be under the margin, and the whole runs under their ceiling."""
    forks = pairs_for_good_odds(sd, margin - gap, risk)
    whole = pairs_for_good_odds(whole_sd, margin - gap, risk, slack=margin)
    return max(forks, whole) if forks and whole else None


def pairs_for_good_odds(sd: float, room: float, risk: float, slack: float = 0.0) -> int | None:
    """The fewest pairs at which one look passes with `GOOD_ODDS`, if the true gap is `room` under the margin."""
    import numpy as np
    from scipy import stats

    if not room > 0:
        return None
    counts = np.arange(2, MOST_PAIRS + 1)
    rooms = np.array([parity.ceiling(room, slack, count) for count in counts.tolist()])
    shift = np.minimum(rooms / max(sd, 1e-12) * np.sqrt(counts), 1e4)
    enough = stats.nct.sf(stats.t.ppf(1 - risk, counts - 1), counts - 1, shift) >= GOOD_ODDS
    return int(counts[enough][0]) if enough.any() else None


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
