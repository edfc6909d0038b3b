"""Pooling, in every layout and padding mode."""

import functools
import math
from typing import Any

import numpy as np

from lamella import layers
from lamella.formats.onnx.writing.draft import Draft, writes
from lamella.formats.onnx.writing.operators.windows import Placement, axis_count, in_nchw, with_pads
from lamella.formats.onnx.writing.values import Value
from lamella.formula.operations import identity
from lamella.layers.window import per_axis


def _pooling_window(layer: layers.Pooling | layers.PoolingIndices, x: Value) -> tuple[int, ...]:
    values = layer.window, layer.stride, layer.dilation, layer.pre_padding, layer.post_padding
    count = axis_count(values, x.rank) or x.known_rank() - 2
    return per_axis(layer.window, count, "window", least=1)


def _pooling_padding(placement: Placement, counts_padding: bool) -> dict[str, Any] | None:
    """The attributes that do the padding, where runtimes agree on what they mean."""
    axes, mode = placement.axes, placement.mode
    if not placement.pads_are_thin:
        return None
    if "round_up" not in mode:
        padding = placement.padding() or {}
        thin = all(map(int.__lt__, padding.get("pads", ()), [axis.window for axis in axes] * 2))
        return padding if padding and thin else None
    # ONNX drops a last window that starts past the input, as Caffe does.
    same = mode == "caffe_round_up" or all(a.post + a.stride <= a.window for a in axes)
    if not same or (counts_padding and any(axis.dilation > 1 for axis in axes)):
        return None
    placement.draft.require_opset(22)  # Before it, shape inference keeps that window.
    return {"pads": [axis.pre for axis in axes] + [axis.post for axis in axes], "ceil_mode": 1}


@writes(layers.Pooling)
def pooling(draft: Draft, layer: layers.Pooling, x: Value) -> Value:
    window, share = _pooling_window(layer, x), layer.average_share

    def write(x: Value) -> Value:
        placement = Placement(draft, layer, x, window)
        if share in (0, 1):
            return _average(placement, layer) if share else _maximum(placement)
        top = draft.apply("Mul", _maximum(placement), 1 - share)
        return draft.add("Add", top, draft.apply("Mul", _average(placement, layer), share))

    return in_nchw(draft, layer.layout, x, len(window) + 2, write)


def _maximum(placement: Placement) -> Value:
    draft, x, padding = placement.draft, placement.x, _pooling_padding(placement, False)
    if padding is None:
        x = placement.padded(draft.like(identity("maximum", np.dtype(x.dtype or "f4")), x))
    return draft.add("MaxPool", x, **placement.steps, **padding or {})


def _average(placement: Placement, layer: layers.Pooling) -> Value:
    draft, x, axes = placement.draft, placement.x, placement.axes
    counts_padding = not layer.average_count_excludes_padding
    pool = functools.partial(draft.add, "AveragePool", **placement.steps)
    padding = _pooling_padding(placement, counts_padding)
    if padding is not None:
        return pool(x, count_include_pad=counts_padding, **padding)
    # The same pooling of a mask gives the share of each window's taps that count.
    spans = [layer.counted(axis) for axis in axes]
    shape = placement.sizes.vector([1, 1, *(high - low for low, high in spans)])
    widths = [
        (a.pre + low, a.reach - a.pre - high) for a, (low, high) in zip(axes, spans, strict=True)
    ]
    zero = draft.like(0, x)
    shares = pool(placement.pad(draft.add("Expand", draft.like(1, x), shape), widths, zero))
    least = 1 / math.prod(axis.window for axis in axes)
    return draft.add("Div", pool(placement.padded(zero)), draft.apply("Max", shares, least))


@writes(layers.PoolingIndices)
def pooling_indices(draft: Draft, layer: layers.PoolingIndices, x: Value) -> Value:
    placement = Placement(draft, layer, x, _pooling_window(layer, x))
    attributes = placement.steps | (_pooling_padding(placement, False) or with_pads(placement))
    return draft.add_many("MaxPool", 2, x, storage_order=layer.column_major, **attributes)[1]
