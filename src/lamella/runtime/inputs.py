"""Checking what a caller passes to `run`, and making sure that results are the caller's own."""

import sys
from collections.abc import Mapping, Sequence
from numbers import Integral, Real
from typing import Any

import ml_dtypes
import numpy as np

from lamella.backends import DeviceTensor
from lamella.errors import InputError
from lamella.formula.operations import kind_of
from lamella.graph import Array, DeclaredShape, DType, Kind, TensorSpec, conditions, element_type
from lamella.graph.metadata import Metadata
from lamella.runtime.devices import as_device_tensor, device_of


def check_inputs(specs: Sequence[TensorSpec], given: Mapping[str, Any]) -> list[Any]:
    """The inputs in the model's order, converted to the declared types."""
    if type(given) is not dict and not isinstance(given, Mapping):
        raise InputError(
            f"expected a dict of inputs by name, but got {type(given).__name__}; {_expected(specs)}"
        )
    if len(given) != len(specs) or any(spec.name not in given for spec in specs):
        _check_names(specs, given)
    return [_check(spec, given.get(spec.name)) for spec in specs]


def check_conditions(metadata: Metadata, specs: Sequence[TensorSpec], values: list[Any]) -> None:
    """Hold the inputs to what the model's exporter assumed of their sizes."""
    if assumed := metadata.properties.get(conditions.PROPERTY):
        given = zip(specs, values, strict=True)
        conditions.check(assumed, tuple((s.name, x.shape) for s, x in given if hasattr(x, "shape")))


def check_shape(spec: TensorSpec, shape: Sequence[int | str | None]) -> None:
    if spec.shape is None:
        return
    if len(shape) != len(spec.shape):
        raise InputError(
            f"input {spec.name!r} must have rank {len(spec.shape)}, as {spec}, but got the shape "
            f"{list(shape)} of rank {len(shape)}; add or remove axes"
        )
    for axis, size in enumerate(spec.shape):
        if size != shape[axis] and isinstance(size, int):
            raise InputError(
                f"input {spec.name!r} must be {spec}, but got the shape {list(shape)}; "
                f"give axis {axis} the size {size}{_other_layout(spec.shape, shape)}"
            )


def _other_layout(declared: DeclaredShape, shape: Sequence[int | str | None]) -> str:
    """Advice for the commonest mistake: channels last for channels first, or the reverse."""
    for order in ((0, 3, 1, 2), (0, 2, 3, 1)) if len(shape) == 4 else ():
        permuted = zip(declared, order, strict=True)
        if all(size == shape[axis] for size, axis in permuted if isinstance(size, int)):
            return f", perhaps with .transpose{order}"
    return ""


def owned(outputs: Sequence[Any], inputs: Sequence[Any]) -> list[Any]:
    """The outputs, with copies of any that share memory with an input, a weight or each other."""
    taken = {id(x) for value in inputs for x in (value if type(value) is list else (value,))}

    def own(x: Any) -> Any:
        if type(x) is not np.ndarray:
            if isinstance(x, DeviceTensor):
                return x.owner
            if type(x) is list and x and type(x[0]) is dict:  # ZipMap makes them anew.
                return x
            return None if x is None else [own(item) for item in x]
        if id(x) in taken or not (x.flags.owndata and x.flags.carray):
            return x.copy()
        taken.add(id(x))
        return x

    return [own(x) for x in outputs]


def _check_names(specs: Sequence[TensorSpec], given: Mapping[str, Any]) -> None:
    names = {spec.name for spec in specs}
    if unknown := [name for name in given if name not in names]:
        raise InputError(f"the model has no input {_quoted(unknown)}; {_expected(specs)}")
    if missing := [spec.name for spec in specs if spec.name not in given and not spec.optional]:
        raise InputError(f"input {_quoted(missing)} is missing; {_expected(specs)}")


def _check(spec: TensorSpec, value: Any) -> Any:
    if value is None and spec.optional:
        return None
    if spec.kind != Kind.TENSOR and spec.kind.is_map:
        return _as_map(spec, value)
    if spec.kind == Kind.SEQUENCE:
        if not isinstance(value, list | tuple):
            raise InputError(
                f"input {spec.name!r} must be a {spec}, but got {type(value).__name__}; "
                "pass a list of arrays"
            )
        return [_as_array(spec, item) for item in value]
    if type(value) is not np.ndarray or value.dtype != spec.dtype:
        value = as_device_tensor(spec, value) if device_of(value) else _as_array(spec, value)
    if value.shape != spec.shape:
        check_shape(spec, value.shape)
    return value


def _as_map(spec: TensorSpec, value: Any) -> dict[Any, Any]:
    # onnxruntime also takes a list of one.
    given = value[0] if isinstance(value, list) and len(value) == 1 else value
    keys = str if spec.kind == Kind.STRING_MAP else Integral
    kind = "f" if spec.dtype is None else kind_of(spec.dtype)
    values = {"s": str, "i": Integral}.get(kind, Real)
    if not isinstance(given, Mapping):
        raise InputError(f"input {spec.name!r} must be a {spec}; pass one dict, not {value!r:.60}")
    for key, item in given.items():
        if not (isinstance(key, keys) and isinstance(item, values)):
            raise InputError(f"input {spec.name!r} must be a {spec}, but has {key!r}: {item!r:.60}")
    return dict(given)


def _as_array(spec: TensorSpec, value: Any) -> Array:
    try:
        if (
            str(getattr(value, "dtype", "")) == "torch.bfloat16"
        ):  # PyTorch gives NumPy no such type.
            value = value.view(sys.modules["torch"].int16).numpy().view(ml_dtypes.bfloat16)
        array = np.asarray(value)
    except (ValueError, TypeError, RuntimeError) as error:
        raise InputError(f"input {spec.name!r} cannot be read as an array: {error}") from None
    dtype = element_type(array.dtype) if spec.dtype is None else spec.dtype
    if array.dtype.hasobject and not all(isinstance(x, str | bytes) for x in array.flat):
        raise InputError(f"input {spec.name!r} must be {spec}, but got {type(value).__name__}")
    if array.dtype == dtype:
        return array
    if _family(array.dtype) != _family(dtype) and (array.size or isinstance(value, np.ndarray)):
        raise InputError(
            f"input {spec.name!r} must be {dtype}, but got {array.dtype}; "
            f"if that is what you mean, convert it with .astype('{dtype}')"
        )
    with np.errstate(all="ignore"):
        converted = array.astype(dtype)
    if not _fits(array, converted):
        raise InputError(
            f"input {spec.name!r} must be {dtype}, but got {array.dtype} values that do not fit it"
        )
    return converted


def _family(dtype: DType) -> str:
    other = dtype.kind in "cmM" or dtype.names is not None or dtype.name.startswith("void")
    return dtype.kind if other else kind_of(dtype)


def _fits(original: Array, converted: Array) -> bool:
    match _family(converted.dtype):
        case "f":
            return bool((np.isfinite(converted) == np.isfinite(original)).all())
        case "i":
            same_sign = (converted < 0) == (original < 0)
            return bool((same_sign & (converted.astype(original.dtype) == original)).all())
    return True


def _expected(specs: Sequence[TensorSpec]) -> str:
    return "the model takes " + (", ".join(f"{s.name!r}: {s}" for s in specs) or "no inputs")


def _quoted(names: Sequence[object]) -> str:
    return ", ".join(map(repr, names))
