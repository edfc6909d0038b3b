"""The pipeline, from a model to something that runs. Its stages, in order:

    import        once for an engine: choose the outputs, drop duplicates, find integer GEMMs
    infer shapes  copy the network, with a description on each tensor and constants folded
    optimise      rewrite that copy
    place         give each layer to a back end, and gather neighbours into subgraphs
    lower         have each back end turn its subgraphs into programs
    plan memory   number the tensors between subgraphs, and find when each can be freed
    bind          once for each input size: work out every size and offset

Those from the second to the sixth make a *plan*, which serves every size that passes its guards.
Within `lower`, a generating back end plans its own arena: see `backends/generating/`.
"""

import threading
import warnings
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, NamedTuple, TypeAlias

from lamella import debug, forks, limits, stopping
from lamella.backends import Backend, Program, Progress, Settings, cache
from lamella.collector import collecting_seldom
from lamella.errors import InputError, ModelError
from lamella.graph import Constant, Network, Origin, TensorDescription
from lamella.graph.specialise import specialise, unify_sizes
from lamella.layers import StandIn
from lamella.limits import Limits
from lamella.optimizer import fit_blocks, optimize, use_integers
from lamella.optimizer.custom_fusion import detach_all
from lamella.optimizer.duplicates import merge_duplicates
from lamella.optimizer.float16 import widen_at_plan_edges, widen_float16
from lamella.optimizer.rewrite import Rewriter
from lamella.optimizer.tied import share_tied
from lamella.runtime.bodies import steered
from lamella.runtime.edges import (
    OutputForm,
    Shapes,
    choose_outputs,
    fix_shapes,
    output_forms,
    split_deferred,
)
from lamella.runtime.placement import Fallback, Placed, PlacedSubgraph, Placement, with_bodies
from lamella.runtime.plan import BoundPlan, Plan, PlanCache, Steered, Subgraph, Tensors
from lamella.runtime.resources import ResourceEstimate, check_memory
from lamella.runtime.signature import Wanted, signature_of, trace_inputs
from lamella.sizes import Replay, Trace

Donated: TypeAlias = tuple[tuple[int, int], ...]


class Inferred(NamedTuple):
    """The layers whose shapes follow from the inputs', and the `rest`, which wait for data."""

    network: Network
    trace: Trace
    wanted: Wanted
    output_forms: Sequence[OutputForm]
    rest: PlanCache | None


