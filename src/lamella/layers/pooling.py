"""Max, average and blended pooling."""

import functools
from collections.abc import Sequence
from enum import StrEnum, auto

import numpy as np

from lamella import formula as f
from lamella.formula.expression import INDEX, Expression, Tensor
from lamella.formula.functions import reduce
from lamella.formula.operations import identity
from lamella.graph import Array, Descriptions, TensorDescription
from lamella.layers.rules import common_type, require, widened
from lamella.layers.window import Layout, PerAxis, WindowAxis, Windowed
from lamella.sizes import Size, product


class PoolingKind(StrEnum):
    MAX = auto()
    AVERAGE = auto()
    MAX_AVERAGE_BLEND = auto()


class Pooling(Windowed):
    """The maximum or the average of each window, or a blend with `blend_factor` of the average.

    An average divides by the taps that fall on the input or, if `average_count_excludes_padding`
    is off, on the input and its padding. Taps that rounding up pushes past the padding never
    count, and a window with no taps to count averages to zero.
    """

    kind: PoolingKind
    window: PerAxis
    blend_factor: float = 0.0
    average_count_excludes_padding: bool = True

    def describe(self, inputs: Descriptions) -> list[TensorDescription]:
        dtype = common_type(inputs, "fi" if self.kind == PoolingKind.MAX else "f")
        if self.kind == PoolingKind.MAX_AVERAGE_BLEND:
            blend = self.blend_factor
            valid = isinstance(blend, int | float | np.number) and 0 <= blend <= 1
            require(valid, f"blend_factor {blend!r} is not in [0, 1]")
        spatial = [axis.output for axis in self.geometry(inputs[0].shape, self.window)]
        batch, channels, _ = self.layout.separate(inputs[0].shape)
        return [TensorDescription(self.layout.arrange(batch, channels, spatial), dtype)]

    def counted(self, axis: WindowAxis) -> tuple[Size, Size]:
        """The range of input positions along an axis whose taps an average counts."""
        if self.average_count_excludes_padding:
            return 0, axis.size
        return -axis.pre, axis.size + axis.post

    @property
    def average_share(self) -> float:
        shares = {PoolingKind.MAX: 0.0, PoolingKind.AVERAGE: 1.0}
        return shares[self.kind] if self.kind in shares else float(self.blend_factor)

    def forward(self, inputs: Sequence[Array]) -> list[Array]:
        x = widened(inputs[0])
        axes, share = self.geometry(x.shape, self.window), self.average_share
        parts = []
        if share < 1:
            top = functools.reduce(np.maximum, self.taps(x, axes, identity("maximum", x.dtype)))
            parts.append(top * (1 - share) if share else top)
        if share > 0:
            counts = functools.reduce(np.multiply.outer, map(self._counts, axes))
            total = functools.reduce(np.add, self.taps(x, axes, 0))
            parts.append(total / np.maximum(counts, 1)[..., None].astype(x.dtype) * share)
        y = functools.reduce(np.add, parts)
        return [self.from_channels_last(y).astype(inputs[0].dtype, copy=False)]

    def _counts(self, axis: WindowAxis) -> Array:
        starts = np.arange(int(axis.output)) * axis.stride - int(axis.pre)
        places = starts[:, None] + np.arange(axis.window) * axis.dilation
        low, high = map(int, self.counted(axis))
        counts: Array = ((places >= low) & (places < high)).sum(axis=1)
        return counts

    def formula(self, inputs: Sequence[Tensor], described: Descriptions) -> list[Tensor] | None:
        (x,), (output,) = inputs, self.describe(described)
        axes, share = self.geometry(x.shape, self.window), self.average_share
        if any(axis.size == 0 for axis in axes):
            empty = f.cast(identity("maximum", x.dtype) if share < 1 else 0, x.dtype)
            return [Tensor(output.shape, output.dtype, lambda indices: empty)]

        def element(indices: tuple[Expression, ...]) -> Expression:
            batch, channel, pixel = self.layout.separate(indices)

            def places(tap: tuple[Expression, ...]) -> list[tuple[Expression, WindowAxis]]:
                triples = zip(pixel, tap, axes, strict=True)
                return [(o * a.stride - a.pre + t * a.dilation, a) for o, t, a in triples]

            def read(tap: tuple[Expression, ...], fill: float) -> Expression:
                clamped = [f.clip(place, 0, axis.size - 1) for place, axis in places(tap)]
                inside = _within([(place, 0, axis.size) for place, axis in places(tap)])
                return f.where(inside, x[self.layout.arrange(batch, channel, clamped)], fill)

            def count(tap: tuple[Expression, ...]) -> Expression:
                return f.cast(_within([(p, *self.counted(a)) for p, a in places(tap)]), x.dtype)

            window = [axis.window for axis in axes]
            top = reduce("maximum", window, lambda tap: read(tap, identity("maximum", x.dtype)))
            if share == 0:
                return top
            total = reduce("add", window, lambda tap: read(tap, 0))
            average = total / f.maximum(reduce("add", window, count), 1)
            return average if share == 1 else top * (1 - share) + average * share

        return [Tensor(output.shape, output.dtype, element)]

    def operations(self, inputs: Descriptions, outputs: Descriptions) -> Size:
        taps = product(axis.window for axis in self.geometry(inputs[0].shape, self.window))
        return product(outputs[0].shape) * taps


class PoolingIndices(Windowed):
    """Where each window's first maximum is, as a position in the flattened NCHW input.

    With `column_major`, the spatial axes count in reverse order. A window that is all padding
    gives -1.
    """

    window: PerAxis
    column_major: bool = False

    def describe(self, inputs: Descriptions) -> list[TensorDescription]:
        common_type(inputs, "fi")
        require(self.layout == Layout.NCHW, "the layout must be NCHW")
        spatial = [axis.output for axis in self.geometry(inputs[0].shape, self.window)]
        return [TensorDescription((*inputs[0].shape[:2], *spatial), INDEX)]

    def forward(self, inputs: Sequence[Array]) -> list[Array]:
        x = widened(inputs[0])
        axes, step = self.geometry(x.shape, self.window), -1 if self.column_major else 1
        places = np.arange(x.size, dtype=INDEX).reshape(x.shape[:2] + x.shape[2:][::step])
        places = places.transpose(0, 1, *range(2, x.ndim)[::step])
        taps = zip(self.taps(x, axes, 0), self.taps(places, axes, -1), strict=True)
        best, found = next(taps)
        for value, place in taps:
            wins = (place >= 0) & ((found < 0) | (~(value <= best) & (best == best)))
            best, found = np.where(wins, value, best), np.where(wins, place, found)
        return [self.from_channels_last(found)]


def _within(ranges: Sequence[tuple[Expression, Size, Size]]) -> Expression:
    tests = ((place >= low) & (place < high) for place, low, high in ranges)
    return functools.reduce(Expression.__and__, tests)
