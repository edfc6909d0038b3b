"""Legalising: rewriting layers into forms that OpenVINO, and its ONNX reader, get right."""

from collections.abc import Sequence

import numpy as np

from lamella import layers
from lamella.graph import Layer, Network, OutputSlot, SizeConstant
from lamella.graph.rewriter import Edit
from lamella.layers import Causality, Operation, PaddingMode, PoolingKind, ReduceOperation
from lamella.optimizer.matching import finish
from lamella.optimizer.rewrite import Rewriter, rewrite
from lamella.sizes import Size, Traced, maximum, product, same

_AXES_INPUTS: dict[type[Layer], int] = {
    **dict.fromkeys((layers.Reduce, layers.Cumulative, layers.Squeeze, layers.Unsqueeze), 1),
    **dict.fromkeys((layers.Slice, layers.Pad), 3),
}


def legalise(network: Network) -> None:
    rewriter = Rewriter(network)
    rewriter.sweep(fix_axes, pad_before_pooling, count_in_integers, round_before_shifting)
    rewriter.sweep(keep_infinite_extremes, zero_masked_rows, crop_by_slicing, tile_by_expanding)
    rewriter.sweep(state_lengths, round_to_float16)
    network.remove_unused()


def apply(edit: Edit, operation: str, *terms: OutputSlot | float) -> OutputSlot:
    """An Elementwise operation. Plain numbers take the type of the last tensor."""
    *_, typed = (term for term in terms if isinstance(term, OutputSlot))
    dtype = typed.described.dtype
    operands = (x if isinstance(x, OutputSlot) else np.array(x, dtype) for x in terms)
    return edit.add(layers.Elementwise(Operation(operation)), *operands)


def scalar(edit: Edit, x: OutputSlot | Size) -> OutputSlot:
    if isinstance(x, OutputSlot):
        return edit.add(layers.Reshape(), x, edit.sizes([]))
    if isinstance(x, Traced):
        return edit.add(SizeConstant(np.array(x, object), np.dtype(np.int64)))
    return edit.constant(np.int64(x))


def _count_to(edit: Edit, size: Size) -> OutputSlot:
    return edit.add(layers.Range(), np.int64(0), scalar(edit, size), np.int64(1))


def _any(edit: Edit, truths: OutputSlot, like: layers.Reduce, *axes: OutputSlot) -> OutputSlot:
    reduce = layers.Reduce(ReduceOperation.MAXIMUM, like.keep_dims, like.empty_axes_mean_all)
    found = edit.add(reduce, edit.add(layers.Cast(np.float32), truths), *axes)
    return apply(edit, "greater", found, 0)


@rewrite(*_AXES_INPUTS)
def fix_axes(layer: Layer) -> bool:
    """OpenVINO needs ranks at compile time. A program is valid only for these axes anyway."""
    index = _AXES_INPUTS[type(layer)]
    if index >= len(layer.inputs) or not layer.sources[index].described.holds_sizes:
        return False
    layer.inputs[index].connect(Edit(layer).constant(layer.sources[index].described.constant()))
    return True


@rewrite(layers.Split)
def state_lengths(layer: layers.Split) -> bool:
    """OpenVINO does not let the last part be shorter than the others."""
    if len(layer.inputs) > 1:
        return False
    edit = Edit(layer)
    lengths = edit.sizes([y.described.shape[layer.axis] for y in layer.outputs])
    parts = edit.add(layer.clone(), layer.sources[0], lengths).layer.outputs
    for old, new in zip(layer.outputs, parts, strict=True):
        new.description = old.description
        old.redirect(new)
    return True


@rewrite(layers.Tile)
def tile_by_expanding(layer: layers.Tile) -> bool:
    """OpenVINO's Tile leaves its output unwritten if the repeats are only known with the run."""
    (x, repeats), edit, y = layer.sources, Edit(layer), layer.outputs[0]
    if not repeats.described.holds_sizes:
        return False
    split: list[Size] = []
    copies: list[Size] = []
    for size, count in zip(x.described.shape, repeats.described.sizes(), strict=True):
        split += [size] if same(count, 1) else [1, size]
        copies += [1] if same(count, 1) else [count, 1]
    parts = edit.add(layers.Reshape(allow_zero=True), x, edit.sizes(split))
    whole = edit.add(layers.Expand(), parts, edit.sizes(copies))
    return finish(edit, y, edit.add(layers.Reshape(True), whole, edit.sizes(y.described.shape)))


