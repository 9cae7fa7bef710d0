"""Faults in a mixture of experts, on one rank and over several."""

import functools
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor, nn

from fp8gate.conf.schema import Config, LayersConfig
from fp8gate.kernels.accumulators import Accumulation
from fp8gate.kernels.backends import Backend
from fp8gate.kernels.backends.emulated import Emulated
from fp8gate.kernels.expert_parallel import ShardedExperts
from fp8gate.kernels.grouped import Experts, one_by_one, sizes_of
from fp8gate.kernels.recipes import GEMMS
from fp8gate.kernels.routing import Routes
from fp8gate.stages.conformance.alone.subjects import Subject
from fp8gate.stages.conformance.sharded.cases import Layer
from fp8gate.stages.conformance.sharded.check import ShardedCheck, check_sharded
from fp8gate.stages.conformance.sharded.shards import of_backend
from fp8gate.stages.tools.faults.training import SwapsClass
from fp8gate.stages.training.engines.rank_group import Ranks
from fp8gate.stages.training.models.moe import Mixture, Router
from fp8gate.stages.training.precision import Conversion, Precision
from fp8gate.stages.training.trainer import Trainer
from fp8gate.validation.errors import CannotJudge
from fp8gate.validation.findings import Finding

LAYER = Layer(ranks=2, experts=4, top_k=2, inputs=128, outputs=128)


class LeavesIdleGradientStale(Emulated):
    """An expert's gradient is written to a buffer, which nothing clears when it has no rows."""

    def experts(self, masters: Experts) -> Experts:
        buffers: dict[int, Tensor] = {}
        sizes: list[int] = []

        def through_buffer(expert: int, gradient: Tensor) -> Tensor:
            if sizes and sizes[expert]:
                buffers[expert] = gradient.clone()
            return buffers.get(expert, gradient) if sizes else gradient

        def multiply(layers: Sequence[nn.Module], x: Tensor, offsets: Tensor) -> Tensor:
            sizes[:] = sizes_of(offsets)
            return one_by_one(self.multiple, layers, x, offsets)

        for expert, master in enumerate(masters.linears):
            master.weight.register_hook(functools.partial(through_buffer, expert))
        return Experts.joined(map(self.linear, masters.linears), multiply)


def _off_by_one(routes: Routes) -> Routes:
    """The first expert's run ends a row early, so the second gets that token."""
    offsets = routes.offsets.clone()
    offsets[0] = (offsets[0] - 1).clamp(min=0)
    return replace(routes, offsets=offsets)


class _Misroutes(Mixture):
    def routes(self, chosen: Tensor) -> Routes:
        return _off_by_one(super().routes(chosen))


class MisroutesAToken(SwapsClass):
    healthy, faulty = Mixture, _Misroutes


class _NarrowRouter(Router):
    def logits(self, x: Tensor) -> Tensor:
        return nn.functional.linear(x.bfloat16().float(), self.weight.bfloat16().float()).bfloat16().float()


class RoutesInBf16(SwapsClass):
    healthy, faulty = Router, _NarrowRouter


class _SkipsExperts(Precision):
    def convert(self, backend: Backend, layers: LayersConfig) -> Conversion:
        return super().convert(backend, replace(layers, exclude=(*layers.exclude, *self.layout.experts)))


class SkipsExperts(Trainer):
    precision_class = _SkipsExperts


class MisroutesOverRanks(ShardedExperts):
    def routes(self, chosen: Tensor) -> Routes:
        return _off_by_one(super().routes(chosen))


class KeepsAmaxToItself(ShardedExperts):
    def over_all_ranks(self, amaxes: Tensor) -> Tensor:
        return amaxes


def on_two_ranks(kind: type[ShardedExperts], config: Config, seed: int) -> list[Finding]:
    """What `check-experts emulated` does on the CPU, with this dispatch and combine."""
    recipe, sums = config.recipe[config.recipes[0]], dict.fromkeys(GEMMS, Accumulation())
    subject = Subject(target=Emulated.name, recipe=recipe, device=torch.device("cpu"), accumulations=sums)
    implementation = functools.partial(of_backend, Emulated.name, kind=kind)
    with Ranks(LAYER.ranks) as ranks:
        report = check_sharded(
            ranks, ShardedCheck(implementation=implementation, subject=subject, layer=LAYER, seed=seed)
        )
    if report.errors:
        raise CannotJudge(report.errors[0])
    return report.findings


healthy_dispatch = functools.partial(on_two_ranks, ShardedExperts)
