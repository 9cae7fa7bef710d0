"""A log file's bytes and lines: gzip, encodings, line ends and the limits on size."""

import codecs
import gzip
import io
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from fp8gate.validation.errors import CannotJudge
from fp8gate.validation.logs.log import NotALog

MIB = 2**20
# A million steps of Megatron's console, the wordiest log, take 400 MiB, and gzip shrinks them about 20 times.
MOST_BYTES = 4096 * MIB
MOST_GZIP_RATIO = 200
MOST_LINE_CHARACTERS = 16 * MIB
MOST_DOCUMENT_CHARACTERS = 256 * MIB
"""A JSON document is parsed whole. A million steps of `trainer_state.json` take 150 MiB."""
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}


class Source:
    """A file that is read once, so that a pipe works too. `head` is its start, for telling its format."""

    def __init__(self, stream: io.BufferedIOBase, most_bytes: int) -> None:
        self._stream, self._most_bytes = stream, most_bytes
        self.head = stream.read(MIB)

    def blocks(self) -> Iterator[bytes]:
        block, size = self.head, 0
        while block:
            size += len(block)
            if size > self._most_bytes:
                raise CannotJudge(
                    f"it unpacks to more than the limit of {MOST_BYTES // MIB} MiB or {MOST_GZIP_RATIO} times its size"
                )
            yield block
            block = self._stream.read(MIB)

    def head_text(self) -> str:
        return self._decoder().decode(self.head)

    def texts(self) -> Iterator[str]:
        decoder = self._decoder()
        yield from map(decoder.decode, self.blocks())
        yield decoder.decode(b"", final=True)

    def lines(self) -> Iterator[str]:
        """Each ends in a newline, except a last line that has none in the file."""
        rest = ""
        for text in self.texts():
            lines = io.StringIO(rest + text).readlines()
            rest = lines.pop() if lines and not lines[-1].endswith("\n") else ""
            if len(rest) > MOST_LINE_CHARACTERS:
                raise CannotJudge(f"a line is longer than the limit of {MOST_LINE_CHARACTERS // MIB} MiB")
            yield from lines
        if rest:
            yield rest

    def document(self) -> str:
        parts, size = [], 0
        for text in self.texts():
            parts.append(text)
            size += len(text)
            if size > MOST_DOCUMENT_CHARACTERS:
                limit = MOST_DOCUMENT_CHARACTERS // MIB
                raise CannotJudge(f"the JSON document is larger than the limit of {limit} MiB; save it as JSON Lines")
        return "".join(parts)

    def _decoder(self) -> io.IncrementalNewlineDecoder:
        return io.IncrementalNewlineDecoder(codecs.getincrementaldecoder(self._encoding())("replace"), translate=True)

    def _encoding(self) -> str:
        for mark, encoding in _MARKS.items():
            if self.head.startswith(mark):
                return encoding
        if re.match(rb"(?:[^\0]\0){4}", self.head):
            return "utf-16-le"
        if re.match(rb"(?:\0[^\0]){4}", self.head):
            return "utf-16-be"
        if b"\0" in self.head[:256]:
            raise NotALog("it is neither text nor a TensorBoard event file; unpack an archive, or save a sheet as CSV")
        return "utf-8-sig"


@contextmanager
def open_source(path: Path) -> Iterator[Source]:
    """Whatever goes wrong inside becomes one line that starts with the path."""
    try:
        with path.open("rb") as file:
            size = path.stat().st_size
            if size > MOST_BYTES:
                raise CannotJudge(f"it is larger than the limit of {MOST_BYTES // MIB} MiB")
            if file.peek(2).startswith(b"\x1f\x8b"):
                most = min(MOST_BYTES, max(16 * MIB, MOST_GZIP_RATIO * size)) if size else MOST_BYTES
                yield Source(gzip.GzipFile(fileobj=file), most)
            else:
                yield Source(file, MOST_BYTES)
    except CannotJudge as error:
        raise type(error)(f"{path}: {error}") from error
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise CannotJudge(f"{path}: the gzip data is damaged or cut short ({error})") from error
    except OSError as error:
        raise CannotJudge(f"{path}: {error.strerror or error}") from error
