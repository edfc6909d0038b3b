"""Which layers work on codes, and so which tensors need a scale."""

from collections.abc import Collection
from dataclasses import dataclass

import numpy as np

from lamella import layers
from lamella.graph import Kind, Layer, Network, OutputSlot, constant_value
from lamella.optimizer.matching import operands, sole_reader
from lamella.quantization.preparing import weights_of

_MOVING = (layers.Reshaping, layers.Transpose, layers.Slice, layers.Split, layers.DepthToSpace)


@dataclass(eq=False)
class Unit:
    """A layer that takes and gives codes. A ReLU or a Clip after it comes before the rounding."""

    layer: Layer
    inputs: list[OutputSlot]
    outputs: list[OutputSlot]
    weighted: bool = False
    keeps_codes: bool = False  # Its outputs are some of its input's elements, at the same scale.


def select(
    network: Network, excluded: Collection[Layer], wanted: Collection[OutputSlot]
) -> list[Unit]:
    """Every product with weights, and the cheap layers that let codes pass from one to the next.

    `wanted` tensors count as read by a product.
    """
    units, coded = [], set[OutputSlot]()
    inputs = {edge.outputs[0] for edge in float_inputs(network)}
    for layer in network.ordered():
        unit = None if layer in excluded else _unit(layer, excluded)
        if unit is None:
            continue
        moves_an_input = unit.keeps_codes and unit.inputs[0] in inputs
        if unit.weighted or moves_an_input or coded.issuperset(unit.inputs):
            units.append(unit)
            coded.update(unit.inputs, unit.outputs)
    # Rounding a result that only float layers read would lose accuracy and gain no speed.
    needed, kept = set(wanted), []
    results = {output.sources[0] for output in network.outputs}
    for unit in reversed(units):
        if unit.weighted or not needed.isdisjoint(unit.outputs):
            if isinstance(unit.layer, layers.MatMul):
                # Runtimes can give these as floats. A convolution needs codes to use integers.
                unit.outputs = [y for y in unit.outputs if y in needed or y in results]
            kept.append(unit)
            needed.update(unit.inputs)
    return kept[::-1]


def float_inputs(network: Network) -> list[layers.Input]:
    """The inputs that could be given as codes."""
    return [
        edge
        for edge in network.inputs
        if edge.dtype == np.float32 and edge.kind == Kind.TENSOR and not edge.optional
    ]


def _unit(layer: Layer, excluded: Collection[Layer]) -> Unit | None:
    if layer.custom:
        return None
    if _keeps_codes(layer):
        return Unit(layer, layer.sources[:1], layer.outputs, keeps_codes=True)
    weighted = weights_of(layer) is not None
    if weighted or isinstance(layer, layers.Pooling) or _pools_globally(layer):
        inputs = layer.sources[:1]
    elif isinstance(layer, layers.Concat) or operands(layer, "add"):
        inputs = layer.sources
    else:
        return None
    output = layer.outputs[0]
    reader = sole_reader(output)
    clips = type(reader) is layers.Activation and reader.kind in ("relu", "clip")
    if reader and clips and reader not in excluded:
        output = reader.outputs[0]
    return Unit(layer, inputs, [output], weighted)


def _keeps_codes(layer: Layer) -> bool:
    if isinstance(layer, layers.Resize):
        return layer.mode == "nearest" and len(layer.inputs) == 2
    return isinstance(layer, _MOVING) or (isinstance(layer, layers.Pooling) and layer.kind == "max")


def _pools_globally(layer: Layer) -> bool:
    """Whether it is a mean over an image, and not the one over features that starts a norm."""
    if not isinstance(layer, layers.Reduce) or layer.operation != "mean" or len(layer.inputs) < 2:
        return False
    axes = constant_value(layer.sources[1])
    return layer.origins[0].type == "GlobalAveragePool" or (axes is not None and axes.size > 1)
