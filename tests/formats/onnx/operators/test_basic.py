"""The basic operators against onnxruntime, where ONNX's node tests do not look: at old opsets,
with constant parameters, and with open sizes."""

import numpy as np
import onnxruntime
import pytest

import lamella
from lamella.graph import evaluate
from tests.support.layers import assert_same
from tests.support.onnx_graph import Graph

ENDLESS = 2**63 - 1
F = np.float32

# The opset, and a graph of x, whose shape is [2, 4, 6, 6] with the first and the last size open.
CASES = [
    (7, lambda g, x: g.Clip(x, min=-0.5)),
    (11, lambda g, x: g.Clip(x, None, F(0.5))),
    (11, lambda g, x: g.Clip(x, F(1), F(-1))),
    (12, lambda g, x: g.Clip(g.Cast(x * 4, to=7), -1, 2)),
    (13, lambda g, x: g.Clip(x, g.ReduceMean(x, keepdims=0), F(1))),
    (7, lambda g, x: g.Slice(x, starts=[1, -3], ends=[ENDLESS, -1], axes=[1, 3])),
    (9, lambda g, x: g.Slice(x, starts=[0, 1], ends=[1, 99])),
    (10, lambda g, x: g.Slice(x, [-1, 0], [-ENDLESS, 4], None, [-1, 3])),
    (13, lambda g, x: g.Slice(x, [-99], [-ENDLESS], [3], [-2])),
    (7, lambda g, x: g.Pad(x, pads=[0, 1, 2, -1, 0, 0, -2, 3], value=1.5)),
    (10, lambda g, x: g.Pad(x, pads=[0, 0, 2, -1, 0, 0, 1, 3], mode="reflect")),
    (11, lambda g, x: g.Pad(x, [0, 0, -2, 1, 0, 0, 3, 0], mode="edge")),
    (18, lambda g, x: g.Pad(x, [1, 2], None, [-1])),
    (19, lambda g, x: g.Pad(x, [0, 0, 2, 1, 0, 0, 3, 0], mode="wrap")),
    (7, lambda g, x: g.Split(x, axis=1, split=[1, 3], outputs=2)),
    (11, lambda g, x: g.Split(x, axis=-2, outputs=3)),
    (18, lambda g, x: g.Split(x, axis=2, num_outputs=2, outputs=2)),
    (7, lambda g, x: g.Squeeze(g.Unsqueeze(x, axes=[5, 0]), axes=[0])),
    (11, lambda g, x: g.Squeeze(g.Unsqueeze(x, axes=[-1, 1]))),
    (7, lambda g, x: g.Reshape(x, [0, -1, 2])),
    (11, lambda g, x: g.Flatten(x, axis=-1)),
    (7, lambda g, x: g.TopK(x, k=2, axis=1, outputs=2)),
    (11, lambda g, x: g.TopK(g.Round(x), [3], largest=0, outputs=2)),
    (11, lambda g, x: g.TopK(g.Round(x), [3], axis=2, outputs=2)),
    (7, lambda g, x: g.Dropout(x, ratio=0.3)),
    (12, lambda g, x: g.Dropout(x, F(0.3), np.False_, outputs=2)),
    (11, lambda g, x: g.Hardmax(x)),
    (13, lambda g, x: g.Hardmax(x, axis=1)),
    (7, lambda g, x: g.ReduceSum(x, axes=[1, 3], keepdims=0)),
    (13, lambda g, x: g.ReduceSum(x, np.int64([]))),
    (13, lambda g, x: g.ReduceSum(x, np.int64([]), noop_with_empty_axes=1)),
    (11, lambda g, x: g.ReduceLogSumExp(x * 200, axes=[-1], keepdims=0)),
    (11, lambda g, x: g.ReduceL2(g.Cast(x * 9, to=6), axes=[1])),
    (13, lambda g, x: g.ReduceMean(g.Cast(x * 9, to=6), axes=[2])),
    (7, lambda g, x: g.ArgMin(x, axis=3, keepdims=0)),
    (11, lambda g, x: g.CumSum(x, np.int32(-1), exclusive=1, reverse=1)),
    (9, lambda g, x: g.OneHot(g.ArgMax(x, axis=1), [4], F([-1, 2]), axis=1)),
    (9, lambda g, x: g.Scatter(x, g.ArgMax(x, axis=1), g.ReduceMin(x, axes=[1]), axis=1)),
    (7, lambda g, x: g.Gemm(x.reshape(-1, 4), g.weights(5, 4), g.weights(5), transB=1)),
    (9, lambda g, x: g.Gemm(x.reshape(4, -1), g.weights(4, 5), g.weights(1), transA=1, beta=0.5)),
    (7, lambda g, x: g.Conv(x, g.weights(6, 2, 3, 2), group=2, auto_pad="SAME_LOWER")),
    (11, lambda g, x: g.Conv(x, g.weights(3, 4, 2, 2), g.weights(3), pads=[0, 1, 2, 0])),
    (8, lambda g, x: g.MaxPool(x, kernel_shape=[3, 2], pads=[1, 0, 1, 1], outputs=2)),
    (10, lambda g, x: g.MaxPool(x, kernel_shape=[2, 3], storage_order=1, outputs=2)),
    (10, lambda g, x: g.AveragePool(x, kernel_shape=[3, 3], strides=[2, 2], ceil_mode=1)),
    (18, lambda g, x: g.LpPool(x, kernel_shape=[3, 3], strides=[2, 2], ceil_mode=1, p=3)),
    (7, lambda g, x: g.GlobalLpPool(x, p=3)),
    (7, lambda g, x: g.GlobalMaxPool(x.reshape(0, 0, -1))),
    (7, lambda g, x: g.PRelu(x, g.weights(4, 1, 1))),
    (7, lambda g, x: g.DepthToSpace(x, blocksize=2)),
    (7, lambda g, x: g.SpaceToDepth(x, blocksize=2)),
    (7, lambda g, x: g.Tile(x, [1, 2, 1, 3])),
    (12, lambda g, x: g.Pow(g.Cast(g.Abs(x) * 9, to=7), F(0.5))),
    (14, lambda g, x: g.Trilu(x, -1, upper=0)),
    (
        10,
        lambda g, x: g.ReverseSequence(
            x, g.Expand([3], g.Slice(g.Shape(x), [0], [1])), time_axis=1, batch_axis=0
        ),
    ),
    (18, lambda g, x: g.CenterCropPad(x, [7, 3], axes=[1, -1])),
    (9, lambda g, x: g.Cast(g.Cast(g.Cast(x * 99, to=6), to=8), to=1)),
    (11, lambda g, x: g.Range(1, g.Size(x), 5)),
    (9, lambda g, x: g.ConstantOfShape(g.Shape(x))),
]


