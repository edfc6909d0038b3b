"""The editable graph of layers."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

from numpy.typing import ArrayLike, DTypeLike

from lamella.errors import ModelError
from lamella.graph import adding, ordering, pins, surgery
from lamella.graph.adding import Source
from lamella.graph.description import TensorDescription, element_type
from lamella.graph.layer import Layer, Origin
from lamella.graph.metadata import Metadata
from lamella.graph.names import Names
from lamella.graph.pins import InputPin, OutputPin
from lamella.graph.slots import InputSlot, OutputSlot
from lamella.graph.terminals import Constant, Input, Output
from lamella.text import suggestion

AnyLayer = TypeVar("AnyLayer", bound=Layer)


class Network:
    """A graph of layers, from named inputs to named outputs."""

    def __init__(self) -> None:
        self.metadata = Metadata()
        self._layers: dict[Layer, None] = {}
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

    def tensor(self, pin: OutputPin) -> OutputSlot:
        """The tensor of this name, or at the pin `layer`, `layer.index` or `layer.label`."""
        return pins.output_slot(self, pin)

    def tensors(self) -> dict[str, OutputSlot]:
        """Every tensor by its name, and by the names of the outputs and the layer that bear it."""
        named = {layer.name: layer.outputs[0] for layer in self._layers if layer.outputs}
        named |= {slot.name: slot for layer in self._layers for slot in layer.outputs}
        return named | {
            output.name: output.sources[0] for output in self.outputs if output.inputs[0].connected
        }

    def ordered(self) -> list[Layer]:
        """Every layer after those that it reads, and otherwise in the order of their adding."""
        if self._order is None:
            for layer in self._layers:
                _ = layer.sources  # This names any slot that is unconnected.
            self._order = ordering.in_order(self.layers)
        return list(self._order)

    def priorities(self) -> Mapping[Layer, int]:
        """The `priority` of every layer."""
        if self._priorities is None:
            self._priorities = ordering.depths(self.layers)
        return self._priorities

    def visit(self, visitor: Callable[[Layer], object]) -> None:
        """Call `visitor` on each layer in order. It may edit: removed layers are passed over."""
        for layer in self.ordered():
            if layer.network is self:
                visitor(layer)

    def describe(
        self, shapes: Mapping[str, Sequence[int] | TensorDescription] | None = None
    ) -> dict[OutputSlot, TensorDescription]:
        """Every tensor's shape and type, given the shapes of the inputs that have open sizes.

        The network stays as it is. A tensor whose size depends on data has the kind "unknown".
        """
        from lamella.graph.validation import describe

        return describe(self, shapes or {})

    def validate(
        self, shapes: Mapping[str, Sequence[int] | TensorDescription] | None = None
    ) -> None:
        """Raise ModelError for unconnected slots, a cycle, or inputs that a layer cannot take."""
        from lamella.graph.validation import validate

        validate(self, shapes or {})

    def __contains__(self, key: object) -> bool:
        return self._names.find(key) is not None if isinstance(key, str) else key in self._layers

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

        An input is an output slot, a pin, a layer with one output, or an array for a new constant.
        """
        if any(source is None for source in inputs):
            raise ModelError("an input of a layer cannot be None; leave it out")
        return self._add(layer, inputs, name)

    def add_unconnected(
        self, layer: AnyLayer, count: int | None = None, *, name: str | None = None
    ) -> AnyLayer:
        """Add a layer with its blobs and `count` slots to `connect`: by default, those it needs."""
        adding.check_new(layer)
        if count is None:
            count = max(layer.arity[0] - len(layer._held), layer.arity[1] != 0)
        return self._add(layer, [None] * count, name)

    def add_input(
        self, name: str, shape: Sequence[int | str | None] | None, dtype: DTypeLike = "float32"
    ) -> OutputSlot:
        """Declare an input. A size that is a name or None stays open until the run."""
        declared = None if shape is None else adding.declared_shape(name, shape)
        return self.add(Input(declared, element_type(dtype)), name=name).outputs[0]

    def add_constant(self, value: ArrayLike, name: str | None = None) -> OutputSlot:
        """Add a weight or another fixed tensor. An array that is writable is copied."""
        return self.add(Constant(adding.constant_array(value)), name=name).outputs[0]

    def add_output(self, name: str, source: OutputSlot | Layer | str) -> Output:
        """Have the network return a tensor, under this name."""
        return self.add(Output(), source, name=name)

    # Editing.

    def connect(self, source: OutputPin, target: InputPin) -> None:
        """Make an input read a tensor. Each is a slot, or `name`, `name.index` or `name.label`."""
        tensor = self.tensor(source)
        pins.input_slot(self, target, grow=True).connect(tensor)

    def disconnect(self, target: InputPin) -> None:
        """Leave an input unconnected."""
        pins.input_slot(self, target).disconnect()

    def insert(
        self,
        layer: AnyLayer,
        *others: Source,
        after: OutputPin | None = None,
        before: InputPin | None = None,
        name: str | None = None,
    ) -> AnyLayer:
        """Put a layer `after` a tensor, for all its readers, or `before` one input.

        The tensor is the layer's first input, and `others` are the rest.
        """
        adding.check_new(layer)
        if not layer.output_count:
            raise ModelError(f"{layer.label} has no output to pass on; use add")
        if after is not None and before is None:
            tensor = self.tensor(after)
            readers = tensor.readers
        elif before is not None and after is None:
            readers = [pins.input_slot(self, before)]
            tensor = readers[0].source
        else:
            raise ModelError("insert needs either after= or before=")
        self.add(layer, tensor, *others, name=name)
        for reader in readers:
            reader.connect(layer.outputs[0])
        return layer

    def move(self, layer: Layer | str, to: Network) -> Layer:
        """Take a layer and its blobs to another network. Its other slots become unconnected."""
        return surgery.move(self, self.layer(layer), to)

    def substitute(
        self, old: Iterable[Layer | str] | Layer | str, new: Network | Layer
    ) -> list[Layer]:
        """Put a layer, or copies of a network's, in the place of the `old` ones, and return them.

        In the order of `old`, the new inputs stand for the tensors that those read from outside
        (with or without the constants), and the new outputs for the tensors that others read.
        """
        keys = [old] if isinstance(old, Layer | str) else old
        layers = list(dict.fromkeys(map(self.layer, keys)))
        return surgery.substitute(self, layers, new)

    def cut(
        self, inputs: Sequence[OutputPin] = (), outputs: Sequence[OutputPin] | None = None
    ) -> Network:
        """A new network from these tensors, and any inputs that it still needs, to those."""
        ends = [edge.name for edge in self.outputs] if outputs is None else outputs
        return surgery.cut(self, pins.named(self, inputs), pins.named(self, ends))

    def unfuse(self, layer: Layer | str) -> list[Layer]:
        """Put back the layers that a custom layer has fused or absorbed, and return them."""
        return surgery.unfuse(self, self.layer(layer))

    def rename(self, layer: Layer | str, name: str) -> None:
        """Give a layer another name, with a suffix if that is taken. Its tensors keep theirs."""
        layer = self.layer(layer)
        self._names.release(layer)
        self._names.give(layer, name)

    def remove(self, layer: Layer | str, *, bypass: bool = False) -> None:
        """Take a layer out. Its readers are left unconnected or, with `bypass`, read its input."""
        layer = self.layer(layer)
        if bypass:
            surgery.bypass(self, layer)
        for slot in (*layer.inputs, *(r for output in layer.outputs for r in output.readers)):
            slot.disconnect()
        del self._layers[layer]
        self._names.release(layer)
        layer.network, layer.id = None, -1
        self._edited()

    def remove_unused(self) -> None:
        """Remove the layers that no output depends on. Inputs stay."""
        results = (source for edge in self.outputs for source in edge.sources)
        used = {*self.inputs, *self.outputs, *surgery.ancestors(results, set())}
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
                layer.id,
                [s._source and (position[s.source.layer], s.source.index) for s in layer.inputs],
                [slot.name for slot in layer.outputs],
            )
            for layer in self._layers
        ]
        return [copy.deepcopy(self.metadata), self._next_id, *entries]

    def __setstate__(self, state: list[Any]) -> None:
        Network.__init__(self)
        self.metadata, next_id, *entries = state
        for layer, self._next_id, sources, names in entries:
            vars(layer).update({k: v.copy() for k, v in bodies_of(layer).items()})
            self._insert(layer, layer.name, len(sources))
            for slot, name in zip(layer.outputs, names, strict=False):
                slot.name = name
        self._next_id = next_id
        for layer, _, sources, _ in entries:
            for slot, source in zip(layer.inputs, sources, strict=True):
                if source is not None:
                    slot.connect(entries[source[0]][0].outputs[source[1]])

    def _add(self, layer: AnyLayer, inputs: Sequence[Source | None], name: str | None) -> AnyLayer:
        adding.check_new(layer)
        inputs = adding.with_blobs(inputs, layer._held) if layer._held else inputs
        if fault := adding.arity_fault(layer, len(inputs)):
            raise ModelError(fault)
        if name is not None:
            self._names.check_free(layer, name)
        sources = [None if x is None else adding.tensor_of(self, x) for x in inputs]
        self._insert(layer, name or layer.name or layer.type.lower(), len(sources))
        for slot, source in zip(layer.inputs, sources, strict=True):
            if source is not None:
                slot.connect(source)
        return layer

    def _edited(self) -> None:
        self._order = self._priorities = None

    def _retitle(self, layer: Layer, name: str) -> None:
        """What assigning to `layer.name` does. Steps and messages use the new name from then on."""
        self._names.check_free(layer, name)
        self.rename(layer, name)
        layer.origins = (layer.origins[0]._replace(name=name), *layer.origins[1:])

    def _insert(self, layer: Layer, wanted: str, input_count: int) -> None:
        name = self._names.give(layer, wanted)
        self._layers[layer] = None
        layer.network, layer.id = self, self._next_id
        self._edited()
        self._next_id += 1
        if layer._held:
            layer._held = ()
        layer.origins = layer.origins or (Origin(name, layer.type),)
        layer.inputs = [InputSlot(layer, index) for index in range(input_count)]
        layer.outputs = [
            OutputSlot(layer, index, f"{name}.{index}" if index else name)
            for index in range(layer.output_count)
        ]


def bodies_of(layer: Layer) -> dict[str, Network]:
    """The networks among a layer's attributes, such as the branches of an If."""
    return {name: value for name, value in vars(layer).items() if isinstance(value, Network)}
