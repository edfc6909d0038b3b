"""Reading a model's large weights past protobuf, which would copy each of them twice."""

import os
from typing import BinaryIO

import numpy as np

TICKET_BYTES = 16
_LARGE = 1 << 15  # Bytes.
_HUGE = 16 << 20  # Such a weight has its own memory, to be freed if it proves to be a duplicate.
_ALIGNMENT = 64
# The tags of ModelProto.graph, GraphProto.initializer and TensorProto.raw_data.
_PATH = tuple(field << 3 | 2 for field in (7, 5, 9))


def split_weights(stream: BinaryIO, size: int) -> tuple[bytes, dict[bytes, memoryview]]:
    """The model with a random ticket as each large initializer's data, and each ticket's data.

    All that is unexpected is passed on as it is, for protobuf to judge.
    """
    free, weights = np.empty(size + size // _LARGE * _ALIGNMENT + _ALIGNMENT, np.uint8), {}

    def ticket_for(length: int) -> bytes:
        nonlocal free
        memory = np.empty(length + _ALIGNMENT, np.uint8) if length >= _HUGE else free
        start, ticket = -memory.ctypes.data % _ALIGNMENT, os.urandom(TICKET_BYTES)
        block = memory[start : start + length].data
        free = free[start + length :] if memory is free else free
        weights[ticket] = block[: stream.readinto(block)].toreadonly()  # type: ignore[attr-defined]
        return ticket

    def message(length: int, path: tuple[int, ...]) -> bytes:
        pieces, copied = [], stream.tell()
        end = copied + length
        for _ in range(32 + length // 4096):  # Walking more fields would cost more than it saves.
            start, tag, number = stream.tell(), _read_varint(stream), _read_varint(stream)
            body, count = stream.tell(), number if tag & 7 else 0
            if tag & 7 not in (0, 2) or min(tag, number) < 0 or body + count > end:
                break
            if tag == path[0] and count >= _LARGE:
                inner = message(count, path[1:]) if path[1:] else ticket_for(count)
                stream.seek(copied)
                pieces += [stream.read(start - copied), bytes([tag]), _varint(len(inner)), inner]
                copied = body + count
            stream.seek(body + count)
        stream.seek(copied)
        return b"".join([*pieces, stream.read(end - copied)])

    return message(size, _PATH), weights


def _read_varint(stream: BinaryIO) -> int:
    """A number, or -1 if there is none."""
    number = 0
    for shift in range(0, 70, 7):
        if not (byte := stream.read(1)):
            break
        number |= (byte[0] & 127) << shift
        if byte[0] < 128:
            return number
    return -1


def _varint(number: int) -> bytes:
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + _varint(number >> 7)
