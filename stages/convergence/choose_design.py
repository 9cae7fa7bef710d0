"""From a calibration's forks: where a workload's noise ends, and which design decides soonest."""

import operator
from collections.abc import Sequence
from dataclasses import dataclass, replace

from fp8gate.conf.schema import USUAL_FORKS, Config
from fp8gate.stages.convergence import design
from fp8gate.stages.convergence.judging import device_hours, forked_gaps
from fp8gate.stages.convergence.odds import GOOD_ODDS, STAGE, forked_seeds_for_good_odds, pairs_for_good_odds
from fp8gate.validation.arms import HELD_OUT_LOSS
from fp8gate.validation.findings import Finding, Status
from fp8gate.validation.pairs import Pair
from fp8gate.validation.rules import parity
from fp8gate.validation.rules.forks import USE_WHOLE

FORKS_TO_TRY = (USUAL_FORKS, (0.2, 0.3, 0.6), (0.3, 0.45, 0.6))
QUIET_SHARE = 0.25
"""Of the whole runs' SD. A parabola about doubles a fork's SD, so only a fork this quiet clearly pays."""


@dataclass(frozen=True)
class DesignOption:
    settings: list[str]
    seeds: int | None
    """That give good odds; None if no number does."""
    hours: float
    late: bool = False
    """Whether a fork comes after its usual place."""


def forked_configs(config: Config) -> list[Config]:
    """With the configured forks and with each of `FORKS_TO_TRY`, as far as the set-up can take them."""
    tried = dict.fromkeys((config.parity.forks, *FORKS_TO_TRY))
    configs = (replace(config, parity=replace(config.parity, design="forks", forks=forks)) for forks in tried)
    return [each for each in configs if design.uses_forks(each)]


def judge_designs(pairs: Sequence[Pair], forks: Sequence[Pair], config: Config) -> list[Finding]:
    """Of one recipe. `forks` are those of all `forked_configs`, for the seeds of `pairs`."""
    subject, margin = pairs[0].candidate.request.precision, config.parity.margin
    risk, by_step = parity.risk_for(config.parity.all_looks), dict[int, list[Pair]]()
    for pair in sorted(forks, key=lambda each: each.candidate.request.fork):
        by_step.setdefault(pair.candidate.request.fork, []).append(pair)
    whole = parity.paired([pair.gap(HELD_OUT_LOSS) for pair in pairs], risk)
    estimates = {step: parity.paired([pair.gap(HELD_OUT_LOSS) for pair in own]) for step, own in by_step.items()}
    options, gaps = [], []
    for each in sorted(forked_configs(config), key=lambda each: each.parity.forks):
        own = [pair for step in design.fork_steps(each) for pair in by_step[step]]
        forked = forked_gaps(pairs, own, HELD_OUT_LOSS, risk)
        if not (forked.unseen.lower > 0 or forked.bend.lower > 0 or forked.noisy):
            gaps.append(forked.estimate(forked.on_line))
            settings = ["parity.design=forks", f"parity.forks=[{','.join(map(str, each.parity.forks))}]"]
            late = any(map(operator.gt, each.parity.forks, USUAL_FORKS))
            options.append((settings, forked.estimate(forked.on_parabola).sd, device_hours([*pairs, *own]), late))
    # One gap for all designs, or the luck of a noisy one would choose among them.
    gap = max(min([whole, *gaps], key=lambda each: each.sd).mean, 0.0)
    priced = [_priced([USE_WHOLE], pairs_for_good_odds(whole.sd, margin - gap, risk), device_hours(pairs), config)]
    for settings, sd, hours, late in options:
        option = _priced(settings, forked_seeds_for_good_odds(sd, whole.sd, margin, gap, risk), hours, config)
        # Later forks see less, so they are offered only if they save seeds.
        if option.seeds and all(option.seeds < (earlier.seeds or 0) for earlier in priced[1:]):
            priced.append(replace(option, late=late))
    return [_noise_end(subject, whole, estimates, config), _best(subject, priced, config)]


def _priced(settings: list[str], seeds: int | None, hours_per_seed: float, config: Config) -> DesignOption:
    seeds = seeds and max(seeds, config.parity.planned_looks[0])
    return DesignOption(settings, seeds, (seeds or 0) * hours_per_seed)


def _noise_end(subject: str, whole: parity.Estimate, forks: dict[int, parity.Estimate], config: Config) -> Finding:
    noisy = [step for step, each in forks.items() if not each.sd <= QUIET_SHARE * whole.sd]
    quiet = next((step for step in forks if step > max(noisy, default=0)), None)
    figures = ", ".join(f"{each.sd:.3f} from step {step}" for step, each in forks.items())
    ending = f"the noise ends by step {quiet} of {config.train.steps}" if quiet else "no fork is four times quieter"
    message = f"{ending}: the gap's SD is {whole.sd:.3f} in whole runs, and {figures}"
    details = {"steps": list(forks), "sds": [each.sd for each in forks.values()]}
    details["gaps"] = [each.mean for each in forks.values()]
    return Finding(STAGE, "noise_end", subject, Status.PASS, message, quiet, details=details)


def _best(subject: str, options: Sequence[DesignOption], config: Config) -> Finding:
    if not (able := sorted((each for each in options if each.seeds), key=lambda each: each.hours)):
        return Finding(STAGE, "design", subject, Status.WARN, "no design gives good odds at this margin")
    best, whole = able[0], options[0]
    message = f"{' '.join(best.settings)} decides soonest: {best.seeds} seeds and {best.hours:.2g} device-hours give "
    message += f"{GOOD_ODDS:.0%} odds"
    if best is not whole and whole.seeds:
        message += f", where whole runs need {whole.seeds} and {whole.hours:.2g}"
    if best.late:
        message += "; later forks see less early harm, so the gate's policy must allow them in latest_forks"
    details = {"settings": best.settings, "seeds": best.seeds, "hours": best.hours}
    return Finding(STAGE, "design", subject, Status.PASS, message, details=details)
