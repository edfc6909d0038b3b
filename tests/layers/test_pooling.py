"""Pooling against a loop over its windows, and the check of the DLA's limits."""

import itertools
import math

import numpy as np
import pytest

import lamella
from lamella import ModelError, layers
from lamella.layers import Pooling, check_dla
from tests.support.building import assert_close, chain, named, normal, run
from tests.support.layers import check_layer

KINDS, MODES = list(layers.PoolingKind), list(layers.PaddingMode)


def windows(mode, size, window, stride, pre, post):
    """Along one axis, each window's positions on the input, and its length on the padded input."""
    if mode.startswith("same"):
        count = math.ceil(size / stride)
        total = max((count - 1) * stride + window - size, 0)
        pre = total // 2 if mode == "same_upper" else math.ceil(total / 2)
        post = total - pre
    else:
        rounded = math.ceil if mode.endswith("up") else math.floor
        count = rounded((size + pre + post - window) / stride) + 1
        count -= mode.startswith("caffe") and (count - 1) * stride >= size + pre
    return [
        (np.arange(max(start, 0), min(start + window, size)), min(window, size + post - start))
        for start in range(-pre, count * stride - pre, stride)
    ]


def pooled(layer, x):
    columns = (x.shape[2:], layer.window, layer.stride, layer.pre_padding, layer.post_padding)
    axes = [windows(layer.padding_mode, *row) for row in zip(*columns, strict=True)]
    y = np.empty((*x.shape[:2], *map(len, axes)))
    for place in np.ndindex(y.shape):
        taps, lengths = zip(
            *(axis[o] for axis, o in zip(axes, place[2:], strict=True)), strict=True
        )
        values = x[place[:2]][np.ix_(*taps)].astype(np.float64)
        divisor = values.size if layer.average_count_excludes_padding else math.prod(lengths)
        top, mean = values.max(initial=-np.inf), values.sum() / divisor if values.size else 0
        blend = (1 - layer.blend_factor) * top + layer.blend_factor * mean
        y[place] = {"max": top, "average": mean}.get(layer.kind, blend)
    return y


def cases(count):
    random = np.random.default_rng(0)
    combinations = itertools.product(MODES, (True, False), KINDS)
    for index, (mode, excludes, kind) in zip(range(count), itertools.cycle(combinations)):
        rank = (2, 2, 3, 2, 1)[index % 5]
        window, stride, pre, post = (
            tuple(random.integers(low, high, rank).tolist())
            for low, high in ((1, 4), (1, 4), (0, 3), (0, 3))
        )
        layer = Pooling(kind, window, 0.25, excludes, stride=stride, padding_mode=mode)
        layer.pre_padding, layer.post_padding = pre, post
        yield layer, normal(2, 3, *random.integers(3, 7, rank), seed=index)


def test_every_kind_mode_and_divisor():
    for layer, x in cases(72):
        expected = pooled(layer, x)
        assert_close(check_layer(layer, x, has_formula=True)[0], expected)
        layer.layout = "NHWC"
        assert_close(layer.run(np.moveaxis(x, 1, -1))[0], np.moveaxis(expected, 1, -1))


@pytest.mark.parametrize("step", [7, pytest.param(1, marks=pytest.mark.slow)])
def test_generated_kernels(step):
    for layer, x in list(cases(36))[::step]:
        assert_close(run(chain(x.shape, layer), x, backends=["cpu"]), pooled(layer, x))


def test_the_two_divisors_when_rounding_up():
    x = np.arange(1, 7, dtype=np.float32).reshape(1, 1, 6)
    layer = Pooling("average", 3, stride=2, padding_mode="explicit_round_up")
    layer.padding = 1
    assert layer.run(x)[0].ravel().tolist() == [1.5, 3, 5, 6]
    layer.average_count_excludes_padding = False
    assert layer.run(x)[0].ravel().tolist() == [1, 3, 5, 3]


