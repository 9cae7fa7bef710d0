"""Launches the kernels of mlp.cu. Their rows are BF16, and a multiple of 8 wide."""

import functools
import struct
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import is_fake
from torch.autograd import forward_ad

from fp8gate.kernels.hopper import casts, compiler, driver
from fp8gate.kernels.hopper.grouped import dense
from fp8gate.kernels.hopper.plan import ceil_div

STEP = struct.Struct("<4Q 3I 4x")
"""`Step` in mlp.cu."""
VALUES_A_THREAD = 8
WARP = 32


def takes(x: Tensor) -> bool:
    """Whether to run a kernel on these rows in the place of torch's operators.

    The compiler fuses those by itself, and `torch.func` and forward-mode derivatives need them.
    """
    if casts.is_traced(x) or torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0:
        return False
    in_rows = x.dtype == torch.bfloat16 and x.shape[-1] % (2 * VALUES_A_THREAD) == 0
    return in_rows and driver.is_hopper(x.device) and compiler.is_installed()


def takes_gradient(gradient: Tensor) -> bool:
    """Likewise in a backward pass, which may itself be differentiated, or batched."""
    return casts.is_traced(gradient) or (not torch.is_grad_enabled() and torch._C._has_storage(gradient))


def traceable(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """torch.compile sees one opaque operator, whose shape it learns from a call that launches nothing.

    So does a dispatch mode, which can then follow values through the kernel.
    """
    operator = torch.library.custom_op(f"fp8gate::{function.__name__}", function, mutates_args=())
    operator.register_fake(function)

    def call(*tensors: Any) -> Tensor:
        is_seen = casts.is_traced(tensors[0]) or torch._C._len_torch_dispatch_stack()
        return (operator if is_seen else function)(*tensors)

    return call


@traceable
def swiglu(both: Tensor, gradient: Tensor | None) -> Tensor:
    """SwiGLU's result or, given that result's gradient, the gradient of its input."""
    rows, width = both.shape[0], both.shape[1] // 2
    output = both.new_empty((rows, width) if gradient is None else both.shape)
    source = casts.SWIGLU if gradient is None else casts.SWIGLU_GRADIENT
    return _run("swiglu", source, rows * width // VALUES_A_THREAD, (both, gradient, None), output, (rows, width, 1))


@traceable
def sum_routes(rows: Tensor, positions: Tensor, gates: Tensor | None) -> Tensor:
    """Each token's rows, which `positions[tokens, top_k]` names: weighted by FP32 `gates` in FP32, or plain in BF16."""
    (tokens, top_k), width = positions.shape, rows.shape[1]
    output = rows.new_empty((tokens, width), dtype=torch.bfloat16 if gates is None else torch.float32)
    source, threads = casts.GATHERED if gates is None else casts.WEIGHTED, tokens * width // VALUES_A_THREAD
    return _run("sum_routes", source, threads, (rows, gates, positions), output, (tokens, width, top_k))


@traceable
def dot_routes(rows: Tensor, positions: Tensor, gradient: Tensor) -> Tensor:
    """The gradient of the gates, from the FP32 gradient of their weighted sum."""
    (tokens, top_k), output = positions.shape, gradient.new_empty(positions.shape)
    inputs, sizes = (rows, gradient, positions), (tokens, rows.shape[1], top_k)
    return _run("dot_routes", casts.WEIGHTED, tokens * top_k * WARP, inputs, output, sizes)


def _run(
    name: str, source: int, threads: int, inputs: tuple[Tensor | None, ...], output: Tensor, sizes: tuple[int, int, int]
) -> Tensor:
    if not is_fake(output) and threads:
        tensors, device = [None if tensor is None else dense(tensor) for tensor in inputs], output.get_device()
        addresses = (0 if tensor is None else tensor.data_ptr() for tensor in tensors)
        argument = STEP.pack(*addresses, output.data_ptr(), *sizes)
        with driver.context(device):
            _kernel(name, source, device).launch((ceil_div(threads, casts.THREADS), 1), argument, device)
    return output


def source_of(source: int, file: str = "mlp.cu") -> str:
    return casts.source_of(file, torch.bfloat16, casts.Rule("e4m3", casts.STRIPS, source, False, False, 0.0, 0.0))


@functools.cache
def _kernel(name: str, source: int, device: int) -> driver.Kernel:
    return driver.Kernel(compiler.cubin_for(source_of(source)), name, threads=casts.THREADS, shared_bytes=0)
