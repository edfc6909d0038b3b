"""Pooling's kinds and padding modes, against one plain loop over the windows."""

import math

import numpy as np
import pytest

import lamella
from lamella import layers

WINDOW, STRIDE, PRE, POST = (3, 2), (2, 3), (1, 1), (2, 0)


def geometry(mode, size, span, stride, pre, post):
    """The padding and the number of windows along one axis."""
    if mode.startswith("same"):
        count = math.ceil(size / stride)
        total = max((count - 1) * stride + span - size, 0)
        pre = total // 2 if mode == "same_upper" else total - total // 2
        return pre, total - pre, count
    rounded = math.ceil if mode.endswith("up") else math.floor
    count = rounded((size + pre + post - span) / stride) + 1
    return pre, post, count - (mode.startswith("caffe") and (count - 1) * stride >= size + pre)


def pooled(x, share, mode, excludes, dilation):
    axes = []
    for size, window, stride, pre, post in zip(x.shape[2:], WINDOW, STRIDE, PRE, POST, strict=True):
        pre, post, count = geometry(mode, size, (window - 1) * dilation + 1, stride, pre, post)
        taps = np.arange(count)[:, None] * stride - pre + np.arange(window) * dilation
        axes.append([(t[(t >= 0) & (t < size)], (t < size + post).sum()) for t in taps])
    y = np.empty((*x.shape[:2], *map(len, axes)), np.float32)
    for i, j in np.ndindex(y.shape[2:]):
        (rows, height), (columns, width) = axes[0][i], axes[1][j]
        window = x[:, :, rows][..., columns]
        count = len(rows) * len(columns) if excludes else height * width
        y[..., i, j] = (1 - share) * window.max((2, 3)) + share * window.sum((2, 3)) / count
    return y


@pytest.mark.parametrize(
    ("kind", "mode", "excludes", "dilation", "layout"),
    [
        ("max", "explicit_round_down", True, 1, "NCHW"),
        ("max", "same_lower", True, 2, "NHWC"),
        ("average", "same_upper", False, 1, "NCHW"),
        ("average", "caffe_round_up", False, 1, "NHWC"),
        ("average", "caffe_round_down", True, 2, "NCHW"),
        ("max_average_blend", "explicit_round_up", True, 1, "NCHW"),
    ],
)
def test_pooling(backend, kind, mode, excludes, dilation, layout):
    network, order = lamella.Network(), (0, 1, 2, 3) if layout == "NCHW" else (0, 2, 3, 1)
    x = network.add_input("x", [(2, 5, "height", 9)[axis] for axis in order])
    placing = {"stride": STRIDE, "pre_padding": PRE, "post_padding": POST, "dilation": dilation}
    layer = layers.Pooling(
        kind, WINDOW, 0.25, excludes, padding_mode=mode, layout=layout, **placing
    )
    network.add_output("y", network.add(layer, x))
    share = {"max": 0, "average": 1}.get(kind, 0.25)
    random = np.random.default_rng(0)
    # Below zero, so that padding which was read as zero would win a maximum.
    images = [random.standard_normal((2, 5, height, 9), np.float32) - 2 for height in (8, 12)]

    def oracle(feed):
        image = feed["x"].transpose(np.argsort(order))
        return [pooled(image, share, mode, excludes, dilation).transpose(order)]

    backend.check(network, [{"x": image.transpose(order)} for image in images], oracle)
