"""Reading text files, JSON Lines and Parquet as documents in UTF-8, however they were saved."""

import io
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from fp8gate.validation.errors import CannotJudge, SettingNeeded
from fp8gate.validation.text_files import TooLarge, as_text, open_unpacked

MOST_BYTES = 2 << 30
"""Of text, which is held in memory. Token files are not, and have no limit."""
TOKEN_SUFFIXES = (".bin", ".idx", ".npy")
USE_FIELD = ("data.field", "choose one with data.field")


def files_under(path: Path, skip: frozenset[str] = frozenset()) -> Iterator[Path]:
    """A file, or in order every file under a folder but the hidden ones."""
    if not path.exists():
        raise CannotJudge(f"data.path {path} does not exist")
    if not path.is_dir():
        yield path
    for parent, folders, names in os.walk(path):
        folders[:] = sorted(name for name in folders if name not in skip and not name.startswith("."))
        yield from (Path(parent, name) for name in sorted(names) if not name.startswith("."))


def read_documents(path: Path, field: str) -> list[bytes]:
    documents, size = [], 0
    for file in files_under(path):
        for text in _documents_of(file, field):
            documents.append(text.replace("\r\n", "\n").replace("\r", "\n").encode(errors="replace"))
            if (size := size + len(documents[-1])) > MOST_BYTES:
                raise _too_large(path)
    return documents


def _documents_of(file: Path, field: str) -> Iterator[str]:
    kind = Path(file.name.lower().removesuffix(".gz")).suffix
    if kind in TOKEN_SUFFIXES:
        raise SettingNeeded(f"{file} is a token file", "data", "use data=tokens")
    if kind == ".parquet":
        yield from _parquet(file, field)
    elif kind in (".jsonl", ".ndjson", ".json"):
        for number, line in enumerate(io.StringIO(_text(file)), 1):
            if line.strip():
                yield _field(_record(line, f"{file}, line {number}"), field, f"{file}, line {number}")
    else:
        yield _text(file)


def _text(file: Path) -> str:
    try:
        with open_unpacked(file, MOST_BYTES) as stream:
            text = as_text(stream).read()
    except TooLarge as error:
        raise _too_large(file) from error
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise CannotJudge(f"{file}, line {line}, is not {error.encoding}; save it as UTF-8") from error
    if "\0" in text:
        raise CannotJudge(f"{file} holds NUL bytes, so it is not text; take it out of the data")
    return text


def _record(line: str, where: str) -> Any:
    try:
        return json.loads(line)
    except (ValueError, RecursionError) as error:
        raise CannotJudge(f"{where} is not JSON; JSON Lines holds one object a line") from error


def _field(record: Any, field: str, where: str) -> str:
    if not isinstance(record, dict):
        raise CannotJudge(f"{where} is not a JSON object; JSON Lines holds one a line")
    text = record[_key(list(record), field, where)]
    if not isinstance(text, str | None):
        raise SettingNeeded(f"{where}: {field} holds {type(text).__name__}, not text", *USE_FIELD)
    return text or ""


def _key(keys: list[str], field: str, where: str) -> str:
    alike = [field] if field in keys else [key for key in keys if key.strip().lower() == field.lower()]
    if len(alike) != 1:
        raise SettingNeeded(f"{where} has no field {field!r}, only {', '.join(keys[:8])}", *USE_FIELD)
    return alike[0]


def _parquet(file: Path, field: str) -> Iterator[str]:
    import pyarrow.parquet

    try:
        table = pyarrow.parquet.ParquetFile(file)
        for batch in table.iter_batches(columns=[_key(table.schema_arrow.names, field, str(file))]):
            yield from (_field(row, field, str(file)) for row in batch.to_pylist())
    except (OSError, pyarrow.ArrowException) as error:
        raise CannotJudge(f"cannot read {file}: {error}") from error


def _too_large(path: Path) -> CannotJudge:
    cause = f"{path} holds over {MOST_BYTES >> 30} GiB of text"
    return SettingNeeded(cause, "data", "give a part of it, or use data=tokens")
