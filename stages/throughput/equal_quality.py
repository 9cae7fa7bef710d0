"""What the gap costs in tokens, from baselines that are trained for longer."""

import math
from collections.abc import Sequence

from fp8gate.conf.schema import Config
from fp8gate.stages.paired_training import first_seeds
from fp8gate.stages.protocol import Work
from fp8gate.validation.arms import BASELINE, HELD_OUT_LOSS, LONGER, Request
from fp8gate.validation.findings import Finding, Status
from fp8gate.validation.pairs import EVALUATIONS, require_sound
from fp8gate.validation.rules.net_speed import NET_SPEED, judge_net_speed, loss_slope
from fp8gate.validation.stage_names import THROUGHPUT

LENGTH_RATIO = 1.5
"""The extra tokens are trained after the usual length, where the loss falls more slowly than before it."""


def longer_baselines(config: Config) -> list[Request]:
    """Each has a schedule of its own length: a point within a run would count the decay of its rate as progress."""
    steps = math.ceil(LENGTH_RATIO * config.train.steps)
    return [Request(BASELINE, seed, steps, LONGER) for seed in first_seeds(config)]


def judge_equal_quality(work: Work, earlier: Sequence[Finding], speeds: Sequence[Finding]) -> list[Finding]:
    """One finding for each recipe that was timed. `earlier` holds the gaps."""
    found, longer = [], longer_baselines(work.config)
    usual = [Request(BASELINE, each.seed, work.config.train.steps) for each in longer]
    for speed in (each for each in speeds if each.check == "speed" and each.value is not None):
        own = (each for each in earlier if each.subject == speed.subject and each.check in EVALUATIONS)
        gaps = [each for each in own if math.isfinite(each.details.get("upper", math.nan))]
        if not gaps or len(longer) < 2:
            message = "speed at equal quality needs a gap with bounds, and two seeds at the first look"
            found.append(Finding(THROUGHPUT, NET_SPEED, speed.subject, Status.SKIPPED, message, required=False))
            continue
        work.train([*usual, *longer], f"training {len(longer)} x {longer[0].steps} steps of {BASELINE}")
        if all(each in work.arms for each in (*usual, *longer)):
            with work.noting_errors(BASELINE):
                for each in longer:
                    require_sound(work.arms[each])
                short, long = ([work.arms[each].final(HELD_OUT_LOSS) for each in side] for side in (usual, longer))
                slope = loss_slope(short, long, longer[0].steps / usual[0].steps)
                found.append(judge_net_speed(speed, max(gaps, key=lambda each: each.details["upper"]), slope))
    return found
