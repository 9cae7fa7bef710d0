"""Stage 3: does FP8 stay as stable as BF16, in the short runs, in a long one and under stress?"""

from collections.abc import Sequence
from dataclasses import replace

from fp8gate.stages.paired_training import first_seeds, pair_requests, train_pairs, trained_pairs
from fp8gate.stages.protocol import Stage, Work, conforming, not_failed
from fp8gate.stages.stability.judging import judge_long_run, judge_stability
from fp8gate.stages.stability.stress import judge_ladder, judge_warmup
from fp8gate.validation.arms import BASELINE, LADDER, LONG, NO_WARMUP, Request
from fp8gate.validation.findings import Finding, Status, failed
from fp8gate.validation.pairs import Pair, probe_findings, require_sound
from fp8gate.validation.rules.pairing import judge_arms
from fp8gate.validation.stage_names import CONVERGENCE


class Stability(Stage):
    def expected(self, work: Work) -> Sequence[Request]:
        config, ladder = work.config, work.config.stability.ladder
        recipes, seeds = config.recipes, first_seeds(config)
        requests = pair_requests(recipes, seeds, config.train.steps)
        if config.stability.long_steps:
            requests += pair_requests(recipes, seeds[:1], config.stability.long_steps, LONG)
        if ladder.rungs:
            requests += pair_requests(recipes, seeds, ladder.rungs * ladder.steps, LADDER)
        if config.stability.compare_warmup:
            requests += [Request(name, seed, config.train.steps, NO_WARMUP) for name in recipes for seed in seeds]
        return requests

    def judge(self, work: Work, earlier: Sequence[Finding]) -> list[Finding]:
        """A recipe that has failed is spared the costlier runs."""
        recipes = conforming(work.config, earlier)
        findings = _short_runs(work, recipes)
        for runs in (_long_run, _stress):
            findings += runs(work, not_failed(recipes, [*earlier, *findings]))
        return findings


STAGE = Stability()


def _short_runs(work: Work, recipes: Sequence[str]) -> list[Finding]:
    """The pairs of the parity check, at each look that was taken. A failure at one look stands."""
    config, parity = work.config, work.config.parity
    train_pairs(work, recipes, first_seeds(config), config.train.steps)
    latest: dict[str, list[Finding]] = {}
    for look in parity.planned_looks:
        standing = [name for name in recipes if not failed(latest.get(name, ()))]
        with work.noting_errors(BASELINE):
            for recipe, pairs in trained_pairs(work, standing, parity.planned_seeds[:look], config.train.steps).items():
                for pair in pairs:
                    require_sound(pair.baseline)
                latest[recipe] = judge_stability(pairs, parity.margin)
                if CONVERGENCE not in config.stages:
                    # What the probes found wrong counts whichever stage trained the arm.
                    latest[BASELINE] = _failures(probe_findings(pair.baseline for pair in pairs))
                    latest[recipe] += _failures(probe_findings(pair.candidate for pair in pairs) + judge_arms(pairs))
    return [finding for found in latest.values() for finding in found]


def _failures(findings: Sequence[Finding]) -> list[Finding]:
    return [each for each in findings if each.status is Status.FAIL]


def _long_run(work: Work, recipes: Sequence[str]) -> list[Finding]:
    config, findings = work.config, []
    if config.stability.long_steps:
        paired = train_pairs(work, recipes, config.parity.planned_seeds[:1], config.stability.long_steps, LONG)
        with work.noting_errors(BASELINE):
            for (pair,) in paired.values():
                findings += judge_long_run(pair, config.parity.margin)
    return findings


def _stress(work: Work, recipes: Sequence[str]) -> list[Finding]:
    """The stress ladder and the warm-up comparison, on the seeds of the first look."""
    config, ladder, seeds, findings = work.config, work.config.stability.ladder, first_seeds(work.config), []
    if ladder.rungs:
        paired = train_pairs(work, recipes, seeds, ladder.rungs * ladder.steps, LADDER)
        findings += [judge_ladder(pairs, config) for pairs in paired.values()]
    if recipes and config.stability.compare_warmup:
        usual = {name: [Request(name, seed, config.train.steps) for seed in seeds] for name in recipes}
        cold = {one: replace(one, variant=NO_WARMUP) for each in usual.values() for one in each}
        work.train(cold.values(), f"training {len(seeds)} x {config.train.steps} steps without a BF16 warm-up")
        for requests in usual.values():
            if all(one in work.arms and cold[one] in work.arms for one in requests):
                findings.append(judge_warmup([Pair(work.arms[cold[one]], work.arms[one]) for one in requests]))
    return findings
