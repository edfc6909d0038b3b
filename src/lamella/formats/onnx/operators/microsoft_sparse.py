"""Phi-3-small's block-sparse attention, as GroupQueryAttention with a mask."""

import numpy as np

from lamella import layers
from lamella.formats.construction import Outputs
from lamella.formats.onnx.node import OnnxNode, microsoft
from lamella.formats.onnx.operators import heads
from lamella.formats.onnx.operators.microsoft import recast
from lamella.formats.onnx.operators.microsoft_grouped import group_query_attention
from lamella.graph import Array
from lamella.layers.rules import require


@microsoft("SparseAttention")
def sparse_attention(node: OnnxNode) -> Outputs:
    layouts = _dense(node.constant_at(5), node.constant_at(6))
    q, total, lengths = map(node.input, (0, 7, 8))
    block, queries = node.count("sparse_block_size"), node.size(q, 1)
    offsets = node.apply("subtract", node.reshape(node.vector(lengths), [-1, 1]), queries)
    places = node.apply("add", node.apply("maximum", offsets, 0), node.count_to(queries))
    seen = node.constant(layouts)
    for axis, positions in ((1, places), (3, node.count_to(node.vector(total)))):
        seen = node.add(layers.Gather(axis), seen, node.apply("floor_divide", positions, block))
    turns = node.apply("modulo", node.count_to(node.count("num_heads")), len(layouts))
    seen = node.add(layers.Gather(1), node.transpose(seen, 1, 0, 2, 3), turns)
    ends, tables = node.apply("subtract", lengths, 1), map(node.optional, (9, 10))
    inputs = [*node.inputs[:5], ends, total, *tables, None, heads.mask_from(node, seen, q)]
    return group_query_attention(recast(node, "GroupQueryAttention", inputs))


def _dense(starts: Array, columns: Array) -> Array:
    """[layouts, blocks of queries, blocks of keys], from compressed sparse rows."""
    problem = "block_row_indices and block_col_indices are not square masks in the CSR format"
    require(starts.ndim == columns.ndim == 2 and starts.dtype == columns.dtype == np.int32, problem)
    require(len(starts) == len(columns) and 0 < starts.size * starts.shape[1] < 2**30, problem)
    count = starts.shape[1] - 1
    masks = np.zeros((len(starts), count, count), bool)
    for mask, bounds, entries in zip(masks, starts.astype(np.int64), columns, strict=True):
        sizes, used = np.diff(bounds), entries[: bounds[-1]]
        require(bounds[0] == 0 and len(used) == bounds[-1] and bool((sizes >= 0).all()), problem)
        require(bool(((used >= 0) & (used < count)).all()), problem)
        mask[np.repeat(np.arange(count), sizes), used] = True
    return masks
