"""Putting a file's operators in an order in which each follows those that it reads."""

import heapq
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import TypeVar

from lamella.errors import ModelError

Item = TypeVar("Item")


def in_order(
    items: Sequence[Item], sources: Iterable[Iterable[int]], label: Callable[[Item], str]
) -> list[Item]:
    """The items in their own order, as far as that is valid. Not every exporter sorts.

    `sources` has, for each item, the places of those that it reads.
    """
    needs = list(map(set, sources))
    readers = defaultdict(list)
    for index, needed in enumerate(needs):
        for producer in needed:
            readers[producer].append(index)
    ready = [index for index, needed in enumerate(needs) if not needed]
    order = []
    while ready:
        index = heapq.heappop(ready)
        order.append(items[index])
        for reader in readers[index]:
            needs[reader].remove(index)
            if not needs[reader]:
                heapq.heappush(ready, reader)
    if len(order) < len(items):
        index, seen = next(index for index, needed in enumerate(needs) if needed), set()
        while index not in seen:
            seen.add(index)
            index = min(needs[index])
        raise ModelError(f"the graph has a cycle: {label(items[index])} depends on its own output")
    return order
