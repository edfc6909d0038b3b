"""A layer's weights: a view of the constants that it reads."""

from __future__ import annotations

from collections.abc import Iterable, MutableSequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from lamella.errors import ModelError
from lamella.graph.description import Array
from lamella.graph.layer import Layer
from lamella.graph.slots import InputSlot
from lamella.graph.terminals import Constant


class Blobs(MutableSequence[Array]):
    """The constant inputs of a layer, in order, as read-only arrays.

    Assigning one changes this layer alone, even where others share the constant. Appending or
    deleting one adds or removes an input, such as a bias. A layer that is in no network holds its
    blobs until it is added or run. A Constant's one blob is its value.
    """

    def __init__(self, layer: Layer) -> None:
        self._layer = layer

    def __len__(self) -> int:
        return len(self._values())

    def __getitem__(self, index: Any) -> Any:
        values = self._values()
        try:
            return values[index]
        except IndexError:
            advice = "" if self._layer.network else "; in forward, the weights are among the inputs"
            raise IndexError(f"{self._layer.label} has {len(values)} blobs{advice}") from None

    def __setitem__(self, index: Any, value: Any) -> None:
        layer = self._layer
        if isinstance(index, slice):
            values = self._values()
            values[index] = value
            self.replace(values)
            return
        constant = Constant(_array(value, self[index]))
        if isinstance(layer, Constant):
            layer.value = constant.value
        elif layer.network is None:
            held = list(layer._held)
            held[index] = (held[index][0], constant.value)
            layer._held = tuple(held)
        else:
            slot = self._slots()[index]
            old = slot.source.layer
            if slot.source.reader_count == 1:
                assert isinstance(old, Constant)
                old.value = constant.value
            else:
                constant.name = old.name
                slot.connect(layer.network.add(constant).outputs[0])

    def __delitem__(self, index: Any) -> None:
        layer, places = self._resizable(), range(len(self))[index]
        for place in sorted(places, reverse=True) if isinstance(places, range) else [places]:
            if layer.network is None:
                layer._held = layer._held[:place] + layer._held[place + 1 :]
            else:
                slot = self._slots()[place]
                _release(slot)
                layer.inputs.remove(slot)
                _renumber(layer)

    def insert(self, index: int, value: ArrayLike) -> None:
        layer, constant = self._resizable(), Constant(_array(value, None))
        if layer.network is None:
            layer._held = (*layer._held[:index], (None, constant.value), *layer._held[index:])
            return
        if len(layer.inputs) == layer.arity[1]:
            raise ModelError(f"{layer.label} takes at most {layer.arity[1]} inputs, and has them")
        slot, later = InputSlot(layer, 0), self._slots()[index:]
        layer.inputs.insert(later[0].index if later else len(layer.inputs), slot)
        _renumber(layer)
        slot.connect(layer.network.add(constant).outputs[0])

    def replace(self, values: Iterable[ArrayLike]) -> None:
        """Have these blobs in place of the present ones."""
        new, count = list(values), len(self)
        for index, value in enumerate(new[:count]):
            self[index] = value
        for value in new[count:]:
            self.insert(len(self), value)
        if len(new) < count:
            del self[len(new) :]

    def release(self) -> None:
        """Let go of the weights, which engines no longer need. Their slots become unconnected."""
        self._resizable()._held = ()
        for slot in self._slots():
            _release(slot)

    def __repr__(self) -> str:
        return f"<blobs {', '.join(f'{x.dtype}{list(x.shape)}' for x in self) or '(none)'}>"

    def _slots(self) -> list[InputSlot]:
        connected = (slot for slot in self._layer.inputs if slot.connected)
        return [slot for slot in connected if isinstance(slot.source.layer, Constant)]

    def _values(self) -> list[Array]:
        layer = self._layer
        return [layer.value] if isinstance(layer, Constant) else [x for _, x in placed_blobs(layer)]

    def _resizable(self) -> Layer:
        if isinstance(self._layer, Constant):
            raise ModelError("a Constant has exactly one blob; remove the layer instead")
        return self._layer


def placed_blobs(layer: Layer) -> tuple[tuple[int | None, Array], ...]:
    """Each blob, and the input that it is. None stands for the next after all those before it."""
    if layer.network is None:
        return layer._held
    sources = ((slot.index, slot.source.layer) for slot in layer.inputs if slot.connected)
    return tuple((index, x.value) for index, x in sources if isinstance(x, Constant))


def _array(value: ArrayLike, like: Array | None) -> Array:
    """Plain Python numbers take the type of the blob that they replace, or else float32."""
    array = np.asarray(value)
    if isinstance(value, np.ndarray | np.generic) or array.dtype.kind not in "fi":
        return array
    if like is not None and np.can_cast(array.dtype, like.dtype, "same_kind"):
        return array.astype(like.dtype)
    return array.astype(np.float32) if array.dtype.kind == "f" else array


def _release(slot: InputSlot) -> None:
    source = slot.source
    slot.disconnect()
    if not source.reader_count and source.layer.network is not None:
        source.layer.network.remove(source.layer)


def _renumber(layer: Layer) -> None:
    for index, slot in enumerate(layer.inputs):
        slot.index = index
