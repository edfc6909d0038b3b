"""Convolution and pooling, in every layout and padding mode."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from lamella import layers
from lamella.errors import UnsupportedError
from lamella.formats.onnx.writing.draft import Draft, writes
from lamella.formats.onnx.writing.sizes import Sizes
from lamella.formats.onnx.writing.values import Value
from lamella.formula.operations import identity
from lamella.layers.window import Layout, PerAxis, WindowAxis, Windowed, per_axis
from lamella.sizes import Size, Traced, maximum


def in_nchw(
    draft: Draft, layout: Layout, x: Value, rank: int | None, write: Callable[[Value], Value]
) -> Value:
    """Write a layer with channels first, which is the only layout that ONNX has."""
    if layout == Layout.NCHW:
        return write(x)
    rank = rank or x.known_rank()
    if rank < 3:
        return write(x)
    y = write(draft.add("Transpose", x, perm=[0, rank - 1, *range(1, rank - 1)]))
    return draft.add("Transpose", y, perm=[0, *range(2, rank), 1])


class Placement:
    """Where a layer's window lies on a tensor whose channels have been put first."""

    def __init__(self, draft: Draft, layer: Windowed, x: Value, window: Sequence[int]) -> None:
        self.draft, self.x, self.mode = draft, x, str(layer.padding_mode)
        self.sizes = Sizes(draft)
        twin = layer.clone()
        twin.layout = Layout.NCHW
        self.axes = twin.geometry(self.sizes.trace(x, len(window) + 2), window)

    @property
    def steps(self) -> dict[str, Any]:
        """The attributes that do not concern padding."""
        dilations = [axis.dilation for axis in self.axes]
        return {
            "kernel_shape": [axis.window for axis in self.axes],
            "strides": [axis.stride for axis in self.axes],
            # onnxruntime's quantised AveragePool refuses the attribute, even if it is all ones.
            "dilations": dilations if max(dilations, default=1) > 1 else None,
        }

    def padding(self) -> dict[str, Any] | None:
        """Attributes that give the same windows while rounding down, if there are any."""
        pads = [axis.pre for axis in self.axes] + [axis.post for axis in self.axes]
        if "round_up" in self.mode or (self.mode == "caffe_round_down" and not self.pads_are_thin):
            pads[len(self.axes) :] = [maximum(_overhang(axis), 0) for axis in self.axes]
        if not any(isinstance(size, Traced) for size in pads):
            return {"pads": pads}
        # onnxruntime has no "same" padding for windows with gaps in or between them.
        dense = all(axis.dilation == 1 and axis.stride <= axis.window for axis in self.axes)
        return {"auto_pad": self.mode.upper()} if self.mode.startswith("same") and dense else None

    @property
    def pads_are_thin(self) -> bool:
        """Whether any explicit padding is thinner than the window."""
        explicit = not self.mode.startswith("same")
        return not explicit or all(max(a.pre, a.post) < a.window for a in self.axes)

    def pad(self, x: Value, widths: Sequence[tuple[Size, Size]], fill: Value) -> Value:
        before, after = zip(*widths, strict=True)
        y = self.draft.add("Pad", x, self.sizes.vector([0, 0, *before, 0, 0, *after]), fill)
        y.shape = y.shape or (None,) * (len(widths) + 2)
        return y

    def padded(self, fill: Value) -> Value:
        """The input, padded or cut to exactly what the windows cover."""
        return self.pad(self.x, [(axis.pre, _overhang(axis)) for axis in self.axes], fill)


def _overhang(axis: WindowAxis) -> Size:
    return axis.reach - axis.pre - axis.size


def _window_of(weights: Value) -> list[int]:
    return [weights.known_size(axis, "its window") for axis in range(2, weights.known_rank())]


def write_convolution(
    draft: Draft,
    layer: Any,
    operator: str,
    inputs: Sequence[Value | None],
    fill: Value | None = None,
) -> Value:
    """One of the operators that slide weights over data. `fill` is what stands for zero."""
    x, weights, *rest = inputs
    assert x is not None and weights is not None
    rank = weights.rank or x.rank

    def write(x: Value) -> Value:
        if all(weights.size(axis) is not None for axis in range(2, weights.rank or 3)):
            placement = Placement(draft, layer, x, _window_of(weights))
            attributes, padding = placement.steps, placement.padding()
            if padding is None:
                x = placement.padded(draft.scalar(fill) if fill else draft.like(0, x))
            attributes |= padding or {}
        else:
            attributes = _stated(layer, rank)
        return draft.add(operator, x, weights, *rest, group=layer.groups, **attributes)

    return in_nchw(draft, layer.layout, x, rank, write)


