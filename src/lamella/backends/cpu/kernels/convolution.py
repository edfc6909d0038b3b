"""Choosing a convolution's algorithm, and stating the direct one as a contraction."""

from collections.abc import Sequence

from lamella.backends.cpu.kernels import winograd
from lamella.backends.cpu.kernels.contraction import Border, Contraction, Span, contract
from lamella.backends.cpu.kernels.epilogue import Epilogue
from lamella.backends.cpu.kernels.formula import contiguous, copy, fill
from lamella.backends.cpu.kernels.sliding import convolve_depthwise
from lamella.backends.cpu.schedule import Schedule
from lamella.backends.strided.fusion import Fusion
from lamella.backends.strided.views import View
from lamella.layers import Convolution
from lamella.layers.window import WindowAxis
from lamella.sizes import maximum, same

_FEW_CHANNELS = 8  # Below this, a tap has too few products to pay for finding its address.


def convolve(
    schedule: Schedule, layer: Convolution, inputs: Sequence[View], fusion: Fusion
) -> View:
    x, weights, *bias = inputs
    filters, depth, *window = map(int, weights.shape)
    axes, groups = layer.geometry(x.shape, window), int(layer.groups)
    order = layer.channels_last(x.rank)
    epilogue = Epilogue(fusion, order, bias[0] if bias else None)
    x = x.permuted(order).sliced(-1, 0, depth * groups)

    if depth == 1 and filters == groups > 1:
        convolve_depthwise(schedule, contiguous(schedule, x), weights, axes, epilogue)
    elif groups == 1 and (size := winograd.choose_size(schedule, x, weights, axes)):
        winograd.convolve(schedule, size, contiguous(schedule, x), weights, axes, epilogue)
    else:
        problem = _direct(schedule, x, weights.split(0, groups, filters // groups), axes)
        contract(schedule, "convolution", problem, epilogue)
    return epilogue.output


def _direct(schedule: Schedule, x: View, weights: View, axes: Sequence[WindowAxis]) -> Contraction:
    """`x` has its channels last, and `weights` is [groups, filters, channels, *window]."""
    padded = not all(same(axis.pre, 0) and not _overhangs(axis) for axis in axes)
    if int(x.shape[-1]) >= _FEW_CHANNELS:
        x = contiguous(schedule, x)
    elif padded:
        x, padded = _pad(schedule, x, axes), False

    spatial = list(zip(axes, x.strides[1:-1], strict=True))
    rows = [Span(x.shape[0], x.strides[0]), *(Span(a.output, a.stride * s) for a, s in spatial)]
    channels = Span(weights.shape[2], x.strides[-1])
    taps = [] if padded else [Span(a.window, a.dilation * s) for a, s in spatial]
    window = range(3, weights.rank)
    # An image in planes is read as it is, with the taps of a row as the contiguous run.
    depth, order = ([*taps, channels], [*window, 2])
    if not x.is_contiguous(-1):
        depth, order = ([channels, *taps], [2, *window])
    borders = [Border(*pair) for pair in spatial] if padded else []
    group_stride = channels.extent * channels.stride
    return Contraction(x, weights.permuted([0, *order, 1]), rows, depth, (), group_stride, borders)


def _overhangs(axis: WindowAxis) -> bool:
    return axis.reach - axis.pre > axis.size if same(axis.post, 0) else True


def _pad(schedule: Schedule, x: View, axes: Sequence[WindowAxis]) -> View:
    """A copy with the padding in it, in the same order of axes."""
    spatial = [maximum(axis.reach, axis.pre + axis.size) for axis in axes]
    whole = interior = View.dense((x.shape[0], *spatial, x.shape[-1]), x.dtype, x.order)
    for number, axis in enumerate(axes, 1):
        end = axis.pre + axis.size
        fill(schedule, interior.sliced(number, 0, axis.pre), 0)
        fill(schedule, interior.sliced(number, end, whole.shape[number] - end), 0)
        interior = interior.sliced(number, axis.pre, axis.size)
    copy(schedule, x, interior)
    return whole
