"""What the pipeline makes and the executor runs. Until it is bound, all of it is plain data."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any, NamedTuple, Protocol

from lamella.backends import Backend, BoundProgram, Program, cache
from lamella.backends.known import KnownValues
from lamella.graph import Array, Graph, Kind, Layer, Network, OutputSlot, TensorDescription
from lamella.lru import LruCache
from lamella.runtime.carrying import Carried
from lamella.runtime.edges import OutputForm
from lamella.runtime.placement import Transfers
from lamella.runtime.resources import ResourceEstimate
from lamella.runtime.signature import InputForm, Wanted, signature_of
from lamella.sizes import Replay

GUESSED_SIZE = 128  # For a size that data decides. It steers only the choice of kernels.
MOST_PLANS = 16
_MOST_SIZES = 64


@dataclass(eq=False)
class Steered:
    """A layer that the runtime runs itself: a branch, a loop, or a use of a sequence or optional.

    Each of its bodies has plans of its own.
    """

    layer: Layer
    names: tuple[str, ...]  # In the user's model.
    inputs: Sequence[InputForm]
    bodies: Mapping[Graph, "PlanCache"]
    runner: "Runner | None" = None

    @property
    def output_count(self) -> int:
        return self.layer.output_count

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"runner": None}


class Runner(Protocol):
    is_usable: bool

    def run(
        self, pipeline: Any, target: "PlanCache | Steered", inputs: Sequence[Any]
    ) -> list[Any] | None:
        """Run it all natively, or give None. See `runtime/native/`."""


class Subgraph(NamedTuple):
    """Neighbouring layers on one back end. Tensors between subgraphs are known by number."""

    program: Program | Steered
    backend: Backend | None
    reads: Sequence[int]
    writes: Sequence[int]
    frees: Sequence[int]  # The tensors that nothing reads afterwards.
    transfers: Transfers


class Tensors:
    """The constants and the likely shapes of the tensors that pass between a plan's subgraphs."""

    def __init__(self, slots: Sequence[OutputSlot]) -> None:
        self.constants = KnownValues(dict(enumerate(slot.layer for slot in slots)))
        likely = {n: x for n, slot in enumerate(slots) if (x := _likely(slot.described))}
        self._forms = {number: (x.rank, x.dtype, x.kind) for number, x in likely.items()}
        self._extents = Replay([size for x in likely.values() for size in x.shape])

    def at(self, variables: Sequence[int]) -> dict[int, TensorDescription]:
        sizes, values = iter(self._extents.values(variables)), self.constants.at(variables)
        return {
            number: TensorDescription(tuple(islice(sizes, rank)), dtype, values.get(number), kind)
            for number, (rank, dtype, kind) in self._forms.items()
        }


def _likely(x: TensorDescription) -> TensorDescription | None:
    if x.outline is None:
        return None if x.kind == Kind.UNKNOWN else x
    dtype, shape = x.outline
    return TensorDescription(tuple(s if isinstance(s, int) else GUESSED_SIZE for s in shape), dtype)


@dataclass(eq=False)
class Plan:
    """How to run a network, for all inputs of one `form` whose sizes pass the `guards`.

    Where data decides a size, as after NonZero, the plan ends. Its results are then the inputs of
    the `rest` of the network, which is planned when they are known.
    """

    wanted: Wanted
    form: tuple[InputForm, ...]
    guards: Replay
    resources: ResourceEstimate
    tensors: Tensors
    subgraphs: Sequence[Subgraph]
    results: Sequence[int]
    rest: "PlanCache | None"
    output_forms: Sequence[OutputForm]  # Of the whole network, as far as this plan knows them.

    @property
    def needs_steering(self) -> bool:
        return self.rest is not None or any(x.backend is None for x in self.subgraphs)

    @property
    def has_open_sizes(self) -> bool:
        return bool(self.resources.replay.lines)


class Latest(Protocol):
    """What is known of the latest run of a network."""

    @property
    def plan(self) -> Plan: ...

    @property
    def activation_bytes(self) -> int: ...


class BoundPlan(NamedTuple):
    """A plan at one input size."""

    plan: Plan
    constants: Mapping[int, Array]
    programs: Sequence[BoundProgram | Steered]  # Of each subgraph.
    activation_bytes: int


class PlanCache:
    """A network, the plans that have been made for it, and the sizes that they are bound to."""

    def __init__(
        self, network: Network, wanted: Wanted | None = None, *, sized_by_data: bool = True
    ) -> None:
        self._network: Network | cache.Deferred = network
        self.sized_by_data = sized_by_data  # Whether its inputs' shapes may reveal a run's values.
        self.wanted: Wanted = wanted or {}
        self.plans: list[Plan] = []  # The most recently used first.
        self.bound = LruCache[BoundPlan](_MOST_SIZES)
        self.latest: Latest | None = None
        self.runner: Runner | None = None
        self.carried: Sequence[Carried] = ()  # In the network that sessions run.

    @property
    def network(self) -> Network:
        if isinstance(self._network, cache.Deferred):
            self._network = self._network.load()
        assert isinstance(self._network, Network)
        return self._network

    @property
    def output_count(self) -> int:
        return len(self.plans[0].output_forms if self.plans else self.network.outputs)

    def add(self, plan: Plan) -> None:
        others = (other for other in self.plans if other is not plan)
        self.plans = [plan, *islice(others, MOST_PLANS - 1)]

    def find(self, inputs: Sequence[TensorDescription]) -> Plan | None:
        """The plan, if there is one, whose guards these inputs pass."""
        for plan in self.plans:
            form, variables = signature_of(inputs, plan.wanted)
            if form == plan.form and plan.guards(variables) is not None:
                self.add(plan)
                return plan
        return None

    def latest_run(self) -> Iterator[Latest]:
        """The plans that the latest run went through."""
        bound = self.latest
        while bound is not None:
            yield bound
            bound = bound.plan.rest.latest if bound.plan.rest else None

    def __getstate__(self) -> dict[str, Any]:
        """What holds addresses is dropped. The network loads only for a new plan."""
        network = self._network
        deferred = network if isinstance(network, cache.Deferred) else cache.Deferred.of(network)
        return vars(self) | {"latest": None, "runner": None, "_network": deferred}
