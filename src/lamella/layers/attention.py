"""Scaled dot-product attention."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import StrEnum, auto

import numpy as np

from lamella import formula as f
from lamella.formula import Expression
from lamella.graph import Array, Layer, TensorDescription
from lamella.layers.elementwise import Pointwise
from lamella.layers.rules import (
    common_type,
    require,
    require_broadcasts,
    require_shape,
    working_type,
)
from lamella.layers.softmax import Softmax
from lamella.sizes import Size, product, same


class Causality(StrEnum):
    """The corner of the score matrix in which the causal diagonal ends."""

    NONE = auto()
    UPPER_LEFT = auto()  # Query i sees the keys up to i.
    LOWER_RIGHT = auto()  # The last query sees every key, as when earlier keys are cached.


@dataclass(eq=False)
class Attention(Layer):
    """`softmax(scale * q @ k.T + mask) @ v` for each sample and head.

    Inputs: q [batch, heads, queries, depth], k [batch, key heads, keys, depth],
    v [batch, key heads, keys, width] and, optionally, a mask that broadcasts to
    [batch, heads, queries, keys]. Each key head serves a run of neighbouring query heads.

    `scale` defaults to `1 / sqrt(depth)`. A `softcap` turns each score into
    `softcap * tanh(score / softcap)` before the mask is added. A query whose scores are all -inf
    gives NaN, or zeros with `zero_masked_rows`.
    """

    scale: float | None = None
    causal: Causality = Causality.NONE
    softcap: float = 0.0
    zero_masked_rows: bool = False

    arity = (3, 4)
    input_labels = ("query", "key", "value", "mask")

    def describe(self, inputs: Sequence[TensorDescription]) -> list[TensorDescription]:
        q, k, v, *mask = inputs
        dtype = common_type(inputs, "f")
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
        if mask:
            require_broadcasts(mask[0].shape, (batch, heads, queries, keys), "the mask")
        return [TensorDescription((batch, heads, queries, v.shape[3]), dtype)]

    def forward(self, inputs: Sequence[Array]) -> list[Array]:
        q, k, v, *mask = (x.astype(working_type(x.dtype), copy=False) for x in inputs)
        (_, heads, queries, depth), (_, key_heads, keys, _) = q.shape, k.shape
        if heads != key_heads:
            k, v = (np.repeat(x, heads // key_heads, axis=1) for x in (k, v))
        scale = max(depth, 1) ** -0.5 if self.scale is None else float(self.scale)
        scores = q @ k.swapaxes(2, 3) * scale
        if self.softcap:
            scores = float(self.softcap) * np.tanh(scores / float(self.softcap))
        if mask:
            scores = scores + mask[0]
        if self.causal != Causality.NONE:
            ahead = keys - queries if self.causal == Causality.LOWER_RIGHT else 0
            scores = np.where(np.tri(queries, keys, ahead, dtype=bool), scores, -np.inf)
        y = Softmax().forward([scores])[0] @ v
        if self.zero_masked_rows:
            y = np.where((scores == -np.inf).all(axis=3, keepdims=True), 0, y)
        return [y.astype(inputs[0].dtype, copy=False)]

    def operations(
        self, inputs: Sequence[TensorDescription], outputs: Sequence[TensorDescription]
    ) -> Size:
        q, _, v = (x.shape for x in inputs[:3])
        return 2 * product((*q[:3], v[2], q[3] + v[3]))


@dataclass(eq=False)
class AdditiveMask(Pointwise):
    """A mask in the form that Attention takes: True gives 0, False -inf, and a number itself."""

    def expression(self, *values: Expression) -> Expression:
        (mask,) = values
        return f.where(mask, 0.0, -np.inf) if mask.dtype == np.bool_ else mask
