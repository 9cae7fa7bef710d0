"""Scalars from TensorBoard event files, without TensorFlow, whose import alone takes seconds."""

import re
import struct
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fp8gate.validation.errors import CannotJudge
from fp8gate.validation.logs import names
from fp8gate.validation.logs.log import Note
from fp8gate.validation.logs.recording import Recording, Series
from fp8gate.validation.text_files import MIB

FORMAT = "TensorBoard events"
MOST_RECORD_BYTES = 256 * MIB
MOST_SCALAR_BYTES = 65_536
"""Larger records hold images, graphs or histograms."""
MOST_CHECKED_BYTES = 512
"""Ten times a record of one scalar. Longer ones are slow to check."""
RECORDS_SURVEYED = 2_000
"""These are all parsed, to learn the tags. Later ones are parsed only if they hold a wanted word."""
_HEADER, _CHECKSUM = struct.Struct("<QI"), struct.Struct("<I")
_FLOAT = struct.Struct("<f")
_LONE_FLOAT = re.compile(rb"(?s)\x09.{8}\x10([\x80-\xff]{0,7}[\0-\x7f])(\x2a.*\x15)(.{4}).{4}")
"""Time, step, tag, value and checksum, as PyTorch writes them. A tag seen before needs no parsing."""
_TENSOR_TYPES = {1: "<f", 2: "<d"}
_CASTAGNOLI, _MASK_OFFSET = 0x82F63B78, 0xA282EAD8
_SCHEMA = """
    name: "fp8gate_event.proto" package: "fp8gate"
    message_type { name: "Event"
        field { name: "step" number: 2 type: TYPE_INT64 }
        field { name: "summary" number: 5 type_name: "Summary" } }
    message_type { name: "Summary" field { name: "value" number: 1 type_name: "Value" label: LABEL_REPEATED } }
    message_type { name: "Value"
        field { name: "tag" number: 1 type: TYPE_BYTES }
        field { name: "simple_value" number: 2 type: TYPE_FLOAT }
        field { name: "tensor" number: 8 type_name: "Tensor" } }
    message_type { name: "Tensor"
        field { name: "dtype" number: 1 type: TYPE_INT32 }
        field { name: "content" number: 4 type: TYPE_BYTES }
        field { name: "floats" number: 5 type: TYPE_FLOAT label: LABEL_REPEATED }
        field { name: "doubles" number: 6 type: TYPE_DOUBLE label: LABEL_REPEATED } }
"""


def is_events(head: bytes) -> bool:
    return len(head) >= _HEADER.size and bool(_checksum(head[:8]) == _HEADER.unpack_from(head)[1])


def read(blocks: Iterable[bytes], recording: Recording, also: Collection[str], prefix: str = "") -> None:
    """Add the file's scalars to `recording`, with `prefix` before their tags."""
    from google.protobuf.message import DecodeError

    marks = [*names.LOSS_WORDS, "norm", *(max(names.words(name), key=len, default="") for name in also)]
    wanted = re.compile(b"|".join(re.escape(mark.encode()) for mark in marks))
    known: dict[bytes, Series | None] = {}
    event, count = _event_class()(), 0
    for batch in _batches(blocks, recording):
        chosen = batch if count < RECORDS_SURVEYED else [each for each in batch if wanted.search(each.lower())]
        count += len(batch)
        _verify(chosen)
        for record in chosen:
            lone = _LONE_FLOAT.fullmatch(record)
            if lone and lone[2] in known:
                if series := known[lone[2]]:
                    series.add(_varint(lone[1]), _FLOAT.unpack(lone[3])[0])
                continue
            try:
                event.ParseFromString(record[: -_CHECKSUM.size])
            except DecodeError as error:
                raise CannotJudge(f"a record is not a TensorBoard event: {error}") from error
            for value in event.summary.value:
                scalar = value.simple_value if value.HasField("simple_value") else _scalar(value.tensor)
                if scalar is not None and (series := recording.series(prefix + value.tag.decode(errors="replace"))):
                    series.add(event.step, scalar)
                if lone and len(event.summary.value) == 1 and lone[2].endswith(value.tag + b"\x15"):
                    known[lone[2]] = recording.series(prefix + value.tag.decode(errors="replace"))


