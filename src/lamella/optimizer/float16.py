"""Computing a float16 model in float32, so that no tensor between two layers overflows.

A tensor is rounded only by a Cast, at the network's outputs, and before a layer whose meaning
depends on its input's type, such as a BitCast or a custom layer. Large weights stay float16.
"""

from contextlib import suppress
from dataclasses import replace
from typing import TypeGuard

import numpy as np

from lamella import layers
from lamella.errors import LamellaError
from lamella.graph import (
    Constant,
    DType,
    Input,
    Kind,
    Layer,
    Network,
    Output,
    OutputSlot,
    TensorDescription,
    bodies_of,
    constant_value,
    element_type,
    network_of,
)
from lamella.graph.specialise import Specialised, specialise
from lamella.layers.elementwise import Pointwise
from lamella.layers.shape_inputs import Rearranging
from lamella.optimizer.constants import fold_constants
from lamella.optimizer.rewrite import Rewriter, rewrite
from lamella.sizes import hint

F16, F32 = np.dtype(np.float16), np.dtype(np.float32)
_SMALL_WEIGHTS = 4096  # Elements. Smaller weights become float32 when compiling.
_PRODUCTS = (layers.Convolution, layers.MatMul, layers.Recurrent)
# These mean the same in every float type.
_TYPE_NEUTRAL = (
    *(*_PRODUCTS, layers.TransposedConvolution, layers.DeformableConvolution, layers.Determinant),
    *(layers.Elementwise, layers.Activation, layers.FakeQuantization, Rearranging, layers.Scatter),
    *(layers.Attention, layers.LinearAttention, layers.Softmax, layers.Fourier),
    *(layers.Normalization, layers.BatchNormalization, layers.LocalResponseNormalization),
    *(layers.InstanceNormalization, layers.GroupNormalization),
    *(layers.Reduce, layers.Cumulative, layers.ArgExtreme, layers.TopK, layers.ColumnsToImage),
    *(layers.Pooling, layers.PoolingIndices, layers.RoiAlign, layers.RoiPooling),
    *(layers.BlockMatMul, layers.Resize, layers.GridSample, layers.ShortTimeFourier),
    layers.Experts,
)


def widen_float16(network: Network) -> None:
    """Give the float16 tensors of a described network the type float32."""
    if not any(_is_float16(slot) for layer in network for slot in layer.outputs):
        return
    widened: set[OutputSlot] = set()
    casts: dict[OutputSlot, OutputSlot] = {}
    for layer in network.ordered():
        if _is_builtin_cast(layer):
            if not layer.rounds and _is_float16(layer.outputs[0]):
                layer.dtype = F32
                widened.add(_retyped(layer.outputs[0]))
            continue
        # Moving elements that are already rounded loses nothing, and keeps tables small.
        moves = isinstance(layer, Rearranging) and widened.isdisjoint(layer.sources)
        in_float32 = _is_type_neutral(layer) and not moves and not _updates_state(layer)
        for slot in layer.inputs:
            x = slot.source
            if in_float32 and _is_float16(x):
                slot.connect(_cast(x, F32, layer))
            elif x in widened and not in_float32:
                slot.connect(casts.get(x) or casts.setdefault(x, _cast(x, F16, x.layer)))
        if in_float32:
            widened.update(_retyped(y) for y in layer.outputs if _is_float16(y))
    Rewriter(network).sweep(simplify_widened)
    network.remove_unused()


def _updates_state(layer: Layer) -> bool:
    """Whether it overwrites part of an input for an output. Widening would convert all of that."""
    if type(layer) is not layers.Scatter or layer.reduction != "none":
        return False
    is_returned = any(isinstance(x.layer, Output) for x in layer.outputs[0].readers)
    return is_returned and isinstance(layer.sources[0].layer, Input)


def widens_weights(layer: Layer) -> bool:
    """Whether a layer is a cast of float16 weights, which kernels can do as they load them."""
    value = constant_value(layer.sources[0]) if _is_builtin_cast(layer) else None
    return value is not None and value.dtype == F16 and layer.outputs[0].described.dtype == F32


@rewrite(Layer)
def simplify_widened(layer: Layer) -> bool:
    """Remove or fold the casts that widening left, except those of large weights."""
    if widens_weights(layer) and layer.sources[0].described.constant().size > _SMALL_WEIGHTS:
        readers = (reader.layer for reader in layer.outputs[0].readers)
        if all(isinstance(x, (*_PRODUCTS, Pointwise)) for x in readers):
            return False
    if _is_builtin_cast(layer) and layer.sources[0].described.dtype == element_type(layer.dtype):
        network_of(layer).remove(layer, bypass=True)
        return True
    return fold_constants.function(layer)


