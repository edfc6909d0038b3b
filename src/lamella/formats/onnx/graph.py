"""Reading graphs, subgraphs and function calls, node by node."""

import functools
import json
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from operator import countOf
from typing import Any

import numpy as np
from onnx import AttributeProto, FunctionProto, GraphProto, NodeProto, ValueInfoProto, defs

from lamella import limits
from lamella.errors import ModelError, UnsupportedError
from lamella.formats.construction import Outputs
from lamella.formats.onnx import blocking
from lamella.formats.onnx.node import DOMAINS, OnnxNode
from lamella.formats.onnx.ordering import ordered, outer_names, reads
from lamella.formats.onnx.scope import Scope, opsets_of
from lamella.formats.onnx.spelled import rejoin
from lamella.formats.onnx.tensors import declaration
from lamella.formats.operators import OperatorTable, blaming, complete
from lamella.formats.settings import refuse_unread
from lamella.formats.verbatim import VERBATIM
from lamella.graph import (
    Constant,
    Input,
    Layer,
    Network,
    Origin,
    Output,
    OutputSlot,
    TensorSpec,
    constant_value,
    registry,
)
from lamella.graph.graph import ancestors
from lamella.layers.experts import Experts
from lamella.layers.quantized_blocks import PackedBlocks
from lamella.layers.reshaping import Identity
from lamella.layers.stand_in import StandIn

# The attribute that holds, as JSON, the parameters that ONNX's own kinds would change or lose.
EXACT_PARAMETERS = "lamella_parameters"
_PLAIN_KINDS = ("INT", "INTS", "FLOAT", "FLOATS", "STRING", "STRINGS", "TENSOR", "SPARSE_TENSOR")


def read_graph(
    scope: Scope,
    graph: GraphProto,
    outer: Mapping[str, OutputSlot] | None = None,
    *,
    has_defaults: bool = False,
) -> None:
    """Fill the network. `outer` has the tensors that a subgraph may take from around it.

    With `has_defaults`, an initializer that is listed as an input is only that input's default.
    """
    stored: list[tuple[str, Any]] = [(tensor.name, tensor) for tensor in graph.initializer]
    stored += [(sparse.values.name, sparse) for sparse in graph.sparse_initializer]
    # Old exporters list every weight as an input too.
    weights = {name for name, _ in stored}
    inputs = [value for value in graph.input if value.name not in weights]
    scope.reserved.update(weights, (value.name for value in inputs))
    scope.reserved.update(name for node in graph.node for name in node.output)
    for value in inputs:
        edge = Input(**declaration(value.type))
        if outer is None and edge.dtype is None:
            kind = value.type.WhichOneof("value")
            if kind in (None, "tensor_type"):
                raise ModelError(f"input {value.name!r} has no element type; declare one")
            raise UnsupportedError(f"input {value.name!r} is a {kind}, not made of tensors")
        scope.define(value.name, scope.add_named(edge, value.name))
    own = {*scope.reserved}
    for name, tensor in (outer or {}).items():
        inner = tensor.layer.clone() if isinstance(tensor.layer, Constant) else Input()
        slot = scope.add_named(inner, name)
        if name not in own:
            scope.tensors[name] = slot
    for name, proto in stored:
        scope.define(name, scope.add_named(Constant(scope.reader.read(proto)), name))
    for value in (value for value in graph.input if has_defaults and value.name in weights):
        _allow_overriding(scope, value)
    scope.blocking = blocking.survey(graph, scope.constant)
    uses = Counter(name for node in graph.node for name in reads(node))
    uses.update(value.name for value in graph.output)
    nodes, joined = rejoin(
        graph.node, uses, lambda x: constant_value(y) if (y := scope.tensors.get(x)) else None
    )
    _read_nodes(scope, nodes, uses, joined)
    if outer is None and not graph.output:
        raise ModelError("the model has no outputs; export it again")
    # A body's outputs count by position, but a model's are known by name.
    outputs = graph.output if outer is not None else {v.name: v for v in graph.output}.values()
    for value in outputs:
        source = scope.tensors.get(value.name)
        if source is None:
            raise ModelError(f"nothing in the graph computes its output {value.name!r}")
        output = Output(**declaration(value.type))
        output.name = value.name
        scope.network.add(output, source)


def _allow_overriding(scope: Scope, value: ValueInfoProto) -> None:
    tensor, shape = scope.tensors[value.name], declaration(value.type).get("shape")
    assert tensor is not None and isinstance(tensor.layer, Constant)
    scope.overridable[tensor.layer.guid] = TensorSpec(value.name, tensor.layer.value.dtype, shape)


def read_bodies(node: OnnxNode, *attributes: str) -> tuple[list[Network], list[OutputSlot]]:
    """Graph attributes as networks, and the outer tensors that each takes as its last inputs.

    Outer constants are copied into the networks instead.
    """
    scope = node.scope
    graphs: list[GraphProto] = [node.attribute(name, AttributeProto.GRAPH) for name in attributes]
    names = dict.fromkeys(name for graph in graphs for name in outer_names(graph))
    found = {name: scope.look_up(name) for name in names}
    outer = {name: tensor for name, tensor in found.items() if tensor is not None}
    networks = []
    for graph in graphs:
        absent = dict.fromkeys(name for name in outer_names(graph) if name not in outer)
        body = replace(scope, network=Network(), tensors=absent, reserved=set())
        read_graph(body, graph, outer)
        networks.append(body.network)
    return networks, [x for x in outer.values() if not isinstance(x.layer, Constant)]


