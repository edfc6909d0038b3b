"""A subgraph as it is read, the node that an operator's function is given, and their table."""

import re
from collections import Counter
from collections.abc import Callable, Sequence
from itertools import islice
from typing import Any

import numpy as np

from lamella import layers
from lamella.errors import ModelError, UnsupportedError
from lamella.formats.construction import Outputs
from lamella.formats.flatbuffer import Table, span
from lamella.formats.operators import Operator, OperatorTable
from lamella.formats.quantized import dequantize, quantize
from lamella.formats.tflite import schema
from lamella.formats.tflite.tensors import Tensor
from lamella.formats.tflite.variables import Variables, zero_of
from lamella.graph import Constant, DType, Input, Origin, OutputSlot
from lamella.layers.rules import require

# These take and give tensors as they are stored. The others' functions work on floats, whether the
# tensors are quantised or not.
RAW = re.compile(
    "ARG_MAX|ARG_MIN|CAST|DENSIFY|DYNAMIC_UPDATE_SLICE|IF|RANK|READ_VARIABLE|SHAPE|"
    "STABLEHLO_COMPOSITE|VAR_HANDLE|WHERE|WHILE"
)
_MOST_PARAMETERS = 256

# What may be fused into an operator, as the arguments of an Activation.
FUSED: dict[int, tuple[str, float | None, float | None]] = {
    0: ("linear", None, None),
    1: ("relu", None, None),
    2: ("clip", -1.0, 1.0),
    3: ("clip", 0.0, 6.0),
    4: ("tanh", None, None),
}

_DEEPEST = 16
_MOST_CALLS = 1024  # Of one subgraph. Calls nest, so without a bound their number could explode.


class Subgraph:
    """One subgraph, as it is built into the network of `variables`."""

    def __init__(
        self, model: Table, index: int, variables: Variables, calls: Counter[int], depth: int = 0
    ) -> None:
        calls[index] += 1
        require(depth <= _DEEPEST and calls[index] <= _MOST_CALLS, "subgraphs nest without end")
        self.model, self._calls, self._depth = model, calls, depth
        self.network, self.variables = variables.network, variables
        self.table = model.item("subgraphs", index, schema.SUBGRAPH)
        self._tensors: dict[int, Tensor] = {}
        self.values: dict[int, OutputSlot] = {}
        self.dequantized: dict[OutputSlot, OutputSlot] = {}  # By the quantised tensor.
        self.types: dict[OutputSlot, DType] = {}
        self.handles: dict[int, str] = {}  # The variable that each resource tensor stands for.
        self._inputs = set(self.table.integers("inputs"))

    def inner(self, index: int, variables: Variables) -> "Subgraph":
        """A subgraph that this one calls."""
        return Subgraph(self.model, index, variables, self._calls, self._depth + 1)

    def variable(self, index: int) -> str | None:
        """The name of a variable tensor, unless the caller supplies that."""
        tensor = self.tensor(index)
        if not tensor.is_variable or index in self._inputs:
            return None
        name = self.variables.name_of((self, index), tensor.name)
        if self._depth:
            self.variables.new_locals.add(name)
        self.variables.declared.setdefault(name, tensor)
        return name

    def tensor(self, index: int) -> Tensor:
        if index not in self._tensors:
            table = self.table.item("tensors", index, schema.TENSOR)
            self._tensors[index] = Tensor(self.model, table, index)
        return self._tensors[index]

    def value(self, index: int) -> OutputSlot:
        if name := self.variable(index):
            return self.variables.read(name)
        if index not in self.values:
            tensor = self.tensor(index)
            stored = tensor.stored()
            if stored is None:
                raise ModelError(f"nothing stores or computes the tensor {tensor.name!r}")
            self.add_named(Constant(stored), index)
        return self.values[index]

    def add_named(self, layer: Input | Constant, index: int, name: str = "") -> None:
        layer.name = name or self.tensor(index).name
        self.define(index, self.network.add(layer).outputs[0])

    def define(self, index: int, value: OutputSlot) -> None:
        self.values[index], tensor = value, self.tensor(index)
        if name := self.variable(index):
            self.variables.written[name] = value
        if tensor.has_plain_type:
            self.types[value] = tensor.dtype


