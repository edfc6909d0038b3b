"""Fused attention gives what the spelled-out graph does, whatever lies behind its masks."""

import numpy as np
import onnxruntime
import pytest

import lamella
from lamella import Network, layers
from lamella.graph import evaluate
from tests.support.agreement import assert_same
from tests.support.onnx_graph import Graph
from tests.support.rewriting import load

LEAST = float(np.finfo(np.float32).min)
KEYS = 23


def spelled(fill, *, zero_nan=False, additive=False):
    def build(g):
        q = g.input(1, 2, ("queries", 5), 8)
        k, v = g.input(1, 2, KEYS, 8), g.input(1, 2, KEYS, 8)
        visible = g.input(1, 1, ("queries", 5), KEYS, value=np.ones((1, 1, 5, KEYS), bool))
        scores = q @ k.transpose(0, 1, 3, 2) / 3
        if additive:
            scores = scores + g.Where(visible, 0.0, fill)
        else:
            scores = g.Where(visible, scores, fill) + g.weights(KEYS)
        weights = g.Softmax(scores, axis=-1)
        return (g.Where(g.IsNaN(weights), 0.0, weights) if zero_nan else weights) @ v

    return load(build)


def hostile_inputs():
    """Key 4 is hidden from all queries but the first, and the second query sees no key."""
    random = np.random.default_rng(0)
    for queries in (3, 21):
        visible = random.random((1, 1, queries, KEYS)) < 0.7
        visible[..., 4], visible[..., 1, :], visible[..., 0, 4] = False, False, True
        for operand in (1, 2):
            for value in (np.nan, np.inf, -np.inf, 1e30):
                qkv = [
                    random.standard_normal((1, 2, n, 8), np.float32) for n in (queries, KEYS, KEYS)
                ]
                qkv[operand][0, 0, 4, 2] = value
                yield [*qkv, visible]


def check(backend, network, all_inputs):
    engine = backend.compile(network)
    for inputs in all_inputs:
        (expected,) = evaluate(network, inputs)
        (actual,) = engine.run(
            {x.name: y for x, y in zip(network.inputs, inputs, strict=True)}
        ).values()
        finite = np.isfinite(expected)
        np.testing.assert_array_equal(np.isfinite(actual), finite)
        np.testing.assert_allclose(actual[finite], expected[finite], 1e-4, 1e-5)
    return engine


@pytest.mark.parametrize(
    "case",
    [
        {"fill": -np.inf},
        {"fill": -1e9},
        {"fill": LEAST},
        {"fill": -3.0},
        {"fill": -np.inf, "zero_nan": True},
        {"fill": -np.inf, "zero_nan": True, "additive": True},
        {"fill": LEAST, "additive": True},
    ],
    ids=str,
)
def test_special_values_behind_a_mask(exact_backend, case):
    engine = check(exact_backend, spelled(**case)[0], hostile_inputs())
    if exact_backend.name == "cpu":
        assert any(step.kernel.startswith("attention") for step in engine.steps)


def single(layer, length):
    network = Network()
    inputs = [network.add_input(name, (1, 1, length, 4), np.float32) for name in "qkv"]
    network.add_output("y", network.add(layer, *inputs))
    return network


@pytest.mark.parametrize("length", [3, 150])
def test_causality_hides_keys_but_multiplies_values_by_zero(exact_backend, length):
    inputs = list(np.random.default_rng(0).standard_normal((3, 1, 1, length, 4), np.float32))
    inputs[1][..., -1, 0] = inputs[2][..., -1, 1] = np.nan
    check(exact_backend, single(layers.Attention(causal="upper_left"), length), [inputs])


@pytest.mark.parametrize("length", [3, 150])
def test_the_mean_of_huge_values_is_finite(exact_backend, length):
    zeros = np.zeros((1, 1, length, 4), np.float32)
    check(exact_backend, single(layers.Attention(), length), [[zeros, zeros, zeros - 3e38]])


@pytest.mark.parametrize("length", [3, 40])
def test_sinks_take_a_share_of_the_weight(exact_backend, length):
    network, random = Network(), np.random.default_rng(0)
    q, k, v, sinks = arrays = [
        random.standard_normal(shape, np.float32)
        for shape in ((1, 4, length, 8), (1, 2, length, 8), (1, 2, length, 8), (4,))
    ]
    inputs = [network.add_input(name, x.shape) for name, x in zip("qkvs", arrays, strict=True)]
    network.add_output("y", network.add(layers.Attention(1.0, has_sinks=True), *inputs))
    weights = np.exp(q @ k.repeat(2, 1).swapaxes(2, 3))
    weights /= weights.sum(3, keepdims=True) + np.exp(sinks)[:, None, None]
    assert_same(evaluate(network, arrays), [weights @ v.repeat(2, 1)], 1e-5)
    check(exact_backend, network, [arrays])


def test_grouped_attention_with_a_cache_and_rotary_embeddings(exact_backend):
    g = Graph(17)
    caches = [g.input(2, 2, ("past", 5), 16) for _ in range(2)]
    lengths = g.input(2, value=np.array([5, 3], np.int32))
    tables = [g.weights(9, 8) for _ in range(2)]
    inputs = g.input(2, 1, 128), None, None, *caches, lengths, np.int32(6), *tables
    attributes = {"num_heads": 4, "kv_num_heads": 2, "do_rotary": 1, "domain": "com.microsoft"}
    model = g.model(*g.GroupQueryAttention(*inputs, outputs=3, **attributes))
    actual = exact_backend.compile(lamella.load(model)).run(g.feed).values()
    assert_same([*actual], onnxruntime.InferenceSession(model).run(None, g.feed), 1e-4)
