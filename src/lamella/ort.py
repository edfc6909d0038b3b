"""Stands in for `onnxruntime`: write `from lamella import ort as onnxruntime`."""

from __future__ import annotations

import os
import threading
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from lamella import formats, runtime
from lamella.backends import registry
from lamella.errors import BackendError, InputError, UnsupportedError
from lamella.graph import Array, DType, Kind, Network, TensorSpec

__all__ = [
    "ExecutionMode",
    "ExecutionOrder",
    "GraphOptimizationLevel",
    "IOBinding",
    "InferenceSession",
    "ModelMetadata",
    "NodeArg",
    "OrtValue",
    "RunOptions",
    "SessionOptions",
    "disable_telemetry_events",
    "get_all_providers",
    "get_available_providers",
    "get_device",
    "set_default_logger_severity",
    "set_default_logger_verbosity",
]

__version__ = "1.22.0"  # Of the interface, for programs that check it.

_CPU, _CUDA = "CPUExecutionProvider", "CUDAExecutionProvider"
_BACKENDS = {_CUDA: ("cuda",), _CPU: ("cpu", "reference")}
_TYPE_NAMES = {"float32": "float", "float64": "double", "object": "string"}

_Providers: TypeAlias = Sequence[str | tuple[str, Mapping[str, Any]]] | None


class GraphOptimizationLevel(IntEnum):
    ORT_DISABLE_ALL = 0
    ORT_ENABLE_BASIC = 1
    ORT_ENABLE_EXTENDED = 2
    ORT_ENABLE_LAYOUT = 3
    ORT_ENABLE_ALL = 99


class ExecutionMode(IntEnum):
    ORT_SEQUENTIAL = 0
    ORT_PARALLEL = 1


class ExecutionOrder(IntEnum):
    DEFAULT = 0
    PRIORITY_BASED = 1
    MEMORY_EFFICIENT = 2


@dataclass(slots=True)
class SessionOptions:
    """The first three act. The rest tune parts of onnxruntime that Lamella does not have."""

    intra_op_num_threads: int = 0
    graph_optimization_level: int = GraphOptimizationLevel.ORT_ENABLE_ALL
    optimized_model_filepath: str | os.PathLike[str] = ""
    inter_op_num_threads: int = 0
    execution_mode: int = ExecutionMode.ORT_SEQUENTIAL
    execution_order: int = ExecutionOrder.DEFAULT
    enable_cpu_mem_arena: bool = True
    enable_mem_pattern: bool = True
    enable_mem_reuse: bool = True
    enable_profiling: bool = False
    profile_file_prefix: str = "onnxruntime_profile_"
    log_severity_level: int = -1
    log_verbosity_level: int = 0
    logid: str = ""
    use_deterministic_compute: bool = False
    use_per_session_threads: bool = True
    _entries: dict[str, str] = field(default_factory=dict, repr=False)
    _sizes: dict[str, int] = field(default_factory=dict, repr=False)

    def add_session_config_entry(self, key: str, value: str) -> None:
        self._entries[key] = value

    def get_session_config_entry(self, key: str) -> str:
        if key not in self._entries:
            raise InputError(f"the options have no entry {key!r}; they have {list(self._entries)}")
        return self._entries[key]

    def add_free_dimension_override_by_name(self, dim_name: str, dim_value: int) -> None:
        self._sizes[dim_name] = dim_value

    def register_custom_ops_library(self, path: str) -> None:
        raise UnsupportedError(
            f"Lamella cannot load the operators in {path}; define them with lamella.register_layer"
        )


@dataclass(slots=True)
class RunOptions:
    """A run that starts with `terminate` set is refused. The rest have no effect."""

    terminate: bool = False
    log_severity_level: int = -1
    log_verbosity_level: int = 0
    logid: str = ""
    only_execute_path_to_fetches: bool = False
    _entries: dict[str, str] = field(default_factory=dict, repr=False)

    def add_run_config_entry(self, key: str, value: str) -> None:
        self._entries[key] = value

    def get_run_config_entry(self, key: str) -> str | None:
        return self._entries.get(key)


class NodeArg(NamedTuple):
    name: str
    type: str
    shape: list[int | str | None]


class ModelMetadata(NamedTuple):
    producer_name: str
    graph_name: str
    graph_description: str
    domain: str
    description: str
    version: int
    custom_metadata_map: dict[str, str]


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

    def __init__(self, session: InferenceSession) -> None:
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