class TfliteNode(Operator):
    """One operator of a subgraph. Any of its `options` that goes unread is refused."""

    def __init__(self, subgraph: Subgraph, table: Table) -> None:
        index = table.integer("opcode_index", code="I")
        code = subgraph.model.item("operator_codes", index, schema.OPERATOR_CODE)
        number = max(code.byte("deprecated_builtin_code"), code.integer("builtin_code"))
        self.type = schema.name_of(schema.BUILTINS, number, "operator")
        self.type = code.text("custom_code") if self.type == "CUSTOM" else self.type
        self.subgraph, self._table = subgraph, table
        field, layouts = "builtin_options", schema.OPTIONS
        if not table.has(field):
            field, layouts = "builtin_options_2", schema.OPTIONS_2
        self.options = table.table(field, layouts.get(table.integer(f"{field}_type", code="B"), ""))
        self.reads, self.writes = table.integers("inputs"), table.integers("outputs")
        self.has_dequantized = False
        self.results = [subgraph.tensor(index) for index in self.writes]
        name = self.results[0].name if self.results else self.type
        super().__init__(subgraph.network, Origin(name, self.type), subgraph.types)

    @property
    def custom_options(self) -> bytes:
        table = self._table
        if (offset := table.integer("large_custom_options_offset", code="Q")) > 1:
            size = table.integer("large_custom_options_size", code="Q")
            return span(table.content, offset, "uint8", size).tobytes()
        return table.array("custom_options", "uint8").tobytes()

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
        self.declared(index)
        return self.subgraph.value(self.reads[index])

    def input(self, index: int) -> OutputSlot:
        """An input, dequantised if it is quantised."""
        tensor, stored = self.declared(index), self.raw(index)
        if RAW.fullmatch(self.type):
            return stored
        # LiteRT uses the scale of an int32 or int64 only to convert it. Other operators get such
        # tensors as indices and sizes, which old converters gave a scale too.
        plain = tensor.dtype.itemsize > 2 and self.type not in ("QUANTIZE", "DEQUANTIZE")
        if plain or tensor.quantization is None:
            return stored
        self.has_dequantized, floats = True, self.subgraph.dequantized
        if stored not in floats:
            floats[stored] = dequantize(self, stored, *tensor.quantization)
        return floats[stored]

    def required(self, count: int | None = None) -> list[OutputSlot]:
        return [self.input(index) for index in range(count or max(len(self.reads), 1))]

    def optional(self, index: int) -> OutputSlot | None:
        return self.input(index) if self.has(index) else None

    def state(self, index: int, batch: OutputSlot, size: int) -> OutputSlot:
        """An operator's state, as [batch, size]. It starts with the batch of the first run."""
        tensor, variables = self.declared(index), self.subgraph.variables
        name = self.subgraph.variable(self.reads[index])
        is_new = name not in variables.new_locals and name not in variables.initial
        if name and is_new and tensor.stored() is None:
            shape = self.join(batch, size)
            variables.initial[name] = self.add(layers.Expand(), zero_of(tensor), shape)
            variables.read(name, (None, size))
            return self.input(index)
        return self.reshape(self.input(index), [-1, size])

    def update(self, index: int, value: OutputSlot) -> None:
        """Write to an input, if that is a variable tensor."""
        if (tensor := self.declared(index)).is_variable:
            value = quantize(self, value, *tensor.quantization) if tensor.quantization else value
            if tensor.rank != 2:  # LiteRT counts only the elements.
                value = self.reshape(value, self.shape(self.raw(index)))
            self.subgraph.define(self.reads[index], value)

    def bias(self, index: int, data: int, weights: int) -> OutputSlot | None:
        """An integer bias counts in the units of the products that it is added to."""
        if not self.has(index) or self.declared(index).dtype.kind == "f":
            return self.optional(index)
        first, second = (self.declared(i).quantization for i in (data, weights))
        if first is None or second is None:
            raise UnsupportedError("it has an integer bias, but operands that are not quantised")
        require(first[0].size == 1, "its input must have one scale")
        scale = (first[0] * second[0]).ravel()
        own, result = self.declared(index).quantization, self.result.quantization
        # LiteRT's tolerance is 2% of a step of the output. An LSTM's biases have other units.
        if own and result and "LSTM" not in self.type and own[0].size in (1, scale.size):
            fits = np.abs(own[0].ravel() - scale).max() <= 0.02 * result[0].max()
            require(bool(fits), "its bias's scale is not its input's times its weights'")
        return dequantize(self, self.raw(index), scale, np.zeros((), self.declared(index).dtype))

    def shape_of(self, index: int, rank: int) -> Sequence[int]:
        shape = self.declared(index).shape
        require(len(shape) == rank, f"input {index} must have {rank} axes, but is {list(shape)}")
        return shape

    def activation(self) -> tuple[str, float | None, float | None]:
        code = self.options.byte("fused_activation_function")
        if code not in FUSED:
            raise UnsupportedError(f"its fused activation, number {code}, is unknown")
        return FUSED[code]

    def fused(self, y: OutputSlot) -> OutputSlot:
        """`y` after the activation that the options name."""
        kind, alpha, beta = self.activation()
        return y if kind == "linear" else self.activate(kind, y, alpha, beta)


OPERATORS = OperatorTable[Callable[[TfliteNode], Outputs]]()
operator = OPERATORS.register
