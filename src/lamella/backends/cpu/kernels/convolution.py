"""Choosing a convolution's algorithm, and stating the direct one as a GEMM."""

from bisect import bisect_left
from collections.abc import Sequence

import numpy as np

from lamella.backends import Precision
from lamella.backends.cpu.builder import CpuBuilder
from lamella.backends.cpu.codegen.values import F32, I32
from lamella.backends.cpu.kernels import winograd
from lamella.backends.cpu.kernels.denormals import without_denormals
from lamella.backends.cpu.kernels.epilogue import EpilogueWriter
from lamella.backends.cpu.kernels.formula import contiguous, copy
from lamella.backends.cpu.kernels.gemm.nest import add_gemm
from lamella.backends.cpu.kernels.gemm.shape import Gemm, PaddedAxis, Span
from lamella.backends.cpu.kernels.planar_depthwise import convolve_planes, suits_planes
from lamella.backends.cpu.kernels.sliding import convolve_depthwise
from lamella.backends.cpu.kernels.zero_points import (
    correction,
    padding_row,
    request_for,
    zero_point,
)
from lamella.backends.cpu.microkernels.contract import Microkernel, Request
from lamella.backends.cpu.microkernels.plain import PLAIN
from lamella.backends.cpu.sweep import Reach
from lamella.backends.generating.fusion import Epilogue
from lamella.backends.generating.views import View
from lamella.layers import Convolution, QuantizedConvolution
from lamella.layers.window import WindowAxis
from lamella.sizes import hint, maximum, product, same

_MOST_SKIPPING_DENSITY = 0.75  # Above this, few tiles have a tap that is padding in all their rows.
FEW_CHANNELS = 8  # Below this, a tap has too few products to pay for finding or packing it.
_MOST_EXACT_TAPS = 512  # Sums of more products of bytes might not fit the 24 bits of a float32.


