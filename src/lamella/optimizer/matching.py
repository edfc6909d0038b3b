"""Helpers for matching patterns of layers, and for replacing a match."""

from collections.abc import Iterable, Sequence

import numpy as np

from lamella.graph import Array, Kind, Layer, OutputSlot, Shape, constant_value
from lamella.graph.rewriter import Edit
from lamella.layers import Elementwise, Layout, Reshape
from lamella.optimizer.rewrite import expect
from lamella.sizes import Size, same


def shape_of(tensor: OutputSlot) -> Shape | None:
    """The shape, if it is known. Before shapes are inferred, only a constant's is."""
    value, description = constant_value(tensor), tensor.description
    if value is not None:
        return value.shape
    return description.shape if description and description.kind == Kind.TENSOR else None


def is_described(layer: Layer) -> bool:
    """Whether every tensor that the layer reads or writes has a description with a shape."""
    descriptions = (slot.description for slot in (*layer.outputs, *layer.sources))
    return all(x is not None and x.kind == Kind.TENSOR for x in descriptions)


def same_shape(a: Sequence[Size] | None, b: Sequence[Size] | None) -> bool:
    """Whether two shapes are known, and equal at every input size."""
    return a is not None and b is not None and len(a) == len(b) and all(map(same, a, b))


def sole_reader(tensor: OutputSlot) -> Layer | None:
    """The one layer that reads the tensor, if it reads it once and nothing else does."""
    return tensor.readers[0].layer if tensor.reader_count == 1 else None


def operands(layer: Layer | None, operation: str, count: int = 2) -> list[OutputSlot]:
    """The inputs of an Elementwise layer of this operation. Any other layer gives none."""
    if isinstance(layer, Elementwise) and layer.operation == operation:
        return layer.sources if len(layer.inputs) == count else []
    return []


def other_operand(layer: Layer | None, operation: str, one: OutputSlot) -> OutputSlot | None:
    """What a two-input layer of this operation combines `one` with."""
    pair = operands(layer, operation)
    return pair[pair[0] is one] if one in pair else None


def constant_values(tensors: Sequence[OutputSlot]) -> list[Array] | None:
    """The tensors' values, if all of them are constants."""
    values = [value for value in map(constant_value, tensors) if value is not None]
    return values if len(values) == len(tensors) else None


def number(tensor: OutputSlot) -> float | None:
    """The value of a constant of one element, of whatever rank."""
    value = constant_value(tensor)
    if value is None or value.size != 1 or value.dtype.kind not in "fiu":
        return None
    return float(value.item())


def is_filled(tensor: OutputSlot, element: float) -> bool:
    """Whether the tensor is a constant that holds nothing but this number."""
    value = constant_value(tensor)
    if value is None or value.dtype.kind not in "fiu" or not value.size:
        return False
    return bool(value.flat[0] == element and (value == element).all())


def is_private(inner: Iterable[Layer], last: Layer) -> bool:
    """Whether nothing outside a pattern reads its inner results."""
    members = {*inner, last}
    slots = (slot for layer in members - {last} for slot in layer.outputs)
    # Comparing the count first avoids listing the readers of a widely read tensor.
    return all(
        slot.reader_count <= 2 * len(members) and all(r.layer in members for r in slot.readers)
        for slot in slots
    )


def expect_private(inner: Iterable[Layer], last: Layer) -> None:
    expect(is_private(inner, last), "an inner result has another reader, so nothing would be saved")


def frozen(array: Array) -> Array:
    """Mark a newly computed array as read-only, so that a Constant keeps it without a copy."""
    array = np.asarray(array)
    array.flags.writeable = False
    return array


def reshape(edit: Edit, x: OutputSlot, shape: Sequence[Size]) -> OutputSlot:
    return edit.add(Reshape(allow_zero=True), x, edit.sizes(shape))


def split_channels(edit: Edit, x: OutputSlot, layout: Layout, parts: Sequence[Size]) -> OutputSlot:
    shape = x.described.shape
    axis = layout.separate(range(len(shape)))[1]
    return reshape(edit, x, [*shape[:axis], *parts, *shape[axis + 1 :]])


def finish(edit: Edit, old: OutputSlot, new: OutputSlot) -> bool:
    """Put a new layer's output in the place of `old`.

    It keeps the old description: one shape can be several expressions of traced sizes, and the
    later layers' shapes were derived from the old one.
    """
    if old.description is not None and new.layer.inputs:
        new.description = old.description
    edit.replace(old, new)
    return True
