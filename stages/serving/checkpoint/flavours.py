"""Changing the flavour of FP8 values.

A finite byte is worth half as much in FNUZ as in OCP. So a block *shifts*: it keeps its bytes, and its descale doubles
or halves. A block that cannot shift keeps its descale, and its values are cast again.
"""

import functools
from dataclasses import dataclass

import torch
from torch import Tensor

from fp8gate.kernels.blocks import block_amax, block_of, times_grid
from fp8gate.kernels.formats import FORMATS, Format, decode, decode_e8m0, encode, encode_e8m0, format_of
from fp8gate.kernels.quantise import Quantised

CODES = 256
EXPONENTS_ONLY = (torch.uint8, torch.float8_e8m0fnu)
"""The dtypes in which checkpoints keep E8M0 descales."""


def flavour_of(format_: Format) -> str:
    return "fnuz" if format_.name.endswith("fnuz") else "ocp"


def in_flavour(format_: Format, flavour: str) -> Format:
    return FORMATS[format_.name.removesuffix("fnuz") + "fnuz" * (flavour == "fnuz")]


def shift(source: str, target: str) -> float:
    """What a descale is multiplied by."""
    return 1.0 if source == target else 2.0 if target == "fnuz" else 0.5


def descale_values(stored: Tensor) -> Tensor:
    """Float64, whatever the dtype on disk."""
    return (decode_e8m0(stored.view(torch.uint8)) if stored.dtype in EXPONENTS_ONLY else stored).double()


def descale_as(values: Tensor, dtype: torch.dtype) -> Tensor:
    return encode_e8m0(values).view(dtype) if dtype in EXPONENTS_ONLY else values.to(dtype)


def holds(dtype: torch.dtype, values: Tensor) -> Tensor:
    """Which of these descales the dtype keeps exactly."""
    return descale_values(descale_as(values, dtype)) == values


@dataclass
class Tally:
    """Of one tensor, over its pieces."""

    changed: int = 0
    largest_change: float = 0.0
    """Of a dequantised value."""
    nans: int = 0
    """In the source. They stay NaN."""


class Recoder:
    def __init__(self, source: Format, flavour: str) -> None:
        self.target, self.factor = in_flavour(source, flavour), shift(flavour_of(source), flavour)
        values = decode(torch.arange(CODES, dtype=torch.uint8), source.name)
        # Each table has the shifted entries, then those for a block that keeps its descale.
        wanted = torch.cat([values / self.factor, values])
        self._codes = encode(wanted, self.target.name)
        got = decode(self._codes, self.target.name)
        self._nan = wanted.isnan()
        self._changed = (got != wanted) & ~self._nan
        self._change = torch.where(self._changed & wanted.isfinite(), (got - wanted).abs(), 0)
        self._blocking = (self._change[:CODES] > 0).float()
        self.always_shifts = not self._blocking.any()

    def blocked(self, data: Tensor, block: tuple[int, int]) -> Tensor:
        """The blocks that hold a value whose byte is NaN or infinity in the other flavour, such as FNUZ's 240."""
        return block_amax(_look_up(self._blocking, data.view(torch.uint8).int()), block) > 0

    def recode(self, data: Tensor, descale: Tensor, kept: Tensor, tally: Tally) -> Tensor:
        """`descale` is the new grid, and `kept` marks the blocks in which that is still the old one."""
        index = data.view(torch.uint8).int()
        if kept.any():
            index += times_grid(torch.full_like(index, CODES), kept.int())
        counts = torch.bincount(index.view(-1), minlength=2 * CODES)
        tally.nans += int(counts[self._nan].sum())
        if changed := int(counts[self._changed].sum()):
            tally.changed += changed
            change = times_grid(_look_up(self._change, index), descale.float().abs())
            tally.largest_change = max(tally.largest_change, float(change.max()))
        return _look_up(self._codes, index).view(self.target.dtype)


@functools.cache
def recoder(source: Format, flavour: str) -> Recoder:
    return Recoder(source, flavour)


def to_flavour(weight: Quantised, flavour: str) -> Quantised:
    """What `port` writes, for a matrix on the CPU."""
    if flavour_of(source := format_of(weight.data)) == flavour:
        return weight
    table = recoder(source, flavour)
    kept = ~holds(weight.descale.dtype, weight.descale.double() * table.factor)
    if not table.always_shifts:
        kept |= table.blocked(weight.data, block_of(weight.data, weight.descale))
    descale = torch.where(kept, weight.descale, weight.descale * table.factor)
    return Quantised(table.recode(weight.data, descale, kept, Tally()), descale)


def _look_up(table: Tensor, index: Tensor) -> Tensor:
    return table.index_select(0, index.reshape(-1)).view(index.shape)
