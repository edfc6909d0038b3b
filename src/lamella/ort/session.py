"""`InferenceSession`: onnxruntime's methods, over an engine."""

import os
import threading
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple

from lamella import formats, runtime
from lamella.errors import InputError, LamellaError, UnsupportedError
from lamella.files import refuse_overwriting
from lamella.graph import Network, TensorSpec
from lamella.ort.errors import also, mark_loading, mark_running
from lamella.ort.options import GraphOptimizationLevel, RunOptions, SessionOptions, until_terminated
from lamella.ort.providers import BACKENDS, Providers, options_of, usable_providers
from lamella.ort.values import IOBinding, NodeArg, OrtValue, node_arg

_SPECIAL = {OrtValue, type(None)}  # As in onnxruntime, None is no feed, whatever its name.


class ModelMetadata(NamedTuple):
    producer_name: str
    graph_name: str
    graph_description: str
    domain: str
    description: str
    version: int
    custom_metadata_map: dict[str, str]


class InferenceSession:
    """A compiled model. `engine` is the `lamella.Engine` behind it.

    Private attributes have onnxruntime's names and meanings, since libraries read them.
    """

    def __init__(
        self,
        path_or_bytes: str | os.PathLike[str] | bytes | Network,
        sess_options: SessionOptions | None = None,
        providers: Providers = None,
        provider_options: object = None,
        **ignored: object,
    ) -> None:
        if not isinstance(sess_options, SessionOptions | None):
            problem = (
                f"the second argument is {sess_options!r:.80}; give lamella.ort's SessionOptions, "
                "and the providers as providers=[...]"
            )
            raise also(InputError(problem), "TypeError")
        self._source, self._sess_options = path_or_bytes, sess_options or SessionOptions()
        self._model_path = (
            os.fspath(path_or_bytes) if isinstance(path_or_bytes, str | os.PathLike) else None
        )
        self._model_bytes = path_or_bytes if isinstance(path_or_bytes, bytes) else None
        self._providers: list[str] = []
        if self._sess_options.enable_profiling:
            warnings.warn("enable_profiling has no effect; use `lamella profile`", stacklevel=2)
        self.set_providers(providers)

    def set_providers(self, providers: Providers = None, provider_options: object = None) -> None:
        """Compile for these providers. One that is missing is passed over, with a warning."""
        usable = usable_providers(providers)
        if usable == self._providers:
            return
        try:
            self.engine = self._compile(usable)
        except LamellaError as error:
            path = self._model_path
            mark_loading(error, path is not None and not os.path.exists(os.path.expanduser(path)))
            raise
        self._providers = usable
        self._provider_options = {name: options_of(name) for name in usable}

    def _compile(self, providers: list[str]) -> runtime.Engine:
        source, shapes, options = self._source, None, self._sess_options
        if options._sizes or options.optimized_model_filepath:
            source = source if isinstance(source, Network) else formats.load(source)
            shapes = _shapes_with(source, options._sizes)
            if options.optimized_model_filepath:
                target = os.path.expanduser(options.optimized_model_filepath)
                refuse_overwriting([target], source.metadata.files)
                formats.save(source, target)
        return runtime.compile(
            source,
            backends=[backend for name in providers for backend in BACKENDS[name]],
            threads=options.intra_op_num_threads if options.intra_op_num_threads > 0 else None,
            fusion=int(options.graph_optimization_level) != GraphOptimizationLevel.ORT_DISABLE_ALL,
            shapes=shapes,
        )

    def run(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        run_options: RunOptions | None = None,
    ) -> list[Any]:
        """The outputs of these names, or all of them."""
        if run_options is not None:
            with until_terminated(run_options):
                return InferenceSession.run(self, output_names, input_feed)
        if isinstance(input_feed, Mapping) and not _SPECIAL.isdisjoint(
            map(type, input_feed.values())
        ):
            given = ((name, x) for name, x in input_feed.items() if x is not None)
            input_feed = {name: x.numpy() if type(x) is OrtValue else x for name, x in given}
        try:
            outputs = self.engine.run(input_feed)
        except LamellaError as error:
            needed = {edge.name for edge in self.engine.inputs if not edge.optional}
            mark_running(error, isinstance(input_feed, Mapping) and not needed <= set(input_feed))
            raise
        if not output_names:
            return list(outputs.values())
        try:
            return [outputs[name] for name in output_names]
        except (KeyError, TypeError):
            problem = f"cannot return {output_names!r}; give a list of names from {list(outputs)}"
            raise also(InputError(problem), "InvalidArgument") from None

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
        values = self.run(output_names, input_dict_ort_values, run_options)
        return self._wrap(output_names or self._output_types, values)

    def _wrap(self, names: Iterable[str], values: list[Any]) -> list[OrtValue]:
        return [OrtValue(x, self._output_types[n]) for n, x in zip(names, values, strict=True)]

    @cached_property
    def _output_types(self) -> dict[str, str]:
        return {edge.name: node_arg(edge).type for edge in self.engine.outputs}

    def io_binding(self) -> IOBinding:
        return IOBinding(self)

    def run_with_iobinding(
        self, iobinding: IOBinding, run_options: RunOptions | None = None
    ) -> None:
        try:
            if not iobinding._outputs:
                raise InputError("no output is bound; call bind_output with each name to return")
            arrays = self.run(list(iobinding._outputs), iobinding._inputs, run_options)
        except LamellaError as error:
            also(error, "RuntimeError")
            raise
        values = self._wrap(iobinding._outputs, arrays)
        pairs = list(zip(iobinding._outputs.values(), values, strict=True))
        for bound, value in pairs:
            if bound is not None:
                bound.update_inplace(value)
        iobinding._results = [bound or value for bound, value in pairs]

    def get_inputs(self) -> list[NodeArg]:
        return [node_arg(x, self._size_labels.get(x.name, ())) for x in self.engine.inputs]

    def get_outputs(self) -> list[NodeArg]:
        return [node_arg(x, self._size_labels.get(x.name, ())) for x in self.engine.outputs]

    @cached_property
    def _size_labels(self) -> dict[str, tuple[str, ...]]:
        return self.engine.metadata.size_labels

    def get_overridable_initializers(self) -> list[NodeArg]:
        return [node_arg(x, self._size_labels.get(x.name, ())) for x in self.engine.overridable]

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
        return self._provider_options

    def get_session_options(self) -> SessionOptions:
        return self._sess_options

    def disable_fallback(self) -> None:
        """Nothing to do: a run that fails is never tried again on another provider."""

    enable_fallback = disable_fallback

    def end_profiling(self) -> str:
        """The profile's file, which is "" as none is written."""
        if self._sess_options.enable_profiling:
            problem = "Lamella writes no profile of a session; use `lamella profile`"
            raise also(UnsupportedError(problem), "NotImplemented")
        return ""

    # Subclasses may assign to these.
    _inputs_meta = cached_property(get_inputs)
    _outputs_meta = cached_property(get_outputs)
    _model_meta = cached_property(get_modelmeta)


def _shapes_with(network: Network, sizes: Mapping[str, int]) -> dict[str, list[int | str | None]]:
    """The inputs' shapes, with these values for their named sizes."""
    shapes = {}
    for edge in network.inputs:
        if edge.shape:
            labels = network.metadata.size_labels.get(edge.name, ())
            shown = node_arg(TensorSpec(edge.name, edge.dtype, edge.shape), labels).shape
            shapes[edge.name] = [
                sizes.get(label, size) if isinstance(label, str) else size
                for size, label in zip(edge.shape, shown or edge.shape, strict=True)
            ]
    return shapes
