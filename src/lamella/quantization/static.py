"""Putting Quantize and Dequantize layers around the layers that will work on codes."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from lamella import layers
from lamella.graph import Array, DType, Network, Output, OutputSlot, constant_value
from lamella.quantization.codes import Coding, along, scales_for_bias, weight_codes, weight_scales
from lamella.quantization.drift import Drift
from lamella.quantization.selection import Unit


class Inserter:
    """Edits one network. Tensors are always known by their slots in the float network."""

    def __init__(self, network: Network, codings: Mapping[OutputSlot, Coding]) -> None:
        self._network, self._codings = network, codings
        self._rounded: dict[OutputSlot, OutputSlot] = {}
        self._weights: dict[Any, OutputSlot] = {}

    def take_codes(self, edge: layers.Input, dtype: DType) -> None:
        """Have the caller pass an input as codes."""
        (tensor,), edge.dtype = edge.outputs, dtype
        readers = tensor.readers
        arrays = self._codings[tensor].with_type(dtype).arrays
        real = self._add(layers.Dequantize(), tensor.name, tensor, *arrays)
        if dtype != self._codings[tensor].dtype:
            real = self._round(tensor, real)
        self._rounded[tensor] = real
        for reader in readers:
            reader.connect(real)

    def give_codes(self, edge: Output, tensor: OutputSlot, dtype: DType) -> None:
        """Have the caller receive an output as codes."""
        source, coding = edge.sources[0], self._codings[tensor]
        if source is self._rounded.get(tensor) and dtype == coding.dtype:
            codes = source.layer.sources[0]
        else:
            codes = self._add(layers.Quantize(), edge.name, source, *coding.with_type(dtype).arrays)
        edge.inputs[0].connect(codes)
        edge.dtype = dtype

    def insert(self, unit: Unit, per_channel: bool, drift: Drift | None) -> None:
        # A float layer that reads the same input keeps it unrounded.
        for slot, tensor in zip(unit.layer.inputs, unit.inputs, strict=False):
            if tensor not in self._rounded:
                self._rounded[tensor] = self._round(tensor, tensor)
            slot.connect(self._rounded[tensor])
        if unit.weighted:
            self._code_weights(unit, per_channel, drift)
        for tensor in unit.outputs:
            readers = tensor.readers
            self._rounded[tensor] = self._round(tensor, tensor)
            for reader in readers:
                reader.connect(self._rounded[tensor])

    def _round(self, tensor: OutputSlot, source: OutputSlot) -> OutputSlot:
        scale, zero = self._constants(tensor.name, self._codings[tensor].arrays)
        codes = self._add(layers.Quantize(), tensor.name, source, scale, zero)
        return self._add(layers.Dequantize(), tensor.name, codes, scale, zero)

    def _code_weights(self, unit: Unit, per_channel: bool, drift: Drift | None) -> None:
        layer, coding = unit.layer, self._codings[unit.inputs[0]]
        source, axis = layer.sources[1], _channel_axis(unit) if per_channel else None
        weights, *bias = (x for x in map(constant_value, layer.sources[1:]) if x is not None)
        scales = weight_scales(weights, axis, scales_for_bias(bias[0], coding.scale) if bias else 0)
        codes, key = weight_codes(weights, scales, axis), (source, axis, scales.tobytes())
        if key not in self._weights:
            self._weights[key] = self._stored(f"{layer.name}/weights", codes, scales, axis)
        layer.inputs[1].connect(self._weights[key])
        if bias:
            shifts = bias[0].astype(np.float64)
            if drift is not None:
                errors = codes * along(scales, axis, weights.ndim) - weights
                shifts -= drift.caused_by(errors, *coding.range)
            steps = np.asarray(scales * np.float32(coding.scale))
            codes = np.rint(shifts / steps).astype(np.int32)
            stored = self._stored(f"{layer.name}/bias", codes, steps, None if axis is None else 0)
            layer.inputs[2].connect(stored)

    def _stored(self, name: str, codes: Array, scales: Array, axis: int | None) -> OutputSlot:
        parameters = self._constants(name, (scales, np.zeros(scales.shape, codes.dtype)))
        stored = self._add(layers.Constant(codes), name)
        return self._add(layers.Dequantize(axis=axis or 0), name, stored, *parameters)

    def _constants(self, name: str, arrays: Sequence[Array]) -> list[OutputSlot]:
        pairs = zip(arrays, ("scale", "zero_point"), strict=True)
        return [self._add(layers.Constant(array), name, role=role) for array, role in pairs]

    def _add(
        self, layer: Any, name: str, *inputs: OutputSlot | Array, role: str = ""
    ) -> OutputSlot:
        layer.name = f"{name}/{role or layer.type.lower()}"
        output: OutputSlot = self._network.add(layer, *inputs).outputs[0]
        return output


def _channel_axis(unit: Unit) -> int | None:
    """The axis of the weights that has one index for each output channel."""
    if isinstance(unit.layer, layers.TransposedConvolution):
        return 1 if unit.layer.groups == 1 else None
    return 0 if isinstance(unit.layer, layers.Convolution) else 1
