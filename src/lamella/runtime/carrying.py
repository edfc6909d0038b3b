"""The variant of a network that sessions run: which tensors it carries, and how those lie.

A cache that grows is held with its length outermost, so that appending to it, and cutting it back,
only move its end. Transposes at the network's edges give the layers the axes that they expect.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from lamella import layers
from lamella.errors import InputError, ModelError, UnsupportedError
from lamella.graph import (
    Array,
    Input,
    Kind,
    Layer,
    Network,
    Output,
    OutputSlot,
    TensorSpec,
    constant_value,
)
from lamella.graph.rewriter import Edit
from lamella.layers.elementwise import Pointwise
from lamella.runtime.journal import Log
from lamella.runtime.updates import Appends, log_scatters
from lamella.runtime.variables import open_variables
from lamella.text import suggestion

SWITCHES = "lamella.switching_lengths"
_PAST_NAMES = ("past_key_values", "past")  # What takes the place of "present" in an input's name.
_KEEP_AXES = (layers.Identity, layers.Cast, layers.Dequantize, layers.Slice)


class Carried(NamedTuple):
    """An output that is the next run's input."""

    spec: TensorSpec  # Of the input, as the model declares it.
    input: int
    output: int
    axis: int | None  # Along which it grows.
    is_moved: bool  # Whether that axis is held as the first.
    log: Log | None = None
    # These two are for a model's own variables. See `variables.Opened`.
    initial: Array | Network | None = None
    order: int | None = None
    is_windowed: bool = False  # Whether it drops its oldest entries.
    shifts: int | None = None  # If the session drops them: this output says how, with the next.
    updates: Sequence[int] = ()  # The GUIDs of the layers that may write to it in place.
    joined_axis: int | None = None  # Along which it gains entries, though not as a plain cache.

    @property
    def is_of_encoder(self) -> bool:
        """Such a cache is computed by the first run, and later ones may give an empty dummy."""
        return self.axis is None and ".encoder." in self.spec.name

    def as_held(self, value: Array) -> Array:
        return np.moveaxis(value, self.axis or 0, 0) if self.is_moved else value

    def as_declared(self, held: Array) -> Array:
        return np.moveaxis(held, 0, self.axis or 0) if self.is_moved else held


def carry_state(
    network: Network, carry: Mapping[str, str] | None, *, may_move: bool
) -> list[Carried]:
    """Edit an imported network for sessions. With no `carry`, the usual names make the pairs.

    The model's own variables are always carried.
    """
    inputs, outputs = ([x.name for x in edges] for edges in (network.inputs, network.outputs))
    pairs = _usual_pairs(inputs, outputs) if carry is None else _checked(carry, inputs, outputs)
    own = {variable.start: variable for variable in open_variables(network)}
    starts, ends, carried = network.inputs, network.outputs, []
    edges = [(starts[inputs.index(x)], ends[outputs.index(y)]) for y, x in pairs.items()]
    for start, end in (*edges, *((x.start, x.end) for x in own.values())):
        variable = own.get(start)
        spec = replace(start.spec, name=variable.name) if variable else start.spec
        if spec.kind != Kind.TENSOR or spec.dtype is None or spec.dtype.hasobject:
            raise UnsupportedError(
                f"a session carries tensors of numbers, but {spec.name!r} is {spec}"
            )
        state = _carry(network, spec, start, end, may_move=may_move)
        if variable:
            order = starts.index(variable.order) if variable.order else None
            state = state._replace(initial=variable.initial, order=order)
        carried.append(state)
    network.remove_unused()
    return carried


def _carry(
    network: Network, spec: TensorSpec, start: Input, end: Output, *, may_move: bool
) -> Carried:
    is_scattered = any(isinstance(x, layers.Scatter) for x in _readers(start.outputs[0]))
    axis, window = None if is_scattered else _growing_axis(start), _window(end.sources[0])
    if isinstance(window, layers.CacheUpdate) and 0 <= window.axis < len(start.shape or ()):
        axis = window.axis  # Its capacity may be fixed.
    edges = network.inputs.index(start), network.outputs.index(end)
    is_windowed = axis is not None and _is_excerpt(end.sources[0])
    state = Carried(spec, *edges, axis, may_move and bool(axis), is_windowed=is_windowed)
    if axis is None and not is_scattered:
        state = state._replace(joined_axis=_joined_axis(start))
    if not may_move or state.is_of_encoder:
        return state
    if axis is None:
        log = log_scatters(network, start, end)
        return state._replace(log=log, updates=[x.guid for x in log.scatters] if log else ())
    if isinstance(window, layers.CacheUpdate) and window.axis == axis:
        state = state._replace(shifts=len(network.outputs))
        end.inputs[0].connect(window.sources[1])
        for source in window.sources[2:]:
            network.add(Output(), source)
    return state._replace(updates=Appends(start, end, axis).updates)


def keep_last_position(network: Network, names: Sequence[str]) -> None:
    """Cut these outputs to the last place of their axis 1. The optimiser moves the cut upstream."""
    for edge in (edge for edge in network.outputs if edge.name in names):
        source = edge.sources[0]
        edge.inputs[0].connect(Edit(source.layer).add(layers.Slice(), source, [-1], [2**62], [1]))
        if edge.shape and len(edge.shape) > 1:
            edge.shape = (edge.shape[0], 1, *edge.shape[2:])


