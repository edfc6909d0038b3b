"""Planning ahead of any run, on guesses: when compiling, and again before the first run.

A plan reveals the values that it was made for: in its guards, its constants and its kernels. So
none that was made for a run's values may be cached. These plans can be, because they are made from
the inputs' shapes and from guesses. Their guards usually admit the real values too.
"""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from lamella.backends import Precision, Progress
from lamella.backends.angles import angle_origins
from lamella.errors import INTERNAL_ERRORS, InputError, LamellaError, ModelError
from lamella.graph import (
    Constant,
    ControlFlow,
    Graph,
    Input,
    Kind,
    Network,
    TensorDescription,
    TensorSpec,
)
from lamella.graph.metadata import Metadata
from lamella.graph.specialise import SHORT
from lamella.layers import Loop
from lamella.runtime.carrying import Carried
from lamella.runtime.edges import OutputForm
from lamella.runtime.executor import describe
from lamella.runtime.pipeline import Pipeline
from lamella.runtime.placement import expected_steps
from lamella.runtime.plan import GUESSED_SIZE, Plan, PlanCache, Steered
from lamella.runtime.signature import signature_of
from lamella.sizes import product

# Guesses for open sizes, as (first axis, image side, any other). They steer only the choice of
# kernels, which then serve every size.
_SIZES = ((1, 224, GUESSED_SIZE), (2, 96, 48), (1, 1, 1))
_MOST_PATHS = 32  # Each branch in a row can double the number of paths.


class Compiled(NamedTuple):
    """An engine's whole state, which is what the disk cache stores for a model."""

    pipeline: Pipeline
    plans: PlanCache
    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec, ...]
    metadata: Metadata
    planned_ahead: bool = False


def plan_first(
    pipeline: Pipeline,
    network: Network,
    progress: Progress | None = None,
    carried: Sequence[Carried] = (),
) -> Compiled:
    """Plan an imported network as far as its declared inputs allow."""
    plans, inputs = PlanCache(network, sized_by_data=False), [edge.spec for edge in network.inputs]
    plans.carried = carried
    pipeline.updates = {guid for state in carried for guid in state.updates}
    if pipeline.settings.precision != Precision.FP32:
        pipeline.angles = angle_origins(network)
    pipeline.progress = progress
    plan = _first_plan(pipeline, plans, inputs)
    pipeline.progress = None
    if plan is None:
        expected_steps(pipeline.backends, network)  # This raises if a layer has no back end.
    specs = [edge.spec for edge in network.outputs]
    outputs = map(_refined, specs, plan.output_forms) if plan else specs
    if plan and carried:
        plans.carried = [_sized(state, plan.output_forms[state.output]) for state in carried]
    for state in plans.carried:
        inputs[state.input] = state.spec
    return Compiled(pipeline, plans, tuple(inputs), tuple(outputs), network.metadata)


def _first_plan(pipeline: Pipeline, plans: PlanCache, specs: Sequence[TensorSpec]) -> Plan | None:
    if any(s.shape is None or s.dtype is None or s.kind != Kind.TENSOR for s in specs):
        return None
    if all(isinstance(size, int) for spec in specs for size in spec.shape or ()):
        return pipeline.make_plan(plans, list(_guess_shapes(specs, *_SIZES[0])))
    errors = []
    for sizes in _SIZES:
        try:
            return pipeline.make_plan(plans, list(_guess_shapes(specs, *sizes)), trial=True)
        except InputError:
            continue
        except ModelError as error:
            errors.append(error)
    # One guess may just not suit the model. If all fail for one cause, the model is at fault.
    causes = {str(error.__context__ or error) for error in errors}
    if len(errors) == len(_SIZES) and len(causes) == 1:
        raise errors[0]
    return None


