"""Grids with one entry per block of a matrix."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from fp8gate.kernels.recipes import WHOLE


def block_of(matrix: Tensor, grid: Tensor) -> tuple[int, int]:
    """The block that a grid implies. Each side is a power of two, or WHOLE."""
    if matrix.ndim != 2 or grid.ndim != 2:
        raise ValueError(f"expected a matrix and a 2-D grid, got shapes {tuple(matrix.shape)} and {tuple(grid.shape)}")
    return _side(matrix.shape[0], grid.shape[0]), _side(matrix.shape[1], grid.shape[1])


def _side(length: int, blocks: int) -> int:
    if blocks == 1 or length == blocks == 0:
        return WHOLE
    side = 1
    while blocks and side * blocks < length:
        side *= 2
    if -(-length // side) != blocks:
        raise ValueError(f"{blocks} scales cannot cover an axis of {length} with blocks whose side is a power of two")
    return side


def amax(x: Tensor) -> Tensor:
    """The largest magnitude as a float32 scalar: 0 for an empty tensor, NaN if it holds one."""
    return x.detach().abs().amax().float() if x.numel() else x.new_zeros((), dtype=torch.float32)


def block_amax(x: Tensor, block: tuple[int, int]) -> Tensor:
    """Each block's largest magnitude as float32; NaN if it holds one."""
    if x.numel() == 0:
        grid = [-(-length // side) if side else 1 for length, side in zip(x.shape, block, strict=True)]
        return x.new_zeros(grid, dtype=torch.float32)
    if _is_transposed(x):
        return block_amax(x.T, (block[1], block[0])).T
    return _tiles(x, block).abs().amax(dim=(1, 3)).float()


def times_grid(x: Tensor, grid: Tensor) -> Tensor:
    """Every element times its block's entry."""
    block = block_of(x, grid)
    if x.numel() == 0:
        return x.to(torch.result_type(x, grid))
    if max(block) <= 1:
        return x * grid
    return _times_tiles(x.T, grid.T, (block[1], block[0])).T if _is_transposed(x) else _times_tiles(x, grid, block)


def _times_tiles(x: Tensor, grid: Tensor, block: tuple[int, int]) -> Tensor:
    tiles = _tiles(x, block)
    down, rows, across, columns = tiles.shape
    product = (tiles * grid.reshape(down, 1, across, 1)).reshape(down * rows, across * columns)
    return product if product.shape == x.shape else product[: x.shape[0], : x.shape[1]]


def _is_transposed(x: Tensor) -> bool:
    """Working in memory order saves a copy."""
    return not x.is_contiguous() and x.T.is_contiguous()


def _tiles(x: Tensor, block: tuple[int, int]) -> Tensor:
    """`[grid rows, block rows, grid columns, block columns]`, with ragged edges filled with zeros."""
    height, width = x.shape
    rows, columns = min(block[0] or height, height), min(block[1] or width, width)
    below, beside = -height % rows, -width % columns
    if below or beside:
        x = pad(x, (0, beside, 0, below))
    return x.reshape((height + below) // rows, rows, (width + beside) // columns, columns)
