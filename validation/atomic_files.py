"""Writing files so that a reader sees all of one or none of it."""

import json
import math
import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from enum import Enum
from pathlib import Path
from typing import IO, Any

DRAFTS = f".{'[0-9a-f]' * 32}.tmp"
"""A shell pattern for the files of `draft_of`, which a killed process leaves behind."""


def write_text(path: Path, text: str) -> None:
    """Replace `path` in one step. A device or pipe, such as /dev/stdout, is written in place."""
    if path.exists() and not path.is_file():
        path.write_text(text, encoding="utf-8")
        return
    with draft_of(path) as file:
        file.write(text)


@contextmanager
def draft_of(path: Path, mode: int = 0o666, *, binary: bool = False) -> Iterator[IO[Any]]:
    """A file that takes the place of `path` once it is whole and on the disk."""
    path = path.resolve()
    draft = path.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        draft.touch(mode)
        with draft.open("wb") if binary else draft.open("w", encoding="utf-8") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def write_json(path: Path, value: Any) -> None:
    """Strict JSON: a non-finite number becomes `null`."""
    write_text(path, json.dumps(strict(value), indent=1, allow_nan=False) + "\n")


def strict(value: Any) -> Any:
    """Plain values only: no NaN, infinity, tuples or enums."""
    if isinstance(value, Enum):
        return value.value
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    if isinstance(value, dict):
        return {key: strict(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [strict(item) for item in value]
    return value
