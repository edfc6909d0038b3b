"""MediaPipe's pooling, SVDF, QUANTIZE to int32 and spectra, on native kernels."""

import struct

import numpy as np
import pytest

import lamella
from tests.support.agreement import assert_same, results
from tests.support.single_node import normal
from tests.support.tflite_models import Model, assert_agrees, litert, options

CPU = {"backends": ["cpu"]}


def pool_options(same, stride, window):
    return struct.pack("<10i", 2 - same, *stride[::-1], *window[::-1], 0, 0, 0, 0, 0)


@pytest.mark.parametrize("window", [(2, 2), (3, 2)])
def test_unpooling_puts_maxima_back(window):
    model, settings, small = Model(), pool_options(True, window, window), (2, 6 // window[0], 4, 5)
    outputs = [model.tensor(small), model.tensor(small)]
    y, positions = model.add(
        "MaxPoolingWithArgmax2D", [model.input((2, 6, 8, 5))], outputs, settings
    )
    y = model.add("ABS", [y], model.tensor(small))
    settings = pool_options(False, window, window)
    y = model.add("MaxUnpooling2D", [y, positions], model.tensor((2, 6, 8, 5)), settings)
    assert_agrees(model.finish(y), [normal(2, 6, 8, 5)], delegates=True, **CPU)


@pytest.mark.parametrize(("same", "stride"), [(True, (2, 1)), (False, (2, 2)), (True, (4, 3))])
def test_positions_count_within_the_window_and_the_first_wins(same, stride):
    """LiteRT's delegate keeps positions in a form of its own, so NumPy is the oracle."""
    model, x = Model(), normal(1, 7, 5, 3).round()
    outputs, settings = [model.tensor(), model.tensor()], pool_options(same, stride, (3, 2))
    model.add("MaxPoolingWithArgmax2D", [model.input((1, None, None, 3))], outputs, settings)
    totals = np.maximum(np.subtract((3, 2), stride) + np.mod((-7, -5), stride), 0) * same
    pads = [(0, 0), *((n // 2, n - n // 2) for n in totals), (0, 0)]
    padded = np.pad(x, pads, constant_values=-np.inf)
    windows = np.lib.stride_tricks.sliding_window_view(padded, (3, 2), (1, 2))
    taps = windows.reshape(*windows.shape[:4], 6)[:, :: stride[0], :: stride[1]]
    expected = [taps.max(-1), (taps.argmax(-1) + 0.1).astype(np.float32)]
    assert_same(results(model.finish(*outputs), {"t2": x}, **CPU), expected)


def quantized(model, values, dtype, label=None):
    scale = np.abs(values).max() / np.iinfo(dtype).max
    return model.constant((values / scale).round().astype(dtype), dtype=label, scale=scale), scale


@pytest.mark.parametrize(
    ("stored", "rank", "bias"),
    [(None, 1, False), (None, 3, True), ("int8", 2, True), ("uint8", 2, True)],
)
def test_svdf(stored, rank, bias):
    model, weights = Model(), [normal(12, 7) / 3, normal(12, 5) / 3]
    if stored:
        weights = [quantized(model, x, np.int8, stored)[0] for x in weights]
    state = model.tensor((3, 60), isVariable=True)
    inputs = [model.input((3, 7)), *weights, normal(12 // rank) if bias else -1, state]
    settings = options("SVDF", rank=rank, fusedActivationFunction=int(bias))
    y = model.add("SVDF", inputs, model.tensor((3, 12 // rank)), settings)
    # With quantised weights, LiteRT rounds the input to 8 bits too.
    assert_agrees(model.finish(y), [normal(3, 7)], tolerance=1e-2 if stored else 1e-5, **CPU)


def test_integer_svdf():
    model = Model()
    features, _ = quantized(model, normal(12, 7) / 3, np.int8)
    times, scale = quantized(model, normal(12, 5) * 200, np.int16)
    state = model.tensor((3, 60), "int16", 1 / 64, isVariable=True)
    bias = model.constant((normal(6) * 100 * 64 / scale).astype(np.int32), scale=scale / 64)
    inputs = [model.input((3, 7), "int8", 1 / 32, -5), features, times, bias, state]
    settings = options("SVDF", rank=2, fusedActivationFunction=1)
    y = model.add("SVDF", inputs, model.tensor((3, 6), "int8", 8.0, 3), settings)
    assert_agrees(model.finish(y), [(normal(3, 7) * 40).astype(np.int8)], steps=1, **CPU)


@pytest.mark.parametrize(("scale", "zero"), [(1.49e-7, 0), (1 / 512, -7), (0.37, 5)])
def test_quantize_to_int32(scale, zero):
    model, x = Model(), np.int16([0, 1, -1, 3, -3, 77, 12345, 32767, -32768])
    y = model.tensor(x.shape, "int32", scale, zero)
    content = model.finish(model.add("QUANTIZE", [model.input(x.shape, "int16", 1 / 1024)], y))
    (found,), (expected,) = results(content, {"t1": x}, **CPU), litert(content, [x])
    assert found.dtype == np.int32
    assert np.abs(found - expected).max() <= (0 if scale == 1 / 512 else 1)


def test_quantize_to_int32_saturates():
    model = Model()
    y = model.add("QUANTIZE", [model.input((3,))], model.tensor((3,), "int32", 2.0**-20))
    found = lamella.compile(model.finish(y)).run({"t0": np.float32([1e9, -1e9, 1])})["t1"]
    assert found.tolist() == [2**31 - 1, -(2**31), 2**20]


@pytest.mark.parametrize("lengths", [(1, 32), (4, 8)])
def test_spectra(lengths):
    """The transform pads or crops each of its axes."""
    model, shape = Model(), (2, lengths[0], lengths[1] // 2 + 1)
    given = [model.input((2, 3, 20)), np.int32(lengths)]
    spectrum = model.add("RFFT2D", given, model.tensor(shape, "complex64"))
    filtered = [spectrum, (normal(shape[2], 2) @ [1, 1j]).astype("complex64")]
    y = model.add("MUL", filtered, model.tensor(shape, "complex64"), options("Mul"))
    y = model.add(
        "RESHAPE", [y, np.int32([2, -1])], model.tensor((2, shape[1] * shape[2]), "complex64")
    )
    parts = [model.add(name, [y], model.tensor()) for name in ("REAL", "IMAG", "COMPLEX_ABS")]
    content, x = model.finish(spectrum, *parts), normal(2, 3, 20)
    found = lamella.compile(content, **CPU).run({"t0": x}).values()
    for actual, expected in zip(found, litert(content, [x]), strict=True):
        np.testing.assert_allclose(actual, expected, atol=1e-4, strict=True)
