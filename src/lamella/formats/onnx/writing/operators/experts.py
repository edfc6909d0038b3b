"""Mixtures of experts, as onnxruntime's MoE and QMoE."""

import math

import numpy as np

from lamella import layers
from lamella.errors import UnsupportedError
from lamella.formats.onnx.writing.draft import Draft, writes
from lamella.formats.onnx.writing.values import DraftNode, Value
from lamella.graph import Array
from lamella.layers.quantized_blocks import BlockLayout


@writes(layers.Experts)
def experts(draft: Draft, layer: layers.Experts, x: Value, scores: Value, *rest: Value) -> Value:
    up, up_bias, down, down_bias, *routing = rest
    attributes = {
        "k": layer.k,
        "normalize_routing_weights": int(layer.normalize),
        "activation_type": str(layer.activation),
        "activation_alpha": float(layer.alpha),
        "activation_beta": float(layer.beta),
        "swiglu_fusion": int(layer.is_gated),
    }
    if math.isfinite(layer.limit):
        attributes["swiglu_limit"] = float(layer.limit)
    operator, inputs = "MoE", list[Value | None]([x, scores, *rest])
    if layer.layouts:
        first, second = layer.layouts
        in_blocks = first.shape[1] > 1 or second.shape[1] > 1 or layer.accuracy_level > 0
        if in_blocks:
            size = max(first.block_size, second.block_size)
            attributes |= {"block_size": size, "accuracy_level": layer.accuracy_level}
        attributes["expert_weight_bits"] = first.bits
        if second.bits != first.bits:
            attributes["fc2_expert_weight_bits"] = second.bits
        if not (routing or layer.normalize):
            routing = [draft.add("Softmax", scores)]
        (w1, s1, z1), (w2, s2, z2) = (
            _stored(draft, layout, packed, x, in_blocks)
            for layout, packed in ((first, up), (second, down))
        )
        operator, inputs = "QMoE", [x, scores, w1, s1, up_bias, w2, s2, down_bias, *[None] * 3]
        inputs += z1, z2, None, *routing
    elif routing:
        raise UnsupportedError("MoE takes routing weights only with quantised experts")
    while inputs[-1] is None:
        inputs.pop()
    draft.require_opset(1, "com.microsoft")
    y = Value(x.dtype, x.shape)
    return draft.append(DraftNode(operator, inputs, [y], attributes, "com.microsoft"))[0]


def _stored(
    draft: Draft, layout: BlockLayout, packed: Value, x: Value, in_blocks: bool
) -> tuple[Value, Value, Value | None]:
    """The weights, the scales and any zero points."""
    if packed.constant is None or layout.zero_type == "float32":
        raise UnsupportedError("its weights must be constants, with whole zero points")
    each = [layout.unpack(matrix, np.arange(layout.columns)) for matrix in packed.constant]
    values, scales, zeros = map(np.stack, zip(*each, strict=True))
    values = values.reshape(*values.shape[:2], -1)[..., : -(-layout.depth * layout.bits // 8)]
    if not in_blocks:
        scales, zeros = scales[..., 0], zeros[..., 0]
    given = draft.value(_paired(zeros) if layout.bits == 4 else zeros) if layout.zero_type else None
    return draft.value(values), draft.like(draft.value(scales), x), given


def _paired(nibbles: Array) -> Array:
    even = np.pad(nibbles, [(0, 0)] * (nibbles.ndim - 1) + [(0, nibbles.shape[-1] % 2)])
    pairs: Array = even[..., ::2] | even[..., 1::2] << 4
    return pairs
