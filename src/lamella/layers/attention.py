"""Scaled dot-product attention, and linear attention, whose memory is one matrix a head."""

import math
from collections.abc import Callable, Iterable, Sequence
from enum import StrEnum, auto
from typing import TypeVar

import numpy as np
from numpy.typing import DTypeLike

from lamella import formula as f
from lamella import stopping
from lamella.formula import Expression
from lamella.formula.expression import as_expression
from lamella.formula.functions import reduce
from lamella.graph import Array, BuiltIn, Descriptions, DType, TensorDescription
from lamella.layers.elementwise import Pointwise
from lamella.layers.rules import (
    common_type,
    require,
    require_broadcasts,
    require_shape,
    working_type,
)
from lamella.layers.shape_inputs import descriptions
from lamella.layers.softmax import Softmax
from lamella.sizes import Size, maximum, product, same

_T = TypeVar("_T")


class Causality(StrEnum):
    """The corner of the score matrix in which the causal diagonal ends."""

    NONE = auto()
    UPPER_LEFT = auto()  # Query i sees the keys up to i.
    LOWER_RIGHT = auto()  # The last query sees every key, as when earlier keys are cached.


class Attention(BuiltIn):
    """`softmax(scale * q @ k.T + mask) @ v` for each sample and head.

    Inputs: q [batch, heads, queries, depth], k [batch, key heads, keys, depth],
    v [batch, key heads, keys, width] and, optionally, masks that broadcast to
    [batch, heads, queries, keys]. Each key head serves a run of neighbouring query heads.

    `scale` defaults to `1 / sqrt(depth)`. A `softcap` turns each score into
    `softcap * tanh(score / softcap)`. Then the masks act in order. A float mask is added. Where a
    boolean mask is False, the score is replaced by that mask's number in `fills`, or by -inf.
    A query whose scores are all -inf has NaN weights, or zeros with `zero_masked_rows`.
    `zero_nan_weights` also gives zeros to a query that has a score of NaN or +inf.

    With `has_sinks`, a vector comes before the masks, with one element or one for each head: the
    score of an attention sink (Xiao et al., 2023), which every query sees and whose value is zero.
    """

    scale: float | None = None
    causal: Causality = Causality.NONE
    softcap: float = 0.0
    zero_masked_rows: bool = False
    zero_nan_weights: bool = False
    fills: tuple[float, ...] = ()
    has_sinks: bool = False

    arity = (3, None)
    input_labels = ("query", "key", "value", "mask")

    def describe(self, inputs: Sequence[TensorDescription]) -> list[TensorDescription]:
        (q, k, v), (sinks, masks) = inputs[:3], self.sinks_and_masks(inputs)
        dtype = common_type([q, k, v, *sinks, *(x for x in masks if x.dtype != np.bool_)], "f")
        require(
            q.rank == k.rank == v.rank == 4,
            "queries, keys and values must each be [batch, heads, length, depth]",
        )
        (batch, heads, queries, depth), (_, key_heads, keys, _) = q.shape, k.shape
        require_shape(k.shape, [batch, key_heads, keys, depth], "the keys")
        require_shape(v.shape, [batch, key_heads, keys, v.shape[3]], "the values")
        require(
            same(heads, key_heads) or (key_heads > 0 and heads % key_heads == 0),
            f"the {key_heads} key heads do not divide the {heads} query heads",
        )
        if self.has_sinks:
            require(bool(sinks) and sinks[0].rank == 1, "with has_sinks, input 3 must be a vector")
            require_broadcasts(sinks[0].shape, (heads,), "the sinks")
        for mask in masks:
            require_broadcasts(mask.shape, (batch, heads, queries, keys), "the mask")
        return [TensorDescription((batch, heads, queries, v.shape[3]), dtype)]

    def forward(self, inputs: Sequence[Array]) -> list[Array]:
        q, k, v = (x.astype(working_type(x.dtype), copy=False) for x in inputs[:3])
        (_, heads, queries, depth), (_, key_heads, keys, _) = q.shape, k.shape
        if heads != key_heads:
            k, v = (np.repeat(x, heads // key_heads, axis=1) for x in (k, v))
        scale = max(depth, 1) ** -0.5 if self.scale is None else float(self.scale)
        scores = q @ k.swapaxes(2, 3) * scale
        if self.softcap:
            scores = float(self.softcap) * np.tanh(scores / float(self.softcap))
        sinks, masks = self.sinks_and_masks(inputs)
        for mask, fill in zip(masks, self.fills_of(x.dtype for x in masks), strict=True):
            scores = scores + mask if fill is None else np.where(mask, scores, fill)
        if self.causal != Causality.NONE:
            ahead = keys - queries if self.causal == Causality.LOWER_RIGHT else 0
            scores = np.where(np.tri(queries, keys, ahead, dtype=bool), scores, -np.inf)
        if sinks:
            column = np.broadcast_to(sinks[0][:, None, None], (*scores.shape[:3], 1))
            scores = np.concatenate([scores, column], 3)
        weights = Softmax().forward([scores])[0][..., :keys]
        if self.zero_nan_weights:
            weights = np.where(np.isnan(weights), 0, weights)
        elif self.zero_masked_rows:
            weights = np.where((scores == -np.inf).all(axis=3, keepdims=True), 0, weights)
        return [(weights @ v).astype(inputs[0].dtype, copy=False)]

    def sinks_and_masks(self, inputs: Sequence[_T]) -> tuple[Sequence[_T], Sequence[_T]]:
        return inputs[3 : 3 + self.has_sinks], inputs[3 + self.has_sinks :]

    def fills_of(self, mask_types: Iterable[DType | None]) -> list[float | None]:
        """For each mask, the score that it gives a hidden key, or None if the mask is added."""
        fills = map(float, self.fills)
        return [next(fills, -math.inf) if dtype == np.bool_ else None for dtype in mask_types]

    def scale_formula(self, depth: Size, dtype: DTypeLike = np.float32) -> Expression:
        if self.scale is None:
            return 1 / f.sqrt(as_expression(maximum(depth, 1), np.dtype(dtype)))
        return as_expression(float(self.scale), np.dtype(dtype))

    def score_formula(
        self,
        scaled: Expression,
        masks: Sequence[Expression],
        key_ahead: Expression,
        extra_keys: Size,
    ) -> Expression:
        """A score, from its scaled product and its element of each mask.

        `key_ahead` is the key's index less the query's, and `extra_keys` the same for their counts.
        """
        score = scaled
        if self.softcap:
            score = float(self.softcap) * f.tanh(score / float(self.softcap))
        for mask, fill in zip(masks, self.fills_of(x.dtype for x in masks), strict=True):
            score = (
                score + f.cast(mask, score.dtype) if fill is None else f.where(mask, score, fill)
            )
        if self.causal == Causality.NONE:
            return score
        limit = extra_keys if self.causal == Causality.LOWER_RIGHT else 0
        return f.where(key_ahead <= limit, score, -math.inf)

    def weight_formula(
        self,
        score_at: Callable[[Sequence[Expression]], Expression],
        key: Expression,
        keys: Size,
        sink: Expression | None = None,
    ) -> Expression:
        """The softmax of one query's scores, at one key."""
        largest = reduce("maximum", [keys], score_at)
        largest = largest if sink is None else f.maximum(largest, sink)
        total = reduce("add", [keys], lambda place: f.exp(score_at(place) - largest))
        total = total if sink is None else total + f.exp(sink - largest)
        weight = f.exp(score_at([key]) - largest) * (1 / total)
        if self.zero_nan_weights:
            return f.where(total > 0, weight, 0)
        return f.where(f.equal(largest, -math.inf), 0, weight) if self.zero_masked_rows else weight

    def operations(
        self, inputs: Sequence[TensorDescription], outputs: Sequence[TensorDescription]
    ) -> Size:
        q, _, v = (x.shape for x in inputs[:3])
        return 2 * product((*q[:3], v[2], q[3] + v[3]))


class AdditiveMask(Pointwise):
    """A mask as a term of the scores: True gives 0, False -inf, and a number itself."""

    def expression(self, *values: Expression) -> Expression:
        (mask,) = values
        return f.where(mask, 0.0, -np.inf) if mask.dtype == np.bool_ else mask


class LinearAttention(BuiltIn):
    """For each token: `state = exp(decay) * state + outer(k, v)`, and `y = scale * q @ state`.

    Inputs: q, k and v as [batch, length, heads, depth or width]; the first state, which broadcasts
    to [batch, heads of v, depth, width]; the decay [batch, length, heads of v, depth or 1]; and,
    for the delta rule, a rate [batch, length, heads of v or 1], with which `rate * (v - k @ state)`
    takes the place of v. A head of a tensor with fewer heads serves neighbouring ones of the rest.

    Outputs: y, the last state and, with `history`, the state after each token.
    """

    scale: float | None = None  # By default, 1 / sqrt(depth).
    history: bool = False

    arity = (5, 6)

    @property
    def output_count(self) -> int:
        return 2 + self.history

    def describe(self, inputs: Descriptions) -> list[TensorDescription]:
        q, k, v, state, decay, *rate = inputs
        dtype, state_type = common_type([q, k, v, decay, *rate], "f"), common_type([state], "f")
        require(q.rank == k.rank == v.rank == 4, "q, k and v must be [batch, length, heads, depth]")
        (batch, length, query_heads, depth), (*_, heads, width) = q.shape, v.shape
        require_shape(k.shape, [batch, length, k.shape[2], depth], "the keys")
        require_shape(v.shape, [batch, length, heads, width], "the values")
        few, many = sorted(map(int, (query_heads, heads)))
        require(
            few > 0 and k.shape[2] > 0 and many % few == 0 and heads % k.shape[2] == 0,
            f"{query_heads} query, {k.shape[2]} key and {heads} value heads do not form groups",
        )
        require_broadcasts(state.shape, (batch, heads, depth, width), "the state")
        require_broadcasts(decay.shape, (batch, length, heads, depth), "the decay")
        if rate:
            require_broadcasts(rate[0].shape, (batch, length, heads), "the rate")
        return [
            TensorDescription((batch, length, many, width), dtype),
            TensorDescription((batch, heads, depth, width), state_type),
            TensorDescription((batch, length, heads, depth, width), state_type),
        ][: self.output_count]

    def forward(self, inputs: Sequence[Array]) -> list[Array]:
        outputs = self.describe(descriptions(inputs))
        y, last, *history = (np.empty(tuple(map(int, x.shape)), x.dtype) for x in outputs)
        dtype = working_type(y.dtype)
        q, k, v, state, decay, *rate = (x.astype(dtype, copy=False) for x in inputs)
        scale = max(q.shape[3], 1) ** -0.5 if self.scale is None else float(self.scale)
        q, k = _repeat_heads(q, y.shape[2], 2), _repeat_heads(k, v.shape[2], 2)
        state, kept = np.broadcast_to(state, last.shape), np.broadcast_to(np.exp(decay), k.shape)
        rate = [np.broadcast_to(x, v.shape[:3]) for x in rate]
        for time in range(q.shape[1]):
            stopping.check()
            state = state * kept[:, time, :, :, None]
            key, update = k[:, time, :, None], v[:, time, :, None]
            if rate:
                update = rate[0][:, time, :, None, None] * (update - key @ state)
            state = state + key.swapaxes(2, 3) * update
            y[:, time] = (
                scale * (q[:, time, :, None] @ _repeat_heads(state, y.shape[2], 1))[:, :, 0]
            )
            if history:
                history[0][:, time] = state
        last[...] = state
        return [y, last, *history]

    def operations(self, inputs: Descriptions, outputs: Descriptions) -> Size:
        return (2 * len(inputs) - 5) * product(outputs[0].shape) * inputs[0].shape[3]


def _repeat_heads(x: Array, count: int, axis: int) -> Array:
    return x if x.shape[axis] == count else np.repeat(x, count // x.shape[axis], axis)
