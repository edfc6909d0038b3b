"""A layer's attributes as JSON text, and layers made from parameters."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from lamella.errors import ModelError
from lamella.graph.arguments import check_arguments
from lamella.graph.description import element_type
from lamella.graph.layer import Layer
from lamella.graph.registry import class_named
from lamella.graph.terminals import Constant

_LONGEST = 64  # Elements of an array that are written out. Weights are blobs, not parameters.


def to_text(layer: Layer) -> str:
    identity = {"type": layer.type, "name": layer.name, "backend": layer.backend}
    entries = {key: value for key, value in identity.items() if value} | layer.attributes
    return json.dumps(encoded(entries), ensure_ascii=False)


def from_parameters(
    cls: type[Layer], parameters: Mapping[str, Any] | str, blobs: Sequence[ArrayLike]
) -> Layer:
    values = _entries(parameters)
    type_name = values.get("type")
    if cls is Layer or type_name == cls.__name__:
        chosen = class_named(str(type_name)) if cls is Layer else cls
        if chosen is None:
            raise ModelError(
                f"the parameter 'type' is {type_name!r}; "
                "it must name a class in lamella.layers or a registered one"
            )
        del values["type"]
        name, backend = values.pop("name", ""), values.pop("backend", None)
        layer = chosen.from_parameters(values, blobs)
        layer.name, layer.backend = name, backend
        if layer.custom:
            layer.type = str(type_name)
        return layer
    if issubclass(cls, Constant) and len(blobs) == 1:
        return cls(np.asarray(blobs[0]))
    layer = _construct(cls, {name: _decoded(value) for name, value in values.items()})
    if len(blobs):
        layer.blobs.replace(blobs)
    return layer


def _entries(parameters: Mapping[str, Any] | str) -> dict[str, Any]:
    try:
        found = json.loads(parameters) if isinstance(parameters, str) else parameters
    except (ValueError, RecursionError) as error:
        raise ModelError(f"the parameters are not valid JSON: {error}") from None
    if not isinstance(found, Mapping):
        raise ModelError(f"expected a dict of parameters, got {found!r:.60}")
    return dict(found)


def _construct(cls: type[Layer], values: dict[str, Any]) -> Layer:
    if cls.__init__ is object.__init__:
        layer = cls()
        for name, value in values.items():
            # Parameters come from model files, which must not be able to replace a method.
            if name.startswith("_") or hasattr(Layer, name) or callable(getattr(cls, name, None)):
                raise ModelError(
                    f"{cls.__name__} cannot have a parameter named {name!r}; "
                    "give the class a from_parameters method that renames it"
                )
            setattr(layer, name, value)
        return layer
    check_arguments(cls, 0, tuple(values))
    return cls(**values)


def encoded(value: Any) -> Any:
    """An attribute in the types that JSON has."""
    if isinstance(value, np.ndarray):
        form = {"dtype": value.dtype.name, "shape": value.shape}
        return form | ({"values": encoded(value.tolist())} if value.size <= _LONGEST else {})
    if isinstance(value, Mapping):
        return {str(key): encoded(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [encoded(item) for item in value]
    if isinstance(value, np.generic):
        return encoded(value.item())
    if isinstance(value, np.dtype) or (isinstance(value, type) and issubclass(value, np.generic)):
        return np.dtype(value).name
    if isinstance(value, str | int | float | None):
        return value
    return {"python": getattr(value, "__name__", type(value).__name__)}


def _decoded(value: Any) -> Any:
    if isinstance(value, list):
        return tuple(map(_decoded, value))
    if not isinstance(value, dict):
        return value
    if value.keys() == {"dtype", "shape", "values"}:
        return np.array(value["values"], element_type(value["dtype"])).reshape(value["shape"])
    if value.keys() in ({"dtype", "shape"}, {"python"}):
        raise ModelError(f"text does not carry {value}; pass the object itself in a dict")
    return value
