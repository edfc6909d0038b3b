import functools

import numpy as np
import pytest

import lamella
from lamella.graph.specialise import specialise
from lamella.sizes import Replay, Trace
from tests.support.onnx_graph import Graph
from tests.support.single_node import Case, Fed, normal

Q, K, V, PAST = (2, 4, 3, 8), (2, 2, 5, 8), (2, 2, 5, 6), (2, 2, 4, 8)
NEW = (2, 2, 3, 8)
PACKED = {"q_num_heads": 4, "kv_num_heads": 2}
BLIND_FIRST_QUERY = Fed(np.tri(3, 5, -1, dtype=bool))
POSITIONS = Fed([[0, 1, 2], [5, 3, 6]], np.int64)

attention = functools.partial(Case, "Attention", opset=25, oracle="standard")
rotary = functools.partial(Case, "RotaryEmbedding", opset=23)
linear = functools.partial(
    Case, "LinearAttention", opset=27, oracle="standard", outputs=2, **PACKED
)
causal = functools.partial(Case, "CausalConvWithState", opset=27, oracle="standard", outputs=2)
TOKENS = [(2, 3, 16), Fed(normal(2, 3, 8) / 3), (2, 3, 10)]

FUSED = [
    attention(Q, K, V),
    attention(Q, K, V, scale=0.3, softcap=2.0, is_causal=1),
    attention(Q, K, V, (3, 5), opset=23, **PACKED),
    attention((2, 3, 32), (2, 5, 16), (2, 5, 12), (2, 1, 3, 5), **PACKED),
    attention(Q, K, V, BLIND_FIRST_QUERY),
    attention(Q, K, V, (3, 4)),
    attention(Q, NEW, NEW, None, PAST, PAST, is_causal=1, outputs=3),
    attention(Q, K, K, (3, 9), PAST, PAST, is_causal=1, outputs=3),
    attention(Q, K, V, None, None, None, Fed([2, 5], np.int64), is_causal=1),
    attention(Q, K, V, left_window_size=1, right_window_size=2),
    attention(Q, NEW, NEW, None, PAST, PAST, left_window_size=2, is_causal=1, outputs=3),
]

OTHERS = [
    attention(Q, K, V, outputs=4),
    *(
        attention(Q, K, V, BLIND_FIRST_QUERY, softcap=1.5, is_causal=1, outputs=4, **stage)
        for stage in ({"qk_matmul_output_mode": mode} for mode in (1, 2, 3))
    ),
    rotary(Q, (7, 4), (7, 4), POSITIONS),
    rotary(Q, (2, 3, 4), (2, 3, 4), interleaved=1, num_heads=4),
    rotary((2, 3, 32), (7, 2), (7, 2), POSITIONS, num_heads=4, rotary_embedding_dim=4),
    linear(*TOKENS, update_rule="linear"),
    linear(*TOKENS, (2, 2, 4, 5), (2, 3, 8), update_rule="gated", scale=0.3),
    linear(*TOKENS, None, (2, 3, 2), (2, 3, 1)),
    causal((2, 3, 5), (3, 1, 4)),
    causal((2, 3, 1), normal(3, 1, 4), (3,), (2, 3, 3), activation="silu"),
]


@pytest.mark.parametrize("case", FUSED + OTHERS, ids=str)
def test_agrees_with_the_oracle(case):
    case.check()


@pytest.mark.parametrize("case", FUSED, ids=str)
def test_the_score_matrix_is_not_spelled_out(case):
    steps = lamella.compile(case.build()[0], backends=["reference"]).steps
    kernels = " ".join(step.kernel.lower() for step in steps)
    assert "attention" in kernels
    assert "softmax" not in kernels


@pytest.mark.parametrize(
    ("case", "message"),
    [
        (attention(Q, (2, 3, 5, 8), (2, 3, 5, 8)), "3 key heads do not divide"),
        (attention(Q, K, V, (2, 5)), "the mask must broadcast"),
        (attention(Q, K, V, None, PAST), "go together"),
        (attention((2, 3, 32), (2, 5, 16), (2, 5, 16)), "batch, heads, length, depth"),
        (linear(*TOKENS), "gated rules take a decay"),
        (rotary(Q, (4, 4), (4, 4), POSITIONS), "index [56] is out of range"),
    ],
    ids=str,
)
def test_mistakes_are_named(case, message):
    with pytest.raises(lamella.LamellaError, match=message):
        case.run()


def test_one_plan_serves_the_prompt_and_each_token():
    g, trace = Graph(24), Trace()
    batch, new, old, total = map(trace.variable, (1, 3, 0, 3))
    shapes = [(batch, 4, new, 8), (batch, 2, new, 8), (batch, 2, old, 8), (new, total)]
    q, k, past, mask = (g.input(*[("size", 1)] * len(shape)) for shape in shapes)
    y, *present = g.Attention(q, k, k, mask, past, past, is_causal=1, outputs=3)
    described = [lamella.TensorDescription(shape, np.dtype(np.float32)) for shape in shapes]
    plan = specialise(lamella.load(g.model(y, *present)), described)
    assert not plan.deferred
    replay = Replay([], trace.guards.values())
    assert all(replay(sizes) is not None for sizes in ([1, 1, 3, 4], [2, 5, 9, 14]))
