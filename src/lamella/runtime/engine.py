"""A compiled model."""

import copy
import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import nullcontext
from numbers import Real
from typing import Any, NamedTuple

import numpy as np

from lamella import forks, pickles
from lamella.backends import DeviceTensor, Progress, Step, StepTime
from lamella.backends.cpu.vm.layout import Field
from lamella.backends.cpu.vm.values import Held
from lamella.collector import LARGE_BYTES, collect_thoroughly, collecting_seldom
from lamella.errors import INTERNAL_ERRORS, InputError, ModelError, RunTimeoutError, as_last_resort
from lamella.graph import Kind, Network, TensorSpec
from lamella.graph.metadata import Metadata
from lamella.graph.overridable import with_inputs
from lamella.limits import budget
from lamella.lru import LruCache
from lamella.runtime import executor
from lamella.runtime.ahead import Compiled, plan_every_path, plan_first
from lamella.runtime.aliases import Aliases
from lamella.runtime.carrying import Carried, carry_state
from lamella.runtime.devices import backend_for_devices, on_host
from lamella.runtime.inputs import check_conditions, check_inputs, owned
from lamella.runtime.options import Options
from lamella.runtime.pipeline import Pipeline
from lamella.runtime.placement import Fallback
from lamella.runtime.session import Session
from lamella.runtime.shortcut import AnyShortcut, shortcut_for
from lamella.runtime.stored import StoredEngine
from lamella.stopping import Stop, holding

_MOST_VARIANTS = 16


class Statistics(NamedTuple):
    """What an engine has had to do so far, and the working memory of its latest run."""

    plans: int
    kernels_built: int
    activation_bytes: int


