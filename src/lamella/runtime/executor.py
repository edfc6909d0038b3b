"""Running a network: find or make a plan, bind it, and run its subgraphs' programs in order."""

import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import nullcontext
from typing import Any

import numpy as np

from lamella import forks, limits, stopping
from lamella.backends import Backend, DeviceTensor, Step, StepTime
from lamella.graph import ControlFlow, Graph, TensorDescription
from lamella.graph.evaluate import blamed_on, run_layer
from lamella.runtime.devices import on_host
from lamella.runtime.pipeline import Pipeline
from lamella.runtime.placement import HOST, Transfers, expected_steps, steering_backend
from lamella.runtime.plan import BoundPlan, Plan, PlanCache, Runner, Steered
from lamella.runtime.signature import bytes_of


def run(
    pipeline: Pipeline,
    first: PlanCache,
    inputs: Sequence[Any],
    times: list[StepTime] | None = None,
    device_backend: Backend | None = None,
) -> list[Any]:
    """Inputs in the memory of `device_backend` stay there until something else reads them."""
    plans: PlanCache | None = first
    values = list(inputs)
    while plans is not None:
        if device_backend is not None:
            values = [
                on_host(x, device_backend) if n in plans.wanted else x for n, x in enumerate(values)
            ]
        is_plain = times is None and device_backend is None
        runner = plans.runner if is_plain and not plans.carried else None  # A session has tried it.
        if runner and (results := runner.run(pipeline, plans, values)):
            return results
        bound = plans.bound.get(_key(plans, values))
        if bound is None:
            values, plan = _plan(pipeline, plans, values, device_backend)
            if is_plain and (plan.needs_steering or plan.has_open_sizes) and plans.runner is None:
                plans.runner = runner_for(pipeline, _plan_steps(pipeline, plan))
                continue
            bound = _bind(pipeline, plans, plan, values)
        plans.latest = bound
        values, plans = _run_plan(pipeline, bound, values, times, device_backend), bound.plan.rest
    return values


def bound_plan(pipeline: Pipeline, plans: PlanCache, values: list[Any]) -> BoundPlan:
    known = plans.bound.get(_key(plans, values))
    return known or _bind(pipeline, plans, _plan(pipeline, plans, values, None)[1], values)


def _bind(pipeline: Pipeline, plans: PlanCache, plan: Plan, values: list[Any]) -> BoundPlan:
    with pipeline.for_a_run():
        bound = pipeline.bind(plan, list(map(describe, values)))
    plans.bound.put(_key(plans, values), bound)
    return bound


def steps(pipeline: Pipeline, plans: PlanCache) -> Iterator[Step]:
    """The steps of the latest run, or those that the first one is expected to take."""
    plan = plans.latest.plan if plans.latest else next(iter(plans.plans), None)
    if plan is None:
        return iter(expected_steps(pipeline.backends, plans.network))
    return _plan_steps(pipeline, plan)


def _plan_steps(pipeline: Pipeline, plan: Plan) -> Iterator[Step]:
    for program, *_, transfers in plan.subgraphs:
        if isinstance(program, Steered):
            yield from _steered_steps(pipeline, program)
        else:
            yield from (*transfers.before, *program.steps, *transfers.after)
    if plan.rest:
        yield from steps(pipeline, plan.rest)


def _steered_steps(pipeline: Pipeline, steered: Steered) -> list[Step]:
    inner = [step for body in steered.bodies.values() for step in steps(pipeline, body)]
    backend = steering_backend(pipeline.backends, (step.backend for step in inner))
    return [Step(backend, steered.layer.type, steered.names), *inner]


class _InPython:
    is_usable = False

    def run(self, pipeline: Pipeline, target: object, inputs: Sequence[Any]) -> None:
        return None


def runner_for(pipeline: Pipeline, taken: Iterable[Step]) -> Runner:
    if steering_backend(pipeline.backends, (step.backend for step in taken)) == HOST:
        return _InPython()
    with forks.delay():
        from lamella.runtime.native.runner import NativeRunner

    return NativeRunner()


