"""How onnxruntime describes tensors, wraps them and binds them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from lamella.errors import InputError
from lamella.graph import Array, DType, Kind, TensorSpec

_TYPE_NAMES = {"float32": "float", "float64": "double", "object": "string"}


class NodeArg(NamedTuple):
    name: str
    type: str
    shape: list[int | str | None]


class OrtValue:
    """An array in the host's memory."""

    def __init__(self, array: Array) -> None:
        self._array = array

    @classmethod
    def ortvalue_from_numpy(
        cls, numpy_obj: Array, device_type: str = "cpu", device_id: int = 0
    ) -> OrtValue:
        return cls(numpy_obj)

    @classmethod
    def ortvalue_from_shape_and_type(
        cls, shape: Sequence[int], element_type: Any, device_type: str = "cpu", device_id: int = 0
    ) -> OrtValue:
        return cls(np.zeros(shape, element_type))

    def numpy(self) -> Array:
        return self._array

    def shape(self) -> list[int]:
        return list(self._array.shape)

    def data_type(self) -> str:
        return _tensor_type(self._array.dtype)

    def device_name(self) -> str:
        return "cpu"

    def is_tensor(self) -> bool:
        return isinstance(self._array, np.ndarray)

    def update_inplace(self, np_arr: Array) -> None:
        held, given = (f"{x.dtype}{list(x.shape)}" for x in (self._array, np_arr))
        if held != given:
            raise InputError(f"a value of {held} cannot take {given}; make one of that form")
        self._array[...] = np_arr


class IOBinding:
    """Inputs and outputs that are named ahead of `run_with_iobinding`."""

    def __init__(self, session: object) -> None:
        self._inputs: dict[str, Array | OrtValue] = {}
        self._outputs: dict[str, OrtValue | None] = {}
        self._results: list[OrtValue] = []

    def bind_cpu_input(self, name: str, arr_on_cpu: Array) -> None:
        self._inputs[name] = arr_on_cpu

    def bind_ortvalue_input(self, name: str, ortvalue: OrtValue) -> None:
        self._inputs[name] = ortvalue

    def bind_output(self, name: str, device_type: str = "cpu", device_id: int = 0) -> None:
        self._outputs[name] = None

    def bind_ortvalue_output(self, name: str, ortvalue: OrtValue) -> None:
        self._outputs[name] = ortvalue

    def get_outputs(self) -> list[OrtValue]:
        return list(self._results)

    def copy_outputs_to_cpu(self) -> list[Array]:
        return [value.numpy().copy() for value in self._results]

    def clear_binding_inputs(self) -> None:
        self._inputs.clear()

    def clear_binding_outputs(self) -> None:
        self._outputs, self._results = {}, []


def node_arg(spec: TensorSpec) -> NodeArg:
    name = _tensor_type(spec.dtype)
    name = f"seq({name})" if spec.kind == Kind.SEQUENCE else name
    shape = list(spec.shape or ()) if spec.kind == Kind.TENSOR else []
    return NodeArg(spec.name, f"optional({name})" if spec.optional else name, shape)


def _tensor_type(dtype: DType | None) -> str:
    name = "undefined" if dtype is None else dtype.name
    return f"tensor({_TYPE_NAMES.get(name, name.replace('_', ''))})"
