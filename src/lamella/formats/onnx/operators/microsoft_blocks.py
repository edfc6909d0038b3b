"""The operators whose weights onnxruntime has quantised in blocks, to 2, 4 or 8 bits."""

import numpy as np

from lamella import layers
from lamella.errors import UnsupportedError
from lamella.formats.construction import Outputs
from lamella.formats.onnx.node import OnnxNode, microsoft
from lamella.formats.quantized import unpack_bits
from lamella.formula.operations import kind_of
from lamella.graph import Array, OutputSlot, TensorDescription, constant_value, describe_layer
from lamella.graph.graph import ancestors
from lamella.graph.specialise import fold
from lamella.layers.quantized_blocks import INT8_LEVEL
from lamella.layers.rules import positive_axis, require

# What the 16 codes stand for in bitsandbytes' FP4, and in NF4 (Dettmers et al., 2023).
_FP4 = np.outer([1, -1], [0, 1 / 16, 8, 12, 4, 6, 2, 3]).ravel() / 12
_NF4 = (
    *(-1.0, -0.6961928, -0.52507305, -0.39491749, -0.28444138, -0.18477343, -0.091050036, 0.0),
    *(0.0795803, 0.1609302, 0.2461123, 0.33791524, 0.44070983, 0.562617, 0.72295684, 1.0),
)


def _stored(node: OnnxNode, index: int) -> Array:
    """An input that constants decide. Tied embeddings, for one, are a Reshape of other weights."""
    x, values = node.input(index), dict[OutputSlot, Array]()
    for layer in sorted(ancestors([x], set()), key=lambda layer: layer.id):
        if (value := constant_value(layer.outputs[0])) is not None:
            values[layer.outputs[0]] = value
        elif layer.sources and not layer.custom and all(s in values for s in layer.sources):
            inputs = [TensorDescription.of(values[source]) for source in layer.sources]
            results = fold(layer, inputs, describe_layer(layer, inputs))
            values.update(zip(layer.outputs, results or (), strict=False))
    if x not in values:
        raise UnsupportedError(f"its input {index} must be a constant")
    return values[x]


def _bits(node: OnnxNode) -> int:
    bits: int = node.integer("bits", 4)
    if bits not in (2, 4, 8):
        raise UnsupportedError(f"it must have 2, 4 or 8 bits, not {bits}")
    return bits


