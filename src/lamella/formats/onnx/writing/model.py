"""From a network to a ModelProto."""

from collections import Counter
from collections.abc import Callable
from typing import TypeAlias

from onnx import (
    GraphProto,
    ModelProto,
    NodeProto,
    TensorProto,
    ValueInfoProto,
    helper,
    numpy_helper,
)

from lamella.errors import ModelError, UnsupportedError
from lamella.formats.onnx.ordering import outer_names
from lamella.formats.onnx.writing.draft import Draft
from lamella.formats.onnx.writing.fusing import fuse_dynamic_quantization
from lamella.formats.onnx.writing.schemas import add_attributes, definitions, refused_input
from lamella.formats.onnx.writing.values import Graph, Node, Value, type_code
from lamella.formats.onnx.writing.walk import write_layers
from lamella.graph import Array, Input, Kind, Network, Output
from lamella.graph.metadata import Metadata

Store: TypeAlias = Callable[[Array, TensorProto], None]  # Fills in an initializer.


def store_inside(array: Array, proto: TensorProto) -> None:
    proto.MergeFrom(numpy_helper.from_array(array))


def to_model_proto(network: Network, store: Store = store_inside) -> ModelProto:
    """A network as standard ONNX, with its inputs and outputs in their order.

    A planned network's descriptions stand in for declarations, and its traced sizes stay open.
    An output that has an input's name, but is another tensor, gets a suffix.
    """
    if not network.outputs:
        raise ModelError("the network has no outputs; add one with add_output")
    draft = Draft()
    draft.graph.inputs = [_input(edge) for edge in network.inputs]
    results = write_layers(draft, network, draft.graph.inputs)
    for edge, value in zip(network.outputs, results, strict=True):
        draft.graph.outputs.append(_output(draft, edge, value))
    if draft.blockers:
        raise UnsupportedError("the network cannot be written as ONNX:", draft.blockers)
    fuse_dynamic_quantization(draft.graph)
    draft.graph.prune(set())

    model, serialiser = ModelProto(), _Serialiser(draft.graph)
    serialiser.fill(model.graph, draft.graph)
    for name, array in serialiser.initializers.items():
        _require_type(draft, array)
        store(array, model.graph.initializer.add(name=name))
    model.opset_import.extend(helper.make_opsetid(*entry) for entry in draft.opsets.items())
    model.ir_version = helper.find_min_ir_version_for(model.opset_import, ignore_unknown=True)
    _describe(model, network.metadata)
    return model


def _input(edge: Input) -> Value:
    if edge.dtype is None and edge.outputs[0].description is None:
        raise ModelError(f"input {edge.name!r} has no element type; set its dtype")
    if edge.dtype is not None:
        type_code(edge.dtype)
    return Value(edge.dtype, edge.shape, edge.kind, edge.optional, name=edge.name)


def _output(draft: Draft, edge: Output, value: Value) -> Value:
    """The value under the output's name, declared as the output is unless that is now untrue."""
    if value in draft.graph.inputs and value.name == edge.name:
        return value
    if edge.optional and not value.optional and value.dtype is not None:
        value = draft.add("Optional", value)
    # A tensor that is named after its node can be found by that name even if it takes another.
    free = value.name in ("", edge.name, value.node.name) if value.node else value.name == edge.name
    if not free or value in draft.graph.outputs:
        value = draft.add("Identity", value)
    value.name = edge.name
    if value.dtype is None:
        value.dtype, value.kind, value.optional = edge.dtype, edge.kind, edge.optional
    if value.shape is None or (edge.shape is not None and len(edge.shape) == len(value.shape)):
        pairs = zip(edge.shape or (), value.shape or (), strict=False)
        if all(found in (None, said) for said, found in pairs if isinstance(said, int)):
            value.shape = edge.shape
    return value


def _require_type(draft: Draft, array: Array) -> None:
    """Raise the opset to one that knows a stored type. Nodes have done so for what they read."""
    node = Node("Identity", [Value.of(array)], [])
    for schema in definitions("", "Identity", draft.opsets[""]):
        if refused_input(schema, node) is None:
            draft.require_opset(schema.since_version)
            return


