"""Runs that follow one another, with state that stays inside the engine."""

import threading
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, Protocol

import numpy as np

from lamella import forks
from lamella.backends import Step
from lamella.backends.cpu.vm.layout import Field
from lamella.backends.cpu.vm.values import Held, Sizes
from lamella.errors import InputError
from lamella.graph import Array, Metadata, Network, TensorSpec, conditions
from lamella.layers import CacheUpdate
from lamella.runtime.aliases import Aliases
from lamella.runtime.carrying import Carried
from lamella.runtime.inputs import check_inputs
from lamella.runtime.journal import Journal


class Variant(Protocol):
    """What a session needs of the engine for its variant of the network."""

    @property
    def inputs(self) -> tuple[TensorSpec, ...]: ...

    @property
    def outputs(self) -> tuple[TensorSpec, ...]: ...

    @property
    def steps(self) -> tuple[Step, ...]: ...

    def _run_carrying(
        self, values: list[Any], timeout: float | None, undo: Callable[[], None]
    ) -> list[Any]: ...

    def run(self, inputs: Mapping[str, Any], timeout: float | None = None) -> dict[str, Any]: ...

    def _initialiser(self, network: Network) -> "Variant": ...


class Session:
    """What `Engine.session` returns. Sessions are independent, and each does one run at a time."""

    _is_filled: bool  # Whether a run has given every carried tensor a value.

    def __init__(self, engine: Variant, carried: Sequence[Carried], metadata: Metadata) -> None:
        self._engine, self._carried = engine, carried
        inputs, outputs = {x.input for x in carried}, {x.output for x in carried}
        self._logs = [(x.input, x.log) for x in carried if x.log]
        outputs |= {n for _, log in self._logs for n in log.outputs}
        outputs |= {x.shifts + n for x in carried if x.shifts is not None for n in (0, 1)}
        self._passed = [n for n in range(len(engine.inputs)) if n not in inputs]
        self._returned = [(x.name, n) for n, x in enumerate(engine.outputs) if n not in outputs]
        self.inputs = tuple(engine.inputs[n] for n in self._passed)
        self.outputs = tuple(engine.outputs[n] for _, n in self._returned)
        self._aliases = Aliases.of(metadata, self.inputs, self.outputs)
        self._reordered = [state for state in carried if state.order is not None]
        self._conditions = metadata.properties.get(conditions.PROPERTY, "")
        self._lock = forks.PerProcess(threading.RLock)
        self.reset()

    @property
    def steps(self) -> tuple[Step, ...]:
        return self._engine.steps

    def run(self, inputs: Mapping[str, Any], timeout: float | None = None) -> dict[str, Any]:
        """As `Engine.run`, less the carried tensors. A run that fails leaves them as they were."""
        aliases = self._aliases
        named = aliases.resolve(inputs) if aliases else inputs
        given = check_inputs(self.inputs, named)
        with self._lock():
            self._require_whole()
            values = self._values.copy() if self._is_filled else self._filled(given, timeout)
            for number, value in zip(self._passed, given, strict=True):
                values[number] = value
            if self._conditions:
                self._check_conditions(given, values)
            if self._reordered:
                self._reorder(values)
            journals = self._journals
            for number, _ in self._logs:
                if number not in journals or journals[number].held is not values[number]:
                    journals[number] = Journal(values[number])
            undo = partial(self._undo, values)
            try:
                results = self._engine._run_carrying(values, timeout, undo)
                updates = [self._next(x, values[x.input], results[x.output]) for x in self._carried]
                self._is_whole = False
            except BaseException:
                undo()
                raise
            for state, (held, sizes) in zip(self._carried, updates, strict=True):
                if sizes is not None:
                    held.resize(sizes)
                if state.shifts is not None:
                    held = _shifted(held, *results[state.shifts : state.shifts + 2])
                self._values[state.input] = held
            for number, log in self._logs:
                if journals[number].held is self._values[number]:
                    journals[number].record(log.entries(results))
            self._is_whole = self._is_filled = True
        outputs = {name: results[number] for name, number in self._returned}
        return aliases.label(outputs, by_alias=named is not inputs) if aliases else outputs

    @property
    def state(self) -> dict[str, Array]:
        """Copies of the carried tensors, by their inputs' names. Assign to it to set some.

        A variable whose initial value depends on the inputs is missing until the first run.
        """
        with self._lock():
            self._require_whole()
            values = self._filled(())
            known = (state for state in self._carried if values[state.input])
            return {x.spec.name: x.as_declared(values[x.input].array).copy() for x in known}

    @state.setter
    def state(self, given: Mapping[str, Any]) -> None:
        is_mapping = isinstance(given, Mapping)
        chosen = [x for x in self._carried if not is_mapping or x.spec.name in given]
        if is_mapping and (others := given.keys() - {x.spec.name for x in chosen}):
            names = [x.spec.name for x in self._carried]
            raise InputError(f"the session does not carry {sorted(map(str, others))}, but {names}")
        arrays = check_inputs([x.spec for x in chosen], given)
        with self._lock():
            self._is_whole |= len(chosen) == len(self._carried)
            for state, array in zip(chosen, arrays, strict=True):
                self._values[state.input] = Held(state.as_held(array).copy())

    def reset(self) -> None:
        """Go back to the start."""
        with self._lock():
            self._values: list[Any] = [None] * len(self._engine.inputs)
            self._journals: dict[int, Journal] = {}  # By the number of their input.
            self._is_whole, self._is_filled = True, False

    def fork(self) -> "Session":
        """A session that starts from a copy of this one's state."""
        with self._lock():
            vars(other := object.__new__(Session)).update(vars(self))
            other._values = [x and x.copy() for x in self._values]
        other._lock, other._journals = forks.PerProcess(threading.RLock), {}
        return other

    def truncate(self, length: int) -> None:
        """Cut the caches back to their first `length` entries, as for a prefix that is shared."""
        for state in self._carried:
            if state.is_windowed or (state.axis is None and not state.is_of_encoder):
                why = "drops old entries" if state.is_windowed else "does not grow along an axis"
                raise InputError(
                    f"{state.spec.name!r} {why}, so it cannot be cut back; "
                    "keep a fork of the earlier state instead"
                )
        with self._lock():
            self._require_whole()
            values, growing = self._filled(()), [x for x in self._carried if x.axis is not None]
            caches = [(x, x.as_declared(values[x.input].array)) for x in growing if values[x.input]]
            most = min((cache.shape[x.axis or 0] for x, cache in caches), default=0)
            if not isinstance(length, int | np.integer) or not 0 <= length <= most:
                raise InputError(f"length is {length!r}; give a whole number from 0 to {most}")
            for state, cache in caches:
                if (held := self._values[state.input]) and (state.is_moved or state.axis == 0):
                    held.shorten(int(length))
                elif held:
                    self._values[state.input] = Held(cache.take(range(length), state.axis))

    def __reduce__(self) -> Any:
        raise TypeError(
            "a session cannot be pickled; store its `state`, and assign that to a new one"
        )

    def _check_conditions(self, given: Sequence[Any], values: Sequence[Any]) -> None:
        carried = ((x.spec, x.as_declared(values[x.input].array)) for x in self._carried)
        tensors = (*zip(self.inputs, given, strict=True), *carried)
        shapes = tuple((spec.name, x.shape) for spec, x in tensors if hasattr(x, "shape"))
        conditions.check(self._conditions, shapes)

    def _undo(self, values: Sequence[Any]) -> None:
        self._is_whole = False
        for state in self._carried:
            values[state.input].restore_sizes()
        for journal in self._journals.values():
            journal.restore()
        self._is_whole = True

    def _require_whole(self) -> None:
        if not self._is_whole:
            raise InputError(
                "a run was interrupted while it stored this session's state; "
                "reset the session, or assign all of its state"
            )

    def _filled(self, given: Sequence[Any], timeout: float | None = None) -> list[Any]:
        """The state, with the first value of each tensor that has none yet."""
        values, arrays = self._values.copy(), zip(self.inputs, given, strict=False)
        shapes = [(spec.shape or (), x.shape) for spec, x in arrays if isinstance(x, np.ndarray)]
        sizes = {name: n for pair in shapes for name, n in zip(*pair, strict=False) if name}
        batch = next((shape[0] for _, shape in shapes if len(shape) > 1), 1)
        computed = None
        for state in (state for state in self._carried if values[state.input] is None):
            first = _zeros(state, sizes, batch) if state.initial is None else state.initial
            if isinstance(first, Network):
                computed = computed or self._initial_values(first, given, timeout)
                if not computed:
                    continue
                first = computed[state.spec.name]
            (first,) = check_inputs([state.spec], {state.spec.name: first})
            values[state.input] = Held(state.as_held(first).copy())
        return values

    def _initial_values(
        self, network: Network, given: Sequence[Any], timeout: float | None
    ) -> dict[str, Array]:
        """Nothing, if they wait for a run's inputs."""
        named = {spec.name: x for spec, x in zip(self.inputs, given, strict=False)}
        needed = [edge.name for edge in network.inputs]
        if needed and not given:
            return {}
        if carried := [name for name in needed if name not in named]:
            raise InputError(f"{carried} cannot be carried: the model's initial state needs them")
        return self._engine._initialiser(network).run({x: named[x] for x in needed}, timeout)

    def _reorder(self, values: list[Any]) -> None:
        """Pick the samples that an input such as `beam_idx` names. In their order, none moves."""
        in_order: dict[int, int | None] = {}  # How many samples each such input keeps in place.
        for state in self._reordered:
            assert state.order is not None
            order, held = values[state.order], values[state.input]
            if state.order not in in_order:
                is_in_order = order.tolist() == list(range(len(order)))
                in_order[state.order] = len(order) if is_in_order else None
            count = held.header[Field.SIZES + state.is_moved]
            if count != in_order[state.order]:
                if ((order < -count) | (order >= count)).any():
                    name = self._engine.inputs[state.order].name
                    raise InputError(
                        f"input {name!r} is {order.tolist()}, but the state has {count} samples"
                    )
                values[state.input] = Held(held.array.take(order, int(state.is_moved)))

    def _next(self, state: Carried, old: Held, new: Any) -> tuple[Held, Sizes | None]:
        """The next state, and its new sizes if it was updated in place."""
        if type(new) is Sizes:
            return old, new
        if state.is_of_encoder and getattr(new, "size", 1) == 0:
            old.restore_sizes()
            return old, None
        if state.shifts is not None:  # It is still longer than the model declares.
            return Held(new), None
        (value,) = check_inputs([state.spec], {state.spec.name: state.as_declared(np.asarray(new))})
        return Held(state.as_held(value)), None


def _shifted(held: Held, shifts: Array, length: Array) -> Held:
    """A sliding window, given how far each sample's entries move."""
    if len(distinct := set(shifts.tolist())) == 1 and (shift := distinct.pop()) <= 0:
        held.slide(-shift, max(length.item(), 0))
        return held
    return Held(*CacheUpdate(0).forward([held.array[:0], held.array, shifts, length]))


def _zeros(state: Carried, sizes: Mapping[Any, int], batch: int) -> Array:
    """Empty along an axis that grows. Other open sizes are the first run's, or else its batch."""
    if state.spec.shape is None:
        raise InputError(f"{state.spec.name!r} has no declared shape; assign its first `state`")
    shape = [size if isinstance(size, int) else sizes.get(size, batch) for size in state.spec.shape]
    axis = -2 if state.is_of_encoder and len(shape) > 2 else state.axis
    if state.joined_axis is not None and state.spec.shape[state.joined_axis] not in sizes:
        axis = state.joined_axis
    if axis is not None and not isinstance(state.spec.shape[axis], int):
        shape[axis] = 0
    return np.zeros(shape, state.spec.dtype)