def note_switching_lengths(network: Network) -> None:
    """List in the property `SWITCHES` the lengths beyond which a decoder takes another branch."""
    tests = (layer.sources[0].layer for layer in network if isinstance(layer, layers.If))
    greater = (x for x in tests if isinstance(x, layers.Elementwise) and x.operation == "greater")
    bounds = (constant_value(test.sources[-1]) for test in greater)
    lengths = {x.item() for x in bounds if x is not None and x.size == 1 and x.dtype.kind == "i"}
    # A bound of 0 or 1 tells a prompt from a later token.
    network.metadata.properties[SWITCHES] = " ".join(str(n) for n in sorted(lengths) if n > 1)


def _usual_pairs(inputs: Sequence[str], outputs: Sequence[str]) -> dict[str, str]:
    guesses = ((name, name.replace("present", past, 1)) for name in outputs for past in _PAST_NAMES)
    return {output: name for output, name in guesses if name != output and name in inputs}


def _checked(
    carry: Mapping[str, str], inputs: Sequence[str], outputs: Sequence[str]
) -> Mapping[str, str]:
    for names, known, side in (
        (carry.keys(), outputs, "output"),
        (carry.values(), inputs, "input"),
    ):
        for name in (name for name in names if name not in known):
            advice = suggestion(name, known, f"its {side}s are {known}")
            raise InputError(f"carry maps outputs to inputs, but {name!r} is no {side}{advice}")
    if len(set(carry.values())) < len(carry):
        raise InputError(f"carry gives one input two outputs: {dict(carry)}")
    return carry


def _readers(slot: OutputSlot) -> Iterator[Layer]:
    """The layers whose first input is this tensor, also in a body and after a copy."""
    for reader in slot.readers:
        layer = reader.layer
        if isinstance(layer, layers.If) and reader.index:
            for body in (layer.then_body, layer.else_body):
                yield from _readers(body.inputs[reader.index - 1].outputs[0])
        elif isinstance(layer, layers.Loop) and reader.index > 1:
            yield from _readers(layer.body.inputs[reader.index].outputs[0])
        elif isinstance(layer, layers.Identity | layers.Cast):
            yield from _readers(layer.outputs[0])
        elif reader.index == 0:
            yield layer


def _window(slot: OutputSlot) -> Layer | None:
    """The layer that ends a sliding window's update: it writes the cache, shifted, into nothing."""
    layer = slot.layer
    if type(layer) is layers.Identity:
        return _window(layer.sources[0])
    if type(layer) is not layers.CacheUpdate or len(layer.inputs) < 4:
        return None
    cut = layer.sources[0].layer
    bounds = map(constant_value, cut.sources[1:4] if type(cut) is layers.Slice else ())
    return (
        layer
        if [x is not None and x.tolist() for x in bounds] == [[0], [0], [layer.axis]]
        else None
    )


def _is_excerpt(slot: OutputSlot) -> bool:
    """Whether a cache's output is chosen entries of the longer cache, as in a sliding window."""
    layer = slot.layer
    if isinstance(layer, layers.If):
        bodies = (layer.then_body, layer.else_body)
        return any(_is_excerpt(body.outputs[slot.index].sources[0]) for body in bodies)
    if isinstance(layer, layers.Loop) and slot.index < layer.carried:
        return _is_excerpt(layer.body.outputs[1 + slot.index].sources[0])
    if isinstance(layer, layers.Identity | layers.Cast | layers.Transpose):
        return _is_excerpt(layer.sources[0])
    chooses = isinstance(layer, layers.Slice | layers.Gather | layers.GatherElements)
    return chooses or _window(slot) is not None


def _growing_axis(edge: Input) -> int | None:
    """An open axis that is appended to or, in a KV cache of the usual name, the last but one."""
    shape, updates = edge.shape or (), (layers.Concat, layers.CacheUpdate)
    axes = [x.axis for x in _readers(edge.outputs[0]) if isinstance(x, updates)]
    is_cache = edge.name.startswith(_PAST_NAMES) and len(shape) > 2
    axes += [-2] if is_cache and not any(word in edge.name for word in ("encoder", "cross")) else []
    valid = (axis % len(shape) for axis in axes if -len(shape) <= axis < len(shape))
    return next((axis for axis in valid if not isinstance(shape[axis], int)), None)


def _joined_axis(edge: Input) -> int | None:
    """An open axis along which a Concat joins the state, after any layers that keep its axes."""
    shape = edge.shape or ()
    seen, pending = set[OutputSlot](), [(edge.outputs[0], tuple(range(len(shape))))]
    while pending:
        slot, axes = pending.pop()  # For each of the tensor's axes, which of the state's it is.
        for reader in () if slot in seen else slot.readers:
            layer, index = reader.layer, reader.index
            if isinstance(layer, layers.Concat) and -len(axes) <= layer.axis < len(axes):
                if axes[layer.axis] and not isinstance(shape[axes[layer.axis]], int):
                    return axes[layer.axis]
            elif isinstance(layer, layers.Transpose):
                with suppress(ModelError):  # Broadcasting has changed the rank.
                    order = layer.order(len(axes))
                    pending.append((layer.outputs[0], tuple(axes[axis] for axis in order)))
            elif isinstance(layer, layers.Loop) and 2 <= index < 2 + layer.carried:
                pending.append((layer.outputs[index - 2], axes))
            elif isinstance(layer, Pointwise) or (isinstance(layer, _KEEP_AXES) and not index):
                pending.append((layer.outputs[0], axes))
        seen.add(slot)
    return None
