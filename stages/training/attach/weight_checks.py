"""A layer's weight over time and across ranks: is it trained, gathered faithfully, and cast afresh?"""

from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from fp8gate.kernels.quantise import Quantised
from fp8gate.stages.training.attach.cast_check import miscast
from fp8gate.stages.training.attach.declared_recipe import Unprobed, classes_of
from fp8gate.stages.training.probes.gemm_check import Operand
from fp8gate.stages.training.probes.ledger import STEPS_TO_LEAVE_GRID

FIRST_ROWS = slice(0, 16)
"""The part of a weight's early casts that is remembered."""
EARLY_CASTS = 2
"""Those of the first step and of the first FP8 step: the two moments at which a converter runs."""


def is_sharded(tensor: Tensor) -> bool:
    return "DTensor" in classes_of(tensor, "torch")


def opened(weight: Any) -> tuple[Tensor, Quantised | None]:
    """The values that a layer multiplies by, and their cast if they arrive in FP8, as from an FP8 all-gather."""
    if is_sharded(weight):
        raise Unprobed("a tensor-parallel DTensor layer")
    kinds = classes_of(weight, "torchao")
    if "Float8TrainingTensor" in kinds:
        cast = Quantised(weight._data, weight._scale.reciprocal().view(1, 1))
        return cast.dequantise(), cast
    return (weight._tensor if "WeightWithDynamicFloat8CastTensor" in kinds else weight).detach(), None


class Weights:
    def __init__(self) -> None:
        self._shards: dict[tuple[nn.Module, str], Any] = {}
        self._early: dict[str, list[tuple[int, Tensor]]] = defaultdict(list)
        self._sums: dict[str, tuple[int, float]] = {}
        self.got_gradient: set[str] = set()

    def find_shards(self, model: nn.Module) -> None:
        """Call this between steps, while FSDP2's layers hold the parameters that the optimiser updates."""
        for module in model.modules():
            for key, parameter in module.named_parameters(recurse=False):
                if is_sharded(parameter):
                    self._shards[module, key] = parameter

    def misgathered(self, module: nn.Module, key: str, values: Tensor, cast: Quantised | None = None) -> str | None:
        """Each rank holds its own rows of a gathered weight to its shard, so together they check all of it."""
        shard = self._shards.get((module, key))
        if shard is None or shard.shape != values.shape:
            return None
        split = [(axis, each) for axis, each in enumerate(shard.placements) if not each.is_replicate()]
        if len(split) != 1 or not split[0][1].is_shard(0):
            return None
        local, _ = opened(shard.to_local())
        start = shard.device_mesh.get_local_rank(split[0][0]) * -(-len(values) // shard.device_mesh.size(split[0][0]))
        rows, local = slice(start, start + len(local)), local.to(values.device)
        if cast:
            wrong = bool(miscast(Operand(rows, local, Quantised(cast.data[rows], cast.descale)), may_clip=False))
        else:
            wrong = not torch.allclose(values[rows], local.to(values.dtype), rtol=0, atol=0, equal_nan=True)
        return "is not, as gathered, the shard that the optimiser updates" if wrong else None

    def unmoved(self, step: int, name: str, values: Tensor) -> str | None:
        now = float(values.sum(dtype=torch.float64))
        then, before = self._sums.setdefault(name, (step, now))
        if now != before or name not in self.got_gradient:
            self._sums[name] = (step, now)
        elif step - then >= STEPS_TO_LEAVE_GRID:
            return f"gets gradients but is as it was at step {then}: the optimiser's updates do not reach it"
        return None

    def remember(self, step: int, name: str, first_rows: Callable[[], Tensor]) -> None:
        """`first_rows` gives those of the weight's cast, dequantised."""
        early = self._early[name]
        if len(early) < EARLY_CASTS and all(then != step for then, _ in early):
            early.append((step, first_rows().cpu()))

    def stale(self, step: int, name: str, explains: Callable[[Tensor], bool]) -> str | None:
        """If an early cast explains a result that the present weight does not."""
        for then, rows in self._early[name]:
            if then < step and explains(rows):
                return f"multiplies by the weight of step {then}: it was quantised only once, and never refreshed"
        return None
