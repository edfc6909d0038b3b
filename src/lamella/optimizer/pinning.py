"""Keeping rewrites from merging layers that are pinned apart, or are not what they seem."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

from lamella.graph import Constant, Layer, Network, Output, OutputSlot, TensorDescription


class _Fence(Layer):
    """A layer that no rewrite knows, and so none looks past."""

    @property
    def deterministic(self) -> bool:
        return False

    def describe(self, inputs: Sequence[TensorDescription]) -> list[TensorDescription]:
        return [replace(inputs[0], value=None)]


def _region(layer: Layer) -> object:
    return layer if layer.redefines else layer.backend


@contextmanager
def fenced(network: Network) -> Iterator[None]:
    """For a while, have a fence on every connection between two regions."""
    fences: dict[tuple[OutputSlot, object], OutputSlot] = {}
    pinned = any(map(_region, network))
    for slot in (slot for layer in network for slot in layer.inputs) if pinned else ():
        source, pin = slot.source, _region(slot.layer)
        # Weights and sizes stay in sight, since rewrites need them and no back end computes them.
        known = isinstance(source.layer, Constant) or (
            source.description is not None and source.description.value is not None
        )
        if _region(source.layer) != pin and not known and not isinstance(slot.layer, Output):
            if (source, pin) not in fences:
                fences[source, pin] = network.add(_Fence(), source).outputs[0]
                fences[source, pin].description = source.description
            slot.connect(fences[source, pin])
    yield
    for fence in fences.values():
        if fence.layer.network is network:
            fence.redirect(fence.layer.sources[0])
            network.remove(fence.layer)