def _read_call(node: OnnxNode, function: FunctionProto, origin: Origin | None) -> Outputs:
    """Build a function's nodes in this node's place. With an `origin`, their layers all get it."""
    scope = node.scope
    node.ignore(*function.attribute, *(a.name for a in function.attribute_proto))
    if any(function is caller for caller in scope.calls):
        raise ModelError(f"the function {function.name!r} calls itself")
    if len(node.inputs) > len(function.input):
        raise ModelError(f"it takes {len(function.input)} inputs, but got {len(node.inputs)}")
    inner = replace(
        scope,
        opsets={**scope.opsets, **opsets_of(function.opset_import)},
        prefix=f"{node.name}/",
        origin=origin,
        arguments={**{a.name: a for a in function.attribute_proto}, **node.attributes},
        calls=(*scope.calls, function),
        blocking=None,
        tensors={name: node.optional(index) for index, name in enumerate(function.input)},
    )
    node.layers += _read_nodes(inner, function.node)
    return [inner.tensors.get(name) for name in function.output]


def _read_nodes(
    scope: Scope,
    protos: Sequence[NodeProto],
    uses: Counter[str] | None = None,
    joined: Mapping[str, Layer] | None = None,
) -> list[Layer]:
    """`uses` counts how often each tensor is yet to be read, if no other scope can see them.

    `joined` has layers that are ready, by their nodes' outputs.
    """
    layers = []
    # Graphs that are passed to functions can be read more often than counting foresaw.
    limits.current().spend("layers", len(protos), "the model has at least {} nodes")
    for proto in ordered(protos):
        node = OnnxNode(proto, scope)
        with blaming(f"node {node.name!r} ({node.type})"):
            node.inputs = [scope.look_up(name) for name in proto.input]
            if joined and proto.output and proto.output[0] in joined:
                _name_outputs(node, node.add_many(joined[proto.output[0]], *node.inputs))
            else:
                _name_outputs(node, _build_overridably(node) if scope.overridable else _build(node))
        layers += node.layers
        if uses is not None:
            uses.subtract(reads(proto))
            packs = any(isinstance(layer, PackedBlocks | Experts) for layer in node.layers)
            if packs or node.domain == blocking.DOMAIN:
                _drop_packed(scope, [name for name in proto.input if name and not uses[name]])
    return layers


def _drop_packed(scope: Scope, names: Sequence[str]) -> None:
    """Free the weights that a node has packed, so that the whole model is never held twice."""
    for name in names:
        tensor = scope.tensors[name]
        if tensor and isinstance(tensor.layer, Constant) and not tensor.reader_count:
            is_alias = countOf(scope.tensors.values(), tensor) > 1
            if not is_alias and tensor.layer.guid not in scope.overridable:
                scope.network.remove(tensor.layer)
                # The layer and its slot form a cycle, which only a later collection would free.
                scope.tensors[name], tensor.layer.value = None, np.empty(0)


def _build_overridably(node: OnnxNode) -> Sequence[OutputSlot | None]:
    """Build a node so that its layers read the overridable initializers that it depends on.

    An operator may copy a constant's value into its layers, as Clip does. It is then built again
    without seeing that value. If it cannot do without, the initializer cannot be overridden.
    """
    given, built = node.inputs, _build(node)
    read = {*built, *(source for layer in node.layers for source in layer.sources)}
    unread = {x: _defaults_behind(node.scope, x) for x in given if x and x not in read}
    if not any(unread.values()):
        return built
    _discard(node)
    hidden = {x: node.network.add(Input()).outputs[0] for x, guids in unread.items() if guids}
    node.inputs = [x and hidden.get(x, x) for x in given]
    with suppress(ModelError):
        built = _build(node)
    node.inputs = given
    for tensor, placeholder in hidden.items():
        placeholder.redirect(tensor)
        node.network.remove(placeholder.layer)
    if all(x is None or (x.layer.network and not isinstance(x.layer, StandIn)) for x in built):
        return built
    _discard(node)
    for guid in (guid for guids in unread.values() for guid in guids):
        node.scope.overridable.pop(guid, None)
    return _build(node)


def _defaults_behind(scope: Scope, tensor: OutputSlot) -> list[int]:
    """The GUIDs of the overridable initializers that a constant tensor comes from."""
    layers = ancestors([tensor], set())
    if any(isinstance(layer, Input) for layer in layers):
        return []
    # An empty one stands for an input that is left out.
    filled = (x for x in layers if isinstance(x, Constant) and x.value.size)
    return [x.guid for x in filled if x.guid in scope.overridable]


def _discard(node: OnnxNode) -> None:
    while node.layers:
        node.network.remove(node.layers.pop())


