"""What an operator's function is given, and the table of those functions."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import islice
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from lamella.errors import ModelError, UnsupportedError
from lamella.formats.codes import dequantize
from lamella.formats.construction import Builder, Outputs
from lamella.formats.tflite.flatbuffer import Table, span
from lamella.formats.tflite.schema import BUILTINS
from lamella.formats.tflite.tensors import Tensor
from lamella.graph import Origin, OutputSlot, constant_value
from lamella.layers.rules import require

if TYPE_CHECKING:
    from lamella.formats.tflite.subgraph import Subgraph

Translation: TypeAlias = "Callable[[Node], Outputs]"

OPERATORS: dict[str, Translation] = {}
ON_CODES: set[str] = set()
_MOST_PARAMETERS = 256

# What may be fused into an operator, as the arguments of an Activation.
FUSED: dict[int, tuple[str, float | None, float | None]] = {
    0: ("linear", None, None),
    1: ("relu", None, None),
    2: ("clip", -1.0, 1.0),
    3: ("clip", 0.0, 6.0),
    4: ("tanh", None, None),
}


def operator(*names: str, on_codes: bool = False) -> Callable[[Translation], Translation]:
    """Register a function for operators. Raising UnsupportedError in it gives a StandIn.

    It reads and gives real numbers, whether the tensors are quantised or not, unless `on_codes`.
    """

    def register(translation: Translation) -> Translation:
        OPERATORS.update(dict.fromkeys(names, translation))
        ON_CODES.update(names if on_codes else ())
        return translation

    return register


class Node(Builder):
    """One operator of a subgraph. Its `options` are read by their numbers in the schema."""

    def __init__(self, subgraph: Subgraph, table: Table) -> None:
        code = subgraph.model.item(1, table.integer(0, code="I"), "operator code")
        number = max(code.byte(0), code.integer(3))  # The first field ran out of numbers at 127.
        self.type = BUILTINS[number] if 0 <= number < len(BUILTINS) else f"operator {number}"
        self.type = code.text(1) if self.type == "CUSTOM" else self.type
        self.subgraph, self._table = subgraph, table
        self.options = table.table(4 if table.has(4) else 12)
        self.reads, self.writes = table.integers(1), table.integers(2)
        self.results = [subgraph.tensor(index) for index in self.writes]
        name = self.results[0].name if self.results else self.type
        super().__init__(subgraph.network, Origin(name, self.type), subgraph.types)

    @property
    def custom_options(self) -> bytes:
        table = self._table
        if (offset := table.integer(9, code="Q")) > 1:
            return span(table.content, offset, "uint8", table.integer(10, code="Q")).tobytes()
        return table.array(5, "uint8").tobytes()

    def parameters(self) -> dict[str, Any]:
        """The numbers and strings in a custom operator's options, if those are FlexBuffers."""
        from flatbuffers import flexbuffers

        options = self.custom_options
        try:
            entries = flexbuffers.GetRoot(options).AsMap
            pairs = islice(zip(entries.Keys, entries.Values, strict=True), _MOST_PARAMETERS)
            return {k.Value: v.Value for k, v in pairs if v.IsNumeric or v.IsBool or v.IsString}
        except Exception:  # The library checks nothing, so other bytes make it fail in any way.
            return {}

    @property
    def result(self) -> Tensor:
        require(bool(self.results), "it has no output")
        return self.results[0]

    def has(self, index: int) -> bool:
        return index < len(self.reads) and self.reads[index] != -1

    def declared(self, index: int) -> Tensor:
        if not self.has(index):
            raise ModelError(f"input {index} is required, but missing")
        return self.subgraph.tensor(self.reads[index])

    def raw(self, index: int) -> OutputSlot:
        """An input as the file has it: if it is quantised, its codes."""
        self.declared(index)
        return self.subgraph.value(self.reads[index])

    def input(self, index: int) -> OutputSlot:
        """An input as real numbers. Wide integers are indices, even where they bear a scale."""
        tensor, codes = self.declared(index), self.raw(index)
        if self.type in ON_CODES or tensor.dtype.itemsize > 2 or tensor.quantization is None:
            return codes
        real = self.subgraph.real
        if codes not in real:
            real[codes] = dequantize(self, codes, *tensor.quantization)
        return real[codes]

    def required(self, count: int | None = None) -> list[OutputSlot]:
        return [self.input(index) for index in range(count or max(len(self.reads), 1))]

    def optional(self, index: int) -> OutputSlot | None:
        return self.input(index) if self.has(index) else None

    def bias(self, index: int, data: int, weights: int) -> OutputSlot | None:
        """An integer bias counts in the units of the products that it is added to."""
        if not self.has(index) or self.declared(index).dtype.kind == "f":
            return self.optional(index)
        first, second = (self.declared(i).quantization for i in (data, weights))
        if first is None or second is None:
            raise UnsupportedError("it has an integer bias, but operands that are not quantised")
        require(first[0].size == 1, "its input must have one scale")
        scale = (first[0] * second[0]).ravel()
        return dequantize(self, self.raw(index), scale, np.zeros((), self.declared(index).dtype))

    def known(self, index: int) -> list[int]:
        """The integers of an input that must be a constant."""
        value = constant_value(self.raw(index))
        if value is None:
            raise UnsupportedError(f"its input {index} must be a constant")
        require(value.dtype.kind in "iu" and value.size < 1024, f"input {index} must be integers")
        return list(value.ravel().tolist())

    def axis(self, index: int) -> int:
        values = self.known(index)
        require(len(values) == 1, f"input {index} must be one axis, but is {values}")
        return values[0]

    def shape_of(self, index: int, rank: int) -> Sequence[int]:
        shape = self.declared(index).shape
        require(len(shape) == rank, f"input {index} must have {rank} axes, but is {list(shape)}")
        return shape

    def activation(self, field: int) -> tuple[str, float | None, float | None]:
        code = self.options.byte(field)
        if code not in FUSED:
            raise UnsupportedError(f"its fused activation, number {code}, is unknown")
        return FUSED[code]

    def fused(self, y: OutputSlot, field: int) -> OutputSlot:
        """`y` after the activation that this field of the options names."""
        kind, alpha, beta = self.activation(field)
        return y if kind == "linear" else self.activate(kind, y, alpha, beta)
