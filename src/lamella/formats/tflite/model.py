"""Reading a model's subgraphs, operator by operator."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from lamella.errors import InputError, UnsupportedError
from lamella.formats.construction import Outputs
from lamella.formats.files import ModelFile
from lamella.formats.flatbuffer import Table
from lamella.formats.operators import blaming
from lamella.formats.quantized import quantize
from lamella.formats.settings import refuse_unread
from lamella.formats.tflite import schema
from lamella.formats.tflite.node import OPERATORS, RAW, Subgraph, TfliteNode
from lamella.formats.tflite.tensors import Tensor
from lamella.formats.tflite.variables import Variables
from lamella.graph import Input, Network, Output, OutputSlot, registry
from lamella.layers.rules import require

# Options that have no effect here.
_NO_EFFECT = {
    # The types, shapes and number of the operator's tensors say the same.
    *("depth_multiplier", "idx_out_type", "in_data_type", "new_height", "new_shape", "new_width"),
    *("num", "num_splits", "out_data_type", "out_type", "output_type", "quantized_bias_type"),
    "values_count",
    # These choose among LiteRT's kernels for the same computation.
    *("asymmetric_quantize_inputs", "pot_scale_int16", "validate_indices"),
    # A composite's subgraph spells out what these describe.
    *("name", "version", "composite_attributes", "composite_attributes_format"),
}


class _Signature(NamedTuple):
    """A subgraph, and names for the tensors that it takes and gives."""

    subgraph: int
    inputs: dict[str, int]
    outputs: dict[str, int]

    @staticmethod
    def of(table: Table) -> "_Signature":
        inputs, outputs = (
            {
                x.text("name"): x.integer("tensor_index")
                for x in table.items(side, schema.TENSOR_MAP)
            }
            for side in ("inputs", "outputs")
        )
        return _Signature(table.integer("subgraph_index"), inputs, outputs)


def read_tflite(file: ModelFile, signature: str | None = None) -> Network:
    """The network of a signature, or else of the first subgraph, which interpreters run."""
    content, network = file.content(), Network()
    with blaming(file.name), np.errstate(all="ignore"):
        require(content[4:8] == b"TFL3", "it is not a TFLite model; download or convert it again")
        model = Table(content, schema.MODEL)
        tables = {
            x.text("signature_key"): x for x in model.items("signature_defs", schema.SIGNATURE)
        }
        network.metadata.signatures = keys = tuple(tables)
        if signature is None:
            own = (x for x in tables.values() if not x.integer("subgraph_index"))
            chosen = next(map(_Signature.of, own), _Signature(0, {}, {}))
        elif signature in keys:
            chosen = _Signature.of(tables[signature])
        else:
            raise InputError(f"{file.name} has no signature {signature!r}; it has {list(keys)}")
        graph = Subgraph(model, chosen.subgraph, Variables(network), Counter())
        _read_main(graph, chosen, renames=signature is not None)
    network.remove_unused()
    return network


def _read_main(graph: Subgraph, signature: _Signature, *, renames: bool) -> None:
    """Edges have their tensors' names, or if it `renames` the signature's. The rest are aliases."""
    metadata, names = graph.network.metadata, {v: k for k, v in signature.inputs.items()}
    for index in dict.fromkeys(graph.table.integers("inputs")):
        tensor, signed = graph.tensor(index), names.get(index, "")
        edge = Input(tensor.sizes, tensor.dtype)
        graph.add_named(edge, index, signed if renames else "")
        if signed:
            metadata.input_aliases[tensor.name if renames else signed] = edge.name
    _read_operators(graph)
    listed = dict.fromkeys(graph.table.integers("outputs"))
    results = [*signature.outputs.items()] if renames else [("", index) for index in listed]
    require(bool(results), "the model has no outputs; convert it again")
    for name, index in results:
        tensor = graph.tensor(index)
        output = Output(tensor.sizes or None, tensor.dtype if tensor.has_plain_type else None)
        output.name = name or tensor.name
        graph.network.add(output, graph.value(index))
        others = (
            [tensor.name] if renames else [k for k, v in signature.outputs.items() if v == index]
        )
        metadata.output_aliases |= dict.fromkeys(others, output.name)
    graph.variables.finish(shared=len(metadata.signatures) > 1)


def call(
    node: TfliteNode,
    option: str,
    variables: Variables,
    given: Sequence[OutputSlot],
    reads: Sequence[int],
) -> list[OutputSlot]:
    """Build the subgraph that an option names, and return its outputs.

    It goes into the network of `variables`. `given` stand for the caller's tensors `reads`.
    """
    index, outer = node.options.integer(option), node.subgraph
    inner = outer.inner(index, variables)
    inputs = inner.table.integers("inputs")
    require(
        len(inputs) == len(given),
        f"subgraph {index} takes {len(inputs)} inputs, but is given {len(given)}",
    )
    for number, value, read in zip(inputs, given, reads, strict=True):
        inner.define(number, value)
        if read in outer.handles:
            inner.handles[number] = outer.handles[read]
    earlier = variables.local.copy()
    _read_operators(inner)
    outputs = inner.table.integers("outputs")
    values = list(map(inner.value, outputs))
    for local in variables.local - earlier:
        variables.written.pop(local, None)
    for number, write in zip(outputs, node.writes, strict=False):
        if (name := inner.handles.get(number)) and outer.handles.setdefault(write, name) != name:
            raise UnsupportedError("only a run can tell which variable it gives")
    return values


def _read_operators(graph: Subgraph) -> None:
    for table in graph.table.items("operators", schema.OPERATOR):
        node = TfliteNode(graph, table)
        with blaming(f"operator {node.origin.name!r} ({node.type})"):
            outputs = _build(node)
        for place, (index, y) in enumerate(zip(node.writes, outputs, strict=True)):
            graph.define(index, node.name_output(y, graph.tensor(index).name, first=not place))


def _build(node: TfliteNode) -> list[OutputSlot]:
    try:
        built = _translate(node)
        outputs = [built] if isinstance(built, OutputSlot) else list(filter(None, built))
        require(
            len(outputs) == len(node.results),
            f"it gives {len(outputs)} outputs, but the file lists {len(node.results)}",
        )
        return [_as_declared(node, *pair) for pair in zip(outputs, node.results, strict=True)]
    except UnsupportedError as error:
        inputs = list(filter(None, map(node.subgraph.values.get, node.reads)))
        # It may write to variables, so those must not be read past it.
        graph, count = node.subgraph, len(node.results)
        names = [graph.handles[index] for index in node.reads if index in graph.handles]
        outputs = node.stand_in(str(error), inputs, count + len(names))
        graph.variables.written |= zip(names, outputs[count:], strict=True)
        return outputs[:count]


def _translate(node: TfliteNode) -> Outputs:
    if registry.lookup(node.type):
        parameters = node.parameters() or {"options": node.custom_options}
        given = parameters if node.custom_options else {}
        layer = registry.create(node.type, given, output_count=len(node.results))
        return node.add_many(layer, *filter(None, map(node.optional, range(len(node.reads)))))
    if node.type not in OPERATORS:
        raise UnsupportedError(_why_unknown(node.type))
    outputs = OPERATORS[node.type](node)
    refuse_unread(set(node.options.unread()) - _NO_EFFECT, "option")
    return outputs


def _as_declared(node: TfliteNode, y: OutputSlot, tensor: Tensor) -> OutputSlot:
    """A result, quantised if its tensor is."""
    if RAW.fullmatch(node.type) or tensor.quantization is None:
        return y
    if tensor.dtype.itemsize <= 2:
        return quantize(node, y, *tensor.quantization)
    if tensor is node.result and node.has_dequantized:
        raise UnsupportedError(f"its output is quantised to {tensor.dtype}")
    return y  # Wide integers are plain numbers to LiteRT, even where they bear a scale.


def _why_unknown(name: str) -> str:
    if name.startswith("Flex"):
        return "it needs TensorFlow itself; convert the model without SELECT_TF_OPS"
    if name == "edgetpu-custom-op":
        return "it is compiled for an Edge TPU; use the model that it was compiled from"
    return "the operator is unknown"
