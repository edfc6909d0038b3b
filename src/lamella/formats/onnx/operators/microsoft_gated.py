"""The operators that the genai builder writes for gated linear attention and short convolutions."""

from lamella import layers
from lamella.errors import UnsupportedError
from lamella.formats.construction import Outputs
from lamella.formats.onnx.node import OnnxNode, microsoft
from lamella.formats.onnx.operators import attention
from lamella.formats.onnx.operators.microsoft_attention import refuse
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
    _require_defaults(node, ndim=1, state_window=0, channels_last=0)
    return attention.causal_convolution(node)


@microsoft("LinearAttentionGate")
def linear_attention_gate(node: OnnxNode) -> Outputs:
    (a, bias, scale), b = node.required(3), node.optional(3)
    step = node.activate("softplus", node.apply("add", node.widen(a), bias))
    return [node.like(node.apply("multiply", step, scale), a), b and node.activate("sigmoid", b)]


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
