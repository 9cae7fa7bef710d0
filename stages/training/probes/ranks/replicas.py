"""Whether the ranks that should hold the same weights still do, bit for bit."""

import sys
import zlib
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, distributed

from fp8gate.stages.training.probes.optimiser.rank_exchange import MOST_RANKS, rank_and_count
from fp8gate.stages.training.probes.ranks.agreement import REPLICAS
from fp8gate.stages.training.probes.ranks.meshes import ranks_along
from fp8gate.stages.training.probes.ranks.peers import Peers, Shared, odd_ones
from fp8gate.stages.training.probes.tensors import Unprobed, fingerprint, is_sharded, local_values


class Replicas:
    """A DTensor declares its replicas. A plain parameter's are the ranks that started with the same values, among
    those on the model's mesh, in Megatron's tensor-parallel group, or with all the same weights as this one."""

    def __init__(self, peers: Peers) -> None:
        self.peers, self.ledger = peers, peers.ledger
        self._twins: list[int] | None = None
        self._of_plain: dict[str, list[int]] = {}

    def record(self, parameters: Mapping[str, Any]) -> None:
        """After a step's passes, by when a trainer that overlaps its gathering has finished it."""
        rank, ranks = rank_and_count()
        values = {name: own for name, each in parameters.items() if (own := local_values(each)) is not None}
        if ranks == 1 or not values:
            return
        digests = torch.stack([fingerprint(each).cpu() for each in values.values()])
        table = torch.cat([torch.tensor([[zlib.crc32(name.encode())] for name in values]).double(), digests], dim=1)
        meshes = {each.device_mesh for each in parameters.values() if is_sharded(each)}
        on_mesh = {other for mesh in meshes for other in mesh.mesh.flatten().tolist()}
        near = {
            name: _declared(parameters[name])
            if is_sharded(parameters[name])
            else on_mesh | _megatrons(parameters[name])
            for name in values
        }
        others = range(ranks) if ranks <= MOST_RANKS else sorted({rank}.union(*near.values()))[:MOST_RANKS]
        shared = self.peers.share("weights", table, sorted({rank, *others}))
        declared = {name for name in values if is_sharded(parameters[name])}
        self.peers.later("the replicas", lambda: self._compare(shared, near, declared))

    def _compare(self, shared: Shared, near: Mapping[str, set[int]], declared: set[str]) -> None:
        ledger, rank = self.ledger, self.peers.rank
        try:
            tables = shared()
        except Unprobed as why:
            ledger.doubts[REPLICAS]["the weights"] = str(why)
            return
        if self._twins is None:
            self._twins = [other for other, table in tables.items() if torch.equal(table, tables[rank])]
        rows = {other: {int(row[0]): row for row in table} for other, table in tables.items()}
        for name, ranks in near.items():
            key = zlib.crc32(name.encode())
            held: dict[int, Tensor] = {other: own[key] for other, own in rows.items() if key in own}
            if name not in declared and name not in self._of_plain:
                alike = (other for other in ranks if other in held and torch.equal(held[other], held[rank]))
                self._of_plain[name] = sorted({*self._twins, *alike})
            replicas = {other: held[other] for other in sorted(self._of_plain.get(name, ranks)) if other in held}
            if len(replicas) > 1:
                if odd := odd_ones(replicas):
                    cause = "its gradient is not reduced over them, or they were not given the same start"
                    ledger.note_unless_accepted(REPLICAS, name, "replica", f"{odd}: {cause}")
                ledger.passed[REPLICAS].add(name)


def _declared(parameter: Any) -> set[int]:
    axes = [axis for axis, each in enumerate(parameter.placements) if each.is_replicate()]
    return set(ranks_along(parameter.device_mesh, axes))


def _megatrons(parameter: Any) -> set[int]:
    """The tensor-parallel group, for a parameter that is not split over it and is no expert's."""
    state = sys.modules.get("megatron.core.parallel_state")
    split = getattr(parameter, "tensor_model_parallel", False) or not getattr(parameter, "allreduce", True)
    if split or not (state and state.model_parallel_is_initialized()):
        return set()
    return set(distributed.get_process_group_ranks(state.get_tensor_model_parallel_group()))
