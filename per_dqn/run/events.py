"""TensorBoard's files. Its own writer takes each record's checksum in Python, byte by byte."""

import struct
import time
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from tensorboard.compat.proto.event_pb2 import Event

from per_dqn.jit import kernel

_HEAD, _TAIL = struct.Struct("<Q4x"), bytes(4)  # A length and its checksum; the data's checksum.


def record(**fields: Any) -> bytes:
    """An event, with room for the checksums that `seal` puts in."""
    return _framed(Event(wall_time=time.time(), **fields))


def scalars(step: int, values: Mapping[str, float]) -> bytes:
    event = Event(wall_time=time.time(), step=step)
    add = event.summary.value.add
    for tag, value in values.items():
        add(tag=tag, simple_value=value)
    return _framed(event)


def seal(records: Iterable[bytes]) -> bytearray:
    data = bytearray().join(records)
    _put_checksums(np.frombuffer(data, np.uint8), _TABLE)
    return data


def is_sound(path: Path, length: int) -> bool:
    """Whether the file begins with that many bytes of whole records."""
    if not length or not path.is_file() or path.stat().st_size < length:
        return not length
    return _put_checksums(np.asarray(np.memmap(path, np.uint8, "c", shape=length)), _TABLE)


def read_scalars(path: Path, length: int) -> Iterator[tuple[int, dict[str, float]]]:
    with path.open("rb") as file:
        while file.tell() < length:
            [size] = _HEAD.unpack(file.read(_HEAD.size))
            event = Event.FromString(file.read(size + len(_TAIL))[:size])
            points = [each for each in event.summary.value if each.HasField("simple_value")]
            yield event.step, {each.tag: each.simple_value for each in points}


def _framed(event: Event) -> bytes:
    data = event.SerializeToString()
    return _HEAD.pack(len(data)) + data + _TAIL


def _crc32c_table() -> np.ndarray:
    table = np.arange(256, dtype=np.int64)
    for _ in range(8):
        table = (table >> 1) ^ (table & 1) * 0x82F63B78
    return table


_TABLE = _crc32c_table()


@kernel
def _put_checksums(data: np.ndarray, table: np.ndarray) -> bool:
    """Whether they were all there already."""
    sound, at = True, 0
    while at + 16 <= len(data):
        size: Any = 0
        for i in range(4):
            size |= np.int64(data[at + i]) << 8 * i
        if at + 16 + size > len(data):
            break
        for start, end in (at, at + 8), (at + 12, at + 12 + size):
            crc = np.int64(0xFFFFFFFF)
            for i in range(start, end):
                crc = table[(crc ^ np.int64(data[i])) & 0xFF] ^ crc >> 8
            crc ^= 0xFFFFFFFF
            masked = (crc >> 15 | crc << 17) + 0xA282EAD8
            for i in range(4):
                byte = masked >> 8 * i & 0xFF
                if data[end + i] != byte:
                    sound, data[end + i] = False, byte
        at += 16 + size
    return sound and at == len(data)
