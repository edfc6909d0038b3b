"""ReadValue and Assign, with which a model keeps state between runs."""

import numpy as np

from lamella import layers
from lamella.formats.construction import Builder, Operand, Outputs
from lamella.formats.openvino.document import shape_of
from lamella.formats.openvino.node import OpenVinoNode, operator
from lamella.formats.openvino.weights import computed_type
from lamella.graph import Input, Layer, Network, OutputSlot, bodies_of, network_of
from lamella.graph.graph import ancestors
from lamella.graph.variables import drop_state
from lamella.layers.control import thread_through
from lamella.layers.rules import require


@operator("ReadValue")
def read_value(node: OpenVinoNode) -> Outputs:
    """With no input, the initial value is zeros, and is empty along the axes that are open."""
    require(len(node.entry.outputs) == 1, "it must have one output")
    name, port = _name(node), node.entry.outputs[0]
    kind, text = _text(node, "variable_type"), _text(node, "variable_shape")
    dtype = computed_type(port.precision if kind in (None, "dynamic", "undefined") else str(kind))
    shape = (port.sizes or None) if text is None else shape_of(text)
    layer = layers.Variable(name, shape, dtype)
    return node.add(layer, node.cast(node.input(0), dtype) if node.inputs else _zeros(node, layer))


@operator("Assign")
def assign(node: OpenVinoNode) -> Outputs:
    name = _name(node)
    known = (entry.data.get("variable_id") for entry in node.graph.of_type("readvalue"))
    require(name in known, f"no ReadValue has its variable {name!r}")
    return node.add(layers.Assign(name), node.input(0))


def add_with_state(node: OpenVinoNode, layer: Layer, *inputs: Operand) -> list[OutputSlot]:
    """Add an If or a Loop. Its bodies' variables move out, and it carries their values."""
    outputs, bodies = node.add_many(layer, *inputs), bodies_of(layer).values()
    for body in bodies:
        _defer_initial_values(Builder(body, node.origin))
    reads = {x.variable: x for body in bodies for x in body if isinstance(x, layers.Variable)}
    if not reads:
        return outputs

    def inside(body: Network, entering: list[OutputSlot]) -> list[OutputSlot]:
        values = dict(zip(reads, entering, strict=True))
        for read in (x for x in body if isinstance(x, layers.Variable)):
            read.outputs[0].redirect(values[read.variable])
        values |= {x.variable: x.sources[0] for x in body if isinstance(x, layers.Assign)}
        # An Assign hands its input on, and may be another's input.
        kept = [Builder(body, node.origin).add(layers.Identity(), x) for x in values.values()]
        drop_state(body)
        return kept

    given = [_copied(node, read.outputs[0]) for read in reads.values()]
    outputs, results = thread_through(layer, given, inside)
    for name, result in zip(reads, results, strict=True):
        node.add(layers.Assign(name), result)
    for body in bodies:
        body.remove_unused()
    return outputs


def _defer_initial_values(body: Builder) -> None:
    """One that a body computes counts when that first runs, so a second variable says if it has."""
    for read in (x for x in body.network if isinstance(x, layers.Variable)):
        initial, value, name = read.sources[0], read.outputs[0], f"{read.variable}/is_set"
        if not any(isinstance(x, Input) or x.is_stateful for x in ancestors([initial], set())):
            continue
        readers = list(value.readers)
        read.inputs[0].connect(_zeros(body, read))
        is_set = body.add(layers.Variable(name, (), np.dtype(bool)), np.False_)
        body.add(layers.Assign(name), np.True_)
        sides = [side.close([x[n]]) for n, (side, x) in enumerate(map(body.body, (2, 2)))]
        chosen = body.add(layers.If(*sides), is_set, value, initial)
        for reader in readers:
            reader.connect(chosen)
        if not any(
            isinstance(x, layers.Assign) and x.variable == read.variable for x in body.network
        ):
            body.add(layers.Assign(read.variable), chosen)


def _copied(node: Builder, tensor: OutputSlot) -> OutputSlot:
    """A body's tensor that depends on none of its inputs, in the network around it."""
    copies: dict[OutputSlot, OutputSlot] = {}
    needed = ancestors([tensor], set())
    for layer in (x for x in network_of(tensor.layer).ordered() if x in needed):
        clone = node.network.add(layer.clone(), *(copies[x] for x in layer.sources))
        copies.update(zip(layer.outputs, clone.outputs, strict=True))
    return copies[tensor]


def _zeros(build: Builder, layer: layers.Variable) -> OutputSlot:
    sizes = [size if isinstance(size, int) else 0 for size in layer.shape or ()]
    return build.add(layers.Expand(), np.zeros((), layer.dtype), sizes)


def _name(node: OpenVinoNode) -> str:
    name = _text(node, "variable_id")
    require(name is not None, "it has no variable_id")
    return str(name)


def _text(node: OpenVinoNode, name: str) -> str | None:
    """An attribute as it is written, for it may have commas."""
    node.settings.ignore(name)
    return node.entry.data.get(name)
