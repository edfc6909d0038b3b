"""Pieces for compositions that concern axes, whatever the rank turns out to be."""

from lamella import layers
from lamella.formats.onnx.node import Node, Operand
from lamella.graph import OutputSlot


def join(node: Node, *parts: Operand) -> OutputSlot:
    """Vectors of sizes as one."""
    return node.add(layers.Concat(0), *parts)


def axes_from(node: Node, x: OutputSlot, first: int) -> OutputSlot:
    """The numbers of `x`'s axes, from `first` to the last."""
    return node.add(layers.Range(), first, node.rank(x), 1)


def count_to(node: Node, limit: OutputSlot) -> OutputSlot:
    """0, 1, 2 and so on, up to a size."""
    return node.add(layers.Range(), 0, limit, 1)


def along(node: Node, vector: OutputSlot, x: OutputSlot, axis: int) -> OutputSlot:
    """A vector, shaped so that it lies along `axis` when it broadcasts against `x`."""
    if axis == -1:
        return vector
    after = node.add(layers.Shape(), node.add(layers.Shape(axis + 1), x))
    shape = join(node, node.add(layers.Shape(), vector), node.add(layers.Expand(), 1, after))
    return node.add(layers.Reshape(allow_zero=True), vector, shape)


def positions(node: Node, x: OutputSlot, axis: int) -> OutputSlot:
    """Each element's position along `axis`, in a shape that broadcasts against `x`."""
    return along(node, count_to(node, node.size(x, axis)), x, axis)


def volume(node: Node, x: OutputSlot, start: int, end: int | None) -> OutputSlot:
    """The product of a run of `x`'s sizes, as a vector of one element."""
    product = layers.Reduce(layers.ReduceOperation.PRODUCT)
    return node.add(product, node.add(layers.Shape(start, end), x))


def shaped_like(node: Node, x: OutputSlot, other: OutputSlot) -> OutputSlot:
    return node.add(layers.Reshape(allow_zero=True), x, node.add(layers.Shape(), other))


def filled_like(node: Node, value: Operand, other: OutputSlot) -> OutputSlot:
    """A value, broadcast to the shape of `other`."""
    return node.add(layers.Expand(), value, node.add(layers.Shape(), other))


def parameter(node: Node, name: str, index: int) -> Operand | None:
    """Integers that older opsets give as an attribute, and newer ones as an input."""
    return node.integers(name) if node.has(name) else node.optional(index)
