"""From the backward passes to the optimiser, for a weight that is split over ranks and never gathered."""

from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor

from fp8gate.stages.training.probes.autograd_graph import hook_first
from fp8gate.stages.training.probes.optimiser.gradient_sums import CHECK
from fp8gate.stages.training.probes.optimiser.rank_exchange import MOST_RANKS, rank_and_count
from fp8gate.stages.training.probes.optimiser.sum_rule import Sum, wrong_sums
from fp8gate.stages.training.probes.ranks.agreement import some_of
from fp8gate.stages.training.probes.ranks.meshes import arrived
from fp8gate.stages.training.probes.ranks.peers import Peers
from fp8gate.stages.training.probes.tensors import all_finite


def has_no_replica(weight: Any) -> bool:
    """Whether each rank of the job holds another shard, so that nothing may be added to its gradient."""
    return weight.device_mesh.size() == rank_and_count()[1] <= MOST_RANKS and all(
        each.is_shard() for each in weight.placements
    )


class ShardGradient:
    """For one step. Each shard must be left with the sum of its own gradients, all up to the same factor."""

    def __init__(self, peers: Peers, name: str, weight: Any, hooks: ExitStack) -> None:
        self.peers, self.name, self.weight = peers, name, weight
        self._terms: list[Tensor] = []
        self._arriving: Tensor | None = None
        hooks.callback(hook_first(weight, self._arrives).remove)
        hooks.callback(weight.register_post_accumulate_grad_hook(self._adds).remove)

    def _sample(self, tensor: Any) -> Tensor:
        """Not a number if the gradient is missing, or lies otherwise than the weight."""
        if tensor is None or tensor.placements != self.weight.placements:
            return torch.full_like(self._sample(self.weight), torch.nan)
        return some_of(arrived(tensor._local_tensor), self.peers.ledger.turn).clone()

    def _arrives(self, gradient: Tensor | None) -> None:
        with self.peers.ledger.probing(self.name):
            if self.weight.grad is None or not self.weight.grad._local_tensor.any():
                self._terms = []
            elif not self._terms:
                self._terms = [self._sample(self.weight.grad)]
            self._arriving = self._sample(gradient)

    def _adds(self, _: Tensor) -> None:
        """Not called for what `autograd.grad` only returns."""
        if self._arriving is not None:
            self._terms.append(self._arriving)

    def record(self) -> None:
        """When the optimiser is about to step."""
        terms = torch.stack(self._terms or [self._sample(None)])
        rows = [self._sample(self.weight.grad), terms.sum(0), terms.abs().sum(0), self._sample(self.weight)]
        shared = self.peers.share(f"{self.name} gradient", torch.stack(rows), range(rank_and_count()[1]))
        ledger = self.peers.ledger

        def check() -> None:
            by_rank = shared()
            if not (all_finite(*by_rank.values()) and any(each[0].any() for each in by_rank.values())):
                return
            sums = {f"on rank {rank}": _sum(each.double(), len(terms)) for rank, each in by_rank.items()}
            for where, text in wrong_sums(sums, None).items():
                text = text.replace("other parameters'", "other shards'")
                ledger.note_unless_accepted(CHECK, self.name, "gradient", f"{where} {text}")
            ledger.passed[CHECK].add(self.name)

        self.peers.later(self.name.rpartition(".")[0], check)


def _sum(rows: Tensor, terms: int) -> Sum:
    given, due, magnitude, weights = rows
    return Sum(given=given, due=due, magnitude=magnitude, weights=weights, terms=terms, from_oracle=False, norm=float)
