"""Making, choosing and cropping boxes. PriorBox and DetectionOutput are Caffe's, lent by OpenCV."""

import numpy as np

from lamella import layers
from lamella.errors import UnsupportedError
from lamella.formats import compositions
from lamella.formats.caffe.definitions import Definition
from lamella.formats.caffe.node import OPERATORS as CAFFE_OPERATORS
from lamella.formats.caffe.node import CaffeNode, Feature
from lamella.formats.caffe.prototxt import Message
from lamella.formats.construction import Outputs
from lamella.formats.tensorflow.node import TensorFlowNode, operator
from lamella.formats.tensorflow.rewrites import SWAP_PAIRS
from lamella.graph import OutputSlot
from lamella.layers.rules import require


def _as_in_caffe(node: TensorFlowNode, inputs: list[Feature]) -> OutputSlot:
    name = node.origin.name
    definition = Definition(name, node.type, [], [name], node.settings, Message())
    inner = CaffeNode(node.network, definition, inputs, ())
    inner.layers = node.layers
    result = CAFFE_OPERATORS[node.type](inner)
    assert isinstance(result, Feature)
    return result.tensor


@operator(SWAP_PAIRS)
def swap_pairs(node: TensorFlowNode) -> Outputs:
    weights = node.constant_at(0)
    require(weights.ndim > 0 and weights.shape[-1] % 4 == 0, "boxes need four numbers each")
    return node.constant(weights[..., np.arange(weights.shape[-1]) ^ 1])


@operator("PriorBox")
def prior_box(node: TensorFlowNode) -> Outputs:
    node.settings.values.setdefault("clip", [True])  # OpenCV's default is not Caffe's.
    pictures = (node.transpose(x, 0, 3, 1, 2) for x in node.required(2))
    return _as_in_caffe(node, [Feature(x, 4) for x in pictures])


@operator("DetectionOutput")
def detection_output(node: TensorFlowNode) -> Outputs:
    image = [Feature(node.transpose(x, 0, 3, 1, 2), 4) for x in node.required()[3:]]
    return _as_in_caffe(node, [*map(Feature, node.required(3), (2, 2, 3)), *image])


@operator("CropAndResize")
def crop_and_resize(node: TensorFlowNode) -> Outputs:
    """OpenCV's form has three inputs: one picture, the rows of a DetectionOutput, and the size."""
    x, detected = node.cast(node.input(0), np.float32), len(node.inputs) == 3
    size = node.integers_at(2 if detected else 3)
    if node.settings.word("method", "bilinear") != "bilinear":
        raise UnsupportedError("only the method bilinear is supported")
    outside = node.settings.real("extrapolation_value", 0)
    pictures = None if detected else node.raw(2)
    return compositions.crop_and_resize(node, x, node.input(1), pictures, size, outside)


@operator(*(f"NonMaxSuppressionV{version}" for version in (2, 3, 4, 5)))
def non_max_suppression(node: TensorFlowNode) -> Outputs:
    """The chosen boxes' numbers, for V5 their scores, and from V4 on their count."""
    version = int(node.type[-1])
    boxes, scores, most, *thresholds = node.required(4 if version == 2 else 5)
    if version == 5 and node.constant_at(5).any():
        raise UnsupportedError("soft suppression is not supported")
    batched = (node.reshape(boxes, [1, -1, 4]), node.reshape(scores, [1, 1, -1]))
    rows = node.add(layers.NonMaxSuppression(), *batched, most, *thresholds)
    chosen = node.add(layers.Gather(1), rows, 2)
    lists, count = [node.cast(chosen, np.int32)], node.shape(chosen)
    lists += [node.add(layers.Gather(), scores, chosen)] if version == 5 else []
    if node.settings.flag("pad_to_max_output_size"):
        pads = node.join([0], node.apply("subtract", node.vector(most), count))
        lists = [node.add(layers.Pad(), x, pads) for x in lists]
    return [*lists, node.cast(node.scalar(count), np.int32)] if version > 3 else lists
