"""Tied embeddings are looked up in the panels of their output head, and so are held once."""

import numpy as np

from lamella import formula as f
from lamella.backends.cpu.builder import CpuBuilder
from lamella.backends.cpu.codegen.values import F16, F32
from lamella.backends.cpu.kernels.denormals import without_denormals
from lamella.backends.cpu.kernels.gemm.layout import choose_layout
from lamella.backends.cpu.kernels.gemm.packing import pack_b
from lamella.backends.cpu.kernels.gemm.shape import Gemm, Span
from lamella.backends.cpu.kernels.zero_points import request_for, zero_point
from lamella.backends.generating.views import View
from lamella.formula.expression import Expression, Tensor
from lamella.graph import Array, DType
from lamella.optimizer.tied import same_bits
from lamella.sizes import Size


def table_in_panels(
    builder: CpuBuilder, table: Array, stored: DType, b: View, m: Size
) -> Tensor | None:
    """A table [N, K] as it lies in the panels of B, for a product of `m` rows that comes later.

    None unless those give the very bits that the table has when it is `stored` in that type.
    """
    (n, k), b = table.shape, without_denormals(builder, b)[0]
    a = View.dense((m, k), F32)
    request = request_for(builder, zero_point(builder, a, ()), b, k, (m, n, k))
    gemm = Gemm(builder.microkernel(request), a, b.split(0, 1, k), [Span(m, k)], [Span(k, 1)])
    if gemm.microkernel.b not in (F16, F32) or gemm.microkernel.k_step > 1:
        return None
    tile, weights = choose_layout(builder, gemm)
    nr = tile.vectors * builder.target.lanes
    packed = weights.panels if weights else pack_b(builder, gemm.microkernel, gemm.b, 1, nr)
    panels = packed.buffer_as((packed.shape[1], packed.shape[2] * packed.shape[3] // nr, nr))

    for start, panel in zip(range(0, n, nr), _elements(panels), strict=True):
        wanted = table[start : start + nr].T.astype(stored, copy=False).astype(F32, copy=False)
        found = panel[:k, : n - start].astype(F32, copy=False)
        if weights:
            by_column = _elements(weights.by_column)[1, start : min(start + nr, n)]
            with np.errstate(all="ignore"):
                found = found * _elements(weights.by_k)[:, None] * by_column
        if not same_bits(found, wanted):
            return None

    def element(indices: tuple[Expression, ...]) -> Expression:
        row, column = indices
        x = panels.tensor[row // nr, column, row % nr]
        if weights:
            x = f.cast(x, F32) * weights.by_k.tensor[(column,)] * weights.by_column.tensor[1, row]
        return f.cast(x, table.dtype)

    return Tensor(table.shape, table.dtype, element)


def _elements(view: View) -> Array:
    constant = view.constant()
    assert constant is not None
    return constant[1]