@rewrite(layers.Quantize)
def round_before_shifting(layer: layers.Quantize) -> bool:
    """OpenVINO adds the zero point first, so that an odd one rounds ties the wrong way."""
    edit, x, y = Edit(layer), layer.sources[0].described, layer.outputs[0]
    trailing = x.rank - 1 - layer.axis % x.rank if x.rank else 0

    def real(source: OutputSlot) -> OutputSlot:
        value, shape = edit.add(layers.Cast(np.float32), source), source.described.shape
        if source is layer.sources[0] or len(shape) > 1:
            return value
        lengths = [] if same(product(shape), 1) else [*shape, *[1] * trailing]
        return edit.add(layers.Reshape(), value, edit.sizes(lengths))

    data, scale, *zero = map(real, layer.sources)
    quantized = apply(edit, "add", apply(edit, "round", apply(edit, "divide", data, scale)), *zero)
    limits = np.iinfo(y.described.dtype)
    clip = layers.Activation(layers.ActivationKind.CLIP, limits.min, limits.max)
    return finish(edit, y, edit.add(layers.Cast(y.described.dtype), edit.add(clip, quantized)))


@rewrite(layers.Cast)
def round_to_float16(layer: layers.Cast) -> bool:
    """OpenVINO keeps float16 tensors in float32, and so a cast to them would not round."""
    edit, (x,), y = Edit(layer), layer.sources, layer.outputs[0]
    if y.described.dtype != np.float16 or x.described.dtype in (np.float16, np.bool_):
        return False
    x = edit.add(layers.Cast(np.float32), x)
    # Veltkamp's splitting keeps the top 11 of 24 bits. Its product is exact, fused or not.
    shifted = apply(edit, "add", apply(edit, "multiply", x, 2.0**13), x)
    normal = apply(edit, "subtract", shifted, apply(edit, "subtract", shifted, x))
    steps = apply(edit, "round", apply(edit, "multiply", x, 2.0**24))
    denormal, size = apply(edit, "multiply", steps, 2.0**-24), apply(edit, "abs", x)
    finite = apply(edit, "where", apply(edit, "less", size, 2.0**-14), denormal, normal)
    infinite = apply(edit, "multiply", x, np.inf)
    rounded = apply(edit, "where", apply(edit, "less", size, 65520), finite, infinite)
    return finish(edit, y, edit.add(layer.clone(), rounded))


@rewrite(layers.Range)
def count_in_integers(layer: layers.Range) -> bool:
    """OpenVINO rounds the length of a Range of floats in its own way."""
    edit, y = Edit(layer), layer.outputs[0]
    if y.described.dtype.kind != "f":
        return False
    start, _, step = (scalar(edit, x) for x in layer.sources)
    counted = edit.add(layers.Cast(y.described.dtype), _count_to(edit, y.described.shape[0]))
    return finish(edit, y, apply(edit, "add", start, apply(edit, "multiply", counted, step)))


@rewrite(layers.Reduce)
def keep_infinite_extremes(layer: layers.Reduce) -> bool:
    """OpenVINO starts a maximum or a minimum from a finite number."""
    (x, *axes), edit = layer.sources, Edit(layer)
    if layer.operation not in ("maximum", "minimum") or x.described.dtype.kind != "f":
        return False
    end = -np.inf if layer.operation == "maximum" else np.inf
    others = _any(edit, apply(edit, "not_equal", x, end), layer, *axes)
    y = apply(edit, "where", others, edit.add(layer.clone(), x, *axes), end)
    return finish(edit, layer.outputs[0], y)


@rewrite(layers.Attention)
def zero_masked_rows(layer: layers.Attention) -> bool:
    """A query that sees no key attends to all of them instead, and its result is then zeroed."""
    if layer.has_sinks or not (layer.zero_masked_rows or layer.zero_nan_weights):
        return False
    (q, k, v, *masks), edit, plain = layer.sources, Edit(layer), layer.clone()
    plain.zero_masked_rows = plain.zero_nan_weights = False
    fills = layer.fills_of(mask.described.dtype for mask in masks)
    if not masks and layer.causal != Causality.LOWER_RIGHT:
        return finish(edit, layer.outputs[0], edit.add(plain, q, k, v))
    bias = edit.constant(np.zeros((1, 1), q.described.dtype))
    for mask, fill in zip(masks, fills, strict=True):
        terms = ("add", bias, mask) if fill is None else ("where", mask, bias, fill)
        bias = apply(edit, *terms)
    if layer.causal != Causality.NONE:
        queries, keys = q.described.shape[2], k.described.shape[2]
        last = edit.add(layers.Unsqueeze(), _count_to(edit, queries), edit.sizes([1]))
        if layer.causal == Causality.LOWER_RIGHT:
            last = apply(edit, "add", last, edit.sizes([keys - queries]))
        seen = apply(edit, "less_equal", _count_to(edit, keys), last)
        bias, plain.causal = apply(edit, "where", seen, bias, -np.inf), Causality.NONE
        masks, fills = [*masks, seen], [*fills, -np.inf]
    by_row = layers.Reduce(ReduceOperation.MAXIMUM)
    sees = _any(edit, apply(edit, "not_equal", bias, -np.inf), by_row, edit.sizes([-1]))
    masks = [
        apply(edit, "where", sees, mask, 0)
        if fill is None
        else apply(edit, "or", mask, apply(edit, "not", sees))
        for mask, fill in zip(masks, fills, strict=True)
    ]
    y = edit.add(plain, q, k, v, *masks)
    return finish(edit, layer.outputs[0], apply(edit, "where", sees, y, 0))


