"""MultiHeadAttention, and its form for one token of a decoder."""

import numpy as np

from lamella import layers
from lamella.formats.construction import Outputs
from lamella.formats.onnx.branching import branch, by_rank
from lamella.formats.onnx.node import OnnxNode, microsoft
from lamella.formats.onnx.operators import heads
from lamella.formats.onnx.operators.microsoft_attention import additive_mask, refuse
from lamella.graph import OutputSlot


@microsoft("MultiHeadAttention")
def multi_head_attention(node: OnnxNode) -> Outputs:
    refuse(node, inputs_from=10)
    *separate, last = filter(None, (node.input(0), node.optional(1), node.optional(2)))
    pieces = [last]  # The last of the queries, keys and values that is given holds the others.
    if len(separate) < 2:
        pieces = node.add_many(layers.Split(3, 3 - len(separate)), last)
        pieces = [node.add(layers.Reshape(), x, [0, 0, -1]) for x in pieces]
    return _attend(node, [*separate, *pieces], *map(node.optional, range(3, 10)))


@microsoft("DecoderMaskedMultiHeadAttention")
def decoder_attention(node: OnnxNode) -> Outputs:
    refuse(node, inputs_from=11)
    node.ignore("output_qk", "past_present_share_buffer")  # The outputs and inputs say the same.
    is_packed = node.optional(1) is None
    qkv = node.add_many(layers.Split(2, 3), node.input(0)) if is_packed else node.required(3)
    # Input 8, the number of beams, is also a size of input 9.
    return _attend(node, qkv, *map(node.optional, (10, 3, 4, 5, 6, 7, 9)))


def _attend(node: OnnxNode, qkv: list[OutputSlot], *optional: OutputSlot | None) -> Outputs:
    bias, padding, added, past, past_values, length, beams = optional
    (q, k, v), count = qkv, node.count("num_heads")

    def split(x: OutputSlot, bias: OutputSlot | None) -> OutputSlot:
        return heads.split_heads(node, node.apply("add", x, bias) if bias else x, heads=count)

    biases: list[OutputSlot | None] = [None] * 3
    if bias is not None:
        first = node.size(q, 2)
        second = node.apply("multiply", first, 2)
        spans = ((node.constant([0]), first), (first, second), (second, node.size(bias, 0)))
        biases = [node.slice(bias, 0, *span) for span in spans]
    # Keys and values of rank 4 come from a KV cache, and already include their bias.
    q = split(q, biases[0])
    k = by_rank(node, {4: k, 3: split(k, biases[1])}, k, biases[1])
    v = by_rank(node, {4: v, 3: split(v, biases[2])}, v, biases[2])
    if past and past_values and length:
        length = node.vector(length)
        (keys, k), (values, v) = (
            _in_buffer(node, buffer, new, length, beams)
            for buffer, new in ((past, k), (past_values, v))
        )
        past = node.slice(past, 2, 0, length)
    else:
        keys, values = k, v = heads.appended(node, past, k), heads.appended(node, past_values, v)

    scoring, causal = heads.Scoring(node.number("scale", 0.0) or None), node.flag("unidirectional")
    mask, scores = additive_mask(node, q, k, padding, added), None
    y = heads.merge_heads(node, scoring.attend(node, q, k, v, mask, causal=causal, past=past))
    if node.wants(3):
        later = heads.band(node, q, k, past and node.size(past, 2), -1, 0 if causal else -1)
        scores = scoring.stages(node, q, k, heads.combined(node, [mask, later]))[2]
        scores = node.apply("maximum", scores, float(np.finfo(np.float32).min))
    return [y, keys, values, scores]


def _in_buffer(
    node: OnnxNode,
    buffer: OutputSlot,
    new: OutputSlot,
    length: OutputSlot,
    beams: OutputSlot | None,
) -> tuple[OutputSlot, OutputSlot]:
    """A cache of fixed size with the new entries after its first `length`, and those in use.

    A beam search does not reorder such a cache. `beams` is [batch, beams, positions], and has the
    beam that holds each past entry. As in onnxruntime, it counts only for a single new token.
    """
    places = node.apply("add", node.positions(new, 2), length)
    buffer = node.add(layers.Scatter(axis=2), buffer, node.filled_like(places, new), new)
    used = node.slice(buffer, 2, 0, node.apply("add", length, node.size(new, 2)))
    if beams is None:
        return buffer, used
    width = node.size(beams, 1)
    is_step = node.apply("equal", node.size(new, 2), 1)
    is_search = node.apply("and", is_step, node.apply("greater", width, 1))
    own = node.add(layers.Unsqueeze(), node.count_to(node.size(used, 0)), [1])
    first = node.apply("subtract", own, node.apply("modulo", own, width))
    past = node.cast(node.slice(node.add(layers.Flatten(2), beams), 1, 0, length), np.int64)
    rows = node.concat(1, node.apply("add", first, past), own)
    rows = node.filled_like(node.add(layers.Unsqueeze(), rows, [1, 3]), used)
    followed = node.add(layers.GatherElements(0), used, rows)
    return buffer, branch(node, is_search, followed, used, used, beams, length, width)
