"""The state of reading one graph or function call: what each tensor name stands for."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from onnx import AttributeProto, FunctionProto, NodeProto, OperatorSetIdProto

from lamella.errors import ModelError
from lamella.formats.onnx.blocking import Blocking
from lamella.formats.onnx.tensors import TensorReader
from lamella.graph import Array, Layer, Network, Origin, OutputSlot, TensorSpec, constant_value


@dataclass
class Scope:
    """One graph or one call of a function, as it is built into `network`."""

    functions: Mapping[tuple[str, str, str], FunctionProto]  # By domain, name and overload.
    reader: TensorReader
    network: Network
    opsets: Mapping[str, int]
    # These four are set inside a function.
    prefix: str = ""
    origin: Origin | None = None
    arguments: Mapping[str, AttributeProto] = field(default_factory=dict)
    calls: tuple[FunctionProto, ...] = ()

    tensors: dict[str, OutputSlot | None] = field(default_factory=dict)
    reserved: set[str] = field(default_factory=set)  # The names that the model gives to tensors.
    # The initializers that a run may replace, by their constants' GUIDs. All scopes share this.
    overridable: dict[int, TensorSpec] = field(default_factory=dict)
    blocking: Blocking | None = None  # For a graph that has onnxruntime's blocked layout.

    def constant(self, name: str) -> Array | None:
        tensor = self.tensors.get(name)
        return None if tensor is None else constant_value(tensor)

    def attributes_of(self, proto: NodeProto) -> dict[str, AttributeProto]:
        """A node's attributes, with the arguments of the call in place of references to them."""
        pairs = (
            (a.name, self.arguments.get(a.ref_attr_name) if a.ref_attr_name else a)
            for a in proto.attribute
        )
        return {name: value for name, value in pairs if value is not None}

    def add_named(self, layer: Layer, name: str) -> OutputSlot:
        layer.name = name
        slot = self.network.add(layer).outputs[0]
        slot.name = name
        return slot

    def unreserved(self, name: str) -> str:
        while name in self.reserved:
            name += "'"
        return name

    def define(self, name: str, tensor: OutputSlot | None) -> None:
        if not name or not isinstance(name, str):
            raise ModelError(f"a tensor has the name {name!r}; names must be text, and not empty")
        if name in self.tensors:
            raise ModelError(f"the tensor {name!r} is defined twice; names must be unique")
        self.tensors[name] = tensor

    def look_up(self, name: str) -> OutputSlot | None:
        if name and name not in self.tensors:
            raise ModelError(f"it reads {name!r}, which is no input, weight or output of a node")
        return self.tensors.get(name)


def opsets_of(imports: Iterable[OperatorSetIdProto]) -> dict[str, int]:
    return {"" if i.domain == "ai.onnx" else i.domain: i.version for i in imports}
