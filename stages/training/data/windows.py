"""Batches of token windows or of a dataset's examples, in an order that depends on the seed alone."""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fp8gate.conf.schema import TrainConfig
from fp8gate.stages.training.data.corpus import Tokens
from fp8gate.validation.errors import CannotJudge

LARGEST_SHUFFLE = 1 << 24
"""Examples. Of more, the order is a random stride, which needs no table."""


class Windows:
    """Runs of tokens as examples of `length + 1`: a target for each input."""

    def __init__(self, runs: Sequence[Tokens], length: int) -> None:
        self.runs, self.length = runs, length
        self._starts = np.cumsum([0, *(max(0, len(run) - 1) // length for run in runs)])

    def __len__(self) -> int:
        return int(self._starts[-1])

    def __getitem__(self, index: int) -> Tensor:
        run = int(self._starts.searchsorted(index, side="right")) - 1
        start = (index - int(self._starts[run])) * self.length
        return torch.from_numpy(self.runs[run][start : start + self.length + 1].astype(np.int64))


class Shuffled:
    """No training example comes twice before all have come once."""

    def __init__(self, train: Any, held_out: Any, settings: TrainConfig, collate: Callable[[list[Any]], Any]) -> None:
        """`train` and `held_out` have a length and take an index."""
        self._train, self._held_out, self._collate, self._size = train, held_out, collate, settings.batch_size
        self._held_out_batches = min(settings.evaluation_batches, len(held_out) // self._size)
        if self._held_out_batches < 1 or len(train) < self._size:
            raise CannotJudge(
                f"the data is too short: {len(train):,} examples to train on and {len(held_out):,} held out, "
                f"but one batch takes {self._size}"
            )

    def train(self, seed: int, step: int) -> Any:
        """The batch of a step, counted from 0."""
        count = len(self._train)
        positions = (divmod(step * self._size + row, count) for row in range(self._size))
        return self._collate([self._train[_order(count, seed, epoch)(index)] for epoch, index in positions])

    def held_out(self) -> Iterator[Any]:
        """The same examples for every arm, spread evenly over the held-out part."""
        rows = self._held_out_batches * self._size
        for first in range(self._held_out_batches):
            places = range(first, rows, self._held_out_batches)
            yield self._collate([self._held_out[place * len(self._held_out) // rows] for place in places])


@functools.lru_cache(maxsize=2)
def _order(count: int, seed: int, epoch: int) -> Callable[[int], int]:
    random = np.random.default_rng([seed, epoch])
    if count <= LARGEST_SHUFFLE:
        table: NDArray[np.int64] = random.permutation(count)
        return lambda index: int(table[index])
    offset, stride = (int(each) for each in random.integers(1, count, 2))
    while math.gcd(stride, count) > 1:
        stride += 1
    return lambda index: (offset + stride * index) % count
