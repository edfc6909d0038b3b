"""Giving each layer to a back end, and gathering neighbours into as few subgraphs as possible."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from lamella.backends import Backend, Memory, Step, model_names, registry
from lamella.errors import BackendError, UnsupportedError
from lamella.graph import ControlFlow, Input, Layer, Network, OutputSlot, bodies_of, is_terminal
from lamella.graph.extract import extract
from lamella.layers import CacheUpdate, StandIn, Transpose
from lamella.layers.containers import CONTAINERS
from lamella.optimizer.float16 import widens_weights
from lamella.optimizer.matching import sole_reader
from lamella.text import counted

HOST = "host"  # The back end that steps name when Python steers them.
_TRANSFER_KERNELS = {Memory.SHARED: "import", Memory.DEVICE: "copy"}


class Fallback(NamedTuple):
    """Layers of the model that a back end handed on to the next, and why it did."""

    backend: str
    layers: tuple[str, ...]
    reason: str


class Transfers(NamedTuple):
    """The steps that stand for moving a subgraph's tensors from and to other back ends."""

    before: Sequence[Step] = ()
    after: Sequence[Step] = ()


class PlacedSubgraph(NamedTuple):
    """Neighbouring layers on one back end, or else one steered layer, whose `backend` is None."""

    backend: Backend | None
    layers: Sequence[Layer]
    network: Network  # Those layers alone, for the back end to keep and edit.
    inputs: Sequence[OutputSlot]
    outputs: Sequence[OutputSlot]
    transfers: Transfers
    identities: Sequence[object]  # Recognise these layers in a fresh copy of the network.


class Placed(NamedTuple):
    """A network as subgraphs, in an order that can be executed."""

    subgraphs: Sequence[PlacedSubgraph]
    inputs: Sequence[OutputSlot]
    outputs: Sequence[OutputSlot]
    fallbacks: Sequence[Fallback]


class Placement:
    """The choice of a back end for each layer of one plan."""

    def __init__(self, backends: Sequence[Backend]) -> None:
        self._backends = backends
        self._by_name = {backend.name: backend for backend in reversed(backends)}
        self._failures: dict[tuple[object, int], str] = {}
        self._passed_over: dict[Layer, list[tuple[str, str]]] = {}
        self.crashes: list[str] = []  # Failures of `prepare`, other than UnsupportedError.

    def place(self, network: Network, later: Iterable[Layer]) -> Placed:
        """`later` layers get no subgraph, but are an error too if no back end can run them."""
        chosen = self.assign(with_bodies([*network, *_computed(later)]))
        inputs = [edge.outputs[0] for edge in network.inputs]
        outputs = [edge.sources[0] for edge in network.outputs]
        groups, subgraphs = _gather(network, chosen), []
        # Usually one back end takes everything, and needs no copy of its share.
        computed = {slot for slot in outputs if not is_terminal(slot.layer)}
        whole = (
            len(groups) == 1 and len(computed) == len(outputs) and all(x.readers for x in inputs)
        )
        for backend, layers in groups:
            edges: tuple[Network, Sequence[OutputSlot], Sequence[OutputSlot]]
            if backend is None:
                edges = network, layers[0].sources, layers[0].outputs
            else:
                edges = (network, inputs, outputs) if whole else extract(layers)
            transfers = _transfers(backend, *edges[1:], chosen)
            identities = list(map(_identity, layers))
            subgraphs.append(PlacedSubgraph(backend, layers, *edges, transfers, identities))
        fallbacks = [
            Fallback(backend, model_names([layer]), reason)
            for layer in network
            for backend, reason in self._passed_over.get(layer, ())
        ]
        return Placed(subgraphs, inputs, outputs, fallbacks)

    def assign(self, layers: Iterable[Layer]) -> dict[Layer, Backend | None]:
        """Each layer's back end. Those that the runtime steers itself get None."""
        chosen: dict[Layer, Backend | None] = {}
        blockers = []
        for layer in layers:
            if isinstance(layer, ControlFlow) or _is_container(layer):
                chosen[layer] = None
            elif isinstance(layer, StandIn):
                blockers.append(f"{layer.label}: {layer.reason}")
            elif not is_terminal(layer):
                chosen[layer] = self._choose(layer)
                if chosen[layer] is None:
                    reasons = "; ".join(map(": ".join, self._passed_over[layer]))
                    pinned = "it is pinned to " if layer.backend else ""
                    blockers.append(f"{layer.label}: {pinned}{reasons}")
        if blockers:
            raise self._refusal(list(dict.fromkeys(blockers)))
        return chosen

    def exclude(self, subgraph: PlacedSubgraph, error: Exception) -> None:
        """Note that a back end could not prepare these layers, so that the next one gets them."""
        backend = subgraph.backend
        assert backend is not None
        declined = isinstance(error, UnsupportedError)
        kind = "" if isinstance(error, BackendError) else f"{type(error).__name__}: "
        reason = str(error) if declined else f"it failed: {kind}{error}"
        self._failures |= {(identity, id(backend)): reason for identity in subgraph.identities}
        if not declined:
            self.crashes.append(f"the {backend.name} back end failed: {kind}{error}")

    def _choose(self, layer: Layer) -> Backend | None:
        """The back end that the layer is pinned to, or else the first that supports it."""
        passed_over = self._passed_over[layer] = []
        for backend in [self._pinned(layer, layer.backend)] if layer.backend else self._backends:
            failure = self._failures.get((_identity(layer), id(backend)))
            reason = failure or backend.unsupported(layer)
            if reason is None and not layer.supports(backend.name):
                reason = "the layer's own `supports` declines it"
            if reason is None:
                return backend
            passed_over.append((backend.name, reason))
        return None

    def _pinned(self, layer: Layer, name: str) -> Backend:
        if name not in self._by_name:
            try:
                self._by_name[name] = registry.start(name)
            except BackendError as error:
                raise BackendError(f"{layer.label} is pinned to {name!r}, but {error}") from None
        return self._by_name[name]

    def _refusal(self, blockers: list[str]) -> Exception:
        names = [backend.name for backend in self._backends]
        message = f"{counted(len(blockers), 'layer')} cannot run on {' or '.join(names)}"
        if "reference" not in names:
            message += " (add 'reference' to the back ends for a slow fallback)"
        error = UnsupportedError(f"{message}:", blockers)
        return BackendError(str(error)) if self.crashes else error


