"""Repeating a run with the least work in Python, which is most of a small model's time."""

from collections.abc import Callable, Mapping, Sequence
from time import perf_counter
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from lamella.backends import BoundProgram
from lamella.backends.reference import ReferenceProgram
from lamella.errors import INTERNAL_ERRORS
from lamella.graph import Array, DType
from lamella.layers import Gather, ZipMap
from lamella.lru import LruCache
from lamella.runtime import executor
from lamella.runtime.ahead import Compiled
from lamella.runtime.inputs import check_conditions, check_shape
from lamella.runtime.plan import BoundPlan, Runner

_MOST_SHAPES = 64
_REPEATS_TO_BIND = 16  # By then the machine has cost about as much more as binding will.
_SHORT_RUN = 5e-4  # Seconds. In a longer run, the machine's share is under 1%.

# What a classifier leaves to Python: turning one array into maps, or into its labels' text.
Labelling: TypeAlias = Callable[[Array], Any]


class Shortcut(NamedTuple):
    """A run that was one native call, for inputs like those that passed its checks."""

    forms: Sequence[tuple[str, tuple[int, ...], DType]]  # In the order that the program reads them.
    program: Callable[[list[Array], None], list[Any]]
    # Each one's name, and the place among the program's outputs of the array that it is or labels.
    outputs: Sequence[tuple[str, int, Labelling | None]]

    def run(self, given: Mapping[str, Any]) -> dict[str, Any] | None:
        """The outputs, or None if these inputs need the full checks or another plan."""
        forms, program, outputs = self
        if type(given) is not dict or len(given) != len(forms):
            return None
        values = []
        for name, shape, dtype in forms:
            x = given.get(name)
            if type(x) is not np.ndarray or x.shape != shape or x.dtype is not dtype:
                return None
            values.append(x)
        try:
            results, named = program(values, None), {}
            for name, place, label in outputs:
                named[name] = results[place] if label is None else label(results[place])
        except (MemoryError, IndexError):  # The full path explains it.
            return None
        return named


class OpenShortcut:
    """A run on the virtual machine, for inputs of any sizes but of the types that passed before.

    The machine takes some microseconds more than a bound program does. So where short runs stay at
    one size, the program is bound to that.
    """

    def __init__(self, compiled: Compiled, runner: Runner, values: list[Array]) -> None:
        self._compiled, self._runner = compiled, runner
        self._forms = [(x.name, y.dtype) for x, y in zip(compiled.inputs, values, strict=True)]
        self._names = [spec.name for spec in compiled.outputs]
        self._shapes, self._repeats = [x.shape for x in values], 0
        self._bound: Shortcut | None = None

    def run(self, given: Mapping[str, Any]) -> dict[str, Any] | None:
        if (bound := self._bound) and (outputs := bound.run(given)) is not None:
            return outputs
        self._bound, values, shapes = None, [], []
        if type(given) is not dict or len(given) != len(self._forms):
            return None
        for name, dtype in self._forms:
            x = given.get(name)
            if type(x) is not np.ndarray or x.dtype is not dtype:
                return None
            values.append(x)
            shapes.append(x.shape)
        pipeline, plans, inputs, _, metadata, _ = self._compiled
        if shapes != self._shapes:
            for spec, shape in zip(inputs, shapes, strict=True):
                check_shape(spec, shape)
            check_conditions(metadata, inputs, values)
            self._shapes, self._repeats = shapes, 0
        self._repeats += 1
        start = perf_counter() if self._repeats >= _REPEATS_TO_BIND else None
        try:
            results = self._runner.run(pipeline, plans, values)
        except (*INTERNAL_ERRORS, MemoryError, RecursionError):  # The full path explains it.
            return None
        if results is None:
            return None
        if start is not None:
            self._repeats = 0
            if perf_counter() - start < _SHORT_RUN:
                self._bind(values)
        return dict(zip(self._names, results, strict=True))

    def _bind(self, values: list[Array]) -> None:
        pipeline, plans = self._compiled[:2]
        if not (plans.wanted or any(plan.needs_steering for plan in plans.plans)):
            plans.latest = bound = executor.bound_plan(pipeline, plans, values)
            self._bound = _bound_shortcut(self._compiled, bound, values)


