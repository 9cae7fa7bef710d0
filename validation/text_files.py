"""Opening users' text files: gzip, the limits on their size, and the one place where their bytes become text."""

import gzip
import io
import json
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from fp8gate.validation.errors import CannotJudge

MIB = 2**20
MOST_GZIP_RATIO = 200
"""gzip shrinks the most repetitive training log about 20 times, and blank lines 1,000 times."""
ALWAYS_UNPACKED_BYTES = 16 * MIB
MOST_LINES_PER_MIB = MIB // 3
"""More lines than this are mostly blank: a digit, a separator and a digit already take four bytes with their end."""
MOST_BLANK_SHARE = 0.95
"""Of a MiB. Deeply indented JSON is about three quarters spaces."""

Bytes = io.BufferedReader | gzip.GzipFile


class TooLarge(CannotJudge):
    """A file is beyond its reader's limit."""


def as_text(stream: Bytes, errors: str = "strict") -> io.TextIOWrapper:
    """UTF-8, UTF-16 or UTF-32, told apart as Python's `json` does it. Every line end becomes a newline."""
    return io.TextIOWrapper(stream, json.detect_encoding(stream.peek(4)), errors)


@contextmanager
def open_unpacked(path: Path, most_bytes: int) -> Iterator[Bytes]:
    """A file's bytes, plain or gzipped. Whatever goes wrong inside becomes one line that starts with the path.

    A file that is too large is refused before any of it is parsed. A pipe's size is for its reader to watch.
    """
    try:
        with path.open("rb") as file:
            size = path.stat().st_size
            if size > most_bytes:
                raise TooLarge(f"it is larger than the limit of {most_bytes // MIB} MiB")
            if not file.peek(2).startswith(b"\x1f\x8b"):
                yield file
                return
            unpacked = gzip.GzipFile(fileobj=file)
            if file.seekable():
                _check_unpacked(unpacked, most_bytes, max(ALWAYS_UNPACKED_BYTES, MOST_GZIP_RATIO * size))
                unpacked.rewind()
            yield unpacked
    except CannotJudge as error:
        raise type(error)(f"{path}: {error}") from error
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise CannotJudge(f"{path}: the gzip data is damaged or cut short ({error})") from error
    except OSError as error:
        raise CannotJudge(f"{path}: {error.strerror or error}") from error


def _check_unpacked(stream: gzip.GzipFile, most_bytes: int, most_by_ratio: int) -> None:
    """Unpacking is many times faster than parsing, so it is done once more to look."""
    while block := stream.read(MIB):
        blank = len(block) - len(block.translate(None, b" \t\r\n"))
        if blank > MOST_BLANK_SHARE * MIB or block.count(b"\n") + block.count(b"\r") > MOST_LINES_PER_MIB:
            raise CannotJudge("it unpacks to little but blank lines; remove them")
        if stream.tell() > most_bytes:
            raise TooLarge(f"it unpacks to more than the limit of {most_bytes // MIB} MiB")
        if stream.tell() > most_by_ratio:
            raise CannotJudge(f"it unpacks to more than {MOST_GZIP_RATIO} times its size; unpack it if that is meant")