def _rows(data: Array, bits: int, rows: int, count: int, what: str) -> Array:
    """Bytes in which each row of `count` values starts a new byte, as a matrix."""
    length = -(-count * bits // 8)
    fits = data.dtype == np.uint8 and data.size == rows * length
    require(fits, f"{what} must be {rows} rows of {count} values of {bits} bits, as uint8")
    return data.reshape(rows, length)


def _unpacked(data: Array, bits: int, rows: int, count: int, what: str) -> Array:
    """uint8 [rows, count]."""
    length = _rows(data, bits, rows, count, what).shape[1]
    values = unpack_bits(data.ravel(), bits, data.size * 8 // bits, signed=False)
    return values.reshape(rows, length * 8 // bits)[:, :count]


@microsoft("MatMulNBits")
def blocked_matmul(node: OnnxNode) -> Outputs:
    """The weights are [N, blocks, bytes], and integer zero points are packed in the same way."""
    rows, columns, size = map(node.count, ("K", "N", "block_size"))
    level = node.integer("accuracy_level", 0)
    require(0 <= level <= INT8_LEVEL, f"accuracy_level must be from 0 to 4, but is {level}")
    if node.flag("weight_prepacked"):
        raise UnsupportedError("weight_prepacked is for one GPU's layout; export without it")
    bits, blocks, a, scales = _bits(node), -(-rows // size), node.input(0), _stored(node, 2)
    packed = _rows(_stored(node, 1), bits, columns, blocks * size, "the weights")
    require(scales.size == columns * blocks, f"there must be {columns * blocks} scales")
    require(kind_of(scales.dtype) == "f", f"the scales must be floats, not {scales.dtype}")
    scales = scales.reshape(columns, blocks)
    zeros = np.full(scales.shape, 2 ** (bits - 1), np.uint8)
    if node.optional(3):
        given = _stored(node, 3)
        if given.dtype == np.uint8:
            given = _unpacked(given, bits, columns, blocks, "the zero points")
        require(given.size == scales.size, "there must be a zero point for each scale")
        zeros = given.reshape(scales.shape)
    # onnxruntime keeps the activations as floats if there are float zero points or group indices.
    level = level if zeros.dtype == np.uint8 and not node.optional(4) else 0

    if node.optional(4) or bits == 2 or size % 8:
        weights = _unpacked(packed, bits, columns, blocks * size, "the weights").copy()
        plain = np.arange(rows) // size
        groups = _stored(node, 4).ravel()[:rows] if node.optional(4) else plain
        fits = groups.dtype.kind in "iu" and len(groups) == rows
        fits = fits and 0 <= groups.min() <= groups.max() < blocks
        require(fits, f"the group indices must be {rows} integers from 0 to {blocks - 1}")
        order = np.argsort(groups, kind="stable")
        if size % 8 or not np.array_equal(groups[order], plain):
            real = (weights[:, :rows] - zeros[:, groups].astype(np.float32)) * scales[:, groups]
            return node.add(layers.MatMul(), a, real.T.astype(scales.dtype), node.optional(5))
        if not np.array_equal(order, np.arange(rows)):
            # Sorting K by group, in both operands, makes the groups plain blocks again.
            a = node.add(layers.Gather(-1), _with_width(node, a, rows), order)
            weights[:, :rows] = weights[:, order]
        packed, bits = (weights, 8) if bits == 8 else (weights[:, ::2] | weights[:, 1::2] << 4, 4)

    values = packed.reshape(columns, blocks, -1)
    layer, matrix = layers.BlockMatMul.packing(values, scales, zeros, rows, bits)
    layer.accuracy_level = level
    tables = (x.sources[1] for x in node.network if isinstance(x, layers.BlockGather))
    tied = (x for x in tables if _equal(np.asarray(constant_value(x)), matrix))
    return node.add(layer, a, next(tied, matrix), node.optional(5))


def _equal(a: Array, b: Array) -> bool:
    """Panel by panel, since comparing all at once takes as much memory again."""
    return a.shape == b.shape and all(map(np.array_equal, a, b))


def _with_width(node: OnnxNode, x: OutputSlot, width: int) -> OutputSlot:
    """`x` itself, through a Reshape that fails unless its last axis has this size."""
    return node.reshape(x, node.shape(x, 0, -1), [width])


@microsoft("MatMulBnb4")
def codebook_matmul(node: OnnxNode) -> Outputs:
    """The codes are not evenly spaced, as the int4 kernel needs, so the weights become floats."""
    rows, columns, size = map(node.count, ("K", "N", "block_size"))
    kind, packed, scales = node.integer("quant_type"), _stored(node, 1), _stored(node, 2).ravel()
    node.ignore("training_mode")  # It keeps the real weights for a backward pass.
    require(kind in (0, 1), f"quant_type must be 0 for FP4 or 1 for NF4, but is {kind}")
    count = rows * columns
    pairs = _unpacked(packed, 4, 1, count + count % 2, "the weights").reshape(-1, 2)
    require(scales.size == -(-count // size), f"there must be {-(-count // size)} scales")
    codes = pairs[:, ::-1].ravel()[:count]  # The first of a pair is in the high bits.
    real = np.array((_FP4, _NF4)[kind], scales.dtype)[codes]
    real = (real * scales.repeat(min(size, count))[:count]).reshape(columns, rows)
    return node.add(layers.MatMul(), node.input(0), real.T if node.flag("transB", True) else real)


@microsoft("GatherBlockQuantized")
def blocked_gather(node: OnnxNode) -> Outputs:
    """The table stays quantised. Only what is gathered from it is unpacked and scaled."""
    data, scales = _stored(node, 0), _stored(node, 2)
    axis = positive_axis(node.integer("gather_axis", 0), data.ndim)
    blocked = positive_axis(node.integer("quantize_axis", 1), data.ndim)
    require(scales.ndim == data.ndim and data.size > 0, "it needs data, and scales of that rank")
    if (axis, blocked, data.ndim) == (0, 1, 2) and (rows := _embeddings(node, data, scales)):
        return rows
    codes, zeros, bits = _table(node, data, scales)
    length = codes.shape[blocked]
    size = min(node.integer("block_size", 128) or length, length)
    require(size > 0, "block_size cannot be negative")
    shape = (*codes.shape[:blocked], -(-length // size), *codes.shape[blocked + 1 :])
    fits = all(own in (1, wanted) for own, wanted in zip(scales.shape, shape, strict=True))
    require(fits, f"the scales must be {list(shape)}, but are {list(scales.shape)}")
    indices = places = node.vector(node.input(1))

    if axis == blocked:
        x = node.add(layers.Gather(axis), codes, indices)
        wrapped = node.apply("modulo", indices, length)
        places, inner = node.apply("floor_divide", wrapped, size), tuple[int, ...]()
    else:
        x, inner = _gathered_blocks(node, codes, indices, axis, blocked, size, bits), (1, 2)

    def parameter(table: Array) -> OutputSlot:
        if table.size == 1:
            return node.constant(table.astype(np.float32).reshape(()))
        chosen = node.add(layers.Gather(axis), np.broadcast_to(table, shape), places)
        chosen = node.cast(chosen, np.float32)
        return node.add(layers.Unsqueeze(), chosen, np.add(blocked, inner)) if inner else chosen

    if kind_of(data.dtype) == "f":
        meanings = np.arange(1 << bits, dtype=np.uint8).view(data.dtype).astype(np.float32)
        x = node.add(layers.Gather(), meanings, x)
    x = node.apply("subtract", node.cast(x, np.float32), parameter(zeros))
    y = node.cast(node.apply("multiply", x, parameter(scales)), scales.dtype)
    if inner:
        width = node.volume(y, blocked, blocked + 3)
        y = node.reshape(y, node.shape(y, 0, blocked), width, node.shape(y, blocked + 3))
        y = node.slice(y, blocked, 0, length)
    return node.reshape(y, codes.shape[:axis], node.shape(node.input(1)), codes.shape[axis + 1 :])


def _embeddings(node: OnnxNode, data: Array, scales: Array) -> OutputSlot | None:
    """Rows of the usual table. It is packed as MatMulNBits is, so a tied head can read it too."""
    bits, size, (count, length) = _bits(node), node.integer("block_size", 128), data.shape
    width = length * 8 // bits
    if data.dtype != np.uint8 or bits == 2 or size <= 0 or size % 8 or width % size:
        return None
    if scales.shape != (count, width // size) or kind_of(scales.dtype) != "f":
        return None
    zeros = None
    if node.optional(3):
        zeros = _unpacked(_stored(node, 3), bits, count, width // size, "the zero points")
    values = data.reshape(*scales.shape, -1)
    layer, matrix = layers.BlockGather.packing(values, scales, zeros, width, bits)
    return node.add(layer, node.input(1), matrix)


def _table(node: OnnxNode, data: Array, scales: Array) -> tuple[Array, Array, int]:
    """The table and its zero points as one unsigned code a byte, and the bits of a code."""
    bits, zeros = _bits(node), None if node.optional(3) is None else _stored(node, 3)
    require(data.itemsize == 1 and kind_of(data.dtype) in "fi", f"the data cannot be {data.dtype}")
    require(zeros is None or zeros.dtype == data.dtype, f"the zero points must be {data.dtype}")
    if kind_of(data.dtype) == "f":
        require(zeros is None, "floats have no zero points")
        return data.view(np.uint8), np.zeros(()), 4 if "float4" in data.dtype.name else 8
    if data.dtype == np.uint8:

        def unpacked(x: Array, *shape: int) -> Array:
            rows = data.size // data.shape[-1]
            return _unpacked(x, bits, rows, shape[-1], "the zero points").reshape(shape)

        codes = unpacked(data, *data.shape[:-1], data.shape[-1] * 8 // bits)
        if zeros is None:
            return codes, np.array(2 ** (bits - 1)), bits
        require(scales.shape[:-1] == data.shape[:-1], "each row must have its own scales")
        return codes, unpacked(zeros, *scales.shape), bits
    require("int4" in data.dtype.name, f"the data must be uint8 or of 4 bits, not {data.dtype}")
    require(zeros is None or zeros.shape == scales.shape, "each scale must have a zero point")
    shift = np.int8(8 * (data.dtype.name == "int4"))
    codes, zeros = (
        (x.astype(np.int8) + shift).view(np.uint8)
        for x in (data, np.zeros(1) if zeros is None else zeros)
    )
    return codes, zeros, 4


def _gathered_blocks(
    node: OnnxNode, codes: Array, indices: OutputSlot, axis: int, blocked: int, size: int, bits: int
) -> OutputSlot:
    """The gathered codes, with the axis `blocked` split into [blocks, codes in a byte, bytes].

    Neighbouring codes are packed into neighbouring bytes, so that one shift unpacks a vector.
    """
    before, (length, *after) = codes.shape[:blocked], codes.shape[blocked:]
    parts = 1 if size % (8 // bits) else 8 // bits
    if length % size:
        codes = np.pad(codes, [(0, -length % size * (a == blocked)) for a in range(codes.ndim)])
    shifts = np.arange(0, parts * bits, bits, dtype=np.uint8).reshape(-1, 1, *[1] * len(after))
    split = codes.reshape(*before, -1, parts, size // parts, *after)
    packed = np.bitwise_or.reduce(split << shifts, blocked + 1, keepdims=True)
    x = node.add(layers.Gather(axis + 2 * (axis > blocked)), packed, indices)
    if parts == 1:
        return x
    return node.apply("and", node.apply("shift_right", x, node.constant(shifts)), 2**bits - 1)
