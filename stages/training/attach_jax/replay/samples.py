"""What a replay keeps of each cast and GEMM. It is computed on the devices, and is small whatever the model's size."""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from fp8gate.stages.training.attach_jax.program.casts import Cast
from fp8gate.stages.training.attach_jax.program.dataflow import Scaling, varying_axes
from fp8gate.stages.training.attach_jax.program.gemms import Gemm
from fp8gate.stages.training.attach_jax.program.graph import Value

CAST_ELEMENTS = 4096
OPERAND_ELEMENTS = 1 << 16
"""Of each operand of a GEMM, as whole rows along K."""
LEAST_ROWS, MOST_ROWS, MOST_BATCHES = 8, 64, 2
Sample = dict[str, Any]


class Codes(NamedTuple):
    """A cast's result, rearranged as the step rearranges it. `descale` has length 1 where it does not vary."""

    data: Any
    descale: Any


def descale_of(scalings: Sequence[Scaling], values: Mapping[Value, Any], rank: int) -> Any:
    """The factor that undoes these multiplications."""
    descale = jnp.ones((1,) * rank, jnp.float32)
    for scaling in scalings:
        factor = compact(jnp.asarray(values[scaling.factor], jnp.float32), scaling.factor)
        descale = descale * factor if scaling.divides else descale / factor
    return descale


def compact(array: Any, like: Value) -> Any:
    """With length 1 along the axes where `like` is a broadcast."""
    constant = tuple(axis for axis in range(array.ndim) if axis not in varying_axes(like))
    return array.max(constant, keepdims=True) if array.size > 1 else array


def sample_cast(cast: Cast, values: Mapping[Value, Any], rows: Any, turn: Any, devices: Sequence[Any]) -> Sample:
    """`rows` says which row of the state each scale comes from. `devices` are the mesh axes of any `shard_map`."""

    def sampled(source: Any, codes: Any, descale: Any, turn: Any) -> Sample:
        source, codes = source.astype(jnp.float32), codes.reshape(source.shape)
        shared = tuple(axis for axis, length in enumerate(descale.shape) if length == 1)
        amax = jnp.abs(source).max(shared, keepdims=True)
        picks = _picks(source.shape, range(source.ndim), CAST_ELEMENTS, turn)
        found = {
            "source": _take(source, picks),
            "codes": _take(codes, picks),
            "descale": _take(descale, picks),
            "spoilt": (jnp.isfinite(source) & ~jnp.isfinite(codes.astype(jnp.float32))).any(),
        }
        if cast.state:
            return found | {"amax": amax, "used": descale}
        return found | {"amax": amax.max(), "top": (amax / jnp.abs(descale)).max()}

    descale = descale_of(cast.scalings, values, len(cast.source.shape))
    sample = _whole(sampled, values[cast.source], values[cast.node.outputs[0]], descale, turn)
    if cast.state:
        sample["rows"] = jnp.broadcast_to(compact(rows, cast.scale.factor), sample["used"].shape)
    widest = sample["amax" if cast.state else "top"]
    return sample | {"widest": jax.lax.pmax(widest, tuple(devices)) if devices else widest}


def sample_gemm(gemm: Gemm, operands: Sequence[Codes], values: Mapping[Value, Any], turn: Any) -> Sample:
    """Operands as `[batch, rows, K]`, and each candidate for the result as `[batch, rows, columns]`."""
    contracted, batched = gemm.node.params["dimension_numbers"]
    count = min(max(OPERAND_ELEMENTS // max(gemm.depth, 1), LEAST_ROWS), MOST_ROWS)

    def sampled(operands: Sequence[Codes], results: Sequence[Any], turn: Any) -> Sample:
        found, sizes = {}, []
        in_result = list(_picks(operands[0].data.shape, batched[0], MOST_BATCHES, turn).values())
        batches = list(in_result)
        for name, operand, along, across in zip("ab", operands, contracted, batched, strict=True):
            free = [axis for axis in range(operand.data.ndim) if axis not in (*along, *across)]
            rows = _picks(operand.data.shape, free, count, turn)
            picks, groups = rows | dict(zip(across, batches, strict=True)), (across, free, along)
            data, descale = _take(operand.data, picks), _take(operand.descale, picks)
            found[name] = _grouped(data, data.shape, groups)
            found[f"{name}_descale"] = _grouped(descale, data.shape, groups)
            in_result += rows.values()
            sizes.append(found[name].shape[1])
        unwound = [_as_product(result, chain) for result, chain in zip(results, gemm.results, strict=True)]
        taken = [_take(each, dict(enumerate(in_result))).astype(jnp.float32).reshape(-1, *sizes) for each in unwound]
        return found | {"results": jnp.stack(taken)}

    return _whole(sampled, list(operands), [values[chain[-1]] for chain in gemm.results], turn)


def _whole(function: Callable[..., Sample], *arrays: Any) -> Sample:
    """Under explicit sharding, leaves it to the compiler to gather the few elements that are taken."""
    meshes = [jax.typeof(each).sharding.mesh for each in jax.tree.leaves(arrays)]
    if mesh := next((each for each in meshes if each.explicit_axes), None):
        with jax.sharding.use_abstract_mesh(mesh):
            automatic = jax.sharding.auto_axes(function, axes=mesh.explicit_axes, out_sharding=jax.P())
            return dict(automatic(*arrays))
    return function(*arrays)


def _picks(shape: Sequence[int], axes: Sequence[int], count: int, turn: Any) -> dict[int, Any]:
    """Indices along each axis, about `count` combinations in all, which change with `turn`. None is the whole axis."""
    picks: dict[int, Any] = dict.fromkeys(axes)
    for done, axis in enumerate(sorted(axes, key=lambda axis: shape[axis])):
        taken = max(1, min(shape[axis], round(count ** (1 / (len(picks) - done)))))
        count = max(1, count // taken)
        if taken < shape[axis]:
            # An odd stride meets every place within a tile.
            stride = (shape[axis] // taken - 1) | 1
            picks[axis] = (turn * (shape[axis] // 3 | 1) + np.arange(taken, dtype=np.int32) * stride - 1) % shape[axis]
    return picks


def _take(array: Any, picks: Mapping[int, Any]) -> Any:
    for axis, indices in picks.items():
        if indices is not None and array.shape[axis] > 1:
            array = jnp.take(array, indices, axis, mode="clip")
    return array


def _grouped(array: Any, shape: Sequence[int], groups: Sequence[Sequence[int]]) -> Any:
    """With one axis for each group of axes. It has length 1 if the array is a broadcast along all of them."""
    varies = {axis for group in groups if any(array.shape[each] > 1 for each in group) for axis in group}
    full = [length if axis in varies else 1 for axis, length in enumerate(shape)]
    ordered = jnp.broadcast_to(array, full).transpose([axis for group in groups for axis in group])
    return ordered.reshape([math.prod(full[axis] for axis in group) for group in groups])


def _as_product(result: Any, chain: Sequence[Value]) -> Any:
    """Undoes the transpositions and reshapes between the product and its result."""

    def undone(array: Any, value: Value) -> Any:
        assert value.node
        if value.made_by == "transpose":
            return array.transpose(np.argsort(value.node.params["permutation"]))
        return array.reshape(chain[chain.index(value) - 1].shape)

    return functools.reduce(undone, chain[:0:-1], result)