def widen_at_plan_edges(found: Specialised[Network]) -> None:
    """Pass float16 tensors as float32 from one plan to the next, and into and out of bodies.

    The receiving network starts with a Cast that does not round, so its shape rules see float16.
    """
    for layer in found.network.ordered():
        if layer in found.deferred:
            if _is_type_neutral(layer) or _is_builtin_cast(layer) or _has_tensor_bodies(layer):
                # A Resize needs the values of its other inputs to be planned.
                for slot in layer.inputs[: 1 if isinstance(layer, layers.Resize) else None]:
                    if _is_unrounded(slot.source):
                        slot.connect(_as_float16(_cast(slot.source, F32, slot.source.layer)))
                        found.deferred.add(slot.source.layer)
        elif _has_tensor_bodies(layer):
            found.deferred.update(_widen_bodies(layer))


def _widen_bodies(layer: Layer) -> list[Layer]:
    """Return the casts that it puts after an If's or a Loop's outputs, for a later plan."""
    # The first input and, in a Loop, the first output of the body have no counterpart.
    carried, is_loop = getattr(layer, "carried", 0), isinstance(layer, layers.Loop)
    skipped_inputs, skipped_outputs = (0, 1) if is_loop else (1, 0)
    inputs = [
        index
        for index, x in enumerate(layer.sources)
        if _is_unrounded(x) or (_is_float16(x) and 2 <= index < 2 + carried)
    ]
    bodies = bodies_of(layer)
    types = [_output_types(x, layer.sources[skipped_inputs:]) for x in bodies.values()]
    outputs = [index for index in range(carried) if index + 2 in inputs] + [
        index
        for index in range(carried, len(layer.outputs))
        if all(own[index + skipped_outputs] == F16 for own in types)
    ]
    for name, original in bodies.items() if inputs or outputs else ():
        setattr(layer, name, body := original.copy())
        for edge in (body.outputs[index + skipped_outputs] for index in outputs):
            edge.inputs[0].connect(_cast(edge.sources[0], F32, edge))
            edge.dtype = F32
        for entry in (body.inputs[index - skipped_inputs] for index in inputs):
            _give_readers_float16(entry.outputs[0])
            entry.dtype = F32
    for index in inputs:
        layer.inputs[index].connect(_cast(layer.sources[index], F32, layer))
    casts = [_give_readers_float16(layer.outputs[index]) for index in outputs]
    for cast in casts:
        wide = cast.sources[0]
        if wide.described.kind == Kind.TENSOR:
            cast.outputs[0].description = wide.description
            _retyped(wide)
        elif wide.described.outline is not None:
            wide.description = TensorDescription.unknown(F32, wide.described.outline[1])
    return [cast for cast in casts if cast.outputs[0].description is None]


def _output_types(body: Network, inputs: list[OutputSlot]) -> list[DType | None]:
    """As the body declares them or, failing that, as its shape rules give them."""
    edges = body.outputs
    types = [edge.dtype if edge.kind == Kind.TENSOR else F32 for edge in edges]
    if any(dtype is None for dtype in types) and any(map(_is_float16, inputs)):
        given = [
            replace(x.described, shape=tuple(map(hint, x.described.shape)), value=None)
            for x in inputs
        ]
        with suppress(LamellaError):  # A body need not fit inputs that it never runs on.
            results = [edge.sources[0] for edge in specialise(body, given).network.outputs]
            types = [F16 if _is_float16(y) else own for y, own in zip(results, types, strict=True)]
    return types


def _give_readers_float16(x: OutputSlot) -> Layer:
    readers, y = list(x.readers), _as_float16(x)
    for reader in readers:
        reader.connect(y)
    return y.layer


def _as_float16(x: OutputSlot) -> OutputSlot:
    y = _add(layers.Cast(F16, rounds=False), x, x.layer)
    y.name = x.name
    return y


def _cast(x: OutputSlot, dtype: DType, origin: Layer) -> OutputSlot:
    y = _add(layers.Cast(dtype), x, origin)
    y.description = x.description and TensorDescription(x.described.shape, dtype)
    return y


def _add(cast: layers.Cast, x: OutputSlot, origin: Layer) -> OutputSlot:
    """The cast is reported, and pinned, as part of the layer that it serves."""
    cast.name, cast.origins = origin.name, origin.origins
    cast.backend = origin.backend if _is_type_neutral(origin) else None
    return network_of(x.layer).add(cast, x).outputs[0]


def _retyped(x: OutputSlot) -> OutputSlot:
    x.description = replace(x.described, dtype=F32)
    return x


def _is_float16(x: OutputSlot) -> bool:
    found = x.description
    return found is not None and found.kind == Kind.TENSOR and found.dtype == F16


def _is_unrounded(x: OutputSlot) -> bool:
    return _is_float16(x) and not isinstance(x.layer, Constant | Input)


def _is_type_neutral(layer: Layer) -> bool:
    return isinstance(layer, _TYPE_NEUTRAL) and not layer.custom


def _is_builtin_cast(layer: Layer) -> TypeGuard[layers.Cast]:
    return type(layer) is layers.Cast and not element_type(layer.dtype).hasobject


def _has_tensor_bodies(layer: Layer) -> bool:
    return type(layer) in (layers.If, layers.Loop)
