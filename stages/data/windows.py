"""Batches of token windows, in an order that depends on the seed alone."""

import functools
from collections.abc import Iterator

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fp8gate.conf.schema import TrainConfig
from fp8gate.stages.data.corpus import Corpus
from fp8gate.validation.errors import CannotJudge


class Windows:
    """Each row is `sequence_length + 1` tokens. No window comes twice before all have come once."""

    def __init__(self, corpus: Corpus, train: TrainConfig) -> None:
        self.corpus, self.length, self.batch_size = corpus, train.sequence_length, train.batch_size
        self.count = (len(corpus.train) - 1) // self.length
        self.held_out_count = (len(corpus.held_out) - 1) // self.length
        self.held_out_batches = min(train.evaluation_batches, self.held_out_count // self.batch_size)
        if self.held_out_batches < 1 or self.count < self.batch_size:
            raise CannotJudge(
                f"the data is too short: {len(corpus.train):,} tokens to train on and {len(corpus.held_out):,} held "
                f"out, but one batch takes {self.batch_size * self.length + 1:,}"
            )

    def train(self, seed: int, step: int) -> Tensor:
        """The batch of a step, counted from 0."""
        positions = (divmod(step * self.batch_size + row, self.count) for row in range(self.batch_size))
        windows = np.array([_order(self.count, seed, epoch)[index] for epoch, index in positions])
        return self._rows(self.corpus.train, windows)

    def held_out(self) -> Iterator[Tensor]:
        """The same windows for every arm, spread evenly over the held-out part."""
        rows = self.held_out_batches * self.batch_size
        windows = np.arange(rows) * self.held_out_count // rows
        for first in range(self.held_out_batches):
            yield self._rows(self.corpus.held_out, windows[first :: self.held_out_batches])

    def _rows(self, tokens: NDArray[np.integer], windows: NDArray[np.int64]) -> Tensor:
        return torch.from_numpy(tokens[windows[:, None] * self.length + np.arange(self.length + 1)].astype(np.int64))


@functools.lru_cache(maxsize=2)
def _order(count: int, seed: int, epoch: int) -> NDArray[np.int64]:
    return np.random.default_rng([seed, epoch]).permutation(count)
