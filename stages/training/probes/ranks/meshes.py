"""Reading a DTensor without calling a collective: this rank's part, and the ranks that hold the others."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from fp8gate.kernels.quantise import Quantised
from fp8gate.stages.training.probes.taps.weight_checks import opened
from fp8gate.stages.training.probes.tensors import Unprobed, by_token, classes_of, is_sharded

WHOLE, PARTIAL, ROWS, COLUMNS = "replicated", "partial", "split by rows", "split by columns"


@dataclass(frozen=True, eq=False)
class Local:
    """This rank's part of a DTensor, as a matrix whose columns are its last axis."""

    values: Tensor
    cast: Quantised | None
    """If it arrived in FP8."""
    shape: tuple[int, ...]
    mesh: Any
    layout: tuple[str, ...]
    """For each axis of the mesh."""

    @classmethod
    def of(cls, tensor: Any) -> "Local":
        if not is_sharded(tensor):
            raise Unprobed(f"its weight is a DTensor, but it meets a {type(tensor).__name__}")
        own, cast = arrived(tensor._local_tensor), None
        if "Float8TrainingTensor" in classes_of(own, "torchao"):
            if own._scale.numel() != 1:
                raise Unprobed("an operand arrives in FP8 with more than one scale")
            cast = Quantised(by_token(arrived(own._data)), arrived(own._scale).float().reciprocal().view(1, 1))
        values = cast.dequantise() if cast else by_token(opened(own)[0])
        layout = tuple(_kind(each, tensor.ndim) for each in tensor.placements)
        return cls(values, cast, tuple(own.shape), tensor.device_mesh, layout)

    def transposed(self) -> "Local":
        layout = tuple({ROWS: COLUMNS, COLUMNS: ROWS}.get(each, each) for each in self.layout)
        return Local(self.values.T, self.cast and self.cast.transposed(), self.shape, self.mesh, layout)

    def ranks(self, *kinds: str) -> list[int]:
        """Those that lie, with this one, along the axes of the mesh on which the tensor is one of these kinds."""
        return ranks_along(self.mesh, [axis for axis, kind in enumerate(self.layout) if kind in kinds])


def arrived(tensor: Any) -> Any:
    """Waits only for a collective that the trainer has started already."""
    return tensor.trigger_wait() if "AsyncCollectiveTensor" in classes_of(tensor, "torch") else tensor


def ranks_along(mesh: Any, axes: Iterable[int]) -> list[int]:
    free = set(axes)
    place = tuple(slice(None) if axis in free else at for axis, at in enumerate(mesh.get_coordinate()))
    ranks: list[int] = mesh.mesh[place].flatten().tolist()
    return ranks


def gathered_axes(shard: Any, gathered: Any) -> list[int]:
    """The axes of a trained parameter's mesh along which FSDP gathers it for the passes."""
    if not is_sharded(shard) or shard is gathered:
        return []
    names, kept = shard.device_mesh.mesh_dim_names or [None] * shard.device_mesh.ndim, {}
    if is_sharded(gathered):
        kept = dict(zip(gathered.device_mesh.mesh_dim_names or (), gathered.placements, strict=False))
    pairs = enumerate(zip(names, shard.placements, strict=True))
    return [
        axis
        for axis, (name, own) in pairs
        if not own.is_replicate() and (name not in kept or kept[name].is_replicate())
    ]


def _kind(placement: Any, axes: int) -> str:
    if placement.is_replicate():
        return WHOLE
    if placement.is_partial():
        return PARTIAL if placement.reduce_op == "sum" else f"partial ({placement.reduce_op})"
    return COLUMNS if placement.dim % axes == axes - 1 else ROWS
