"""Finding the layers that update a session's state, also in bodies, so that they work in place.

Each search goes back from the state's output. What it marks is only allowed to work in place: the
virtual machine has it do so if it then holds the one reference to a session's own tensor.
"""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import NamedTuple, TypeAlias

import numpy as np

from lamella import layers
from lamella.formula.operations import kind_of
from lamella.graph import (
    Input,
    InputSlot,
    Layer,
    Network,
    Output,
    OutputSlot,
    bodies_of,
    element_type,
)
from lamella.graph.rewriter import Edit
from lamella.layers.containers import SequenceOperation
from lamella.layers.control import thread_through
from lamella.runtime.journal import Log

_LEAST_LOGGED = 16 << 10  # Bytes. Copying a smaller tensor takes less than logging in a body does.


class Appends:
    """Has a cache held with its length outermost, from its input through each append to its output.

    Other readers get a Transpose of it, which is only a view within one program.
    """

    def __init__(self, start: Input, end: Output, axis: int) -> None:
        assert start.shape is not None and start.dtype is not None
        self._axis, self._rank, self._dtype = axis, len(start.shape), start.dtype
        self._order = (axis, *(other for other in range(self._rank) if other != axis))
        self._held: dict[OutputSlot, OutputSlot] = {}  # For each view in the declared order.
        self._passed: set[InputSlot] = set()
        self.updates: list[int] = []  # The GUIDs of the layers that may work in place.
        self._enter(start)
        self._leave(end)

    def _enter(self, edge: Input) -> None:
        is_ranked = edge.shape is not None and len(edge.shape) == self._rank
        edge.shape = tuple(edge.shape[n] for n in self._order) if edge.shape and is_ranked else None
        self._show(edge.outputs[0], edge.outputs[0])

    def _leave(self, edge: Output) -> None:
        edge.inputs[0].connect(self._as_held(edge.sources[0]))
        edge.shape = None

    def _show(self, held: OutputSlot, old: OutputSlot) -> OutputSlot:
        """Give the readers of `old` a view of `held`."""
        readers, inverse = list(old.readers), tuple(map(self._order.index, range(self._rank)))
        view = Edit(held.layer).add(layers.Transpose(inverse), held)
        self._held[view] = held
        for reader in readers:
            layer, index = reader.layer, reader.index
            is_captured = type(layer) is layers.Loop and index >= 2 + layer.carried
            if is_captured or (type(layer) is layers.If and index):
                self._pass(reader, held)
            else:
                reader.connect(view)
        return held

    def _pass(self, slot: InputSlot, held: OutputSlot) -> None:
        """Give the bodies of a branch or a loop this input as it is held, unless they have it."""
        if slot not in self._passed:
            self._passed.add(slot)
            slot.connect(held)
            for body in bodies_of(slot.layer).values():
                self._enter(body.inputs[slot.index - (type(slot.layer) is layers.If)])

    def _as_held(self, slot: OutputSlot) -> OutputSlot:
        layer, index = slot.layer, slot.index
        if slot in self._held:
            return self._held[slot]
        if type(layer) is layers.Identity:
            return self._as_held(layer.sources[0])
        if type(layer) is layers.Cast and element_type(layer.dtype) == self._dtype:
            return Edit(layer).add(layer.clone(), self._as_held(layer.sources[0]))
        if self._is_append(layer):
            (past, new, *placing), edit = layer.sources, Edit(layer)
            inputs = self._as_held(past), self._moved(new), *placing
            held = self._show(edit.add(layers.CacheUpdate(0), *inputs), slot)
            self.updates.append(held.layer.guid)
            return held
        if type(layer) is layers.If or (type(layer) is layers.Loop and index < layer.carried):
            self._through(layer, index)
            return self._show(slot, slot)
        return self._moved(slot)

    def _through(self, layer: Layer, index: int) -> None:
        """Have a branch or a loop give an output as it is held, and take its past likewise."""
        bodies, skipped = bodies_of(layer).values(), int(type(layer) is layers.If)
        ends = [body.outputs[index + 1 - skipped] for body in bodies]
        pasts = zip(bodies, (self._past(end.sources[0]) for end in ends), strict=True)
        taken = {body.inputs.index(x) for body, x in pasts if isinstance(x, Input)}
        for number in taken if skipped else [index + 2]:
            if (slot := layer.inputs[number + skipped]) not in self._passed:
                self._pass(slot, self._as_held(slot.source))
        for end in ends:
            self._leave(end)

    def _past(self, slot: OutputSlot) -> Layer:
        """The layer from which a chain of appends starts."""
        layer, index = slot.layer, slot.index
        if type(layer) in (layers.Identity, layers.Cast) or self._is_append(layer):
            return self._past(layer.sources[0])
        if type(layer) is layers.Loop and index < layer.carried:
            return self._past(layer.sources[index + 2])
        for body in bodies_of(layer).values() if type(layer) is layers.If else ():
            if isinstance(edge := self._past(body.outputs[index].sources[0]), Input):
                return self._past(layer.sources[body.inputs.index(edge) + 1])
        return layer

    def _is_append(self, layer: Layer) -> bool:
        joins = type(layer) is layers.Concat and len(layer.inputs) == 2
        if not (joins or type(layer) is layers.CacheUpdate) or kind_of(self._dtype) not in "fib":
            return False
        assert isinstance(layer, layers.Concat | layers.CacheUpdate)
        return layer.axis in (self._axis, self._axis - self._rank)

    def _moved(self, slot: OutputSlot) -> OutputSlot:
        return Edit(slot.layer).add(layers.Transpose(self._order), slot)


