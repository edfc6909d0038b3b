"""Networks, layers, slots and tensor descriptions, and the plain evaluator."""

from lamella.graph.description import (
    Array,
    DeclaredShape,
    DType,
    Kind,
    Shape,
    TensorDescription,
    TensorSpec,
    ValueNeeded,
    element_type,
)
from lamella.graph.evaluate import Call, ControlFlow, describe_layer, evaluate, run_layer
from lamella.graph.layer import Layer, Origin
from lamella.graph.network import Network, bodies_of
from lamella.graph.registry import register_layer, unregister_layer
from lamella.graph.slots import InputSlot, OutputSlot
from lamella.graph.terminals import (
    Constant,
    Input,
    Output,
    SizeConstant,
    constant_value,
    is_terminal,
)

__all__ = [
    "Array",
    "Call",
    "Constant",
    "ControlFlow",
    "DType",
    "DeclaredShape",
    "Input",
    "InputSlot",
    "Kind",
    "Layer",
    "Network",
    "Origin",
    "Output",
    "OutputSlot",
    "Shape",
    "SizeConstant",
    "TensorDescription",
    "TensorSpec",
    "ValueNeeded",
    "bodies_of",
    "constant_value",
    "describe_layer",
    "element_type",
    "evaluate",
    "is_terminal",
    "register_layer",
    "run_layer",
    "unregister_layer",
]