class Engine:
    """What `lamella.compile` returns. It is immutable, thread-safe and picklable."""

    __slots__ = (
        "__weakref__",
        "_aliases",
        "_compiled",
        "_options",
        "_overridable",
        "_sessions",
        "_shortcut",
        "_size_patterns",
        "_stored",
        "_variants",
    )

    def __init__(
        self,
        compiled: Compiled,
        options: Options,
        stored: StoredEngine | None = None,
    ) -> None:
        self._compiled, self._options, self._stored = compiled, options, stored
        self._shortcut: AnyShortcut | None = None  # For the latest run.
        self._aliases = Aliases.of(compiled.metadata, compiled.inputs, compiled.outputs)
        self._overridable = frozenset(spec.name for spec in compiled.metadata.overridable)
        self._variants = LruCache[Engine](_MOST_VARIANTS)  # By the overridable inputs that are fed.
        self._sessions = LruCache[Engine](_MOST_VARIANTS)  # The variants that they run, by `carry`.
        self._size_patterns: set[tuple[int, ...]] = set()

    @property
    def inputs(self) -> tuple[TensorSpec, ...]:
        return self._compiled.inputs

    @property
    def overridable(self) -> tuple[TensorSpec, ...]:
        """The inputs that have a default, and so are not among `inputs`. A run may feed them."""
        return self._compiled.metadata.overridable

    @property
    def outputs(self) -> tuple[TensorSpec, ...]:
        return self._compiled.outputs

    @property
    def metadata(self) -> Metadata:
        """What the model says about itself."""
        return copy.deepcopy(self._compiled.metadata)

    @property
    def threads(self) -> int:
        """The most threads that one run uses."""
        return self._compiled.pipeline.settings.threads

    @property
    def steps(self) -> tuple[Step, ...]:
        """What runs. Layers whose sizes depend on data are "unplanned" until a run plans them."""
        return tuple(executor.steps(self._compiled.pipeline, self._compiled.plans))

    @property
    def fallbacks(self) -> tuple[Fallback, ...]:
        """The layers that a back end has handed on to the next, with its reasons."""
        return tuple(self._compiled.pipeline.fallbacks.values())

    @property
    def statistics(self) -> Statistics:
        pipeline, plans = self._compiled[:2]
        size = sum(bound.activation_bytes for bound in plans.latest_run())
        return Statistics(pipeline.plans_made, pipeline.kernels_built, size)

    def run(self, inputs: Mapping[str, Any], timeout: float | None = None) -> dict[str, Any]:
        """The outputs by name, in the model's order. After `timeout` seconds the run is stopped."""
        shortcut, aliases = self._shortcut, self._aliases
        named = aliases.resolve(inputs) if aliases else inputs
        if not shortcut or timeout is not None or (outputs := shortcut.run(named)) is None:
            outputs = self._check_and_run(named, timeout)
        return aliases.label(outputs, by_alias=named is not inputs) if aliases else outputs

    def _check_and_run(self, inputs: Mapping[str, Any], timeout: float | None) -> dict[str, Any]:
        if self._overridable and (fed := self._overridden_by(inputs)):
            with nullcontext() if timeout is None else _stop_after(timeout):
                return self._variant(fed).run(inputs)
        values = self._checked(inputs)
        if timeout is None:
            results = self._run(values, None)
        else:
            with _stop_after(timeout):
                results = self._run(values, None)
        results = owned(results, values)
        return {
            spec.name: result for spec, result in zip(self._compiled.outputs, results, strict=True)
        }

    def _checked(self, inputs: Mapping[str, Any]) -> list[Any]:
        specs = self._compiled.inputs
        values = check_inputs(specs, inputs)
        check_conditions(self._compiled.metadata, specs, values)
        return values

    def session(self, carry: Mapping[str, str] | None = None) -> Session:
        """A series of runs, in which some outputs stay in the engine as the next run's inputs.

        `carry` maps their names. By default those are a KV cache's usual ones. A model's own
        variables are carried too.
        """
        pairs = carry.items() if isinstance(carry, Mapping) else () if carry is None else [(0, 0)]
        if not all(isinstance(name, str) for pair in pairs for name in pair):
            raise InputError(f"carry is {carry!r}; give a dict from outputs' names to inputs'")
        if carry and (aliases := self._aliases):
            carry = {aliases.outputs.get(y, y): aliases.inputs.get(x, x) for y, x in carry.items()}
        key = None if carry is None else tuple(sorted(carry.items()))
        engine, plans = self, self._compiled.plans
        if not plans.carried:
            engine = self._derived(key, lambda x: plan_for_sessions(x, plans.network.copy(), carry))
        return Session(engine, engine._compiled.plans.carried, self._compiled.metadata)

    def _initialiser(self, network: Network) -> "Engine":
        """For a session's variant: the engine that computes its variables' initial values."""
        return self._derived("initial", lambda pipeline: plan_imported(pipeline, network.copy()))

    def _derived(self, key: Hashable, plan: Callable[[Pipeline], Compiled]) -> "Engine":
        """An engine for sessions, which is planned once, and is stored if this one is."""
        if engine := self._sessions.get(key):
            return engine
        own = self._compiled.pipeline

        def make() -> Compiled:
            with budget(own.limits), as_last_resort("compiling"):
                return plan(Pipeline(own.backends, own.settings, own.limits))

        with holding(own.lock()), forks.delay(), collecting_seldom():
            if not (engine := self._sessions.get(key)):
                stored = self._stored
                compiled, stored = stored.variant(key, make) if stored else (make(), None)
                own.plans_made += compiled.pipeline.plans_made
                own.kernels_built += compiled.pipeline.kernels_built
                self._sessions.put(key, engine := Engine(compiled, self._options, stored))
                _tidy(compiled, 0)
            return engine

    def _run_carrying(
        self, values: list[Any], timeout: float | None, undo: Callable[[], None]
    ) -> list[Any]:
        """For a session, whose state is among the values as `Held` tensors."""
        pipeline, plans = self._compiled[:2]
        with nullcontext() if timeout is None else _stop_after(timeout):
            # Plans differ mostly by which sizes are 0 or 1, so plan ahead for each such pattern.
            first = values[plans.carried[0].input].header[Field.SIZES :] if plans.carried else ()
            shapes = (first, *(x.shape for x in values if type(x) is np.ndarray))
            pattern = tuple(min(size, 2) for shape in shapes for size in shape)
            if pattern not in self._size_patterns and len(self._size_patterns) < _MOST_VARIANTS:
                with as_last_resort("running", InputError):
                    self._plan_ahead(_unheld(values), again=True)
                self._size_patterns.add(pattern)
            if plans.runner is None:
                plans.runner = executor.runner_for(pipeline, executor.steps(pipeline, plans))
            if plans.runner.is_usable:
                if results := plans.runner.run(pipeline, plans, values):
                    return results
                undo()  # The machine may have given up halfway.
            return owned(self._run(arrays := _unheld(values), None), arrays)

    def profile(self, inputs: Mapping[str, Any]) -> list[StepTime]:
        """Run once to warm up, and again to time each step."""
        inputs = self._aliases.resolve(inputs) if self._aliases else inputs
        if fed := self._overridden_by(inputs):
            return self._variant(fed).profile(inputs)
        values = self._checked(inputs)
        self._run(values, None)
        times: list[StepTime] = []
        self._run(values, times)
        return times

    def _overridden_by(self, inputs: Mapping[str, Any]) -> frozenset[str]:
        return self._overridable.intersection(inputs if isinstance(inputs, Mapping) else ())

    def _variant(self, names: frozenset[str]) -> "Engine":
        """The engine that has these overridable constants as inputs."""
        if engine := self._variants.get(names):
            return engine
        with holding(self._compiled.pipeline.lock()), forks.delay():
            engine = self._variants.get(names) or self._compile_variant(names)
            self._variants.put(names, engine)
            return engine

    def _compile_variant(self, names: frozenset[str]) -> "Engine":
        own, plans = self._compiled[:2]
        pipeline = Pipeline(own.backends, own.settings, own.limits)
        shapes = {x.name: x.shape for x in self.inputs if x.shape and x.kind == Kind.TENSOR}
        with budget(own.limits), as_last_resort("compiling"):
            network = with_inputs(plans.network.metadata.original, names)
            pipeline.import_network(network, [spec.name for spec in self.outputs], shapes)
            compiled = plan_imported(pipeline, network)
        own.plans_made += pipeline.plans_made
        own.kernels_built += pipeline.kernels_built
        return Engine(compiled, self._options)

    def _run(self, values: list[Any], times: list[StepTime] | None) -> list[Any]:
        pipeline, plans, inputs, *_, planned_ahead = self._compiled
        try:
            if not planned_ahead:
                self._plan_ahead(values)
            if DeviceTensor not in map(type, values):
                results = executor.run(pipeline, plans, values, times)
                self._shortcut = shortcut_for(self._compiled, values, self._shortcut)
                return results
            backend = backend_for_devices(inputs, values, pipeline.backends)
            results = executor.run(pipeline, plans, values, times, backend)
            # An input that is returned as it is must not be the caller's own tensor again.
            return [on_host(y, backend) if any(y is x for x in values) else y for y in results]
        except (*INTERNAL_ERRORS, MemoryError, RecursionError):
            with as_last_resort("running", InputError):  # Not around the run: it takes time.
                raise

    def _plan_ahead(self, values: list[Any], *, again: bool = False) -> None:
        """Plan from the first run's shapes, and cache the engine before any values can shape it."""
        pipeline, plans = self._compiled[:2]
        with holding(pipeline.lock()), forks.delay():
            done, before = self._compiled._replace(planned_ahead=True), pipeline.plans_made
            is_due = (again or not self._compiled.planned_ahead) and not pipeline.has_private_plans
            if is_due and plan_every_path(pipeline, plans, values) and self._stored:
                self._stored.store(done)
            self._compiled = done
            _tidy(done, before)

    __reduce__ = pickles.reduce

    def _to_pickle(self) -> dict[str, Any]:
        """The imported network and the options. Kernels are built again where it is opened."""
        options = vars(self._options) | {"precision": str(self._options.precision)}
        network = self._compiled.plans.network
        # A cached network lacks the files' paths.
        network.metadata = self._compiled.metadata.with_original(network.metadata.original)
        return {"network": network, **options}

    @staticmethod
    def _from_pickle(network: Network, **options: Any) -> "Engine":
        return _unpickle(network, Options(**options))

    def __repr__(self) -> str:
        inputs, outputs = (
            ", ".join(f"{spec.name}: {spec}" for spec in specs)
            for specs in (self._compiled.inputs, self._compiled.outputs)
        )
        return f"<Engine ({inputs}) -> ({outputs})>"


