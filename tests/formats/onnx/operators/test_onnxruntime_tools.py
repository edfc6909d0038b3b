"""Models that onnxruntime's own quantisers and optimisers write, run on native kernels alone."""

import ml_dtypes
import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import helper
from onnxruntime import quantization
from onnxruntime.quantization import matmul_nbits_quantizer as nbits
from onnxruntime.quantization.matmul_bnb4_quantizer import MatMulBnb4Quantizer

import lamella
from tests.support.agreement import assert_same, results
from tests.support.onnx_graph import Graph

LEVELS = onnxruntime.GraphOptimizationLevel
MICROSOFT = {"domain": "com.microsoft"}


def finished(g, *outputs):
    model = g.proto(*outputs)
    model.opset_import.append(helper.make_opsetid("com.microsoft", 1))
    return model


def session(model, level=LEVELS.ORT_DISABLE_ALL, saved=""):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    options.graph_optimization_level, options.optimized_model_filepath = level, str(saved)
    return onnxruntime.InferenceSession(model.SerializeToString(), options)


def check(model, operators, *feeds, tolerance=1e-4):
    assert set(operators.split()) <= {node.op_type for node in model.graph.node}
    engine, oracle = lamella.compile(model.SerializeToString(), backends=["cpu"]), session(model)
    for feed in feeds:
        assert_same(list(engine.run(feed).values()), oracle.run(None, feed), tolerance)
    return engine


def kernels(engine):
    return " ".join(step.kernel for step in engine.steps)


def in_blocks(model, **options):
    config = nbits.DefaultWeightOnlyQuantConfig(**{"block_size": 16} | options)
    quantizer = nbits.MatMulNBitsQuantizer(model, config.bits, algo_config=config)
    quantizer.process()
    return quantizer.model.model


def dynamic(model, folder, **options):
    """Weights of 7 bits, since onnxruntime's sums of 8-bit ones saturate on AVX2."""
    extra = {"DefaultTensorType": onnx.TensorProto.FLOAT}
    path = folder / "dynamic.onnx"
    quantization.quantize_dynamic(model, path, reduce_range=True, extra_options=extra, **options)
    return onnx.load(path)


@pytest.mark.parametrize(
    ("shape", "axis", "blocked", "symmetric"),
    [
        ((9, 40), 0, 1, True),
        ((9, 32), 0, 1, False),
        ((35, 3), 0, 0, False),
        ((18, 2, 9), -1, 0, True),
    ],
)
def test_quantized_tables(shape, axis, blocked, symmetric):
    g = Graph(21)
    ids = g.input(("n", 2), ("l", 3), value=np.array([[0, 8, -1], [3, -9, shape[axis] - 1]]))
    model = finished(g, g.Gather(g.weights(*shape), ids, axis=axis))
    options = {"op_types_to_quantize": ("Gather",), "quant_axes": (("Gather", blocked),)}
    model = in_blocks(model, is_symmetric=symmetric, **options)
    feeds = g.feed, {"x0": np.array([[5]])}, {"x0": np.zeros((2, 0), np.int64)}
    engine = check(model, "GatherBlockQuantized", *feeds)
    with pytest.raises(lamella.InputError, match="range"):
        engine.run({"x0": np.array([[shape[axis]]])})


@pytest.mark.parametrize(
    ("kind", "scales", "size"), [("float8_e4m3fn", (1, 1), 0), ("float4_e2m1fn", (7, 2), 16)]
)
def test_tables_of_narrow_floats(kind, scales, size):
    g = Graph(21)
    table = g.random.normal(size=(7, 32)).astype(getattr(ml_dtypes, kind))
    inputs = table, g.input(value=3), g.random.random(scales).astype(np.float16)
    model = finished(g, g.GatherBlockQuantized(*inputs, block_size=size, **MICROSOFT))
    check(model, "", g.feed, tolerance=1e-3)


