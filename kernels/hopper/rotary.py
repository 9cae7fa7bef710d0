"""Rotary embedding in one pass over memory, where torch takes three for the queries and three for the keys."""

import functools
import struct
from typing import Any

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import is_fake

from fp8gate.kernels.hopper import casts, compiler, driver, launch, mlp
from fp8gate.kernels.hopper.grouped import dense

TURN = struct.Struct("<5Q 5I f")
"""`Turn` in rotary.cu."""
THREADS = 96
"""One pass over a width of 768."""


def rotated(qkv: Tensor, rotation: Tensor) -> tuple[Tensor, ...]:
    """The three parts of `qkv[batch, length, 3, heads, width]`, the first two turned. `mlp.takes(qkv)` must hold.

    `rotation[length, 1, width / 2, 2]` holds FP32 cosines and sines.
    """
    if rotation.dtype != torch.float32 or rotation.shape != (qkv.shape[1], 1, qkv.shape[-1] // 2, 2):
        raise ValueError(f"a {rotation.dtype} rotation of {tuple(rotation.shape)} does not fit {tuple(qkv.shape)}")
    parts: tuple[Tensor, ...] = _Rotated.apply(qkv, rotation)  # type: ignore[no-untyped-call]
    return parts


class _Rotated(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, qkv: Tensor, rotation: Tensor) -> tuple[Tensor, ...]:
        ctx.save_for_backward(rotation)
        return rotate(*qkv.unbind(2), rotation, 1.0).unbind(2)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None]:
        (rotation,), (dq, dk, dv) = ctx.saved_tensors, gradients
        if all(mlp.takes_gradient(each) for each in gradients):
            return rotate(dq, dk, dv, rotation, -1.0), None
        return torch.stack([_turned_back(dq, rotation), _turned_back(dk, rotation), dv], dim=2), None


def _turned_back(x: Tensor, rotation: Tensor) -> Tensor:
    real, imaginary, (cos, sin) = x[..., ::2], x[..., 1::2], rotation.unbind(-1)
    return torch.stack((real * cos + imaginary * sin, imaginary * cos - real * sin), dim=-1).view(x.shape).to(x.dtype)


@mlp.traceable
def rotate(q: Tensor, k: Tensor, v: Tensor, rotation: Tensor, direction: float) -> Tensor:
    batch, length, heads, head_width = q.shape
    output, parts, pitch = q.new_empty((batch, length, 3, heads, head_width)), [q, k, v], q.stride(1)
    if is_fake(output) or not output.numel():
        return output
    strides = (length * pitch, pitch, head_width, 1)
    if pitch % mlp.VALUES_A_THREAD or any(x.stride() != strides or x.data_ptr() % launch.ALIGNMENT for x in parts):
        parts, pitch = [dense(x) for x in parts], heads * head_width
    tensors, device = [*parts, dense(rotation), output], output.get_device()
    sizes = (batch * length, length, heads * head_width, head_width, pitch)
    with driver.context(device):
        _kernel(device).launch((sizes[0], 3), TURN.pack(*(x.data_ptr() for x in tensors), *sizes, direction), device)
    return output


@functools.cache
def _kernel(device: int) -> driver.Kernel:
    cubin = compiler.cubin_for(mlp.source_of(casts.ITSELF, "rotary.cu"))
    return driver.Kernel(cubin, "rotate", threads=THREADS, shared_bytes=0)