class ShortcutsByShape:
    """For open sizes that Python binds, as a classifier's are: the shortcuts of the latest ones."""

    def __init__(self, compiled: Compiled) -> None:
        self._plans, self._names = compiled.plans, [spec.name for spec in compiled.inputs]
        self._known = LruCache[tuple[Shortcut, BoundPlan]](_MOST_SHAPES)

    def add(self, shortcut: Shortcut, bound: BoundPlan, values: list[Array]) -> None:
        self._known.put(tuple(x.shape for x in values), (shortcut, bound))
        self._latest = shortcut

    def run(self, given: Mapping[str, Any]) -> dict[str, Any] | None:
        if (outputs := self._latest.run(given)) is not None or type(given) is not dict:
            return outputs
        values = [given.get(name) for name in self._names]
        known = self._known.get(tuple([x.shape for x in values if type(x) is np.ndarray]))
        if known is None:
            return None
        self._latest, self._plans.latest = known
        return known[0].run(given)


AnyShortcut: TypeAlias = Shortcut | OpenShortcut | ShortcutsByShape


def shortcut_for(
    compiled: Compiled, values: list[Any], earlier: AnyShortcut | None
) -> AnyShortcut | None:
    """For checked values that have just been run, if native code chooses the plan, or shapes do."""
    plans = compiled.plans
    if any(type(x) is not np.ndarray for x in values) or plans.carried:
        return None
    if (runner := plans.runner) and runner.is_usable:
        return OpenShortcut(compiled, runner, values)
    bound = None if plans.wanted else plans.bound.get(tuple((x.shape, x.dtype) for x in values))
    shortcut = bound and _bound_shortcut(compiled, bound, values)
    if not (bound and shortcut and bound.plan.has_open_sizes):
        return shortcut
    shortcuts = earlier if isinstance(earlier, ShortcutsByShape) else ShortcutsByShape(compiled)
    shortcuts.add(shortcut, bound, values)
    return shortcuts


def _bound_shortcut(compiled: Compiled, bound: BoundPlan, values: list[Array]) -> Shortcut | None:
    inputs, outputs = compiled.inputs, compiled.outputs
    if bound.plan.rest or len(bound.programs) not in (1, 2):
        return None
    program, subgraph, results = bound.programs[0], bound.plan.subgraphs[0], bound.plan.results
    if not (isinstance(program, BoundProgram) and program.is_self_contained):
        return None
    labelled = _labellings(bound) if len(bound.programs) == 2 else {}
    if labelled is None or sorted(subgraph.reads) != [*range(len(values))]:
        return None
    made = [labelled.get(n, (n, None)) for n in results]
    if len(set(results)) < len(results) or {n for n, _ in made} != set(subgraph.writes):
        return None
    forms = [(inputs[n].name, values[n].shape, values[n].dtype) for n in subgraph.reads]
    places = [
        (x.name, subgraph.writes.index(n), f) for x, (n, f) in zip(outputs, made, strict=True)
    ]
    return Shortcut(forms, program.run, places)


def _labellings(bound: BoundPlan) -> dict[int, tuple[int, Labelling]] | None:
    """If the last subgraph does nothing else: for each tensor that it writes, which it labels."""
    last = bound.plan.subgraphs[-1]
    if not isinstance(program := last.program, ReferenceProgram):
        return None
    read = dict(zip(program.inputs, last.reads, strict=True))
    written = dict(zip(program.outputs, last.writes, strict=True))
    for layer, reads, writes, *_ in program.calls:
        picks_text = type(layer) is Gather and program.forms[writes[0]] == (np.dtype("O"), 1)
        picks_text = picks_text and reads[0] not in (*read, *written)  # From a constant.
        if not (picks_text or type(layer) is ZipMap):
            return None
        if reads[-1] not in read or writes[0] not in written:
            return None
    tables = program.known.at(())
    if any(table.ndim != 1 for table in tables.values()):
        return None
    return {
        written[writes[0]]: (
            read[reads[-1]],
            layer.function() if isinstance(layer, ZipMap) else tables[reads[0]].__getitem__,
        )
        for layer, reads, writes, *_ in program.calls
    }
