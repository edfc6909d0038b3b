"""GroupQueryAttention: attention over a KV cache in which each sample has its own length."""

from typing import NamedTuple

import numpy as np

from lamella import layers
from lamella.errors import UnsupportedError
from lamella.formats.construction import Outputs
from lamella.formats.onnx.node import OnnxNode, microsoft
from lamella.formats.onnx.operators import heads
from lamella.formats.onnx.operators.microsoft_attention import refuse, scoring_of
from lamella.graph import OutputSlot
from lamella.layers.rules import require


class _Quantisation(NamedTuple):
    """Of a cache: symmetric, in int8 or in pairs of 4 bits that are offset by 8, the low first."""

    bits: int
    scale: OutputSlot  # [1 or heads, 1, 1 or head size]

    @staticmethod
    def of(node: OnnxNode, name: str, index: int) -> "_Quantisation | None":
        kind, bits = node.text(name, "NONE").upper(), node.integer("kv_cache_bit_width", 0)
        if kind == "NONE":
            return None
        require(kind in ("PER_TENSOR", "PER_CHANNEL"), f"{name} is {kind!r}, which is unknown")
        require(bits in (4, 8), f"with {name}, kv_cache_bit_width must be 4 or 8, but is {bits}")
        shape = [1, 1, 1] if kind == "PER_TENSOR" else [node.count("kv_num_heads"), 1, -1]
        return _Quantisation(bits, node.reshape(node.input(index), shape))

    def stored(self, node: OnnxNode, x: OutputSlot) -> OutputSlot:
        divisor = node.apply("where", node.apply("equal", self.scale, 0), 1, self.scale)
        y = node.apply("multiply", node.cast(x, "float32"), node.apply("reciprocal", divisor))
        half = 1 << self.bits - 1
        y = node.apply("minimum", node.apply("maximum", node.apply("round", y), -half), half - 1)
        if self.bits == 8:
            return node.cast(y, "int8")
        low, high = (node.add(layers.Slice(), y, [n], [2**62], [3], [2]) for n in (0, 1))
        return node.cast(node.apply("add", node.linear(high, 16, 16 * half + half), low), "uint8")

    def integers(self, node: OnnxNode, cache: OutputSlot) -> OutputSlot:
        if self.bits == 8:
            return cache
        shifts = node.constant(np.array([0, 4], np.uint8))
        both = node.apply("shift_right", node.add(layers.Unsqueeze(), cache, [4]), shifts)
        pairs = node.apply("subtract", node.cast(node.apply("and", both, 15), "int8"), 8)
        size = node.apply("multiply", node.size(cache, 3), 2)
        return node.reshape(pairs, node.shape(cache, 0, 3), size)

    def scaled(self, node: OnnxNode, x: OutputSlot) -> OutputSlot:
        """Queries or results take the scale, so that the cache is never dequantised."""
        count = node.count("num_heads")
        places = node.apply("multiply", node.count_to(count), node.size(self.scale, 0))
        scale = node.add(layers.Gather(), self.scale, node.apply("floor_divide", places, count))
        return node.apply("multiply", x, scale)


