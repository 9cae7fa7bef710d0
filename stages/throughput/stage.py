"""Stage 4: is a training step faster in FP8 than in BF16?"""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from fp8gate.conf.schema import Config
from fp8gate.stages.paired_training import first_seeds, pair_requests, train_pairs
from fp8gate.stages.protocol import Job, Stage, Work, conforming
from fp8gate.stages.throughput.equal_quality import judge_equal_quality
from fp8gate.stages.throughput.from_arms import judge_arm_speed
from fp8gate.validation.arms import Request
from fp8gate.validation.findings import Finding
from fp8gate.validation.stage_names import THROUGHPUT

if TYPE_CHECKING:
    from fp8gate.stages.training.engines.local import LocalEngine


class Throughput(Stage):
    def expected(self, work: Work) -> Sequence[Request | Job]:
        config = work.config
        if config.engine.built_in_loop:
            return [_job(config, config.recipes)]
        return pair_requests(config.recipes, first_seeds(config), config.train.steps)

    def judge(self, work: Work, earlier: Sequence[Finding]) -> list[Finding]:
        speeds = self._time(work, earlier)
        return speeds + (judge_equal_quality(work, earlier, speeds) if work.config.throughput.equal_quality else [])

    def _time(self, work: Work, earlier: Sequence[Finding]) -> list[Finding]:
        config = work.config
        if not (recipes := conforming(config, earlier)):
            return []
        if config.engine.built_in_loop:
            return work.run([_job(config, recipes)], THROUGHPUT).get(THROUGHPUT, [])
        paired = train_pairs(work, recipes, first_seeds(config), config.train.steps)
        least, crowded = config.throughput.least_speedup, config.workers != 1
        return [judge_arm_speed(pairs, least, side_by_side=crowded) for pairs in paired.values()]


STAGE = Throughput()


def _job(config: Config, recipes: Sequence[str]) -> Job:
    """One for all recipes, so that nothing else runs while they are timed."""
    steps = config.throughput.rounds * config.throughput.steps * (1 + len(recipes))
    return Job(name=THROUGHPUT, function=_measure, arguments=(tuple(recipes),), recipes=tuple(recipes), steps=steps)


def _measure(engine: "LocalEngine", advance: object, recipes: Sequence[str]) -> list[Finding]:
    from fp8gate.stages.throughput.measure import measure_speed

    return engine.run(measure_speed, lambda step, metrics: None, recipes)
