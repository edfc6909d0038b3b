import numpy as np
import pytest

from lamella import LamellaError
from tests.support.agreement import assert_agrees, assert_same, results
from tests.support.onnx_graph import Graph

CASES = {
    "real": (17, lambda g: g.DFT(g.input(2, 6, 3, 1))),
    "default axis": (20, lambda g: g.DFT(g.input(2, 6, 3, 2))),
    "inverse, cut": (20, lambda g: g.DFT(g.input(2, 6, 3, 2), 4, 1, inverse=1)),
    "one side, padded": (17, lambda g: g.DFT(g.input(2, 3, 6, 1), 9, axis=2, onesided=1)),
    "frames": (17, lambda g: g.STFT(g.input(2, 37, 1), 5, None, 8)),
    "windowed": (17, lambda g: g.STFT(g.input(2, 37, 1), np.int32(4), g.input(16), onesided=0)),
    "as torch exports": (17, lambda g: g.STFT(g.input(2, 37), 4, g.HannWindow(8), 8)),
    "symmetric window": (17, lambda g: g.BlackmanWindow(g.input(value=9), periodic=0)),
    "hamming": (17, lambda g: g.HammingWindow(g.input(value=np.int32(6)))),
    "mels": (17, lambda g: g.MelWeightMatrix(g.input(value=40), 400, 16000, 20.0, 7600.0)),
    "determinant": (17, lambda g: g.Det(g.input(2, 3, 3))),
}


@pytest.mark.parametrize("case", CASES)
def test_agrees(case):
    opset, build = CASES[case]
    g = Graph(opset)
    assert_agrees(g.model(build(g)), g.feed, tolerance=1e-4)


@pytest.mark.parametrize(("size", "length"), [(8, None), (7, 7)])
def test_a_one_sided_transform_inverts(size, length):
    g = Graph(20)
    back = g.DFT(g.DFT(g.input(2, size, 1), onesided=1), length, onesided=1, inverse=1)
    assert_same(results(g.model(back), g.feed), [g.feed["x0"]], 1e-5)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda g: g.DFT(g.input(1, 4, 3)), "last axis must have the size 1 or 2"),
        (lambda g: g.DFT(g.input(1, 4, 2), onesided=1), "last axis must have the size 1:"),
        (lambda g: g.DFT(g.input(1, 4, 2), axis=-1), "real and imaginary"),
        (lambda g: g.DFT(g.input(1, 4, 2), 0), "must be positive"),
        (lambda g: g.STFT(g.input(1, 20, 1), 2, g.input(4), 5), "STFT"),
        (lambda g: g.MelWeightMatrix(g.input(value=4), 8, 0, 0.0, 1.0), "sample rate"),
        (lambda g: g.Det(g.input(2, 3)), "square"),
    ],
)
def test_misfits(build, message):
    g = Graph()
    with pytest.raises(LamellaError, match=message):
        results(g.model(build(g)), g.feed)
