"""The operators that the genai builder writes for gated linear attention and short convolutions."""

from lamella import layers
from lamella.errors import UnsupportedError
from lamella.formats.construction import Outputs
from lamella.formats.onnx.node import OnnxNode, microsoft
from lamella.formats.onnx.operators import attention
from lamella.formats.onnx.operators.microsoft import recast
from lamella.formats.onnx.operators.microsoft_attention import refuse
from lamella.formats.operators import complete
from lamella.graph import OutputSlot
from lamella.layers.normalization import NormalizationKind


def _require_defaults(node: OnnxNode, **defaults: int) -> None:
    for name, default in defaults.items():
        if node.integer(name, default) != default:
            raise UnsupportedError(f"its {name} must be {default}")


@microsoft("LinearAttention")
def linear_attention(node: OnnxNode) -> Outputs:
    refuse(node, inputs_from=6)
    _require_defaults(node, state_window=0)
    return attention.linear_attention(node)


@microsoft("CausalConvWithState")
def causal_convolution(node: OnnxNode) -> Outputs:
    refuse(node, inputs_from=4)
    _require_defaults(node, ndim=1, state_window=0)
    if not node.flag("channels_last"):
        return attention.causal_convolution(node)

    def channels_first(x: OutputSlot) -> OutputSlot:
        return node.transpose(
            node.reshape(x, node.shape(x, 0, 2), node.volume(x, 2, None)), 0, 2, 1
        )

    (x, weights), past = node.required(2), node.optional(3)
    inputs = channels_first(x), weights, node.optional(2), past and channels_first(past)
    results = attention.causal_convolution(recast(node, node.type, inputs))
    swapped = (node.transpose(y, 0, 2, 1) for y in complete(results, ()) if y)
    return [node.reshape(y, node.shape(y, 0, 2), node.shape(x, 2)) for y in swapped]


@microsoft("LinearAttentionGate")
def linear_attention_gate(node: OnnxNode) -> Outputs:
    (a, bias, scale), b = node.required(3), node.optional(3)
    step = node.activate("softplus", node.apply("add", node.widen(a), bias))
    return [node.like(node.apply("multiply", step, scale), a), b and node.activate("sigmoid", b)]


@microsoft("GatedDeltaNet")
def gated_delta_net(node: OnnxNode) -> Outputs:
    """Yang et al., 2024. Unlike LinearAttention's, its state is [batch, heads, width, depth]."""
    refuse(node, "state_update_capacity", inputs_from=9)
    if node.optional(3):
        raise UnsupportedError("sequences that are packed with cu_seqlens are not supported")
    decay, rate, state = map(node.optional, (4, 5, 6))
    attention.check_update_rule(node, decay, rate)
    given = node.required(3) if node.optional(1) else _unpacked(node, node.input(0), node.input(6))
    batch = node.size(state, 0) if state else node.shape(given[0], 0, -3)
    q, k, v = (node.reshape(node.widen(x), batch, [-1], node.shape(x, -2)) for x in given)
    if node.flag("qk_l2_norm"):
        is_kimi = node.text("gate_activation", "") in ("sigmoid", "kda")
        q, k = (_unit(node, x, 1e-6 if is_kimi else 1e-12) for x in (q, k))
    tokens = node.shape(v, 0, 3)
    decay = _decay(node, node.reshape(node.widen(decay), tokens, [-1])) if decay else None
    rate = rate and node.reshape(node.widen(rate), tokens)
    if node.choice("beta_activation", ("none", "sigmoid"), "none") != "none" and rate:
        rate = node.activate("sigmoid", rate)
    state = node.transpose(state, 0, 1, 3, 2) if state else node.like(0, q)
    layer = layers.LinearAttention(node.number("scale", 0.0) or None)
    y, state = node.add_many(layer, q, k, v, state, decay or node.like(0, q), rate)
    y = node.like(node.reshape(y, node.shape(given[2])), given[2])
    return [y, node.transpose(state, 0, 1, 3, 2)]


def _unpacked(node: OnnxNode, packed: OutputSlot, state: OutputSlot) -> list[OutputSlot]:
    start = node.apply("subtract", node.size(packed, -1), node.volume(state, 1, 3))
    both, v = node.slice(packed, -1, 0, start), node.slice(packed, -1, start)
    parts = zip((*node.add_many(layers.Split(-1, 2), both), v), (3, 3, 2), strict=True)
    return [node.reshape(x, node.shape(x, 0, -1), [-1], node.size(state, i)) for x, i in parts]


def _unit(node: OnnxNode, x: OutputSlot, epsilon: float) -> OutputSlot:
    squares = node.apply("add", node.reduce("sum", node.square(x), [-1]), epsilon)
    return node.apply("multiply", x, node.apply("rsqrt", squares))


def _decay(node: OnnxNode, x: OutputSlot) -> OutputSlot:
    kind = node.choice("gate_activation", ("none", "softplus", "qwen", "sigmoid", "kda"), "none")
    bound = node.number("gate_lower_bound", -5.0)
    if kind == "none":
        return x
    logarithm, bias = (node.reshape(node.input(i), node.size(x, 2), [-1]) for i in (7, 8))
    factor, x = node.apply("exp", logarithm), node.apply("add", x, bias)
    if kind in ("softplus", "qwen"):
        return node.apply("multiply", node.activate("softplus", x), node.apply("negate", factor))
    return node.linear(node.activate("sigmoid", node.apply("multiply", x, factor)), bound)


@microsoft("GatedRMSNorm")
def gated_normalization(node: OnnxNode) -> Outputs:
    """Each head is normalised alone, and has as many elements as there are scales."""
    x, scale, gate = map(node.widen, node.required(3))
    kind = node.choice("activation", ("silu", "swish", "sigmoid"), "silu").replace("swish", "silu")
    norm = layers.Normalization(NormalizationKind.RMS, (-1,), node.number("epsilon", 1e-5))
    heads = node.reshape(x, node.shape(x, 0, -1), [-1], node.shape(scale))
    y = node.reshape(node.add(norm, heads, scale), node.shape(x))
    return node.like(node.apply("multiply", y, node.activate(kind, gate)), node.input(0))


@microsoft("GatedAdd")
def gated_add(node: OnnxNode) -> Outputs:
    refuse(node, inputs_from=3)
    x, y, gate = node.required(3)
    return node.apply("add", x, node.apply("multiply", y, gate))
