"""Branches and loops, and Switch and Merge as TensorFlow means them.

A body reads nothing but its own inputs. The outer tensors that it uses, its *captures*, are the
last inputs of both the layer and the body.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from lamella import limits
from lamella.errors import InputError, LamellaError
from lamella.graph import (
    Array,
    BuiltIn,
    Call,
    ControlFlow,
    Descriptions,
    DType,
    Input,
    Kind,
    Layer,
    Network,
    Output,
    OutputSlot,
    TensorDescription,
    bodies_of,
    network_of,
)
from lamella.graph.interpreter import Routing, Through
from lamella.graph.specialise import specialise
from lamella.layers.rules import common_type, positive_axis, require, require_scalar, require_shape
from lamella.sizes import Size, maximum, same

ARRAY_BYTES = 200  # What Python needs to keep one more array, however small.
TOO_MANY_TRIPS = "the loop needs {} trips or more"
TOO_MUCH_STACKED = "the stacked outputs need {} bytes or more"


class _WithBodies(ControlFlow, BuiltIn):
    @property
    def deterministic(self) -> bool:
        return all(layer.deterministic for body in bodies_of(self).values() for layer in body)


class If(_WithBodies):
    """Inputs: a condition of one element, then the captures: the tensors that both bodies take."""

    then_body: Network
    else_body: Network

    arity = (1, None)

    @property
    def output_count(self) -> int:
        return len(self.then_body.outputs)

    def describe(self, inputs: Descriptions) -> list[TensorDescription]:
        require_scalar(inputs[0], "b", "the condition")
        for body in (self.then_body, self.else_body):
            _require_inputs(body, len(inputs) - 1)
        counts = len(self.then_body.outputs), len(self.else_body.outputs)
        require(
            counts[0] == counts[1],
            f"the branches must give equally many outputs, but give {counts[0]} and {counts[1]}",
        )
        return super().describe(inputs)

    def infer(self, inputs: Descriptions, through: Through) -> list[TensorDescription] | None:
        """An output is known as far as both branches agree on it."""
        outputs = (through(body, inputs[1:]) for body in (self.then_body, self.else_body))
        return list(map(_either, *outputs))

    def choose(self, inputs: Descriptions) -> Network:
        self.describe(inputs)
        return self.then_body if inputs[0].constant().item() else self.else_body

    def execute(self, inputs: Sequence[Any], call: Call) -> list[Any]:
        return call(self.then_body if inputs[0].item() else self.else_body, inputs[1:])


class Loop(_WithBodies):
    """Inputs: the most trips, a condition, the `carried` values, then the captures.

    The body takes the trip's number in place of the first. It gives the next condition, the next
    carried values, and any more tensors. The layer gives the last carried values, and then each
    of those tensors stacked over the trips, along its entry in `stack_axes` or else axis 0.
    """

    body: Network
    carried: int = 0
    stack_axes: Sequence[int] = ()

    arity = (2, None)

    @property
    def output_count(self) -> int:
        return len(self.body.outputs) - 1

    def describe(self, inputs: Descriptions) -> list[TensorDescription]:
        require_scalar(inputs[0], "i", "the trip count")
        require_scalar(inputs[1], "b", "the condition")
        _require_inputs(self.body, len(inputs))
        require(
            0 <= self.carried <= min(len(inputs) - 2, self.output_count),
            f"the body must take and give a condition and {self.carried} carried values",
        )
        stacks = self.output_count - self.carried
        require(len(self.stack_axes) in (0, stacks), f"stack_axes must have {stacks} entries")
        return super().describe(inputs)

    def infer(self, inputs: Descriptions, through: Through) -> list[TensorDescription] | None:
        """If a trip leaves the carried values' shapes as they are, then so do all trips."""
        carried = [_either(x, x) for x in inputs[2 : 2 + self.carried]]
        trip, true = TensorDescription((), np.dtype(np.int64)), TensorDescription.of(np.array(True))
        proceed, *outputs = through(self.body, [trip, true, *carried, *inputs[2 + self.carried :]])
        if any(x.kind != Kind.TENSOR for x in map(_either, carried, outputs)):
            return None
        is_counted = inputs[0].value is not None and _is_true(inputs[1]) and _is_true(proceed)
        trips = maximum(inputs[0].sizes()[0], 0) if is_counted else None
        stacks = enumerate(outputs[self.carried :])
        return [*carried, *(self._stacked(index, x, trips) for index, x in stacks)]

    def _stacked(self, index: int, x: TensorDescription, trips: Size | None) -> TensorDescription:
        if x.kind != Kind.TENSOR:
            return TensorDescription.unknown()
        axis = positive_axis(self.stack_axes[index] if self.stack_axes else 0, x.rank + 1)
        before, after = x.shape[:axis], x.shape[axis:]
        if trips is None:
            return _outline(x.dtype, (*before, None, *after))
        return TensorDescription((*before, trips, *after), x.dtype)

    def execute(self, inputs: Sequence[Any], call: Call) -> list[Any]:
        end = 2 + self.carried
        most, proceed = inputs[0].item(), inputs[1].reshape(())
        carried, captures = inputs[2:end], inputs[end:]
        trips: list[list[Any]] = []
        count, stacked, budget = 0, 0, limits.current()
        while count < most and proceed:
            budget.spend("loop_trips", 1, TOO_MANY_TRIPS)
            proceed, *rest = call(
                self.body, [np.array(count, np.int64), proceed, *carried, *captures]
            )
            require_scalar(TensorDescription.of(proceed), "b", "the condition that the body gives")
            proceed, carried, count = proceed.reshape(()), rest[: self.carried], count + 1
            if len(rest) > self.carried:
                trips.append(rest[self.carried :])
                stacked += sum(getattr(x, "nbytes", 0) + ARRAY_BYTES for x in trips[-1])
                budget.check("tensor_bytes", stacked, TOO_MUCH_STACKED)
        stacks = map(_stack, zip(*trips, strict=True)) if count else self._empty_stacks(inputs)
        return [*carried, *(self._placed(index, stack) for index, stack in enumerate(stacks))]

    def _placed(self, index: int, stack: Array) -> Array:
        axis = self.stack_axes[index] if self.stack_axes else 0
        return np.moveaxis(stack, 0, positive_axis(axis, stack.ndim))

    def _empty_stacks(self, inputs: Sequence[Any]) -> list[Array]:
        """With no trip to look at, ask the body's shape rules, and failing them its hints."""
        first = [np.array(0, np.int64), np.array(True), *inputs[2:]]
        given = [replace(TensorDescription.of(x), value=None) for x in first]  # Compute nothing.
        try:
            body = specialise(self.body, given).network
        except LamellaError:  # A body need not fit inputs that it never runs on.
            body = self.body
        stacks = []
        for output in body.outputs[1 + self.carried :]:
            found = None if body is self.body else output.sources[0].description
            if found is not None and found.kind == Kind.TENSOR:
                stacks.append(np.empty((0, *map(int, found.shape)), found.dtype))
            else:
                shape = [size if isinstance(size, int) else 0 for size in output.shape or ()]
                dtype = np.dtype(np.float32) if output.dtype is None else output.dtype
                stacks.append(np.empty((0, *shape), dtype))
        return stacks