def describe(value: Any) -> TensorDescription:
    if isinstance(value, DeviceTensor):
        return TensorDescription(value.shape, value.dtype)
    return TensorDescription.of(value)


def _key(plans: PlanCache, values: list[Any]) -> tuple[Any, ...]:
    """A bound plan's cache key: the shapes, the types, and the values that shape rules read."""
    key = [(x.shape, x.dtype) if type(x) is np.ndarray else _form(x) for x in values]
    for index in plans.wanted:
        value = values[index]
        if isinstance(value, np.ndarray):
            key.append((index, bytes_of(value)))
    return tuple(key)


def _form(value: Any) -> tuple[Any, Any]:
    description = describe(value)
    return value.shape if isinstance(value, DeviceTensor) else description.kind, description.dtype


def _plan(
    pipeline: Pipeline, plans: PlanCache, values: list[Any], device_backend: Backend | None
) -> tuple[list[Any], Plan]:
    plan = pipeline.plan_for(plans, list(map(describe, values)))
    if plan is None:  # A shape rule needs the values of an input that is on a device.
        assert device_backend is not None, "a plan must pass its own guards"
        return _plan(pipeline, plans, [on_host(value, device_backend) for value in values], None)
    return values, plan


def _run_plan(
    pipeline: Pipeline,
    bound: BoundPlan,
    inputs: list[Any],
    times: list[StepTime] | None,
    device_backend: Backend | None,
) -> list[Any]:
    values = dict(enumerate(inputs))
    values.update(bound.constants)
    for program, subgraph in zip(bound.programs, bound.plan.subgraphs, strict=True):
        stopping.check()
        given = [values[number] for number in subgraph.reads]
        if device_backend is not None and device_backend is not subgraph.backend:
            given = [on_host(value, device_backend) for value in given]
        start, count = (time.perf_counter(), len(times)) if times is not None else (0.0, 0)
        if isinstance(program, Steered):
            results = _steer(pipeline, program, given)
            if times is not None:
                seconds = time.perf_counter() - start
                times.append(StepTime(_steered_steps(pipeline, program)[0], seconds, 0))
        elif device_backend is subgraph.backend:
            results = program.run_on_device(given, times)
        else:
            results = program.run(given, times)
        if times is not None:
            times[count:] = _with_transfers(times[count:], subgraph.transfers, start)
        values.update(zip(subgraph.writes, results, strict=True))
        for number in subgraph.frees:
            del values[number]
    return [values[number] for number in bound.plan.results]


def _with_transfers(times: list[StepTime], transfers: Transfers, start: float) -> list[StepTime]:
    """Back ends do not time their transfers, so those share the time that is not the steps'."""
    rest = max(time.perf_counter() - start - sum(entry.seconds for entry in times), 0)
    share = rest / max(sum(map(len, transfers)), 1)
    before, after = ([StepTime(step, share, 0) for step in side] for side in transfers)
    return [*before, *times, *after]


def _steer(pipeline: Pipeline, steered: Steered, inputs: Sequence[Any]) -> list[Any]:
    layer = steered.layer
    if not isinstance(layer, ControlFlow):
        return run_layer(layer, inputs)
    steered.runner = steered.runner or runner_for(pipeline, _steered_steps(pipeline, steered))
    if results := steered.runner.run(pipeline, steered, inputs):
        return results

    def run_body(body: Graph, values: Sequence[Any]) -> list[Any]:
        stopping.check()  # A body may have no layers, and so no check of its own.
        return run(pipeline, steered.bodies[body], values)

    # A nested loop keeps the outer loop's budget, so that `loop_trips` bounds them together.
    inside = limits.current().limits is pipeline.limits
    with blamed_on(layer), nullcontext() if inside else limits.budget(pipeline.limits):
        outputs = layer.execute(inputs, run_body)
    return [x if x is None or isinstance(x, list) else np.asarray(x) for x in outputs]
