"""The blockwise quantiser as one CUDA kernel, which reads a matrix once and writes both orientations.

Codes and descales equal those of `quantise.py` bit for bit. Matrices come out row-major and descales column-major,
which is how `block_scaled_mm` reads them fastest. Whatever the kernel does not cover goes through `quantise.py`.
"""

import functools
import struct

import torch
from torch import Tensor

from fp8gate.kernels import quantise as reference
from fp8gate.kernels.formats import format_named
from fp8gate.kernels.hopper import compiler, driver
from fp8gate.kernels.hopper.launch import ALIGNMENT, INDEX_LIMIT
from fp8gate.kernels.hopper.plan import ceil_div
from fp8gate.kernels.quantise import Quantised
from fp8gate.kernels.recipes import Recipe

__all__ = ["is_fused", "quantise", "quantise_both"]

SIDE = 128
THREAD_SIDE = 8
INPUT_DTYPES = (torch.bfloat16, torch.float16, torch.float32)
CAST = struct.Struct("<6Q 2I 2f")
"""`Cast` in quantise.cu."""


def is_fused(x: Tensor, recipe: Recipe, role: str) -> bool:
    """Whether the kernel runs: on Hopper, for OCP blocks of 1 x 128 or 128 x 128, and sides that divide by 8."""
    return (
        recipe.block(role) in ((1, SIDE), (SIDE, SIDE))
        and recipe.flavour == "ocp"
        and recipe.scale_rule in ("exact", "pow2")
        and x.ndim == 2
        and x.dtype in INPUT_DTYPES
        and all(0 < side <= INDEX_LIMIT and side % THREAD_SIDE == 0 for side in x.shape)
        and driver.is_hopper(x.device)
    )


def quantise(x: Tensor, recipe: Recipe, role: str) -> Quantised:
    """Cast `x[rows, K]` as the recipe says for its role."""
    if not is_fused(x, recipe, role):
        return reference.quantise(x, recipe, role)
    return Quantised(*_fused(x, recipe, role, turned=False))


def quantise_both(x: Tensor, recipe: Recipe, role: str) -> tuple[Quantised, Quantised]:
    """`x` and its transpose, each quantised along its own last axis."""
    if not is_fused(x, recipe, role):
        return reference.quantise(x, recipe, role), reference.quantise(x.T, recipe, role)
    outputs = _fused(x, recipe, role, turned=True)
    return Quantised(*outputs[:2]), Quantised(*outputs[2:])


def _fused(x: Tensor, recipe: Recipe, role: str, *, turned: bool) -> list[Tensor]:
    run = _operator if torch.compiler.is_compiling() or type(x) is not Tensor else _launch
    pow2 = recipe.scale_rule == "pow2"
    outputs: list[Tensor] = run(x.detach(), recipe.format(role), recipe.block(role)[0], pow2, recipe.amax_floor, turned)
    return outputs


def _outputs(x: Tensor, name: str, block_rows: int, pow2: bool, amax_floor: float, turned: bool) -> list[Tensor]:
    outputs = []
    for rows, k in (x.shape, x.shape[::-1])[: 1 + turned]:
        grid = (ceil_div(rows, block_rows), ceil_div(k, SIDE))
        outputs.append(x.new_empty((rows, k), dtype=format_named(name).dtype))
        outputs.append(x.new_empty_strided(grid, (1, grid[0]), dtype=torch.float32))
    return outputs


def _launch(x: Tensor, name: str, block_rows: int, pow2: bool, amax_floor: float, turned: bool) -> list[Tensor]:
    if x.stride(1) != 1 or (x.data_ptr() | x.stride(0) * x.element_size()) % ALIGNMENT:
        x = x.clone(memory_format=torch.contiguous_format)
    outputs = _outputs(x, name, block_rows, pow2, amax_floor, turned)
    data, descale, turned_data, turned_descale = (each.data_ptr() for each in (outputs if turned else outputs * 2))
    (rows, k), device = x.shape, x.device.index
    addresses = (x.data_ptr(), data, turned_data, descale, turned_descale)
    cast = CAST.pack(*addresses, x.stride(0) * x.element_size(), rows, k, format_named(name).largest, amax_floor)
    kernel = _kernel(x.dtype, name, block_rows, pow2, turned, device)
    with driver.context(device):
        kernel.launch((ceil_div(rows, SIDE) * ceil_div(k, SIDE), 1), cast, device)
    return outputs


def _source(dtype: torch.dtype, name: str, block_rows: int, pow2: bool, turned: bool) -> str:
    switches = {
        "INPUT": INPUT_DTYPES.index(dtype),
        "KEEPS_INFINITY": format_named(name).has_infinity,
        "SQUARE": block_rows == SIDE,
        "POW2": pow2,
        "TURNED": turned,
    }
    return compiler.source_with(
        "quantise.cu", {"FORMAT": f'"{name}"'} | {key: int(each) for key, each in switches.items()}
    )


@functools.cache
def _kernel(dtype: torch.dtype, name: str, block_rows: int, pow2: bool, turned: bool, device: int) -> driver.Kernel:
    cubin = compiler.cubin_for(_source(dtype, name, block_rows, pow2, turned))
    with driver.context(device):
        return driver.Kernel(cubin, "quantise_tile", threads=(SIDE // THREAD_SIDE) ** 2, shared_bytes=0)


_operator = torch.library.custom_op("fp8gate::quantise_blocks", _launch, mutates_args=())
_operator.register_fake(_outputs)
