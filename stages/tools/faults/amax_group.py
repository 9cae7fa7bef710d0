"""amax reduced over the wrong ranks, in data-parallel training on two CPU ranks."""

from dataclasses import replace
from typing import Any

from torch import distributed

from fp8gate.conf.schema import Config
from fp8gate.stages.training.arm import Probes
from fp8gate.stages.training.engines.data_parallel import RankTrainer
from fp8gate.stages.training.engines.local import LocalEngine
from fp8gate.stages.training.engines.rank_group import Ranks
from fp8gate.validation.findings import Finding
from fp8gate.validation.stage_names import CONFORMANCE

RANKS = 2
PROBED_STEPS = 2


class ReducesOverItsOwnGroup(RankTrainer):
    """As when amax is reduced over the tensor-parallel group, which here holds one rank."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.amax_group, _ = distributed.new_subgroups(1)


def faulty(config: Config, seed: int) -> list[Finding]:
    return _on_ranks(ReducesOverItsOwnGroup, config, seed)


def healthy(config: Config, seed: int) -> list[Finding]:
    return _on_ranks(RankTrainer, config, seed)


def _on_ranks(trainer_class: type[RankTrainer], config: Config, seed: int) -> list[Finding]:
    with Ranks(RANKS) as ranks:
        return ranks.call(probe, trainer_class, replace(config, device="cpu", backend="emulated"), seed)[0]


def probe(trainer_class: type[RankTrainer], config: Config, seed: int) -> list[Finding]:
    """A job for the ranks: the probed steps with which conformance begins."""
    engine = LocalEngine(config)
    with trainer_class(
        config, engine.workload, engine.device, seed=seed, backend=engine.backends[config.recipes[0]]
    ) as each:
        probes = Probes(each)
        for _ in range(config.train.bf16_steps):
            each.step()
        for _ in range(PROBED_STEPS):
            probes.step(lambda step, metrics: None)
        return probes.findings(CONFORMANCE)
