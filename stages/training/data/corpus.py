"""Text as tokens, split into training and held-out parts that share nothing."""

import hashlib
import importlib.util
import sysconfig
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from fp8gate.stages.training.data.documents import files_under

Tokens = NDArray[np.integer]

BYTE_VOCABULARY = 256
HELD_OUT_SHARE = 0.05
LEAST_DOCUMENTS_TO_SPLIT = 40
"""With fewer, holding out whole ones would leave too few to be typical."""
BYTES_PER_TOKEN = 6
"""More than any usual tokenizer needs. Text beyond what a run can use is not tokenised."""
LEAST_BYTES_TOKENISED = 4 << 20
NOT_LIBRARY_SOURCE = frozenset({"site-packages", "dist-packages", "test", "tests", "idle_test", "__pycache__"})
"""Folders whose presence depends on how Python was installed."""


@dataclass(frozen=True, eq=False)
class Corpus:
    """Each part is a sequence of runs of tokens, such as one per file. No window crosses two."""

    train: Sequence[Tokens]
    held_out: Sequence[Tokens]
    vocabulary: int
    digest: str


@dataclass(frozen=True)
class Tokenizer:
    encode: Callable[[list[str]], list[list[int]]]
    """Each document with its end marked."""
    vocabulary: int


def python_source(wanted: int) -> list[bytes]:
    """The standard library's files, and torch's too if those hold fewer than `wanted` training bytes."""

    def read(folder: Path) -> list[bytes]:
        return [file.read_bytes() for file in files_under(folder, NOT_LIBRARY_SOURCE) if file.suffix == ".py"]

    texts, torch = read(Path(sysconfig.get_path("stdlib"))), importlib.util.find_spec("torch")
    if sum(map(len, texts)) * (1 - HELD_OUT_SHARE) < wanted and torch and torch.origin:
        texts += read(Path(torch.origin).parent)
    return texts


def text_corpus(documents: Iterable[bytes], tokenizer: Tokenizer | None = None, wanted: int = 0) -> Corpus:
    """Hold out whole documents where there are enough, and else the end of the text. Copies count once."""
    # In order of their hashes the documents are shuffled, and in the same way wherever they lie.
    unique = sorted({text.rstrip(b"\n") + b"\n" for text in documents if text.strip()}, key=_hash)
    if tokenizer is None:
        vocabulary, lengths = BYTE_VOCABULARY, [len(text) for text in unique]
        tokens: Tokens = np.frombuffer(b"".join(unique), dtype=np.uint8)
    else:
        enough = max(wanted * BYTES_PER_TOKEN, LEAST_BYTES_TOKENISED)
        count = int(np.searchsorted(np.cumsum([len(text) for text in unique]), enough)) + 1
        encoded = (
            tokenizer.encode([text[:enough].decode(errors="replace") for text in unique[:count]]) if unique else []
        )
        vocabulary, lengths = tokenizer.vocabulary, [len(each) for each in encoded]
        tokens = np.fromiter((token for each in encoded for token in each), dtype=np.int32)
    cut = round(len(tokens) * (1 - HELD_OUT_SHARE))
    if len(lengths) >= LEAST_DOCUMENTS_TO_SPLIT:
        starts = np.cumsum(lengths[:-1])
        nearest = int(starts[np.abs(starts - cut).argmin()])
        # One huge document can leave no boundary nearby.
        cut = nearest if abs(nearest - cut) < len(tokens) * HELD_OUT_SHARE / 2 else cut
    return Corpus([tokens[:cut]], [tokens[cut:]], vocabulary, hashlib.sha256(tokens.data).hexdigest())


def _hash(text: bytes) -> bytes:
    return hashlib.sha256(text).digest()
