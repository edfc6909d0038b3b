"""The operators that onnxruntime writes for its own layouts: channels in blocks, or last."""

import numpy as np
from onnx import AttributeProto

from lamella import layers
from lamella.errors import UnsupportedError
from lamella.formats.construction import Outputs
from lamella.formats.onnx.blocking import ADVICE, DOMAIN, Blocking
from lamella.formats.onnx.node import DOMAINS, OnnxNode
from lamella.formats.onnx.operators.microsoft import (
    as_standard,
    finish_convolution,
    recast,
    with_channels_last,
)
from lamella.layers.interpolation import Interpolation
from lamella.layers.resize import Coordinates, Rounding
from lamella.layers.rules import require

blocked = DOMAINS[DOMAIN].register
_POOLS = ("AveragePool", "GlobalAveragePool", "GlobalMaxPool", "MaxPool")


def _blocking(node: OnnxNode) -> Blocking:
    if node.scope.blocking is None:
        raise UnsupportedError(f"the blocked layout cannot be used in a function; {ADVICE}")
    return node.scope.blocking


@blocked("ReorderInput")
def into_blocks(node: OnnxNode) -> Outputs:
    """The Pad adds nothing, and is optimised away, unless real channels have weights of zero."""
    x, blocking = node.input(0), _blocking(node)
    x = node.transpose(x, 0, 3, 1, 2) if node.flag("channels_last") else x
    added = node.apply("modulo", node.apply("subtract", 0, node.size(x, 1)), blocking.block)
    extra = node.apply("subtract", added, blocking.padding(node.proto.output[0]))
    return node.add(layers.Pad(), x, node.join([0] * 5, extra, [0] * 2))


@blocked("ReorderOutput")
def out_of_blocks(node: OnnxNode) -> Outputs:
    x, channels = node.input(0), node.count("channels")
    if channels != _blocking(node).width(node.proto.input[0]):
        x = node.slice(x, 1, 0, channels)
    return node.transpose(x, 0, 2, 3, 1) if node.flag("channels_last") else x


@blocked("Conv")
def convolution(node: OnnxNode) -> Outputs:
    blocking, output = _blocking(node), node.proto.output[0]
    filters, count = blocking.filters[output], blocking.width(output)
    inputs = blocking.width(node.proto.input[0]) if filters.input_is_blocked else None
    weights = np.ascontiguousarray(filters.plain(blocking.block)[:count, :inputs])
    weights.flags.writeable = False
    bias = node.optional(2) and node.constant(node.constant_at(2)[:count])
    placement = (*node.integers("strides", ()), *(1 + n for n in node.integers("pads", ())))
    if filters.is_depthwise and weights[0].size == 1 and {*placement} <= {1}:
        # It was a batch norm or a Mul. As arithmetic, it can join its neighbour's kernel.
        node.ignore("auto_pad", "dilations", "group", "kernel_shape")
        y = node.apply("multiply", node.input(0), node.constant(weights[:, 0]))
        return finish_convolution(node, node.apply("add", y, node.along(bias, y, 1)) if bias else y)
    plain = recast(node, "Conv", [node.input(0), node.constant(weights), bias])
    if filters.is_depthwise:
        group = AttributeProto(name="group", type=AttributeProto.INT, i=count)
        plain.attributes = {**node.attributes, "group": group}
    return finish_convolution(node, as_standard(plain, "Conv", plain.inputs))


@blocked(*_POOLS)
def pooling(node: OnnxNode) -> Outputs:
    _blocking(node)
    return as_standard(node, node.type, node.required(1))


@blocked("Upsample")
def upsample(node: OnnxNode) -> Outputs:
    _blocking(node)
    scales, mode = node.integers("scales"), node.choice("mode", ("nearest", "linear"), "nearest")
    require(scales[:2] == (1, 1), f"only the height and width can grow, but scales is {scales}")
    coordinates = node.member("coordinate_transformation_mode", Coordinates.ASYMMETRIC)
    layer = layers.Resize(Interpolation(mode), coordinates, Rounding.FLOOR)
    return node.add(layer, node.input(0), np.array(scales, np.float32))


@DOMAINS["com.ms.internal.nhwc"].register(*_POOLS)
def channels_last_pooling(node: OnnxNode) -> Outputs:
    """The CPU provider writes these for float16 on Arm. No file from there has been tried."""
    return with_channels_last(node, node.type, node.required(1))
