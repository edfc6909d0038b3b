"""Small ONNX models with named nodes, for the tests of analysis and batch work."""

import numpy as np
import onnx
import onnxruntime
from onnx import numpy_helper

RESIDUAL = """
    (float[n, 3, 12, 12] image) => (float[n, 5] logits) {
        [conv1] c1 = Conv<pads = [1, 1, 1, 1]>(image, w1, b1)
        [norm1] n1 = BatchNormalization(c1, scale, shift, mean, variance)
        [relu1] r1 = Relu(n1)
        [conv2] c2 = Conv<pads = [1, 1, 1, 1], group = 2>(r1, w2)
        [skip] sum = Add(c2, r1)
        [squash] t = Tanh(sum)
        [pool] p = MaxPool<kernel_shape = [2, 2], strides = [2, 2]>(t)
        [flatten] f = Flatten(p)
        [dense] logits = Gemm<transB = 1>(f, w3)
    }
"""
RESIDUAL_WEIGHTS = {
    "w1": (8, 3, 3, 3),
    **dict.fromkeys(("b1", "scale", "shift", "mean", "variance"), (8,)),
    "w2": (8, 4, 3, 3),
    "w3": (5, 288),
}
ENCODER = """
    (float[n, length, 8] x) => (float[n, length, 8] y)
    <int64[4] heads = {0, 0, 2, 4}, int64[3] whole = {0, 0, 8}, float half = {0.5},
     float one = {1}, float root = {1.4142135}> {
        q = MatMul(x, wq)  k = MatMul(x, wk)  v = MatMul(x, wv)
        q4 = Reshape(q, heads)  k4 = Reshape(k, heads)  v4 = Reshape(v, heads)
        qt = Transpose<perm = [0, 2, 1, 3]>(q4)  kt = Transpose<perm = [0, 2, 3, 1]>(k4)
        vt = Transpose<perm = [0, 2, 1, 3]>(v4)
        scores = MatMul(qt, kt)  scaled = Mul(scores, half)  shares = Softmax(scaled)
        mixed = MatMul(shares, vt)  back = Transpose<perm = [0, 2, 1, 3]>(mixed)
        joined = Reshape(back, whole)  dense = MatMul(joined, wo)  biased = Add(dense, bias)
        narrow = Div(biased, root)  erf = Erf(narrow)  lifted = Add(erf, one)
        product = Mul(biased, lifted)  gelu = Mul(product, half)  sum = Add(gelu, x)
        y = LayerNormalization(sum, variance, bias)
    }
"""
ENCODER_WEIGHTS = {"bias": (8,), "variance": (8,), **{f"w{name}": (8, 8) for name in "qkvo"}}


def parse(graph, weights=None):
    """A model from ONNX's text syntax, with random weights of the given shapes."""
    model = onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["": 17, "x": 1]> m {graph}')
    random = np.random.default_rng(1)
    for name, shape in (weights or {}).items():
        value = (
            random.uniform(0.5, 2, shape) if name == "variance" else random.normal(0, 0.3, shape)
        )
        model.graph.initializer.append(numpy_helper.from_array(value.astype(np.float32), name))
    return model


def residual():
    return parse(RESIDUAL, RESIDUAL_WEIGHTS).SerializeToString()


def encoder():
    return parse(ENCODER, ENCODER_WEIGHTS).SerializeToString()


def every_tensor(content, inputs):
    """What onnxruntime computes for each output of each node."""
    model = onnx.load_from_string(content)
    names = [name for node in model.graph.node for name in node.output]
    del model.graph.output[:]
    model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names)
    session = onnxruntime.InferenceSession(model.SerializeToString())
    return dict(zip(names, session.run(names, inputs), strict=True))
