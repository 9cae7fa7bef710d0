"""Runs one product on the Hopper kernel. All that depends only on shapes and strides is worked out once."""

import functools
import struct
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from fp8gate.kernels.blocks import block_of
from fp8gate.kernels.hopper import compiler, driver, plan
from fp8gate.kernels.hopper.plan import STAGE_K, Tile, Variant, ceil_div
from fp8gate.kernels.recipes import WHOLE

FORMAT_NAMES = {torch.float8_e4m3fn: "e4m3", torch.float8_e5m2: "e5m2"}
ALIGNMENT = 16
"""Bytes. The copy engine needs it of every address and row pitch."""
INDEX_LIMIT = 2**31 - 2**13
"""The kernel indexes in 32 bits, and may look a few tiles past an edge."""
PROBLEM = struct.Struct("<128s128s128s Q24s Q24s 3Q 32s 8x")
"""`Problem` in layout.cuh, padded to its alignment."""
GRID = struct.Struct("<5I 4x")
SIZES = struct.Struct("<8i")
MAILBOX_BYTES = 8 * (2 * 4096 + 32)
"""For each block that sums half of K: its eight warps' sums and flags."""

# Roughly the M * N * K from which a transposing copy of row-major descales beats gathering them, by column_scales.
WORTH_A_COPY = {False: 2**35, True: 2**33}


