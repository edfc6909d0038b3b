"""Sequences and optionals."""

import numpy as np
from onnx import AttributeProto

from lamella import layers
from lamella.formats.onnx.node import Node
from lamella.formats.onnx.registry import Outputs, operator
from lamella.layers.containers import OptionalOperation, SequenceOperation


@operator("SequenceConstruct", "SequenceLength", "SequenceAt", "SequenceInsert", "SequenceErase")
def sequence_access(node: Node) -> Outputs:
    operation = SequenceOperation(node.type.removeprefix("Sequence").lower())
    return node.add(layers.SequenceAccess(operation), node.input(0), *node.inputs[1:])


@operator("SequenceEmpty")
def sequence_empty(node: Node) -> Outputs:
    node.dtype("dtype", None)  # An empty list has no type: its first tensor brings one.
    return node.add(layers.SequenceAccess(SequenceOperation.CONSTRUCT))


@operator("SplitToSequence")
def split_to_sequence(node: Node) -> Outputs:
    layer = layers.SplitToSequence(node.integer("axis", 0), node.flag("keepdims", True))
    return node.add(layer, node.input(0), node.optional(1))


@operator("ConcatFromSequence")
def concat_from_sequence(node: Node) -> Outputs:
    layer = layers.ConcatFromSequence(node.integer("axis"), node.flag("new_axis"))
    return node.add(layer, node.input(0))


@operator("Optional")
def optional(node: Node) -> Outputs:
    node.attribute("type", AttributeProto.TYPE_PROTO, None)  # Nor has None a type.
    return node.optional(0) or node.add(layers.OptionalAccess(OptionalOperation.ABSENT))


@operator("OptionalHasElement")
def optional_has_element(node: Node) -> Outputs:
    if node.optional(0) is None:
        return node.constant(np.False_)
    return node.add(layers.OptionalAccess(OptionalOperation.HAS_VALUE), node.input(0))


@operator("OptionalGetElement")
def optional_get_element(node: Node) -> Outputs:
    return node.add(layers.OptionalAccess(OptionalOperation.VALUE), node.input(0))
