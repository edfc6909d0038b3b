"""The operators of hybrid decoders, as the genai builder writes them for Qwen3.5 and LFM2."""

import functools

import numpy as np
import pytest

from lamella.errors import UnsupportedError
from tests.support.single_node import Case, Fed, normal

fused = functools.partial(Case, domain="com.microsoft")
POSITIONS = Fed(np.random.default_rng(0).integers(0, 9, (3, 2, 5)))


def linear(queries, keys, values):
    q, k = (Fed(normal(2, 5, 4 * heads) / 3) for heads in (queries, keys))
    gates = Fed(-abs(normal(2, 5, values))), Fed(abs(normal(2, 5, values)) / 3)
    heads = {"q_num_heads": queries, "kv_num_heads": values, "state_window": 0}
    inputs = q, k, (2, 5, 3 * values), (2, values, 4, 3), *gates
    return fused("LinearAttention", *inputs, outputs=2, **heads)


def rotary(shape, half, **attributes):
    tables = normal(9, half), normal(9, half)[::-1]
    return fused("MRotaryEmbedding", shape, POSITIONS, *tables, **attributes)


@pytest.mark.parametrize(
    "case",
    [
        linear(2, 2, 4),
        linear(2, 4, 4),
        linear(4, 2, 2),
        linear(4, 1, 2),
        fused("CausalConvWithState", (2, 4, 5), (4, 1, 3), (4,), (2, 4, 2), ndim=1, outputs=2),
        fused("LinearAttentionGate", (2, 3, 4), (4,), (4,), (2, 3, 4), outputs=2),
        fused("GatedRMSNorm", (2, 3, 8), (4,), (2, 3, 8), epsilon=0.1),
        fused("GatedRMSNorm", (3, 8), (8,), (3, 8), activation="sigmoid"),
        fused("GatedAdd", (2, 3, 8), (2, 3, 8), (2, 3, 1)),
        rotary((2, 3, 5, 12), 6, mrope_section=[1, 2, 3], interleaved=1),
        rotary(
            (2, 5, 40),
            8,
            mrope_section=[5, 2, 1],
            mrope_layout=1,
            num_heads=2,
            rotary_embedding_dim=16,
        ),
        rotary((2, 5, 24), 6, mrope_section=[1, 1, 4], mrope_layout=1, num_heads=2),
    ],
    ids=str,
)
def test_agrees_with_onnxruntime(case):
    case.check()


def test_a_window_of_states_is_refused():
    with pytest.raises(UnsupportedError, match="state_window must be 0"):
        fused("CausalConvWithState", (2, 4, 5), (4, 1, 3), state_window=2).run()
