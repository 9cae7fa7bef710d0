"""Text as bytes, split into training and held-out parts that share nothing."""

import functools
import hashlib
import importlib.util
import os
import sysconfig
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from fp8gate.validation.errors import CannotJudge

BYTE_VOCABULARY = 256
HELD_OUT_SHARE = 0.05
LEAST_FILES_TO_SPLIT = 40
"""With fewer files, holding out whole ones would leave too few to be typical."""
NOT_LIBRARY_SOURCE = frozenset({"site-packages", "dist-packages", "test", "tests", "idle_test", "__pycache__"})
"""Folders whose presence depends on how Python was installed."""


@dataclass(frozen=True, eq=False)
class Corpus:
    train: NDArray[np.integer]
    held_out: NDArray[np.integer]
    vocabulary: int
    digest: str


@functools.lru_cache(maxsize=1)
def python_corpus(wanted: int) -> Corpus:
    """The standard library's source, and torch's too if that holds fewer than `wanted` training bytes."""
    library = Path(sysconfig.get_path("stdlib"))
    texts = [file.read_bytes() for file in _files(library, NOT_LIBRARY_SOURCE) if file.suffix == ".py"]
    torch = importlib.util.find_spec("torch")
    if sum(map(len, texts)) * (1 - HELD_OUT_SHARE) < wanted and torch and torch.origin:
        files = _files(Path(torch.origin).parent, NOT_LIBRARY_SOURCE)
        texts += [file.read_bytes() for file in files if file.suffix == ".py"]
    return _split(texts)


def text_corpus(path: Path) -> Corpus:
    """A file, or every file under a folder but the hidden ones."""
    if not path.exists():
        raise CannotJudge(f"data.path {path} does not exist")
    files = list(_files(path)) if path.is_dir() else [path]
    texts = [file.read_bytes() for file in files]
    for file, text in zip(files, texts, strict=True):
        if b"\0" in text:
            raise CannotJudge(f"{file} is not UTF-8 text: it holds a NUL byte")
    return _split(texts)


def _files(folder: Path, skip: frozenset[str] = frozenset()) -> Iterator[Path]:
    for parent, folders, names in os.walk(folder):
        folders[:] = sorted(name for name in folders if name not in skip and not name.startswith("."))
        yield from (Path(parent, name) for name in sorted(names) if not name.startswith("."))


def _split(texts: Iterable[bytes]) -> Corpus:
    """Hold out whole files where there are enough, and else the end of the text. A file's copies count once."""
    # In order of their hashes the files are shuffled, and in the same way wherever they lie.
    unique = sorted({text for text in texts if text}, key=lambda text: hashlib.sha256(text).digest())
    joined = b"".join(unique)
    cut = round(len(joined) * (1 - HELD_OUT_SHARE))
    if len(unique) >= LEAST_FILES_TO_SPLIT:
        starts = np.cumsum([len(text) for text in unique[:-1]])
        nearest = int(starts[np.abs(starts - cut).argmin()])
        # One huge file can leave no boundary nearby.
        cut = nearest if abs(nearest - cut) < len(joined) * HELD_OUT_SHARE / 2 else cut
    tokens = np.frombuffer(joined, dtype=np.uint8)
    return Corpus(tokens[:cut], tokens[cut:], BYTE_VOCABULARY, hashlib.sha256(joined).hexdigest())
