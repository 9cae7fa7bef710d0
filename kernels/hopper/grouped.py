"""The functions of `kernels/sliced.py` as one launch each. The host never reads the offsets."""

import functools
import struct
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from fp8gate.kernels import sliced
from fp8gate.kernels.formats import format_named
from fp8gate.kernels.hopper import casts, compiler, driver, launch, plan
from fp8gate.kernels.hopper.plan import STAGE_K, Tile, Variant, ceil_div

INPUT_DTYPES = casts.INPUT_DTYPES
MOST_MATRICES = 256
CAST_OF_TOKENS = struct.Struct("<10Q 4i 2f 8s")
CAST_OF_WEIGHTS = struct.Struct(f"<10Q 4i 2f {8 * MOST_MATRICES}s")
"""`Cast` in slices.cu."""
WIDE_BESIDE = replace(plan.WIDE, name="wide-beside", pair="n")
"""Its clusters cover 128 rows, not 256, so half as many are wasted at the end of each group."""
SCALINGS = {"blockwise": (casts.STRIPS, casts.TILES), "rowwise": (casts.LINES,) * 2, "tensorwise": (casts.TENSOR,) * 2}
"""Of tokens and of weights."""


def cast(
    x: Tensor | Sequence[Tensor],
    offsets: Tensor | None,
    name: str,
    rule: str,
    floor: float,
    turned: bool,
    blocks: str = "blockwise",
    scales: Tensor | None = None,
    source: int = casts.ITSELF,
    extra: Tensor | None = None,
    order: Tensor | None = None,
) -> list[Tensor]:
    outputs = sliced.operands_like(x, offsets, name, rule, floor, turned, blocks, scales, source, extra, order)
    groups, rows, columns = sliced.sides_of(x, offsets, source, order)
    if not isinstance(x, Tensor) and groups > MOST_MATRICES:
        x = torch.stack(list(x))
    whole, apart = (dense(x), []) if isinstance(x, Tensor) else (None, [dense(matrix) for matrix in x])
    first, weights = apart[0] if whole is None else whole, offsets is None
    scaling = casts.GIVEN if scales is not None else SCALINGS[blocks][weights]
    amaxes = None
    if scaling == casts.GIVEN:
        amaxes = outputs[-1].zero_()
    elif scaling in (casts.TENSOR, casts.LINES):
        count = groups if scaling == casts.TENSOR else (groups if weights else 1) * rows + groups * columns
        amaxes = first.new_zeros(count, dtype=torch.float32)
    data, descale, turned_data, turned_descale = outputs[:4] if turned else outputs[:2] * 2
    inputs = (whole, None if extra is None else dense(extra), order, scales, amaxes)
    tensors = (*inputs, data, turned_data, descale, turned_descale, offsets)
    top_k = 1 if order is None else rows // max(1, len(first))
    sizes = (groups, rows, columns, top_k, format_named(name).largest, floor)
    addresses = (0 if tensor is None else tensor.data_ptr() for tensor in tensors)
    argument = (CAST_OF_WEIGHTS if weights else CAST_OF_TOKENS).pack(*addresses, *sizes, casts.address_table(apart))
    # The tokens past the last offset are one more group.
    down = groups * ceil_div(rows, STAGE_K) if weights else sliced.first_slice(rows, groups + 1)
    across = ceil_div(columns, STAGE_K) // (2 if source == casts.SWIGLU_GRADIENT else 1)
    dtype, device = first.dtype if source == casts.ITSELF else torch.bfloat16, first.get_device()
    with driver.context(device):
        for kernel in _cast_kernels(dtype, name, rule, weights, turned, scaling, source, device):
            kernel.launch((down * across, 1), argument, device)
    return outputs


def dense(x: Tensor) -> Tensor:
    """x itself if a kernel can take it by its address, else a copy."""
    if x.is_contiguous() and x.data_ptr() % launch.ALIGNMENT == 0:
        return x
    return x.detach().clone(memory_format=torch.contiguous_format)


def by_rows(
    a: Tensor, a_descale: Tensor, b: Tensor, b_descale: Tensor, offsets: Tensor, tile: Tile | None = None
) -> Tensor:
    """`tile` overrules the usual choice, for measurements and tests."""
    (_, tokens, _), n, groups = a.shape, b.shape[1], offsets.shape[0]
    c = a.new_empty((tokens, n), dtype=torch.bfloat16)
    if tokens:
        tile = tile or (plan.TALL if _has_column_scales(b, b_descale) else tile_by_rows(tokens, n, groups))
        _multiply("BY_ROWS", tile, a, a_descale, b, b_descale, offsets, tokens, c)
    return c


def by_k(a: Tensor, a_descale: Tensor, b: Tensor, b_descale: Tensor, offsets: Tensor, tokens: int) -> Tensor:
    c = a.new_empty((offsets.shape[0], a.shape[1], b.shape[1]), dtype=torch.bfloat16)
    tile = plan.TALL if _has_column_scales(b, b_descale) else plan.WIDE
    _multiply("BY_K", tile, a, a_descale, b, b_descale, offsets, tokens, c)
    return c


