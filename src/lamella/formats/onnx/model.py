"""Parsing an ONNX file, and refusing one that is damaged or too large."""

from collections.abc import Iterable, Mapping
from pathlib import Path

from google.protobuf.message import DecodeError  # type: ignore[import-untyped, unused-ignore]
from onnx import AttributeProto, FunctionProto, GraphProto, ModelProto, NodeProto

from lamella import limits
from lamella.errors import ModelError
from lamella.formats.files import ModelFile
from lamella.formats.known import refuse_lookalike
from lamella.formats.onnx.graph import read_graph
from lamella.formats.onnx.large_weights import split_weights
from lamella.formats.onnx.ort_format import parse_ort
from lamella.formats.onnx.scope import Scope, opsets_of
from lamella.formats.onnx.tensors import TensorReader
from lamella.graph import Network
from lamella.graph.metadata import Metadata

_LARGEST = 2**31  # Bytes in a protobuf message.


def read_onnx(file: ModelFile) -> tuple[Network, list[Path]]:
    """The network in an ONNX model, and the files that it was read from."""
    proto, weights = _parse(file)
    tensors = TensorReader(file.path, weights)
    return read_proto(proto, tensors), tensors.files


def read_proto(proto: ModelProto, tensors: TensorReader) -> Network:
    functions = {(f.domain, f.name, f.overload): f for f in proto.functions}
    _check_expansion(proto.graph, functions)
    scope = Scope(functions, tensors, Network(), opsets_of(proto.opset_import))
    try:
        # Before IR version 4, every initializer had to be listed as an input.
        read_graph(scope, proto.graph, has_defaults=proto.ir_version >= 4)
    except RecursionError:
        raise ModelError("the model's subgraphs or functions are nested too deeply") from None
    scope.network.metadata = _metadata(proto)
    scope.network.metadata.overridable = tuple(scope.overridable.values())
    return scope.network


def _metadata(proto: ModelProto) -> Metadata:
    def text(value: str | bytes) -> str:
        # Protobuf gives bytes for a string that is not UTF-8.
        return value.decode(errors="replace") if isinstance(value, bytes) else value

    metadata = Metadata(
        name=text(proto.graph.name),
        description=text(proto.doc_string),
        graph_description=text(proto.graph.doc_string),
        producer=text(proto.producer_name),
        producer_version=text(proto.producer_version),
        domain=text(proto.domain),
        version=proto.model_version,
        unnamed_nodes={x for node in proto.graph.node if not node.name for x in node.output},
        size_labels={
            text(edge.name): tuple(text(x.dim_param) for x in edge.type.tensor_type.shape.dim)
            for edge in (*proto.graph.input, *proto.graph.output)
        },
    )
    metadata.restore_properties({text(x.key): text(x.value) for x in proto.metadata_props})
    return metadata


def _parse(file: ModelFile) -> tuple[ModelProto, dict[bytes, memoryview]]:
    if file.head[4:8] == b"ORTM":
        return parse_ort(file.content()), {}
    size = file.size
    if size >= _LARGEST:
        raise ModelError(f"{file.name} is larger than ONNX's 2 GB; export it with external data")
    limits.current().check("memory_bytes", size, "the file has {} bytes")
    with file.opened() as stream:
        content, weights = split_weights(stream, size)
    proto = ModelProto()
    try:
        proto.ParseFromString(content)
    except (DecodeError, UnicodeDecodeError):
        proto.Clear()
    # The opsets come after the graph, so a file that ends between them parses, but lacks them.
    if proto.HasField("graph") and (proto.opset_import or proto.ir_version in (1, 2)):
        return proto, weights
    refuse_lookalike(file)
    raise ModelError(
        f"{file.name} is cut short, damaged or not an ONNX model ({size:,} bytes); "
        "download or export it again"
    )


def _check_expansion(
    graph: GraphProto, functions: Mapping[tuple[str, str, str], FunctionProto]
) -> None:
    """Check the model's size and depth with its functions written out, without writing them out.

    A few functions that each call the next one twice stand for billions of nodes.
    """
    # For each function: its nodes, and the levels below it. None while they are being counted.
    measured: dict[tuple[str, str, str], tuple[int, int] | None] = {}
    budget = limits.current()

    def measure(nodes: Iterable[NodeProto], level: int) -> tuple[int, int]:
        budget.check("nesting", level, "subgraphs and functions are nested {} deep or more")
        count = depth = 0
        for node in nodes:
            graphs = (a.g for a in node.attribute if a.type == AttributeProto.GRAPH)
            inner = [measure(body.node, level + 1) for body in graphs]
            if (key := (node.domain, node.op_type, node.overload)) in functions:
                if key not in measured:
                    measured[key] = None
                    measured[key] = measure(functions[key].node, level + 1)
                if (called := measured[key]) is None:
                    raise ModelError(f"the function {node.op_type!r} calls itself")
                inner.append(called)
            count += 1 + sum(size for size, _ in inner)
            depth = max([depth, *(1 + below for _, below in inner)])
        return count, depth

    count, depth = measure(graph.node, 0)
    budget.check("nesting", depth, "subgraphs and functions are nested {} deep")
    budget.check("layers", count, "the model has {} nodes")