def _guess_shapes(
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


def _refined(spec: TensorSpec, form: OutputForm) -> TensorSpec:
    """What planning found, with the model's own names for the sizes that it left open."""
    if form is None:
        return spec
    dtype, shape = form
    declared = spec.shape if spec.shape is not None and len(spec.shape) == len(shape) else shape
    both = zip(shape, declared, strict=True)
    sizes = tuple(name if size is None and isinstance(name, str) else size for size, name in both)
    return replace(spec, dtype=dtype, shape=sizes)


def _sized(state: Carried, form: OutputForm) -> Carried:
    """A cache has its output's fixed sizes. Some exports leave the head size open in the input."""
    shape = state.spec.shape
    if state.initial is not None:  # That has the sizes.
        return state
    if form is None or state.axis is None or shape is None or len(form[1]) != len(shape):
        return state
    found = list(form[1])
    found.insert(state.axis, found.pop(0 if state.is_moved else state.axis))
    found[0] = found[state.axis] = None  # A plan may be only for the batch that was guessed.
    sizes = (size if isinstance(size, int) else own for size, own in zip(found, shape, strict=True))
    return state._replace(spec=replace(state.spec, shape=tuple(sizes)))


def plan_every_path(pipeline: Pipeline, plans: PlanCache, inputs: Sequence[Any]) -> bool:
    """Plan the branches, loops and data-dependent sizes. Return whether there is more to store."""
    plan = plans.find(list(map(describe, inputs)))
    if plan is not None and not plan.needs_steering and not plan.wanted:
        return False
    before, shapes = pipeline.plans_made, [replace(describe(x), value=None) for x in inputs]
    with suppress(NoGuessError):
        PathWalk(pipeline, before + _MOST_PATHS).outputs(plans, shapes)
    return pipeline.plans_made > before and any(map(plans.find, _guess_values(plans, shapes)))


class NoGuessError(LamellaError):
    """The types and ranks of some tensors cannot be told without running."""


class PathWalk(NamedTuple):
    """Imitates a run on tensor descriptions, and makes each plan that the run would need."""

    pipeline: Pipeline
    most_plans: int
    counts: Sequence[int] = ()  # To try for each size that data decides, besides the usual guess.
    trips: int = 0  # To follow a loop for, besides the usual few.

    def outputs(self, plans: PlanCache, inputs: list[TensorDescription]) -> list[TensorDescription]:
        """Plan a network and each `Plan.rest` after it. Return its likely outputs."""
        seen, outputs = [], None
        for guess in _guess_values(plans, inputs):
            # A wrong guess can fail in any way. A real run then plans, and reports real faults.
            with suppress(LamellaError, MemoryError, *INTERNAL_ERRORS):
                plan = plans.find(guess)
                if plan is None and self.pipeline.plans_made < self.most_plans:
                    plan = self.pipeline.make_plan(plans, guess, trial=True)
                if plan is not None and plan not in seen:
                    seen.append(plan)
                    outputs = self._follow(plan, guess)
            if seen and not plans.wanted:
                break
        if outputs is None:
            raise NoGuessError
        return outputs

    def _follow(self, plan: Plan, inputs: list[TensorDescription]) -> list[TensorDescription]:
        tensors = plan.tensors.at(signature_of(inputs, plan.wanted).variables)
        for program, _, reads, writes, *_ in plan.subgraphs:
            if isinstance(program, Steered) and program.bodies:
                results = self._bodies(program, [tensors[number] for number in reads])
                tensors.update(zip(writes, results, strict=True))
        results = [tensors[number] for number in plan.results]
        if plan.rest is None:
            return results
        outputs = self.outputs(plan.rest, results)
        for count in self.counts:
            edges = zip(results, plan.rest.network.inputs, strict=True)
            with suppress(NoGuessError):
                self.outputs(plan.rest, [_counted(x, edge, count) for x, edge in edges])
        return outputs

    def _bodies(self, program: Steered, inputs: list[TensorDescription]) -> list[TensorDescription]:
        """Steer by 0 and then by 3: both branches of an If, or a Loop whose shapes may grow."""
        assert isinstance(program.layer, ControlFlow)

        def call(body: Graph, values: Sequence[Any]) -> list[Any]:
            given = [known.get(id(x)) or replace(describe(x), value=None) for x in values]
            return list(map(_placeholder, self.outputs(program.bodies[body], given)))

        rest, outputs = list(map(_placeholder, inputs[1:])), None
        known = dict(zip(map(id, rest), inputs[1:], strict=True))
        for first in (0, 3):
            with suppress(LamellaError):
                outputs = program.layer.execute([_placeholder(inputs[0], first), *rest], call)
        if outputs is None:
            raise NoGuessError
        if self.trips and isinstance(program.layer, Loop):
            with suppress(NoGuessError):
                self._follow_loop(program.layer, program.bodies[program.layer.body], inputs)
        return [replace(describe(x), value=None) for x in outputs]

    def _follow_loop(self, loop: Loop, body: PlanCache, inputs: list[TensorDescription]) -> None:
        """A body may test a size that grows, or the trip's number, and so need a plan late on."""
        most = self.trips if inputs[0].value is None else min(self.trips, inputs[0].value.item())
        carried, captures = inputs[2 : 2 + loop.carried], inputs[2 + loop.carried :]
        walk = self._replace(trips=0)
        for trip in range(most):
            steering = map(TensorDescription.of, (np.array(trip, np.int64), np.array(True)))
            proceed, *results = walk.outputs(body, [*steering, *carried, *captures])
            before, carried = carried, results[: loop.carried]
            is_steady = not body.wanted and signature_of(before, ()) == signature_of(carried, ())
            if is_steady or (proceed.value is not None and not proceed.value.all()):
                return


def _counted(x: TensorDescription, edge: Input, count: int) -> TensorDescription:
    if x.kind != Kind.TENSOR or edge.shape is None or len(edge.shape) != x.rank:
        return x
    sizes = zip(x.shape, edge.shape, strict=True)
    return replace(x, shape=tuple(count if declared is None else size for size, declared in sizes))


def _placeholder(x: TensorDescription, element: int = 1) -> Any:
    """An array of this shape and type that takes no memory."""
    if x.kind != Kind.TENSOR:
        return [] if x.kind == Kind.SEQUENCE else None
    return np.broadcast_to(np.array(element).astype(x.dtype), tuple(map(int, x.shape)))


def _guess_values(
    plans: PlanCache, inputs: list[TensorDescription]
) -> Iterator[list[TensorDescription]]:
    """Two guesses at the flags and short integer inputs: to pass the model's tests, and to fail."""

    def guessed(index: int, x: TensorDescription, passed: bool) -> TensorDescription:
        short = x.kind == Kind.TENSOR and product(x.shape) <= SHORT and x.dtype.kind in "iub"
        if x.value is not None or not short:
            return x
        number = passed if x.dtype.kind == "b" else GUESSED_SIZE
        if passed:  # A stored network is unpickled here, so only if an input needs it.
            number = next(_compared_with(plans.network.inputs[index]), number)
        return replace(x, value=np.full(tuple(map(int, x.shape)), number).astype(x.dtype))

    for passed in (True, False):
        yield [guessed(*x, passed) for x in enumerate(inputs)]


def _compared_with(edge: Input) -> Iterator[Any]:
    """The numbers that the model tests an input for, such as a sample rate that picks a branch."""
    for reader in edge.outputs[0].readers:
        if getattr(reader.layer, "operation", None) == "equal":
            constants = (x.layer for x in reader.layer.sources if isinstance(x.layer, Constant))
            yield from (x.value.item() for x in constants if x.value.size == 1)
