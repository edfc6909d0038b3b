"""A file's tensors: what they declare, and the values that are stored for them."""

import math
import re

import numpy as np

from lamella import limits
from lamella.errors import ModelError, UnsupportedError
from lamella.formats.construction import NUMPY_AXES
from lamella.formats.flatbuffer import Table, span
from lamella.formats.quantized import decode_elements
from lamella.formats.tflite import schema
from lamella.graph import Array, DType
from lamella.layers.rules import require
from lamella.once import once

_PLAIN_TYPE = re.compile(r"bool|(complex|float|u?int)[0-9]+")
_NARROW = {"int2": 2, "int4": 4, "uint4": 4}  # By their bits. They are widened to 8 when read.
_NO_BUFFER = Table(b"", schema.BUFFER, None)
_DENSE = 0  # The format of an axis that is not compressed.
_INDEX_TYPES = {1: "int32", 2: "uint16", 3: "uint8"}
# A few bytes must not claim gigabytes, so a large sparse tensor must store one value in this many.
_SPARSEST = 1000
_SMALL = 1 << 22


class Tensor:
    def __init__(self, model: Table, table: Table, index: int) -> None:
        self._model, self._table = model, table
        self.name = table.text("name") or f"tensor_{index}"
        self.shape = tuple(table.integers("shape", NUMPY_AXES))
        self.rank = len(self.shape)
        self.type = schema.name_of(schema.ELEMENT_TYPES, table.byte("type"), "number")
        self.has_plain_type = bool(_PLAIN_TYPE.fullmatch(self.type))
        self.is_variable = table.flag("is_variable")
        require(min(self.shape, default=0) >= -1, f"{self.name!r} has the shape {self.shape}")
        signature = table.integers("shape_signature", NUMPY_AXES)
        signature = signature if len(signature) == self.rank else list(self.shape)
        # `shape` has a 1 where the signature leaves a size open.
        self.sizes = tuple(
            None if min(pair) < 0 else pair[0] for pair in zip(self.shape, signature, strict=True)
        )

    @property
    def dtype(self) -> DType:
        if not self.has_plain_type:
            raise UnsupportedError(f"the tensor {self.name!r} has the unsupported type {self.type}")
        return np.dtype(f"{self.type[:-1]}8" if self.type in _NARROW else self.type)

    @once
    def quantization(self) -> tuple[Array, Array] | None:
        """The scale and the zero point, shaped to broadcast against the tensor."""
        table = self._table.table("quantization", schema.QUANTIZATION)
        if table.byte("details_type"):
            raise UnsupportedError(f"the tensor {self.name!r} is quantised in blocks")
        scale, zero = table.array("scale", "float32"), table.array("zero_point", "int64")
        if self.dtype.kind not in "iu" or not scale.any():
            return None
        problem = f"the quantisation of {self.name!r} is damaged"
        require(bool(np.isfinite(scale).all() and (scale >= 0).all()), f"{problem}: a bad scale")
        require(len(zero) in (0, 1, len(scale)), f"{problem}: scales and zero points do not pair")
        zero = zero if len(zero) else np.zeros(1, np.int64)
        require(bool((zero.astype(self.dtype) == zero).all()), f"{problem}: a zero point overflows")
        shape: tuple[int, ...] = ()
        if len(scale) > 1:
            # Converters have given a depthwise bias the axis of its weights.
            axis = table.integer("quantized_dimension") if self.rank > 1 else 0
            fits = 0 <= axis < self.rank and self.shape[axis] == len(scale)
            require(fits, f"{problem}: {len(scale)} scales for axis {axis} of {list(self.shape)}")
            shape = (-1, *[1] * (self.rank - axis - 1))
        zero = np.broadcast_to(zero, scale.shape).astype(self.dtype)
        return scale.reshape(shape), zero.reshape(shape)

    def stored(self) -> Array | None:
        """The value, if the file has one."""
        if self._table.integer("external_buffer", code="I"):
            raise UnsupportedError(f"the values of {self.name!r} are in another file")
        number = self._table.integer("buffer", code="I")
        buffer = self._model.item("buffers", number, schema.BUFFER) if number else _NO_BUFFER
        data, offset = buffer.array("data", "uint8"), buffer.integer("offset", code="Q")
        if offset > 1:  # Models of over 2 GB keep their weights after the tables.
            data = span(buffer.content, offset, "uint8", buffer.integer("size", code="Q"))
        if not data.size and (0 not in self.shape or None in self.sizes):
            return None
        count, sparsity = math.prod(self.shape), self._table.table("sparsity", schema.SPARSITY)
        bits = _NARROW.get(self.type, 8 * self.dtype.itemsize)
        fits = min(self.shape, default=0) >= 0 and math.prod(filter(None, self.shape)) < 2**48
        needed = -(-count * bits // 8)
        require(
            fits and (sparsity.present or data.size >= needed),
            f"{self.name!r} is {self.dtype}{list(self.shape)}, but only {data.size:,} bytes are "
            "stored for it; the file is damaged",
        )
        limits.reserve(self.shape, self.dtype.itemsize)  # Any number of tensors may share a buffer.
        count = 8 * data.size // bits if sparsity.present else count
        values = decode_elements(data, self.dtype, bits, count)
        values = self._densify(values, sparsity) if sparsity.present else values
        values = np.require(values.reshape(self.shape), requirements="A")
        values.flags.writeable = False
        return values

    def _densify(self, values: Array, sparsity: Table) -> Array:
        """The stored values are the leaves of a tree that has a level for each axis and block."""
        problem = f"the sparse tensor {self.name!r} is damaged"
        order, blocked = (
            sparsity.integers(x, NUMPY_AXES) for x in ("traversal_order", "block_map")
        )
        levels, total = sparsity.items("dim_metadata", schema.DIMENSION), math.prod(self.shape)
        require(
            sorted(order) == list(range(self.rank + len(blocked)))
            and len(levels) == len(order)
            and len({*blocked} & {*range(self.rank)}) == len(blocked),
            f"{problem}: its axes do not fit its shape",
        )
        if total > max(_SMALL, _SPARSEST * values.size):
            raise ModelError(f"{problem}: it claims {total:,} elements, but has {values.size:,}")
        extents = list(self.shape)
        strides = [math.prod(self.shape[axis + 1 :]) for axis in range(self.rank)]
        for inner, axis in enumerate(blocked, self.rank):
            block = levels[order.index(inner)].integer("dense_size")
            require(block > 0 and extents[axis] % block == 0, f"{problem}: a block of {block}")
            extents, strides = [*extents, block], [*strides, strides[axis]]
            extents[axis], strides[axis] = extents[axis] // block, strides[axis] * block
        places = np.zeros(min(total, 1), np.int64)
        for level, axis in zip(levels, order, strict=True) if total else ():
            if level.byte("format") == _DENSE:
                places = np.add.outer(places, np.arange(extents[axis]) * strides[axis]).ravel()
                continue
            segments, indices = (
                _index_vector(level, field) for field in ("array_segments", "array_indices")
            )
            counts = np.diff(segments)
            require(
                len(segments) == len(places) + 1
                and (segments[0], segments[-1]) == (0, len(indices))
                and bool(((counts >= 0) & (counts <= extents[axis])).all())
                and bool(((indices >= 0) & (indices < extents[axis])).all()),
                f"{problem}: its indices are out of range",
            )
            places = np.repeat(places, counts) + indices * strides[axis]
        require(len(places) <= len(values), f"{problem}: it has fewer values than indices")
        dense = np.zeros(total, values.dtype)
        dense[places] = values[: len(places)]
        return dense


def _index_vector(level: Table, field: str) -> Array:
    kind = _INDEX_TYPES.get(level.byte(f"{field}_type"), "int32")
    return level.table(field, schema.INDEX_VECTOR).array("values", kind).astype(np.int64)
