"""Matrix products and attention."""

import math

import numpy as np

from lamella import layers
from lamella.formats.onnx.writing.draft import Draft, writes, writes_as
from lamella.formats.onnx.writing.operators.movement import reshape
from lamella.formats.onnx.writing.values import Value

writes_as(layers.Determinant, "Det")


@writes(layers.MatMul)
def matmul(draft: Draft, layer: layers.MatMul, a: Value, b: Value, *bias: Value) -> Value:
    if bias and a.rank == b.rank == 2 and a.dtype == np.float32:
        source = b.node
        if source and source.operator == "Transpose" and source.attributes["perm"] == (1, 0):
            return draft.add("Gemm", a, source.inputs[0], *bias, transB=1)
        return draft.add("Gemm", a, b, *bias)
    y = draft.add("MatMul", a, b)
    return draft.add("Add", y, *bias) if bias else y


@writes(layers.Attention)
def attention(draft: Draft, layer: layers.Attention, *inputs: Value) -> Value:
    """Spelled out, as exporters do. ONNX's own Attention is newer than many runtimes."""
    (q, k, v), (sinks, masks) = map(draft.widen, inputs[:3]), layer.sinks_and_masks(inputs)
    k, v = (_for_each_head(draft, x, q) for x in (k, v))
    scores = draft.add("MatMul", q, draft.add("Transpose", k, perm=[0, 1, 3, 2]))
    head_size = q.size(3)
    if layer.scale is None and head_size is None:
        scores = draft.add("Div", scores, draft.add("Sqrt", draft.like(draft.size(q, 3), q)))
    else:
        scale = max(head_size or 1, 1) ** -0.5 if layer.scale is None else float(layer.scale)
        scores = draft.apply("Mul", scores, scale)
    if layer.softcap:
        capped = draft.add("Tanh", draft.apply("Div", scores, float(layer.softcap)))
        scores = draft.apply("Mul", capped, float(layer.softcap))
    for mask, fill in zip(masks, layer.fills_of(x.dtype for x in masks), strict=True):
        if fill is None:
            scores = draft.add("Add", scores, draft.widen(mask))
        else:
            scores = draft.apply("Where", mask, scores, fill)
    if layer.causal != "none":
        queries, keys = draft.size(q, 2), draft.size(k, 2)
        last = draft.add("Unsqueeze", draft.count_to(queries), [1])
        if layer.causal == "lower_right":
            last = draft.add("Add", last, draft.add("Sub", keys, queries))
        seen = draft.add("LessOrEqual", draft.count_to(keys), last)
        scores = draft.apply("Where", seen, scores, -math.inf)
    if sinks:
        rows = draft.join(draft.add("Shape", q, end=3), [1])
        column = draft.add("Expand", draft.widen(draft.add("Unsqueeze", sinks[0], [1, 2])), rows)
        scores = draft.add("Concat", scores, column, axis=3)
    weights = draft.add("Softmax", scores, axis=-1)
    if sinks:
        weights = draft.add("Slice", weights, [0], [-1], [3])
    if layer.zero_nan_weights:
        weights = draft.apply("Where", draft.add("IsNaN", weights), 0, weights)
    elif layer.zero_masked_rows:
        blind = draft.apply("Equal", draft.add("ReduceMax", scores, [-1]), -math.inf)
        weights = draft.apply("Where", blind, 0, weights)
    return draft.narrow(draft.add("MatMul", weights, v), inputs[0])


def _for_each_head(draft: Draft, x: Value, q: Value) -> Value:
    """Keys or values, with each head repeated for the query heads that it serves."""
    if x.size(1) is not None and x.size(1) in (1, q.size(1)):
        return x
    heads = draft.size(q, 1)
    places = draft.add("Div", draft.add("Mul", draft.count_to(heads), draft.size(x, 1)), heads)
    return draft.add("Gather", x, places, axis=1)


@writes(layers.LinearAttention)
def linear_attention(draft: Draft, layer: layers.LinearAttention, *inputs: Value) -> list[Value]:
    q, k, v, state, decay, *rate = inputs
    queries, keys, values = (x.size(2) for x in (q, k, v))
    if queries is None or values is None:
        return _heads_as_samples(draft, layer, *inputs)
    if keys is None or keys not in (queries, values):
        k, keys = _with_heads(draft, k, draft.value([values]), 2), values
    if queries < keys:
        q, queries = draft.add("Gather", q, np.arange(keys) * queries // keys, axis=2), keys
    tokens, head_size = draft.add("Shape", v, end=3), draft.size(q, 3)
    matrices = draft.join(draft.size(v, 0), [values], head_size, draft.size(v, 3))
    decay = draft.add("Expand", decay, draft.join(tokens, head_size))

    def regrouped(x: Value, *sizes: int) -> Value:
        return reshape(draft, layers.Reshape(), x, draft.value([0, 0, *sizes]))

    q, k, v, decay = (regrouped(x, -1) for x in (q, k, v, decay))
    y, *states = draft.add_many(
        "LinearAttention",
        layer.output_count,
        q,
        k,
        v,
        draft.add("Expand", state, matrices),
        decay,
        *(draft.add("Expand", x, tokens) for x in rate),
        q_num_heads=queries,
        kv_num_heads=keys,
        v_num_heads=None if values == keys else values,
        scale=None if layer.scale is None else float(layer.scale),
        update_rule="gated_delta" if rate else "gated",
    )
    return [regrouped(y, max(queries, values), -1), *states]


def _heads_as_samples(draft: Draft, layer: layers.LinearAttention, *inputs: Value) -> list[Value]:
    """ONNX needs a fixed number of heads, so each of an open number becomes a sample with one."""
    q, k, v, state, decay, *rate = inputs
    batch, values, depth = draft.size(v, 0), draft.size(v, 2), draft.size(q, 3)
    tokens, heads = draft.add("Shape", v, end=3), draft.add("Max", draft.size(q, 2), values)

    def folded(x: Value, axis: int = 2, rank: int = 4) -> Value:
        x = _with_heads(draft, x, heads, axis)
        x = draft.add("Transpose", x, perm=[0, axis, 3 - axis, *range(3, rank)])
        shape = draft.join(draft.add("Mul", batch, heads), draft.add("Shape", x, start=2))
        y = draft.add("Unsqueeze", draft.add("Reshape", x, shape, allowzero=1), [axis])
        y.shape = tuple(1 if place == axis else None for place in range(rank))
        return y

    def unfolded(y: Value, count: Value, axis: int, rank: int) -> Value:
        y = draft.add("Squeeze", y, [axis])
        shape = draft.join(batch, heads, draft.add("Shape", y, start=1))
        y = draft.add("Reshape", y, shape, allowzero=1)
        y = draft.add("Transpose", y, perm=[0, axis, 3 - axis, *range(3, rank)])
        return _with_heads(draft, y, count, axis)

    outputs = linear_attention(
        draft,
        layer,
        *map(folded, (q, k, v)),
        folded(draft.add("Expand", state, draft.join(batch, values, depth, draft.size(v, 3))), 1),
        folded(draft.add("Expand", decay, draft.join(tokens, depth))),
        *(folded(draft.add("Expand", x, tokens), rank=3) for x in rate),
    )
    return list(map(unfolded, outputs, (heads, values, values), (2, 1, 2), (4, 4, 5)))


def _with_heads(draft: Draft, x: Value, count: Value, axis: int) -> Value:
    """`x` with its heads repeated, or with the repeats left out, so that there are `count`."""
    places = draft.add("Mul", draft.count_to(count), draft.size(x, axis))
    return draft.add("Gather", x, draft.add("Div", places, count), axis=axis)
