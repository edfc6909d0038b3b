"""Tied embeddings: a table that a Gather reads, and whose transpose is a MatMul's weights."""

from collections.abc import Iterable

import numpy as np

from lamella.graph import Array, Constant, Layer
from lamella.graph.network import network_of
from lamella.layers import Gather, MatMul

LEAST_TABLE = 1 << 14  # Elements. A smaller table is not worth saving memory on.
_ROWS = 64  # Compared at one time, so that their transpose stays in the cache.


def share_tied(layers: Iterable[Layer]) -> None:
    """Exporters write the matrix twice. Make the table a transposed view of the weights."""
    layers = list(layers)
    heads = [x.sources[1].layer for x in layers if isinstance(x, MatMul)]
    matrices = {id(x.value): x.value for x in heads if isinstance(x, Constant)}
    for table in tables_of(layers):
        readers = (reader.layer for reader in table.outputs[0].readers)
        if any(isinstance(x, MatMul) or x.backend for x in readers):
            continue
        for matrix in matrices.values():
            if matrix.dtype == table.value.dtype and matrix.T.shape == table.value.shape:
                starts = range(0, len(table.value), _ROWS)
                if all(same_bits(table.value[n:][:_ROWS], matrix.T[n:][:_ROWS]) for n in starts):
                    table.value = matrix.T
                    break


def tables_of(layers: Iterable[Layer]) -> list[Constant]:
    """The large float matrices that these layers gather from."""
    sources = dict.fromkeys(x.sources[0].layer for x in layers if isinstance(x, Gather))
    return [x for x in sources if isinstance(x, Constant) and _is_large_matrix(x.value)]


def is_tied(layer: Layer, weights: Array) -> bool:
    """Whether a product's weights are also a table, so that changing them would take a copy."""
    if not isinstance(layer, MatMul) or not _is_large_matrix(weights):
        return False
    if weights.shape[1] < 2 * len(weights):  # A vocabulary is long. This spares most the search.
        return False
    return any(np.may_share_memory(x.value, weights) for x in tables_of(network_of(layer)))


def same_bits(a: Array, b: Array) -> bool:
    """For arrays of one type. Unlike `==`, it tells 0.0 from -0.0, and a NaN equals itself."""
    return np.array_equal(a.view(f"u{a.itemsize}"), b.view(f"u{b.itemsize}"))


def _is_large_matrix(x: Array) -> bool:
    return x.ndim == 2 and x.size >= LEAST_TABLE and x.dtype in (np.float16, np.float32)
