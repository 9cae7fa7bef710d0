"""A log file as blocks of bytes, as lines or as one document, within the limits on size."""

import io
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property, partial
from itertools import chain
from pathlib import Path
from typing import AnyStr

from fp8gate.validation.errors import CannotJudge
from fp8gate.validation.logs.log import NotALog
from fp8gate.validation.text_files import MIB, Bytes, as_text, open_unpacked

MOST_BYTES = 4096 * MIB
"""A million steps of Megatron's console, the wordiest log, take 400 MiB."""
MOST_LINE_CHARACTERS = 16 * MIB
MOST_DOCUMENT_CHARACTERS = 256 * MIB
"""A JSON document is parsed whole. A million steps of `trainer_state.json` take 150 MiB."""


class Source:
    """A file that is read once, as bytes or as text, so that a pipe works too."""

    def __init__(self, stream: Bytes) -> None:
        self._stream = stream
        self.first_bytes = stream.peek(MIB)

    def blocks(self) -> Iterator[bytes]:
        return _limited(iter(partial(self._stream.read, MIB), b""))

    @cached_property
    def head(self) -> str:
        """The start of the text, for telling its format."""
        head = self._text.read(MIB)
        if "\0" in head[:256]:
            raise NotALog("it is neither text nor a TensorBoard event file; unpack an archive, or save a sheet as CSV")
        return head

    def lines(self) -> Iterator[str]:
        """Each ends in a newline, except a last line that has none in the file."""
        rest = ""
        for text in self._pieces():
            lines = io.StringIO(rest + text).readlines()
            rest = lines.pop() if lines and not lines[-1].endswith("\n") else ""
            if len(rest) > MOST_LINE_CHARACTERS:
                raise CannotJudge(f"a line is longer than the limit of {MOST_LINE_CHARACTERS // MIB} MiB")
            yield from lines
        if rest:
            yield rest

    def document(self) -> str:
        parts, size = [], 0
        for text in self._pieces():
            parts.append(text)
            size += len(text)
            if size > MOST_DOCUMENT_CHARACTERS:
                limit = MOST_DOCUMENT_CHARACTERS // MIB
                raise CannotJudge(f"the JSON document is larger than the limit of {limit} MiB; save it as JSON Lines")
        return "".join(parts)

    @cached_property
    def _text(self) -> io.TextIOWrapper:
        return as_text(self._stream, "replace")

    def _pieces(self) -> Iterator[str]:
        return _limited(chain([self.head], iter(partial(self._text.read, MIB), "")))


@contextmanager
def open_source(path: Path) -> Iterator[Source]:
    with open_unpacked(path, MOST_BYTES) as stream:
        yield Source(stream)


def _limited(pieces: Iterator[AnyStr]) -> Iterator[AnyStr]:
    """A pipe does not tell its size beforehand."""
    size = 0
    for piece in pieces:
        if (size := size + len(piece)) > MOST_BYTES:
            raise CannotJudge(f"it is larger than the limit of {MOST_BYTES // MIB} MiB")
        yield piece
