"""Attention as two products around a softmax. The scores are kept in float32."""

import math
from collections.abc import Sequence
from dataclasses import replace

from lamella import formula as f
from lamella.backends.gpu.kernels.contraction import Contract, matmul
from lamella.backends.gpu.kernels.epilogue import Epilogue
from lamella.backends.gpu.kernels.formula import assign
from lamella.backends.gpu.operations import F32
from lamella.backends.gpu.schedule import Schedule
from lamella.backends.strided.accesses import axes_of
from lamella.backends.strided.fusion import Fusion
from lamella.backends.strided.views import View
from lamella.formula.expression import Axis, Expression, as_expression
from lamella.formula.functions import reduce
from lamella.graph import DType
from lamella.layers.attention import Attention, Causality
from lamella.sizes import Size, maximum


def attend(
    schedule: Schedule, contract: Contract, layer: Attention, inputs: Sequence[View], stored: DType
) -> View:
    q, keys, values = inputs[:3]
    (batch, heads, queries, depth), (_, key_heads, count, _) = q.shape, keys.shape
    # The query heads that share a key head get an axis of their own, along which the keys repeat.
    sharing = heads // maximum(key_heads, 1)
    shape = (batch, key_heads, sharing, queries, count)
    masks = [m.broadcast((batch, heads, queries, count)).split(1, *shape[1:3]) for m in inputs[3:]]
    dtype = schedule.narrowed(layer.outputs[0].described.dtype)

    def score(axes: Sequence[Axis], total: Expression) -> Expression:
        total *= scale_of(layer, depth)
        if layer.softcap:
            total = float(layer.softcap) * f.tanh(total / float(layer.softcap))
        for mask in masks:
            total += f.cast(mask.tensor[axes], F32)
        if layer.causal == Causality.NONE:
            return total
        ahead = count - queries if layer.causal == Causality.LOWER_RIGHT else 0
        return f.where(axes[4] <= axes[3] + ahead, total, -math.inf)

    def multiply(name: str, a: View, b: View, fusion: Fusion) -> View:
        problem, order = matmul(a, b.split(1, key_heads, 1), fusion, dtype)
        epilogue = Epilogue(fusion, order, None, F32)
        contract(schedule, name, problem, epilogue)
        return epilogue.output

    q, keys = q.split(1, key_heads, sharing), keys.permuted([0, 1, 3, 2])
    scores = multiply("attention_scores", q, keys, Fusion(shape, score))
    weights, axes = View.dense(shape, dtype), axes_of(shape)
    assign(schedule, "attention_softmax", weights, axes, _softmax(layer, scores, axes))
    fusion = Fusion.none((*shape[:4], values.shape[3]))._replace(stored_type=stored)
    output = multiply("attention", weights, values, fusion)
    return replace(
        View.dense((batch, heads, queries, values.shape[3]), stored), buffer=output.buffer
    )


def scale_of(layer: Attention, depth: Size) -> Expression:
    if layer.scale is None:
        return 1 / f.sqrt(as_expression(maximum(depth, 1), F32))
    return as_expression(float(layer.scale), F32)


def _softmax(layer: Attention, scores: View, axes: Sequence[Axis]) -> Expression:
    def row(place: Sequence[Expression]) -> Expression:
        return scores.tensor[[*axes[:-1], *place]]

    top = reduce("maximum", scores.shape[-1:], row)
    total = reduce("add", scores.shape[-1:], lambda place: f.exp(row(place) - top))
    weight = f.exp(row(axes[-1:]) - top) * (1 / total)
    return f.where(f.equal(top, -math.inf), 0, weight) if layer.zero_masked_rows else weight
