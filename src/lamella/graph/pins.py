"""Finding slots by text: `name`, `name.index` or `name.label`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, TypeAlias

from lamella.errors import ModelError
from lamella.graph.layer import Layer
from lamella.graph.slots import InputSlot, OutputSlot
from lamella.text import suggestion

if TYPE_CHECKING:
    from lamella.graph.network import Network

OutputPin: TypeAlias = OutputSlot | Layer | str
InputPin: TypeAlias = InputSlot | Layer | str


def output_slot(network: Network, pin: OutputPin) -> OutputSlot:
    """A layer alone stands for its first output. A tensor's own name works too."""
    if isinstance(pin, OutputSlot):
        network.layer(pin.layer)
        return pin
    if isinstance(pin, str) and (tensor := network.tensors().get(pin)) is not None:
        return tensor
    layer, key = _split(network, pin)
    return layer.outputs[_index(layer, key, "output", layer.output_labels, len(layer.outputs))]


def input_slot(network: Network, pin: InputPin, *, grow: bool = False) -> InputSlot:
    """With `grow`, a pin may name the next optional input, which is then made."""
    if isinstance(pin, InputSlot):
        network.layer(pin.layer)
        return pin
    layer, key = _split(network, pin)
    count = len(layer.inputs)
    room = grow and count != layer.arity[1]
    index = _index(layer, key, "input", layer.input_labels, count + room)
    if index == count:
        layer.inputs.append(InputSlot(layer, index))
    return layer.inputs[index]


def named(network: Network, chosen: Sequence[OutputPin] | OutputPin) -> dict[str, OutputSlot]:
    """Each tensor under the text that chose it, or else under its own name."""
    listed = [chosen] if isinstance(chosen, OutputSlot | Layer | str) else chosen
    slots = [(pin, output_slot(network, pin)) for pin in listed]
    return {pin if isinstance(pin, str) else slot.name: slot for pin, slot in slots}


def _split(network: Network, pin: Layer | str) -> tuple[Layer, str]:
    if not isinstance(pin, str):
        return network.layer(pin), "0"
    # Exporters put dots in names, so a whole name wins, and otherwise the last dot splits.
    for name, _, key in ((pin, "", "0"), pin.rpartition(".")):
        if name in network:
            return network.layer(name), key
    advice = suggestion(pin, (x.name for x in network), "write name, name.index or name.label")
    raise ModelError(f"the pin {pin!r} names no layer{advice}")


def _index(layer: Layer, key: str, side: str, labels: Sequence[str], count: int) -> int:
    choices = {str(index): index for index in range(count)}
    choices |= {label: index for index, label in enumerate(labels[:count])}
    if key not in choices:
        known = f"choose from {', '.join(choices)}" if choices else "it has none"
        raise ModelError(f"{layer.label} has no {side} {key!r}; {known}")
    return choices[key]
