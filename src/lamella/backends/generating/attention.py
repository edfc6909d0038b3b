"""Attention as two GEMMs around a softmax, for back ends with no fused kernel."""

from collections.abc import Callable, Sequence

import numpy as np

from lamella.backends.generating.accesses import Assign, axes_of
from lamella.backends.generating.fusion import Epilogue
from lamella.backends.generating.views import View
from lamella.formula import cast
from lamella.formula.expression import Axis, Expression
from lamella.graph import DType
from lamella.layers import Attention
from lamella.sizes import maximum


def attend_unfused(
    layer: Attention,
    inputs: Sequence[View],
    assign: Assign,
    multiply: Callable[[str, Sequence[View], Epilogue], View],
    weight_type: DType,
    stored_type: DType,
) -> View:
    """The scores are kept in float32 or float64, and their softmax in `weight_type`."""
    (q, keys, values), (sinks, masks) = inputs[:3], layer.sinks_and_masks(inputs)
    (batch, heads, queries, head_size), (_, key_heads, count, _) = q.shape, keys.shape
    # The query heads that share a key head get an axis of their own, along which the keys repeat.
    shape = (batch, key_heads, heads // maximum(key_heads, 1), queries, count)
    masks = [m.broadcast((batch, heads, queries, count)).split(1, *shape[1:3]) for m in masks]
    q, keys = q.split(1, *shape[1:3]), keys.permuted([0, 1, 3, 2]).split(1, key_heads, 1)

    def score(axes: Sequence[Axis], total: Expression) -> Expression:
        scaled, elements = (
            total * layer.scale_formula(head_size, total.dtype),
            [m.tensor[axes] for m in masks],
        )
        return layer.score_formula(scaled, elements, axes[4] - axes[3], count - queries)

    score_type = q.dtype if q.dtype == np.float64 else np.dtype(np.float32)
    epilogue = Epilogue(shape, score, stored_type=score_type)
    scores = multiply("attention_scores", [q, keys], epilogue)
    weights, (*rows, key) = View.dense(shape, weight_type), axes_of(shape)
    by_head = (x.broadcast((heads,)).split(0, *shape[1:3]) for x in sinks)
    sink = [cast(x.tensor[rows[1:3]], score_type) for x in by_head]
    weight = layer.weight_formula(lambda n: scores.tensor[[*rows, *n]], key, count, *sink)
    assign("attention_softmax", weights, [*rows, key], weight)
    width = values.shape[3]
    epilogue = Epilogue.none((*shape[:4], width))._replace(stored_type=stored_type)
    output = multiply("attention", [weights, values.split(1, key_heads, 1)], epilogue)
    return output.buffer_as((batch, heads, queries, width))
