"""Branches, loops and calls."""

from lamella import layers
from lamella.formats.construction import ENDLESS, Builder, Outputs
from lamella.formats.tflite.node import Node, operator
from lamella.graph import OutputSlot
from lamella.layers.rules import require


@operator("IF", on_codes=True)
def branch(node: Node) -> Outputs:
    condition, *given = node.required()
    bodies = []
    for field in (0, 1):
        body, inputs = node.body(len(given))
        bodies.append(body.close(node.subgraph.call(node.options.integer(field), body, inputs)))
    return node.add_many(layers.If(*bodies), condition, *given)


@operator("WHILE", on_codes=True)
def loop(node: Node) -> Outputs:
    def goes_on(build: Builder, values: list[OutputSlot]) -> OutputSlot:
        outputs = node.subgraph.call(node.options.integer(0), build, values)
        require(len(outputs) == 1, f"its condition must be one tensor, but is {len(outputs)}")
        return outputs[0]

    given = node.required()
    body, inputs = node.body(2 + len(given))
    carried = node.subgraph.call(node.options.integer(1), body, inputs[2:])
    layer = layers.Loop(body.close([goes_on(body, carried), *carried]), len(given))
    return node.add_many(layer, ENDLESS, goes_on(node, given), *given)


@operator("STABLEHLO_COMPOSITE", on_codes=True)
def composite(node: Node) -> Outputs:
    """A named pattern, which comes with a subgraph that spells it out."""
    return node.subgraph.call(node.options.integer(1), node, node.required())
