import functools
import math

import numpy as np
import onnxruntime
import pytest

import lamella
from tests.support.agreement import assert_same
from tests.support.single_node import Case, Fed, normal

fused = functools.partial(Case, domain="com.microsoft")
TOKENS = (2, 3, 8)


def indices(values):
    return Fed(values, np.int32)


IDS, MASK = indices([[1, 4, 2], [0, 3, 3]]), indices([[1, 1, 1], [1, 1, 0]])
CASES = [
    fused("Gelu", TOKENS),
    fused("BiasGelu", TOKENS, (8,)),
    fused("FastGelu", TOKENS),
    fused("FastGelu", TOKENS, (8,)),
    fused("QuickGelu", TOKENS),
    fused("QuickGelu", TOKENS, alpha=1.0),
    fused(
        "FusedConv", (1, 2, 5, 5), normal(3, 2, 3, 3), normal(3), activation="Relu", pads=[1] * 4
    ),
    fused("FusedConv", (1, 2, 5, 5), (3, 2, 3, 3), activation="Clip", activation_params=[0.0, 1.0]),
    fused("FusedConv", (1, 2, 5, 5), (3, 2, 3, 3), None, (1, 3, 3, 3), activation="Tanh"),
    fused(
        "FusedGemm", (3, 4), (5, 4), (5,), transB=1, activation="LeakyRelu", activation_alpha=0.2
    ),
    fused("FusedMatMul", (2, 3, 4, 5), (2, 3, 6, 5), transB=1, alpha=0.25),
    fused("FusedMatMul", (5, 4), (3, 5, 6), transA=1),
    fused("FusedMatMul", (4, 2, 3, 5), (6, 2, 3, 5), transBatchA=1, transBatchB=1, transB=1),
    fused("SkipLayerNormalization", TOKENS, TOKENS, (8,), (8,), (8,), outputs=[0, 3]),
    fused("SkipLayerNormalization", TOKENS, (3, 8), (8,), epsilon=0.1),
    fused("SkipSimplifiedLayerNormalization", TOKENS, TOKENS, (8,), (8,), outputs=[0, 3]),
    fused(
        "EmbedLayerNormalization", IDS, MASK, (5, 8), (4, 8), (2, 8), (8,), (8,), MASK, outputs=3
    ),
    fused(
        "EmbedLayerNormalization", IDS, None, (5, 8), (6, 8), None, (8,), (8,), None, IDS, outputs=2
    ),
]


@pytest.mark.parametrize("case", CASES, ids=str)
def test_agrees_with_onnxruntime(case):
    case.check()


def test_bias_split_gelu_gates_the_first_half_by_the_second():
    x, bias = normal(*TOKENS), normal(8)
    value, gate = np.split(x + bias, 2, axis=-1)
    expected = value * gate * (1 + np.vectorize(math.erf)(gate / math.sqrt(2))) / 2
    fused("BiasSplitGelu", Fed(x), bias).check([expected.astype(np.float32)])


def test_group_norm_has_channels_last():
    x, scale = normal(2, 3, 4, 6), normal(6)
    groups = x.reshape(2, 12, 2, 3)
    y = (groups - groups.mean((1, 3), keepdims=True)) / groups.std((1, 3), keepdims=True)
    y = y.reshape(x.shape) * scale + scale
    case = fused("GroupNorm", Fed(x), scale, scale, groups=2, activation=1, epsilon=0.0)
    case.check([y / (1 + np.exp(-y))])


@pytest.mark.parametrize("shape", [(2, 6), (2, 1, 1, 6), (2, 3, 4, 6)])
def test_skip_group_norm_normalises_a_sum(shape):
    x, skip, vector = normal(2, 3, 4, 6), normal(*shape) + 1, normal(6)
    total = x + (skip[:, None, None] if skip.ndim == 2 else skip) + vector
    (y,) = fused("GroupNorm", Fed(total), vector, vector, groups=2, activation=0).run()
    inputs = Fed(x), vector, vector, Fed(skip), vector
    fused("SkipGroupNorm", *inputs, groups=2, activation=0, outputs=2).check([y, total])


def test_the_fusions_for_gpus_equal_their_parts():
    x, weights, bias = normal(2, 3, 5, 4), normal(6, 3, 2, 3), normal(6)
    last = functools.partial(np.moveaxis, source=1, destination=-1)
    y = last(Case("Conv", Fed(x), weights, bias, strides=[2, 1]).run()[0])
    fused("NhwcConv", Fed(last(x)), last(weights), bias, strides=[2, 1]).check([y])
    inputs = Fed(last(x)), weights, bias, Fed(y)
    fused("NhwcFusedConv", *inputs, strides=[2, 1], activation="Relu").check([2 * y.clip(0)])
    expected = fused("FastGelu", Fed(x @ normal(4, 6)), bias).run()
    fused("GemmFastGelu", Fed(x), normal(4, 6), bias).check(expected)


projected = functools.partial(
    fused, "Attention", TOKENS, normal(8, 24) / 3, normal(24), num_heads=2
)
multi_head = functools.partial(fused, "MultiHeadAttention", num_heads=2)
rotary = functools.partial(fused, "RotaryEmbedding")
grouped = functools.partial(fused, "GroupQueryAttention", num_heads=4, kv_num_heads=2, outputs=3)
KEYS, PAST = (2, 5, 8), (2, 2, 4, 4)
WITH_PAST = indices([[0, 1, 1, 1, 1, 1, 1], [1, 1, 0, 1, 1, 1, 1]])


