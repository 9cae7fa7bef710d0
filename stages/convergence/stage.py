"""Stage 2: does a BF16 warm-up followed by FP8 end as well as BF16 throughout?"""

from collections.abc import Sequence

from fp8gate.stages.convergence.judging import (
    judge_baseline,
    judge_convergence,
    judge_metrics,
    needs_more_seeds,
    outlook,
)
from fp8gate.stages.paired_training import first_seeds, pair_requests, train_pairs
from fp8gate.stages.protocol import Stage, Work, conforming
from fp8gate.validation.arms import BASELINE, Request
from fp8gate.validation.findings import Finding, Status, worst
from fp8gate.validation.rules.pairing import judge_arms


class Convergence(Stage):
    def expected(self, work: Work) -> Sequence[Request]:
        return pair_requests(work.config.recipes, first_seeds(work.config), work.config.train.steps)

    def judge(self, work: Work, earlier: Sequence[Finding]) -> list[Finding]:
        """Add pairs, look by look, for each recipe whose parity is still open."""
        config, settings = work.config, work.config.parity
        latest: dict[str, list[Finding]] = {}
        undecided = conforming(config, earlier)
        for look in settings.planned_looks:
            paired = train_pairs(work, undecided, settings.planned_seeds[:look], config.train.steps)
            undecided = []
            with work.noting_errors(BASELINE):
                for recipe, pairs in paired.items():
                    latest[BASELINE] = judge_baseline([pair.baseline for pair in pairs], settings)
                    latest[recipe] = (
                        judge_convergence(pairs, settings) + judge_metrics(pairs, config) + judge_arms(pairs)
                    )
                    if worst(latest[BASELINE]) is Status.PASS and needs_more_seeds(latest[recipe]):
                        undecided.append(recipe)
                        work.say(outlook(latest[recipe], settings))
        return [finding for found in latest.values() for finding in found]


STAGE = Convergence()
