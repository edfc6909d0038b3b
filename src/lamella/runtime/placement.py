"""Giving each layer to a back end, and gathering neighbours into as few parts as possible."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

from lamella.backends import Backend
from lamella.errors import UnsupportedError
from lamella.graph import ControlFlow, Layer, Network, bodies_of, is_terminal
from lamella.layers import StandIn


def assign(layers: Iterable[Layer], backends: Sequence[Backend]) -> dict[Layer, Backend | None]:
    """Each layer's back end: the first that supports it. Control flow is the runtime's, so None."""
    chosen: dict[Layer, Backend | None] = {}
    blockers = []
    for layer in layers:
        if isinstance(layer, ControlFlow):
            chosen[layer] = None
        elif isinstance(layer, StandIn):
            blockers.append(f"{layer.label}: {layer.reason}")
        elif not is_terminal(layer):
            reasons = []
            for backend in backends:
                if (reason := backend.unsupported(layer)) is None:
                    chosen[layer] = backend
                    break
                reasons.append(f"{backend.name}: {reason}")
            else:
                blockers.append(f"{layer.label}: {'; '.join(reasons)}")
    if blockers:
        blockers = list(dict.fromkeys(blockers))
        count = f"{len(blockers)} layer{'s' * (len(blockers) > 1)}"
        message = f"{count} cannot run on {' or '.join(backend.name for backend in backends)}"
        if all(backend.name != "reference" for backend in backends):
            message += " (add 'reference' to the back ends for a slow fallback)"
        raise UnsupportedError(f"{message}:", blockers)
    return chosen


def with_bodies(layers: Iterable[Layer]) -> Iterator[Layer]:
    """These layers, and those of their bodies at any depth."""
    for layer in layers:
        yield layer
        for body in bodies_of(layer).values():
            yield from with_bodies(body)


def partition(
    network: Network, chosen: dict[Layer, Backend | None]
) -> list[tuple[Backend | None, list[Layer]]]:
    """Runs of layers on one back end, in an order that can be executed.

    The back ends take turns, and a layer joins the first turn of its own at which its inputs exist.
    """
    players = list(dict.fromkeys(chosen.values()))
    turn_of: dict[Layer, int] = {}
    turns: defaultdict[int, list[Layer]] = defaultdict(list)
    for layer in network.ordered():
        if layer in chosen:
            earliest = max((turn_of.get(source.layer, 0) for source in layer.sources), default=0)
            turn = earliest + (players.index(chosen[layer]) - earliest) % len(players)
            turn_of[layer] = turn
            turns[turn].append(layer)
    parts: list[tuple[Backend | None, list[Layer]]] = []
    for turn in sorted(turns):
        backend = players[turn % len(players)]
        if backend is None:
            parts += ((None, [layer]) for layer in turns[turn])
        else:
            parts.append((backend, turns[turn]))
    return parts