class SequenceMap(_WithBodies):
    """Run a body on each element of the first input, and give a sequence for each of its outputs.

    Of the first `mapped` inputs, the sequences are walked together and the tensors are passed
    whole. The rest are captures.
    """

    body: Network
    mapped: int = 1

    arity = (1, None)

    @property
    def output_count(self) -> int:
        return len(self.body.outputs)

    def describe(self, inputs: Descriptions) -> list[TensorDescription]:
        require(inputs[0].kind == Kind.SEQUENCE, "the first input must be a sequence")
        _require_inputs(self.body, len(inputs))
        return super().describe(inputs)

    def execute(self, inputs: Sequence[Any], call: Call) -> list[Any]:
        walked = [i for i, x in enumerate(inputs[: self.mapped]) if isinstance(x, list)]
        lengths = [len(inputs[i]) for i in walked]
        if len(set(lengths)) > 1:
            raise InputError(f"the sequences must be equally long, but have the lengths {lengths}")
        rows = [
            call(self.body, [x[place] if i in walked else x for i, x in enumerate(inputs)])
            for place in range(len(inputs[0]))
        ]
        tensors = all(isinstance(x, np.ndarray) for row in rows for x in row)
        require(tensors, "the body must give tensors")
        return [[row[index] for row in rows] for index in range(self.output_count)]