def _stated(layer: Windowed, rank: int | None) -> dict[str, Any]:
    """The attributes as the layer has them, for a window that is only known with the run."""
    mode = str(layer.padding_mode)
    if mode not in ("explicit_round_down", "same_upper", "same_lower"):
        raise UnsupportedError(f"{mode} can only be written for a window of fixed size")
    values = layer.stride, layer.dilation, layer.pre_padding, layer.post_padding
    count = _axis_count(values, rank)
    if count is None and values == (1, 1, 0, 0):
        count = 0
    if count is None:
        raise UnsupportedError("its rank is open; give its stride as one number for each axis")
    strides, dilations, pre, post = (per_axis(v, count, "each size", least=0) for v in values)
    padding = {"auto_pad": mode.upper()} if "same" in mode else {"pads": pre + post}
    return {"strides": strides, "dilations": dilations, **padding}


def _axis_count(values: Sequence[PerAxis], rank: int | None) -> int | None:
    return next((np.size(v) for v in values if np.ndim(v)), None if rank is None else rank - 2)


@writes(layers.Convolution)
def convolution(draft: Draft, layer: layers.Convolution, *inputs: Value) -> Value:
    return write_convolution(draft, layer, "Conv", inputs)


@writes(layers.TransposedConvolution)
def transposed_convolution(
    draft: Draft, layer: layers.TransposedConvolution, x: Value, weights: Value, *bias: Value
) -> Value:
    rank = weights.rank or x.known_rank()

    def write(x: Value) -> Value:
        shape, first = layer.output_shape, layer.clone()
        if shape is not None and len(shape) == rank:
            first.output_shape = layer.layout.separate(shape)[2]
        if all(weights.size(axis) is not None for axis in range(2, rank)):
            placement = Placement(draft, first, x, _window_of(weights))
            axes, steps = placement.axes, placement.steps
            if not any(isinstance(size, Traced) for a in axes for size in (a.pre, a.post)):
                pads = [axis.pre for axis in axes] + [max(axis.post, 0) for axis in axes]
                extra = [max(-axis.post, 0) for axis in axes]
                attributes = {"pads": pads, "output_padding": extra if any(extra) else None}
                return draft.add(
                    "ConvTranspose", x, weights, *bias, group=layer.groups, **steps, **attributes
                )
        if "same" not in layer.padding_mode:
            first.padding_mode = layers.PaddingMode.EXPLICIT_ROUND_DOWN
        return draft.add(
            "ConvTranspose",
            x,
            weights,
            *bias,
            group=layer.groups,
            output_padding=per_axis(layer.output_padding, rank - 2, "output_padding", least=0),
            output_shape=first.output_shape and list(first.output_shape),
            **_stated(first, rank),
        )

    return in_nchw(draft, layer.layout, x, rank, write)


@writes(layers.DeformableConvolution)
def deformable_convolution(
    draft: Draft, layer: layers.DeformableConvolution, x: Value, weights: Value, *rest: Value
) -> Value:
    attributes = _with_pads(Placement(draft, layer, x, _window_of(weights)))
    groups = {"group": layer.groups, "offset_group": layer.offset_groups}
    return draft.add("DeformConv", x, weights, rest[0], None, *rest[1:], **groups, **attributes)


@writes(layers.ColumnsToImage)
def columns_to_image(draft: Draft, layer: layers.ColumnsToImage, x: Value, *sizes: Value) -> Value:
    image, window = map(draft.vector, sizes)
    if image.constant is None or window.constant is None:
        count = image.size(0)
        attributes = _stated(layer, None if count is None else count + 2)
    else:
        whole = Value(shape=(1, 1, *image.constant.tolist()))
        attributes = _with_pads(Placement(draft, layer, whole, window.constant.tolist()))
        del attributes["kernel_shape"]
    return draft.add("Col2Im", x, image, window, **attributes)


def _with_pads(placement: Placement) -> dict[str, Any]:
    padding = placement.padding()
    if padding is None or "pads" not in padding:
        raise UnsupportedError(f"{placement.mode} can only be written for an input of fixed size")
    return placement.steps | padding


def _pooling_window(layer: layers.Pooling | layers.PoolingIndices, x: Value) -> tuple[int, ...]:
    values = layer.window, layer.stride, layer.dilation, layer.pre_padding, layer.post_padding
    count = _axis_count(values, x.rank) or x.known_rank() - 2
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
    attributes = placement.steps | (_pooling_padding(placement, False) or _with_pads(placement))
    return draft.add_many("MaxPool", 2, x, storage_order=layer.column_major, **attributes)[1]