@rewrite(layers.Pooling)
def pad_before_pooling(layer: layers.Pooling) -> bool:
    """OpenVINO rounds up by rules of its own, and misreads padding under a dilated window."""
    (x,), plain = layer.sources, layer.clone()
    axes = layer.geometry(x.described.shape, layer.window)
    overhangs = [axis.reach - axis.pre - axis.size for axis in axes]
    pre, post = [axis.pre for axis in axes], [maximum(size, 0) for size in overhangs]
    if layer.padding_mode == PaddingMode.EXPLICIT_ROUND_DOWN:
        post = [axis.post for axis in axes]
    simple = all(
        not isinstance(size, Traced) and size < (axis.window if axis.dilation == 1 else 1)
        for size, axis in zip(pre + post, axes * 2, strict=True)
    )
    if simple and layer.padding_mode == PaddingMode.EXPLICIT_ROUND_DOWN:
        return False
    edit, dtype = Edit(layer), x.described.dtype
    plain.padding_mode = PaddingMode.EXPLICIT_ROUND_DOWN
    if simple and (layer.average_count_excludes_padding or not layer.average_share):
        plain.pre_padding, plain.post_padding = tuple(map(int, pre)), tuple(map(int, post))
        return finish(edit, layer.outputs[0], edit.add(plain, x))

    def pool(
        kind: PoolingKind, x: OutputSlot, widths: Sequence[Sequence[Size]], fill: float
    ) -> OutputSlot:
        pads = edit.sizes([size for side in widths for size in layer.layout.arrange(0, 0, side)])
        window = plain.clone()
        window.kind, window.pre_padding, window.post_padding = kind, 0, 0
        return edit.add(window, edit.add(layers.Pad(), x, pads, np.array(fill, dtype)))

    parts, share = [], layer.average_share
    if share < 1:
        top = pool(PoolingKind.MAX, x, (pre, overhangs), -np.inf)
        parts.append(apply(edit, "multiply", top, 1 - share) if share else top)
    if share > 0:
        # The same pooling of ones gives the share of each window's taps that count.
        spans = [(axis, *layer.counted(axis)) for axis in axes]
        shape = layer.layout.arrange(1, 1, [high - low for _, low, high in spans])
        ones = edit.add(layers.Expand(), np.ones((), dtype), edit.sizes(shape))
        widths = (
            [a.pre + low for a, low, _ in spans],
            [a.reach - a.pre - high for a, _, high in spans],
        )
        least = 1 / int(product(axis.window for axis in axes))
        counted = apply(edit, "maximum", pool(PoolingKind.AVERAGE, ones, widths, 0), least)
        average = apply(edit, "divide", pool(PoolingKind.AVERAGE, x, (pre, overhangs), 0), counted)
        parts.append(apply(edit, "multiply", average, share) if share < 1 else average)
    return finish(edit, layer.outputs[0], apply(edit, "add", *parts) if parts[1:] else parts[0])


@rewrite(layers.Pad)
def crop_by_slicing(layer: layers.Pad) -> bool:
    """With negative padding, OpenVINO can write outside its buffers."""
    edit, (x, _, *rest) = Edit(layer), layer.sources
    widths = layer.widths([source.described for source in layer.sources])
    before, after = ([both[side] for both in widths] for side in (0, 1))
    crops = [maximum(-size, 0) for size in before + after]
    if all(same(size, 0) for size in crops):
        return False

    def padded(x: OutputSlot) -> OutputSlot:
        pads = edit.sizes([maximum(size, 0) for size in before + after])
        return edit.add(layer.clone(), x, pads, *rest[:1])

    def cropped(x: OutputSlot) -> OutputSlot:
        shape, rank = x.described.shape, x.described.rank
        ends = [size - crop for size, crop in zip(shape, crops[rank:], strict=True)]
        return edit.add(layers.Slice(), x, edit.sizes(crops[:rank]), edit.sizes(ends))

    y = cropped(padded(x)) if layer.mode == "constant" else padded(cropped(x))
    return finish(edit, layer.outputs[0], y)
