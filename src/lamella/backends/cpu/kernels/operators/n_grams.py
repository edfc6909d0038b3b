"""Counting n-grams of integer tokens, by a walk down a trie from each token."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from lamella import layers
from lamella.backends.cpu.builder import CpuBuilder
from lamella.backends.cpu.codegen.values import F32, I64, smaller
from lamella.backends.cpu.kernel import Kernel
from lamella.backends.cpu.kernels.registry import kernel_for
from lamella.backends.generating.views import View
from lamella.graph.terminals import digest_of
from lamella.sizes import minimum


class _Trie(NamedTuple):
    """Its nodes are the grams' prefixes, by length and then in order. So siblings are adjacent."""

    tokens: View  # The last of each prefix.
    children: View  # Each node's first. The next entry ends them.
    columns: View  # Where the prefix is counted, or -1.


@kernel_for(layers.NGramCount)
def count_grams(
    builder: CpuBuilder, layer: layers.NGramCount, inputs: Sequence[View]
) -> list[View]:
    (x,), limits = inputs, np.iinfo(inputs[0].dtype)
    columns = {
        tuple(gram): column
        for column, gram in enumerate(layer.grams)
        if gram and all(not isinstance(n, str) and limits.min <= n <= limits.max for n in gram)
    }
    prefixes = {gram[:length] for gram in columns for length in range(1, len(gram) + 1)}
    nodes = [(), *sorted(prefixes, key=lambda prefix: (len(prefix), prefix))]
    numbers = {node: number for number, node in enumerate(nodes)}
    tables = (
        np.array([(0, *node)[-1] for node in nodes], x.dtype),
        1 + np.searchsorted([numbers[node[:-1]] for node in nodes[1:]], range(len(nodes) + 1)),
        np.array([columns.get(node, -1) for node in nodes], I64),
    )
    trie = _Trie(*(builder.weights(digest_of(table), table) for table in tables))
    y = View.dense(layer.outputs[0].described.shape, F32)
    rows = (z if z.rank == 2 else z.split(0, 1, z.shape[0]) for z in (x, y))
    builder.write("n_grams", None, _count, trie, min(int(layer.most_skips), 2**62), *rows)
    return [y]


def _count(code: Kernel, trie: _Trie, skips: int, x: View, y: View) -> None:
    (tokens, children, columns), length = map(code.pointer, trie), code.size(x.shape[1])
    cycles = 50 * x.shape[1] * (minimum(x.shape[1], skips) + 1) + y.shape[1] // 4
    for row in code.range(*code.units(x.shape[0], cycles)):
        source, counts = (code.pointer(z) + row * code.size(z.strides[0]) for z in (x, y))
        for at, lanes in code.vectors(code.size(y.shape[1])):
            (counts + at).store(code.constant(0, F32), lanes)
        for _, (skipped, start) in code.grid((smaller(length, skips) + 1, length)):
            node, place = code.variable(0), code.variable(start)
            for leave in code.forever():
                leave.unless((place.value < length) & code.is_running())
                token = (source + place.value * code.size(x.strides[1])).load()
                node.value, end = ((children + node.value + n).load() for n in range(2))
                left = code.variable(end - node.value)
                leave.unless(left.value > 0)
                for search in code.forever():
                    search.unless(left.value > 1)
                    half = left.value // 2
                    node.value += ((tokens + node.value + half).load() <= token).select(half, 0)
                    left.value -= half
                leave.unless((tokens + node.value).load().equals(token))
                # A single token has no gaps, so only the first round counts it.
                column, is_new = (
                    (columns + node.value).load(),
                    (place.value > start) | (skipped < 1),
                )
                for _ in code.when((column >= 0) & is_new):
                    (counts + column).store((counts + column).load() + 1)
                place.value += skipped + 1