def _build(node: OnnxNode) -> Sequence[OutputSlot | None]:
    try:
        built = _translate(node)
        _refuse_leftovers(node)
        return complete(built, filter(node.wants, range(node.output_count)))
    except UnsupportedError as error:
        _discard(node)
        name = f"{node.domain}.{node.type}" if node.domain else node.type
        stand_in = StandIn(name, str(error), node.output_count)
        stand_in.original = _standing_alone(node).SerializeToString()
        tensors = [node.scope.look_up(name) for name in reads(node.proto)]
        return node.add_many(stand_in, *filter(None, tensors))


def _standing_alone(node: OnnxNode) -> FunctionProto:
    """A node with all that it takes to write it into another model."""
    holder = FunctionProto(node=[node.proto])
    holder.opset_import.add(domain=node.domain, version=node.opset)
    (proto,) = holder.node
    proto.input[:] = [name if node.scope.tensors.get(name) else "" for name in proto.input]
    del proto.attribute[:]
    for name, attribute in node.attributes.items():
        proto.attribute.append(attribute)
        if attribute.name != name:  # It is an argument of a function.
            proto.attribute[-1].name = name
    return holder


def _translate(node: OnnxNode) -> Outputs:
    if node.type in VERBATIM.get():
        raise UnsupportedError("it was read only to be saved again")
    if node.scope.blocking and node.scope.blocking.views.intersection(node.proto.output):
        node.ignore("allowzero")
        return node.input(0)
    for name in (f"{node.domain}.{node.type}", node.type):
        if registry.lookup(name):
            return _build_registered(node, name)
    # A model's own function defines its operator, even if one of that name is known here.
    function = node.scope.functions.get((node.proto.domain, node.type, node.proto.overload))
    if function is not None:
        return _read_call(node, function, node.scope.origin)
    return DOMAINS.get(node.domain, OperatorTable()).get(node.type, _through_definition)(node)


def _build_registered(node: OnnxNode, type_name: str) -> Outputs:
    """Build the layer that a user has registered under this name."""
    parameters: dict[str, Any] = {}
    for name, attribute in node.attributes.items():
        kind = AttributeProto.AttributeType.Name(attribute.type)
        if kind not in _PLAIN_KINDS:
            raise UnsupportedError(f"a custom layer cannot be given the {kind} attribute {name!r}")
        parameters[name] = node.attribute(name, attribute.type)
    try:
        parameters |= json.loads(parameters.pop(EXACT_PARAMETERS, "{}"))
    except (ValueError, TypeError, RecursionError):
        raise ModelError(f"the attribute {EXACT_PARAMETERS!r} must be a JSON object") from None
    layer = registry.create(type_name, parameters, output_count=node.output_count)
    return node.add_many(layer, *node.inputs)


def _name_outputs(node: OnnxNode, outputs: Sequence[OutputSlot | None]) -> None:
    scope, own, named = node.scope, set(node.layers), list[OutputSlot]()
    for name, tensor in zip(node.proto.output, outputs, strict=False):
        if name and tensor is not None:
            # A slot has one name, so a second name for a tensor needs a layer of its own.
            if tensor.layer not in own or tensor in named:
                tensor = node.add(Identity(), tensor)
            scope.define(name, tensor)
            tensor.name = scope.unreserved(scope.prefix + name) if scope.calls else name
            named.append(tensor)
    if named:
        scope.network.rename(named[0].layer, node.name)


@functools.lru_cache(maxsize=1024)
def schema_of(domain: str, name: str, opset: int) -> defs.OpSchema | None:
    """The standard's definition of an operator, if it has one."""
    try:
        return defs.get_schema(name, min(opset, 2**31 - 1), domain)
    except (defs.SchemaError, TypeError):
        return None


def _through_definition(node: OnnxNode) -> Outputs:
    """Read a node through its schema's function body, unless that depends on the inputs' types."""
    schema: Any = schema_of(node.domain, node.type, node.opset)  # Its stubs lack the functions.
    versions = [] if schema is None else schema.function_opset_versions
    if not versions:
        raise UnsupportedError("the operator is unknown")
    # Each body imports the opset that it was written for, so a later one serves too.
    version = max((v for v in versions if v <= node.opset), default=min(versions))
    function = FunctionProto.FromString(schema.get_function_with_opset_version(version))
    for name, attribute in schema.attributes.items():
        if attribute.default_value.type:
            function.attribute_proto.add().CopyFrom(attribute.default_value)
            function.attribute_proto[-1].name = name
    node.ignore(*schema.attributes)
    return _read_call(node, function, node.origin)


def _refuse_leftovers(node: OnnxNode) -> None:
    """Refuse the inputs and attributes that the operator's function did not read."""
    schema = schema_of(node.domain, node.type, node.opset)
    if schema is not None and any(x is not None for x in node.inputs[schema.max_input :]):
        raise ModelError(
            f"in opset {node.opset} it takes at most {schema.max_input} inputs, "
            f"but got {len(node.inputs)}"
        )
    if node.opset < 6:
        node.ignore("consumed_inputs")  # A hint for computing in place.
    refuse_unread(node.unread, "attribute")
