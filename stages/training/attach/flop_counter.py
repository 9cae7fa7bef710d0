"""Counting the GEMM FLOPs of a live forward pass outside the layers that are probed, without changing it."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

FP8_GEMMS = ("_scaled_mm", "_scaled_mm_v2", "_scaled_grouped_mm", "_scaled_grouped_mm_v2")
_LAST_AXIS_OF = {
    **dict.fromkeys(("linear", "matmul", "__matmul__", "mm", "bmm", "_grouped_mm", *FP8_GEMMS), 0),
    **dict.fromkeys(("addmm", "baddbmm", "__rmatmul__"), 1),
}
"""By function, the argument whose last axis is summed over."""


class OtherFlops(TorchFunctionMode):
    """torch's own counter works below autograd, where it would change which kernels run."""

    def __init__(self) -> None:
        super().__init__()
        self.total, self.in_fp8, self.paused = 0, 0, 0

    def __torch_function__(
        self, func: Callable[..., Any], types: object, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        result = func(*args, **kwargs or {})
        if not torch.compiler.is_compiling() and not self.paused and isinstance(result, Tensor):
            name = getattr(func, "__name__", "").removesuffix(".default")
            flops = _flops(name, [*args, *(kwargs or {}).values()], result)
            self.total += flops
            self.in_fp8 += flops * (name in FP8_GEMMS)
        return result


def _flops(name: str, args: list[Any], result: Tensor) -> int:
    if name in _LAST_AXIS_OF and isinstance(args[_LAST_AXIS_OF[name]], Tensor):
        return int(2 * result.numel() * args[_LAST_AXIS_OF[name]].shape[-1])
    if name == "scaled_dot_product_attention":
        return int(2 * (args[0].numel() + result.numel()) * args[1].shape[-2])
    if name in ("conv1d", "conv2d", "conv3d"):
        return int(2 * result.numel() * args[1][0].numel())
    if name == "einsum" and isinstance(args[0], str):
        operands = args[1] if isinstance(args[1], list | tuple) else args[1:]
        terms, arrow, kept = args[0].replace(" ", "").partition("->")
        if arrow and len(operands) == 2 and isinstance(operands[0], Tensor):
            head, _, tail = terms.split(",")[0].partition("...")
            sizes = dict(zip(head, operands[0].shape, strict=False))
            sizes |= dict(zip(tail[::-1], operands[0].shape[::-1], strict=False))
            return 2 * result.numel() * math.prod(size for axis, size in sizes.items() if axis not in kept)
    return 0


def attention_flops(module: Any, args: Sequence[Any]) -> int:
    """Of Transformer Engine's attention. Packed sequences, whose lengths are on the device, count as none."""
    layout = getattr(module, "qkv_format", "sbhd")
    if len(args) < 2 or args[0].ndim != 4 or "s" not in layout:
        return 0
    return int(4 * args[0].numel() * args[1].shape[layout.index("s")])
