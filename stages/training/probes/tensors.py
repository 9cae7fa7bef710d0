"""Reading a trainer's live tensors, whatever wraps them, and choosing samples of them."""

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

Key = TypeVar("Key")
SIDE = 256
"""A parameter's sample has at most this many rows and as many columns."""


class Unprobed(Exception):
    """Something that the probes cannot judge. The message says why."""


def classes_of(thing: object, package: str) -> set[str]:
    """The names of the package's classes that this one derives from; asking imports nothing."""
    return {cls.__name__ for cls in type(thing).__mro__ if f"{cls.__module__}.".startswith(f"{package}.")}


def is_sharded(tensor: object) -> bool:
    return type(tensor) not in (Tensor, nn.Parameter) and "DTensor" in classes_of(tensor, "torch")


def is_plain(tensor: Tensor) -> bool:
    """Whether this is an ordinary dense tensor whose memory has not been released, as FSDP releases it."""
    if type(tensor) not in (Tensor, nn.Parameter) or tensor.layout != torch.strided:
        return False
    if tensor.is_nested or tensor.is_meta or torch._C._functorch.is_functorch_wrapped_tensor(tensor):
        return False
    return tensor._is_zerotensor() or not tensor.numel() or tensor.untyped_storage().size() > 0


def local_values(tensor: Any) -> Tensor | None:
    """This rank's part of a parameter or gradient as an ordinary float tensor, or None if it has none to read."""
    if is_sharded(tensor):
        tensor = tensor._local_tensor
    if tensor is not None and type(tensor) not in (Tensor, nn.Parameter):
        if "WeightWithDynamicFloat8CastTensor" in classes_of(tensor, "torchao"):
            tensor = tensor._tensor
        elif "TrainingWeightWrapperBaseTensor" in classes_of(tensor, "torchao"):
            tensor = tensor._data
        elif isinstance(tensor, nn.Parameter) and type(tensor.data) is Tensor:
            tensor = tensor.data
    if not (isinstance(tensor, Tensor) and tensor.is_floating_point() and tensor.numel()):
        return None
    tensor = tensor.to_dense() if tensor.is_sparse else tensor
    return tensor.detach() if is_plain(tensor) else None


def tensors_in(value: object) -> Iterator[Tensor]:
    """Through tuples, lists, mappings and dataclasses."""
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, tuple | list):
        for item in value:
            yield from tensors_in(item)
    elif isinstance(value, Mapping):
        yield from tensors_in(list(value.values()))
    elif dataclasses.is_dataclass(value) and not isinstance(value, type):
        yield from tensors_in([getattr(value, field.name, None) for field in dataclasses.fields(value)])


def by_token(tensor: Tensor) -> Tensor:
    """As `[tokens, width]`."""
    return tensor.detach().reshape(tensor.shape[:-1].numel(), tensor.shape[-1])


def spread(count: int, turn: int, most: int = SIDE) -> slice:
    """At most `most` evenly spaced places, starting at another each turn. An odd stride meets every lane of a tile."""
    stride = -(-count // most) | 1
    return slice(turn % stride, None, stride)


def sampled(tensor: Tensor, turn: int) -> Tensor:
    """An FP32 copy of some rows and columns. All tensors of one shape are sampled alike in one turn."""
    if tensor._is_zerotensor():
        tensor = torch.zeros((), device=tensor.device).expand(tensor.shape)
    matrix = tensor.detach().reshape(_as_matrix(tensor.shape))
    return matrix[_lattice(tensor.shape, turn)].to(torch.float32, copy=True)


def sampled_places(shape: torch.Size, turn: int, device: torch.device) -> Tensor:
    """Where each element of `sampled` lies in the flat tensor."""
    (height, width), (rows, columns) = _as_matrix(shape), _lattice(shape, turn)
    return torch.arange(height, device=device)[rows, None] * width + torch.arange(width, device=device)[columns]


def _as_matrix(shape: torch.Size) -> tuple[int, int]:
    return (shape[0], shape[1:].numel()) if len(shape) > 1 else (1, shape.numel())


def _lattice(shape: torch.Size, turn: int) -> tuple[slice, slice]:
    height, width = _as_matrix(shape)
    return spread(height, turn), spread(width, turn, SIDE if len(shape) > 1 else SIDE * SIDE)


def extremes(tensor: Tensor) -> Tensor:
    """The least and the largest value, from one pass that allocates nothing. Both are NaN if any value is."""
    return torch.stack(torch.aminmax(tensor)) if tensor.numel() else tensor.new_zeros(2)


def all_finite(*tensors: Tensor) -> bool:
    return all(bool(extremes(tensor).isfinite().all()) for tensor in tensors)


def not_finite(tensors: Mapping[Key, Tensor]) -> list[Key]:
    """While all are finite, this takes a few kernels, and the host waits once for each device and dtype."""
    kinds: dict[object, list[Tensor]] = {}
    for norm in torch._foreach_norm(list(tensors.values())) if tensors else ():
        kinds.setdefault((norm.device, norm.dtype), []).append(norm)
    if all(torch.stack(norms).isfinite().all() for norms in kinds.values()):
        return []
    return [key for key, tensor in tensors.items() if not all_finite(tensor)]  # A norm may overflow by itself.


def fingerprint(tensor: Tensor) -> Tensor:
    """Two numbers that change when any bit of the tensor does. They stay on its device."""
    flat = tensor.detach().reshape(-1).contiguous()
    words = flat.view({1: torch.int8, 2: torch.int16}.get(flat.element_size(), torch.int32))
    some = flat[spread(len(flat), 0, SIDE * SIDE)].double()
    weights = torch.arange(1, len(some) + 1, device=flat.device)
    return torch.stack([words.sum(dtype=words.dtype).double(), (some * weights).sum().nan_to_num()])
