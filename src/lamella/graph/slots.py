"""The slots that connect layers."""

from __future__ import annotations

from typing import TYPE_CHECKING

from lamella.errors import ModelError
from lamella.graph.description import TensorDescription

if TYPE_CHECKING:
    from lamella.graph.layer import Layer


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
            raise ModelError(f"{self.label} is not connected")
        return self._source

    @property
    def label(self) -> str:
        labels = self.layer.input_labels[self.index : self.index + 1]
        return f"input {self.index}{''.join(f' ({x})' for x in labels)} of {self.layer.label}"

    def connect(self, source: OutputSlot) -> None:
        if source.layer.network is not self.layer.network:
            raise ModelError(
                f"{self.layer.label} cannot read {source.layer.label}: it is not in this network"
            )
        self.disconnect()
        self._source = source
        source._readers[self] = None

    def disconnect(self) -> None:
        if self.layer.network is not None:
            self.layer.network._edited()
        if self._source is not None:
            del self._source._readers[self]
            self._source = None

    def __repr__(self) -> str:
        return f"<input {self.index} of {self.layer.label}>"
