"""Branches and loops. A port map ties a layer's ports to its body's Parameters and Results."""

from collections.abc import Mapping
from typing import NamedTuple
from xml.etree.ElementTree import Element

import numpy as np

from lamella import layers
from lamella.errors import UnsupportedError
from lamella.formats.compositions import reverse
from lamella.formats.construction import ENDLESS, Builder, Operand, Outputs
from lamella.formats.openvino.document import number
from lamella.formats.openvino.model import build_graph
from lamella.formats.openvino.node import OpenVinoNode, operator
from lamella.formats.openvino.operators.variables import add_with_state
from lamella.graph import OutputSlot
from lamella.layers.rules import require


class _PortMapping(NamedTuple):
    port: int  # Negative for the trip's number and the condition, which have no port.
    layer: int
    axis: int | None  # Along which it is cut into parts, or its parts are joined.
    stride: int
    element: Element


def _mappings(node: OpenVinoNode, path: str) -> list[_PortMapping]:
    mappings = []
    for element in node.entry.element.findall(path):
        port, layer = number(element, "external_port_id"), number(element, "internal_layer_id")
        axis = number(element, "axis") if "axis" in element.attrib else None
        mappings.append(_PortMapping(port, layer, axis, number(element, "stride", 1), element))
    return sorted(mappings, key=lambda mapping: mapping.port)


def _input_of(node: OpenVinoNode, mapping: _PortMapping) -> int:
    ports = [port.id for port in node.entry.inputs]
    require(mapping.port in ports, f"its port map names the input {mapping.port}, which it lacks")
    return ports.index(mapping.port)


def _result(results: Mapping[int, OutputSlot], layer: int) -> OutputSlot:
    require(layer in results, f"layer {layer} of its body must be a Result")
    return results[layer]


@operator("If")
def branch(node: OpenVinoNode) -> Outputs:
    bodies = []
    for side in ("then", "else"):
        body, inputs = node.body(len(node.inputs))
        given = {
            t.layer: inputs[_input_of(node, t)] for t in _mappings(node, f"{side}_port_map/input")
        }
        graph = node.graph.inner(node.entry.element.find(f"{side}_body"), body.network)
        results = build_graph(graph, given)
        mappings = _mappings(node, f"{side}_port_map/output")
        bodies.append(body.close([_result(results, mapping.layer) for mapping in mappings]))
    return add_with_state(node, layers.If(*bodies), node.input(0), *node.inputs)


@operator("Loop", "TensorIterator")
def loop(node: OpenVinoNode) -> Outputs:
    reads, writes = (_mappings(node, f"port_map/{side}") for side in ("input", "output"))
    counters, reads = [t for t in reads if t.port < 0], [t for t in reads if t.port >= 0]
    conditions, writes = [t for t in writes if t.port < 0], [t for t in writes if t.port >= 0]
    edges = node.entry.element.findall("back_edges/edge")
    feeds = {number(edge, "to-layer"): number(edge, "from-layer") for edge in edges}
    looped = [t for t in reads if t.layer in feeds]
    fixed = [t for t in reads if t.layer not in feeds]
    # A Loop layer gives back only what it carries, so a last trip's result is carried too.
    carried = [feeds[mapping.layer] for mapping in looped]
    starts: list[Operand] = [node.input(_input_of(node, mapping)) for mapping in looped]
    for mapping in writes:
        if mapping.axis is None and mapping.layer not in carried:
            carried.append(mapping.layer)
            starts.append(np.zeros(0, np.float32))

    body, (trip, proceed, *inputs) = node.body(2 + len(carried) + len(fixed))
    graph = node.graph.inner(node.entry.element.find("body"), body.network)
    given = {mapping.layer: x for mapping, x in zip(looped, inputs, strict=False)}
    limits = []
    for mapping, x in zip(fixed, inputs[len(carried) :], strict=True):
        given[mapping.layer] = x
        if mapping.axis is not None:
            given[mapping.layer], trips = _part(node, body, mapping, mapping.axis, x, trip)
            limits.append(trips)
    for mapping in counters:
        require(mapping.layer in graph.entries, f"its body has no layer {mapping.layer}")
        counter = OpenVinoNode(graph, graph.entries[mapping.layer], [])
        shaped = body.reshape(trip, [1] * len(counter.settings.values.get("shape", ())))
        given[mapping.layer] = body.cast(shaped, counter.dtype("element_type"))
    results = build_graph(graph, given)
    proceed = _result(results, conditions[0].layer) if conditions else proceed
    stacked = [(mapping, mapping.axis) for mapping in writes if mapping.axis is not None]
    produced = [_result(results, layer) for layer in (*carried, *(t.layer for t, _ in stacked))]
    axes = [axis - (axis < 0) for _, axis in stacked]
    layer = layers.Loop(body.close([proceed, *produced]), len(carried), axes)

    condition: Operand = np.True_
    if node.type == "loop":
        count, condition = node.vector_at(0), node.input(1)
        limits.append(node.apply("where", node.apply("less", count, 0), ENDLESS, count))
    require(bool(limits), "it iterates over none of its inputs")
    captures = (node.input(_input_of(node, mapping)) for mapping in fixed)
    most = node.apply("minimum", *limits)
    outputs = add_with_state(node, layer, most, condition, *starts, *captures)
    stacks = iter(zip(outputs[len(carried) :], axes, strict=True))
    return [
        outputs[carried.index(mapping.layer)]
        if mapping.axis is None
        else _joined(node, mapping, *next(stacks))
        for mapping in writes
    ]


def _part(
    node: OpenVinoNode,
    body: Builder,
    mapping: _PortMapping,
    axis: int,
    x: OutputSlot,
    trip: OutputSlot,
) -> tuple[OutputSlot, OutputSlot]:
    """This trip's part of an input that is iterated over, and the number of parts."""
    index, length = _input_of(node, mapping), number(mapping.element, "part_size", 1)
    ends = [number(mapping.element, "start", 0), number(mapping.element, "end", -1)]
    first, last = ends if mapping.stride > 0 else ends[::-1]
    sizes = node.sizes(index)
    size = sizes[axis] if -len(sizes) <= axis < len(sizes) else None
    whole = first == 0 and (last == -1 or (size is not None and last >= size - 1))
    if not (whole and 0 < length == abs(mapping.stride) < 2**16):
        raise UnsupportedError("it iterates over only some of an axis")
    within = body.constant(np.arange(length) - length * (mapping.stride < 0))
    places = body.apply("add", body.apply("multiply", trip, mapping.stride), within)
    trips = node.apply("floor_divide", node.size(node.input(index), axis), length)
    return body.add(layers.Gather(axis), x, places), trips


def _joined(node: OpenVinoNode, mapping: _PortMapping, stack: OutputSlot, axis: int) -> OutputSlot:
    """The trips' results, which are stacked along `axis`, joined along the axis after it."""
    stack = reverse(node, stack, [axis] if mapping.stride < 0 else [])
    length = node.apply("multiply", node.size(stack, axis), node.size(stack, axis + 1))
    rest: Operand = node.shape(stack, axis + 2) if axis != -2 else []
    return node.reshape(stack, node.shape(stack, 0, axis), length, rest)
