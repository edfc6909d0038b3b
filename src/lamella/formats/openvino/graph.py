"""Reading a network or the body of a loop or branch, layer by layer."""

from __future__ import annotations

from collections.abc import Mapping
from xml.etree.ElementTree import Element

import numpy as np

from lamella.errors import ModelError, UnsupportedError
from lamella.formats.construction import Builder, Outputs
from lamella.formats.files import ModelFile
from lamella.formats.openvino import document
from lamella.formats.openvino.document import Entry, Sizes
from lamella.formats.openvino.node import OPERATORS, Node
from lamella.formats.openvino.weights import Weights, computed_type, is_known_type, stored_type
from lamella.graph import Array, DType, Input, Network, Origin, Output, OutputSlot, registry
from lamella.layers.rules import require

_DEEPEST = 32


def read_openvino(model: ModelFile, weights: ModelFile | None) -> Network:
    """The network in an .xml file and its .bin file, which a model without constants lacks."""
    try:
        net, version = document.parse(model)
        graph = Graph(net, Network(), Weights(weights))
        with np.errstate(all="ignore"):
            graph.read_main(version)
        graph.weights.require_all_used()
    except ModelError as error:
        raise ModelError(f"{model.name}: {error}") from None
    graph.network.remove_unused()
    return graph.network


class Graph:
    """One graph, as it is built into `network`."""

    def __init__(
        self, element: Element, network: Network, weights: Weights, depth: int = 0
    ) -> None:
        require(depth <= _DEEPEST, "its loops and branches are nested too deeply")
        self.network, self.weights, self._depth = network, weights, depth
        self.entries = document.entries_of(element)
        self.read = {source for entry in self.entries.values() for source in entry.sources}
        self.types: dict[OutputSlot, DType] = {}
        # Constants that are 8-bit codes made real, less a zero point: those codes and that point.
        self.codes: dict[OutputSlot, tuple[Array, Array]] = {}
        self._values: dict[tuple[int, int], OutputSlot] = {}

    def read_main(self, version: int) -> None:
        # A version 10 file in FP16 says so of its inputs and outputs too, but is fed float32.
        edge_type = computed_type if version == 10 else stored_type
        given = {}
        for entry in self._of_type("parameter"):
            require(len(entry.outputs) == 1, f"the input {entry.name!r} must have one port")
            kind = entry.data.get("element_type") or entry.outputs[0].precision
            edge = Input(_declared_shape(entry), edge_type(kind))
            edge.name = _preferred(entry.outputs[0].names, entry.name) or entry.name
            edge.origins = (Origin(entry.name, entry.type),)
            x = self.network.add(edge).outputs[0]
            self.types[x] = edge_type(kind)
            given[entry.id] = self._builder(entry).cast(x, computed_type(kind))
        results = self.build(given)
        require(bool(results), "the model has no Result layer, and so no outputs")
        for number, y in results.items():
            entry = self.entries[number]
            source = self.entries[entry.sources[0][0]]
            (port, *_) = (port for port in source.outputs if port.id == entry.sources[0][1])
            output = Output(port.sizes or None)
            if is_known_type(port.precision):
                output.dtype = edge_type(port.precision)
                if output.dtype != computed_type(port.precision):
                    y = self._builder(entry).cast(y, output.dtype)
            names = document.split_names(entry.element.get("output_names", "")) or port.names
            output.name = _preferred(names, entry.name.split("/sink_port")[0]) or y.name
            self.network.add(output, y)

    def inner(self, element: Element | None, build: Builder) -> Graph:
        """The body of a loop or a branch, to be built into the builder's network."""
        if element is None:
            raise ModelError("its body is missing")
        return Graph(element, build.network, self.weights, self._depth + 1)

    def build(self, given: Mapping[int, OutputSlot]) -> dict[int, OutputSlot]:
        """Add the layers, given a tensor for each Parameter's id. Return one for each Result's."""
        for entry in document.ordered(self.entries):
            try:
                self._read_layer(entry, given)
            except ModelError as error:
                raise ModelError(f"layer {entry.name!r} ({entry.type}): {error}") from None
        return {entry.id: self._values[entry.sources[0]] for entry in self._of_type("result")}

    def _of_type(self, name: str) -> list[Entry]:
        return [entry for entry in self.entries.values() if entry.type.lower() == name]

    def _builder(self, entry: Entry) -> Builder:
        return Builder(self.network, Origin(entry.name, entry.type), self.types)

    def _read_layer(self, entry: Entry, given: Mapping[int, OutputSlot]) -> None:
        node = Node(self, entry, [self._values[source] for source in entry.sources])
        if node.type == "result":
            require(len(node.inputs) == 1 and not entry.outputs, "it must have one port, an input")
            return
        if node.type == "parameter":
            require(entry.id in given and len(entry.outputs) == 1, "nothing supplies it")
            self._values[entry.id, entry.outputs[0].id] = given[entry.id]
            return
        several = sum(map(node.wants, range(len(entry.outputs)))) > 1
        for index, (port, y) in enumerate(zip(entry.outputs, self._build(node), strict=False)):
            if y is not None:
                unnamed = f"{entry.name}.{index}" if several or index else entry.name
                name = _preferred(port.names, entry.name) or unnamed
                self._values[entry.id, port.id] = y = node.name_output(y, name, first=not index)
                if is_known_type(port.precision):
                    self.types.setdefault(y, computed_type(port.precision))

    def _build(self, node: Node) -> list[OutputSlot | None]:
        count = len(node.entry.outputs)
        try:
            return node.complete(_translate(node), count)
        except UnsupportedError as error:
            return list(node.stand_in(str(error), node.inputs, count))


def _translate(node: Node) -> Outputs:
    name = node.entry.type
    if registry.lookup(name):
        layer = registry.create(name, node.settings.plain(), output_count=len(node.entry.outputs))
        return node.add_many(layer, *node.inputs)
    if node.type in ("readvalue", "assign"):
        raise UnsupportedError(
            "an engine keeps no state; export the model with its state as inputs and outputs"
        )
    if node.type not in OPERATORS:
        raise UnsupportedError("the operator is unknown")
    node.choice("auto_broadcast", ("numpy", "none", "explicit"), "numpy")
    return OPERATORS[node.type](node)


def _declared_shape(entry: Entry) -> Sizes | None:
    text = entry.data.get("shape")
    if text is None:
        return entry.outputs[0].sizes
    text = text.strip().strip("[]{}")
    return None if text == "..." else document.sizes_of(text.split(",") if text else [])


def _preferred(names: list[str], own: str) -> str | None:
    """A tensor may have many names. Exporters number those that nobody chose."""
    return min(names, key=lambda name: (name.isdigit(), name != own, "/" in name), default=None)
