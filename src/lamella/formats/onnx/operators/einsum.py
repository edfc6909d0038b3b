"""Einsum."""

from lamella.formats.einsum import einsum as compose
from lamella.formats.onnx.node import Node
from lamella.formats.onnx.registry import Outputs, operator


@operator("Einsum")
def einsum(node: Node) -> Outputs:
    return compose(node, node.text("equation"), node.required())
