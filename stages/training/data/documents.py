"""Reading text files, JSON Lines and Parquet as documents in UTF-8, however they were saved."""

import codecs
import gzip
import json
import os
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from fp8gate.validation.errors import CannotJudge

MOST_BYTES = 2 << 30
"""Of text, which is held in memory. Token files are not, and have no limit."""
TOKEN_SUFFIXES = (".bin", ".idx", ".npy")
MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}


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
        raise CannotJudge(f"{file} is a token file; use data=tokens")
    if kind == ".parquet":
        yield from _parquet(file, field)
    elif kind in (".jsonl", ".ndjson", ".json"):
        for number, line in enumerate(_text(file).replace("\r\n", "\n").replace("\r", "\n").split("\n"), 1):
            if line.strip():
                yield _field(_record(line, f"{file}, line {number}"), field, f"{file}, line {number}")
    else:
        yield _text(file)


def _text(file: Path) -> str:
    try:
        with gzip.open(file) if file.suffix.lower() == ".gz" else file.open("rb") as stream:
            raw = b"".join(iter(lambda: stream.read(1 << 24) if stream.tell() <= MOST_BYTES else b"", b""))
    except (OSError, EOFError, zlib.error) as error:
        raise CannotJudge(f"cannot read {file}: {error}") from error
    if len(raw) > MOST_BYTES:
        raise _too_large(file)
    encoding = next((name for mark, name in MARKS.items() if raw.startswith(mark)), "utf-8-sig")
    try:
        text = raw.decode(encoding)
    except UnicodeDecodeError as error:
        line = raw.count(b"\n", 0, error.start) + 1
        raise CannotJudge(f"{file}, line {line}, is not {encoding.removesuffix('-sig')}; save it as UTF-8") from error
    if "\0" in text:
        raise CannotJudge(f"{file} holds NUL bytes, so it is binary or UTF-16 without a mark; save it as UTF-8")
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
        raise CannotJudge(f"{where}: {field} holds {type(text).__name__}, not text; choose another with data.field")
    return text or ""


def _key(keys: list[str], field: str, where: str) -> str:
    alike = [field] if field in keys else [key for key in keys if key.strip().lower() == field.lower()]
    if len(alike) != 1:
        raise CannotJudge(f"{where} has no field {field!r}, only {', '.join(keys[:8])}; choose one with data.field")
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
    return CannotJudge(f"{path} holds over {MOST_BYTES >> 30} GiB of text; give a part of it, or use data=tokens")
