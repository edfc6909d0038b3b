"""Operators that the standard itself defines as functions of other operators."""

from typing import Any

from onnx import FunctionProto

from lamella.errors import UnsupportedError
from lamella.formats.construction import Outputs
from lamella.formats.onnx.node import Node
from lamella.formats.onnx.registry import fallback, operator
from lamella.formats.onnx.scope import schema_of


@fallback
def through_definition(node: Node) -> Outputs | None:
    """Read a node through its schema's function body, unless that depends on the inputs' types."""
    schema: Any = schema_of(node.domain, node.type, node.opset)  # Its stubs lack the functions.
    versions = [] if schema is None else schema.function_opset_versions
    if not versions:
        return None
    # Each body imports the opset that it was written for, so a later one serves too.
    version = max((v for v in versions if v <= node.opset), default=min(versions))
    function = FunctionProto.FromString(schema.get_function_with_opset_version(version))
    for name, attribute in schema.attributes.items():
        if attribute.default_value.type:
            function.attribute_proto.add().CopyFrom(attribute.default_value)
            function.attribute_proto[-1].name = name
    unknown = node.unread - set(schema.attributes)
    outputs = node.call(function, opaque=True)
    node.unread |= unknown
    return outputs


@operator("BlackmanWindow", "HammingWindow", "HannWindow")
def window(node: Node) -> Outputs:
    outputs = through_definition(node)
    if outputs is None:
        raise UnsupportedError(f"opset {node.opset} does not define it")
    return outputs
