"""A transposed convolution as ordinary convolutions, and a shuffle of their channels.

A *phase* is the outputs whose position is the same modulo the stride. They all use the same taps,
so each phase is a convolution of stride 1, and the phases are then interleaved (sub-pixel
convolution; Shi et al., 2016). Phases share a convolution only if they read the same inputs, since
filling out a window with zero weights would spread NaN.
"""

import itertools
import math
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from lamella import layers, limits
from lamella.graph import Array, OutputSlot
from lamella.graph.rewriter import Edit
from lamella.layers.elementwise import Pointwise
from lamella.layers.window import Layout, WindowAxis
from lamella.optimizer.matching import finish, is_described, reshape, sole_reader, split_channels
from lamella.optimizer.rewrite import expect, rewrite
from lamella.sizes import Size, Traced, ceil_divide, maximum, product, same

# Splitting a convolution by phases pays if there are few parts, each with enough filters.
_MOST_PARTS, _LEAST_FILTERS = 16, 32


@rewrite(layers.TransposedConvolution)
def convolve_phases(layer: layers.TransposedConvolution) -> bool:
    """One convolution for each set of phases. A copy interleaves their results."""
    return is_described(layer) and _replace(layer, in_place=False)


@rewrite(layers.TransposedConvolution)
def convolve_phases_in_place(layer: layers.TransposedConvolution) -> bool:
    """For a back end whose convolutions store into a Concat, with their channels last.

    The phases of the last axis are joined along the channels, and those of any other along the
    next axis. Memory is then in the order [row, phase, column, phase, filter], which is the
    output's own, so the shuffle is only a view.
    """
    return is_described(layer) and layer.groups == 1 and _replace(layer, in_place=True)


