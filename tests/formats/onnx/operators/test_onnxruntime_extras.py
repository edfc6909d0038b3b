import numpy as np
import pytest
from onnx import helper

from tests.support.agreement import assert_agrees
from tests.support.onnx_graph import Graph

MICROSOFT = {"domain": "com.microsoft"}
FACTORS = {"alpha": 0.5, "beta": 3.0}


def integers(g, *shape):
    return g.input(value=g.random.integers(-9999, 9999, shape, np.int16))


def activations(g):
    x = g.input(2, 3, 4, 5)
    return [
        *(g.node(name, x, **FACTORS) for name in ("Affine", "ScaledTanh", "ParametricSoftplus")),
        g.Scale(x, scale=2.5),
        g.ImageScaler(x, scale=0.5, bias=[1.0, -2.0, 3.0]),
        g.FusedGemm(
            g.input(2, 3),
            g.weights(3, 4),
            activation="ParametricSoftplus",
            **{f"activation_{name}": value for name, value in FACTORS.items()},
            **MICROSOFT,
        ),
    ]


def movements(g):
    x = g.input(2, 3, 6, 7)
    return [
        g.Crop(x, border=[1, 2, 0, 1]),
        g.Crop(x, border=[1, 2, 0, 0], scale=[2, 4]),
        g.DynamicSlice(x, [1, -3], [3, 99], [1, 3]),
        g.MemcpyToHost(x),
        g.ExpandDims(x, np.int32(-2), **MICROSOFT),
        g.GatherND(x, np.int32([[1, 2], [0, 1]]), **MICROSOFT),
        g.Trilu(x, np.int64(1), upper=0, **MICROSOFT),
        g.Pad(x, [[0, 0, 1, 2, 0, 1, 0, -1]], np.float32([3]), **MICROSOFT),
        g.Pad(x, [0, 0, 1, 2, 0, 0, 0, 1], mode="reflect", **MICROSOFT),
        g.UnfoldTensor(x, size=3, **MICROSOFT),
        g.UnfoldTensor(x, size=3, dim=2, step=2, **MICROSOFT),
        *g.Unique(g.input(value=np.float32([2, 1, 1, 3, 4, 3])), outputs=3, **MICROSOFT),
        g.CropAndResize(
            x,
            g.input(value=np.float32([[0.1, 0.2, 0.9, 0.7], [0.8, -0.2, 0.3, 1.1]])),
            *(np.int32([1, 0]), np.int32([3, 4])),
            extrapolation_value=9.0,
            **MICROSOFT,
        ),
        g.Range(np.int32(2), np.int32(6), **MICROSOFT),
    ]


def products(g):
    a, b = g.input(4, 3), g.weights(5, 3)
    return [
        *(g.CDist(a, b, metric=metric, **MICROSOFT) for metric in ("sqeuclidean", "euclidean")),
        g.Inverse(g.input(2, 3, 4, 4) + 6 * np.eye(4, dtype=np.float32)[::-1], **MICROSOFT),
        g.Inverse(g.input(value=np.float32([[0, 2, 0], [0, 0, 3], [4, 0, 0]])), **MICROSOFT),
        g.MatMulInteger16(integers(g, 2, 3), integers(g, 3, 4), **MICROSOFT),
    ]


@pytest.mark.parametrize("make", [activations, movements, products])
def test_agrees_with_onnxruntime(make):
    g = Graph(9)
    model = g.proto(*make(g))
    model.opset_import.append(helper.make_opsetid("com.microsoft", 1))
    assert_agrees(model.SerializeToString(), g.feed)
