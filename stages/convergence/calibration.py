"""What `fp8gate calibrate` trains and judges. Its arms are kept like any others, but are no evidence about a tree."""

from collections.abc import Sequence

from fp8gate.conf.schema import Config
from fp8gate.stages.convergence.judging import judge_baseline, judge_convergence
from fp8gate.stages.convergence.odds import STAGE, judge_control, judge_odds
from fp8gate.stages.paired_training import pair_requests, train_pairs
from fp8gate.stages.protocol import Work
from fp8gate.validation.arms import CONTROL, Request
from fp8gate.validation.findings import Finding, Status
from fp8gate.validation.pairs import EVALUATIONS, Pair
from fp8gate.validation.rules.pairing import judge_arms

FIRST_SEED = 1_000_000
"""Far from a flow's seeds, so that what is learnt here does not choose the verdict there."""


CONTROL_PAIRS = 3


def seeds_for(count: int) -> range:
    return range(FIRST_SEED, FIRST_SEED + count)


def expected(config: Config, count: int) -> list[Request]:
    return pair_requests(config.recipes, seeds_for(count), config.train.steps) + _controls(config, count)


def calibrate(work: Work, count: int) -> list[Finding]:
    """`count` pairs for each recipe, and a degraded control for the first."""
    config = work.config
    paired = train_pairs(work, config.recipes, seeds_for(count), config.train.steps)
    if not paired:
        return []
    baselines = [pair.baseline for pair in next(iter(paired.values()))]
    findings = [each for each in judge_baseline(baselines, config.parity) if each.status is not Status.PASS]
    findings += [each for pairs in paired.values() for each in _judge_healthy(pairs, config)]
    if not baselines[0].manifest.get("attached", True):
        message = "no control was run: it is degraded through fp8gate.attach, which the trainer does not call"
        return [*findings, Finding(STAGE, "control", config.recipes[0], Status.SKIPPED, message)]
    controls = _controls(config, count)
    work.train(controls, f"training {len(controls)} x {config.train.steps} steps of {config.recipes[0]}, degraded")
    if all(request in work.arms for request in controls):
        findings += judge_control(list(map(Pair, (work.arms[each] for each in controls), baselines)), config.parity)
    return findings


def _controls(config: Config, count: int) -> list[Request]:
    return [Request(config.recipes[0], seed, config.train.steps, CONTROL) for seed in seeds_for(count)[:CONTROL_PAIRS]]


def _judge_healthy(pairs: Sequence[Pair], config: Config) -> list[Finding]:
    """A candidate that is broken gives no odds for a healthy one."""
    found = judge_convergence(pairs, config.parity) + judge_arms(pairs)
    measured_gap = [each for each in found if each.check in EVALUATIONS and "gaps" in each.details]
    broken = [each for each in found if each.status in (Status.FAIL, Status.INCONCLUSIVE) and each not in measured_gap]
    return broken or judge_odds(pairs, config.parity)
