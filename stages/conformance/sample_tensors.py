"""Seeded test data, and the memory layouts in which it is handed over."""

import zlib

import numpy as np
import torch
from torch import Tensor

from fp8gate.stages.conformance import definition

LAYOUTS = ("contiguous", "padded", "transposed", "strided")
PADDING = 16
"""Elements on each side of a padded matrix: the alignment that FP8 GEMMs ask for."""
DIRT = 0x7B
"""The byte that surrounds a padded or strided matrix: large and finite in every format, FP8 or wider."""
SMALLEST_BLOCK = 32
"""MX's. The data varies from one such block to the next."""


def stream(seed: int, name: str) -> torch.Generator:
    """A case's own random stream, so that no case depends on another or disturbs the caller's."""
    return torch.Generator().manual_seed(zlib.crc32(f"{seed} {name}".encode()))


def round_up(length: int, multiple: int) -> int:
    return -(-length // multiple) * multiple


def in_bf16(x: Tensor) -> Tensor:
    """Values that are the same whether or not a library casts them to BF16 first."""
    return x.bfloat16().float()


def draw(kind: str, rows: int, columns: int, random: torch.Generator) -> Tensor:
    """A float32 matrix of BF16 values of about unit size."""
    x = torch.randn(rows, columns, generator=random)
    match kind:
        case "normal":
            pass
        case "varied":
            for block in ((1, SMALLEST_BLOCK), (SMALLEST_BLOCK, 1), (128, 128)):
                x *= _per_block(rows, columns, block, random)
        case "heavy":
            x *= torch.randn(rows, columns, generator=random).mul(2.5).exp()
        case "wild":
            x *= torch.randn(rows, columns, generator=random).mul(4).exp()
        case "positive":
            x = x.abs() + 0.5
        case "sparse":
            x[1::5], x[:, 2::7] = 0, 0
            x[-min(128, rows // 2) :, -min(128, columns // 2) :] = 0
        case "zero":
            x.zero_()
        case _:
            raise ValueError(f"unknown kind of data {kind!r}")
    return in_bf16(x)


def _per_block(rows: int, columns: int, block: tuple[int, int], random: torch.Generator) -> Tensor:
    """Factors from 1/3 to 3: enough to tell neighbouring scales apart, too little for one block to hide another."""
    grid = 3 ** (2 * torch.rand(-(-rows // block[0]), -(-columns // block[1]), generator=random) - 1)
    return grid.repeat_interleave(block[0], 0).repeat_interleave(block[1], 1)[:rows, :columns]


def with_amax(x: Tensor, amax: float) -> Tensor:
    """`x` stretched so that its amax is exactly the BF16 value nearest to `amax`."""
    return in_bf16(x / x.abs().max() * in_bf16(torch.tensor(amax)))


def codes_and_ties(name: str, step: float) -> Tensor:
    """Every finite value of a format, every tie between two, and each tie moved both ways by `step` (relative)."""
    ties = definition.ties(name)
    values = torch.from_numpy(np.concatenate([definition.magnitudes(name), ties, ties * (1 + step), ties * (1 - step)]))
    return torch.cat([values, -values]).float()


def at_unit_scale(values: Tensor, name: str, side: int, random: torch.Generator) -> Tensor:
    """All `values`, shuffled, in a square with the format's largest in each 32 along either axis."""
    index = torch.arange(side)
    free = (index[:, None] - index) % SMALLEST_BLOCK != 0
    x = torch.full((side, side), definition.largest(name))
    x[free] = values[torch.randperm(int(free.sum()), generator=random) % len(values)]
    return x


class Handed:
    """A private copy of a matrix in some layout, which can tell whether its receiver wrote to it or around it."""

    def __init__(self, x: Tensor, layout: str, device: torch.device) -> None:
        rows, columns = x.shape
        width = round_up(columns, PADDING) + 2 * PADDING
        size, strides, offset = {
            "contiguous": (rows * columns, (max(columns, 1), 1), 0),
            "transposed": (rows * columns, (1, max(rows, 1)), 0),
            "padded": ((rows + 2 * PADDING) * width, (width, 1), PADDING * width + PADDING),
            "strided": (2 * rows * columns, (max(2 * columns, 1), 2), 0),
        }[layout]
        raw = {1: torch.uint8, 2: torch.int16, 4: torch.int32}[x.element_size()]
        before = torch.full((max(size, 1) * x.element_size(),), DIRT, dtype=torch.uint8).view(raw)
        before.as_strided(x.shape, strides, offset).copy_(x.view(raw))
        self._before = before.to(device)
        self._buffer = self._before.clone()
        self.tensor = self._buffer.view(x.dtype).as_strided(x.shape, strides, offset).detach()

    def refill(self, x: Tensor) -> None:
        """New values in the same memory."""
        raw = x.view(self._before.dtype)
        self._before.as_strided(x.shape, self.tensor.stride(), self.tensor.storage_offset()).copy_(raw)
        self._buffer.copy_(self._before)

    @property
    def intact(self) -> bool:
        return torch.equal(self._buffer, self._before)
