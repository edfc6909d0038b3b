"""What an operator's function is given: one node, and the means to build its layers."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple, TypeAlias

import numpy as np
from onnx import FunctionProto, NodeProto

from lamella.errors import ModelError
from lamella.formats.onnx.attributes import Attributes
from lamella.graph import Array, Constant, Layer, Network, Origin, OutputSlot, constant_value
from lamella.layers.cast import CastLike, Widen
from lamella.layers.elementwise import Elementwise, Operation
from lamella.layers.generate import Shape
from lamella.layers.reshaping import Reshape

if TYPE_CHECKING:
    from lamella.formats.onnx.scope import Scope

# A tensor, or a value for a new constant. Python's integers give int64, and its floats float32.
Operand: TypeAlias = OutputSlot | Array | np.generic | float | Sequence[float]


class Bodies(NamedTuple):
    """Subgraphs as networks. Each takes its own inputs, and then all the `captured` tensors."""

    networks: list[Network]
    captured: list[OutputSlot]


class Node(Attributes):
    """One node of a graph. The ranks, shapes and types of its inputs are not known yet.

    Raise ModelError for a node that is wrong, and UnsupportedError for a valid one that cannot be
    built, which becomes a StandIn. The reader adds the node's name to both.
    """

    def __init__(self, proto: NodeProto, scope: Scope) -> None:
        super().__init__(scope.attributes_of(proto), scope.model.tensors)
        self.proto, self.scope = proto, scope
        self.type: str = proto.op_type
        self.domain: str = "" if proto.domain == "ai.onnx" else proto.domain
        self.name = f"{scope.prefix}{proto.name or next(filter(None, proto.output), self.type)}"
        self.origin = scope.origin or Origin(self.name, self.type)
        self.inputs: list[OutputSlot | None] = []  # None stands for an absent optional input.
        self.layers: list[Layer] = []

    # Looking.

    @property
    def opset(self) -> int:
        """The version of the node's domain that the model imports."""
        return self.scope.opsets.get(self.domain, 1)

    @property
    def output_count(self) -> int:
        return len(self.proto.output)

    def wants(self, index: int) -> bool:
        """Whether the node names this optional output."""
        return index < self.output_count and bool(self.proto.output[index])

    def input(self, index: int) -> OutputSlot:
        tensor = self.optional(index)
        if tensor is None:
            raise ModelError(f"input {index} is required, but missing")
        return tensor

    def optional(self, index: int) -> OutputSlot | None:
        return self.inputs[index] if index < len(self.inputs) else None

    def required(self, count: int | None = None) -> list[OutputSlot]:
        """The first `count` inputs, or all of them. None of those may be absent."""
        return [self.input(index) for index in range(count or max(len(self.inputs), 1))]

    def known(self, index: int) -> Array | None:
        """An input's value, if the model stores it as a constant."""
        tensor = self.optional(index)
        return None if tensor is None else constant_value(tensor)

    # Building.

    def add(self, layer: Layer, *inputs: Operand | None) -> OutputSlot:
        """Add a layer, and return its first output. Absent inputs at the end are left off."""
        return self.add_many(layer, *inputs)[0]

    def add_many(self, layer: Layer, *inputs: Operand | None) -> list[OutputSlot]:
        """Add a layer, and return all of its outputs."""
        operands = list(inputs)
        while operands and operands[-1] is None:
            operands.pop()
        sources = []
        for index, operand in enumerate(operands):
            if operand is None:
                raise ModelError(f"input {index} is required, but missing")
            sources.append(operand if isinstance(operand, OutputSlot) else self.constant(operand))
        layer.name, layer.origins = f"{self.name}/{layer.type.lower()}", (self.origin,)
        self.layers.append(self.scope.add(layer, sources))
        return list(layer.outputs)

    def constant(self, value: Array | np.generic | float | Sequence[float]) -> OutputSlot:
        array = np.asarray(value)
        if not isinstance(value, np.ndarray | np.generic) and array.dtype.kind in "fi":
            array = array.astype(np.float32 if array.dtype.kind == "f" and array.size else np.int64)
        return self.add(Constant(array))

    def like(self, value: Operand, other: OutputSlot) -> OutputSlot:
        """A number, an array or a tensor, in the element type of `other`."""
        exact = value if isinstance(value, OutputSlot) else np.asarray(value)
        return self.add(CastLike(), exact, other)

    def widen(self, x: OutputSlot) -> OutputSlot:
        """`x` as float32 or float64, for maths that narrower floats or integers cannot hold."""
        return self.add(Widen(), x)

    def apply(self, operation: str, *terms: OutputSlot | float) -> OutputSlot:
        """An Elementwise operation. Plain numbers take the type of the other operands."""
        values = terms[1:] if operation == "where" else terms
        typed = next((term for term in values if isinstance(term, OutputSlot)), None)
        operands = [
            term if isinstance(term, OutputSlot) or typed is None else self.like(term, typed)
            for term in terms
        ]
        return self.add(Elementwise(Operation(operation)), *operands)

    def size(self, x: OutputSlot, axis: int) -> OutputSlot:
        """The size of one axis, as an int64 vector of one element."""
        return self.add(Shape(axis, axis + 1 or None), x)

    def rank(self, x: OutputSlot) -> OutputSlot:
        """The number of axes, as an int64 scalar. Planning folds it to a constant."""
        return self.scalar(self.add(Shape(), self.add(Shape(), x)))

    def scalar(self, x: OutputSlot) -> OutputSlot:
        """A tensor of one element, with no axes."""
        return self.add(Reshape(), x, [])

    # Subgraphs and functions.

    def bodies(self, *names: str) -> Bodies:
        """Read graph attributes. Outer constants are shared, and other outer tensors captured."""
        return Bodies(*self.scope.read_bodies([self.graph(name) for name in names]))

    def call(self, function: FunctionProto, *, opaque: bool = False) -> list[OutputSlot | None]:
        """Build a function's nodes in this node's place, and return the function's outputs.

        The layers of an `opaque` function have this node as their origin, and not the inner ones.
        """
        self.unread.clear()
        return self.scope.read_call(self, function, opaque=opaque)
