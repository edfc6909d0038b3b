"""Mixtures of experts, with weights that are floats or have 2 to 8 bits."""

import numpy as np

from lamella import layers
from lamella.errors import UnsupportedError
from lamella.formats.construction import Outputs
from lamella.formats.onnx.node import OnnxNode, microsoft
from lamella.formula.operations import kind_of
from lamella.graph import Array, OutputSlot
from lamella.layers.experts import ExpertActivation
from lamella.layers.quantized_blocks import INT8_LEVEL, PANEL, BlockLayout, BlockMatMul
from lamella.layers.rules import require


def _layer(node: OnnxNode, third_matrix: int) -> layers.Experts:
    activation = node.text("activation_type", "relu")
    if activation not in list(ExpertActivation):
        raise UnsupportedError(f"its activation must be one of {', '.join(ExpertActivation)}")
    layer = layers.Experts(
        k=node.integer("k", 1),
        normalize=node.flag("normalize_routing_weights"),
        activation=ExpertActivation(activation),
        alpha=node.number("activation_alpha", 1.0),
        beta=node.number("activation_beta", 0.0),
        limit=node.number("swiglu_limit", np.inf),
    )
    for name in ("use_sparse_mixer", "swiglu_limit_after_activation"):
        if node.flag(name):
            raise UnsupportedError(f"{name} is for GPUs; export the model for the CPU")
    if (node.integer("swiglu_fusion", 0) != 1 and layer.is_gated) or node.optional(third_matrix):
        raise UnsupportedError(
            "gates and values must be interleaved in one matrix (swiglu_fusion=1); "
            "export the model for the CPU"
        )
    return layer


def _bias(node: OnnxNode, index: int, shape: OutputSlot | tuple[int, int]) -> OutputSlot:
    return node.optional(index) or node.add(layers.Expand(), node.like(0, node.input(0)), shape)


@microsoft("MoE")
def mixture_of_experts(node: OnnxNode) -> Outputs:
    layer, operands = _layer(node, 6), list[OutputSlot]()
    for index in (2, 4):
        matrix = node.input(index)
        if _is_declared_transposed(node, layer.is_gated):
            count, depth, columns = (value := node.constant_at(index)).shape
            matrix = node.constant(value.reshape(count, columns, depth))
        operands += matrix, _bias(node, index + 1, node.shape(matrix, 0, 2))
    return node.add(layer, *node.required(2), *operands)


def _is_declared_transposed(node: OnnxNode, is_gated: bool) -> bool:
    """Older files declare [experts, depth, columns], though the bytes lie as in newer ones."""
    up, up_bias, down, down_bias = map(node.known, range(2, 6))
    if up is None or down is None or not up.ndim == down.ndim == 3:
        return False
    if is_gated:
        return bool(up.shape[1] == down.shape[2])
    pairs = (up, up_bias), (down, down_bias)
    return any(bias is not None and bias.shape != matrix.shape[:2] for matrix, bias in pairs)


@microsoft("QMoE")
def quantized_mixture_of_experts(node: OnnxNode) -> Outputs:
    layer, routing = _layer(node, 8), node.optional(14)
    if node.text("quant_type", "int") != "int" or node.integer("weights_prepacked", 0) == 1:
        raise UnsupportedError("its weights must be plain integers; export the model for the CPU")
    # As in onnxruntime, a softmax is always over the chosen experts alone.
    layer.normalize = layer.normalize or routing is None
    scales = node.constant_at(3), node.constant_at(6)
    fits = all(x.ndim in (2, 3) and x.size > 0 and kind_of(x.dtype) == "f" for x in scales)
    require(fits, "the scales must be floats, of [experts, columns] or [experts, columns, blocks]")
    depths = scales[1].shape[1], scales[0].shape[1] // (1 + layer.is_gated)
    node.ignore("fc3_expert_weight_bits")
    layouts, operands = list[BlockLayout](), list[OutputSlot]()
    for index, (own, depth) in enumerate(zip(scales, depths, strict=True)):
        layout, matrices = _packed(node, index, own, depth)
        layouts.append(layout)
        operands += node.constant(matrices), _bias(node, 4 + 3 * index, (len(own), layout.columns))
    layer.layouts = tuple(layouts)
    if node.integer("accuracy_level", 0) == INT8_LEVEL and scales[0].ndim == 3:
        layer.accuracy_level = INT8_LEVEL
    return node.add(layer, *node.required(2), *operands, routing)


def _packed(node: OnnxNode, index: int, scales: Array, depth: int) -> tuple[BlockLayout, Array]:
    """One of the two products' matrices. Without blocks, each column is one block."""
    name, (count, columns) = f"fc{index + 1}", scales.shape[:2]
    bits = node.integer(f"{name}_expert_weight_bits", node.integer("expert_weight_bits", 4))
    if bits not in (2, 3, 4, 8):
        raise UnsupportedError(f"it must have 2, 3, 4 or 8 bits, not {bits}")
    blocks = scales.size // (count * columns)
    size = node.integer("block_size", 0) or depth // blocks
    size = size if blocks > 1 else -(-depth // 8) * 8
    fits = size > 0 == size % 8 and blocks == -(-depth // size)
    require(fits, f"{name} has {blocks} scales for {depth} weights, in blocks of {size}")
    values = _rows(node, 2 + 3 * index, (count, columns, depth), bits, f"{name}'s weights")
    stored = max(bits, 4)
    if stored != bits or blocks * size != depth:
        values = np.pad(_split(values, depth, bits), [(0, 0), (0, blocks * size - depth)])
        values = values[:, ::2] | values[:, 1::2] << 4 if stored == 4 else values
    zeros = np.full(scales.shape, 1 << (bits - 1), np.uint8)
    if node.optional(11 + index):
        rows = _rows(node, 11 + index, scales.shape, bits, f"{name}'s zero points")
        zeros = _split(rows, scales.shape[-1], bits)

    def in_panels(x: Array, *shape: int) -> Array:
        """All the experts' columns, with each expert's starting a panel."""
        x, spare = x.reshape(count, columns, -1), -columns % PANEL
        x = np.pad(x, [(0, 0), (0, spare), (0, 0)], "edge") if spare else x
        return x.reshape(count * (columns + spare), blocks, *shape)

    parts = in_panels(values, -1), in_panels(scales), in_panels(zeros)
    product, packed = BlockMatMul.packing(*parts, depth, stored)
    layout = product.layout._replace(columns=columns)
    return layout, packed.reshape(count, *layout.shape)


def _rows(node: OnnxNode, index: int, shape: tuple[int, ...], bits: int, what: str) -> Array:
    """An input whose last axis is packed into bytes, as a matrix."""
    data, wanted = node.constant_at(index), [*shape[:-1], -(-shape[-1] * bits // 8)]
    found = f"{data.dtype} {list(data.shape)}"
    require(found == f"uint8 {wanted}", f"{what} must be uint8 {wanted}, but are {found}")
    return data.reshape(-1, wanted[-1])


def _split(rows: Array, count: int, bits: int) -> Array:
    """A byte for each value. The first is in the lowest bits, and one may span two bytes."""
    digits = np.unpackbits(rows, 1, count * bits, "little").reshape(len(rows), count, bits)
    return np.packbits(digits, 2, "little")[..., 0]