@dataclass(frozen=True, kw_only=True)
class Operand:
    """What a launch needs to know of a matrix and its descales, apart from where they are."""

    rows: int
    dtype: torch.dtype
    block: tuple[int, int]
    descale_strides: tuple[int, ...]
    descale_aligned: bool

    @classmethod
    def of(cls, matrix: Tensor, descale: Tensor) -> Self:
        return cls(
            rows=matrix.shape[0],
            dtype=matrix.dtype,
            block=block_of(matrix, descale),
            descale_strides=descale.stride(),
            descale_aligned=descale.data_ptr() % ALIGNMENT == 0,
        )

    @property
    def can_load_in_bulk(self) -> bool:
        """Whether it can once its descales are aligned and column-major."""
        return self.block[0] == 1 and self.rows % 4 == 0

    @property
    def loads_in_bulk(self) -> bool:
        columns_aligned = self.block[1] == WHOLE or self.descale_strides[1] % 4 == 0
        return self.can_load_in_bulk and self.descale_aligned and self.descale_strides[0] == 1 and columns_aligned

    def grid(self, k: int, *, copied: bool) -> bytes:
        """`Grid` in layout.cuh, less its address."""
        block_rows, block_k = self.block
        row_stride, k_stride = (1, self.rows) if copied else self.descale_strides
        rows = (0, 0) if block_rows == WHOLE else (row_stride, block_rows.bit_length() - 1)
        along_k = (0, 0) if block_k == WHOLE else (k_stride, (block_k // STAGE_K).bit_length() - 1)
        if ((self.rows - 1) >> rows[1]) * rows[0] + ((k - 1) // STAGE_K >> along_k[1]) * along_k[0] > INDEX_LIMIT:
            raise ValueError(f"descale strides {self.descale_strides} span over 2^31 elements: pass a contiguous copy")
        return GRID.pack(rows[0], along_k[0], rows[1], along_k[1], (k - 1) // STAGE_K)


def promotion_interval(block_k: int) -> int:
    return plan.LONGEST_INTERVAL if block_k == WHOLE else min(block_k, plan.LONGEST_INTERVAL)


@functools.cache
def kernel_for(variant: Variant, device: int) -> driver.Kernel:
    cubin = compiler.cubin_for(compiler.source_with("gemm.cu", variant.macros()))
    with driver.context(device):
        return driver.Kernel(cubin, "block_scaled_gemm", threads=plan.THREADS, shared_bytes=variant.shared_bytes)


class Launch:
    """A prepared product, to be called with these tensors or any like them. None of M, N and K is zero.

    `interval` and `tile` overrule the usual choices, for measurements and tests.
    """

    def __init__(self, *tensors: Tensor, interval: int | None = None, tile: Tile | None = None) -> None:
        a, b = Operand.of(*tensors[:2]), Operand.of(*tensors[2:])
        k, device = tensors[0].shape[1], tensors[0].device.index
        shape = (a.rows, b.rows, k)
        if max(shape) > INDEX_LIMIT:
            raise ValueError(f"M, N and K must be at most {INDEX_LIMIT}, got {shape}")
        column_scales = b.block[0] != WHOLE and b.block[0] < 128
        shortest_block = min(side or INDEX_LIMIT for side in (a.block[1], b.block[1]))
        interval = interval or (promotion_interval(shortest_block) if k > STAGE_K else STAGE_K)
        if interval > shortest_block:
            raise ValueError(f"a promotion interval of {interval} would cross scale blocks of {shortest_block}")
        multiprocessors = torch.cuda.get_device_properties(device).multi_processor_count
        tile = tile or plan.choose_tile(shape, interval, multiprocessors, column_scales=column_scales)

        by_row = (a, b) if column_scales else (a,)
        copy = a.rows * b.rows * k >= WORTH_A_COPY[column_scales] and all(each.can_load_in_bulk for each in by_row)
        self._copy_a = copy and not a.loads_in_bulk
        self._copy_b = copy and column_scales and not b.loads_in_bulk
        self.variant = Variant(
            tile=tile,
            interval=interval,
            column_scales=column_scales,
            bulk_scales=copy or all(each.loads_in_bulk for each in by_row),
            formats=(FORMAT_NAMES[a.dtype], FORMAT_NAMES[b.dtype]),
        )
        work = plan.schedule(tile, shape, interval, multiprocessors)
        self._a_grid, self._b_grid = a.grid(k, copied=self._copy_a), b.grid(k, copied=self._copy_b)
        self._sizes = SIZES.pack(1, 0, a.rows, b.rows, work.steps, work.tiles_m, work.tiles_n, work.band)
        self._blocks = work.clusters * plan.CLUSTER_BLOCKS
        self._mailbox_bytes = self._blocks * MAILBOX_BYTES if tile.halves > 1 else 0
        self._a_box, self._b_box = tile.rows // tile.blocks_along("n"), tile.columns // tile.blocks_along("m")
        self._c_box = 64 if tile.persistent else 16
        self._n = b.rows
        self._c_shape = (a.rows, ceil_div(2 * b.rows, ALIGNMENT) * ALIGNMENT // 2)
        self._device = device
        self._context = driver.context(device)
        self._kernel = kernel_for(self.variant, device)

    def __call__(self, a: Tensor, a_descale: Tensor, b: Tensor, b_descale: Tensor) -> Tensor:
        a, b = _aligned(a), _aligned(b)
        if self._copy_a:
            a_descale = _column_major(a_descale)
        if self._copy_b:
            b_descale = _column_major(b_descale)
        c = a.new_empty(self._c_shape, dtype=torch.bfloat16)
        mailboxes = a.new_empty(self._mailbox_bytes, dtype=torch.uint8) if self._mailbox_bytes else None
        with self._context:
            problem = PROBLEM.pack(
                driver.tensor_map(a.data_ptr(), a.shape, a.stride(0), 1, self._a_box),
                driver.tensor_map(b.data_ptr(), b.shape, b.stride(0), 1, self._b_box),
                driver.tensor_map(c.data_ptr(), self._c_shape, 2 * self._c_shape[1], 2, self._c_box),
                a_descale.data_ptr(),
                self._a_grid,
                b_descale.data_ptr(),
                self._b_grid,
                0,
                c.data_ptr(),
                0 if mailboxes is None else mailboxes.data_ptr(),
                self._sizes,
            )
            self._kernel.launch((self._blocks, 1), problem, self._device)
        return c if self._c_shape[1] == self._n else c[:, : self._n].clone(memory_format=torch.contiguous_format)


def _aligned(matrix: Tensor) -> Tensor:
    """The matrix itself if the copy engine can read it, else a row-major copy with K padded by zeros."""
    (rows, k), (pitch, step) = matrix.shape, matrix.stride()
    if step == 1 and pitch >= k and (matrix.data_ptr() | pitch | k) % ALIGNMENT == 0:
        return matrix
    copy = matrix.new_empty((rows, k + -k % ALIGNMENT), dtype=torch.uint8)
    copy[:, :k] = matrix.view(torch.uint8)
    copy[:, k:] = 0
    return copy


def _column_major(grid: Tensor) -> Tensor:
    return grid.detach().T.clone(memory_format=torch.contiguous_format)