class _Inside(NamedTuple):
    """A branch or a loop, and the updates in each of its bodies."""

    layer: Layer
    bodies: Sequence[Sequence["_Update"]]


_Update: TypeAlias = layers.Scatter | _Inside


def log_scatters(network: Network, start: Input, end: Output) -> Log | None:
    """If Scatters alone turn the state into the next, add outputs that say what they wrote."""
    found, updates = _scatters(end.sources[0], is_last=True)
    count, scatters = len(network.outputs), list[layers.Scatter]()
    if found is not start or not updates or start.dtype is None:
        return None
    if is_flat := all(isinstance(x, layers.Scatter) for x in updates):
        scatters = [x for x in updates if isinstance(x, layers.Scatter)]
        logs = [source for scatter in scatters for source in scatter.sources[1:]]
    else:
        sizes = [x if isinstance(x, int) else _LEAST_LOGGED for x in start.shape or (None,)]
        if np.prod(sizes, dtype=float) * start.dtype.itemsize < _LEAST_LOGGED:
            return None
        # Each starts with an element, as an empty sequence has a type and a plan of its own.
        new, dtypes = SequenceOperation.CONSTRUCT, (np.int64, start.dtype)
        logs = [Edit(start).add(layers.SequenceAccess(new), np.zeros((), x)) for x in dtypes]
        logs = _logged(updates, logs, scatters)
    for source in logs:
        network.add(Output(), source)
    for scatter in scatters:
        scatter.guid = layers.Scatter().guid  # A clone elsewhere is not logged.
    return Log([x.clone() for x in scatters], range(count, count + len(logs)), is_flat)


def _scatters(slot: OutputSlot, *, is_last: bool = False) -> tuple[Layer, list[_Update]]:
    """The layer from which a chain of Scatters starts, and those in their order.

    After the last of them, a branch may give any other value instead.
    """
    layer, index = slot.layer, slot.index
    if type(layer) is layers.Identity:
        return _scatters(layer.sources[0], is_last=is_last)
    if type(layer) is layers.Scatter and layer.reduction != "mean":
        first, before = _scatters(layer.sources[0])
        return first, [*before, layer]
    is_branch = type(layer) is layers.If
    if not (is_branch or (type(layer) is layers.Loop and index < layer.carried)):
        return layer, []
    numbers, inside = set(), list[list[_Update]]()
    for body in bodies_of(layer).values():
        end = body.outputs[index + (not is_branch)]
        first, updates = _scatters(end.sources[0], is_last=is_last and is_branch)
        inside.append(updates if isinstance(first, Input) else [])
        if isinstance(first, Input):
            numbers.add(body.inputs.index(first) + is_branch)
        elif not (is_last and is_branch):
            return layer, []
    if len(numbers) != 1 or not (is_branch or numbers == {index + 2}):
        return layer, []
    first, before = _scatters(layer.sources[numbers.pop()])
    return first, [*before, _Inside(layer, inside)] if any(inside) else before


def _logged(
    updates: Sequence[_Update], logs: list[OutputSlot], scatters: list[layers.Scatter]
) -> list[OutputSlot]:
    """Add each update to the two sequences that `Log` describes, and its layer to `scatters`."""
    for update in updates:
        if isinstance(update, _Inside):
            _, logs = thread_through(
                update.layer, logs, partial(_logged_inside, iter(update.bodies), scatters)
            )
            continue
        (places, values), edit = logs, Edit(update)
        for x in (np.int64(len(scatters)), edit.add(layers.Cast(np.int64), update.sources[1])):
            places = edit.add(layers.SequenceAccess(SequenceOperation.INSERT), places, x)
        insert = layers.SequenceAccess(SequenceOperation.INSERT)
        logs = [places, edit.add(insert, values, update.sources[2])]
        scatters.append(update)
    return logs


def _logged_inside(
    bodies: Iterator[Sequence[_Update]],
    scatters: list[layers.Scatter],
    body: Network,
    logs: list[OutputSlot],
) -> list[OutputSlot]:
    return _logged(next(bodies), logs, scatters)
