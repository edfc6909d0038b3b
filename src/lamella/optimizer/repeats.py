"""Finding a network's identical blocks, so that each is searched for patterns only once.

Layers have the same *role* if they stand at the same place in identical blocks. Blocks need no
bounds: two layers are alike if so are all within `_REACH` of them, in the network's order.
"""

from array import array
from collections.abc import Hashable
from typing import Any

import numpy as np

from lamella.graph import Constant, Layer, Network, OutputSlot
from lamella.sizes import Traced

_REACH = 64  # Layers, to either side. A difference beyond that can only cost a rewrite.


def roles_in(network: Network) -> dict[Layer, int]:
    """A number for each layer that is not near either end.

    A tensor is named by the distance to its previous use, which is the same in every block even
    for one that they all read, such as a mask (parameterised matching; Baker, 1993).
    """
    layers = [layer for layer in network.ordered() if layer.inputs]
    if len(layers) <= 4 * _REACH:  # Too few could be alike to pay for finding them.
        return {}
    numbers: dict[Hashable, int] = {}
    kinds: dict[OutputSlot, int] = {}  # What makes each tensor, and what it looks like.
    last_use: dict[OutputSlot, int] = {}
    signatures = array("i")  # A number for each layer's kind and wiring.
    for place, layer in enumerate(layers):
        signature: list[Hashable] = [kind := numbers.setdefault(_kind(layer), len(numbers))]
        for source in layer.sources:
            if source not in kinds:
                kinds[source] = numbers.setdefault(_kind(source.layer), len(numbers))
            distance = min(place - last_use.get(source, place), _REACH)
            signature += (kinds[source], source.index, distance)
            last_use[source] = place
        for slot in layer.outputs:
            kinds[slot], last_use[slot] = kind, place
        signatures.append(numbers.setdefault(tuple(signature), len(numbers)))
    return {
        layers[place]: numbers.setdefault(
            signatures[place - _REACH : place + _REACH + 1].tobytes(), len(numbers)
        )
        for place in range(_REACH, len(layers) - _REACH)
    }


def _kind(layer: Layer) -> Hashable:
    """All that patterns test of a layer, but for the values of weights."""
    if type(layer) is Constant:
        value = layer.value
        is_setting = value.size == 1 or (value.size <= _REACH and value.dtype.kind in "iub")
        return value.dtype, value.shape, is_setting and value.tobytes()
    kind: list[Any] = [type(layer), layer.backend, *map(_setting, vars(layer).values())]
    for slot in layer.outputs:
        kind.append(slot.reader_count)
        if x := slot.description:
            kind += (x.dtype, *[None if type(s) is Traced else s for s in x.shape])
    return tuple(kind)


def _setting(value: object) -> Hashable:
    if isinstance(value, np.ndarray):
        return tuple(value.shape)
    return value if isinstance(value, int | float | str | None) else repr(value)
