"""Putting a graph's nodes in an order in which each follows those that it reads."""

import heapq
from collections import defaultdict
from collections.abc import Sequence

from onnx import AttributeProto, GraphProto, NodeProto

from lamella.errors import ModelError


def ordered(nodes: Sequence[NodeProto]) -> list[NodeProto]:
    """The nodes in the file's own order, as far as that is valid. Not every exporter sorts."""
    nodes = list(nodes)
    producers = {name: index for index, node in enumerate(nodes) for name in node.output if name}
    needs = [{producers[name] for name in reads(node) if name in producers} for node in nodes]
    readers = defaultdict(list)
    for index, needed in enumerate(needs):
        for producer in needed:
            readers[producer].append(index)
    ready = [index for index, needed in enumerate(needs) if not needed]
    order = []
    while ready:
        index = heapq.heappop(ready)
        order.append(nodes[index])
        for reader in readers[index]:
            needs[reader].remove(index)
            if not needs[reader]:
                heapq.heappush(ready, reader)
    if len(order) < len(nodes):
        index, seen = next(index for index, needed in enumerate(needs) if needed), set()
        while index not in seen:
            seen.add(index)
            index = min(needs[index])
        node = nodes[index]
        raise ModelError(
            f"the graph has a cycle: node {node.name or node.output[0]!r} ({node.op_type}) "
            "depends on its own output"
        )
    return order


def reads(node: NodeProto) -> list[str]:
    """The names that a node reads: its inputs, and what its subgraphs take from outside."""
    names = list(node.input)
    for attribute in node.attribute:
        if attribute.type in (AttributeProto.GRAPH, AttributeProto.GRAPHS):
            for graph in (attribute.g, *attribute.graphs):
                names += outer_names(graph)
    return names


def outer_names(graph: GraphProto) -> list[str]:
    """The names that a subgraph reads without defining them."""
    defined = {"", *(name for node in graph.node for name in node.output)}
    defined.update(value.name for value in graph.input)
    defined.update(tensor.name for tensor in graph.initializer)
    defined.update(sparse.values.name for sparse in graph.sparse_initializer)
    names = [name for node in graph.node for name in reads(node)]
    names += (output.name for output in graph.output)
    return [name for name in dict.fromkeys(names) if name not in defined]
