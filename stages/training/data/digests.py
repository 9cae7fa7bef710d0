"""Hashes of data."""

import hashlib
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.utils._pytree import tree_leaves

CHUNK = 1 << 20
MOST_CHUNKS = 256
"""Of one token file. A longer one is known by its length and this many chunks, spread evenly."""


def tensors_digest(nested: Any) -> str:
    digest = hashlib.sha256()
    for leaf in tree_leaves(nested):
        if isinstance(leaf, Tensor):
            digest.update(f"{leaf.dtype}{list(leaf.shape)}".encode())
            digest.update(leaf.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
        elif isinstance(leaf, str | int | float):
            digest.update(repr(leaf).encode())
    return digest.hexdigest()


def chunks(tokens: NDArray[np.integer]) -> Iterator[NDArray[np.integer]]:
    step = max(CHUNK, len(tokens) // MOST_CHUNKS)
    return (tokens[start : start + CHUNK] for start in range(0, len(tokens), step))
