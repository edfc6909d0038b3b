"""What attention's loop nests share: where the operands lie, and how a product becomes a weight."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from lamella.backends.cpu.codegen import maths
from lamella.backends.cpu.codegen.function import dot
from lamella.backends.cpu.codegen.pointers import Pointer
from lamella.backends.cpu.codegen.values import BOOL, F32, I32, Int, Lanes, Value, larger, smaller
from lamella.backends.cpu.kernel import Kernel
from lamella.backends.generating.views import View
from lamella.layers.attention import Attention, Causality
from lamella.sizes import Size, maximum


class Operands(NamedTuple):
    attributes: dict[str, Any]  # The layer's.
    q: View
    keys: View
    values: View
    output: View
    sinks: Sequence[View]  # If there are any, one vector with an element for each head.
    masks: Sequence[View]  # Each is [batch, heads, queries, keys].
    bounds: Sequence[View]  # Each is [batch, queries]; see `BoundedAttention`.

    @property
    def group(self) -> Size:
        """How many query heads share a head of keys."""
        return self.q.shape[1] // maximum(self.keys.shape[1], 1)


def at(code: Kernel, view: View, *indices: Int) -> Pointer:
    """The element at these first indices, and at zero along the other axes."""
    return code.pointer(view) + dot(indices, code.sizes(view.strides[: len(indices)]))


class Scoring:
    def __init__(self, code: Kernel, operands: Operands) -> None:
        self.code, self.operands = code, operands
        self.layer = layer = Attention(**operands.attributes)
        self.fills = layer.fills_of(mask.dtype for mask in operands.masks)
        self.queries, self.qk_size = code.sizes(operands.q.shape[2:])
        self.key_count, self.v_size = code.sizes(operands.values.shape[2:])
        self.group = code.size(operands.group)
        self.lanes = Lanes(code.target.lanes, code.target.lanes)
        if layer.scale is None:
            self.scale = 1 / code.integer(larger(self.qk_size, 1)).cast(F32).intrinsic("sqrt")
        else:
            self.scale = code.constant(layer.scale, F32)
        # Weights are normalised last. Until then a power of two below 1 / keys keeps their sum
        # under 1, so that huge values do not overflow where their weighted mean would not.
        exponent = code.integer(larger(self.key_count, 1)).cast(F32).bits(I32) & 0x7F800000
        self.weight_scale = 0.5 / exponent.bits(F32)

    def span(self, sample: Int, query: Int) -> tuple[Int, Int]:
        """The start and the end of the keys that causality and the bounds leave to a query."""
        ends = [self.key_count, 0]
        for side, view in enumerate(self.operands.bounds):
            bound = at(self.code, view, sample, query).load()
            ends[side] = larger(smaller(bound, self.key_count), 0)
        return ends[1], smaller(ends[0], self.causal_end(query))

    def causal_end(self, query: Int) -> Int:
        if self.layer.causal == Causality.NONE:
            return self.key_count
        past = self.key_count - self.queries if self.layer.causal == Causality.LOWER_RIGHT else 0
        return larger(smaller(query + past + 1, self.key_count), 0)

    def score(self, product: Value, masks: Sequence[Value]) -> Value:
        score, softcap = product * self.scale, self.layer.softcap
        if softcap:
            score = maths.tanh(score / softcap) * softcap
        for mask, fill in zip(masks, self.fills, strict=True):
            score = score + mask if fill is None else mask.cast(BOOL).select(score, fill)
        return score

    def first_score(self, head: Int) -> Value:
        """Where a running maximum starts: at the head's sink."""
        if not self.operands.sinks:
            return self.code.constant(-math.inf, F32)
        return at(self.code, self.operands.sinks[0], head).load()

    def first_weight(self, head: Int, largest: Value) -> Value:
        """Where the total of the weights starts, given their maximum."""
        if not self.operands.sinks:
            return self.code.constant(0, F32)
        return maths.exp(self.first_score(head) - finite(largest)) * self.weight_scale

    def normaliser(self, total: Value) -> Value:
        """One over the weights' sum. With no weight at all, the result is NaN or zero."""
        if self.layer.zero_nan_weights:
            return (total > 0).select(1 / total, 0)
        excused = self.code.integer(self.key_count).equals(0) | self.layer.zero_masked_rows
        return (total.equals(0) & excused).select(0, 1 / total)

    def without_nan(self, weight: Value) -> Value:
        """For `zero_nan_weights`: NaN reaches only the total, and the normaliser is then zero."""
        return (weight > 0).select(weight, 0) if self.layer.zero_nan_weights else weight

    def splat(self, number: float) -> Value:
        return self.code.constant(number, F32, self.lanes.width)


def higher(largest: Value, score: Value) -> Value:
    """A running maximum that passes over NaN."""
    return (score > largest).select(score, largest)


def finite(largest: Value) -> Value:
    """What to subtract from scores. While all are -inf, subtracting that would give NaN."""
    return largest.equals(-math.inf).select(0, largest)
