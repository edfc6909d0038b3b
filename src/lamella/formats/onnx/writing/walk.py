"""Writing a network's layers in order, and passing their names on to nodes and tensors."""

from collections.abc import Sequence

import numpy as np

from lamella import layers
from lamella.errors import LamellaError, UnsupportedError
from lamella.formats.onnx.operators.casts import UNROUNDED
from lamella.formats.onnx.spelled import SPELLED
from lamella.formats.onnx.writing.custom import write_custom
from lamella.formats.onnx.writing.draft import WRITERS, Draft
from lamella.formats.onnx.writing.routing import where_alive
from lamella.formats.onnx.writing.values import DraftNode, Value
from lamella.graph import (
    Constant,
    ControlFlow,
    Input,
    Kind,
    Layer,
    Network,
    Output,
    OutputSlot,
    TensorDescription,
    describe_layer,
)
from lamella.graph.specialise import SHORT, fold
from lamella.sizes import Traced

_TAKE_OPTIONALS = (layers.OptionalAccess, layers.Identity, layers.StandIn, ControlFlow)


def write_layers(draft: Draft, network: Network, inputs: Sequence[Value]) -> list[Value]:
    """Add the network's nodes to the draft, and return the values of its outputs."""
    values: dict[OutputSlot, Value] = {}
    for edge, value in zip(network.inputs, inputs, strict=True):
        values[edge.outputs[0]] = value
        _learn(draft, edge.outputs[0], value)
    for layer in network.ordered():
        if not isinstance(layer, Input | Output):
            results = _write(draft, layer, [values[source] for source in layer.sources])
            for slot, value in zip(layer.outputs, results, strict=True):
                values[slot] = value
                _learn(draft, slot, value)
    return [values[output.sources[0]] for output in network.outputs]


def _write(draft: Draft, layer: Layer, inputs: list[Value]) -> Sequence[Value]:
    if isinstance(layer, Constant):
        return [Value.of(layer.value)]
    # A node of the source model may have become several layers. Only one has the node's name.
    named = not layer.origins or layer.name == layer.origins[0].name
    known = _known_outputs(layer, inputs)
    if known is not None and not named:
        return known
    start = len(draft.graph.nodes)

    def write(draft: Draft, inputs: list[Value]) -> Sequence[Value]:
        if not isinstance(layer, _TAKE_OPTIONALS):
            inputs = [draft.add("OptionalGetElement", x) if x.optional else x for x in inputs]
        written = WRITERS.get(type(layer), write_custom)(draft, layer, *inputs)
        return [written] if isinstance(written, Value) else written

    guarded = any(x.alive_if for x in inputs) and not isinstance(layer, layers.Merge)
    try:
        results = list(where_alive(draft, inputs, write) if guarded else write(draft, inputs))
    except UnsupportedError as error:
        draft.blockers.append(f"{layer.label}: {error}")
        return draft.append(DraftNode(layer.type, [], [Value() for _ in layer.outputs]))
    except LamellaError as error:
        raise type(error)(f"{layer.label}: {error}") from None
    if not named and len(draft.graph.nodes) == start:
        return results
    for index, value in enumerate(results):
        if value.node not in draft.graph.nodes[start:] or value in results[:index]:
            results[index] = draft.add("Identity", value)
            results[index].constant, results[index].alive_if = value.constant, value.alive_if
    # Only a cast that the user asked for rounds to float16.
    rounds = layer.custom or getattr(layer, "rounds", isinstance(layer, layers.Formula))
    for node in draft.graph.nodes[start:]:
        node.owner = node.owner or layer.name
        if node.operator in ("Cast", "CastLike") and not rounds:
            node.doc_string = UNROUNDED if node.outputs[0].dtype in (None, "float16") else ""
    for value, folded in zip(results, known or (), strict=False):
        value.constant, value.dtype, value.shape = folded.constant, folded.dtype, folded.shape
    for value, slot in zip(results, layer.outputs, strict=True):
        value.name = slot.name
    if results and results[0].node:
        results[0].node.name, results[0].node.kept = layer.name, named or layer.is_stateful
        if type(layer) in SPELLED and not guarded and len(draft.graph.nodes) > start + 1:
            results[0].node.spells = layer, inputs
    return results


def _known_outputs(layer: Layer, inputs: Sequence[Value]) -> list[Value] | None:
    """The outputs, if they follow from ranks and short vectors of constants alone."""
    if type(layer) not in WRITERS or isinstance(layer, layers.Quantize | layers.Dequantize):
        return None
    arrays = [value.constant for value in inputs]
    if isinstance(layer, layers.Shape):
        return _known_shape(layer, inputs[0])
    if isinstance(layer, layers.CastLike) and inputs[1].dtype is not None:
        arrays[1] = np.empty(0, inputs[1].dtype)
    if not arrays or any(x is None or x.size > SHORT or x.ndim > 1 for x in arrays):
        return None
    described = [TensorDescription.of(array) for array in arrays]
    try:
        results = fold(layer, described, describe_layer(layer, described))
    except LamellaError:  # It may be in a branch that is never taken.
        return None
    if results is None or any(result.size > SHORT for result in results):
        return None
    return [Value.of(result) for result in results]


def _known_shape(layer: layers.Shape, x: Value) -> list[Value] | None:
    # Sizes that come from the inputs stay in the graph, so that users can still open them up.
    of_shape = x.node is not None and x.node.operator == "Shape" and x.size(0) is not None
    if x.constant is None and not of_shape:
        return None
    return [Value.of(np.array((x.shape or ())[layer.start : layer.end], np.int64))]


def _learn(draft: Draft, slot: OutputSlot, value: Value) -> None:
    """Take a tensor's name and, in a planned network, what its description adds."""
    if value.node is None and value.constant is not None and not value.name:
        value.name = slot.name
    description = slot.description
    if description is None or description.kind != Kind.TENSOR:
        return
    old = value.shape if value.rank == description.rank else None
    shape = list(old or [None] * description.rank)
    for axis, size in enumerate(description.shape):
        if isinstance(size, Traced):
            draft.sizes.setdefault(id(size), (value, axis))
        else:
            shape[axis] = int(size)
    value.dtype, value.shape = description.dtype, tuple(shape)