@pytest.mark.parametrize(("bits", "zeros"), [(2, True), (4, False), (4, True), (8, True)])
def test_a_packed_table_stays_packed(bits, zeros):
    g = Graph(21)
    table = g.random.integers(0, 256, (2000, 48 * bits // 8), np.uint8)
    points = g.random.integers(0, 256, (2000, -(-3 * bits // 8)), np.uint8) if zeros else None
    inputs = table, g.input(value=np.int32([7, 1999, 0])), g.positive(2000, 3), points
    model = finished(g, g.GatherBlockQuantized(*inputs, bits=bits, block_size=16, **MICROSOFT))
    check(model, "", g.feed)
    network = lamella.load(model.SerializeToString())
    network.remove_unused()
    held = sum(layer.value.nbytes for layer in network if layer.type == "Constant")
    assert held < table.nbytes + 2000 * 3 * 5 + 1000


@pytest.mark.parametrize(
    ("bits", "zeros", "groups", "rows"),
    [
        (4, None, "shuffled", 40),
        (4, "float", "shuffled", 48),
        (4, "float", "uneven", 48),
        (4, "float", None, 40),
        (2, "packed", None, 80),
        (2, "float", None, 48),
        (8, "packed", None, 41),
    ],
)
def test_blocked_weights(bits, zeros, groups, rows):
    g, blocks = Graph(21), -(-rows // 16)
    weights = g.random.integers(0, 256, (5, blocks, 2 * bits), np.uint8)
    points = {
        "packed": g.random.integers(0, 256, 5 * -(-blocks * bits // 8), np.uint8),
        "float": g.random.uniform(-1, 2**bits, 5 * blocks).astype(np.float32),
    }
    indices = {
        "shuffled": g.random.permutation(rows).astype(np.int32) // 16,
        "uneven": g.random.integers(0, blocks, rows, np.int32),
    }
    scales = g.random.uniform(0.5, 1, 5 * blocks).astype(np.float32) / 2**bits
    inputs = weights, scales, points.get(zeros), indices.get(groups), g.weights(5)
    sizes = {"K": rows, "N": 5, "bits": bits, "block_size": 16}
    model = finished(g, g.MatMulNBits(g.input(2, 3, rows), *inputs, **sizes, **MICROSOFT))
    engine = check(model, "", g.feed)
    assert (f"int{max(bits, 4)}" in kernels(engine)) == (groups != "uneven")


def test_group_indices_use_packed_zero_points():
    """onnxruntime's CPU kernel takes those for 8, so the oracle is given the same as floats."""

    def model(zeros):
        g = Graph(21)
        weights = g.random.integers(0, 256, (2, 2, 8), np.uint8)
        inputs = weights, g.positive(4), zeros, g.random.permutation(32).astype(np.int32) // 16
        y = g.MatMulNBits(g.input(3, 32), *inputs, K=32, N=2, block_size=16, **MICROSOFT)
        return finished(g, y), g.feed

    (packed, feed), (floats, _) = model(np.uint8([0x31, 0xF9])), model(np.float32([1, 3, 9, 15]))
    assert_same(results(packed.SerializeToString(), feed), session(floats).run(None, feed), 1e-4)


@pytest.mark.parametrize("kind", [MatMulBnb4Quantizer.FP4, MatMulBnb4Quantizer.NF4])
def test_codebook_weights(kind):
    g = Graph()
    quantizer = MatMulBnb4Quantizer(finished(g, g.input(2, 3, 37) @ g.weights(37, 11)), kind, 32)
    quantizer.process()
    check(quantizer.model.model, "MatMulBnb4", g.feed, tolerance=1e-5)


@pytest.mark.parametrize(
    ("direction", "per_channel"), [("forward", False), ("bidirectional", True)]
)
def test_dynamic_lstm(direction, per_channel, tmp_path):
    g, count = Graph(), 1 + (direction == "bidirectional")
    weights = g.weights(count, 24, 7), g.weights(count, 24, 6), g.weights(count, 48)
    inputs = g.input(5, 2, 7), *weights, g.input(value=np.int32([4, 2]))
    model = finished(g, *g.LSTM(*inputs, hidden_size=6, direction=direction, outputs=3))
    model = dynamic(model, tmp_path, per_channel=per_channel)
    g.feed["x0"][4] = 1000  # No sample reaches this step.
    check(model, "DynamicQuantizeLSTM", g.feed, tolerance=4e-3)


@pytest.mark.parametrize("per_channel", [False, True])
def test_dynamic_encoder(per_channel, tmp_path):
    g = Graph()
    ids, segments = (g.input(value=g.random.integers(0, n, (2, 5), np.int32)) for n in (9, 2))
    mask = g.input(value=np.int32([[1, 1, 1, 1, 1], [1, 1, 1, 0, 0]]))
    tables = g.weights(9, 16), g.weights(6, 16), g.weights(2, 16), g.positive(16), g.weights(16)
    x, lengths = g.EmbedLayerNormalization(ids, segments, *tables, mask, outputs=2, **MICROSOFT)
    y = g.Attention(x, g.weights(16, 48), g.weights(48), lengths, num_heads=2, **MICROSOFT)
    model = dynamic(finished(g, y), tmp_path, per_channel=per_channel)
    check(model, "QAttention QEmbedLayerNormalization", g.feed)


def test_dynamic_attention_with_a_cache(tmp_path):
    g = Graph()
    inputs = g.input(2, 3, 8), g.weights(8, 24), g.weights(24), None, g.input(2, 2, 2, 4, 4)
    outputs = g.Attention(*inputs, num_heads=2, unidirectional=1, outputs=2, **MICROSOFT)
    check(dynamic(finished(g, *outputs), tmp_path), "QAttention", g.feed)


def classifier():
    g = Graph()
    x = g.Relu(g.Conv(g.input(2, 4, 9, 8), g.weights(16, 4, 3, 3), g.weights(16), pads=[1] * 4))
    x = g.MaxPool(x, kernel_shape=[2, 2], strides=[2, 2])
    side = g.LeakyRelu(g.Conv(x, g.weights(16, 1, 3, 3), group=16, pads=[1] * 4))
    x = g.Concat(x + side, g.Sigmoid(side) * x, axis=1)
    x = g.Conv(g.AveragePool(x, kernel_shape=[2, 2]), g.weights(8, 32, 1, 1))
    x = g.Tanh(g.Gemm(g.Flatten(g.GlobalAveragePool(x)) * 0.02, g.weights(8, 6), g.weights(6)))
    return g, finished(g, g.Softmax(x @ g.weights(6, 5)))


class Samples(quantization.CalibrationDataReader):
    def __init__(self, *feeds):
        self.feeds = iter(feeds)

    def get_next(self):
        return next(self.feeds, None)


@pytest.mark.parametrize(
    ("form", "level", "operators"),
    [
        (None, "EXTENDED", "FusedConv FusedGemm"),
        pytest.param("QDQ", "BASIC", "QuantizeLinear", marks=pytest.mark.slow),
        pytest.param("QDQ", "EXTENDED", "QLinearConv QLinearAdd", marks=pytest.mark.slow),
        ("QOperator", "ALL", "QLinearConv NhwcMaxPool QLinearGlobalAveragePool QGemm"),
    ],
)
def test_optimized_models(form, level, operators, tmp_path):
    (g, model), path = classifier(), tmp_path / "model.onnx"
    if form:
        types = dict.fromkeys(("activation_type", "weight_type"), quantization.QuantType.QUInt8)
        form = quantization.QuantFormat[form]
        quantization.quantize_static(model, path, Samples(g.feed), form, **types)
        model = onnx.load(path)
    session(model, getattr(LEVELS, f"ORT_ENABLE_{level}"), path)
    check(onnx.load(path), operators, g.feed, tolerance=1e-4 if form is None else 0.01)


def decoder():
    """A Llama-style decoder of one block with tied embeddings, as onnxruntime-genai spells it."""
    g = Graph(22)
    ids, mask = (g.input(("batch", 1), (name, 1), value=[[1]]) for name in ("length", "total"))
    past = [g.input(("batch", 1), 2, ("past", 0), 16) for _ in range(2)]
    lengths = g.Cast(g.ReduceSum(mask, [1], keepdims=0) - g.constant([1]), to=6)
    total = g.Cast(g.Gather(g.Shape(mask), 1), to=6)
    table = g.constant(g.random.integers(0, 256, (50, 4, 8), np.uint8))
    scales = g.constant(g.random.uniform(0.02, 0.1, (50, 4)).astype(np.float32))
    blocks = {"bits": 4, "block_size": 16, **MICROSOFT}
    x = g.GatherBlockQuantized(table.reshape(50, 32), ids, scales, **blocks)

    def dense(x, *shape):
        return x @ g.constant(g.random.normal(0, 0.1, shape).astype(np.float32))

    def normalised(x, y):
        inputs = x, y, g.positive(64)
        outputs = g.SkipSimplifiedLayerNormalization(*inputs, outputs=4, **MICROSOFT)
        g.nodes[-1].output[1:3] = "", ""
        return outputs[::3]

    packed = dense(g.SimplifiedLayerNormalization(x, g.positive(64), axis=-1), 64, 128)
    inputs = packed, None, None, *past, lengths, total, g.weights(9, 8), g.weights(9, 8), None, None
    settings = {"num_heads": 4, "kv_num_heads": 2, "local_window_size": -1, "softcap": 0.0}
    y, *present = g.GroupQueryAttention(*inputs, do_rotary=1, outputs=3, **settings, **MICROSOFT)
    y, x = normalised(x, dense(y, 64, 64))
    gate = dense(y, 64, 96)
    y, _ = normalised(x, dense(gate * g.Sigmoid(gate) * dense(y, 64, 96), 96, 64))
    logits = g.MatMulNBits(y, table, scales, K=64, N=50, **blocks)
    return in_blocks(finished(g, logits, *present), is_symmetric=True)


def test_an_int4_decoder():
    model = decoder()
    engine, oracle = check(model, "MatMulNBits GatherBlockQuantized"), session(model)
    cache = [np.zeros((1, 2, 0, 16), np.float32)] * 2
    for ids in ([3, 49, 7], [11], [0], [23]):
        mask = np.ones((1, cache[0].shape[2] + len(ids)), np.int64)
        feed = {f"x{n}": x for n, x in enumerate([np.array([ids]), mask, *cache])}
        expected = oracle.run(None, feed)
        assert_same(list(engine.run(feed).values()), expected, 1e-4)
        cache = expected[1:]
    assert "int4" in kernels(engine)


def test_quantized_softmax_has_onnxruntimes_steps():
    g, zero = Graph(), np.uint8(0)
    x = g.input(value=g.random.integers(0, 256, (50, 3), np.uint8))
    scales = np.float32(0.02), zero, np.float32(1 / 255), zero
    check(finished(g, g.QLinearSoftmax(x, *scales, opset=13, **MICROSOFT)), "", g.feed)