def thread_through(
    layer: Layer,
    given: Sequence[OutputSlot],
    inside: Callable[[Network, list[OutputSlot]], Sequence[OutputSlot]],
) -> tuple[list[OutputSlot], list[OutputSlot]]:
    """Replace an If or a Loop by one that also carries these tensors. Its bodies are edited.

    `inside` gives their next values in a body. Return the layer's former outputs, and the new ones.
    """
    network, wider, count = network_of(layer), layer.clone(), len(given)
    start, end = len(layer.inputs), len(layer.outputs)
    if isinstance(wider, Loop):
        start, end = 2 + wider.carried, wider.carried
        wider.carried += count
    for body in bodies_of(wider).values():
        # Edges count in the order of their adding, so those that follow are added again.
        captures, stacks = body.inputs[start:], body.outputs[end + 1 :]
        for result in inside(body, [body.add(Input()).outputs[0] for _ in given]):
            body.add(Output(), result)
        for edge in (*captures, *stacks):
            name, sources = edge.name, edge.sources
            readers = [reader for slot in edge.outputs for reader in slot.readers]
            body.remove(edge)
            body.rename(moved := body.add_clone(edge, sources), name)
            for reader in readers:
                reader.connect(moved.outputs[0])
    outputs = network.add(wider, *layer.sources[:start], *given, *layer.sources[start:]).outputs
    own, name = [*outputs[:end], *outputs[end + count :]], layer.name
    for old, new in zip(layer.outputs, own, strict=True):
        old.redirect(new)
        new.name = old.name
    network.remove(layer)
    network.rename(wider, name)
    return own, outputs[end : end + count]


def _either(a: TensorDescription, b: TensorDescription) -> TensorDescription:
    if not (a.kind == b.kind == Kind.TENSOR and (a.dtype, a.rank) == (b.dtype, b.rank)):
        return TensorDescription.unknown()
    if all(map(same, a.shape, b.shape)):
        return TensorDescription(a.shape, a.dtype)
    return _outline(
        a.dtype, [x if same(x, y) else None for x, y in zip(a.shape, b.shape, strict=True)]
    )


def _outline(dtype: DType, shape: Sequence[Size | None]) -> TensorDescription:
    return TensorDescription.unknown(dtype, tuple(x if isinstance(x, int) else None for x in shape))


def _is_true(x: TensorDescription) -> bool:
    return x.value is not None and x.dtype == bool and x.value.size == 1 and bool(x.value.item())


def _require_inputs(body: Network, count: int) -> None:
    taken = len(body.inputs)
    require(taken == count, f"the body takes {taken} inputs, but would be given {count}")


def _stack(values: Sequence[Any]) -> Array:
    require(all(isinstance(x, np.ndarray) for x in values), "only tensors can be stacked")
    first = values[0]
    for trip, x in enumerate(values):
        if (x.shape, x.dtype) != (first.shape, first.dtype):
            raise InputError(
                f"a stacked output must keep its shape and type, but is "
                f"{TensorDescription.of(first)} on trip 0 and {TensorDescription.of(x)} on trip "
                f"{trip}; collect such values in a sequence"
            )
    return np.stack(values)


class Switch(Routing, BuiltIn):
    """Inputs: data and a predicate. The data leaves by output 1 if that is not zero, else by 0.

    The other output is dead: the layers that depend on it do not run, up to a Merge. A network's
    output that is dead is None.
    """

    arity = (2, 2)
    input_labels = ("data", "predicate")
    output_labels = ("false", "true")
    output_count = 2

    def describe(self, inputs: Descriptions) -> list[TensorDescription]:
        require_scalar(inputs[1], "bif", "the predicate")
        return [TensorDescription(inputs[0].shape, common_type(inputs[:1]))] * 2

    def route(self, inputs: Descriptions) -> list[int | None]:
        return [None, 0] if inputs[1].constant().item() else [0, None]


class Merge(Routing, BuiltIn):
    """The first of its inputs that is not dead. They have one shape and one type."""

    arity = (1, None)
    joins = True

    def describe(self, inputs: Descriptions) -> list[TensorDescription]:
        alive = [x for x in inputs if x.kind != Kind.ABSENT]
        if not alive:
            return [inputs[0]]
        for other in alive[1:]:
            require_shape(other.shape, alive[0].shape, "every input")
        return [TensorDescription(alive[0].shape, common_type(alive))]

    def route(self, inputs: Descriptions) -> list[int | None]:
        return [0]