def _describe(model: ModelProto, metadata: Metadata) -> None:
    model.graph.name = metadata.name or "network"
    model.graph.doc_string, model.doc_string = metadata.graph_description, metadata.description
    model.producer_name = metadata.producer or "lamella"
    model.producer_version, model.domain = metadata.producer_version, metadata.domain
    model.model_version = metadata.version
    for key, value in metadata.stored_properties().items():
        model.metadata_props.add(key=str(key), value=str(value))


class _Names:
    """Gives out names, each once. Those in `claimed` wait for the ones that have them by right."""

    def __init__(self) -> None:
        self.claimed: set[str] = set()
        self._taken: set[str] = set()
        self._suffixes: Counter[str] = Counter()

    def take(self, own: str, fallback: str) -> str:
        name = wanted = own or fallback
        while name in self._taken or (name in self.claimed and name != own):
            self._suffixes[wanted] += 1
            name = f"{wanted}_{self._suffixes[wanted]}"
        self._taken.add(name)
        return name


class _Serialiser:
    """Names are unique across all subgraphs, and all initializers belong to the outermost graph."""

    def __init__(self, graph: Graph) -> None:
        self.initializers: dict[str, Array] = {}
        self._tensors, self._nodes = _Names(), _Names()
        self._names: dict[Value, str] = {}
        self._stored: dict[tuple[int, str], str] = {}
        for node in graph.nodes:
            self._nodes.claimed.add(node.name)
            self._tensors.claimed.update(x.name for x in (*node.inputs, *node.outputs) if x)
        for value in (*graph.inputs, *graph.outputs):
            self._name(value)
        for value in (y for node in graph.nodes for y in node.outputs if y.name):
            self._name(value)

    def fill(self, proto: GraphProto, graph: Graph) -> None:
        proto.input.extend(map(self._declare, graph.inputs))
        for node in graph.nodes:
            self._fill_node(proto.node.add(), node)
        proto.output.extend(map(self._declare, graph.outputs))

    def _fill_node(self, proto: NodeProto, node: Node) -> None:
        name = self._nodes.take(node.name, f"{node.owner}/{node.operator}".lstrip("/"))
        proto.name, proto.op_type, proto.domain = name, node.operator, node.domain
        proto.input.extend(self._name(x) if x else "" for x in node.inputs)
        proto.output.extend(self._name(y, name) for y in node.outputs)
        add_attributes(proto, node.attributes)
        for key, body in node.attributes.items():
            if isinstance(body, Graph):
                proto.attribute.append(helper.make_attribute(key, GraphProto(name=f"{name}/{key}")))
                self.fill(proto.attribute[-1].g, body)
        if node.original is not None:
            proto.attribute.extend(node.original.attribute)
            for index, old in enumerate(node.original.output):
                proto.output[index] = old and proto.output[index]
            _rename_captures(proto, {old: self._name(x) for old, x in node.captures.items()})

    def _name(self, value: Value, fallback: str = "value") -> str:
        if value in self._names:
            return self._names[value]
        if value.node is not None or value.constant is None:
            self._names[value] = self._tensors.take(value.name, fallback)
            return self._names[value]
        # A body has its own layer for each outer constant that it reads, but the same array.
        key = id(value.constant), value.name
        if key not in self._stored:
            self._stored[key] = self._tensors.take(value.name, "constant")
            self.initializers[self._stored[key]] = value.constant
        return self._stored[key]

    def _declare(self, value: Value) -> ValueInfoProto:
        proto = ValueInfoProto(name=self._name(value))
        if value.dtype is not None and value.kind != Kind.UNKNOWN:
            proto.type.CopyFrom(value.type_proto())
        return proto


def _rename_captures(node: NodeProto, names: dict[str, str]) -> None:
    for attribute in node.attribute:
        for graph in (attribute.g, *attribute.graphs):
            outer = {old: names[old] for old in outer_names(graph) if old in names}
            for inner in graph.node:
                inner.input[:] = [outer.get(name, name) for name in inner.input]
                _rename_captures(inner, outer)
            for output in graph.output:
                output.name = outer.get(output.name, output.name)
