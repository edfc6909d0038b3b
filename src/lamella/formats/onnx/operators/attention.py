"""The standard's attention operators, and their helpers."""

import math

import numpy as np

from lamella import layers
from lamella.errors import ModelError
from lamella.formats.construction import Outputs
from lamella.formats.onnx.branching import branch, by_rank
from lamella.formats.onnx.graph import read_bodies
from lamella.formats.onnx.node import DOMAINS, OnnxNode, operator
from lamella.formats.onnx.operators import heads
from lamella.graph import OutputSlot
from lamella.layers.attention import AdditiveMask


def _with_heads(node: OnnxNode, x: OutputSlot, attribute: str) -> OutputSlot:
    """A tensor that is packed if its rank is 3, as one of rank 4."""
    if not node.integer(attribute, 0):
        return x
    return by_rank(node, {3: heads.split_heads(node, x, heads=node.count(attribute)), 4: x}, x)


def packed_like(node: OnnxNode, y: OutputSlot, x: OutputSlot) -> OutputSlot:
    """`y` with its heads merged, if those of `x` are."""
    return by_rank(node, {3: heads.merge_heads(node, y), 4: y}, x, y)


@operator("Attention")
def attention(node: OnnxNode) -> Outputs:
    node.ignore("softmax_precision")  # The softmax is computed in float32 or wider.
    q = _with_heads(node, node.input(0), "q_num_heads")
    k, v = (_with_heads(node, node.input(index), "kv_num_heads") for index in (1, 2))
    past, past_values, lengths = map(node.optional, (4, 5, 6))
    if (past is None) != (past_values is None) or (past and lengths):
        raise ModelError("past_key and past_value go together, and not with nonpad_kv_seqlen")
    k, v = heads.appended(node, past, k), heads.appended(node, past_values, v)
    left, right = (node.integer(f"{side}_window_size", -1) for side in ("left", "right"))
    stage, causal = node.integer("qk_matmul_output_mode", 0), node.flag("is_causal")
    if min(left, right) < -1 or stage not in range(4):
        raise ModelError("window sizes must be at least -1, and qk_matmul_output_mode 0 to 3")

    masks, offset = [_given_mask(node, q, k)], past and node.size(past, 2)
    if lengths is not None:
        lengths = heads.per_sample(node, lengths)
        offset = node.apply("subtract", lengths, node.size(q, 2))
        real = node.apply("less", node.count_to(node.size(k, 2)), lengths)
        masks.append(heads.mask_from(node, real, q))
    if causal and (lengths or node.wants(3)):
        causal, right = False, 0
    mask = heads.combined(node, [*masks, heads.band(node, q, k, offset, left, right)])

    scoring = heads.Scoring(node.number("scale", None), max(node.number("softcap", 0.0), 0.0))
    y = scoring.attend(node, q, k, node.like(v, q), mask, causal=causal, past=past)
    if node.integer("q_num_heads", 0):
        y = packed_like(node, y, node.input(0))
    return [y, k, v, scoring.stages(node, q, k, mask)[stage] if node.wants(3) else None]


def _given_mask(node: OnnxNode, q: OutputSlot, k: OutputSlot) -> OutputSlot | None:
    if node.optional(3) is None:
        return None
    mask = node.like(node.add(AdditiveMask(), node.input(3)), q)
    if node.opset < 24:
        return mask
    # A scalar has no last axis, and so no keys that it leaves out.
    lengths = node.join(node.size(k, 2), node.shape(mask))
    missing = node.apply("subtract", node.size(k, 2), node.add(layers.Gather(), lengths, [-1]))
    pads = node.join([0], missing)
    padded = node.add(layers.Pad(), mask, pads, node.like(-math.inf, mask), [-1])
    return branch(node, node.apply("greater", missing, 0), padded, mask, mask, missing)


@DOMAINS["ai.onnx.preview"].register("FlexAttention")
def flex_attention(node: OnnxNode) -> Outputs:
    q, k, v = node.required(3)
    scoring = heads.Scoring(node.number("scale", None))
    precision = node.dtype("softmax_precision", None)
    if not node.has("score_mod") and not node.has("prob_mod"):
        return scoring.attend(node, q, k, v)
    scores = scoring.stages(node, node.widen(q), k, None)[0]
    if precision is not None:
        scores = node.cast(scores, precision)
    weights = node.add(layers.Softmax(), _modified(node, "score_mod", scores))
    weights = _modified(node, "prob_mod", weights)
    return node.like(heads.grouped_product(node, weights, node.like(v, weights)), q)


