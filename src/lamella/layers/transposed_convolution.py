"""The adjoint of convolution, which enlarges its input."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from lamella.graph import Array, Shape, TensorDescription
from lamella.layers.convolution import Filtering
from lamella.layers.rules import require, require_groups, working_type
from lamella.layers.window import Layout, PaddingMode, PerAxis, WindowAxis, per_axis
from lamella.sizes import Size, maximum, minimum, product


@dataclass(eq=False, kw_only=True)
class TransposedConvolution(Filtering):
    """Inputs: data, weights [channels, filters / groups, *window] and, optionally, a bias.

    Padding is cut from the output, and `output_padding` lengthens its end. The "same" modes make
    the output `stride` times the input. `output_shape` gives its spatial sizes outright. Then the
    padding follows, with an odd element at the end for "same_upper" and otherwise at the start.
    """

    output_padding: PerAxis = 0
    output_shape: Sequence[int] | None = None

    def channels_and_filters(self, first: int, second: int) -> tuple[int, int]:
        require_groups(self.groups, first, "channels")
        return first, second * int(self.groups)

    def geometry(self, shape: Shape, window: PerAxis) -> list[WindowAxis]:
        """Here tap `t` of input `i` adds to output `i * stride - pre + t * dilation`.

        `post` is negative where the output goes on past the last tap.
        """
        spatial = self.layout.separate(shape)[2]
        rank, mode = len(spatial), self.padding_mode
        wanted: Sequence[int | None] = (None,) * rank
        if self.output_shape is not None:
            # Some exporters list the batch and the channels too.
            whole = np.shape(self.output_shape) == (rank + 2,)
            given = self.layout.separate(self.output_shape)[2] if whole else self.output_shape
            wanted = per_axis(given, rank, "output_shape", least=1)

        def place(
            size: Size,
            window: int,
            stride: int,
            dilation: int,
            pre: Size,
            post: int,
            extra: int,
            output: "Size | None",
        ) -> WindowAxis:
            full = (size - 1) * stride + (window - 1) * dilation + 1
            if output is None and mode not in (PaddingMode.SAME_UPPER, PaddingMode.SAME_LOWER):
                output = full + extra - pre - post
                require(
                    output >= minimum(size, 1),
                    f"padding of {pre} and {post} leaves nothing of an output of {full + extra}",
                )
            else:
                output = size * stride if output is None else output
                total = maximum(full + extra - output, 0)
                pre = total // 2 if mode == PaddingMode.SAME_UPPER else total - total // 2
            return WindowAxis(size, window, stride, dilation, pre, full - pre - output, output)

        columns = (
            per_axis(window, rank, "window", least=1),
            per_axis(self.stride, rank, "stride", least=1),
            per_axis(self.dilation, rank, "dilation", least=1),
            per_axis(self.pre_padding, rank, "pre_padding", least=0),
            per_axis(self.post_padding, rank, "post_padding", least=0),
            per_axis(self.output_padding, rank, "output_padding", least=0),
        )
        return [place(*row) for row in zip(spatial, *columns, wanted, strict=True)]

    def forward(self, inputs: Sequence[Array]) -> list[Array]:
        x, weights, *bias = (a.astype(working_type(a.dtype), copy=False) for a in inputs)
        channels, per_group, *window = weights.shape
        axes = self.geometry(x.shape, window)
        x = np.moveaxis(x, 1, -1) if self.layout == Layout.NCHW else x
        depth, filters = channels // self.groups, per_group * self.groups
        rows = x.reshape(int(product(x.shape[:-1])), self.groups, depth).swapaxes(0, 1)
        lengths = [int(a.pre + a.output + maximum(a.post, 0)) for a in axes]
        sums = np.zeros((len(x), *lengths, filters), x.dtype)
        for tap in np.ndindex(*window):
            matrices = weights[:, :, *tap].reshape(self.groups, depth, per_group)
            products = (rows @ np.ascontiguousarray(matrices)).swapaxes(0, 1)
            writes = (
                slice(t * a.dilation, t * a.dilation + a.size * a.stride, a.stride)
                for t, a in zip(tap, axes, strict=True)
            )
            sums[:, *writes] += products.reshape(*x.shape[:-1], filters)
        y = sums[:, *(slice(a.pre, a.pre + a.output) for a in axes)]
        y = y + bias[0] if bias else y
        return [self.from_channels_last(y).astype(inputs[0].dtype, copy=False)]

    def operations(
        self, inputs: Sequence[TensorDescription], outputs: Sequence[TensorDescription]
    ) -> Size:
        return 2 * product(inputs[0].shape) * product(inputs[1].shape[1:])