def tile_by_rows(tokens: int, n: int, groups: int) -> Tile:
    """The one that computes less beyond the edges, if each group wastes half a cluster's rows. Both sum alike."""

    def area(tile: Tile) -> int:
        rows, columns = tile.cluster_shape
        return (tokens + groups * rows // 2) * ceil_div(n, columns) * columns

    return min((plan.WIDE, WIDE_BESIDE), key=area)


def _has_column_scales(b: Tensor, b_descale: Tensor) -> bool:
    return b_descale.shape[1] == b.shape[1]


def cast_source(
    dtype: torch.dtype,
    name: str,
    rule: str,
    weights: bool,
    turned: bool,
    scaling: int | None = None,
    source: int = casts.ITSELF,
) -> str:
    switches = {
        "INPUT": INPUT_DTYPES.index(dtype),
        "KEEPS_INFINITY": format_named(name).has_infinity,
        "POW2": rule == "pow2",
        "WEIGHTS": weights,
        "TURNED": turned,
        "SCALING": SCALINGS["blockwise"][weights] if scaling is None else scaling,
        "SOURCE": source,
    }
    return compiler.source_with("slices.cu", {"FORMAT": f'"{name}"'} | {key: int(on) for key, on in switches.items()})


@functools.cache
def _cast_kernels(
    dtype: torch.dtype, name: str, rule: str, weights: bool, turned: bool, scaling: int, source: int, device: int
) -> list[driver.Kernel]:
    """In the order of their launches."""
    cubin = compiler.cubin_for(cast_source(dtype, name, rule, weights, turned, scaling, source))
    names = ("measure_slices", "cast_slices") if scaling in (casts.TENSOR, casts.LINES) else ("cast_slices",)
    return [driver.Kernel(cubin, kernel, threads=casts.THREADS, shared_bytes=0) for kernel in names]


@functools.cache
def _prepared(grouping: str, tile: Tile, a: torch.dtype, b: torch.dtype, device: int) -> tuple[driver.Kernel, int]:
    """The kernel, and the blocks that fill the GPU."""
    variant = Variant(
        tile=tile,
        interval=STAGE_K,
        column_scales=tile.columns == STAGE_K,
        bulk_scales=True,
        formats=(launch.FORMAT_NAMES[a], launch.FORMAT_NAMES[b]),
        grouping=grouping,
    )
    multiprocessors = torch.cuda.get_device_properties(device).multi_processor_count
    return launch.kernel_for(variant, device), max(1, multiprocessors // plan.CLUSTER_BLOCKS) * plan.CLUSTER_BLOCKS


def _multiply(
    grouping: str,
    tile: Tile,
    a: Tensor,
    a_descale: Tensor,
    b: Tensor,
    b_descale: Tensor,
    offsets: Tensor,
    tokens: int,
    c: Tensor,
) -> None:
    (a_slices, m, _), (b_slices, n, _), groups, device = a.shape, b.shape, offsets.shape[0], a.device.index
    if max(a_slices * m, (a_slices + b_slices) * n, c.numel() // n) > launch.INDEX_LIMIT:
        raise ValueError(f"operands of shapes {tuple(a.shape)} and {tuple(b.shape)} have over 2^31 rows of 128")
    kernel, blocks = _prepared(grouping, tile, a.dtype, b.dtype, device)
    rows, columns = tile.cluster_shape
    tiles_m, tiles_n = ceil_div(m, rows), ceil_div(n, columns)
    if grouping == "BY_K":
        blocks = min(blocks, groups * tiles_m * tiles_n * plan.CLUSTER_BLOCKS)
    b_shift = 0 if _has_column_scales(b, b_descale) else STAGE_K.bit_length() - 1
    with driver.context(device):
        problem = launch.PROBLEM.pack(
            driver.tensor_map(a.data_ptr(), (a_slices * m, STAGE_K), STAGE_K, 1, tile.rows // tile.blocks_along("n")),
            driver.tensor_map(
                b.data_ptr(), (b_slices * n, STAGE_K), STAGE_K, 1, tile.columns // tile.blocks_along("m")
            ),
            driver.tensor_map(c.data_ptr(), (c.numel() // n, n), 2 * n, 2, 64),
            a_descale.data_ptr(),
            launch.GRID.pack(1, a_descale.shape[1], 0, 0, a_slices - 1),
            b_descale.data_ptr(),
            launch.GRID.pack(b_descale.stride(1), b_descale.stride(0), b_shift, 0, b_slices - 1),
            offsets.data_ptr(),
            c.data_ptr(),
            0,
            launch.SIZES.pack(groups, tokens, m, n, a_slices, tiles_m, tiles_n, plan.BAND_ROWS // rows),
        )
        kernel.launch((blocks, 1), problem, device)
