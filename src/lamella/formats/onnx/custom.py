"""Building the nodes whose operators a user has registered."""

from typing import Any

from onnx import AttributeProto

from lamella.errors import UnsupportedError
from lamella.formats.onnx.node import Node
from lamella.graph import OutputSlot, registry

_GETTERS = {
    AttributeProto.INT: Node.integer,
    AttributeProto.INTS: Node.integers,
    AttributeProto.FLOAT: Node.number,
    AttributeProto.FLOATS: Node.numbers,
    AttributeProto.STRING: Node.text,
    AttributeProto.STRINGS: Node.texts,
    AttributeProto.TENSOR: Node.tensor,
    AttributeProto.SPARSE_TENSOR: Node.tensor,
}


def build_registered(node: Node) -> list[OutputSlot] | None:
    """The outputs of the user's layer for this node, or None if there is none."""
    type_name = next(filter(registry.lookup, (f"{node.domain}.{node.type}", node.type)), None)
    if type_name is None:
        return None
    parameters = {name: _value(node, name) for name in node.attributes}
    layer = registry.create(type_name, parameters, output_count=node.output_count)
    return node.add_many(layer, *node.inputs)


def _value(node: Node, name: str) -> Any:
    kind = node.attributes[name].type
    if kind not in _GETTERS:
        type_name = AttributeProto.AttributeType.Name(kind)
        raise UnsupportedError(f"a custom layer cannot be given the {type_name} attribute {name!r}")
    getter: Any = _GETTERS[kind]
    return getter(node, name)
