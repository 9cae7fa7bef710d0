"""Without a GPU, Python stands in for the native backend's CUDA kernels behind their launchers."""

import contextlib
import ctypes
import struct
from types import SimpleNamespace

import pytest
import torch
from torch.nn.functional import silu

from fp8gate.kernels import fused_quantise
from fp8gate.kernels.backends import native as native_module
from fp8gate.kernels.backends import open_backend
from fp8gate.kernels.delayed import DelayedScales
from fp8gate.kernels.hopper import casts, mlp
from fp8gate.kernels.quantise import quantise
from fp8gate.kernels.recipes import RECIPES, Recipe

from ..rank_jobs.sharded_jobs import steps_in_torch

NAMES = ("delayed", "tensorwise", "rowwise", "blockwise")
BLOCKS = {scaling: block for block, scaling in fused_quantise.SCALINGS.items()} | {casts.GIVEN: (0, 0)}


def at(address, shape, dtype=torch.float32, strides=None):
    strides = strides or torch.empty(shape, device="meta").stride()
    count = 1 + sum((side - 1) * stride for side, stride in zip(shape, strides, strict=True))
    memory = (ctypes.c_char * (count * dtype.itemsize)).from_address(address)
    return torch.frombuffer(memory, dtype=dtype).as_strided(shape, strides)


def python_cast(dtype, rule, grid, argument):
    source, extra, given, amaxes, *outputs, pitch, rows, columns, _, floor = casts.CAST.unpack(argument)
    x = at(source, (rows, columns * (1 + (rule.source == casts.SWIGLU))), dtype, (pitch // dtype.itemsize, 1))
    if rule.source != casts.ITSELF:
        gate, up = x.float().chunk(2, dim=1)
        x = silu(gate) * up
        if rule.source == casts.SWIGLU_GRADIENT:
            dy = at(extra, gate.shape, dtype).float()
            x = torch.cat([torch.ops.aten.silu_backward(dy * up, gate), dy * silu(gate)], dim=1)
        x = x.to(dtype)
    block, scale = BLOCKS[rule.scaling], at(given, (1, 1)) if rule.scaling == casts.GIVEN else None
    if scale is not None:
        at(amaxes, ()).copy_(x.abs().max())
    elif rule.scaling == casts.TENSOR and extra:
        assert at(amaxes, ()).to(dtype) == x.abs().max()
    fields = {"scale_rule": "pow2" if rule.pow2 else "exact", "amax_floor": floor}
    recipe = Recipe(name="", forward_format=rule.format, block_rows=block[0], block_k=block[1], **fields)
    for side, matrix in enumerate((x, x.T)[: 1 + rule.turned]):
        cast = quantise(matrix, recipe, "input", scale)
        at(outputs[side], matrix.shape, torch.uint8).copy_(cast.data.view(torch.uint8))
        at(outputs[2 + side], cast.descale.T.shape).copy_(cast.descale.T)


def python_push(dtype, rule, grid, argument):
    amaxes, length, *limits, table = casts.PUSH.unpack(argument)
    assert limits == [0, 448, 57344]
    for (history, scale), own in zip(struct.iter_unpack("<2Q", table), at(amaxes, (grid[1], 3)), strict=False):
        state = SimpleNamespace(history=at(history, (3, length)), scale=at(scale, (3,)), recipe=RECIPES["delayed"])
        DelayedScales.push(state, own)


def pretend(patch, hip=None, architecture=""):
    card = SimpleNamespace(name="the card", major=9, minor=0, gcnArchName=architecture)
    patch.setattr(torch.version, "hip", hip)
    patch.setattr(torch.cuda, "get_device_properties", lambda device: card)
    patch.setattr(torch.cuda, "get_device_capability", lambda device: (9, 0))


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request, monkeypatch):
    torch.compiler.reset()
    if request.param == "cpu":
        bodies = {"quantise_tile": python_cast, "push_amaxes": python_push, "measure_tile": lambda *_: None}

        def kernel(name, dtype, rule, _):
            return SimpleNamespace(launch=lambda grid, argument, _: bodies[name](dtype, rule, grid, argument))

        monkeypatch.setattr(casts, "_kernel", kernel)
        monkeypatch.setattr(mlp, "_run", steps_in_torch)
        monkeypatch.setattr(native_module, "is_hopper", lambda device: True)
        monkeypatch.setattr(casts, "prepared", casts.Launch)
        monkeypatch.setattr(fused_quantise, "_prepared", {})
        monkeypatch.setattr(casts, "driver", SimpleNamespace(context=contextlib.nullcontext))
        monkeypatch.setattr(fused_quantise, "_on_hopper", lambda x: True)
    return request.param


def native(name, device):
    with pytest.MonkeyPatch.context() as patch:
        if device == "cpu":
            pretend(patch)
        backend = open_backend("native", RECIPES[name], "cuda")
    backend.device = torch.device(device)
    return backend


def compiled(function, device):
    """Inductor takes half a minute for each of these on a CPU."""
    return torch.compile(function, fullgraph=True, backend="inductor" if device == "cuda" else "aot_eager")


def step(function, weights, x, dy):
    x = x.clone().requires_grad_()
    y = function(x)
    return y.detach(), *torch.autograd.grad(y, (x, *weights), dy)


def error(got, expected):
    return float((got.float() - expected.float()).norm() / expected.float().norm())
