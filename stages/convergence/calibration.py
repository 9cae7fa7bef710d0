"""What `fp8gate calibrate` trains and judges. Its arms are kept like any others, but are no evidence about a tree."""

from collections.abc import Sequence

from fp8gate.conf.schema import Config
from fp8gate.stages.convergence import design
from fp8gate.stages.convergence.choose_design import forked_configs, judge_designs
from fp8gate.stages.convergence.judging import judge_baseline, judge_convergence, judge_resumed, resumes_exactly
from fp8gate.stages.convergence.odds import STAGE, judge_control, judge_odds
from fp8gate.stages.paired_training import trained_pairs
from fp8gate.stages.protocol import Work
from fp8gate.validation.arms import BASELINE, CONTROL, Request
from fp8gate.validation.findings import Finding, Status
from fp8gate.validation.pairs import EVALUATIONS, Pair, breakdown
from fp8gate.validation.rules.pairing import judge_arms

FIRST_SEED = 1_000_000
"""Far from a flow's seeds, so that what is learnt here does not choose the verdict there."""
CONTROL_PAIRS = 3


def seeds_for(count: int) -> range:
    return range(FIRST_SEED, FIRST_SEED + count)


def expected(config: Config, count: int) -> list[Request]:
    return [*_healthy(config, count), *_controls(config, count)]


def calibrate(work: Work, count: int) -> list[Finding]:
    """`count` seeds for each recipe. The first also gets forks at several steps, and a degraded control."""
    config, seeds, requests = work.config, seeds_for(count), _healthy(work.config, count)
    names = ", ".join((*config.recipes, BASELINE))
    work.train(requests, f"training {count} x {config.train.steps} steps of {names}")
    paired = trained_pairs(work, config.recipes, seeds, config.train.steps)
    if not paired:
        return []
    baselines = [pair.baseline for pair in next(iter(paired.values()))]
    findings = judge_baseline(baselines, config.parity)
    for request in (each for each in requests if each.fork and each.precision == BASELINE and each in work.arms):
        findings.append(judge_resumed(design.pairs_of(work, [request])[0], config.parity))
    findings = [each for each in findings if each.status is not Status.PASS]
    for recipe, pairs in paired.items():
        own = [each for each in requests if each.fork and each.precision == recipe]
        if all(each in work.arms for each in own):
            findings += _judge_healthy(pairs, design.pairs_of(work, own), config, resumes_exactly(findings))
    if why := design.why_no_forks(config):
        message = f"only whole runs can be judged: {why}"
        findings.append(Finding(STAGE, "design", config.recipes[0], Status.SKIPPED, message, required=False))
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


def _healthy(config: Config, count: int) -> list[Request]:
    seeds = seeds_for(count)
    requests = design.requests_for(config, dict.fromkeys(config.recipes, count), seeds)
    for forked in forked_configs(config):
        requests += design.requests_for(forked, {config.recipes[0]: count}, seeds)
    return list(dict.fromkeys(requests))


def _judge_healthy(pairs: Sequence[Pair], forks: Sequence[Pair], config: Config, resumes: bool) -> list[Finding]:
    """A candidate that is broken gives no odds for a healthy one, and nor do forks from an incomplete state."""
    judged = design.fork_steps(config) if design.uses_forks(config) else []
    own = [pair for pair in forks if pair.candidate.request.fork in judged]
    found = judge_convergence(pairs, config.parity, own, resumes=resumes) + judge_arms(pairs, forks)
    measured_gap = [each for each in found if each.check in EVALUATIONS and "gaps" in each.details]
    broken = [each for each in found if each.status in (Status.FAIL, Status.INCONCLUSIVE) and each not in measured_gap]
    if broken:
        return broken
    if not resumes:
        return judge_odds(pairs, config.parity)
    first = pairs[0].candidate.request.precision == config.recipes[0]
    sound = first and forks and all(breakdown(pair.candidate) is None for pair in forks)
    return judge_odds(pairs, config.parity, own) + (judge_designs(pairs, forks, config) if sound else [])
