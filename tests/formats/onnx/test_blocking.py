"""Models in onnxruntime's blocked layout (NCHWc), which it saves at ORT_ENABLE_ALL."""

import warnings
from collections import Counter
from itertools import pairwise

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import helper

import lamella
from lamella.formats.onnx.blocked_filters import block_of_host
from tests.support.agreement import assert_same, results
from tests.support.onnx_graph import Graph

pytestmark = pytest.mark.filterwarnings("ignore:onnxruntime laid")
BLOCKED = {"domain": "com.microsoft.nchwc"}
SAME = {"pads": [1] * 4}


def run(model, feed, saved=""):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    options.optimized_model_filepath = str(saved)
    return onnxruntime.InferenceSession(model, options).run(None, feed)


def conv(g, x, inputs, outputs, size=1, group=1, bias=True, **attributes):
    weights = g.random.normal(
        0, (inputs / group) ** -0.5 / size, (outputs, inputs // group, size, size)
    )
    biases = [g.weights(outputs)] if bias else []
    pads = [size // 2] * 4
    return g.Conv(x, weights.astype(np.float32), *biases, group=group, pads=pads, **attributes)


def convolutions(g):
    x = g.Relu(conv(g, g.input(2, 3, 9, 8), 3, 24, 3, strides=[2, 1]))
    x = g.Clip(conv(g, x, 24, 24, 3, group=24), 0.0, 0.5)
    x = g.LeakyRelu(conv(g, x, 24, 64, bias=False), alpha=0.3)
    x = g.HardSigmoid(conv(g, x, 64, 32, 3, group=2, dilations=[1, 2]))
    return [g.Sigmoid(conv(g, x, 32, 5))]


def sums(g):
    x = conv(g, g.input(("n", 2), 20, ("h", 4), ("w", 5)), 20, 36)
    y = g.Relu(conv(g, x, 36, 36, 3, bias=False) + x)
    y = g.Sum(g.Tanh(y), x, y * g.Sigmoid(y)) * x
    return [y + conv(g, g.input(2, 16, 1, 1), 16, 36), x]


def pools(g):
    x = g.MaxPool(g.input(2, 16, 9, 8), kernel_shape=[3, 2], strides=[2, 2], ceil_mode=1)
    y = g.AveragePool(x, kernel_shape=[3, 3], count_include_pad=1, **SAME)
    y = g.Concat(y, g.AveragePool(x, kernel_shape=[2, 2], auto_pad="SAME_LOWER"), axis=1)
    return [g.GlobalMaxPool(y), g.GlobalAveragePool(conv(g, y, 32, 16))]


def resizing(g):
    x, scales = conv(g, g.input(1, 16, 3, 4), 16, 10), [1.0, 1.0, 2.0, 3.0]
    kinds = [("nearest", "asymmetric")]
    kinds += [("linear", name) for name in ("asymmetric", "half_pixel", "align_corners")]
    return [
        g.Resize(x, None, scales, mode=a, coordinate_transformation_mode=b, nearest_mode="floor")
        for a, b in kinds
    ]


def scales(g):
    x = g.Relu(conv(g, g.input(2, 4, 5, 6), 4, 28, 3))
    x = g.Relu(g.batch_norm(x, 28))
    return [x * g.weights(1, 28, 1, 1)]


def channels_last(g):
    x = conv(g, g.input(2, 5, 6, 20).transpose(0, 3, 1, 2), 20, 7, 3)
    return [x.transpose(0, 2, 3, 1)]


def pruned(g):
    """Real channels whose weights are zero look like padding."""
    weights = g.random.normal(size=(16, 32, 1, 1)).astype(np.float32)
    weights[:, 21:] = 0
    return [g.Conv(g.input(1, 32, 3, 3), weights)]


def branches(g):
    x, bodies = conv(g, g.input(1, 16, 4, 4), 16, 16), {}
    for name, size in (("then_branch", 3), ("else_branch", 1)):
        nodes, weights = len(g.nodes), len(g.initializers)
        y = g.Relu(conv(g, x, 16, 16, size, name=name), name=f"{name}_relu")
        output = helper.make_empty_tensor_value_info(y.name)
        bodies[name] = helper.make_graph(
            g.nodes[nodes:], name, [], [output], g.initializers[weights:]
        )
        del g.nodes[nodes:], g.initializers[weights:]
    return [g.If(g.input(value=np.array(True)), **bodies)]


def saved_blocked(make, path):
    g = Graph()
    model = g.model(*make(g))
    expected = run(model, g.feed, path)
    if b"ReorderOutput" not in path.read_bytes():
        pytest.skip("onnxruntime has no blocked layout on this processor")
    return model, g.feed, expected


@pytest.mark.parametrize(
    "make", [convolutions, sums, pools, resizing, scales, channels_last, pruned, branches]
)
def test_what_onnxruntime_saves(make, tmp_path):
    _, feed, expected = saved_blocked(make, path := tmp_path / "model.onnx")
    assert_same(results(path, feed, backends=["reference"]), expected, 1e-4)
    lamella.save(lamella.load(path), plain := tmp_path / "plain.onnx")
    assert b"nchwc" not in b"".join(x.domain.encode() for x in onnx.load(plain).graph.node)
    assert_same(run(plain, feed), expected, 1e-4)


@pytest.mark.parametrize("make", [convolutions, scales])
def test_it_runs_as_the_original_does(make, tmp_path):
    original, feed, expected = saved_blocked(make, path := tmp_path / "model.onnx")
    engines = [lamella.compile(model, backends=["cpu"]) for model in (path, original)]
    assert_same(list(engines[0].run(feed).values()), expected, 1e-4)
    assert Counter(x.kernel for x in engines[0].steps) == Counter(
        x.kernel for x in engines[1].steps
    )


def stored(weights, block, inner):
    """Each weight at its place in the blocked order, with zeros for padding."""
    outputs, inputs, height, width = weights.shape
    outputs, inputs = outputs + -outputs % block, inputs + -inputs % inner
    flat = np.zeros(outputs * inputs * height * width, np.float32)
    o, i, y, x = np.indices(weights.shape)
    tap = ((o // block * (inputs // inner) + i // inner) * height + y) * width + x
    flat[(tap * inner + i % inner) * block + o % block] = weights
    return flat.reshape(outputs, inputs, height, width)


def from_another_processor(block, channels, trained=False):
    """Two convolutions in these blocks, their input, and the plain model's results."""
    plain, g = Graph(), Graph()
    x, y = plain.input(1, channels[0], 4, 5), g.input(1, channels[0], 4, 5)
    direct = channels[0] < block
    y = y if direct else g.ReorderInput(y, **BLOCKED)
    for inputs, outputs in pairwise(channels):
        weights = g.random.normal(0, 0.1, (outputs, inputs, 3, 3)).astype(np.float32)
        if trained:
            weights *= g.random.uniform(0.3, 1.5, (outputs, 1, 1, 1)).astype(np.float32)
        x = plain.Conv(x, weights, **SAME)
        y = g.Conv(y, stored(weights, block, 1 if direct else block), **SAME, **BLOCKED)
        direct = False
    model = g.proto(g.ReorderOutput(y, channels=channels[-1], **BLOCKED))
    model.opset_import.append(helper.make_opsetid(BLOCKED["domain"], 1))
    return model, g.feed, run(plain.model(x), plain.feed)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("block", "channels"),
    [
        (8, (3, 24, 16)),  # No multiple of 16.
        (8, (8, 16, 16)),
        (16, (12, 16, 16)),  # An input of fewer channels than a block stays plain.
        (16, (16, 16, 5)),  # Padded by more than 8.
        (8, (16, 16, 13)),  # Only the places of the zeros tell.
        (16, (16, 16, 13)),
    ],
)
def test_sizes_tell_the_block(block, channels):
    model, feed, expected = from_another_processor(block, channels)
    assert_same(results(model.SerializeToString(), feed, backends=["reference"]), expected, 1e-4)


@pytest.mark.parametrize("block", [8, 16])
def test_trained_weights_tell_the_block(block):
    model, feed, expected = from_another_processor(block, (32, 48, 32), trained=True)
    with warnings.catch_warnings(record=True, action="always") as caught:
        network = lamella.load(model.SerializeToString())
    assert len(caught) == (block != block_of_host())
    assert_same(results(network, feed, backends=["reference"]), expected, 1e-4)


def test_otherwise_the_block_is_this_processors():
    model, feed, expected = from_another_processor(block_of_host(), (32, 48, 32))
    with pytest.warns(RuntimeWarning, match="on this processor.*ORT_ENABLE_EXTENDED"):
        network = lamella.load(model.SerializeToString())
    assert_same(results(network, feed, backends=["reference"]), expected, 1e-4)


def test_other_uses_of_the_layout_are_refused():
    model, *_ = from_another_processor(8, (3, 24, 16))
    last = model.graph.node[-1]
    last.CopyFrom(helper.make_node("Softmax", last.input, last.output))
    with pytest.raises(lamella.UnsupportedError, match=r"Softmax.*ORT_ENABLE_EXTENDED"):
        lamella.load(model.SerializeToString())
    model.graph.output[0].name = model.graph.node.pop().input[0]
    with pytest.raises(lamella.UnsupportedError, match=r"output .* blocked layout"):
        lamella.load(model.SerializeToString())
    with pytest.raises(lamella.UnsupportedError, match="8 or 16"):
        lamella.load(from_another_processor(4, (3, 12, 16))[0].SerializeToString())


def test_an_input_with_too_many_channels_is_an_error():
    model, *_ = from_another_processor(8, (20, 24))
    model.graph.input[0].type.tensor_type.shape.dim[1].dim_param = "channels"
    with pytest.raises(lamella.LamellaError, match="channels"):
        results(model.SerializeToString(), {"x0": np.ones((1, 40, 4, 5), np.float32)})


def test_pools_with_their_channels_last():
    def model(last):
        g, where = Graph(), {"domain": "com.ms.internal.nhwc"} if last else {}
        x = g.input(2, 5, 6, 3)
        x = g.MaxPool(x if last else x.transpose(0, 3, 1, 2), kernel_shape=[2, 3], **where)
        x = g.AveragePool(x, kernel_shape=[2, 1], **where)
        return g.model(x if last else x.transpose(0, 2, 3, 1)), g.feed

    assert_same(results(*model(True), backends=["reference"]), run(*model(False)), 1e-6)
