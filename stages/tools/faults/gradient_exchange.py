"""Gradients that are summed over two CPU ranks in FP8, with headroom for the sum or without."""

from dataclasses import replace

import torch
from torch import Tensor, distributed

from fp8gate.conf.schema import Config
from fp8gate.kernels.formats import FORMATS
from fp8gate.stages.tools.faults.amax_group import RANKS, probe
from fp8gate.stages.tools.faults.attached import under_attach
from fp8gate.stages.training.engines.data_parallel import RankTrainer
from fp8gate.stages.training.engines.local import LocalEngine
from fp8gate.stages.training.engines.rank_group import Ranks
from fp8gate.stages.training.trainer import Trainer
from fp8gate.validation.findings import Finding

E4M3 = FORMATS["e4m3"]


class SumsInFp8(RankTrainer):
    headroom = RANKS

    def update(self) -> Tensor:
        for gradient in (each.grad for each in self.model.parameters() if each.grad is not None):
            distributed.all_reduce(largest := gradient.abs().amax(), distributed.ReduceOp.MAX)
            scale = E4M3.largest / self.headroom / largest.clamp(min=1e-30)
            distributed.all_reduce(total := (gradient * scale).to(E4M3.dtype).float())
            total = total.clamp(-E4M3.largest, E4M3.largest).to(E4M3.dtype)
            torch.div(total.float(), scale * self.ranks, out=gradient)
        return Trainer.update(self)


class LeavesNoHeadroom(SumsInFp8):
    headroom = 1


def faulty(config: Config, seed: int) -> list[Finding]:
    return _on_ranks(LeavesNoHeadroom, config, seed)


def healthy(config: Config, seed: int) -> list[Finding]:
    return _on_ranks(SumsInFp8, config, seed)


def _on_ranks(trainer_class: type[RankTrainer], config: Config, seed: int) -> list[Finding]:
    with Ranks(RANKS) as ranks:
        return ranks.call(both_drivers, trainer_class, replace(config, device="cpu", backend="emulated"), seed)[0]


def both_drivers(trainer_class: type[RankTrainer], config: Config, seed: int) -> list[Finding]:
    """A job for the ranks."""
    engine = LocalEngine(config)
    (backend,) = engine.backends.values()
    with trainer_class(config, engine.workload, engine.device, seed=seed, backend=backend) as trainer:
        attached = under_attach(trainer, 2)
    return probe(trainer_class, config, seed) + attached
