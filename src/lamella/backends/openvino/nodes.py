"""Layers that are built from OpenVINO's own operations, since its ONNX reader gets them wrong."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeAlias

import numpy as np

from lamella import layers
from lamella.backends.openvino.library import openvino
from lamella.graph import Layer

# From the outputs of other nodes to nodes or their outputs, as a custom layer's `openvino_node`.
NodeBuilder: TypeAlias = Callable[[Sequence[Any]], Any]

_REDUCTIONS = {"add": "sum", "mul": "prod"}


def builder_for(layer: Layer) -> NodeBuilder | None:
    build = _BUILDERS.get(type(layer))
    return layer.node_builder("openvino") if build is None else partial(build, layer)


def _node(name: str, *inputs: Any, **attributes: Any) -> Any:
    ov = openvino()
    nodes = [
        x if isinstance(x, ov.Output | ov.Node) else ov.op.Constant(np.array(x)) for x in inputs
    ]
    return ov.utils.node_factory.NodeFactory("opset15").create(name, nodes, attributes)


def _scatter(layer: layers.Scatter, inputs: Sequence[Any]) -> Any:
    reduction = _REDUCTIONS.get(layer.reduction, str(layer.reduction))
    if layer.mode == "nd":
        return _node("ScatterNDUpdate", *inputs, reduction=reduction)
    return _node(
        "ScatterElementsUpdate", *inputs, layer.axis, reduction=reduction, use_init_val=True
    )


_BUILDERS: dict[type[Layer], Callable[[Any, Sequence[Any]], Any]] = {}