class InferenceSession:
    """A compiled model. `engine` is the `lamella.Engine` behind it."""

    def __init__(
        self,
        path_or_bytes: str | os.PathLike[str] | bytes | Network,
        sess_options: SessionOptions | None = None,
        providers: _Providers = None,
        provider_options: object = None,
        **ignored: object,
    ) -> None:
        self._source, self._options = path_or_bytes, sess_options or SessionOptions()
        if self._options.enable_profiling:
            warnings.warn("enable_profiling has no effect; use `lamella profile`", stacklevel=2)
        self.set_providers(providers)

    def set_providers(self, providers: _Providers = None, provider_options: object = None) -> None:
        """Compile for these providers. One that is missing is passed over, with a warning."""
        listed = [providers] if isinstance(providers, str) else providers or ()
        asked = [entry if isinstance(entry, str) else entry[0] for entry in listed]
        usable = [name for name in dict.fromkeys([*asked, _CPU]) if _works(name)]
        if missing := [name for name in asked if name not in usable]:
            warnings.warn(f"{', '.join(missing)} is not available; using {usable}", stacklevel=2)
        source, options, shapes = self._source, self._options, {}
        if options._sizes or options.optimized_model_filepath:
            source = source if isinstance(source, Network) else formats.load(source)
            shapes = {
                edge.name: [
                    options._sizes.get(x, x) if isinstance(x, str) else x for x in edge.shape
                ]
                for edge in source.inputs
                if edge.shape
            }
            if options.optimized_model_filepath:
                formats.save(source, options.optimized_model_filepath)
        self.engine = runtime.compile(
            source,
            backends=[backend for name in usable for backend in _BACKENDS[name]],
            threads=options.intra_op_num_threads if options.intra_op_num_threads > 0 else None,
            fusion=int(options.graph_optimization_level) != GraphOptimizationLevel.ORT_DISABLE_ALL,
            shapes=shapes or None,
        )
        self._providers = usable

    def run(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        run_options: RunOptions | None = None,
    ) -> list[Any]:
        """The outputs of these names, or all of them."""
        if run_options is not None and run_options.terminate:
            raise InputError("the run's options have `terminate` set; clear it to run")
        if isinstance(input_feed, Mapping) and OrtValue in map(type, input_feed.values()):
            input_feed = {k: v.numpy() if type(v) is OrtValue else v for k, v in input_feed.items()}
        outputs = self.engine.run(input_feed)
        if not output_names:
            return list(outputs.values())
        try:
            return [outputs[name] for name in output_names]
        except (KeyError, TypeError):
            raise InputError(
                f"cannot return {output_names!r}; give a list of names from {list(outputs)}"
            ) from None

    def run_async(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        callback: Callable[[list[Any], Any, str], None],
        user_data: Any,
        run_options: RunOptions | None = None,
    ) -> None:
        """Run on another thread, which calls `callback(outputs, user_data, error_message)`."""

        def work() -> None:
            try:
                outputs, problem = self.run(output_names, input_feed, run_options), ""
            except Exception as error:  # The caller would otherwise wait for ever.
                outputs, problem = [], str(error) or repr(error)
            callback(outputs, user_data, problem)

        threading.Thread(target=work).start()

    def run_with_ort_values(
        self,
        output_names: Sequence[str] | None,
        input_dict_ort_values: Mapping[str, OrtValue],
        run_options: RunOptions | None = None,
    ) -> list[OrtValue]:
        return list(map(OrtValue, self.run(output_names, input_dict_ort_values, run_options)))

    def io_binding(self) -> IOBinding:
        return IOBinding(self)

    def run_with_iobinding(
        self, iobinding: IOBinding, run_options: RunOptions | None = None
    ) -> None:
        if not iobinding._outputs:
            raise InputError("no output is bound; call bind_output with each name that you want")
        arrays = self.run(list(iobinding._outputs), iobinding._inputs, run_options)
        pairs = list(zip(iobinding._outputs.values(), arrays, strict=True))
        for bound, array in pairs:
            if bound is not None:
                bound.update_inplace(array)
        iobinding._results = [bound or OrtValue(array) for bound, array in pairs]

    def get_inputs(self) -> list[NodeArg]:
        return list(map(_node_arg, self.engine.inputs))

    def get_outputs(self) -> list[NodeArg]:
        return list(map(_node_arg, self.engine.outputs))

    def get_overridable_initializers(self) -> list[NodeArg]:
        """There are none, since weights are packed when the model is compiled."""
        return []

    def get_modelmeta(self) -> ModelMetadata:
        notes = self.engine.metadata
        return ModelMetadata(
            producer_name=notes.producer,
            graph_name=notes.name,
            graph_description=notes.graph_description,
            domain=notes.domain,
            description=notes.description,
            version=notes.version,
            custom_metadata_map=notes.properties,
        )

    def get_providers(self) -> list[str]:
        return list(self._providers)

    def get_provider_options(self) -> dict[str, dict[str, str]]:
        return {name: {} for name in self._providers}

    def get_session_options(self) -> SessionOptions:
        return self._options

    def disable_fallback(self) -> None:
        """Nothing to do: a run that fails is never tried again on another provider."""


def get_all_providers() -> list[str]:
    return list(_BACKENDS)


def get_available_providers() -> list[str]:
    return list(filter(_works, _BACKENDS))


def get_device() -> str:
    return "GPU" if _works(_CUDA) else "CPU"


def set_default_logger_severity(severity: int) -> None:
    """Nothing to do: Lamella keeps no log."""


def set_default_logger_verbosity(verbosity: int) -> None:
    """Nothing to do: Lamella keeps no log."""


def disable_telemetry_events() -> None:
    """Nothing to do: Lamella sends nothing."""


def _works(provider: str) -> bool:
    if provider != _CUDA:
        return provider == _CPU
    try:
        registry.start("cuda")
    except BackendError:
        return False
    return True


def _node_arg(spec: TensorSpec) -> NodeArg:
    name = _tensor_type(spec.dtype)
    name = f"seq({name})" if spec.kind == Kind.SEQUENCE else name
    shape = list(spec.shape or ()) if spec.kind == Kind.TENSOR else []
    return NodeArg(spec.name, f"optional({name})" if spec.optional else name, shape)


def _tensor_type(dtype: DType | None) -> str:
    name = "undefined" if dtype is None else dtype.name
    return f"tensor({_TYPE_NAMES.get(name, name.replace('_', ''))})"
