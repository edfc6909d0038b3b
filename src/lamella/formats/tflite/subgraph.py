"""Reading a model's subgraphs, operator by operator."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

import numpy as np

from lamella.errors import ModelError, UnsupportedError
from lamella.formats.codes import quantize
from lamella.formats.construction import Builder, Outputs
from lamella.formats.files import ModelFile
from lamella.formats.tflite.flatbuffer import Table
from lamella.formats.tflite.node import ON_CODES, OPERATORS, Node
from lamella.formats.tflite.tensors import Tensor
from lamella.graph import Constant, DType, Input, Network, Output, OutputSlot, registry
from lamella.layers.rules import require

_DEEPEST = 16
_MOST_CALLS = 1024  # Of one subgraph. Calls nest, so without a bound their number could explode.


def read_tflite(file: ModelFile) -> Network:
    """The network of a model's first subgraph, which is the one that interpreters run."""
    content, network = file.content(), Network()
    try:
        require(content[4:8] == b"TFL3", "it is not a TFLite model; download or convert it again")
        with np.errstate(all="ignore"):
            Subgraph(Table(content), 0, network, Counter()).read_main()
    except ModelError as error:
        raise ModelError(f"{file.name}: {error}") from None
    network.remove_unused()
    return network


class Subgraph:
    """One subgraph, as it is built into `network`."""

    def __init__(
        self, model: Table, index: int, network: Network, calls: Counter[int], depth: int = 0
    ) -> None:
        calls[index] += 1
        require(depth <= _DEEPEST and calls[index] <= _MOST_CALLS, "subgraphs nest without end")
        self.model, self.network, self._calls, self._depth = model, network, calls, depth
        self._table = model.item(2, index, "subgraph")
        self._tensors: dict[int, Tensor] = {}
        self._values: dict[int, OutputSlot] = {}
        self.real: dict[OutputSlot, OutputSlot] = {}  # By their codes.
        self.types: dict[OutputSlot, DType] = {}

    def read_main(self) -> None:
        for index in dict.fromkeys(self._table.integers(1)):
            tensor = self.tensor(index)
            self._add_named(Input(tensor.sizes, tensor.dtype), index)
        self._read_operators()
        results = dict.fromkeys(self._table.integers(2))
        require(bool(results), "the model has no outputs; convert it again")
        for index in results:
            tensor = self.tensor(index)
            output = Output(tensor.sizes or None, tensor.dtype if tensor.has_plain_type else None)
            output.name = tensor.name
            self.network.add(output, self.value(index))

    def call(self, index: int, build: Builder, given: Sequence[OutputSlot]) -> list[OutputSlot]:
        """Build another subgraph into `build`'s network, and return its outputs."""
        inner = Subgraph(self.model, index, build.network, self._calls, self._depth + 1)
        inputs = inner._table.integers(1)
        require(
            len(inputs) == len(given),
            f"subgraph {index} takes {len(inputs)} inputs, but is given {len(given)}",
        )
        for number, value in zip(inputs, given, strict=True):
            inner._define(number, value)
        inner._read_operators()
        return [inner.value(number) for number in inner._table.integers(2)]

    def tensor(self, index: int) -> Tensor:
        if index not in self._tensors:
            self._tensors[index] = Tensor(self.model, self._table.item(0, index, "tensor"), index)
        return self._tensors[index]

    def value(self, index: int) -> OutputSlot:
        if index not in self._values:
            tensor = self.tensor(index)
            stored = tensor.stored()
            if stored is None and tensor.is_variable:
                # An engine keeps no state, so every run starts as a new interpreter does.
                zero = tensor.quantization[1].flat[0] if tensor.quantization else 0
                stored = np.array(zero, tensor.dtype)
            if stored is None:
                raise ModelError(f"nothing stores or computes the tensor {tensor.name!r}")
            self._add_named(Constant(stored), index)
        return self._values[index]

    def _add_named(self, layer: Input | Constant, index: int) -> None:
        layer.name = self.tensor(index).name
        self._define(index, self.network.add(layer).outputs[0])

    def _define(self, index: int, value: OutputSlot) -> None:
        self._values[index], tensor = value, self.tensor(index)
        if tensor.has_plain_type:
            self.types[value] = tensor.dtype

    def _read_operators(self) -> None:
        for table in self._table.items(3):
            node = Node(self, table)
            try:
                outputs = self._build(node)
            except ModelError as error:
                raise ModelError(f"operator {node.origin.name!r} ({node.type}): {error}") from None
            for place, (index, y) in enumerate(zip(node.writes, outputs, strict=True)):
                self._define(index, node.name_output(y, self.tensor(index).name, first=not place))

    def _build(self, node: Node) -> list[OutputSlot]:
        try:
            built = _translate(node)
            outputs = [built] if isinstance(built, OutputSlot) else list(filter(None, built))
            require(
                len(outputs) == len(node.results),
                f"it gives {len(outputs)} outputs, but the file lists {len(node.results)}",
            )
            return [_encoded(node, *pair) for pair in zip(outputs, node.results, strict=True)]
        except UnsupportedError as error:
            inputs = [self._values[index] for index in node.reads if index in self._values]
            return node.stand_in(str(error), inputs, len(node.results))


def _translate(node: Node) -> Outputs:
    if registry.lookup(node.type):
        parameters = node.parameters() or {"options": node.custom_options}
        given = parameters if node.custom_options else {}
        layer = registry.create(node.type, given, output_count=len(node.results))
        return node.add_many(layer, *filter(None, map(node.optional, range(len(node.reads)))))
    if node.type not in OPERATORS:
        raise UnsupportedError(_why_unknown(node.type))
    return OPERATORS[node.type](node)


def _encoded(node: Node, y: OutputSlot, tensor: Tensor) -> OutputSlot:
    if node.type in ON_CODES or tensor.quantization is None:
        return y
    scale, zero = tensor.quantization
    if tensor.dtype.itemsize <= 2:
        return quantize(node, y, scale, zero)
    if node.type in ("FULLY_CONNECTED", "BATCH_MATMUL", "CONV_2D", "QUANTIZE"):
        raise UnsupportedError(f"its output is quantised to {tensor.dtype}")
    return y


def _why_unknown(name: str) -> str:
    if name.startswith("Flex"):
        return "it needs TensorFlow itself; convert the model without SELECT_TF_OPS"
    if name == "edgetpu-custom-op":
        return "it is compiled for an Edge TPU; use the model that it was compiled from"
    if name in ("VAR_HANDLE", "READ_VARIABLE"):
        return "an engine keeps no state; convert the model with its state as inputs and outputs"
    return "the operator is unknown"
