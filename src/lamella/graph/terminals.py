"""The layers at a network's edges: where tensors enter, leave, or are known already."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from lamella.errors import ModelError
from lamella.graph.description import (
    Array,
    DeclaredShape,
    DType,
    Kind,
    TensorDescription,
    TensorSpec,
    element_type,
)
from lamella.graph.layer import Layer
from lamella.graph.slots import OutputSlot


@dataclass(eq=False)
class _Edge(Layer):
    shape: DeclaredShape | None = None
    dtype: DType | None = None
    kind: Kind = Kind.TENSOR
    optional: bool = False

    @property
    def spec(self) -> TensorSpec:
        return TensorSpec(self.name, self.dtype, self.shape, self.kind, self.optional)


class Input(_Edge):
    """A tensor that the caller supplies. What it declares is checked on every run."""

    arity = (0, 0)

    @property
    def spec(self) -> TensorSpec:
        usual = {} if self.network is None else self.network.metadata.usual_shapes
        return replace(super().spec, usual_shape=usual.get(self.name))


class Output(_Edge):
    """A tensor that the caller receives. What it declares is only a hint."""

    @property
    def output_count(self) -> int:
        return 0


@dataclass(eq=False)
class Constant(Layer):
    """A weight or another fixed tensor.

    It copies an array that could still be written to, and shares a read-only one. Assign a new
    array to `value` to change it.
    """

    value: Array

    arity = (0, 0)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "value":
            value = np.asarray(value)
            value = value.astype(element_type(value.dtype), copy=value.flags.writeable)
            value.flags.writeable = False
            vars(self)["_digest"] = []  # A list, so that clones share the work of filling it.
        super().__setattr__(name, value)

    def __reduce__(self) -> tuple[Any, ...]:
        return *super().__reduce__(), True

    def __setstate__(self, state: bool) -> None:
        self.value.flags.writeable = False  # Older pickle protocols forget that.

    @property
    def digest(self) -> str:
        """A hash of the type, shape and elements."""
        cell: list[str] = vars(self)["_digest"]
        if not cell:
            cell.append(digest_of(self.value))
        return cell[0]

    def describe(self, inputs: Sequence[TensorDescription]) -> list[TensorDescription]:
        return [TensorDescription.of(self.value)]

    def forward(self, inputs: Sequence[Array]) -> list[Array]:
        return [self.value]


@dataclass(eq=False)
class SizeConstant(Layer):
    """What a shape subgraph folds to during planning: a short integer tensor of traced sizes."""

    value: Array
    dtype: DType

    arity = (0, 0)

    def describe(self, inputs: Sequence[TensorDescription]) -> list[TensorDescription]:
        return [TensorDescription(self.value.shape, self.dtype, self.value)]

    def forward(self, inputs: Sequence[Array]) -> list[Array]:
        raise ModelError("a SizeConstant has a value only in a plan that is bound to input sizes")


class Dead(Layer):
    """Stands, in a plan, for the tensors on the paths that no Switch took."""

    arity = (0, 0)

    def describe(self, inputs: Sequence[TensorDescription]) -> list[TensorDescription]:
        return [TensorDescription.of(None)]

    def forward(self, inputs: Sequence[Array]) -> list[Any]:
        return [None]


def is_terminal(layer: Layer) -> bool:
    """Whether a layer only holds or passes on a tensor, and so needs no back end."""
    return isinstance(layer, Input | Output | Constant | SizeConstant)


def constant_value(tensor: OutputSlot) -> Array | None:
    """The tensor's value, if a Constant produces it."""
    return tensor.layer.value if isinstance(tensor.layer, Constant) else None


def digest_of(array: Array) -> str:
    digest = hashlib.sha256(f"{array.dtype.name}{array.shape}".encode())
    if array.dtype.hasobject:
        digest.update(repr(array.tolist()).encode())
    else:
        digest.update(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
    return digest.hexdigest()
