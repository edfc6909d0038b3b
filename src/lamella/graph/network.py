"""The editable graph of layers."""

from __future__ import annotations

import copy
import heapq
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias, TypeVar

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from lamella.errors import ModelError
from lamella.graph.description import DeclaredShape, element_type
from lamella.graph.layer import InputSlot, Layer, Origin, OutputSlot
from lamella.graph.metadata import Metadata
from lamella.graph.terminals import Constant, Input, Output

Source: TypeAlias = OutputSlot | Layer | ArrayLike
AnyLayer = TypeVar("AnyLayer", bound=Layer)


class Network:
    """A graph of layers, from named inputs to named outputs."""

    def __init__(self) -> None:
        self.metadata = Metadata()
        self._layers: dict[Layer, None] = {}
        self._names: dict[tuple[bool, str], Layer] = {}
        self._suffixes: Counter[str] = Counter()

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

    def layer(self, name: str) -> Layer:
        """The layer of this name. An output's name counts only if no other layer has it."""
        found = self._names.get((False, name)) or self._names.get((True, name))
        if found is None:
            raise ModelError(f"the network has no layer named {name!r}")
        return found

    def tensors(self) -> dict[str, OutputSlot]:
        """Every tensor by its name, and by the names of the outputs and the layer that bear it."""
        named = {layer.name: layer.outputs[0] for layer in self._layers if layer.outputs}
        named |= {slot.name: slot for layer in self._layers for slot in layer.outputs}
        return named | {output.name: output.sources[0] for output in self.outputs}

    def ordered(self) -> list[Layer]:
        """Every layer after those that it reads, and otherwise in the order of their adding."""
        layers = self.layers
        position = {layer: index for index, layer in enumerate(layers)}
        waiting = {layer: len(layer.sources) for layer in layers}
        ready = [position[layer] for layer in layers if not layer.inputs]
        order = []
        while ready:
            order.append(layers[heapq.heappop(ready)])
            for reader in (r.layer for slot in order[-1].outputs for r in slot.readers):
                waiting[reader] -= 1
                if not waiting[reader]:
                    heapq.heappush(ready, position[reader])
        if len(order) < len(layers):
            raise ModelError(_describe_cycle(waiting))
        return order

    def __len__(self) -> int:
        return len(self._layers)

    def __iter__(self) -> Iterator[Layer]:
        return iter(self.layers)

    def __repr__(self) -> str:
        inputs, outputs = ([edge.name for edge in edges] for edges in (self.inputs, self.outputs))
        return f"<Network of {len(self)} layers: {inputs} -> {outputs}>"

    # Building.

    def add(self, layer: AnyLayer, *inputs: Source, name: str | None = None) -> AnyLayer:
        """Add a layer that reads these tensors, and return it.

        An input is an output slot, a layer with one output, or an array, which becomes a constant.
        """
        if not isinstance(layer, Layer):
            raise ModelError(f"expected a layer such as layers.Activation('relu'), got {layer!r}")
        if layer.network is not None:
            raise ModelError(f"{layer.label} is already in a network; add a clone() of it")
        least, most = layer.arity
        if len(inputs) < least or (most is not None and len(inputs) > most):
            wanted = least if least == most else f"{least} to {most or 'any number of'}"
            raise ModelError(f"{layer.label} takes {wanted} inputs, but got {len(inputs)}")
        if name is not None and (isinstance(layer, Output), name) in self._names:
            raise ModelError(f"the name {name!r} is already taken in this network")
        sources = [self._tensor(source) for source in inputs]
        self._insert(layer, name or layer.name or layer.type.lower(), len(sources))
        for slot, source in zip(layer.inputs, sources, strict=True):
            slot.connect(source)
        return layer

    def add_input(
        self, name: str, shape: Sequence[int | str | None] | None, dtype: DTypeLike = "float32"
    ) -> OutputSlot:
        """Declare an input. A size that is a name or None stays open until the run."""
        declared = None if shape is None else _declared_shape(name, shape)
        return self.add(Input(declared, element_type(dtype)), name=name).outputs[0]

    def add_constant(self, value: ArrayLike, name: str | None = None) -> OutputSlot:
        return self.add(Constant(np.asarray(value)), name=name).outputs[0]

    def add_output(self, name: str, source: OutputSlot | Layer) -> Output:
        return self.add(Output(), source, name=name)

    def rename(self, layer: Layer, name: str) -> None:
        """Give a layer another name, with a suffix if that is taken. Its tensors keep theirs."""
        del self._names[isinstance(layer, Output), layer.name]
        self._name(layer, name)

    def remove(self, layer: Layer) -> None:
        """Take a layer out. The slots that read it are left unconnected."""
        if layer.network is not self:
            raise ModelError(f"{layer.label} is not in this network")
        for slot in (*layer.inputs, *(r for output in layer.outputs for r in output.readers)):
            slot.disconnect()
        del self._layers[layer], self._names[isinstance(layer, Output), layer.name]
        layer.network = None

    def remove_unused(self) -> None:
        """Remove the layers that no output depends on. Inputs stay."""
        used: set[Layer] = {*self.inputs, *self.outputs}
        pending = list(used)
        while pending:
            new = {source.layer for source in pending.pop().sources} - used
            used |= new
            pending += new
        for layer in self.layers:
            if layer not in used:
                self.remove(layer)

    # Copying.

    def add_clone(self, layer: AnyLayer, sources: Iterable[OutputSlot]) -> AnyLayer:
        """Add a clone of any network's layer. Its tensors keep their names and descriptions."""
        twin = self.add(layer.clone(), *sources)
        for old, new in zip(layer.outputs, twin.outputs, strict=False):
            new.name, new.description = old.name, old.description
        return twin

    def copy(self) -> Network:
        """A network that can be edited on its own. It shares the constants' read-only arrays."""
        twin = Network()
        twin.__setstate__(self.__getstate__())
        return twin

    def __getstate__(self) -> list[Any]:
        # Flat, because following the connections would overflow the stack on a long chain.
        position = {layer: index for index, layer in enumerate(self._layers)}
        entries = [
            (
                layer.clone(),
                [(position[source.layer], source.index) for source in layer.sources],
                [slot.name for slot in layer.outputs],
            )
            for layer in self._layers
        ]
        return [copy.deepcopy(self.metadata), *entries]

    def __setstate__(self, state: list[Any]) -> None:
        Network.__init__(self)
        self.metadata, *entries = state
        for layer, sources, names in entries:
            vars(layer).update({k: v.copy() for k, v in bodies_of(layer).items()})
            self._insert(layer, layer.name, len(sources))
            for slot, name in zip(layer.outputs, names, strict=False):
                slot.name = name
        for layer, sources, _ in entries:
            for slot, (producer, index) in zip(layer.inputs, sources, strict=True):
                slot.connect(entries[producer][0].outputs[index])

    def _name(self, layer: Layer, wanted: str) -> str:
        # Outputs have names of their own, since a model may return an input under its own name.
        is_output, name = isinstance(layer, Output), wanted
        while (is_output, name) in self._names:
            self._suffixes[wanted] += 1
            name = f"{wanted}_{self._suffixes[wanted]}"
        self._names[is_output, name] = layer
        layer.name = name
        return name

    def _insert(self, layer: Layer, wanted: str, input_count: int) -> None:
        name = self._name(layer, wanted)
        self._layers[layer] = None
        layer.network = self
        layer.origins = layer.origins or (Origin(name, layer.type),)
        layer.inputs = [InputSlot(layer, index) for index in range(input_count)]
        layer.outputs = [
            OutputSlot(layer, index, f"{name}.{index}" if index else name)
            for index in range(layer.output_count)
        ]

    def _tensor(self, source: Source) -> OutputSlot:
        if isinstance(source, Layer):
            if len(source.outputs) != 1:
                raise ModelError(
                    f"{source.label} has {len(source.outputs)} outputs in a network; "
                    "add it first, and pass one of its .outputs"
                )
            source = source.outputs[0]
        if not isinstance(source, OutputSlot):
            if source is None:
                raise ModelError("an input of a layer cannot be None; leave it out")
            return self.add_constant(source)
        if source.layer.network is not self:
            raise ModelError(f"{source.layer.label} is not in this network")
        return source


