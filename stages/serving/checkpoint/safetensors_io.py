"""Safetensors files, a piece at a time.

The library checks each file. It cannot write one without holding all of it, and what it maps stays resident, so the
bytes are moved here.
"""

import json
import math
import os
import struct
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from fp8gate.validation.errors import CannotJudge

DTYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "F8_E4M3FNUZ": torch.float8_e4m3fnuz,
    "F8_E5M2FNUZ": torch.float8_e5m2fnuz,
    "F8_E8M0": torch.float8_e8m0fnu,
    "C64": torch.complex64,
    "BOOL": torch.bool,
    **{f"I{bits}": getattr(torch, f"int{bits}") for bits in (8, 16, 32, 64)},
    **{f"U{bits}": getattr(torch, f"uint{bits}") for bits in (8, 16, 32, 64)},
}
LABELS = {dtype: label for label, dtype in DTYPES.items()}
LENGTH = struct.Struct("<Q")
LONGEST_HEADER = 100_000_000
"""The format's limit, in bytes."""
PIECE = 1 << 22
"""Elements in memory at once."""
PICKLE_MARKS = (b"PK\x03\x04", b"\x80\x02", b"\x80\x03", b"\x80\x04", b"\x80\x05")
PICKLE_ADVICE = "loading one can run code, so fp8gate never does; save the model as safetensors"


@dataclass(frozen=True)
class Stored:
    """Where a tensor lies. `start` counts bytes from the start of the file."""

    name: str
    dtype: torch.dtype
    shape: tuple[int, ...]
    file: Path
    start: int = 0

    @property
    def count(self) -> int:
        return math.prod(self.shape)

    @property
    def size(self) -> int:
        return self.count * self.dtype.itemsize

    def read(self) -> Tensor:
        return self.piece(0, self.count).view(self.shape)

    def piece(self, first: int, count: int) -> Tensor:
        """Elements in row order."""
        raw = torch.empty(count * self.dtype.itemsize, dtype=torch.uint8)
        with self.file.open("rb") as stream:
            stream.seek(self.start + first * self.dtype.itemsize)
            if stream.readinto(raw.numpy().data) != len(raw):
                raise CannotJudge(f"{self.file} was truncated while {self.name} was being read")
        return raw.view(self.dtype) if count else torch.empty(0, dtype=self.dtype)

    def pieces(self) -> Iterator[Tensor]:
        return (self.piece(first, min(PIECE, self.count - first)) for first in range(0, self.count, PIECE))


def read_header(file: Path) -> tuple[list[Stored], dict[str, str]]:
    """A file's tensors in their order on disk, and its metadata."""
    size = file.stat().st_size
    with file.open("rb") as stream:
        opening = stream.read(64)
        if opening[LENGTH.size : LENGTH.size + 1] != b"{" or LENGTH.unpack_from(opening)[0] > LONGEST_HEADER:
            raise CannotJudge(f"{file} {_what_else(opening)}")
        start = LENGTH.size + LENGTH.unpack_from(opening)[0]
        if start > size:
            raise CannotJudge(f"{file} is truncated: it ends inside its header; copy or download it again")
        stream.seek(LENGTH.size)
        text = stream.read(start - LENGTH.size)
    try:
        header = json.loads(text, object_pairs_hook=_without_repeats)
        metadata = header.pop("__metadata__", None) or {}
        if (end := start + max((each["data_offsets"][1] for each in header.values()), default=0)) > size:
            raise CannotJudge(f"{file} is truncated: it has {size:,} of its {end:,} bytes; copy or download it again")
        with safe_open(file, "numpy"):
            pass
    except (SafetensorError, ValueError, TypeError, LookupError, RecursionError) as error:
        raise CannotJudge(f"{file} is a damaged safetensors file: {error}") from error
    for name, each in header.items():
        if each["dtype"] not in DTYPES:
            raise CannotJudge(f"{name} in {file} is {each['dtype']}; only BF16, FP16, FP32 and FP8 models are read")
    tensors = [
        Stored(name, DTYPES[each["dtype"]], tuple(each["shape"]), file, start + each["data_offsets"][0])
        for name, each in header.items()
    ]
    return sorted(tensors, key=lambda each: each.start), metadata


def _what_else(opening: bytes) -> str:
    if len(opening) <= LENGTH.size:
        return f"is truncated: it has only {len(opening)} bytes; copy or download it again"
    if opening.startswith(PICKLE_MARKS):
        return f"is a pickle: {PICKLE_ADVICE}"
    if opening.startswith(b"version https://git-lfs"):
        return "is a Git LFS pointer, not the weights; run `git lfs pull`"
    return "is a GGUF file, not safetensors" if opening.startswith(b"GGUF") else "is not a safetensors file"


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(unique := dict(pairs)) < len(pairs):
        raise ValueError(f"its header names {Counter(key for key, _ in pairs).most_common(1)[0][0]} twice")
    return unique


class Writer:
    """Lays out the files at once. Each tensor's pieces are then appended in order, and the tensors in any order."""

    def __init__(self, tensors: Iterable[Stored], metadata: Mapping[Path, Mapping[str, str]]) -> None:
        """`metadata` names every file. The tensors' `start` is decided here."""
        self.tensors: dict[str, Stored] = {}
        self._files, self._written = list(metadata), Counter[str]()
        held: dict[Path, list[Stored]] = {file: [] for file in metadata}
        for each in tensors:
            held[each.file].append(each)
        for file, own in held.items():
            # Widest first, so that every tensor is aligned without the gaps that the format forbids.
            self._lay_out(file, sorted(own, key=lambda each: -each.dtype.itemsize), metadata[file])

    def _lay_out(self, file: Path, tensors: list[Stored], metadata: Mapping[str, str]) -> None:
        header: dict[str, Any] = {"__metadata__": dict(metadata)}
        end = 0
        for each in tensors:
            header[each.name] = {"dtype": LABELS[each.dtype], "shape": each.shape}
            header[each.name]["data_offsets"] = (end, end := end + each.size)
        text = json.dumps(header, separators=(",", ":")).encode()
        text += b" " * (-len(text) % LENGTH.size)
        file.write_bytes(LENGTH.pack(len(text)) + text)
        for each in tensors:
            start = LENGTH.size + len(text) + header[each.name]["data_offsets"][0]
            self.tensors[each.name] = replace(each, start=start)

    def append(self, name: str, piece: Tensor) -> None:
        stored = self.tensors[name]
        assert piece.dtype == stored.dtype, f"{name} was laid out as {stored.dtype}, not {piece.dtype}"
        if piece.numel():
            with stored.file.open("r+b") as stream:
                stream.seek(stored.start + self._written[name])
                self._written[name] += stream.write(piece.contiguous().view(-1).view(torch.uint8).numpy().data)

    def finish(self) -> None:
        for name, each in self.tensors.items():
            assert self._written[name] == each.size, f"{name} got {self._written[name]} of its {each.size} bytes"
        for file in self._files:
            with file.open("r+b") as stream:
                os.fsync(stream.fileno())
