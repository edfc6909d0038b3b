"""Merging dense layers that read one tensor, such as attention's three projections."""

from collections import defaultdict
from collections.abc import Hashable

import numpy as np

from lamella.graph import Layer, OutputSlot
from lamella.graph.rewriter import Edit
from lamella.layers import BatchNormalization, Convolution, Layout, MatMul, Reshaping, Split
from lamella.layers.elementwise import Pointwise
from lamella.optimizer.matching import constant_values, frozen, sole_reader
from lamella.optimizer.rewrite import expect, rewrite
from lamella.optimizer.scales import weights_of
from lamella.optimizer.tied import is_tied


@rewrite(Layer)
def merge_siblings(producer: Layer) -> bool:
    """Horizontal fusion: one wider product and a Split read the input once, in one kernel."""
    families: defaultdict[Hashable, list[Layer]] = defaultdict(list)
    for tensor in producer.outputs:
        for reader in tensor.readers if tensor.reader_count > 1 else ():
            if reader.index == 0 and (family := _family(reader.layer)) is not None:
                families[tensor, family].append(reader.layer)
    candidates = [members for members in families.values() if len(members) > 1]
    if not candidates:
        return False
    free = ([m for m in members if not _has_epilogue(m.outputs[0])] for members in candidates)
    mergeable = [members for members in free if len(members) > 1]
    expect(mergeable, "a Split would keep the layers after them from fusing")
    for members in mergeable:
        _merge(members)
    return True


def _family(layer: Layer) -> Hashable | None:
    """A key that is equal for layers that can be merged, or None for a layer that cannot be."""
    # Merging copies the weights, which would end their sharing.
    if not isinstance(layer, MatMul | Convolution) or layer.sources[1].reader_count > 1:
        return None
    if (found := weights_of(layer)) is None:
        return None
    weights = found.original
    if isinstance(layer, MatMul):
        return None if is_tied(layer, weights) else (weights.dtype, len(weights))
    if layer.groups != 1 or set(weights.shape[2:]) != {1}:
        return None
    return weights.dtype, weights.shape[1:], repr(layer.attributes)


def _has_epilogue(tensor: OutputSlot) -> bool:
    """Whether elementwise work follows, perhaps after reshapes that a later rewrite moves."""
    while isinstance(reader := sole_reader(tensor), Reshaping):
        tensor = reader.outputs[0]
    return any(isinstance(slot.layer, Pointwise | BatchNormalization) for slot in tensor.readers)


def _merge(members: list[Layer]) -> None:
    first, axis = members[0], 1 if isinstance(members[0], MatMul) else 0
    constants = [constant_values(member.sources[1:]) or [] for member in members]
    widths = [weights.shape[axis] for weights, *_ in constants]
    parameters = [np.concatenate([weights for weights, *_ in constants], axis)]
    if any(len(member.inputs) > 2 for member in members):
        biases = [b[0] if b else np.zeros(w.shape[axis], w.dtype) for w, *b in constants]
        parameters.append(np.concatenate(biases))
    edit = Edit(*members)
    whole = edit.add(first.clone(), first.sources[0], *map(frozen, parameters))
    channels_first = isinstance(first, Convolution) and first.layout == Layout.NCHW
    split = Split(1 if channels_first else -1, len(members))
    edit.add(split, whole, edit.sizes(widths))
    for member, part in zip(members, split.outputs, strict=True):
        part.description = member.outputs[0].description
        edit.replace(member.outputs[0], part)