def bodies_of(layer: Layer) -> dict[str, Network]:
    """The networks among a layer's attributes, such as the branches of an If."""
    return {name: value for name, value in vars(layer).items() if isinstance(value, Network)}


def _declared_shape(name: str, shape: Sequence[int | str | None]) -> DeclaredShape:
    def valid(size: object) -> bool:
        return (
            int(size) >= 0 if isinstance(size, int | np.integer) else isinstance(size, str | None)
        )

    if not isinstance(shape, tuple | list) or not all(map(valid, shape)):
        raise ModelError(
            f"input {name!r} has the shape {shape!r}; "
            "give a tuple whose sizes are whole numbers from 0 up, names, or None"
        )
    return tuple(size if isinstance(size, str | None) else int(size) for size in shape)


def _describe_cycle(waiting: Mapping[Layer, int]) -> str:
    layer = next(layer for layer, count in waiting.items() if count)
    path: dict[Layer, None] = {}
    while layer not in path:
        path[layer] = None
        layer = next(source.layer for source in layer.sources if waiting[source.layer])
    walked = list(path)
    names = [member.name for member in reversed(walked[walked.index(layer) :])]
    shown = " -> ".join([*names[:8], names[0] if len(names) <= 8 else "..."])
    return f"the graph has a cycle ({shown}); a layer cannot depend on its own output"
