"""FlatBuffers tables, with every offset checked.

The flatbuffers library's Python reader checks none, so with it a damaged file gives wrong values
or an obscure error.
"""

from __future__ import annotations

import functools
import struct
from typing import Any

import numpy as np

from lamella.errors import ModelError
from lamella.graph import Array


def span(content: bytes, start: int, dtype: str, count: int) -> Array:
    """A read-only view of `count` little-endian numbers."""
    element = np.dtype(dtype).newbyteorder("<")
    _check(content, start, count * element.itemsize)
    return np.frombuffer(content, element, count, start)


def _check(content: bytes, start: int, length: int) -> None:
    if start < 0 or start + length > len(content):
        raise ModelError(
            f"the file is cut short or damaged: it has {len(content):,} bytes, but refers to "
            f"{length:,} at {start:,}; download or convert it again"
        )


def _number(content: bytes, start: int, code: str) -> Any:
    _check(content, start, struct.calcsize(f"<{code}"))
    return struct.unpack_from(f"<{code}", content, start)[0]


class Table:
    """`fields` names the table's fields in order. Any that the file lacks has its default."""

    def __init__(self, content: bytes, fields: str, reference: int | None = 0) -> None:
        self.content, self.present = content, reference is not None
        self._fields, self._read = _numbered(fields), set[int]()
        self._start = self._vtable = self._count = 0
        if reference is not None:
            self._start = reference + _number(content, reference, "I")
            self._vtable = self._start - _number(content, self._start, "i")
            self._count = _number(content, self._vtable, "H") // 2 - 2

    def _offset(self, index: int) -> int:
        return int(_number(self.content, self._vtable + 4 + 2 * index, "H"))

    def _place(self, field: str) -> int | None:
        index = self._fields.get(field, self._count)
        self._read.add(index)
        offset = self._offset(index) if index < self._count else 0
        return self._start + offset if offset else None

    def unread(self) -> list[str]:
        """The fields that the file has and nobody asked for. Unknown ones go by their number."""
        names = list(self._fields)
        stated = (i for i in range(self._count) if i not in self._read and self._offset(i))
        return [names[i] if i < len(names) else f"number {i}" for i in stated]

    def integer(self, field: str, default: int = 0, code: str = "i") -> int:
        """`code` is the field's type as `struct` spells it."""
        place = self._place(field)
        return default if place is None else int(_number(self.content, place, code))

    def byte(self, field: str) -> int:
        return self.integer(field, code="b")

    def flag(self, field: str) -> bool:
        return bool(self.byte(field))

    def real(self, field: str) -> float:
        place = self._place(field)
        return 0.0 if place is None else float(_number(self.content, place, "f"))

    def table(self, field: str, fields: str) -> Table:
        return Table(self.content, fields, self._place(field))

    def has(self, field: str) -> bool:
        return self._place(field) is not None

    def _extent(self, field: str) -> tuple[int, int]:
        place = self._place(field)
        if place is None:
            return 0, 0
        start = place + _number(self.content, place, "I")
        return start + 4, _number(self.content, start, "I")

    def array(self, field: str, dtype: str = "int32") -> Array:
        start, count = self._extent(field)
        return span(self.content, start, dtype, count)

    def integers(self, field: str, most: int = 1 << 16) -> list[int]:
        values = self.array(field)
        if len(values) > most:
            raise ModelError(f"a list has {len(values):,} entries, but at most {most:,} can be")
        return list(values.tolist())

    def text(self, field: str) -> str:
        # Many tables may point to one string, so an endless one would cost memory many times over.
        return self.array(field, "uint8")[: 1 << 14].tobytes().decode(errors="replace")

    def strings(self, field: str) -> list[Array]:
        """A vector of strings, as views of their bytes."""
        first, offsets = self._extent(field)[0], self.array(field, "uint32").tolist()
        starts = (first + 4 * index + offset for index, offset in enumerate(offsets))
        return [span(self.content, x + 4, "uint8", _number(self.content, x, "I")) for x in starts]

    def item(self, field: str, index: int, fields: str) -> Table:
        """One of a vector of tables."""
        start, count = self._extent(field)
        if not 0 <= index < count:
            raise ModelError(f"it refers to {field}[{index}], but there are only {count}")
        return Table(self.content, fields, start + 4 * index)

    def items(self, field: str, fields: str) -> list[Table]:
        return [self.item(field, index, fields) for index in range(len(self.array(field)))]


@functools.cache
def _numbered(fields: str) -> dict[str, int]:
    return {name: index for index, name in enumerate(fields.split())}
