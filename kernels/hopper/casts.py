"""Launches the quantisers of quantise.cu and delayed.cu. torch.compile sees each launch as one opaque operator."""

import functools
import struct
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fp8gate.kernels.formats import FORMATS
from fp8gate.kernels.hopper import compiler, driver

SIDE = 128
THREAD_SIDE = 8
THREADS = (SIDE // THREAD_SIDE) ** 2
VECTOR_BYTES = 16
INPUT_DTYPES = (torch.bfloat16, torch.float16, torch.float32)
STRIPS, TILES, TENSOR, LINES, GIVEN = range(5)
ITSELF, SWIGLU, SWIGLU_GRADIENT, GATHERED, WEIGHTED = range(5)
"""The values of SCALING and SOURCE, which amax.cuh and sources.cuh explain."""
LAYERS_A_PUSH = 64
CAST = struct.Struct("<9Q 2I 2f")
PUSH = struct.Struct(f"<Q I 3f {16 * LAYERS_A_PUSH}s")
"""The structures `Cast` and `Push`."""
MOST_PREPARED = 4096

Layout = tuple[tuple[int, int], tuple[int, int], torch.dtype]
"""An output's shape, strides and type."""


class Rule(NamedTuple):
    """What a cast does, in the plain values that an operator can take."""

    format: str
    scaling: int
    source: int
    pow2: bool
    turned: bool
    largest: float
    """What a block's amax is scaled to."""
    amax_floor: float


def is_traced(x: Tensor) -> bool:
    """Whether x may have no memory behind it."""
    return torch.compiler.is_compiling() or type(x) not in (Tensor, torch.nn.Parameter)


def cast(x: Tensor, extra: Tensor | None, rule: Rule, scale: Tensor | None = None) -> list[Tensor]:
    """Codes and descales, then those of the transpose if `turned`, then x's amax if the `scale` was GIVEN.

    `extra` is the amax for TENSOR if it is known, or the gradient of SwiGLU's result.
    """
    if is_traced(x):
        outputs: list[Tensor] = _cast_operator(x.detach(), None if extra is None else extra.detach(), scale, *rule)
        return outputs
    return _launch(x, extra, scale, rule)


def _layouts(shape: tuple[int, ...], rule: Rule) -> list[Layout]:
    rows, columns = shape
    if rule.source == SWIGLU:
        columns //= 2
    layouts = []
    for lines, k in ((rows, columns), (columns, rows))[: 1 + rule.turned]:
        down = lines if rule.scaling in (STRIPS, LINES) else _tiles(lines) if rule.scaling == TILES else 1
        across = _tiles(k) if rule.scaling in (STRIPS, TILES) else 1
        layouts += [((lines, k), (k, 1), FORMATS[rule.format].dtype), ((down, across), (1, down), torch.float32)]
    return layouts


class Launch:
    """A prepared cast, for tensors of one shape, type and device. A small model's step is mostly such calls."""

    def __init__(self, shape: tuple[int, ...], dtype: torch.dtype, device: int, rule: Rule) -> None:
        self._rule, self._layouts, self._device, self._size = rule, _layouts(shape, rule), device, dtype.itemsize
        rows, columns = self._layouts[0][0]
        self._constants = (rows, columns, rule.largest, rule.amax_floor)
        self._grid = (_tiles(rows) * _tiles(columns // 2 if rule.source == SWIGLU_GRADIENT else columns), 1)
        self._amaxes = (rows + columns,) if rule.scaling == LINES else ()
        self._context = driver.context(device)
        with self._context:
            self._measure = _kernel("measure_tile", dtype, rule, device) if rule.scaling in (TENSOR, LINES) else None
            self._quantise = _kernel("quantise_tile", dtype, rule, device)

    def __call__(self, x: Tensor, extra: Tensor | None, scale: Tensor | None) -> list[Tensor]:
        rule, (pitch, step), address = self._rule, x.stride(), x.data_ptr()
        if step != 1 or (address | pitch * self._size) % VECTOR_BYTES:
            return self(x.detach().clone(memory_format=torch.contiguous_format), extra, scale)
        if rule.source == SWIGLU_GRADIENT and extra is not None and _is_awkward(extra):
            return self(x, extra.detach().clone(memory_format=torch.contiguous_format), scale)
        outputs = [x.new_empty_strided(shape, strides, dtype=dtype) for shape, strides, dtype in self._layouts]
        data, descale, turned_data, turned_descale = map(Tensor.data_ptr, outputs if rule.turned else outputs * 2)
        measure = self._measure if extra is None else None
        beside = amaxes = 0 if extra is None else extra.data_ptr()
        if measure or rule.scaling == GIVEN:
            zeros = x.new_zeros(self._amaxes, dtype=torch.float32)
            amaxes = zeros.data_ptr()
            outputs += [] if measure else [zeros]
        given = 0 if scale is None else scale.data_ptr()
        addresses = (address, beside, given, amaxes, data, turned_data, descale, turned_descale)
        argument = CAST.pack(*addresses, pitch * self._size, *self._constants)
        with self._context:
            if measure:
                measure.launch(self._grid, argument, self._device)
            self._quantise.launch(self._grid, argument, self._device)
        return outputs


prepared = functools.lru_cache(MOST_PREPARED)(Launch)


def _launch(x: Tensor, extra: Tensor | None, scale: Tensor | None, rule: Rule) -> list[Tensor]:
    return prepared(x.shape, x.dtype, x.get_device(), rule)(x, extra, scale)


def _is_awkward(x: Tensor) -> bool:
    return not x.is_contiguous() or x.data_ptr() % VECTOR_BYTES != 0


def _tiles(length: int) -> int:
    return (length + SIDE - 1) // SIDE


def source_of(file: str, dtype: torch.dtype, rule: Rule) -> str:
    switches = {
        "INPUT": INPUT_DTYPES.index(dtype),
        "KEEPS_INFINITY": FORMATS[rule.format].has_infinity,
        "POW2": rule.pow2,
        "SCALING": rule.scaling,
        "SOURCE": rule.source,
        "TURNED": rule.turned,
    }
    numbers = {key: int(each) for key, each in switches.items()}
    return compiler.source_with(file, {"FORMAT": f'"{rule.format}"', **numbers})


@functools.cache
def _kernel(name: str, dtype: torch.dtype, rule: Rule, device: int) -> driver.Kernel:
    cubin = compiler.cubin_for(source_of("delayed.cu" if name == "push_amaxes" else "quantise.cu", dtype, rule))
    return driver.Kernel(cubin, name, threads=THREADS, shared_bytes=0)


@torch.library.custom_op("fp8gate::quantise", mutates_args=())
def _cast_operator(
    x: Tensor,
    extra: Tensor | None,
    scale: Tensor | None,
    name: str,
    scaling: int,
    source: int,
    pow2: bool,
    turned: bool,
    largest: float,
    amax_floor: float,
) -> list[Tensor]:
    return _launch(x, extra, scale, Rule(name, scaling, source, pow2, turned, largest, amax_floor))


@_cast_operator.register_fake
def _outputs_like(x: Tensor, extra: Tensor | None, scale: Tensor | None, *fields: Any) -> list[Tensor]:
    rule = Rule(*fields)
    outputs = [x.new_empty_strided(shape, strides, dtype=dtype) for shape, strides, dtype in _layouts(x.shape, rule)]
    return [*outputs, x.new_empty((), dtype=torch.float32)] if rule.scaling == GIVEN else outputs


def push(histories: list[Tensor], scales: list[Tensor], amaxes: Tensor, pow2: bool, limits: list[float]) -> None:
    """`DelayedScales.push` for each layer, on contiguous float32 tensors. `limits` are the floats of `Push`."""
    (_push_operator if torch.compiler.is_compiling() else _push)(histories, scales, amaxes, pow2, limits)


def _push(histories: list[Tensor], scales: list[Tensor], amaxes: Tensor, pow2: bool, limits: list[float]) -> None:
    (roles, length), device = histories[0].shape, amaxes.get_device()
    with driver.context(device):
        kernel = _kernel("push_amaxes", torch.float32, Rule("e4m3", GIVEN, ITSELF, pow2, False, 0.0, 0.0), device)
        for first in range(0, len(scales), LAYERS_A_PUSH):
            layers = list(zip(histories[first:], scales[first : first + LAYERS_A_PUSH], strict=False))
            table = address_table([tensor for layer in layers for tensor in layer])
            argument = PUSH.pack(amaxes.data_ptr() + 4 * roles * first, length, *limits, table)
            kernel.launch((roles, len(layers)), argument, device)


def address_table(tensors: Sequence[Tensor]) -> bytes:
    """As part of a kernel's argument it needs no copy to the device, and a CUDA graph keeps it."""
    return struct.pack(f"<{len(tensors)}Q", *map(Tensor.data_ptr, tensors))


_push_operator = torch.library.custom_op("fp8gate::push_amaxes", _push, mutates_args=("histories", "scales"))
