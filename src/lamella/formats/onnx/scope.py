"""Reading graphs and functions node by node, and keeping track of what their names stand for."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from onnx import (
    AttributeProto,
    FunctionProto,
    GraphProto,
    ModelProto,
    NodeProto,
    OperatorSetIdProto,
    SparseTensorProto,
    TensorProto,
    defs,
)

from lamella import limits
from lamella.errors import ModelError, UnsupportedError
from lamella.formats.construction import Outputs
from lamella.formats.onnx.custom import build_registered
from lamella.formats.onnx.node import Node
from lamella.formats.onnx.ordering import ordered, outer_names, reads
from lamella.formats.onnx.registry import FALLBACKS, OPERATORS
from lamella.formats.onnx.tensors import TensorReader, declaration
from lamella.graph import Constant, Input, Layer, Network, Origin, Output, OutputSlot
from lamella.layers.reshaping import Identity
from lamella.layers.stand_in import StandIn


class Model:
    """What all the graphs of one file share."""

    def __init__(self, proto: ModelProto, tensors: TensorReader) -> None:
        self.proto, self.tensors = proto, tensors
        self.functions = {(f.domain, f.name, f.overload): f for f in proto.functions}


@dataclass
class Scope:
    """One graph or one call of a function, as it is built into `network`."""

    model: Model
    network: Network
    opsets: Mapping[str, int]
    # The rest of the settings are for functions.
    prefix: str = ""
    origin: Origin | None = None
    arguments: Mapping[str, AttributeProto] = field(default_factory=dict)
    calls: tuple[FunctionProto, ...] = ()

    tensors: dict[str, OutputSlot | None] = field(default_factory=dict)
    reserved: set[str] = field(default_factory=set)  # The names that the model gives to tensors.

    def read_graph(self, graph: GraphProto, outer: Mapping[str, OutputSlot] | None = None) -> None:
        """Fill the network. `outer` has the tensors that a subgraph may take from around it."""
        stored: list[tuple[str, TensorProto | SparseTensorProto]]
        stored = [(tensor.name, tensor) for tensor in graph.initializer]
        stored += [(sparse.values.name, sparse) for sparse in graph.sparse_initializer]
        # Old exporters list every weight as an input too.
        weights = {name for name, _ in stored}
        inputs = [value for value in graph.input if value.name not in weights]
        self.reserved.update(weights, (value.name for value in inputs))
        self.reserved.update(name for node in graph.node for name in node.output)
        for value in inputs:
            edge = Input(**declaration(value.type))
            if outer is None and edge.dtype is None:
                kind = value.type.WhichOneof("value")
                if kind in (None, "tensor_type"):
                    raise ModelError(f"input {value.name!r} has no element type; declare one")
                raise UnsupportedError(f"input {value.name!r} is a {kind}, not made of tensors")
            self._define(value.name, self._add_named(edge, value.name))
        own = {*self.reserved}
        for name, tensor in (outer or {}).items():
            twin = tensor.layer.clone() if isinstance(tensor.layer, Constant) else Input()
            slot = self._add_named(twin, name)
            if name not in own:
                self.tensors[name] = slot
        for name, proto in stored:
            self._define(name, self._add_named(Constant(self.model.tensors.read(proto)), name))
        self._read_nodes(graph.node)
        if outer is None and not graph.output:
            raise ModelError("the model has no outputs; export it again")
        # A body's outputs count by position, but a model's are known by name.
        outputs = graph.output if outer is not None else {v.name: v for v in graph.output}.values()
        for value in outputs:
            source = self.tensors.get(value.name)
            if source is None:
                raise ModelError(f"nothing in the graph computes its output {value.name!r}")
            output = Output(**declaration(value.type))
            output.name = value.name
            self.network.add(output, source)

    def read_bodies(self, graphs: Sequence[GraphProto]) -> tuple[list[Network], list[OutputSlot]]:
        """Subgraphs as networks whose last inputs are the same outer tensors, and those tensors."""
        names = dict.fromkeys(name for graph in graphs for name in outer_names(graph))
        found = {name: self._look_up(name) for name in names}
        outer = {name: tensor for name, tensor in found.items() if tensor is not None}
        networks = []
        for graph in graphs:
            absent = dict.fromkeys(name for name in outer_names(graph) if name not in outer)
            body = replace(self, network=Network(), tensors=absent, reserved=set())
            body.read_graph(graph, outer)
            networks.append(body.network)
        return networks, [x for x in outer.values() if not isinstance(x.layer, Constant)]

    def read_call(
        self, node: Node, function: FunctionProto, *, opaque: bool
    ) -> list[OutputSlot | None]:
        if any(function is caller for caller in self.calls):
            raise ModelError(f"the function {function.name!r} calls itself")
        if len(node.inputs) > len(function.input):
            raise ModelError(f"it takes {len(function.input)} inputs, but got {len(node.inputs)}")
        inner = replace(
            self,
            opsets={**self.opsets, **opsets_of(function.opset_import)},
            prefix=f"{node.name}/",
            origin=node.origin if opaque else self.origin,
            arguments={**{a.name: a for a in function.attribute_proto}, **node.attributes},
            calls=(*self.calls, function),
            tensors={name: node.optional(index) for index, name in enumerate(function.input)},
        )
        node.layers += inner._read_nodes(function.node)
        return [inner.tensors.get(name) for name in function.output]

    def attributes_of(self, proto: NodeProto) -> dict[str, AttributeProto]:
        """A node's attributes, with the arguments of the call in place of references to them."""
        pairs = (
            (a.name, self.arguments.get(a.ref_attr_name) if a.ref_attr_name else a)
            for a in proto.attribute
        )
        return {name: value for name, value in pairs if value is not None}

    def add(self, layer: Layer, sources: Sequence[OutputSlot]) -> Layer:
        self.network.add(layer, *sources)
        for slot in layer.outputs:
            slot.name = self._unreserved(slot.name)
        return layer

    def _add_named(self, layer: Layer, name: str) -> OutputSlot:
        layer.name = name
        slot = self.network.add(layer).outputs[0]
        slot.name = name
        return slot

    def _unreserved(self, name: str) -> str:
        while name in self.reserved:
            name += "'"
        return name

    def _define(self, name: str, tensor: OutputSlot | None) -> None:
        if not name or not isinstance(name, str):
            raise ModelError(f"a tensor has the name {name!r}; names must be text, and not empty")
        if name in self.tensors:
            raise ModelError(f"the tensor {name!r} is defined twice; names must be unique")
        self.tensors[name] = tensor

    def _look_up(self, name: str) -> OutputSlot | None:
        if name and name not in self.tensors:
            raise ModelError(f"it reads {name!r}, which is no input, weight or output of a node")
        return self.tensors.get(name)

    def _read_nodes(self, protos: Sequence[NodeProto]) -> list[Layer]:
        layers = []
        # Graphs that are passed to functions can be read more often than counting foresaw.
        limits.current().spend("layers", len(protos), "the model has at least {} nodes")
        for proto in ordered(protos):
            node = Node(proto, self)
            try:
                node.inputs = [self._look_up(name) for name in proto.input]
                self._name_outputs(node, self._build(node))
            except ModelError as error:
                raise ModelError(f"node {node.name!r} ({node.type}): {error}") from None
            layers += node.layers
        return layers

    def _build(self, node: Node) -> Sequence[OutputSlot | None]:
        try:
            built = self._translate(node)
            _check_against_schema(node)
            return node.complete(built, node.output_count)
        except UnsupportedError as error:
            while node.layers:
                self.network.remove(node.layers.pop())
            name = f"{node.domain}.{node.type}" if node.domain else node.type
            stand_in = StandIn(name, str(error), node.output_count)
            stand_in.original = self._standing_alone(node).SerializeToString()
            tensors = [self._look_up(name) for name in reads(node.proto)]
            return node.add_many(stand_in, *filter(None, tensors))

    def _standing_alone(self, node: Node) -> FunctionProto:
        """A node with all that it takes to write it into another model."""
        holder = FunctionProto(node=[node.proto])
        holder.opset_import.add(domain=node.domain, version=node.opset)
        (proto,) = holder.node
        proto.input[:] = [name if self.tensors.get(name) else "" for name in proto.input]
        del proto.attribute[:]
        for name, attribute in node.attributes.items():
            proto.attribute.append(attribute)
            if attribute.name != name:  # It is an argument of a function.
                proto.attribute[-1].name = name
        return holder

    def _translate(self, node: Node) -> Outputs:
        if (registered := build_registered(node)) is not None:
            return registered
        # A model's own function defines its operator, even if one of that name is known here.
        function = self.model.functions.get((node.proto.domain, node.type, node.proto.overload))
        if function is not None:
            return node.call(function)
        if (node.domain, node.type) in OPERATORS:
            return OPERATORS[node.domain, node.type](node)
        for builder in FALLBACKS:
            outputs = builder(node)
            if outputs is not None:
                return outputs
        raise UnsupportedError("the operator is unknown")

    def _name_outputs(self, node: Node, outputs: Sequence[OutputSlot | None]) -> None:
        own, named = set(node.layers), list[OutputSlot]()
        for name, tensor in zip(node.proto.output, outputs, strict=False):
            if name and tensor is not None:
                # A slot has one name, so a second name for a tensor needs a layer of its own.
                if tensor.layer not in own or tensor in named:
                    tensor = node.add(Identity(), tensor)
                self._define(name, tensor)
                tensor.name = self._unreserved(self.prefix + name) if self.calls else name
                named.append(tensor)
        if named:
            self.network.rename(named[0].layer, node.name)


def opsets_of(imports: Iterable[OperatorSetIdProto]) -> dict[str, int]:
    return {"" if i.domain == "ai.onnx" else i.domain: i.version for i in imports}


@functools.lru_cache(maxsize=1024)
def schema_of(domain: str, name: str, opset: int) -> defs.OpSchema | None:
    """The standard's definition of an operator, if it has one."""
    try:
        return defs.get_schema(name, min(opset, 2**31 - 1), domain)
    except (defs.SchemaError, TypeError):
        return None


def _check_against_schema(node: Node) -> None:
    """Refuse what the operator's function passed over, since it might change the result."""
    schema = schema_of(node.domain, node.type, node.opset)
    if schema is None:
        return
    if any(x is not None for x in node.inputs[schema.max_input :]):
        raise ModelError(
            f"in opset {node.opset} it takes at most {schema.max_input} inputs, "
            f"but got {len(node.inputs)}"
        )
    unknown = node.unread and node.unread - set(schema.attributes)
    if unknown:
        raise UnsupportedError(f"opset {node.opset} defines no attribute {min(unknown, key=str)!r}")
