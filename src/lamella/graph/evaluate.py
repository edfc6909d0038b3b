"""The plain evaluator: one layer after another, in NumPy."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeAlias

import numpy as np

from lamella.errors import InputError, ModelError, UnsupportedError
from lamella.graph.description import Array, TensorDescription
from lamella.graph.layer import Layer, OutputSlot
from lamella.graph.network import Network
from lamella.graph.terminals import Input, Output

Call: TypeAlias = Callable[[Network, Sequence[Any]], list[Any]]


class ControlFlow(Layer):
    """A layer that runs networks of its own. A body reads nothing but its own inputs."""

    def execute(self, inputs: Sequence[Any], call: Call) -> list[Any]:
        """Compute the outputs, running each body through `call`, which may have compiled it."""
        raise NotImplementedError

    def choose(self, inputs: Sequence[TensorDescription]) -> Network | None:
        """The body that can take this layer's place, reading all of its inputs but the first."""
        return None

    def describe(self, inputs: Sequence[TensorDescription]) -> list[TensorDescription]:
        return [TensorDescription.unknown()] * self.output_count

    def forward(self, inputs: Sequence[Array]) -> list[Array]:
        return self.execute(inputs, evaluate)


def evaluate(network: Network, inputs: Sequence[Any]) -> list[Any]:
    """The network's outputs, given its inputs in order."""
    values = {edge.outputs[0]: x for edge, x in zip(network.inputs, inputs, strict=True)}
    unread: dict[OutputSlot, int] = {}
    for layer in network.ordered():
        if isinstance(layer, Input | Output):
            continue
        arguments = [values[source] for source in layer.sources]
        describe_layer(layer, [TensorDescription.of(argument) for argument in arguments])
        values.update(zip(layer.outputs, run_layer(layer, arguments), strict=True))
        for source in layer.sources:
            unread[source] = unread.get(source, source.reader_count) - 1
            if not unread[source]:
                del values[source]
    return [values[output.sources[0]] for output in network.outputs]


def describe_layer(layer: Layer, inputs: Sequence[TensorDescription]) -> list[TensorDescription]:
    """Apply a layer's shape rule. An error names the layer and what it was given."""
    try:
        outputs = layer.describe(inputs)
    except (ModelError, InputError, UnsupportedError) as error:
        given = ", ".join(map(str, inputs))
        raise type(error)(f"{layer.label} cannot take {given or 'its form'}: {error}") from None
    if len(outputs) != len(layer.outputs):
        raise ModelError(
            f"{layer.label} has {len(layer.outputs)} outputs, "
            f"but its shape rule gives {len(outputs)}"
        )
    return outputs


def run_layer(layer: Layer, inputs: Sequence[Any]) -> list[Any]:
    """Call a layer's `forward`. An error names the layer."""
    with blamed_on(layer), np.errstate(all="ignore"):
        outputs: list[Any] = layer.forward(inputs)
    return [x if x is None or isinstance(x, list) else np.asarray(x) for x in outputs]


@contextmanager
def blamed_on(layer: Layer) -> Iterator[None]:
    try:
        yield
    except (ModelError, InputError, UnsupportedError) as error:
        raise type(error)(f"{layer.label}: {error}") from None
