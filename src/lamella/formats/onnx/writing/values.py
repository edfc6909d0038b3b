"""The tensors and nodes of a model that is being written. They get their names last."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from onnx import TensorProto, TypeProto, helper

from lamella.errors import UnsupportedError
from lamella.graph import Array, DeclaredShape, DType, Kind


@dataclass(eq=False)
class Value:
    """A tensor, with what holds for it at every input size. None means unknown."""

    dtype: DType | None = None
    shape: DeclaredShape | None = None
    kind: Kind = Kind.TENSOR
    optional: bool = False
    constant: Array | None = None  # Without a node, this makes the value an initializer.
    node: DraftNode | None = None
    name: str = ""
    # For a tensor after a Switch: the predicates, and the value of each for which it is computed.
    alive_if: frozenset[tuple[Value, bool]] = frozenset()

    @staticmethod
    def of(array: Array) -> Value:
        return Value(array.dtype, array.shape, constant=array)

    @property
    def rank(self) -> int | None:
        return None if self.shape is None else len(self.shape)

    def known_rank(self) -> int:
        if self.shape is None:
            raise UnsupportedError(
                "ONNX needs the rank of its input, which is open; "
                "declare the shapes of the network's inputs, or put a Reshape before it"
            )
        return len(self.shape)

    def size(self, axis: int) -> int | None:
        """The size of an axis, if it is the same on every run."""
        exists = self.shape is not None and -len(self.shape) <= axis < len(self.shape)
        size = self.shape[axis] if exists and self.shape else None
        return size if isinstance(size, int) else None

    def known_size(self, axis: int, what: str) -> int:
        size = self.size(axis)
        if size is None:
            raise UnsupportedError(f"ONNX needs {what} as a fixed number, but it is open")
        return size

    def either(self, other: Value) -> Value:
        """What holds for a value that may be this one or the other."""
        shape = None
        if self.shape is not None and other.shape is not None and self.rank == other.rank:
            pairs = zip(self.shape, other.shape, strict=True)
            shape = tuple(a if a == b else None for a, b in pairs)
        dtype = other.dtype if self.dtype is None else self.dtype
        return Value(dtype, shape, self.kind, self.optional or other.optional)

    def type_proto(self) -> TypeProto:
        if self.dtype is None:
            return TypeProto()
        proto = helper.make_tensor_type_proto(type_code(self.dtype), self.shape)
        if keys := self.kind.key_type:
            proto = helper.make_map_type_proto(getattr(TensorProto, keys.upper()), proto)
        if self.kind in (Kind.SEQUENCE, Kind.INTEGER_MAPS, Kind.STRING_MAPS):
            proto = helper.make_sequence_type_proto(proto)
        return helper.make_optional_type_proto(proto) if self.optional else proto


@dataclass(eq=False)
class DraftNode:
    operator: str
    inputs: list[Value | None]
    outputs: list[Value]
    attributes: Mapping[str, Any] = field(default_factory=dict)  # Subgraphs are `Graph`s.
    domain: str = ""
    name: str = ""
    doc_string: str = ""
    owner: str = ""  # The layer that it was written for.
    kept: bool = False  # Whether the user made it, so that it stays even if nothing reads it.
    original: Any = None  # For an operator that is only passed on: its NodeProto.
    captures: Mapping[str, Value] = field(default_factory=dict)  # What that one's graphs read.
    spells: tuple[Any, Sequence[Value]] | None = None  # A layer that it ends, and its inputs.


@dataclass(eq=False)
class Graph:
    inputs: list[Value] = field(default_factory=list)
    nodes: list[DraftNode] = field(default_factory=list)
    outputs: list[Value] = field(default_factory=list)

    def prune(self, used: set[Value]) -> None:
        """Drop the nodes that nothing needs, and add all that the rest read to `used`."""
        used.update(self.outputs)
        needed = []
        for node in reversed(self.nodes):
            if node.kept or not used.isdisjoint(node.outputs):
                needed.append(node)
                used.update(filter(None, node.inputs), node.captures.values())
                for body in node.attributes.values():
                    if isinstance(body, Graph):
                        body.prune(used)
        self.nodes = needed[::-1]


def type_code(dtype: DType) -> int:
    """One of `TensorProto.DataType`."""
    try:
        return int(helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))
    except (KeyError, ValueError):
        raise UnsupportedError(f"ONNX has no element type for {dtype}") from None