def test_defaults_and_setting_attributes_after_adding():
    layer, x = Pooling("max", (2, 2)), normal(1, 2, 5, 5)
    network = chain(x.shape, layer)
    assert (layer.stride, layer.padding, layer.post_padding, layer.blend_factor) == (1, 0, 0, 0)
    assert layer.padding_mode == "explicit_round_down" and layer.average_count_excludes_padding
    before = lamella.compile(network, backends=["reference"])
    layer.kind, layer.blend_factor = "max_average_blend", 0.5
    layer.window, layer.stride, layer.padding = (3, 2), (2, 1), (1, 0)
    assert layer.pre_padding == layer.post_padding == (1, 0)
    layer.post_padding = (0, 1)
    assert layer.padding == (1, 0)
    assert_close(run(network, x), pooled(layer, x))
    assert before.run({"x": x})["y"].shape == (1, 2, 4, 4)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"kind": "mean"}, "choose from max"),
        ({"blend_factor": 1.5}, r"not in \[0, 1\]"),
        ({"blend_factor": None}, "must be a number"),
        ({"window": (2, 2, 2)}, "window must be 2 whole numbers"),
        ({"window": 9}, "does not fit"),
        ({"stride": 0}, "stride must be"),
        ({"padding": -1}, "pre_padding must be"),
    ],
)
def test_wrong_attributes_are_explained(change, message):
    with pytest.raises(ModelError, match=message):
        layer = Pooling("max_average_blend", 2)
        for name, value in change.items():
            setattr(layer, name, value)
        layer.run(normal(1, 1, 4, 4))


def test_other_kinds_ignore_the_blend_factor():
    assert Pooling("max", 2, blend_factor=7).run([[[1.0, 3.0]]])[0].item() == 3


def dla_faults(layer, shape=(1, 3, 32, 32), **options):
    return check_dla(chain(shape, named("pool", layer)), **options).get("pool", [])


def test_a_layer_at_every_limit_of_the_dla_passes():
    layer = Pooling("average", (8, 1), stride=(1, 16), pre_padding=(7, 0), post_padding=7)
    for shape in ((4096, 1, 8, 8), (1, 8192, 8, 8), (1, 1, 8192, 8192)):
        assert check_dla(chain(shape, layer.clone())) == {}
    assert dla_faults(Pooling("max", 2), ("n", 3, 4, 4), shapes={"x": (1, 3, 4, 4)}) == []
    assert dla_faults(Pooling("max", 3, pre_padding=9, padding_mode="same_upper")) == []


@pytest.mark.parametrize(
    ("layer", "options", "reason"),
    [
        (Pooling("max_average_blend", 2), {}, "only max and average"),
        (Pooling("max", (2, 9)), {}, "window is (2, 9), but must lie in [1, 8]"),
        (Pooling("max", 2, stride=17), {}, "stride is 17"),
        (Pooling("max", 2, dilation=2), {}, "dilation is 2"),
        (Pooling("max", 2, pre_padding=(8, 0)), {}, "pre_padding is (8, 0)"),
        (Pooling("max", 2, post_padding=8), {}, "post_padding is 8"),
        (Pooling("max", 2), {"shape": (1, 1, 4, 4, 4)}, "over 3 axes"),
        (Pooling("max", 2), {"shape": (4097, 1, 4, 4)}, "at most 4096"),
        (Pooling("max", 2), {"shape": (1, 1, 4, 8193)}, "at most 8192"),
        (Pooling("max", 2), {"shape": ("n", 1, 4, 4)}, "not fixed"),
        (Pooling("max", 8), {"shape": (1, 1, 4, 4)}, "not valid"),
        (Pooling("average", 2), {"xavier": True}, "Xavier"),
    ],
)
def test_each_limit_of_the_dla_is_reported(layer, options, reason):
    (found,) = dla_faults(layer, **options)
    assert reason in found


@pytest.mark.parametrize(("scale", "faults"), [(0.5, 0), (0.25, 1)])
def test_the_dla_needs_equal_ranges_in_8_bits(scale, faults):
    steps = (
        (layers.Dequantize(), np.float32(0.5)),
        Pooling("max", 2),
        (layers.Quantize(), np.float32(scale), np.int8(0)),
    )
    assert len(check_dla(chain((1, 1, 4, 4), *steps, dtype="int8"))) == faults
