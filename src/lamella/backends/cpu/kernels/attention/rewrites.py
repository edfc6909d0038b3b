"""Sparing attention the tensors that its kernels do not need: masks, and widened caches."""

from collections.abc import Sequence
from dataclasses import fields

from lamella.backends.cpu.codegen.values import F16, F32, I8
from lamella.formula.expression import INDEX
from lamella.graph import Network, OutputSlot, TensorDescription, constant_value
from lamella.graph.rewriter import Edit
from lamella.layers import Attention, Cast, Range
from lamella.optimizer.matching import finish, number, operands, same_shape
from lamella.optimizer.reshapes import reshaped
from lamella.optimizer.rewrite import Rewriter, rewrite
from lamella.sizes import Size, same


class BoundedAttention(Attention):
    """Its last inputs are int64, and broadcast to [batch, queries]. They give each query's end
    among the keys and, if there are two, its start. Keys outside those need not be read."""

    bound_count: int = 1

    def describe(self, inputs: Sequence[TensorDescription]) -> list[TensorDescription]:
        return super().describe(inputs[: -self.bound_count])


def adapt_attention(network: Network) -> None:
    if any(isinstance(layer, Attention) for layer in network):
        rewriter = Rewriter(network)
        rewriter.sweep(bound_keys)
        rewriter.sweep(read_narrow_cache)
        network.remove_unused()


@rewrite(Attention)
def bound_keys(layer: Attention) -> bool:
    """A mask has an element for each query and key, where its bounds have one for each query."""
    inputs, found = layer.sources, list[OutputSlot]()
    if layer.fills or not layer.zero_masked_rows or inputs[0].described.dtype.itemsize > 4:
        return False
    keys = inputs[1].described.shape[2]
    start = _bound(inputs[-1], "greater_equal", keys) if len(inputs) > 4 else None
    end = _bound(inputs[-2 if start else -1], "less", keys) if len(inputs) > 3 else None
    if end is None:
        return False
    edit = Edit(layer)
    for bound in filter(None, (end, start)):
        found.append(reshaped(edit, bound, bound.described.shape[::2]))
    attributes = {field.name: getattr(layer, field.name) for field in fields(Attention)}
    bounded = BoundedAttention(**attributes, bound_count=len(found))
    return finish(edit, layer.outputs[0], edit.add(bounded, *inputs[: -len(found)], *found))


@rewrite(Attention)
def read_narrow_cache(layer: Attention) -> bool:
    """Kernels widen a float16 or int8 cache as they load it, where a Cast would copy all of it."""
    casts = [x.layer for x in layer.sources[1:3]]
    if layer.sources[0].described.dtype != F32:
        return False
    if not all(type(x) is Cast and x.sources[0].described.dtype in (F16, I8) for x in casts):
        return False
    for slot, cast in zip(layer.inputs[1:3], casts, strict=True):
        slot.connect(cast.sources[0])
    return True


def _bound(mask: OutputSlot, comparison: str, keys: Size) -> OutputSlot | None:
    """The tensor of [batch, 1, queries, 1] with which the mask compares the keys' positions."""
    if not (pair := operands(mask.layer, comparison)):
        return None
    positions, bound = (x.described for x in pair)
    if bound.dtype != INDEX or not same_shape(bound.shape[1::2], (1, 1)) or bound.rank != 4:
        return None
    if positions.rank != 1 or not same(positions.shape[0], keys):
        return None
    if isinstance(counter := pair[0].layer, Range):
        return pair[1] if [number(x) for x in counter.sources[::2]] == [0, 1] else None
    known = constant_value(pair[0])
    return pair[1] if known is not None and known.tolist() == [*range(len(known))] else None
