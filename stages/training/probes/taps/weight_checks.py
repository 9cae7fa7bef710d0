"""A layer's weight over time and across ranks: is it gathered faithfully, and cast afresh?"""

from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fp8gate.kernels.quantise import Quantised
from fp8gate.stages.training.probes.gemm_check import Operand
from fp8gate.stages.training.probes.taps.cast_check import miscast
from fp8gate.stages.training.probes.tensors import Unprobed, classes_of, is_plain, is_sharded

FIRST_ROWS = slice(0, 16)
"""The part of a weight's early casts that is remembered."""
EARLY_CASTS = 2
"""Those of the first step and of the first FP8 step: the two moments at which a converter runs."""


def opened(weight: Any) -> tuple[Tensor, Quantised | None]:
    """The values that a layer multiplies by, and their cast if they arrive in FP8, as from an FP8 all-gather."""
    if is_sharded(weight):
        raise Unprobed("a tensor-parallel DTensor layer")
    kinds = classes_of(weight, "torchao")
    if "Float8TrainingTensor" in kinds:
        cast = Quantised(weight._data, weight._scale.reciprocal().view(1, 1))
        return cast.dequantise(), cast
    weight = weight._data if "TrainingWeightWrapperBaseTensor" in kinds else weight
    values = (weight._tensor if "WeightWithDynamicFloat8CastTensor" in kinds else weight).detach()
    if not is_plain(values):
        raise Unprobed(f"its weight is a {type(values).__name__} whose values cannot be read")
    return values, None


def first_row(shard: Any) -> int | None:
    """Where this rank's rows of a sharded parameter begin; None unless it is split along its rows alone."""
    split = [(axis, each) for axis, each in enumerate(shard.placements) if not each.is_replicate()]
    if len(split) != 1 or not split[0][1].is_shard(0):
        return None
    mesh, axis = shard.device_mesh, split[0][0]
    return int(mesh.get_local_rank(axis) * -(-len(shard) // mesh.size(axis)))


class Weights:
    def __init__(self) -> None:
        self.trained: dict[str, Any] = {}
        """By name, the parameters that the model holds between steps: under FSDP2, the shards."""
        self.reached: set[str] = set()
        """Those that got a gradient at the last probe."""
        self.in_loss: dict[str, bool] = {}
        """Of the others, those on which the probed step's loss depends, and whether only under `no_grad`."""
        self.copied: set[str] = set()
        """Those of which an optimiser updates a whole FP32 copy, which is then the master."""
        self._early: dict[str, list[tuple[int, Tensor]]] = defaultdict(list)

    def misgathered(
        self, name: str, values: Tensor, cast: Quantised | None = None, start: int | None = None
    ) -> str | None:
        """Each rank holds its own rows of a gathered weight to its shard, so together they check all of it.

        `start` is the first of those rows, if `values` are one tensor-parallel part of the weight.
        """
        shard: Any = self.trained.get(name)
        if start is None and is_sharded(shard) and shard.shape == values.shape:
            start = first_row(shard)
        if start is None:
            return None
        local, _ = opened(shard.to_local())
        rows, local = slice(start, start + len(local)), local.to(values.device)
        if cast:
            wrong = bool(miscast(Operand(rows, local, Quantised(cast.data[rows], cast.descale)), may_clip=False))
        else:
            wrong = not torch.allclose(values[rows], local.to(values.dtype), rtol=0, atol=0, equal_nan=True)
        return "is not, as gathered, the shard that the optimiser updates" if wrong else None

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
