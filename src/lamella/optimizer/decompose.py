"""Decomposing layers into simpler ones, for back ends that have no kernel for them.

These work on described networks, and hold at every size that the descriptions do.
"""

import functools
import math

import numpy as np

from lamella import layers
from lamella.formula.operations import is_narrow
from lamella.graph import Array, Network, Output, OutputSlot, constant_value
from lamella.graph.rewriter import Edit
from lamella.layers.elementwise import Pointwise
from lamella.layers.window import Layout
from lamella.optimizer.matching import finish, is_described, reshape, sole_reader, split_channels
from lamella.optimizer.narrow import widen_narrow_types
from lamella.optimizer.rewrite import Rewriter, rewrite
from lamella.optimizer.transposed_convolution import convolve_phases, convolve_phases_in_place
from lamella.sizes import hint, product, same

_LEAST_REDUCED, _LEAST_ROW = 1024, 16  # Elements. A smaller reduction is not worth splitting.
MOST_OPERANDS = 192  # Of the layers of one kernel. Compiling takes time by the square of its loads.


def decompose(network: Network, *, joins_in_place: bool = False) -> None:
    """Replace the described layers that have no kernel, or a faster form."""
    Rewriter(network).sweep(widen_narrow_types, subtract_zero_points)
    Rewriter(network).sweep(
        *[convolve_phases_in_place] * joins_in_place,
        convolve_phases,
        normalize_groups,
        center_weights,
        reduce_rows_first,
        resize_rows_first,
        combine_in_parts,
    )


