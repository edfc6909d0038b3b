"""Quantising matrix products whose inputs get their scale anew on every run."""

from collections.abc import Collection

import numpy as np

from lamella import layers
from lamella.graph import Array, Layer, Network, OutputSlot, constant_value
from lamella.quantization.codes import weight_codes, weight_scales
from lamella.quantization.preparing import nothing_to_quantise, weights_of

_LEAST_TABLE = 1 << 16  # Elements. Below that, an embedding's codes would save next to nothing.


def quantize_dynamically(network: Network, excluded: Collection[Layer], per_channel: bool) -> None:
    coded: dict[OutputSlot, tuple[OutputSlot, ...]] = {}
    stored: dict[tuple[OutputSlot, int], list[OutputSlot]] = {}

    def codes_of(build: _Replacement, tensor: OutputSlot, axis: int) -> list[OutputSlot]:
        if (tensor, axis) not in stored:
            weights, along = constant_value(tensor), axis if per_channel else None
            assert weights is not None
            scales = weight_scales(weights, along)
            arrays = weight_codes(weights, scales, along), scales, np.zeros(scales.shape, np.int8)
            stored[tensor, axis] = [build.add(layers.Constant(array)) for array in arrays]
        return stored[tensor, axis]

    for layer in [layer for layer in network.ordered() if layer not in excluded]:
        build = _Replacement(network, layer)
        if isinstance(layer, layers.MatMul) and weights_of(layer) is not None:
            x, weights, *bias = layer.sources
            coded[x] = codes, scale, zero = coded.get(x) or _quantized(build, x)
            weights, scales, zeros = codes_of(build, weights, 1)
            sums = build.add(layers.QuantizedMatMul(), codes, weights, zero, zeros)
            factors = build.apply("multiply", scale, scales)
            y = build.apply("multiply", build.add(layers.Cast("float32"), sums), factors)
            build.finish(sums.layer, build.apply("add", y, *bias) if bias else y)
        elif _is_embedding(layer):
            table, indices = layer.sources
            table, scales, _ = codes_of(build, table, 0)
            rows = build.add(layers.Gather(), table, indices)
            if per_channel:
                picked = build.add(layers.Gather(), scales, indices)
                scales = build.add(layers.Unsqueeze(), picked, np.array([-1]))
            y = build.apply("multiply", build.add(layers.Cast("float32"), rows), scales)
            build.finish(rows.layer, y)
    if not coded:
        raise nothing_to_quantise("matrix product (dynamic mode leaves convolutions alone)")


class _Replacement:
    """Builds the layers that take the place of one."""

    def __init__(self, network: Network, old: Layer) -> None:
        self._network, self.old = network, old

    def add(self, layer: Layer, *inputs: OutputSlot | Array) -> OutputSlot:
        layer.name, layer.origins = f"{self.old.name}/{layer.type.lower()}", self.old.origins
        layer.backend = self.old.backend
        return self._network.add(layer, *inputs).outputs[0]

    def apply(self, operation: str, *terms: OutputSlot | float) -> OutputSlot:
        inputs = (x if isinstance(x, OutputSlot) else np.array(x, np.float32) for x in terms)
        return self.add(layers.Elementwise(layers.Operation(operation)), *inputs)

    def finish(self, main: Layer, result: OutputSlot) -> None:
        (tensor,) = self.old.outputs
        tensor.redirect(result)
        self._network.remove(self.old)
        self._network.rename(main, self.old.name)
        result.name = tensor.name


def _quantized(build: _Replacement, x: OutputSlot) -> tuple[OutputSlot, ...]:
    """The codes, scale and zero point of ONNX's DynamicQuantizeLinear, as its reader has them."""
    low, high = (
        build.apply(end, build.add(layers.Reduce(layers.ReduceOperation(end), False), x), 0)
        for end in ("minimum", "maximum")
    )
    span = build.apply("subtract", high, low)
    scale = build.apply("where", build.apply("equal", span, 0), 1, build.apply("divide", span, 255))
    zero = build.add(layers.Quantize(), build.apply("negate", low), scale)
    return build.add(layers.Quantize(), x, scale, zero), scale, zero


def _is_embedding(layer: Layer) -> bool:
    if type(layer) is not layers.Gather or layer.axis != 0:
        return False
    table = constant_value(layer.sources[0])
    if table is None or table.dtype != np.float32:
        return False
    return table.ndim == 2 and table.size >= _LEAST_TABLE and bool(np.isfinite(table).all())