class Pipeline:
    """The stages, with one engine's back ends and settings, and the record of what they did."""

    def __init__(self, backends: Sequence[Backend], settings: Settings, bounds: Limits) -> None:
        self.backends, self.settings, self.limits = backends, settings, bounds
        self._budget = limits.Budget(bounds)  # For `bind`, whose checks spend nothing from it.
        self.progress: Progress | None = None
        self.plans_made = self.kernels_built = 0
        self.fallbacks: dict[tuple[str, tuple[str, ...]], Fallback] = {}
        self.angles: set[Origin] = set()  # Nodes that feed a sine; see `backends/angles.py`.
        self.updates: set[int] = set()  # The GUIDs of the layers that update a session's state.
        self.layouts: dict[Any, Any] = {}  # See `Settings`.
        self.crashed = False  # A back end failed. That may not recur, so nothing is cached.
        self.has_private_plans = (
            False  # Made for a run's values, so the engine is not stored again.
        )
        self.lock = forks.PerProcess(threading.RLock)  # Held while planning and binding.

    def import_network(
        self, network: Network, outputs: Sequence[str] | None, shapes: Shapes
    ) -> None:
        choose_outputs(network, outputs)
        fix_shapes(network, shapes)
        layers = list(with_bodies(network))
        if any(isinstance(layer, StandIn) for layer in layers):
            # Shapes cannot be inferred past an unknown operator, so raise, listing them all.
            Placement(self.backends).assign(layers)
        if not self.settings.fusion:
            detach_all(layers)
        merge_duplicates(Rewriter(network))  # Exporters repeat half their nodes.
        if self.settings.fusion and self.backends[0].multiplies_integers:
            use_integers(network)  # Inferring shapes would fold quantised weights into floats.
        self.fit_blocks(network)
        if self.backends[0].name == "cpu":
            share_tied(with_bodies(network))

    def fit_blocks(self, network: Network) -> None:
        """Keep weights in blocks only for a back end that has kernels for them."""
        named = {backend.name: backend for backend in self.backends}
        fit_blocks(
            network, lambda x: not named.get(x.backend or "", self.backends[0]).unsupported(x)
        )

    def plan_for(self, plans: PlanCache, inputs: Sequence[TensorDescription]) -> Plan | None:
        """Find or make the plan for a run's inputs, unless it needs values that they lack."""
        with self.for_a_run():
            plan = plans.find(inputs) or (self.make_plan(plans, inputs) and plans.find(inputs))
            if plan is not None:
                plan.resources.check(signature_of(inputs, plan.wanted).variables, self._budget)
        return plan

    @contextmanager
    def for_a_run(self) -> Iterator[None]:
        """Hold the lock, and blame the inputs for any error."""
        with stopping.holding(self.lock()), forks.delay():
            try:
                yield
            except ModelError as error:
                raise InputError(f"the model cannot run on these inputs: {error}") from None

    @collecting_seldom()
    def make_plan(
        self, plans: PlanCache, inputs: Sequence[TensorDescription], *, trial: bool = False
    ) -> Plan | None:
        """Add a plan for inputs like these, unless it needs values that they lack.

        The inputs of a `trial` are guesses, so it is held to no limit on sizes.
        """
        placement = Placement(self.backends)
        while True:  # Start again if a back end fails, as it may have edited the network.
            with limits.budget(self.limits) as budget:
                inferred = self.infer_shapes(plans, inputs, trial)
                if inferred is None:
                    return None
                self.optimise(inferred.network)
                resources = ResourceEstimate(inferred.network)
                if not trial:
                    resources.check(signature_of(inputs, inferred.wanted).variables, budget)
                placed = self.place(inferred, placement)
                # A run's values must not reach the disk, and kernels may hold them as constants.
                is_private = not trial and (plans.sized_by_data or bool(inferred.wanted))
                self.has_private_plans |= is_private
                with cache.read_only(is_private):
                    programs = self.lower(placed, placement)
            if programs is not None:
                break
        plan = Plan(
            inferred.wanted,
            signature_of(inputs, inferred.wanted).form,
            Replay([], inferred.trace.guards.values()),
            resources,
            *self.plan_memory(placed, programs),
            inferred.rest,
            inferred.output_forms,
        )
        self.plans_made += 1
        plans.wanted = plan.wanted
        plans.add(plan)
        # A stored network's weights have been read for packing, and runs read only the packed ones.
        cache.release(x.value for x in with_bodies(plans.network) if isinstance(x, Constant))
        return plan

    def infer_shapes(
        self, plans: PlanCache, inputs: Sequence[TensorDescription], trial: bool
    ) -> Inferred | None:
        """Run the shape rules on traced sizes, and again if they want some inputs' values."""
        specs, wanted = [edge.spec for edge in plans.network.inputs], plans.wanted
        has_cpu = any(backend.name == "cpu" for backend in self.backends)
        while True:
            trace = Trace(trial=trial)
            traced = trace_inputs(trace, inputs, specs, wanted)
            found = specialise(plans.network, traced, trace, compute_sizes=has_cpu)
            if found.wanted <= wanted.keys():
                break
            if any(inputs[index].value is None for index in found.wanted):
                return None
            wanted = dict.fromkeys(found.wanted) | dict(wanted)
        unify_sizes(found.network, trace)
        forms = output_forms(found.network)
        widen_at_plan_edges(found)
        rest = PlanCache(*split_deferred(found)) if found.deferred else None
        return Inferred(found.network, trace, wanted, forms, rest)

    def optimise(self, network: Network) -> None:
        optimize(network, fusion=self.settings.fusion)
        widen_float16(network)

    def place(self, inferred: Inferred, placement: Placement) -> Placed:
        # Layers that await a later plan are checked too, so that one error lists every blocker.
        later = inferred.rest.network.ordered() if inferred.rest else ()
        return placement.place(inferred.network, later)

    def lower(self, placed: Placed, placement: Placement) -> list[Program | Steered] | None:
        """Each subgraph's program, or None if some must be placed again."""
        attempts = [self._lower_one(subgraph, placement) for subgraph in placed.subgraphs]
        programs = [program for program in attempts if program is not None]
        if len(programs) < len(attempts):
            return None
        self.fallbacks |= {(x.backend, x.layers): x for x in placed.fallbacks}
        for failure in placement.crashes:
            self.crashed = True
            message = f"{failure}; its layers went to the next one"
            warnings.warn(message, RuntimeWarning, stacklevel=1)
        for step in (step for x in programs if isinstance(x, Program) for step in x.steps):
            debug.log(debug.Level.STEPS, f"{step.backend} {step.kernel}: {', '.join(step.layers)}")
        return programs

    def plan_memory(
        self, placed: Placed, programs: Sequence[Program | Steered]
    ) -> tuple[Tensors, list[Subgraph], list[int]]:
        """The tensors that pass between programs, the programs, and the results' numbers."""
        edges = (slot for x in placed.subgraphs for slot in (*x.inputs, *x.outputs))
        slots = dict.fromkeys((*placed.inputs, *edges, *placed.outputs))
        numbers = {slot: number for number, slot in enumerate(slots)}
        needed, subgraphs = set(placed.outputs), []
        for program, x in reversed(list(zip(programs, placed.subgraphs, strict=True))):
            last_uses = {*x.inputs, *x.outputs} - needed
            needed |= last_uses
            reads, writes, frees = (
                [numbers[s] for s in y] for y in (x.inputs, x.outputs, last_uses)
            )
            subgraphs.append(
                Subgraph(program, x.backend, reads, writes, sorted(frees), x.transfers)
            )
        return Tensors(list(slots)), subgraphs[::-1], [numbers[slot] for slot in placed.outputs]

    def bind(self, plan: Plan, inputs: Sequence[TensorDescription]) -> BoundPlan:
        variables = signature_of(inputs, plan.wanted).variables
        programs = [
            x.program.bind(variables) if isinstance(x.program, Program) else x.program
            for x in plan.subgraphs
        ]
        size = sum(x.activation_bytes for x in programs if not isinstance(x, Steered))
        check_memory(plan.resources.weight_bytes + size, self._budget)
        return BoundPlan(plan, plan.tensors.constants.at(variables), programs, size)

    def _lower_one(
        self, subgraph: PlacedSubgraph, placement: Placement
    ) -> Program | Steered | None:
        if subgraph.backend is None:
            return steered(*subgraph.layers)
        from_caller = []  # Errors that the user's `progress` raised.

        def progress(what: str, done: int, total: int) -> None:
            stopping.check()
            try:
                if self.progress is not None:
                    self.progress(what, done, total)
            except Exception as error:  # The user is cancelling, so no back end is to blame.
                from_caller.append(error)
                raise

        origins = enumerate(edge.sources[0].layer.origins for edge in subgraph.network.outputs)
        angles = tuple(index for index, own in origins if not self.angles.isdisjoint(own))
        donated = _donated(subgraph, self.updates)
        settings = replace(
            self.settings, angle_outputs=angles, donated=donated, layouts=self.layouts
        )
        try:
            program = subgraph.backend.prepare(subgraph.network, settings, progress)
        except Exception as error:
            if from_caller or isinstance(error, ModelError | InputError | MemoryError):
                raise
            placement.exclude(subgraph, error)
            return None
        self.kernels_built += program.kernels_built
        return program

    def __reduce__(self) -> tuple[Any, ...]:
        """For the cache. The counts start again."""
        state = {x: vars(self)[x] for x in ("fallbacks", "angles", "updates", "layouts")}
        return Pipeline, (self.backends, self.settings, self.limits), state


def _donated(subgraph: PlacedSubgraph, updates: Collection[int]) -> Donated:
    """The inputs that only a chain of these layers reads, each with that chain's output."""
    marked, pairs = {layer for layer in subgraph.layers if layer.guid in updates}, []
    for start, slot in enumerate(subgraph.inputs if marked else ()):
        while slot.reader_count == 1 and slot.readers[0].layer in marked:
            if slot.readers[0].index:
                break
            if (slot := slot.readers[0].layer.outputs[0]) in subgraph.outputs:
                pairs.append((start, subgraph.outputs.index(slot)))
    return tuple(pairs)
