"""The data structure under `Network`: layers, their connections, and looking them up.

Shape inference and the graph edits are written against this class, and `Network` offers them.
"""

import copy
from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import takewhile
from typing import Any, Self, TypeAlias, TypeVar

from numpy.typing import ArrayLike

from lamella import pickles
from lamella.errors import ModelError
from lamella.graph.blobs import Placed, with_blobs
from lamella.graph.computation import arity_fault
from lamella.graph.description import frozen_array
from lamella.graph.layer import InputSlot, Layer, OutputSlot, Owner
from lamella.graph.metadata import Metadata
from lamella.graph.names import Names
from lamella.graph.terminals import Constant, Input, Output
from lamella.text import suggestion
from lamella.toposort import toposort

# Ways to name a slot. A layer stands for its first slot. Text is `layer`, `layer.index` or
# `layer.label`, or a tensor's own name.
TensorKey: TypeAlias = OutputSlot | Layer | str
InputKey: TypeAlias = InputSlot | Layer | str
Source: TypeAlias = OutputSlot | Layer | ArrayLike
AnyLayer = TypeVar("AnyLayer", bound=Layer)
AnyGraph = TypeVar("AnyGraph", bound="Graph")


class Graph(Owner):
    def __init__(self) -> None:
        self.metadata = Metadata()
        self._layers: dict[Layer, None] = {}  # An ordered set.
        self._names = Names()
        self._next_id = 0
        self._order: list[Layer] | None = None
        self._priorities: dict[Layer, int] | None = None

    # Looking.

    @property
    def layers(self) -> list[Layer]:
        """Every layer, in the order of their adding."""
        return list(self._layers)

    @property
    def inputs(self) -> list[Input]:
        return [layer for layer in self._layers if isinstance(layer, Input)]

    @property
    def outputs(self) -> list[Output]:
        return [layer for layer in self._layers if isinstance(layer, Output)]

    def layer(self, key: str | int | Layer) -> Layer:
        """The layer of this name or id. An output's name counts only if no other layer has it."""
        if isinstance(key, Layer):
            if key.network is not self:
                raise ModelError(f"{key.label} is not in this network")
            return key
        if isinstance(key, str):
            found = self._names.find(key)
        else:
            found = next((layer for layer in self._layers if layer.id == key), None)
        if found is None:
            how = "named" if isinstance(key, str) else "with the id"
            advice = suggestion(key, self._names)
            raise ModelError(f"the network has no layer {how} {key!r}{advice}")
        return found

    def tensor(self, pin: TensorKey) -> OutputSlot:
        """The tensor of this name, or the output `layer`, `layer.index` or `layer.label`."""
        key = pin  # The keyword is public. In all other code, a pin assigns a back end.
        if isinstance(key, OutputSlot):
            self.layer(key.layer)
            return key
        if isinstance(key, str) and (tensor := self._tensor_named(key)) is not None:
            return tensor
        layer, suffix = self._split(key)
        count = len(layer.outputs)
        return layer.outputs[_slot_index(layer, suffix, "output", layer.output_labels, count)]

    def tensors(self) -> dict[str, OutputSlot]:
        """Every tensor under its own name, its producer's, and that of any Output that reads it."""
        named = {layer.name: layer.outputs[0] for layer in self._layers if layer.outputs}
        named |= {slot.name: slot for layer in self._layers for slot in layer.outputs}
        return named | {
            output.name: output.sources[0] for output in self.outputs if output.inputs[0].connected
        }

    def ordered(self) -> list[Layer]:
        """Every layer after those that it reads, and otherwise in the order of their adding."""
        if self._order is None:
            for layer in self._layers:
                _ = layer.sources  # It raises if a slot is unconnected.
            self._order = in_order(self.layers)
        return list(self._order)

    def priorities(self) -> Mapping[Layer, int]:
        """The `priority` of every layer: the longest path to it. Outputs come after all others."""
        if self._priorities is None:
            depths: dict[Layer, int] = {}
            for layer in in_order(self.layers):
                if not isinstance(layer, Output):
                    depths[layer] = 1 + max((depths[x] for x in _producers(layer)), default=-1)
            last = 1 + max(depths.values(), default=0)
            self._priorities = {layer: depths.get(layer, last) for layer in self._layers}
        return self._priorities

    def visit(self, visitor: Callable[[Layer], object]) -> None:
        """Call `visitor` on each layer in order. It may edit: removed layers are passed over."""
        for layer in self.ordered():
            if layer.network is self:
                visitor(layer)

    @classmethod
    def bodies_of(cls, layer: Layer) -> dict[str, Self]:
        """The networks among a layer's attributes, such as the branches of an If."""
        return {name: value for name, value in vars(layer).items() if isinstance(value, cls)}

    def __contains__(self, key: object) -> bool:
        return self._names.find(key) is not None if isinstance(key, str) else key in self._layers

    def __len__(self) -> int:
        return len(self._layers)

    def __iter__(self) -> Iterator[Layer]:
        return iter(self.layers)

    def __repr__(self) -> str:
        inputs, outputs = ([edge.name for edge in edges] for edges in (self.inputs, self.outputs))
        return f"<Network of {len(self)} layers: {inputs} -> {outputs}>"

    # Adding and removing.

    def add(self, layer: AnyLayer, *inputs: Source, name: str | None = None) -> AnyLayer:
        """Add a layer that reads these tensors, and return it.

        An input is a tensor or its name, a layer with one output, or an array for a new constant.
        """
        if any(source is None for source in inputs):
            raise ModelError("an input of a layer cannot be None; leave it out")
        return self._add(layer, inputs, name)

    def add_constant(self, value: ArrayLike, name: str | None = None) -> OutputSlot:
        """Add a weight or another fixed tensor. An array that is writable is copied."""
        return self.add(Constant(frozen_array(value)), name=name).outputs[0]

    def add_output(self, name: str, source: OutputSlot | Layer | str) -> Output:
        """Have the network return a tensor, under this name."""
        return self.add(Output(), source, name=name)

    def add_clone(self, layer: AnyLayer, sources: Iterable[OutputSlot]) -> AnyLayer:
        """Add a clone of any network's layer. Its tensors keep their names and descriptions."""
        clone = self.add(layer.clone(), *sources)
        for old, new in zip(layer.outputs, clone.outputs, strict=False):
            new.name, new.description = old.name, old.description
        return clone

    def rename(self, layer: Layer | str, name: str) -> None:
        """Give a layer another name, with a suffix if that is taken. Its tensors keep theirs."""
        layer = self.layer(layer)
        self._names.release(layer)
        self._names.give(layer, name)

    def remove(self, layer: Layer | str) -> None:
        """Take a layer out. Its readers are left unconnected."""
        layer = self.layer(layer)
        for slot in (*layer.inputs, *(r for output in layer.outputs for r in output.readers)):
            slot.disconnect()
        del self._layers[layer]
        self._names.release(layer)
        layer.network, layer.id = None, -1
        self._edited()

    def remove_unused(self) -> None:
        """Remove the layers that no output depends on. Inputs and the model's state stay."""
        results = [source for edge in self.outputs for source in edge.sources]
        results += (layer.outputs[0] for layer in self._layers if layer.is_stateful)
        used = {*self.inputs, *self.outputs, *ancestors(results, set())}
        for layer in self.layers:
            if layer not in used:
                self.remove(layer)

    # Copying and pickling.

    def copy(self) -> Self:
        """A network that can be edited on its own. It shares the constants' read-only arrays."""
        entries = [(layer.clone(), *rest) for layer, *rest in self._entries()]
        for layer, *_ in entries:
            vars(layer).update({k: v.copy() for k, v in Graph.bodies_of(layer).items()})
        result = self._empty()
        result.__setstate__([copy.deepcopy(self.metadata), self._next_id, *entries])
        return result

    __copy__ = copy
    __reduce__ = pickles.reduce

    @abstractmethod
    def _empty(self) -> Self:
        """A new Network, for the algorithms that build one."""

    def _entries(self) -> list[tuple[Any, ...]]:
        """Each layer, its id, its sources as (layer's position, output), and its tensors' names.

        The list is flat, because following the connections would overflow the stack.
        """
        position = {layer: index for index, layer in enumerate(self._layers)}
        return [
            (
                layer,
                layer.id,
                [s._source and (position[s.source.layer], s.source.index) for s in layer.inputs],
                [slot.name for slot in layer.outputs],
            )
            for layer in self._layers
        ]

    def _to_pickle(self) -> dict[str, Any]:
        return {"metadata": self.metadata, "next_id": self._next_id, "layers": self._entries()}

    @classmethod
    def _from_pickle(cls, metadata: Metadata, next_id: int, layers: list[Any]) -> Self:
        graph = cls.__new__(cls)
        graph.__setstate__([metadata, next_id, *layers])
        return graph

    def __setstate__(self, state: list[Any]) -> None:
        """Rebuild from metadata, next id and entries. Pickles before `FORMAT` call this too."""
        Graph.__init__(self)
        self.metadata, next_id, *entries = state
        for layer, self._next_id, sources, names in entries:
            self._insert(layer, layer.name, len(sources))
            for slot, name in zip(layer.outputs, names, strict=False):
                slot.name = name
        self._next_id = next_id
        for layer, _, sources, _ in entries:
            for slot, source in zip(layer.inputs, sources, strict=True):
                if source is not None:
                    slot.connect(entries[source[0]][0].outputs[source[1]])

    def _add(self, layer: AnyLayer, inputs: Sequence[Source | None], name: str | None) -> AnyLayer:
        check_new(layer)
        inputs = with_blobs(inputs, layer._held) if layer._held else inputs
        if fault := arity_fault(layer, len(inputs)):
            raise ModelError(fault)
        if name is not None:
            self._names.check_free(layer, name)
        sources = [None if x is None else self._tensor_of(x) for x in inputs]
        self._insert(layer, name or layer.name or layer.type.lower(), len(sources))
        for slot, source in zip(layer.inputs, sources, strict=True):
            if source is not None:
                slot.connect(source)
        return layer

    def _added_since(self, id: int) -> Iterator[Layer]:
        """The layers with this id or a later one, the newest first."""
        return takewhile(lambda layer: layer.id >= id, reversed(self._layers))

    def _edited(self) -> None:
        self._order = self._priorities = None

    def _set_name(self, layer: Layer, name: str) -> None:
        """What assigning to `layer.name` does. Steps and messages use the new name from then on."""
        self._names.check_free(layer, name)
        self.rename(layer, name)
        layer.origins = (layer.origins[0]._replace(name=name), *layer.origins[1:])

    def _insert(self, layer: Layer, wanted: str, input_count: int) -> None:
        self._names.give(layer, wanted)
        self._layers[layer] = None
        layer._enter(self, self._next_id, input_count)
        self._next_id += 1
        self._edited()

    def _get_blobs(self, layer: Layer) -> Placed:
        sources = ((slot.index, slot.source.layer) for slot in layer.inputs if slot.connected)
        return tuple((index, x.value) for index, x in sources if isinstance(x, Constant))

    def _tensor_of(self, source: Source) -> OutputSlot:
        """The tensor that an input of `add` stands for. An array becomes a new constant."""
        if isinstance(source, OutputSlot) and source.layer.network is self:
            return source
        if isinstance(source, Layer) and len(source.outputs) != 1:
            raise ModelError(
                f"{source.label} has {len(source.outputs)} outputs in a network; "
                "add it first, and pass one of its .outputs"
            )
        if isinstance(source, OutputSlot | Layer) or type(source) is str:  # Not NumPy's strings.
            return self.tensor(source)
        if isinstance(source, list | tuple) and any(
            isinstance(item, Layer | OutputSlot) for item in source
        ):
            raise ModelError("pass tensors one by one, not in a list, as in add(layer, *tensors)")
        return self.add_constant(source)

    def _tensor_named(self, name: str) -> OutputSlot | None:
        """`tensors().get(name)`. It starts at the newest layers, which are named most often."""
        output, layer = self._names.find_output(name), self._names.find(name)
        if output is not None and output.inputs[0].connected:
            return output.sources[0]
        slots = (s for x in reversed(self._layers) for s in reversed(x.outputs) if s.name == name)
        return next(slots, layer.outputs[0] if layer and layer.outputs else None)

    def _input_slot(self, key: InputKey, *, grow: bool = False) -> InputSlot:
        """With `grow`, the key may name the next optional input, which is then made."""
        if isinstance(key, InputSlot):
            self.layer(key.layer)
            return key
        layer, suffix = self._split(key)
        count = len(layer.inputs)
        room = grow and count != layer.arity[1]
        index = _slot_index(layer, suffix, "input", layer.input_labels, count + room)
        if index == count:
            layer.inputs.append(InputSlot(layer, index))
        return layer.inputs[index]

    def _split(self, key: Layer | str) -> tuple[Layer, str]:
        """The layer that a key names, and the index or label of the slot."""
        if not isinstance(key, str):
            return self.layer(key), "0"
        # Exporters put dots in names, so a whole name wins, and otherwise the last dot splits.
        for name, _, suffix in ((key, "", "0"), key.rpartition(".")):
            if name in self:
                return self.layer(name), suffix
        advice = suggestion(key, self._names, "write name, name.index or name.label")
        raise ModelError(f"{key!r} names no layer{advice}")