def _varint(encoded: bytes) -> int:
    number = 0
    for byte in encoded[::-1]:
        number = number << 7 | byte & 0x7F
    return number


def _scalar(tensor: Any) -> float | None:
    if len(listed := tensor.floats or tensor.doubles) == 1:
        return float(listed[0])
    layout = _TENSOR_TYPES.get(tensor.dtype)
    if layout and len(tensor.content) == struct.calcsize(layout):
        return float(struct.unpack(layout, tensor.content)[0])
    return None


def _batches(blocks: Iterable[bytes], recording: Recording) -> Iterator[list[bytes]]:
    """The small records of each block, each with its checksum at its end."""
    data, skip = b"", 0
    lengths: dict[int, int] = {}
    for block in blocks:
        data, start, batch = data + block, skip, []
        while start + _HEADER.size <= len(data):
            length, checksum = _HEADER.unpack_from(data, start)
            if length not in lengths:
                lengths[length] = _checksum(data[start : start + 8])
            if lengths[length] != checksum or length > MOST_RECORD_BYTES:
                raise CannotJudge("the event file is damaged: a record's length is wrong")
            end = start + _HEADER.size + length + _CHECKSUM.size
            if length <= MOST_SCALAR_BYTES:
                if end > len(data):
                    break
                batch.append(data[start + _HEADER.size : end])
            start = end
        data, skip = data[start:], max(0, start - len(data))
        yield batch
    if data or skip:
        recording.notes.append(Note("the last record is cut short and was left out", early=True))


def _verify(records: list[bytes]) -> None:
    """Checks records of one length side by side."""
    by_length = defaultdict(list)
    for record in records:
        by_length[len(record)].append(record)
    for length, group in by_length.items():
        if length <= MOST_CHECKED_BYTES:
            rows = np.frombuffer(b"".join(group), np.uint8).reshape(len(group), length)
            stored = rows[:, -_CHECKSUM.size :].copy().view("<u4")[:, 0]
            if (_checksums(rows[:, : -_CHECKSUM.size]) != stored).any():
                raise CannotJudge("the event file is damaged: a record fails its checksum")


def _checksum(message: bytes) -> int:
    return int(_checksums(np.frombuffer(message, np.uint8)[None])[0])


def _checksums(messages: NDArray[np.uint8]) -> NDArray[np.uint32]:
    """TFRecord's masked CRC-32C of each row."""
    table = _crc_table()
    crc = np.full(len(messages), 0xFFFFFFFF, dtype=np.uint32)
    for column in messages.T:
        crc = table[(crc ^ column) & 0xFF] ^ (crc >> 8)
    crc = ~crc
    return np.asarray(((crc >> 15) | (crc << 17)) + np.uint32(_MASK_OFFSET), dtype=np.uint32)


@cache
def _crc_table() -> NDArray[np.uint32]:
    table = np.arange(256, dtype=np.uint32)
    for _ in range(8):
        table = np.where(table & 1, (table >> 1) ^ np.uint32(_CASTAGNOLI), table >> 1).astype(np.uint32)
    return table


@cache
def _event_class() -> Any:
    """The few fields of TensorFlow's `Event` that hold scalars."""
    from google.protobuf import descriptor_pb2, descriptor_pool, message_factory, text_format

    pool = descriptor_pool.DescriptorPool()
    pool.Add(text_format.Parse(_SCHEMA, descriptor_pb2.FileDescriptorProto()))
    return message_factory.GetMessageClass(pool.FindMessageTypeByName("fp8gate.Event"))
