"""FlatBuffers tables, with every offset checked. The library's Python reader checks none."""

from __future__ import annotations

import struct
from collections.abc import Sequence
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
    """Fields are asked for by their number in the schema. A table that is absent has none."""

    def __init__(self, content: bytes, reference: int | None = 0) -> None:
        self.content, self.present = content, reference is not None
        self._start = self._layout = self._fields = 0
        if reference is not None:
            self._start = reference + _number(content, reference, "I")
            self._layout = self._start - _number(content, self._start, "i")
            self._fields = _number(content, self._layout, "H") // 2 - 2

    def _place(self, field: int) -> int | None:
        if field >= self._fields:
            return None
        offset: int = _number(self.content, self._layout + 4 + 2 * field, "H")
        return self._start + offset if offset else None

    def integer(self, field: int, default: int = 0, code: str = "i") -> int:
        """`code` is the field's type as `struct` spells it."""
        place = self._place(field)
        return default if place is None else int(_number(self.content, place, code))

    def byte(self, field: int, default: int = 0) -> int:
        return self.integer(field, default, "b")

    def flag(self, field: int, default: bool = False) -> bool:
        return bool(self.byte(field, default))

    def real(self, field: int) -> float:
        place = self._place(field)
        return 0.0 if place is None else float(_number(self.content, place, "f"))

    def table(self, field: int) -> Table:
        return Table(self.content, self._place(field))

    def has(self, field: int) -> bool:
        return self._place(field) is not None

    def _extent(self, field: int) -> tuple[int, int]:
        place = self._place(field)
        if place is None:
            return 0, 0
        start = place + _number(self.content, place, "I")
        return start + 4, _number(self.content, start, "I")

    def array(self, field: int, dtype: str = "int32") -> Array:
        start, count = self._extent(field)
        return span(self.content, start, dtype, count)

    def integers(self, field: int, most: int = 1 << 16) -> list[int]:
        values = self.array(field)
        if len(values) > most:
            raise ModelError(f"a list has {len(values):,} entries, but at most {most:,} can be")
        return list(values.tolist())

    def text(self, field: int) -> str:
        # Many tables may point to one string, so an endless one would cost memory many times over.
        return self.array(field, "uint8")[: 1 << 14].tobytes().decode(errors="replace")

    def count(self, field: int) -> int:
        return len(self.array(field))

    def item(self, field: int, index: int, what: str) -> Table:
        """One of a vector of tables."""
        start, count = self._extent(field)
        if not 0 <= index < count:
            raise ModelError(f"it refers to {what} {index}, but there are only {count}")
        return Table(self.content, start + 4 * index)

    def items(self, field: int) -> Sequence[Table]:
        start, _ = self._extent(field)
        return [Table(self.content, start + 4 * index) for index in range(self.count(field))]
