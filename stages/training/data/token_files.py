"""Memory-mapped token files: .npy, flat .bin, llm.c's .bin, and Megatron's .bin with its .idx."""

import hashlib
import struct
from pathlib import Path

import numpy as np

from fp8gate.conf.workload import TokensConfig
from fp8gate.stages.training.data.corpus import HELD_OUT_SHARE, Corpus, Tokens
from fp8gate.stages.training.data.digests import CHUNK, chunks
from fp8gate.stages.training.data.documents import files_under
from fp8gate.validation.errors import CannotJudge, SettingNeeded

MEGATRON_MAGIC = b"MMIDIDX\0\0"
MEGATRON_HEADER = struct.Struct("<9sQBQQ")
"""Magic, version, dtype code, sequences and documents. The sequences' int32 lengths follow."""
MEGATRON_DTYPES = {1: "uint8", 2: "int8", 3: "int16", 4: "int32", 5: "int64", 8: "uint16"}
LLMC_DTYPES = {20240520: "uint16", 20240801: "uint32"}
"""By the first of the 256 int32 in the header. The third is the count of tokens."""
LLMC_HEADER_BYTES = 1024
LARGEST_VOCABULARY = 1 << 20
VOCABULARY_MULTIPLE = 128


def token_corpus(config: TokensConfig) -> Corpus:
    """The end of each file is held out."""
    path = Path(str(config.path))
    if not path.exists() and Path(f"{path}.bin").exists():
        path = Path(f"{path}.bin")  # Megatron names a data set by its prefix.
    named = (file.with_suffix(".bin") if file.suffix == ".idx" else file for file in files_under(path))
    files = list(dict.fromkeys(file for file in named if file.suffix in (".bin", ".npy")))
    if not files:
        raise CannotJudge(f"{path} holds no .bin or .npy file; for text, use data=text")
    runs, largest = {}, 0
    for file in files:
        tokens = _open(file, config.dtype)
        digest = hashlib.sha256(f"{tokens.dtype} {len(tokens)}".encode())
        for chunk in chunks(tokens):
            digest.update(chunk.data)
            largest = max(largest, int(chunk.max()))
            if chunk.min() < 0 or largest >= (config.vocabulary or LARGEST_VOCABULARY):
                found = f"tokens from {chunk.min()} to {largest} as {tokens.dtype}"
                raise SettingNeeded(f"{file} holds {found}", "data.dtype", "check data.dtype and data.vocabulary")
        runs[digest.hexdigest()] = tokens
    cuts = [(tokens, round(len(tokens) * (1 - HELD_OUT_SHARE))) for tokens in runs.values()]
    return Corpus(
        [tokens[:cut] for tokens, cut in cuts],
        [tokens[cut:] for tokens, cut in cuts],
        config.vocabulary or (largest // VOCABULARY_MULTIPLE + 1) * VOCABULARY_MULTIPLE,
        hashlib.sha256(" ".join(runs).encode()).hexdigest(),
    )


def _open(file: Path, dtype: str | None) -> Tokens:
    try:
        if file.suffix == ".npy":
            return _numpy(file)
        if file.with_suffix(".idx").exists():
            return _megatron(file)
        head = np.fromfile(file, "<i4", 3)
        if len(head) == 3 and int(head[0]) in LLMC_DTYPES:
            return _counted(file, LLMC_DTYPES[int(head[0])], int(head[2]), LLMC_HEADER_BYTES)
        return np.memmap(file, dtype or _width(file), "r")
    except (OSError, ValueError, EOFError, struct.error) as error:
        raise CannotJudge(f"cannot read tokens from {file}: {error}") from error


def _numpy(file: Path) -> Tokens:
    array: Tokens = np.load(file, mmap_mode="r", allow_pickle=False)
    if array.dtype.kind not in "iu" or not array.flags.c_contiguous:
        raise ValueError(f"expected integers in row order, found {array.dtype}")
    return array.reshape(-1)


def _megatron(file: Path) -> Tokens:
    index = file.with_suffix(".idx")
    with index.open("rb") as stream:
        magic, version, code, sequences, _ = MEGATRON_HEADER.unpack(stream.read(MEGATRON_HEADER.size))
    if (magic, version) != (MEGATRON_MAGIC, 1) or code not in MEGATRON_DTYPES:
        raise ValueError(f"{index.name} is not a Megatron index of version 1 with integer tokens")
    lengths = np.memmap(index, "<i4", "r", MEGATRON_HEADER.size, (sequences,))
    return _counted(file, MEGATRON_DTYPES[code], int(lengths.sum(dtype=np.int64)), 0)


def _counted(file: Path, dtype: str, count: int, offset: int) -> Tokens:
    tokens = np.memmap(file, dtype, "r", offset)
    if len(tokens) != count:
        raise ValueError(f"it holds {len(tokens):,} of the {count:,} that its header or index promises")
    return tokens


def _width(file: Path) -> str:
    """Read as 16 bits, wider tokens show as upper parts that are all but empty."""
    halves = np.fromfile(file, "<u2", CHUNK)
    if len(halves) and halves[1::2].max(initial=0) < LARGEST_VOCABULARY >> 16:
        return "uint32" if halves[2::4].any() else "int64"
    low, high = (int(np.unique(each).size) for each in (halves & 0xFF, halves >> 8))
    if low < 200 and high > low / 2:
        raise SettingNeeded(f"{file} may hold bytes or 16-bit tokens", "data.dtype", "say which with data.dtype")
    return "uint16"