def cached(length, room, totals, packed=False, extras=(), **attributes):
    batch = len(totals)
    widths = (128,) if packed else (64, 32, 32)
    tokens = [*((batch, length, width) for width in widths), None, None][:3]
    tables = [(12, 8)] * 2 if attributes.get("do_rotary") else []
    lengths = indices([total - 1 for total in totals]), indices(max(totals))
    past = Fed(normal(batch, 2, room, 16))
    return grouped(*tokens, past, past, *lengths, *tables, *extras, **attributes)


ATTENTIONS = [
    projected(),
    projected(MASK, scale=0.7, mask_filter_value=-3.0),
    projected(indices([2, 3])),
    projected(indices([3, 2, 1, 0])),
    projected(indices(normal(2, 3, 3) > -0.5), None, (1, 2, 3, 3)),
    projected(indices([[0, 1, 1], [1, 1, 1]]), unidirectional=1),
    projected(WITH_PAST, (2, *PAST), unidirectional=1, outputs=2),
    fused("Attention", TOKENS, (8, 20), (20,), num_heads=2, qkv_hidden_sizes=[4, 4, 12]),
    multi_head(TOKENS, KEYS, (2, 5, 12), (28,)),
    multi_head(TOKENS, KEYS, KEYS, None, indices([5, 2]), (2, 1, 3, 5)),
    multi_head(TOKENS, (2, 2, 5, 4), (2, 2, 5, 4), (24,)),
    multi_head(
        TOKENS, TOKENS, TOKENS, (24,), WITH_PAST, None, PAST, PAST, unidirectional=1, outputs=3
    ),
    rotary((2, 3, 16), Fed([[0, 1, 2], [4, 6, 5]], np.int64), (7, 4), (7, 4)),
    rotary((2, 2, 3, 8), Fed([2], np.int64), (7, 4), (7, 4), interleaved=1),
    rotary((2, 3, 16), Fed([1], np.int64), (7, 2), (7, 2), num_heads=2, rotary_embedding_dim=4),
    cached(3, 0, [3, 3]),
    cached(4, 0, [4, 2], do_rotary=1),
    cached(1, 4, [5, 3], do_rotary=1, rotary_interleaved=1),
    cached(1, 9, [5, 7], packed=True, softcap=1.0),
    cached(3, 4, [7], local_window_size=3),
    cached(90, 0, [90, 17]),
    cached(70, 0, [70, 66], local_window_size=9),
    cached(1, 300, [290, 40], local_window_size=50),
    cached(1, 4, [5, 2], smooth_softmax=1),
    cached(5, 0, [5], extras=[None] * 4 + [normal(4) * 3], local_window_size=2, softcap=2.0),
    cached(1, 6, [7, 4], extras=[None] * 3 + [(2, 1, 1, 7), (4,)], smooth_softmax=1),
    cached(40, 0, [40, 33], extras=[None] * 4 + [np.float32([-np.inf, 0, 3, 200])]),
]


@pytest.mark.parametrize("case", ATTENTIONS, ids=str)
def test_attention_agrees_with_onnxruntime(case):
    case.check()


@pytest.mark.parametrize(
    ("length", "room", "totals"), [(1, 5, [4, 6, 8, 9]), (7, 3, [7]), (4, 4, [11]), (2, 6, [2])]
)
def test_a_windowed_cache_keeps_the_latest_entries(length, room, totals):
    case = cached(length, room, totals, sliding_window_cache=1, local_window_size=3, do_rotary=1)
    model, feed = case.build()
    found = lamella.compile(model, backends=["cpu"]).run(feed).values()
    (y, *caches), (wanted, *expected) = found, onnxruntime.InferenceSession(model).run(None, feed)
    assert_same(y, wanted, 5e-5)
    for sample, total in enumerate(totals):
        held = total if total <= room else room - (room - total) % (room - 2)
        assert_same(*([x[sample, :, :held] for x in pair] for pair in (caches, expected)), 5e-5)


def test_packed_attention_inputs_equal_separate_ones():
    packed = normal(2, 3, 2, 3, 4)
    q, k, v = (Fed(packed[:, :, :, index].reshape(TOKENS)) for index in range(3))
    expected = multi_head(q, k, v, normal(24)).run()
    multi_head(Fed(packed), None, None, normal(24)).check(expected)
    multi_head(q, Fed(packed[:, :, :, 1:]), None, normal(24)).check(expected)


def test_the_longer_masks_equal_the_shorter_ones():
    expected = projected(indices([2, 3])).run()
    projected(indices([2, 3, 0, 2, 5, 0, 2, 5])).check(expected)
    square = np.broadcast_to(np.arange(6) < np.reshape([2, 3], (2, 1, 1, 1)), (2, 1, 6, 6))
    projected(indices(square)).check(expected)


@pytest.mark.parametrize(
    "case",
    [
        projected(do_rotary=1),
        cached(1, 4, [5], qk_output=1),
        fused("FusedConv", (1, 2, 5, 5), (3, 2, 3, 3), activation="Sine"),
    ],
    ids=str,
)
def test_unknown_options_are_refused(case):
    with pytest.raises(lamella.UnsupportedError, match=case.operator):
        case.run()
