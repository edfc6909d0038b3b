"""The order in which layers can run. Connections that lead outside them are passed over."""

import heapq
from collections.abc import Mapping, Sequence

from lamella.errors import ModelError
from lamella.graph.layer import Layer
from lamella.graph.terminals import Output


def in_order(layers: Sequence[Layer]) -> list[Layer]:
    """Every layer after those that it reads, and otherwise as they are given."""
    position = {layer: index for index, layer in enumerate(layers)}
    waiting = dict.fromkeys(layers, 0)
    followers = [
        [r.layer for slot in layer.outputs for r in slot.readers if r.layer in position]
        for layer in layers
    ]
    for readers in followers:
        for reader in readers:
            waiting[reader] += 1
    ready = [position[layer] for layer in layers if not waiting[layer]]
    order = []
    while ready:
        index = heapq.heappop(ready)
        order.append(layers[index])
        for reader in followers[index]:
            waiting[reader] -= 1
            if not waiting[reader]:
                heapq.heappush(ready, position[reader])
    if len(order) < len(layers):
        raise ModelError(_describe_cycle(waiting))
    return order


def depths(layers: Sequence[Layer]) -> dict[Layer, int]:
    """The longest path to each layer. Outputs come after all others."""
    found: dict[Layer, int] = {}
    for layer in in_order(layers):
        if not isinstance(layer, Output):
            found[layer] = 1 + max((found[maker] for maker in _makers(layer)), default=-1)
    last = 1 + max(found.values(), default=0)
    return {layer: found.get(layer, last) for layer in layers}


def _makers(layer: Layer) -> list[Layer]:
    return [slot.source.layer for slot in layer.inputs if slot.connected]


def _describe_cycle(waiting: Mapping[Layer, int]) -> str:
    layer = next(layer for layer, count in waiting.items() if count)
    path: dict[Layer, None] = {}
    while layer not in path:
        path[layer] = None
        layer = next(maker for maker in _makers(layer) if waiting.get(maker))
    walked = list(path)
    names = [member.name for member in reversed(walked[walked.index(layer) :])]
    shown = " -> ".join([*names[:8], names[0] if len(names) <= 8 else "..."])
    return f"the graph has a cycle ({shown}); a layer cannot depend on its own output"