def check_new(layer: object) -> None:
    if not isinstance(layer, Layer):
        raise ModelError(f"expected a layer such as layers.Activation('relu'), got {layer!r}")
    if layer.network is not None:
        raise ModelError(f"{layer.label} is already in a network; add a clone() of it")
    if type(layer).__eq__ is not object.__eq__:
        raise ModelError(f"layers compare by identity; remove __eq__ from {layer.type}")


def _slot_index(layer: Layer, key: str, side: str, labels: Sequence[str], count: int) -> int:
    choices = {str(index): index for index in range(count)}
    choices |= {label: index for index, label in enumerate(labels[:count])}
    if key not in choices:
        known = f"choose from {', '.join(choices)}" if choices else "it has none"
        raise ModelError(f"{layer.label} has no {side} {key!r}; {known}")
    return choices[key]


def ancestors(tensors: Iterable[OutputSlot], stops: set[OutputSlot]) -> set[Layer]:
    """The layers that these tensors depend on, other than through the `stops`."""
    found: set[Layer] = set()
    pending = list(tensors)
    while pending:
        tensor = pending.pop()
        if tensor not in stops and tensor.layer not in found:
            found.add(tensor.layer)
            pending += tensor.layer.sources
    return found


def in_order(layers: Sequence[Layer]) -> list[Layer]:
    """Every layer after those of `layers` that it reads, and otherwise as they are given."""
    position = {layer: index for index, layer in enumerate(layers)}
    producers = ([position[x] for x in _producers(layer) if x in position] for layer in layers)
    return toposort(layers, producers, lambda layer: layer.name)


def _producers(layer: Layer) -> list[Layer]:
    return [slot._source.layer for slot in layer.inputs if slot._source]
