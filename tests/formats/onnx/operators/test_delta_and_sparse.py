"""onnxruntime's GatedDeltaNet, SparseAttention and their kin, as read and as saved."""

import numpy as np
import onnxruntime
import pytest
from onnx import helper

import lamella
from lamella.formats.onnx.writing import to_model_proto
from tests.support.agreement import assert_agrees, assert_same, results
from tests.support.onnx_graph import Graph
from tests.support.saving import in_onnxruntime


class Microsoft(Graph):
    def node(self, *inputs, **attributes):
        return super().node(*inputs, domain="com.microsoft", **attributes)

    def proto(self, *outputs):
        model = super().proto(*outputs)
        model.opset_import.append(helper.make_opsetid("com.microsoft", 1))
        return model

    def between(self, low, high, *shape):
        return self.input(value=self.random.uniform(low, high, shape).astype(np.float32))


def check(g, *outputs):
    model = g.model(*outputs)
    assert_agrees(model, g.feed, tolerance=2e-5)
    saved = to_model_proto(lamella.load(model))
    assert_same(in_onnxruntime(saved, g.feed), in_onnxruntime(g.proto(*outputs), g.feed), 2e-5)


def test_causal_convolution():
    g = Microsoft()
    w, bias = g.weights(6, 1, 3), g.weights(6)
    first = g.input(2, 6, 5), w, bias, g.input(2, 6, 2)
    last = g.input(2, 1, 2, 3), w, None, g.input(2, 4, 2, 3)
    check(
        g,
        *g.CausalConvWithState(*first, activation="silu", ndim=1, outputs=2),
        *g.CausalConvWithState(*last, channels_last=1, dilation=2, outputs=2),
        *g.CausalConvWithState(g.input(2, 5, 6), g.input(6, 1, 2), channels_last=1, outputs=2),
    )


def test_causal_convolution_of_no_tokens_keeps_the_state():
    g = Microsoft()
    inputs = g.input(1, 4, 0), g.weights(4, 1, 3), None, g.input(1, 4, 2)
    model = g.model(*g.CausalConvWithState(*inputs, outputs=2))
    assert_same(results(model, g.feed), list(g.feed.values()))


@pytest.mark.parametrize(("queries", "keys", "values"), [(2, 2, 4), (4, 1, 2)])
def test_linear_attention_with_fewer_keys_is_saved(queries, keys, values):
    g = Microsoft()
    q, k, v = (
        g.input(2, 3, queries * 4),
        g.between(-0.5, 0.5, 2, 3, keys * 4),
        g.input(2, 3, values * 5),
    )
    gates = (
        g.input(2, 3, values),
        g.weights(values),
        g.between(-2, 0, values),
        g.input(2, 3, values),
    )
    inputs = q, k, v, g.input(2, values, 4, 5), *g.LinearAttentionGate(*gates, outputs=2)
    check(g, *g.LinearAttention(*inputs, q_num_heads=queries, kv_num_heads=values, outputs=2))


@pytest.mark.parametrize(
    ("tokens", "is_packed", "gate", "depth"),
    [((2, 3), False, "qwen", ()), ((6,), False, "kda", (8,)), ((6,), True, "none", ())],
)
def test_gated_delta_net(tokens, is_packed, gate, depth):
    g = Microsoft()
    shapes = [(52,)] if is_packed else [(2, 8), (2, 8), (4, 5)]
    # Small enough for the normalisation's epsilon to show.
    qkv = [*(g.between(-0.01, 0.01, *tokens, *shape) for shape in shapes), None, None][:3]
    inputs = g.between(-2, 0, *tokens, 4, *depth), g.input(*tokens, 4), g.input(2, 4, 5, 8)
    weights = () if gate == "none" else (g.weights(4), g.weights(4, *depth))
    options = {"gate_activation": gate, "beta_activation": "sigmoid", "qk_l2_norm": 1}
    check(g, *g.GatedDeltaNet(*qkv, None, *inputs, *weights, **options, outputs=2))


def test_gated_delta_net_without_gates_or_state():
    g = Microsoft()
    qkv = (g.input(2, 3, 2, 4) for _ in range(3))
    check(g, *g.GatedDeltaNet(*qkv, update_rule="linear", scale=0.3, outputs=2))


@pytest.mark.parametrize(("before", "count"), [(0, 60), (49, 1)])
def test_sparse_attention(before, count):
    g, total = Microsoft(), before + count
    qkv = [g.input(2, count, heads * 16) for heads in (4, 2, 2)]
    caches = np.zeros((2, 2, 2, 64, 16), np.float32)
    caches[..., :before, :] = g.random.standard_normal((2, 2, 2, before, 16))
    rows = np.int32([[0, 1, 3, 5, 7], [0, 1, 2, 5, 8]])
    columns = np.int32([[0, 0, 1, 1, 2, 0, 3, -1], [0, 1, 0, 1, 2, 1, 2, 3]])
    outputs = g.SparseAttention(
        *qkv,
        *(g.input(value=cache) for cache in caches),
        *(rows, columns, g.input(value=np.int32(total)), g.input(value=np.int32([total] * 2))),
        *(g.weights(64, 8), g.weights(64, 8)),
        num_heads=4,
        kv_num_heads=2,
        sparse_block_size=16,
        do_rotary=1,
        outputs=3,
    )
    model = g.model(*outputs)
    actual = results(model, g.feed)
    # onnxruntime requires that each cache's past and present are one buffer.
    session = onnxruntime.InferenceSession(model)
    binding = session.io_binding()
    values = {name: onnxruntime.OrtValue.ortvalue_from_numpy(x) for name, x in g.feed.items()}
    for name, value in values.items():
        binding.bind_ortvalue_input(name, value)
    binding.bind_output(outputs[0].name)
    for output, name in zip(outputs[1:], ("x3", "x4"), strict=True):
        binding.bind_ortvalue_output(output.name, values[name])
    session.run_with_iobinding(binding)
    assert_same(actual, binding.copy_outputs_to_cpu(), 2e-5)
