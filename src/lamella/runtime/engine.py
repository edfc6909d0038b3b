"""A compiled model."""

import copy
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from lamella.backends import DeviceTensor, Step, StepTime
from lamella.backends.seam import Progress
from lamella.errors import SLIPS, InputError, ModelError, as_last_resort
from lamella.graph import Kind, Network, TensorDescription, TensorSpec
from lamella.graph.metadata import Metadata
from lamella.runtime.context import Context, quiet
from lamella.runtime.devices import on_host, taker_of
from lamella.runtime.inputs import check_inputs, owned
from lamella.runtime.options import Options
from lamella.runtime.placement import Fallback
from lamella.runtime.planner import Plan, unplanned_steps
from lamella.runtime.stage import Stage

# Guesses for open sizes, as (first axis, image side, any other). They steer only the choice of
# kernels, which then serve every size.
_GUESSES = ((1, 224, 128), (2, 96, 48), (1, 1, 1))


class Statistics(NamedTuple):
    """What an engine has had to do so far, and the working memory of its latest run."""

    plans: int
    kernels_built: int
    activation_bytes: int


class Compiled(NamedTuple):
    """An engine's whole state, as the program cache keeps it."""

    stage: Stage
    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec, ...]


class Engine:
    """What `lamella.compile` returns. It is immutable, thread-safe and picklable."""

    __slots__ = ("__weakref__", "_inputs", "_options", "_outputs", "_stage")

    def __init__(self, compiled: Compiled, options: Options) -> None:
        self._stage, self._inputs, self._outputs = compiled
        self._options = options

    @property
    def inputs(self) -> tuple[TensorSpec, ...]:
        return self._inputs

    @property
    def outputs(self) -> tuple[TensorSpec, ...]:
        return self._outputs

    @property
    def metadata(self) -> Metadata:
        """What the model says about itself."""
        return copy.deepcopy(self._stage.network.metadata)

    @property
    def threads(self) -> int:
        """The most threads that one run uses."""
        return self._stage.context.settings.threads

    @property
    def steps(self) -> tuple[Step, ...]:
        """What runs. Layers whose sizes depend on data are "unplanned" until the first run."""
        return tuple(self._stage.steps())

    @property
    def fallbacks(self) -> tuple[Fallback, ...]:
        """The layers that a back end has handed on to the next, with its reasons."""
        return tuple(self._stage.context.fallbacks.values())

    @property
    def statistics(self) -> Statistics:
        context = self._stage.context
        return Statistics(context.plans, context.kernels_built, self._stage.activation_bytes())

    def run(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
        """The outputs by name, in the model's order."""
        values = check_inputs(self._inputs, inputs)
        results = owned(self._run(values, None), values)
        return {spec.name: result for spec, result in zip(self._outputs, results, strict=True)}

    def profile(self, inputs: Mapping[str, Any]) -> list[StepTime]:
        """Run once to warm up, and again to time each step."""
        values = check_inputs(self._inputs, inputs)
        self._run(values, None)
        times: list[StepTime] = []
        self._run(values, times)
        return times

    def _run(self, values: list[Any], times: list[StepTime] | None) -> list[Any]:
        try:
            if DeviceTensor not in map(type, values):
                return self._stage.run(values, times)
            backend = taker_of(self._inputs, values, self._stage.context.backends)
            results = self._stage.run_on_device(values, times, backend)
            # An input that is returned as it is must not be the caller's own tensor again.
            return [on_host(y, backend) if any(y is x for x in values) else y for y in results]
        except (*SLIPS, MemoryError, RecursionError):
            with as_last_resort("running", InputError):  # Entered late, as it is not free.
                raise

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickle, (self._stage.network, self._options)

    def __repr__(self) -> str:
        inputs, outputs = (
            ", ".join(f"{spec.name}: {spec}" for spec in specs)
            for specs in (self._inputs, self._outputs)
        )
        return f"<Engine ({inputs}) -> ({outputs})>"


def build(network: Network, options: Options, progress: Progress | None = None) -> Compiled:
    """Plan an optimised network as far as that is possible before any run."""
    context = Context(options.start_backends(), options.settings(), options.limits)
    stage = Stage(network, context)
    context.progress = progress or quiet
    inputs = tuple(edge.spec for edge in network.inputs)
    outputs = [edge.spec for edge in network.outputs]
    plan = _first_plan(stage, inputs)
    context.progress = quiet
    if plan is None:
        unplanned_steps(network.ordered(), context)  # This raises if a layer has no back end.
    for index, outline in enumerate(plan.outlines if plan else ()):
        if outline is not None:
            outputs[index] = _refine(outputs[index], *outline)
    return Compiled(stage, inputs, tuple(outputs))


def _unpickle(network: Network, options: Options) -> Engine:
    return Engine(build(network, options), options)


def _first_plan(stage: Stage, specs: Sequence[TensorSpec]) -> Plan | None:
    if any(s.shape is None or s.dtype is None or s.kind != Kind.TENSOR for s in specs):
        return None
    if all(isinstance(size, int) for spec in specs for size in spec.shape or ()):
        return stage.plan(list(_guess(specs, *_GUESSES[0])))
    complaints = []
    for guess in _GUESSES:
        try:
            return stage.plan(list(_guess(specs, *guess)), trial=True)
        except InputError:
            continue
        except ModelError as error:
            complaints.append(error)
    # A guess may have led to a wrong branch or rank, but unrelated ones would not fail alike.
    causes = {str(error.__context__ or error) for error in complaints}
    if len(complaints) == len(_GUESSES) and len(causes) == 1:
        raise complaints[0]
    return None


def _guess(
    specs: Sequence[TensorSpec], first: int, side: int, other: int
) -> Iterator[TensorDescription]:
    named: dict[str, int] = {}
    for spec in specs:
        assert spec.shape is not None and spec.dtype is not None
        shape = []
        for axis, size in enumerate(spec.shape):
            spatial = side if len(spec.shape) == 4 else -(-side // 4)
            guess = first if axis == 0 < len(spec.shape) - 1 else other
            guess = spatial if axis > 0 and len(spec.shape) > 3 else guess
            if isinstance(size, str):
                guess = named.setdefault(size, guess)
            shape.append(size if isinstance(size, int) else guess)
        yield TensorDescription(tuple(shape), spec.dtype)


def _refine(spec: TensorSpec, dtype: Any, shape: tuple[int | str | None, ...]) -> TensorSpec:
    """What planning found, with the model's own names for the sizes that it left open."""
    declared = spec.shape if spec.shape is not None and len(spec.shape) == len(shape) else shape
    pairs = zip(shape, declared, strict=True)
    sizes = tuple(name if size is None and isinstance(name, str) else size for size, name in pairs)
    return replace(spec, dtype=dtype, shape=sizes)
