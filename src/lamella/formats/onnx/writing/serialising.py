"""Giving the written nodes and tensors their names, and putting them into protos."""

from collections import Counter

from onnx import GraphProto, NodeProto, ValueInfoProto, helper

from lamella.formats.onnx.ordering import outer_names
from lamella.formats.onnx.spelled import mark
from lamella.formats.onnx.writing.schemas import add_attributes
from lamella.formats.onnx.writing.values import DraftNode, Graph, Value
from lamella.graph import Array, Kind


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


class Serialiser:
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
        producers: dict[str, NodeProto] = {}
        for node in graph.nodes:
            self._fill_node(filled := proto.node.add(), node)
            producers.update(dict.fromkeys(filled.output, filled))
            if node.spells and all(x in self._names for x in node.spells[1]):
                inputs = [self._names[x] for x in node.spells[1]]
                mark(filled, node.spells[0], inputs, producers, self.initializers.get)
        proto.output.extend(map(self._declare, graph.outputs))

    def _fill_node(self, proto: NodeProto, node: DraftNode) -> None:
        name = self._nodes.take(node.name, f"{node.owner}/{node.operator}".lstrip("/"))
        proto.name, proto.op_type, proto.domain = name, node.operator, node.domain
        if node.doc_string:
            proto.doc_string = node.doc_string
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
        return self._names.setdefault(value, self._stored[key])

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