def convolve(
    builder: CpuBuilder,
    layer: Convolution | QuantizedConvolution,
    inputs: Sequence[View],
    epilogue: Epilogue,
) -> View:
    """The third input is the bias of a float product, or the zero point of one of bytes."""
    x, weights, *extra = inputs
    weights, underflows = without_denormals(builder, weights)
    filters, channels, *window = map(int, weights.shape)
    axes, groups = layer.geometry(x.shape, window), int(layer.groups)
    order = layer.channels_last(x.rank)
    x = x.permuted(order).sliced(-1, 0, channels * groups)
    zero, quantised = zero_point(builder, x, extra), x.dtype.itemsize == 1
    bias = extra[0] if extra and not quantised else None
    pixels = x.shape[0] * product(axis.output for axis in axes)
    shape = pixels, filters // groups, channels * product(window)
    # An image of few channels is copied, after which the taps of a line are neighbours.
    in_lines = channels < FEW_CHANNELS and groups == axes[-1].dilation == 1
    request = request_for(builder, zero, weights, channels * window[-1] ** in_lines, shape)
    is_short = channels * groups < FEW_CHANNELS and hint(request.contiguous_k) < FEW_CHANNELS
    if is_short and request.precision == Precision.BF16:
        request = request._replace(precision=Precision.FP32)

    plain, exact = PLAIN.get(x.dtype), not quantised or product(window) <= _MOST_EXACT_TAPS
    if channels == 1 and filters == groups and x.dtype == F32 and not underflows:
        planar = [order[0], order[-1], *order[1:-1]]
        planes = inputs[0].permuted(planar).sliced(1, 0, groups)
        if suits_planes(planes, axes, builder.target.lanes, epilogue):
            return convolve_planes(builder, planes, weights, bias, axes, planar, epilogue)
    if channels == 1 and filters == groups > 1 and exact and not plain:
        writer = EpilogueWriter(epilogue, order, bias, I32 if quantised else F32)
        convolve_depthwise(builder, contiguous(builder, x), weights, zero, axes, writer, underflows)
        return writer.output

    request = request._replace(density=_density(request, axes))
    microkernel = plain or builder.microkernel(request)
    choice = None if plain else winograd.choose(builder, x, request, axes, microkernel)
    microkernel = choice.microkernel if choice else microkernel
    if quantised:
        matrix = weights.permuted([*range(1, weights.rank), 0])
        bias = correction(builder, zero, microkernel.a_offset(x.dtype), matrix, weights.rank - 1)
    writer = EpilogueWriter(epilogue, order, bias, microkernel.accumulator)
    grouped = weights.split(0, groups, filters // groups)
    if choice:
        padding = padding_row(builder, zero, channels)
        image = winograd.Image(contiguous(builder, x), padding, axes, groups)
        winograd.Winograd(builder, choice, image, grouped, writer).emit(builder)
    else:
        gemm = _direct(builder, microkernel, x, zero, grouped, axes)
        gemm.underflows, gemm.density = underflows, request.density
        reach = Reach.of(x, axes) if gemm.a is x else None
        add_gemm(builder, "convolution", gemm, writer, reach)
    return writer.output


def _density(request: Request, axes: Sequence[WindowAxis]) -> float:
    """The share of taps that fall on the image, or 1 if the others are not to be skipped."""
    share = 1.0
    for axis in axes:
        outputs, size, pre = hint(axis.output), hint(axis.size), hint(axis.pre)
        starts = (tap * axis.dilation - pre for tap in range(axis.window))
        places = (range(start, start + outputs * axis.stride, axis.stride) for start in starts)
        inside = sum(bisect_left(line, size) - bisect_left(line, 0) for line in places)
        share *= inside / max(outputs * axis.window, 1)
    if share > _MOST_SKIPPING_DENSITY or request.a.kind in "iu" or request.weights is None:
        return 1
    return share if np.isfinite(request.weights).all() else 1  # Zero times infinity is NaN.


def _direct(
    builder: CpuBuilder,
    microkernel: Microkernel,
    x: View,
    zero: View,
    weights: View,
    axes: Sequence[WindowAxis],
) -> Gemm:
    """`x` has its channels last, and `weights` is [groups, filters, channels, *window]."""
    padded = not all(same(axis.pre, 0) and not _overhangs(axis) for axis in axes)
    if int(x.shape[-1]) >= FEW_CHANNELS:
        x = contiguous(builder, x)
    elif padded or x.dtype != F32 or microkernel.k_step > 1:
        x, padded = _pad(builder, microkernel, x, zero, axes), False

    spatial = list(zip(axes, x.strides[1:-1], strict=True))
    m_spans = [Span(x.shape[0], x.strides[0]), *(Span(a.output, a.stride * s) for a, s in spatial)]
    channels = Span(weights.shape[2], x.strides[-1])
    taps = [] if padded else [Span(a.window, a.dilation * s) for a, s in spatial]
    window = range(3, weights.rank)
    k_spans, order = [*taps, channels], [*window, 2]
    if not x.is_contiguous(-1):
        # A channels-first image is read in place, with a row's taps as the contiguous segment.
        k_spans, order = [channels, *taps], [2, *window]
    gemm = Gemm(microkernel, x, weights.permuted([0, *order, 1]), m_spans, k_spans)
    gemm.group_stride = channels.extent * channels.stride
    if padded:
        gemm.padded_axes = [PaddedAxis(axis, stride) for axis, stride in spatial]
        gemm.padding = padding_row(builder, zero, int(x.shape[-1]))
    return gemm


def _overhangs(axis: WindowAxis) -> bool:
    return axis.reach - axis.pre > axis.size if same(axis.post, 0) else True


def _pad(
    builder: CpuBuilder, microkernel: Microkernel, x: View, zero: View, axes: Sequence[WindowAxis]
) -> View:
    """A padded copy. It keeps its layout for a K step of 1, and else has its channels last."""
    dtype = x.dtype if x.dtype.kind in "iu" else microkernel.a if microkernel.parts == 1 else F32
    order = x.order if microkernel.k_step == 1 else None
    spatial = [maximum(axis.reach, axis.pre + axis.size) for axis in axes]
    whole = interior = View.dense((x.shape[0], *spatial, x.shape[-1]), dtype, order)
    for number, axis in enumerate(axes, 1):
        end = axis.pre + axis.size
        for start, length in ((0, axis.pre), (end, whole.shape[number] - end)):
            border = interior.sliced(number, start, length)
            copy(builder, zero.broadcast(border.shape), border)
        interior = interior.sliced(number, axis.pre, axis.size)
    copy(builder, x, interior)
    return whole