@rewrite(layers.Elementwise)
def combine_in_parts(layer: layers.Elementwise) -> bool:
    """A sum, say, of very many tensors as a chain of shorter ones. The order of terms stays."""
    if len(layer.inputs) <= MOST_OPERANDS or not is_described(layer):
        return False
    edit, (total, *terms) = Edit(layer), layer.sources
    for start in range(0, len(terms), MOST_OPERANDS // 2):
        total = edit.add(layer.clone(), total, *terms[start : start + MOST_OPERANDS // 2])
    return finish(edit, layer.outputs[0], total)


@rewrite(layers.GroupNormalization)
def normalize_groups(layer: layers.GroupNormalization) -> bool:
    """Give the groups an axis of their own, so that their statistics are computed once each."""
    if not is_described(layer):
        return False
    x, *vectors = layer.sources
    edit, layout, shape = Edit(layer), layer.layout, x.described.shape
    _, channels, spatial = layout.separate(shape)
    split = [layer.groups, layer.group_size(channels)]
    group_axis = layout.separate(range(len(shape)))[1]
    axes = tuple(axis for axis in range(1, len(shape) + 1) if axis != group_axis)
    along_channels = split + [1] * len(spatial) if layout == Layout.NCHW else split
    y = edit.add(
        layers.Normalization(axes=axes, epsilon=layer.epsilon),
        split_channels(edit, x, layout, split),
        *(reshape(edit, vector, along_channels) for vector in vectors),
    )
    return finish(edit, layer.outputs[0], reshape(edit, y, shape))


@rewrite(layers.QuantizedConvolution, layers.QuantizedMatMul)
def subtract_zero_points(layer: layers.QuantizedConvolution | layers.QuantizedMatMul) -> bool:
    """Leave only products of bytes whose first operand has one zero point.

    With one for each row, `(x - zero) @ w` is `x @ w - zero * sum(w)`. Other operands, such as
    8-bit floats, are centred first and then multiplied in the type of the sums.
    """
    x, weights, *zeros = layer.sources
    edit, dtype = Edit(layer), layer.outputs[0].described.dtype
    floats_or_nibbles = any(is_narrow(operand.described.dtype) for operand in (x, weights))
    shape = zeros[0].described.shape if zeros else ()
    if not floats_or_nibbles and all(same(size, 1) for size in shape):
        return False
    matrices = min(x.described.rank, weights.described.rank) > 1
    if not floats_or_nibbles and matrices and (len(shape) == 1 or same(shape[-1], 1)):
        none, one = (np.array(n, x.described.dtype) for n in (0, 1))
        ones = edit.add(layers.Expand(), one, edit.sizes([1, x.described.shape[-1]]))
        y, sums = (edit.add(layer.clone(), a, weights, none, *zeros[1:]) for a in (x, ones))
        zero = edit.add(layers.Cast(dtype), zeros[0])
        zero = zero if shape[1:] else reshape(edit, zero, [*shape, 1])
        y = _apply(edit, "subtract", y, _apply(edit, "multiply", zero, sums))
        return finish(edit, layer.outputs[0], y)
    operands = []
    for n, (operand, axis) in enumerate(zip((x, weights), layer.zero_point_axes(), strict=True)):
        real = edit.add(layers.Dequantize(axis=axis), operand, np.float32(1), *zeros[n : n + 1])
        operands.append(edit.add(layers.Cast(dtype), real))
    return finish(edit, layer.outputs[0], edit.add(layer.on_floats(), *operands))


@rewrite(layers.QuantizedConvolution, layers.QuantizedMatMul)
def center_weights(layer: layers.QuantizedConvolution | layers.QuantizedMatMul) -> bool:
    """Give an integer product int8 weights without a zero point, as the instructions want.

    `x @ (w - zero)` is `x @ w - zero * sum(x)`, and that sum is a product with ones.
    """
    x, weights, *zeros = layer.sources
    unsigned = weights.described.dtype == np.uint8
    if not unsigned and len(zeros) < 2:
        return False
    edit, shape = Edit(layer), weights.described.shape
    apply = functools.partial(_apply, edit)
    if unsigned:
        weights = edit.add(layers.Cast(np.int8), apply("xor", weights, np.array(128, np.uint8)))
    y = edit.add(layer.clone(), x, weights, *zeros[:1])
    zero = edit.add(layers.Cast(np.int32), zeros[1] if zeros[1:] else np.zeros((), np.int32))
    zero = apply("subtract", zero, np.array(128 * unsigned, np.int32))
    if (known := constant_value(zero)) is None or known.any():
        if isinstance(layer, layers.QuantizedConvolution):
            shape = (1 if layer.groups == 1 else shape[0], *shape[1:])
            zero = reshape(edit, zero, layer.layout.arrange(1, -1, [1] * (len(shape) - 2)))
        elif len(shape) > 1:
            shape = (shape[-2], 1)
        else:
            zero = reshape(edit, zero, [])
        ones = edit.add(layers.Expand(), np.ones((), np.int8), edit.sizes(shape))
        sums = edit.add(layer.clone(), x, ones, *zeros[:1])
        y = apply("subtract", y, apply("multiply", sums, zero))
    return finish(edit, layer.outputs[0], y)


@rewrite(layers.Reduce)
def reduce_rows_first(layer: layers.Reduce) -> bool:
    """Reduce the last axis in a step of its own, whose many results threads can share out."""
    x, axes = layer.sources[0].described, layer.axes([source.described for source in layer.sources])
    axes = tuple(axis for axis in axes if not same(x.shape[axis], 1))
    exact = layer.operation in ("minimum", "maximum") or x.dtype == np.float32
    if len(axes) < 2 or not exact or layer.operation == "product":
        return False
    extents = [x.shape[axis] for axis in axes]
    if hint(product(extents)) < _LEAST_REDUCED or hint(extents[-1]) < _LEAST_ROW:
        return False
    edit = Edit(layer)
    rows = edit.add(layers.Reduce(layer.operation), layer.sources[0], edit.sizes(axes[-1:]))
    return finish(edit, layer.outputs[0], edit.add(layer.clone(), rows, *layer.sources[1:]))


@rewrite(layers.Resize)
def resize_rows_first(layer: layers.Resize) -> bool:
    """Interpolate along the last axis before the others grow, as its taps cannot be vectors."""
    described = [source.described for source in layer.sources]
    plain = layer.mode != "nearest" and layer.aspect_policy == "stretch" and len(described) == 2
    if not plain or described[0].dtype != np.float32 or not is_described(layer):
        return False
    axes, last = layer.geometry(described), described[0].rank - 1
    others = {number: axis for number, axis in axes.items() if number != last}
    growth = math.prod(hint(axis.output) / max(hint(axis.size), 1) for axis in others.values())
    if last not in axes or growth < 2 or not _is_channels_first(layer.outputs[0]):
        return False
    edit, y = Edit(layer), layer.sources[0]
    listed = [] if layer.axes is None else [axis % (last + 1) for axis in layer.axes]
    listed = listed or list(range(last + 1))
    for chosen in ([last], list(others)):
        part = layer.clone()
        part.axes, places = chosen, np.array([listed.index(axis) for axis in chosen])
        if described[1].dtype.kind == "f":
            y = edit.add(part, y, described[1].constant()[places])
        else:
            y = edit.add(part, y, edit.sizes([axes[axis].output for axis in chosen]))
    return finish(edit, layer.outputs[0], y)


def _is_channels_first(slot: OutputSlot) -> bool:
    """Whether a tensor, or what it becomes element by element, must be stored in its own order."""
    while isinstance(reader := sole_reader(slot), Pointwise):
        slot = reader.outputs[0]
    return any(isinstance(reader.layer, Output) for reader in slot.readers)


def _apply(edit: Edit, operation: str, *inputs: OutputSlot | Array) -> OutputSlot:
    return edit.add(layers.Elementwise(layers.Operation(operation)), *inputs)
