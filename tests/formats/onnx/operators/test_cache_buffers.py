"""Attention over a KV cache of fixed size, which a beam search reads through a table."""

import numpy as np
import onnx
import pytest

import lamella
from lamella.errors import LamellaError
from tests.support.agreement import assert_same
from tests.support.saving import computed, in_onnxruntime, normal
from tests.support.single_node import Case, Fed

MULTI_HEAD, DECODER = "MultiHeadAttention", "DecoderMaskedMultiHeadAttention"


def attention(operator, *, new=1, past=3, beams=0, is_cross=False, is_masked=False, **attributes):
    q, k, v = (Fed(normal(4, new, 16, seed=n)) for n in range(3))
    caches, total = [Fed(normal(4, 2, 6, 8, seed=n)) for n in range(2)], past + new
    length, table, bias, padding, added = Fed([past], np.int32), None, normal(48), None, None
    if is_cross:
        (k, v), caches, total = caches, [None, None], 6
    if beams:
        table = Fed(np.random.default_rng(0).integers(0, beams, (4 // beams, beams, 6)), np.int32)
    if is_masked:
        padding, added = Fed(np.eye(4, total) == 0, np.int32), Fed(normal(4, 2, new, total))
    inputs = q, k, v, bias, padding, added, *caches, length, table
    if operator == DECODER:
        width = Fed([beams], np.int32) if beams else None
        inputs = q, k, v, padding, added, *caches, None if is_cross else length, width, table, bias
        attributes |= {"past_present_share_buffer": int(not is_cross), "output_qk": 1}
    attributes |= {"num_heads": 2, "domain": "com.microsoft"}
    case = Case(operator, *inputs, outputs=[0, 3] if is_cross else 4, **attributes)
    model, feed = case.build()
    model = onnx.load_from_string(model)
    model.graph.output[-1].type.tensor_type.elem_type = onnx.TensorProto.FLOAT
    return model.SerializeToString(), feed


@pytest.mark.parametrize(
    ("operator", "options"),
    [
        (MULTI_HEAD, {"beams": 2}),
        (MULTI_HEAD, {"beams": 2, "new": 2, "unidirectional": 1}),
        (MULTI_HEAD, {"beams": 1, "past": 0, "new": 3, "is_masked": True}),
        (MULTI_HEAD, {"beams": 2, "is_cross": True, "new": 2}),
        (DECODER, {"beams": 4, "past": 5, "scale": 0.5}),
        (DECODER, {"beams": 2, "past": 0}),
        (DECODER, {"is_masked": True}),
        (DECODER, {"is_cross": True}),
    ],
    ids=str,
)
def test_agrees_with_onnxruntime(operator, options):
    model, feed = attention(operator, **options)
    expected, engine = in_onnxruntime(model, feed), lamella.compile(model, backends=["cpu"])
    assert_same(computed(lamella.load(model), feed), expected, 2e-5)
    assert_same(list(engine.run(feed).values()), expected, 2e-5)


def test_a_full_cache_is_an_error():
    model, feed = attention(DECODER, past=6)
    with pytest.raises(LamellaError, match="6"):
        lamella.compile(model).run(feed)