def plan_imported(
    pipeline: Pipeline,
    network: Network,
    progress: Progress | None = None,
    carried: Sequence[Carried] = (),
) -> Compiled:
    """A new engine's state."""
    try:
        compiled = plan_first(pipeline, network, progress, carried)
    except ModelError:
        # That assumed that sizes of one name are equal, but the graph may need them to differ.
        specs = tuple(edge.spec for edge in network.inputs)
        names = [size for spec in specs for size in spec.shape or () if isinstance(size, str)]
        if len(set(names)) == len(names):
            raise
        for edge in network.inputs:
            edge.shape = edge.shape and tuple(None if x in names else x for x in edge.shape)
        compiled = plan_first(pipeline, network, progress, carried)
        declared = {state.input: state.spec for state in carried}
        compiled = compiled._replace(inputs=tuple(declared.get(*x) for x in enumerate(specs)))
        for edge, spec in zip(network.inputs, specs, strict=True):
            edge.shape = spec.shape
    # Only the network keeps the original, as the cache loads that on demand.
    return compiled._replace(metadata=compiled.metadata.with_original(None))


def plan_for_sessions(
    pipeline: Pipeline,
    network: Network,
    carry: Mapping[str, str] | None,
    progress: Progress | None = None,
    *,
    needs_state: bool = True,
) -> Compiled:
    network.metadata.original = None
    carried = carry_state(network, carry, may_move=pipeline.backends[0].name == "cpu")
    if needs_state and carry is None and not carried:
        raise InputError(
            "the model has no KV cache by the usual names, and no state of its own; "
            "say which output is which input with carry={'output': 'input'}"
        )
    return plan_imported(pipeline, network, progress, carried)


def _tidy(compiled: Compiled, plans_before: int) -> None:
    """If a large model has new plans, free the copies of its weights that making them took."""
    is_large = any(plan.resources.weight_bytes >= LARGE_BYTES for plan in compiled.plans.plans)
    if is_large and compiled.pipeline.plans_made > plans_before:
        collect_thoroughly()


def _unheld(values: list[Any]) -> list[Any]:
    return [x.array if type(x) is Held else x for x in values]


def _stop_after(timeout: float) -> Stop:
    if isinstance(timeout, bool) or not isinstance(timeout, float | Real) or not timeout >= 0:
        raise InputError(f"timeout is {timeout!r}; give seconds from 0 up, or None for no limit")
    seconds = float(timeout) if timeout < 1 << 40 else math.inf
    return Stop(lambda: RunTimeoutError(f"the run passed its timeout of {seconds:g} s"), seconds)


@forks.delay()
def _unpickle(network: Network, options: Options) -> Engine:
    """Pickles from before `pickles.FORMAT` call this, by this name."""
    pipeline = Pipeline(options.start_backends(), options.settings(), options.limits)
    pipeline.fit_blocks(network)  # An older pickle has them in another layout.
    return Engine(plan_imported(pipeline, network), options)
