"""The virtual machine's objects as NumPy's arrays, and the other way round."""

import ctypes
import itertools
from array import array
from math import prod
from typing import Any

import numpy as np

from lamella.backends.cpu.program import address_of, dense
from lamella.backends.cpu.vm.layout import (
    ABSENT,
    IMMORTAL,
    RANK_MASK,
    SEQUENCE,
    TYPE_SHIFT,
    Field,
)
from lamella.backends.memory import ALIGNMENT
from lamella.graph import Array, DType, Kind
from lamella.limits import MOST_AXES

_KINDS = {Kind.TENSOR: 0, Kind.SEQUENCE: SEQUENCE, Kind.ABSENT: ABSENT}
_VOID = np.dtype(np.void)
_Header = ctypes.c_int64 * (Field.SIZES + MOST_AXES)
# Element types are numbered as they are first met.
_numbers: dict[DType, int] = {}
_types: dict[int, DType] = {}
_counter = itertools.count()


class NotNativeError(Exception):
    """The virtual machine cannot do something, so Python must."""


def form_of(dtype: DType = _VOID, rank: int = 0, kind: Kind = Kind.TENSOR) -> int:
    if dtype not in _numbers:
        if dtype.hasobject:
            raise NotNativeError
        _types[number := next(_counter)] = dtype
        _numbers.setdefault(dtype, number)
    return _numbers[dtype] << TYPE_SHIFT | _KINDS[kind] | rank


class Lent:
    """An immortal object for an array, a list of them, or None. Its data stays where it is."""

    __slots__ = ("address", "header", "items", "value")

    def __init__(self, value: Any) -> None:
        self.items: list[Lent] = []
        if type(value) is np.ndarray and value.ndim <= MOST_AXES:
            form, sizes, self.value = form_of(value.dtype, value.ndim), value.shape, dense(value)
        elif value is None or type(value) is list:
            self.items = [Lent(item) for item in value or ()]
            kind = Kind.ABSENT if value is None else Kind.SEQUENCE
            form, sizes = form_of(value[0].dtype if value else _VOID, 0, kind), ()
            self.value = np.array([item.address for item in self.items], np.int64)
        else:
            raise NotNativeError
        fields = (IMMORTAL, 0, form, address_of(self.value), self.value.nbytes)
        self.header = array("q", fields + sizes)
        self.address: int = self.header.buffer_info()[0]

    def reserve(self, size: int) -> None:
        """Move the data to memory that may be written, and has room to grow to twice this size."""
        used, memory = self.header[Field.BYTES], np.empty(2 * size + ALIGNMENT, np.uint8)
        memory = memory[-address_of(memory) % ALIGNMENT :]
        ctypes.memmove(address_of(memory), self.header[Field.DATA], used)
        self.value, self.header[Field.ROOM] = memory, len(memory)
        self.header[Field.DATA] = address_of(memory)

    def trimmed(self) -> Any:
        """The array, shrunk to the sizes that a kernel has since stored in the header."""
        if (shape := tuple(self.header[Field.SIZES :])) != self.value.shape:
            self.value.resize(shape, refcheck=False)
            self.header[Field.DATA] = address_of(self.value)
        return self.value


class Sizes(list[int]):
    """A header from its `BYTES` on."""


class Held(Lent):
    """A tensor of a session's state. It owns its array, which runs may update in place."""

    __slots__ = ("_settled",)

    def __init__(self, value: Array) -> None:
        super().__init__(value)
        self.header[Field.ROOM] = self.value.nbytes
        self._settled = self.header[4:]  # Its `Sizes` between runs.

    @property
    def array(self) -> Array:
        """A view, which is valid until the next run."""
        form = self.header[Field.FORM]
        memory = self.value.reshape(-1).view(np.uint8)
        return np.ndarray(self.header[Field.SIZES :].tolist(), _types[form >> TYPE_SHIFT], memory)

    def copy(self) -> "Held":
        return Held(self.array.copy())

    def shorten(self, length: int) -> None:
        """Along the first axis."""
        array = self.array[:length]
        self.resize(Sizes([array.nbytes, *array.shape]))

    def slide(self, first: int, length: int) -> None:
        """Keep this many entries of the first axis from `first` on, with zeros for any lacking.

        Only its start moves, until `reserve` finds no room ahead.
        """
        count, *others = self.header[Field.SIZES :]
        stride = prod(others) * _types[self.header[Field.FORM] >> TYPE_SHIFT].itemsize
        first, size = min(first, count), length * stride
        self.value, left = self.value.reshape(-1).view(np.uint8)[first * stride :], count - first
        self.header[Field.DATA] += first * stride
        self.header[Field.ROOM], self.header[Field.BYTES] = len(self.value), left * stride
        if len(self.value) < size:
            self.reserve(size)
        self.value[left * stride : size] = 0
        self.resize(Sizes([size, length, *others]))

    def sizes_in(self, address: int) -> Sizes | None:
        """If an object is this one after an update in place, its sizes."""
        header, other = self.header, _Header.from_address(address)
        if other[3] != header[3] or other[2] != header[2]:  # The data, and the form.
            return None
        return Sizes(other[4 : len(header)])

    def resize(self, sizes: Sizes) -> None:
        self.header[4:] = self._settled = array("q", sizes)

    def restore_sizes(self) -> None:
        """Undo what a run has appended."""
        self.header[4:] = self._settled


def read(address: int, *, copy: bool = True) -> Any:
    """An object's value. One that is no `copy` is valid only until the machine runs again."""
    header = _Header.from_address(address)
    form, data, size = header[2:5]  # Plain numbers, as looking up `Field`s would double the time.
    if form & SEQUENCE:
        return [read(x, copy=copy) for x in (ctypes.c_int64 * (size // 8)).from_address(data)]
    if form & ABSENT:
        return None
    shape, dtype = header[5 : 5 + (form & RANK_MASK)], _types[form >> TYPE_SHIFT]
    view = np.ndarray(shape, dtype, _Anywhere(data))
    return view.copy() if copy else view


# A buffer at an address. Its stated length is only a bound, which NumPy checks shapes against.
_Anywhere: Any = (ctypes.c_char * (1 << 62)).from_address
