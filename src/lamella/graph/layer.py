"""A layer, and the slots that connect it to others."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Iterable, Sequence
from enum import StrEnum
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Self

from lamella.errors import ModelError
from lamella.formula.expression import Tensor
from lamella.graph.description import Array, TensorDescription
from lamella.sizes import Size, product

if TYPE_CHECKING:
    from lamella.graph.network import Network


class Origin(NamedTuple):
    """A node of the user's model."""

    name: str
    type: str


class OutputSlot:
    """A tensor: one output of a layer, which any number of input slots may read."""

    __slots__ = ("_readers", "description", "index", "layer", "name")

    def __init__(self, layer: Layer, index: int, name: str) -> None:
        self.layer, self.index, self.name = layer, index, name
        self.description: TensorDescription | None = None  # Set while planning for an input size.
        self._readers: dict[InputSlot, None] = {}

    @property
    def readers(self) -> list[InputSlot]:
        return list(self._readers)

    @property
    def reader_count(self) -> int:
        return len(self._readers)

    @property
    def described(self) -> TensorDescription:
        """The description, for code that runs only on planned networks."""
        assert self.description is not None
        return self.description

    def redirect(self, to: OutputSlot) -> None:
        """Make every reader of this tensor read another."""
        for reader in self.readers:
            reader.connect(to)

    def __repr__(self) -> str:
        return f"<output {self.index} of {self.layer.label}>"


class InputSlot:
    """One input of a layer, which reads one output slot."""

    __slots__ = ("_source", "index", "layer")

    def __init__(self, layer: Layer, index: int) -> None:
        self.layer, self.index = layer, index
        self._source: OutputSlot | None = None

    @property
    def connected(self) -> bool:
        return self._source is not None

    @property
    def source(self) -> OutputSlot:
        if self._source is None:
            raise ModelError(f"input {self.index} of {self.layer.label} is not connected")
        return self._source

    def connect(self, source: OutputSlot) -> None:
        if source.layer.network is not self.layer.network:
            raise ModelError(
                f"{self.layer.label} cannot read {source.layer.label}: it is not in this network"
            )
        self.disconnect()
        self._source = source
        source._readers[self] = None

    def disconnect(self) -> None:
        if self._source is not None:
            del self._source._readers[self]
            self._source = None

    def __repr__(self) -> str:
        return f"<input {self.index} of {self.layer.label}>"


class Layer:
    """One operation: its attributes, its shape rule, its NumPy meaning and its formula.

    Subclasses are usually dataclasses (with `eq=False`) whose fields are the attributes. A layer's
    place in its network lives in `__slots__`, so that `vars(layer)` is the attributes alone.
    """

    __slots__ = ("__dict__", "inputs", "name", "network", "origins", "outputs")

    arity: ClassVar[tuple[int, int | None]] = (1, 1)  # The least and the most inputs.

    name: str
    network: Network | None
    inputs: list[InputSlot]
    outputs: list[OutputSlot]
    origins: tuple[Origin, ...]  # The node that this layer came from, then those merged into it.

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        layer = super().__new__(cls)
        layer.name, layer.network, layer.origins = "", None, ()
        layer.inputs, layer.outputs = [], []
        return layer

    # What a kind of layer defines.

    @property
    def output_count(self) -> int:
        return 1

    @property
    def deterministic(self) -> bool:
        """Whether equal inputs give equal outputs, so that the layer may be folded or shared."""
        return True

    def describe(self, inputs: Sequence[TensorDescription]) -> list[TensorDescription]:
        """The shape rule. It raises ModelError for all that `forward` could not compute."""
        return [TensorDescription(x.shape, x.dtype) for x in inputs[: self.output_count]]

    def forward(self, inputs: Sequence[Array]) -> list[Array]:
        """The outputs in plain NumPy. Inputs are read-only, and outputs may be views of them."""
        raise ModelError(f"{self.type} defines no forward method")

    def formula(
        self, inputs: Sequence[Tensor], described: Sequence[TensorDescription]
    ) -> list[Tensor] | None:
        """Each output element as an expression, or None if the layer has no such form.

        `described` is what `describe` was given, for the inputs that hold sizes or axes.
        """
        return None

    def settle(self, inputs: Sequence[TensorDescription]) -> Layer | None:
        """A plainer layer that does the same for such inputs, reading only the first of them."""
        return None

    def fold_sizes(self, inputs: Sequence[TensorDescription]) -> list[Array] | None:
        """The outputs as arrays of sizes, if they follow from what is known of the inputs."""
        return None

    def operations(
        self, inputs: Sequence[TensorDescription], outputs: Sequence[TensorDescription]
    ) -> Size:
        """The arithmetic of one run, a multiply-add counting as two."""
        return sum(product(output.shape) for output in outputs)

    # What all layers share.

    @property
    def type(self) -> str:
        return type(self).__name__

    @property
    def attributes(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if not name.startswith("_")}

    @property
    def sources(self) -> list[OutputSlot]:
        return [slot.source for slot in self.inputs]

    @property
    def label(self) -> str:
        """How messages name the layer: as the user's model does."""
        name, type_name = self.origins[0] if self.origins else (self.name, self.type)
        return f"layer {name!r} ({type_name})" if name else f"a {type_name} layer"

    def absorb(self, others: Iterable[Layer]) -> None:
        """Record that this layer now does the work of others too."""
        merged = (origin for other in others for origin in other.origins)
        self.origins = tuple(dict.fromkeys((*self.origins, *merged)))

    def clone(self) -> Self:
        """An unconnected layer with the same name, origins and attributes."""
        twin = type(self).__new__(type(self))
        vars(twin).update(vars(self))
        twin.name, twin.origins = self.name, self.origins
        return twin

    def __setattr__(self, name: str, value: Any) -> None:
        choices = _choice_fields(type(self)).get(name)  # type: ignore[arg-type]
        if choices is not None:
            if value not in list(choices):
                raise ModelError(
                    f"{self.type} has no {name} {value!r}; choose from {', '.join(choices)}"
                )
            value = choices(value)
        super().__setattr__(name, value)


@functools.cache
def _choice_fields(cls: Any) -> dict[str, type[StrEnum]]:
    fields = dataclasses.fields(cls) if dataclasses.is_dataclass(cls) else ()
    types = {field.name: field.type for field in fields}
    return {name: t for name, t in types.items() if isinstance(t, type) and issubclass(t, StrEnum)}