def check(g, outputs, feeds):
    model = g.model(*outputs) if isinstance(outputs, list) else g.model(outputs)
    oracle, network = onnxruntime.InferenceSession(model), lamella.load(model)
    engine = lamella.compile(model, backends=["reference"])
    for feed in feeds:
        expected = oracle.run(None, feed)
        for results in (evaluate(network, list(feed.values())), engine.run(feed).values()):
            for actual, wanted in zip(results, expected, strict=True):
                assert_same(actual, wanted)


@pytest.mark.parametrize(("opset", "build"), CASES)
def test_against_onnxruntime(opset, build):
    g = Graph(opset)
    outputs = build(g, g.input(("n", 2), 4, 6, ("w", 6)))
    check(g, outputs, [g.feed, {"x0": g.random.standard_normal((3, 4, 6, 8), F)}])


@pytest.mark.parametrize(
    ("equation", "shapes"),
    [
        ("bhid,bhjd->bhij", [(2, 3, 4, 5), (2, 3, 6, 5)]),
        ("abc,cde->eadb", [(2, 3, 4), (4, 5, 6)]),
        ("abc,bcd", [(2, 3, 4), (3, 4, 5)]),
        ("i,j->ji", [(2,), (3,)]),
        ("ij,ij->", [(2, 3), (2, 3)]),
        (",i", [(), (3,)]),
        ("ij,jk,kl->li", [(2, 3), (3, 4), (4, 5)]),
        ("ij,kl->ik", [(2, 3), (4, 5)]),
        ("...ij,...jk", [(2, 1, 3, 4), (5, 4, 2)]),
        ("i...j,jb->b...i", [(2, 3, 4, 5), (5, 6)]),
        ("...bi,bi->...b", [(2, 3, 4), (3, 4)]),
        ("iji->ji", [(3, 2, 3)]),
        ("ii", [(3, 3)]),
        ("Ba,aA", [(2, 3), (3, 4)]),
        ("ij,jk", [(2, 0), (0, 3)]),
    ],
)
def test_einsum(equation, shapes):
    g = Graph()
    model = g.model(g.Einsum(*(g.input(*shape) for shape in shapes), equation=equation))
    (actual,) = lamella.compile(model, backends=["reference"]).run(g.feed).values()
    assert_same(actual, np.asarray(np.einsum(equation, *g.feed.values())))


@pytest.mark.parametrize(("axis", "shape"), [(1, (3,)), (0, (2, 3)), (2, (4,))])
def test_broadcasting_from_an_axis_before_opset_7(axis, shape):
    g = Graph(6)
    model = g.model(g.Sub(g.input(2, 3, 4), g.input(*shape), broadcast=1, axis=axis))
    a, b = g.feed.values()
    expected = a - b.reshape(shape + (1,) * (3 - axis - len(shape)))
    assert_same(evaluate(lamella.load(model), [a, b])[0], expected)


def test_an_average_that_implementations_disagree_on_is_refused():
    g = Graph(19)
    settings = {"dilations": [2], "strides": [3], "ceil_mode": 1, "count_include_pad": 1}
    model = g.model(g.AveragePool(g.input(1, 1, 8), kernel_shape=[2], **settings))
    with pytest.raises(lamella.UnsupportedError, match="disagree"):
        lamella.compile(model, backends=["reference"])