def _modified(node: OnnxNode, name: str, x: OutputSlot) -> OutputSlot:
    if not node.has(name):
        return x
    (body,), captured = read_bodies(node, name)
    if len(body.inputs) != 1 + len(captured) or len(body.outputs) != 1:
        raise ModelError(f"{name} must have one input and one output")
    # An If that is always taken is a call, and planning puts the body in its place.
    return node.add(layers.If(body, body.copy()), np.True_, x, *captured)


@operator("RotaryEmbedding")
def rotary_embedding(node: OnnxNode) -> Outputs:
    (x, cos, sin), positions = node.required(3), node.optional(3)
    if positions is not None:
        cos, sin = (node.add(layers.Gather(), table, positions) for table in (cos, sin))
    width = node.integer("rotary_embedding_dim", 0)
    y = heads.rotate(
        node,
        _with_heads(node, x, "num_heads"),
        cos,
        sin,
        interleaved=node.flag("interleaved"),
        width=node.constant([width]) if width else None,
    )
    return packed_like(node, y, x) if node.integer("num_heads", 0) else y


def check_update_rule(node: OnnxNode, decay: OutputSlot | None, rate: OutputSlot | None) -> None:
    rule = node.choice("update_rule", ("linear", "gated", "delta", "gated_delta"), "gated_delta")
    node.ignore("chunk_size")  # A hint for speed.
    if ("gated" in rule) != bool(decay) or ("delta" in rule) != bool(rate):
        raise ModelError(
            f"the rule is {rule!r}, but exactly the gated rules take a decay, "
            "and exactly the delta rules a beta"
        )


@operator("LinearAttention")
def linear_attention(node: OnnxNode) -> Outputs:
    state, decay, rate = map(node.optional, (3, 4, 5))
    check_update_rule(node, decay, rate)
    counts = [node.count(name) for name in ("q_num_heads", "kv_num_heads")]
    own_count = node.integer("v_num_heads", 0)
    counts.append(node.count("v_num_heads") if own_count else counts[1])

    def split(x: OutputSlot, count: int) -> OutputSlot:
        return node.add(layers.Reshape(), x, [0, 0, count, -1])

    q, k, v = map(split, node.required(3), counts)
    if node.domain:  # In onnxruntime's operator, the keys may have fewer heads than the values.
        k = node.add(layers.Reshape(), node.input(1), node.join([0, 0, -1], node.size(q, 3)))
    decay = node.like(0, q) if decay is None else split(decay, counts[2])
    layer = layers.LinearAttention(node.number("scale", 0.0) or None, history=node.wants(2))
    y, *states = node.add_many(layer, q, k, v, state or node.like(0, q), decay, rate)
    return [node.add(layers.Reshape(), y, [0, 0, -1]), *states]


@operator("CausalConvWithState")
def causal_convolution(node: OnnxNode) -> Outputs:
    (x, weights), bias, past = node.required(2), node.optional(2), node.optional(3)
    dilation = node.count("dilation", 1)
    activation = node.choice("activation", ("none", "silu", "swish"), "none")
    memory = node.apply("multiply", node.apply("subtract", node.size(weights, 2), 1), dilation)
    shape = node.join(node.shape(x, 0, 2), memory)
    past = node.add(layers.Expand(), past or node.like(0, x), shape)
    whole = node.concat(2, past, x)

    stored = node.known(1)
    if stored is not None and stored.ndim == 3:
        # The padding gives a window even to an empty input. Its result is cut off below.
        layer = layers.Convolution(groups=len(stored), dilation=dilation, post_padding=1)
        y = node.add(layer, node.widen(whole), node.widen(weights), bias and node.widen(bias))
    else:
        # A Convolution must know its groups, and these weights come only with the run. So the
        # taps are gathered, as [batch, channels, length, taps], and meet the weights in a product.
        starts = node.add(layers.Unsqueeze(), node.count_to(node.size(x, 2)), [1])
        taps = node.apply("multiply", node.count_to(node.size(weights, 2)), dilation)
        windows = node.add(layers.Gather(2), node.widen(whole), node.apply("add", starts, taps))
        columns = node.transpose(node.widen(weights), 0, 2, 1)
        y = node.add(layers.Squeeze(), node.add(layers.MatMul(), windows, columns), [3])
        if bias is not None:
            y = node.apply("add", y, node.add(layers.Unsqueeze(), node.widen(bias), [1]))
    if activation != "none":
        y = node.activate("silu", y)
    y = node.slice(y, 2, 0, node.size(x, 2))
    return [node.like(y, x), node.slice(whole, 2, node.size(x, 2))]
