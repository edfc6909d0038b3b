"""Reading and checking what is passed to `Network.add` and its siblings."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from lamella.errors import ModelError
from lamella.graph.description import Array, DeclaredShape
from lamella.graph.layer import Layer
from lamella.graph.slots import OutputSlot

if TYPE_CHECKING:
    from lamella.graph.network import Network

Source: TypeAlias = OutputSlot | Layer | ArrayLike


def check_new(layer: object) -> None:
    if not isinstance(layer, Layer):
        raise ModelError(f"expected a layer such as layers.Activation('relu'), got {layer!r}")
    if layer.network is not None:
        raise ModelError(f"{layer.label} is already in a network; add a clone() of it")
    if type(layer).__eq__ is not object.__eq__:
        raise ModelError(f"layers compare by identity; remove __eq__ from {layer.type}")


def arity_fault(layer: Layer, count: int) -> str | None:
    least, most = layer.arity
    if least <= count and (most is None or count <= most):
        return None
    wanted = least if least == most else f"{least} to {most or 'any number of'}"
    return f"{layer.label} takes {wanted} inputs, but got {count}"


def with_blobs(inputs: Sequence[Any], blobs: Iterable[tuple[int | None, Any]]) -> list[Any]:
    """The inputs with each blob at its place, or else last."""
    merged = list(inputs)
    for place, blob in blobs:
        merged.insert(len(merged) if place is None else place, blob)
    return merged


def tensor_of(network: Network, source: Source) -> OutputSlot:
    """The tensor that an input of `add` stands for. An array becomes a new constant."""
    if isinstance(source, Layer):
        if len(source.outputs) != 1:
            raise ModelError(
                f"{source.label} has {len(source.outputs)} outputs in a network; "
                "add it first, and pass one of its .outputs"
            )
        source = source.outputs[0]
    if type(source) is str:  # NumPy's strings are constants.
        return network.tensor(source)
    if isinstance(source, list | tuple) and any(
        isinstance(item, Layer | OutputSlot) for item in source
    ):
        raise ModelError("pass tensors one by one and not in a list, as in add(layer, *tensors)")
    if not isinstance(source, OutputSlot):
        return network.add_constant(source)
    if source.layer.network is not network:
        raise ModelError(f"{source.layer.label} is not in this network")
    return source


def constant_array(value: ArrayLike) -> Array:
    try:
        return np.asarray(value)
    except ValueError as error:
        raise ModelError(f"a constant must be an array, but got {value!r:.60}: {error}") from None


def declared_shape(name: str, shape: Sequence[int | str | None]) -> DeclaredShape:
    def valid(size: object) -> bool:
        return (
            int(size) >= 0 if isinstance(size, int | np.integer) else isinstance(size, str | None)
        )

    if not isinstance(shape, tuple | list) or not all(map(valid, shape)):
        raise ModelError(
            f"input {name!r} has the shape {shape!r}; "
            "give a tuple whose sizes are whole numbers from 0 up, names, or None"
        )
    return tuple(size if isinstance(size, str | None) else int(size) for size in shape)
