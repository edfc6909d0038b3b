"""A model's own variables as inputs and outputs, which a session then carries like any others."""

from typing import NamedTuple

from lamella import layers
from lamella.errors import ModelError, UnsupportedError
from lamella.graph import Array, Input, Network, Output, OutputSlot, constant_value, element_type
from lamella.graph.edits import cut
from lamella.graph.variables import drop_state
from lamella.runtime.placement import with_bodies


class Opened(NamedTuple):
    """A variable's edges."""

    name: str
    start: Input
    end: Output
    # Its value or, if that is computed, a network with an output of its name. They share that one.
    initial: Array | Network
    order: Input | None  # An input that picks its samples before each run, as `beam_idx` does.


def open_variables(network: Network) -> list[Opened]:
    if any(x.is_stateful and x.network is not network for x in with_bodies(network)):
        raise UnsupportedError(
            "a Variable or an Assign lies inside a branch or a loop; put it outside, and pass its "
            "value through the body's inputs and outputs"
        )
    reads = [layer for layer in network if isinstance(layer, layers.Variable)]
    writes: dict[str, layers.Assign] = {}
    for write in (layer for layer in network if isinstance(layer, layers.Assign)):
        if writes.setdefault(write.variable, write) is not write:
            raise ModelError(f"two layers assign the variable {write.variable!r}; remove one")
    variables = {layer.variable: layer for layer in reads}
    if unknown := writes.keys() - variables.keys():
        raise ModelError(f"{writes[min(unknown)].label} assigns a variable that no Variable has")
    initial = _initial_values(network, {name: x.sources[0] for name, x in variables.items()})
    starts = {}
    for name, layer in variables.items():
        dtype = layer.data_type if layer.dtype is None else element_type(layer.dtype)
        starts[name] = Input(None if layer.shape is None else tuple(layer.shape), dtype)
        starts[name].name = name
    for start in starts.values():
        network.add(start)
    for layer in reads:
        layer.outputs[0].redirect(starts[layer.variable].outputs[0])
    opened = []
    for name, start in starts.items():
        (end := Output()).name = f"{name}/next"
        network.add(end, writes[name].sources[0] if name in writes else start.outputs[0])
        opened.append(Opened(name, start, end, initial[name], None))
    drop_state(network)
    network.remove_unused()
    own = set(starts.values())
    return [x._replace(order=_take_reordering(network, x.start, own)) for x in opened]


def _initial_values(network: Network, tensors: dict[str, OutputSlot]) -> dict[str, Array | Network]:
    values = {name: constant_value(tensor) for name, tensor in tensors.items()}
    initialiser = cut(network, {}, {name: tensors[name] for name, x in values.items() if x is None})
    drop_state(initialiser)
    shapes = [edge.shape for edge in initialiser.inputs]
    if all(x is not None and all(isinstance(size, int) for size in x) for x in shapes):
        described = initialiser.describe()
        values |= {edge.name: described[edge.sources[0]].value for edge in initialiser.outputs}
    return {name: initialiser if value is None else value for name, value in values.items()}


def _take_reordering(network: Network, start: Input, own: set[Input]) -> Input | None:
    """Remove a Gather of the state's samples, which would copy it all even for the same order."""
    readers = start.outputs[0].readers
    gather = readers[0].layer if len(readers) == 1 and not readers[0].index else None
    if type(gather) is not layers.Gather or gather.axis or not start.shape:
        return None
    order = gather.sources[1].layer
    while isinstance(order, layers.Cast) and element_type(order.dtype).name in ("int32", "int64"):
        order = order.sources[0].layer
    if not isinstance(order, Input) or order in own or len(order.shape or ()) != 1:
        return None
    if order.dtype is None or order.dtype.kind != "i" or isinstance(start.shape[0], int):
        return None
    gather.outputs[0].redirect(start.outputs[0])
    network.remove(gather)
    return order
