"""The attention operators that onnxruntime's optimisers and model builders write."""

import numpy as np

from lamella import layers
from lamella.errors import UnsupportedError
from lamella.formats.construction import Outputs
from lamella.formats.onnx.branching import branch, by_rank
from lamella.formats.onnx.node import OnnxNode, microsoft
from lamella.formats.onnx.operators import heads
from lamella.formats.onnx.operators.attention import packed_like
from lamella.graph import OutputSlot
from lamella.layers.rules import require


def refuse(node: OnnxNode, *flags: str, inputs_from: int) -> None:
    for name in flags:
        if node.flag(name):
            raise UnsupportedError(f"{name} is not supported")
    for index in range(inputs_from, len(node.inputs)):
        if node.optional(index) is not None:
            raise UnsupportedError(f"its input {index} is not supported")


def scoring_of(node: OnnxNode) -> heads.Scoring:
    return heads.Scoring(node.number("scale", 0.0) or None, max(node.number("softcap", 0.0), 0.0))


@microsoft("Attention")
def projected_attention(node: OnnxNode) -> Outputs:
    packed = node.add(layers.MatMul(), *node.required(2), node.optional(2))
    return attend_to_projection(node, packed)


def attend_to_projection(node: OnnxNode, packed: OutputSlot) -> Outputs:
    """The rest of Attention, given its queries, keys and values side by side."""
    refuse(node, "do_rotary", "past_present_share_buffer", inputs_from=7)
    node.ignore("rotary_embedding_dim")  # It counts only with do_rotary.
    widths = node.integers("qkv_hidden_sizes", ()) or None
    q, k, v = (
        heads.split_heads(node, x, heads=node.count("num_heads"))
        for x in node.add_many(layers.Split(2, 3), packed, widths)
    )
    past, present = node.optional(4), None
    if past or node.wants(1):
        present = node.concat(0, *(node.add(layers.Unsqueeze(), x, [0]) for x in (k, v)))
    if past and present:  # One Concat, which a session does in place.
        present = node.concat(3, past, present)
        k, v, past = (
            node.add(layers.Squeeze(), node.slice(x, 0, index, index + 1), [0])
            for x, index in ((present, 0), (present, 1), (past, 0))
        )
    mask = additive_mask(node, q, k, node.optional(3), node.optional(5))
    y = scoring_of(node).attend(node, q, k, v, mask, causal=node.flag("unidirectional"), past=past)
    return [heads.merge_heads(node, y), present]


def additive_mask(
    node: OnnxNode,
    q: OutputSlot,
    k: OutputSlot,
    padding: OutputSlot | None,
    bias: OutputSlot | None,
) -> OutputSlot | None:
    """What Attention and MultiHeadAttention add to their scores."""
    fill = node.number("mask_filter_value", -10000.0)
    if padding is None:
        return bias
    allowed = _allowed(node, node.cast(padding, "int32"), q, k)
    return heads.combined(node, [heads.mask_from(node, allowed, q, fill), bias])


def _allowed(node: OnnxNode, padding: OutputSlot, q: OutputSlot, k: OutputSlot) -> OutputSlot:
    """The keys that each query sees. The rank of `padding` says how it is to be read."""
    keys = node.size(k, 2)
    rows = node.slice(padding, 2, node.apply("subtract", keys, node.size(q, 2)), keys)
    forms = {
        2: node.apply("greater", node.add(layers.Unsqueeze(), padding, [1, 2]), 0),
        1: _between_indices(node, padding, q, k),
        3: node.apply("greater", node.add(layers.Unsqueeze(), padding, [1]), 0),
        4: node.apply("greater", node.slice(rows, 3, 0, keys), 0),
    }
    return by_rank(node, forms, padding, q, k)


def _between_indices(
    node: OnnxNode, indices: OutputSlot, q: OutputSlot, k: OutputSlot
) -> OutputSlot:
    """The keys that a vector allows. It holds each sample's end, and maybe then each one's start.

    A third form, of 3 * batch + 2 elements, follows the ends with offsets that only repeat them.
    """
    batch, keys = node.size(q, 0), node.count_to(node.size(k, 2))
    ends = heads.per_sample(node, node.reshape(node.slice(indices, 0, 0, batch), batch))
    starts = heads.per_sample(node, node.slice(indices, 0, batch))
    before_end = node.apply("less", keys, ends)
    between = node.apply("and", node.apply("greater_equal", keys, starts), before_end)
    has_starts = node.apply("equal", node.size(indices, 0), node.apply("multiply", batch, 2))
    return branch(node, has_starts, between, before_end, indices, batch, keys)


@microsoft("RotaryEmbedding")
def rotary_embedding(node: OnnxNode) -> Outputs:
    x, positions, *tables = node.required(4)
    # A single position is that of the first token.
    first = node.add(layers.Reshape(), positions, [1, 1])
    counted_on = node.apply("add", first, node.like(node.count_to(node.size(x, -2)), first))
    positions = by_rank(node, {2: positions, 1: counted_on}, positions, x)
    return _rotary(node, *(node.add(layers.Gather(), table, positions) for table in tables))


@microsoft("MRotaryEmbedding")
def multimodal_rotary_embedding(node: OnnxNode) -> Outputs:
    """Each frequency follows one of three positions: time, height or width (Wang et al., 2024)."""
    _, positions, *tables = node.required(4)
    sections, layout = node.integers("mrope_section"), node.integer("mrope_layout", 0)
    fits = len(sections) == 3 and all(0 <= n < 1 << 16 for n in sections) and layout in (0, 1)
    require(fits, "mrope_section must have three counts, and mrope_layout must be 0 or 1")
    streams = np.repeat(range(3), sections)
    if layout:  # They take turns, and time has whatever the other two leave.
        turn, stream = divmod(np.arange(len(streams)), 3)
        streams = np.where(turn < np.take(sections, stream), stream, 0)
    chosen = node.add(layers.Gather(2), node.transpose(positions, 1, 2, 0), streams)
    rows = node.reshape(chosen, [-1, len(streams)])
    angles = (node.add(layers.GatherElements(0), table, rows) for table in tables)
    return _rotary(node, *(node.reshape(x, node.shape(chosen)) for x in angles))


def _rotary(node: OnnxNode, cos: OutputSlot, sin: OutputSlot) -> OutputSlot:
    refuse(node, "is_packed_batching", inputs_from=4)
    if node.number("scale", 1.0) != 1:
        raise UnsupportedError("a scale other than 1 is not supported")
    x, table = node.input(0), node.input(2)
    count, width = node.integer("num_heads", 0), node.integer("rotary_embedding_dim", 0)
    head_size = (-1,) if count else node.apply("multiply", node.size(table, 1), 2)
    split = heads.split_heads(node, x, heads=count or -1, head_size=head_size)
    y = heads.rotate(
        node,
        by_rank(node, {3: split, 4: x}, x, table),
        cos,
        sin,
        interleaved=node.flag("interleaved"),
        width=node.constant([width]) if width else None,
    )
    return packed_like(node, y, x)
