"""Seeing every operator that runs, in eager and in compiled code, without changing any."""

import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode, _pop_mode, _push_mode

_TORCH = str(Path(torch.__file__).parent) + "/"
_PROBES = str(Path(__file__).parent) + "/"
_SHARDING = f"{_TORCH}distributed/fsdp/"


class OperatorCall(NamedTuple):
    operator: Any
    name: str
    """Without its namespace and overload, as in `mm`."""
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    result: Any

    def fp8_dtype(self) -> torch.dtype | None:
        """That of a float of one byte or less which the operator makes or reads. Views do not count."""
        for value in (self.result, *self.args):
            for tensor in value if isinstance(value, list | tuple) else (value,):
                if isinstance(tensor, Tensor) and tensor.dtype.itemsize == 1 and tensor.dtype.is_floating_point:
                    return None if getattr(self.operator, "is_view", False) else tensor.dtype
        return None

    def draws_random_numbers(self) -> bool:
        if torch.Tag.nondeterministic_seeded not in getattr(self.operator, "tags", ()):
            return False
        # Attention carries the tag whether or not it has dropout.
        names = [argument.name for argument in self.operator._schema.arguments]
        given = dict(zip(names, self.args, strict=False)) | self.kwargs
        return bool(given.get("dropout_p")) if "dropout_p" in names else True

    def is_collective(self) -> bool:
        return "c10d" in getattr(self.operator, "namespace", "")


class OperatorWatch(TorchDispatchMode):
    """Calls `see` after each operator. Of compiled code it sees the calls into libraries, such as the GEMMs."""

    supports_higher_order_operators = True

    def __init__(self, see: Callable[[OperatorCall], None]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._see = see

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        """Otherwise `torch.compile` would run its code eagerly under this mode."""
        return True

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        self._see(OperatorCall(func, func.__name__.partition(".")[0], args, kwargs or {}, result))
        return result

    def start(self) -> None:
        """Go beneath all other modes, so that the trainer can leave its own while this one stays."""
        for mode in [self, *_popped_modes()]:
            _push_mode(mode)

    def stop(self) -> None:
        for mode in _popped_modes():
            if mode is not self:
                _push_mode(mode)


def _popped_modes() -> list[TorchDispatchMode]:
    return [_pop_mode() for _ in range(torch._C._len_torch_dispatch_stack())][::-1]


def is_being_recorded() -> bool:
    """By the compiler or into a CUDA graph, where the host may not look at any value."""
    return torch.compiler.is_compiling() or (torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing())


def calling_line() -> str:
    """The innermost line outside torch and the probes, as `file.py:12`."""
    outside = (frame for frame in _frames() if not frame.f_code.co_filename.startswith((_TORCH, _PROBES, "<")))
    return next((f"{Path(frame.f_code.co_filename).name}:{frame.f_lineno}" for frame in outside), "")


def sharding_work() -> str | None:
    """`gather` or `reduce` while FSDP is doing that, and otherwise None."""
    names = [frame.f_code.co_name for frame in _frames() if frame.f_code.co_filename.startswith(_SHARDING)]
    if any("shard" in name or "all_gather" in name for name in names):
        return "gather"
    return "reduce" if any("reduce" in name for name in names) else None


def _frames() -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        yield frame
        frame = frame.f_back