def is_view_of_cache(layer: Layer) -> bool:
    """Such a Transpose is free in its reader's program, and copies the cache in an earlier one."""
    return type(layer) is Transpose and isinstance(
        layer.sources[0].layer, CacheUpdate | ControlFlow
    )


def with_bodies(layers: Iterable[Layer]) -> Iterator[Layer]:
    """These layers, and those of their bodies at any depth."""
    for layer in layers:
        yield layer
        for body in bodies_of(layer).values():
            yield from with_bodies(body)


def expected_steps(backends: Sequence[Backend], network: Network) -> list[Step]:
    """Where layers will probably run, once their sizes are known."""
    layers = _computed(network.ordered())
    chosen = Placement(backends).assign(with_bodies(layers))

    def name(layer: Layer) -> str:
        inner = (name(x) for body in bodies_of(layer).values() for x in body if x in chosen)
        return backend.name if (backend := chosen[layer]) else steering_backend(backends, inner)

    return [Step(name(x), "unplanned", model_names([x])) for x in layers if x in chosen]


def steering_backend(backends: Sequence[Backend], steered: Iterable[str]) -> str:
    """Who steers the steps of the back ends with these names. Only `cpu` does so natively."""
    return "cpu" if {backends[0].name, *steered} == {"cpu"} else HOST


def _is_container(layer: Layer) -> bool:
    return type(layer) in CONTAINERS and not layer.backend


def _computed(layers: Iterable[Layer]) -> list[Layer]:
    """The layers that a run computes: all but those that constant folding will remove."""
    varying: dict[Layer, None] = {}
    for layer in layers:
        fed = any(source.layer in varying for source in layer.sources)
        if fed or isinstance(layer, Input | StandIn) or not layer.deterministic:
            varying[layer] = None
    return list(varying)


def _identity(layer: Layer) -> object:
    return layer.type, layer.origins


def _gather(
    network: Network, chosen: dict[Layer, Backend | None]
) -> list[tuple[Backend | None, list[Layer]]]:
    """Group a network's layers into subgraphs.

    The back ends take numbered phases in rotation, and each phase is a subgraph. A layer joins the
    first phase of its own back end that comes no earlier than the phases of its inputs.
    """
    backends = list({id(backend): backend for backend in chosen.values()}.values())
    numbers = {id(backend): number for number, backend in enumerate(backends)}
    phase_of: dict[Layer, int] = {}
    for layer in (layer for layer in network.ordered() if layer in chosen):
        earliest = max((phase_of.get(source.layer, 0) for source in layer.sources), default=0)
        phase_of[layer] = earliest + (numbers[id(chosen[layer])] - earliest) % len(backends)
    phases: defaultdict[int, list[Layer]] = defaultdict(list)
    for layer, phase in phase_of.items():
        # A cast of weights costs nothing in the subgraph of the layer that reads it.
        is_free = widens_weights(layer) or is_view_of_cache(layer)
        reader = sole_reader(layer.outputs[0]) if is_free else None
        follows = reader is not None and reader in chosen and chosen[reader] is chosen[layer]
        phases[phase_of[reader] if reader and follows else phase].append(layer)
    groups: list[tuple[Backend | None, list[Layer]]] = []
    for phase, layers in sorted(phases.items()):
        backend = backends[phase % len(backends)]
        groups += [(backend, layers)] if backend else [(None, [layer]) for layer in layers]
    return groups


def _transfers(
    backend: Backend | None,
    inputs: Sequence[OutputSlot],
    outputs: Sequence[OutputSlot],
    chosen: dict[Layer, Backend | None],
) -> Transfers:
    if backend is None or backend.memory == Memory.HOST:
        return Transfers()
    writers = (slot.layer for slot in inputs)
    readers = (reader.layer for slot in outputs for reader in slot.readers)
    receives, sends = (
        any(chosen.get(x, backend) is not backend for x in y) for y in (writers, readers)
    )
    step = Step(backend.name, _TRANSFER_KERNELS[backend.memory], ())
    return Transfers([step] * receives, [step] * sends)