def _replace(layer: layers.TransposedConvolution, *, in_place: bool) -> bool:
    x, weights = layer.sources[:2]
    edit, layout, groups = Edit(layer), layer.layout, layer.groups
    channels, filters, *window = map(int, weights.described.shape)
    axes = layer.geometry(x.described.shape, window)
    phased = [_PhasedAxis.of(axis) for axis in axes]
    _, channel_axis, spatial_axes = layout.separate(range(x.described.rank))
    joined = [channel_axis + 1 + n for n in range(len(axes))]
    if in_place:
        *leading, final = phased
        if any(len(each.phases) > 1 for axis in leading for each in axis.sets):
            parts = math.prod(axis.stride for axis in axes[:-1]) * len(final.sets)
            width = filters * min(len(each.phases) for each in final.sets)
            expect(parts <= _MOST_PARTS and width >= _LEAST_FILTERS, "its phases are too small")
        phased, joined = [*(p.apart() for p in leading), final], [*spatial_axes[1:], channel_axis]

    strides = [axis.stride for axis in axes]
    taps = _taps(axes, phased)
    weights = reshape(edit, weights, [groups, channels // groups, filters, math.prod(window)])
    # An activation commutes with the shuffle, and before it can join the convolution's kernel.
    reader = sole_reader(layer.outputs[0])
    last = reader if isinstance(reader, Pointwise) and len(reader.inputs) == 1 else layer

    def convolve(sets: Sequence[_PhaseSet]) -> OutputSlot:
        """Compute these sets of phases on the first axes, and all phases on the other axes."""
        if len(sets) < len(axes):
            parts = [convolve([*sets, each]) for each in phased[len(sets)].sets]
            return edit.add(layers.Concat(joined[len(sets)]), *parts) if parts[1:] else parts[0]
        y = _convolve_sets(edit, layer, weights, taps, phased, sets)
        y = y if last is layer else Edit(last).add(last.clone(), y)
        counts = [len(each.phases) for each in sets]
        return y if in_place else split_channels(edit, y, layout, [groups, *counts, filters])

    if in_place:
        lengths = [p.length(axis.size) for p, axis in zip(phased, axes, strict=True)]
        y = _unfold(edit, convolve([]), layout, lengths, strides, filters)
    else:
        y = _interleave(edit, convolve([]), layout, strides)

    starts = [axis.skipped for axis in phased]
    ends = [start + axis.output for start, axis in zip(starts, axes, strict=True)]
    if not all(map(same, y.described.shape, layer.outputs[0].described.shape)):
        y = edit.add(layers.Slice(), y, *map(edit.sizes, (starts, ends, spatial_axes)))
    return finish(edit, last.outputs[0], y)


class _PhaseSet(NamedTuple):
    """Neighbouring phases of one axis whose taps lie at the same places of the common window."""

    phases: range
    places: range


class _PhasedAxis(NamedTuple):
    """One axis of the ordinary convolution, and how many of its interleaved outputs to skip."""

    window: int
    dilation: int
    pre: int
    post: Size
    skipped: Size
    sets: list[_PhaseSet]

    @staticmethod
    def of(axis: WindowAxis) -> "_PhasedAxis":
        # A tap's offset in the output is `lag * stride + phase`.
        lags = [tap * axis.dilation // axis.stride for tap in range(axis.window)]
        dilation = math.gcd(*lags) or 1
        unneeded = min(axis.pre // axis.stride, lags[-1]) if isinstance(axis.pre, int) else 0
        post = maximum(
            ceil_divide(axis.pre + axis.output - axis.size * axis.stride, axis.stride), 0
        )
        skipped = axis.pre - unneeded * axis.stride
        window = lags[-1] // dilation + 1
        places: defaultdict[int, list[int]] = defaultdict(list)
        for tap, lag in reversed(list(enumerate(lags))):
            places[tap * axis.dilation % axis.stride].append(window - 1 - lag // dilation)
        # Only phases with taps are visited, since a file may state a huge stride.
        edges = sorted({0, *places, *(phase + 1 for phase in places)} - {axis.stride})
        starts = [x for x in edges if x == 0 or places[x] != places[x - 1]]
        sets = []
        for start, stop in itertools.pairwise([*starts, axis.stride]):
            own = places[start]
            step = own[1] - own[0] if own[1:] else 1
            taps = range(own[0], own[-1] + 1, step) if own else range(0)
            sets.append(_PhaseSet(range(start, stop), taps))
        return _PhasedAxis(window, dilation, lags[-1] - unneeded, post, skipped, sets)

    def length(self, size: Size) -> Size:
        """Of each phase, for an input of this size."""
        return size + self.pre + self.post - (self.window - 1) * self.dilation

    def apart(self) -> "_PhasedAxis":
        """With a set for each phase."""
        sets = [_PhaseSet(range(n, n + 1), x.places) for x in self.sets for n in x.phases]
        return self._replace(sets=sets)


def _convolve_sets(
    edit: Edit,
    layer: layers.TransposedConvolution,
    weights: OutputSlot,
    taps: Array,
    phased: Sequence[_PhasedAxis],
    sets: Sequence[_PhaseSet],
) -> OutputSlot:
    """The convolution for one set of phases on each axis, with only the taps that they have.

    `weights` is [groups, channels, filters, taps]. What is done to constants here is folded.
    """
    (x, _, *bias), layout = layer.sources, layer.layout
    batch, _, sizes = layout.separate(x.described.shape)
    spatial_axes = edit.sizes(layout.separate(range(x.described.rank))[2])
    count = math.prod(len(each.phases) for each in sets)
    groups, group_channels, filters, _ = weights.described.shape
    channels, biases = groups * count * filters, []
    for vector in bias:
        grouped = reshape(edit, vector, [groups, 1, filters])
        repeated = edit.add(layers.Expand(), grouped, edit.sizes([groups, count, filters]))
        biases.append(reshape(edit, repeated, [channels]))
    if not all(each.places for each in sets):
        lengths = [p.length(n) for n, p in zip(sizes, phased, strict=True)]
        column = edit.constant(np.zeros((), x.described.dtype))
        if biases:
            column = reshape(edit, biases[0], layout.arrange(1, channels, [1] * len(sets)))
        return edit.add(
            layers.Expand(), column, edit.sizes(layout.arrange(batch, channels, lengths))
        )

    chosen = list(zip(phased, sets, strict=True))
    pre = [p.pre - each.places[0] * p.dilation for p, each in chosen]
    post = [p.post - (p.window - 1 - each.places[-1]) * p.dilation for p, each in chosen]
    # A convolution's own padding is a fixed number, and not negative.
    before = [min(size, 0) for size in pre]
    after = [size if isinstance(size, Traced) else min(size, 0) for size in post]
    if not all(same(size, 0) for size in (*before, *after)):
        zero = np.zeros((), x.described.dtype)
        x = edit.add(layers.Pad(), x, edit.sizes([*before, *after]), zero, spatial_axes)
    convolution = layers.Convolution(
        groups=layer.groups,
        dilation=tuple(p.dilation * each.places.step for p, each in chosen),
        pre_padding=tuple(max(size, 0) for size in pre),
        post_padding=tuple(0 if isinstance(size, Traced) else max(size, 0) for size in post),
        layout=layout,
    )
    phases, places = ([slice(r.start, r.stop, r.step) for r in x] for x in zip(*sets, strict=True))
    taps = taps[*phases, *places]
    weights = edit.add(layers.Gather(3), weights, taps.reshape(count, -1))
    weights = edit.add(layers.Transpose((0, 3, 2, 1, 4)), weights)
    weights = reshape(edit, weights, [channels, group_channels, *taps.shape[len(sets) :]])
    return edit.add(convolution, x, weights, *biases)


def _taps(axes: Sequence[WindowAxis], phased: Sequence[_PhasedAxis]) -> Array:
    """Each tap's number, in an array of [*phases, *places in the common window]."""
    shape = (*(axis.stride for axis in axes), *(axis.window for axis in phased))
    limits.current().check_tensor(shape, 8)
    taps = np.zeros(shape, np.int64)
    for number, tap in enumerate(np.ndindex(*(axis.window for axis in axes))):
        moves = [divmod(t * a.dilation, a.stride) for t, a in zip(tap, axes, strict=True)]
        place = [
            p.window - 1 - lag // p.dilation for (lag, _), p in zip(moves, phased, strict=True)
        ]
        taps[*(phase for _, phase in moves), *place] = number
    return taps


def _interleave(edit: Edit, x: OutputSlot, layout: Layout, strides: Sequence[int]) -> OutputSlot:
    """Move the phases, of channels split into [groups, *phases, filters], to the spatial axes."""
    rank, shape = len(strides), x.described.shape
    first = 1 if layout == Layout.NCHW else 1 + rank
    pixels = range(rank + 3, 2 * rank + 3) if layout == Layout.NCHW else range(1, first)
    channels = [first, first + rank + 1]
    chosen = [axis for n, pixel in enumerate(pixels) for axis in (pixel, first + 1 + n)]
    order = [0, *channels, *chosen] if layout == Layout.NCHW else [0, *chosen, *channels]
    enlarged = [shape[pixel] * stride for pixel, stride in zip(pixels, strides, strict=True)]
    merged = layout.arrange(shape[0], product(shape[axis] for axis in channels), enlarged)
    return reshape(edit, edit.add(layers.Transpose(tuple(order)), x), merged)


def _unfold(
    edit: Edit,
    x: OutputSlot,
    layout: Layout,
    lengths: Sequence[Size],
    strides: Sequence[int],
    filters: int,
) -> OutputSlot:
    """Read phases that were joined in place as the enlarged image."""
    rank, batch = x.described.rank, x.described.shape[0]
    enlarged = [length * stride for length, stride in zip(lengths, strides, strict=True)]
    if layout == Layout.NCHW:
        x = edit.add(layers.Transpose((0, *range(2, rank), 1)), x)
    x = reshape(edit, x, [batch, *enlarged, filters])
    if layout == Layout.NCHW:
        x = edit.add(layers.Transpose((0, rank - 1, *range(1, rank - 1))), x)
    return x
