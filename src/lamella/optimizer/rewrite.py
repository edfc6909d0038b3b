"""What a rewrite is, and the sweep that applies rewrites to a network."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple, TypeAlias, TypeVar

import numpy as np

from lamella import debug, stopping
from lamella.errors import LamellaError
from lamella.graph import Layer, Network

Found = TypeVar("Found")
_LEVEL = debug.Level.REWRITES


class Declined(Exception):  # noqa: N818 - not an error: `sweep` always catches it.
    """A rewrite met its pattern, but may not act on it. The message says why."""


class Rewrite(NamedTuple):
    """A function that is tried on each layer of the `anchors` types.

    It returns True if it changed the network, and False if nothing there resembles its pattern.
    If the pattern is there but a condition fails, it raises Declined, before its first edit.
    """

    function: Callable[[Any], bool]
    anchors: tuple[type[Layer], ...]


_Outcomes: TypeAlias = dict[Rewrite, bool]  # Those that met their pattern, and whether they acted.


def rewrite(*anchors: type[Layer]) -> Callable[[Callable[[Any], bool]], Rewrite]:
    return lambda function: Rewrite(function, anchors)


def expect(condition: object, otherwise: str) -> None:
    if not condition:
        raise Declined(otherwise)


def need(found: Found | None, otherwise: str) -> Found:
    if found is None:
        raise Declined(otherwise)
    return found


@contextmanager
def expecting_valid() -> Iterator[None]:
    """Decline if a layer's own checks fail. Planning reports that, with the other faults."""
    try:
        yield
    except LamellaError as error:
        raise Declined(str(error)) from None


class Rewriter:
    """Applies rewrites to one network, and numbers them so that a bad one can be found."""

    def __init__(self, network: Network, roles: Mapping[Layer, int] | None = None) -> None:
        self.network = network
        self.applied = 0
        self._roles = dict(roles or {})  # In identical blocks: see `repeats.py`.
        self._verbose = debug.enabled(_LEVEL)

    @np.errstate(all="ignore")  # Rewrites test their results for overflow and NaN themselves.
    def sweep(self, *rewrites: Rewrite) -> None:
        """Visit each layer once, after those that it reads. New layers wait for the next sweep.

        Only the first layer of a role is searched. The others repeat the rewrites that met their
        pattern there, each on its own weights.
        """
        kinds = tuple({kind for each in rewrites for kind in each.anchors})
        if not any(isinstance(layer, kinds) for layer in self.network):
            return  # Ordering the layers would take longer than most sweeps do.
        found: dict[int, _Outcomes] = {}
        for layer in [layer for layer in self.network.ordered() if isinstance(layer, kinds)]:
            if layer.network is not self.network:
                continue
            role = self._roles.get(layer)
            if role is None:
                self._apply(rewrites, layer)
            elif (known := found.get(role)) is None:
                found[role] = self._apply(rewrites, layer)
            elif known and self._apply(known, layer) != known:
                self._roles.clear()  # Their weights have set the blocks apart.
                self._apply((each for each in rewrites if each not in known), layer)

    def _apply(self, rewrites: Iterable[Rewrite], layer: Layer) -> _Outcomes:
        outcomes: _Outcomes = {}
        for each in rewrites:
            function, anchors = each
            if not isinstance(layer, anchors) or layer.network is not self.network:
                continue
            stopping.check()
            if layer.redefines and Layer not in anchors:
                continue
            mark = self.network._next_id
            try:
                if function(layer):
                    outcomes[each] = True
                    self.record(function.__name__, layer)
                    if (role := self._roles.get(layer)) is not None:
                        added = enumerate(self.network._added_since(mark))
                        self._roles |= {new: hash((role, each, number)) for number, new in added}
            except Declined as reason:
                outcomes[each] = False
                debug.log(_LEVEL, f"  {function.__name__} declined {layer.label}: {reason}")
        return outcomes

    def record(self, name: str, layer: Layer) -> None:
        self.applied += 1
        if self._verbose:
            debug.log(_LEVEL, f"rewrite {self.applied}: {name} at {layer.label}")