@microsoft("GroupQueryAttention")
def group_query_attention(node: OnnxNode) -> Outputs:
    refuse(node, "qk_output", inputs_from=14)
    # These count only with the inputs that were refused above, or with do_rotary.
    node.ignore("q_norm_epsilon", "k_norm_epsilon", "qk_norm_epsilon", "rotary_interleaved")
    lengths = node.apply("add", heads.per_sample(node, node.input(5)), 1)
    queries = node.size(node.input(0), 1)
    # A first prompt may be padded on the right, and is then longer than its sample.
    offsets = node.apply("maximum", node.apply("subtract", lengths, queries), 0)
    q, *new = _by_head(node, offsets, queries)
    of_keys = _Quantisation.of(node, "k_quant_type", 12)
    of_values = _Quantisation.of(node, "v_quant_type", 13)
    if (of_keys is None) != (of_values is None):
        raise UnsupportedError("quantising only one of the keys and the values is not supported")
    if of_keys and of_values:
        new = [of_keys.stored(node, new[0]), of_values.stored(node, new[1])]

    total = node.add(layers.Reshape(), node.cast(node.input(6), "int64"), [1])
    window, bias = node.integer("local_window_size", -1), node.optional(10)
    require(window != 0, "local_window_size must be positive, or -1 for no window")
    if is_windowed := node.flag("sliding_window_cache"):
        require(window > 0, "sliding_window_cache needs a local_window_size")
        # From here on, positions count from the oldest token that is still in the cache.
        # A session's cache starts empty, and grows until it has room for the window.
        past = node.size(node.input(3), 2)
        room = node.apply("maximum", past, window)
        before, after = (_evicted(node, x, room, window) for x in (offsets, lengths))
        offsets, lengths, dropped = (
            node.apply("subtract", x, before) for x in (offsets, lengths, after)
        )
        kept = node.apply("maximum", past, node.apply("minimum", total, window))
        total = node.apply("minimum", total, node.apply("add", room, queries))
        bias = bias and _columns(node, bias, before, total)
    caches = [
        _written(node, node.optional(i), x, offsets, total) for i, x in enumerate(new, start=3)
    ]
    k, v = (node.slice(x, 2, 0, total) for x in caches)
    # Unlike the other operators, this one leaves hidden keys out, whatever their scores.
    keys, ends = node.count_to(total), lengths
    places = node.apply("add", offsets, node.add(layers.Unsqueeze(), node.count_to(queries), [1]))
    if node.flag("causal", True):
        ends = node.apply("minimum", node.apply("add", places, 1), lengths)
    # The CPU back end takes these comparisons as bounds, and never builds the masks.
    visible = [node.apply("less", keys, ends)]
    if window > 0:
        visible.append(node.apply("greater_equal", keys, node.apply("add", places, 1 - window)))
    scoring, sinks = scoring_of(node), node.optional(11)
    if node.integer("smooth_softmax", 0) == 1 and sinks is None:
        sinks = node.like([0], q)
    layer = layers.Attention(
        scoring.scale, softcap=scoring.softcap, zero_masked_rows=True, has_sinks=bool(sinks)
    )
    extras = [*filter(None, (sinks, bias))]
    if of_keys and of_values:
        k, v = of_keys.integers(node, k), of_values.integers(node, v)
        wide, k, v, *extras = (node.cast(x, "float32") for x in (q, k, v, *extras))
        y = node.add(layer, of_keys.scaled(node, wide), k, v, *extras, *visible)
        y = node.like(of_values.scaled(node, y), q)
    else:
        y = node.add(layer, q, k, v, *extras, *visible)
    if is_windowed:  # A session does this by moving the cache's start.
        shifts = node.apply("negate", dropped)
        caches = [_written(node, node.slice(x, 2, 0, 0), x, shifts, kept) for x in caches]
    return [heads.merge_heads(node, y), *caches]


def _by_head(node: OnnxNode, offsets: OutputSlot, queries: OutputSlot) -> list[OutputSlot]:
    """The queries, and the new keys and values, after any rotation."""
    counts = [node.count(f"{name}_heads") for name in ("num", "kv_num", "kv_num")]
    is_packed = node.optional(1) is None
    if is_packed:  # Queries and keys stay together, to be rotated by one kernel.
        packed = heads.split_heads(node, node.input(0), heads=sum(counts))
        *turning, v = node.add_many(layers.Split(1, 2), packed, [sum(counts[:2]), counts[2]])
    else:
        pairs = zip(node.required(3), counts, strict=True)
        *turning, v = (heads.split_heads(node, x, heads=count) for x, count in pairs)
    if node.flag("do_rotary"):
        turning = _rotated(node, offsets, queries, turning)
    return [*(node.add_many(layers.Split(1, 2), *turning, counts[:2]) if is_packed else turning), v]


def _rotated(
    node: OnnxNode, offsets: OutputSlot, queries: OutputSlot, tensors: list[OutputSlot]
) -> list[OutputSlot]:
    positions = node.optional(9)
    if positions is None:
        steps = node.count_to(queries)
        positions = node.apply("add", node.add(layers.Reshape(), offsets, [-1, 1]), steps)
    cos, sin = (node.add(layers.Gather(), node.input(index), positions) for index in (7, 8))
    width = node.apply("multiply", node.size(cos, -1), 2)
    interleaved = node.flag("rotary_interleaved")
    return [heads.rotate(node, x, cos, sin, interleaved=interleaved, width=width) for x in tensors]


def _evicted(node: OnnxNode, tokens: OutputSlot, room: OutputSlot, window: int) -> OutputSlot:
    """How many tokens a windowed cache has dropped. When it is full, only the window stays."""
    step = node.apply("maximum", node.apply("subtract", room, window - 1), 1)
    beyond = node.apply("maximum", node.apply("subtract", tokens, window), 0)
    return node.apply("multiply", node.apply("floor_divide", beyond, step), step)


def _columns(node: OnnxNode, bias: OutputSlot, first: OutputSlot, count: OutputSlot) -> OutputSlot:
    """Of a bias that has a column for every token so far: each sample's, from its `first` on."""
    places = node.apply("add", first, node.count_to(count))
    places = node.apply("minimum", places, node.apply("subtract", node.size(bias, 3), 1))
    rows = node.join(node.size(first, 0), node.shape(bias, 1, 3), 1)
    bias, places = (node.add(layers.Expand(), x, rows) for x in (bias, places))
    return node.add(layers.GatherElements(3), bias, places)


def _written(
    node: OnnxNode, past: OutputSlot | None, new: OutputSlot, offsets: OutputSlot, total: OutputSlot
) -> OutputSlot:
    """The new KV cache: each sample's past up to its offset, the new entries, and then zeros."""
    if past is None:
        return new
    return node.add(
        layers.CacheUpdate(2), past, new, node.add(layers.Reshape(), offsets, [-1]), total
    )
