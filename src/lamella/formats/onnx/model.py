"""Parsing an ONNX file, and saying what is wrong with one that does not parse."""

from pathlib import Path

from google.protobuf.message import DecodeError  # type: ignore[import-untyped, unused-ignore]
from onnx import ModelProto

from lamella import limits
from lamella.errors import ModelError
from lamella.formats.onnx.expansion import check_expansion
from lamella.formats.onnx.scope import Model, Scope, opsets_of
from lamella.formats.onnx.tensors import TensorReader
from lamella.graph import Network
from lamella.graph.metadata import Metadata

_LARGEST = 2**31  # Bytes in a protobuf message.

# What people pass by mistake: the marks of such a file, their offset, and the advice.
_LOOKALIKES = [
    (b"version https://git-lfs", 0, "a Git LFS pointer; run `git lfs pull` to get the model"),
    (b"<", 0, "a web page or XML; download the raw model file"),
    (b"{", 0, "JSON; give the .onnx file"),
    (b"PK\x03\x04", 0, "a zip archive or a PyTorch checkpoint; unpack it or export it to ONNX"),
    (b"\x1f\x8b", 0, "a gzip archive; unpack it"),
    (b"\x89HDF", 0, "an HDF5 file; convert it to ONNX"),
    (b"\xff\xd8\xff", 0, "a JPEG picture; the model comes first, and its inputs after it"),
    (b"\x89PNG", 0, "a PNG picture; the model comes first, and its inputs after it"),
    (b"\x93NUMPY", 0, "a NumPy array; the model comes first, and its inputs after it"),
    (b"GGUF", 0, "a GGUF file; use an ONNX export of the model"),
    (b"TFL3", 4, "a TensorFlow Lite model; convert it to ONNX"),
    (b"ORTM", 4, "in ONNX Runtime's own format; use the .onnx file that it was made from"),
    (b'{"', 8, "a safetensors file, which has weights but no graph; use an ONNX export"),
]


def read_onnx(source: Path | bytes) -> tuple[Network, list[Path]]:
    """The network in an ONNX model, and the files that it was read from."""
    proto = _parse(source)
    check_expansion(proto)
    tensors = TensorReader(source if isinstance(source, Path) else None)
    scope = Scope(Model(proto, tensors), Network(), opsets_of(proto.opset_import))
    try:
        scope.read_graph(proto.graph)
    except RecursionError:
        raise ModelError("the model's subgraphs or functions are nested too deeply") from None
    scope.network.metadata = _metadata(proto)
    return scope.network, tensors.files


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
    )
    metadata.restore_properties({text(x.key): text(x.value) for x in proto.metadata_props})
    return metadata


def _parse(source: Path | bytes) -> ModelProto:
    what = str(source) if isinstance(source, Path) else "the model given as bytes"
    size = source.stat().st_size if isinstance(source, Path) else len(source)
    if size == 0:
        raise ModelError(f"{what} is empty; download or export it again")
    if size >= _LARGEST:
        raise ModelError(f"{what} is larger than ONNX's 2 GB; export it with external data")
    limits.current().check("memory_bytes", size, "the file has {} bytes")
    content = source.read_bytes() if isinstance(source, Path) else source
    proto = ModelProto()
    try:
        proto.ParseFromString(content)
    except (DecodeError, UnicodeDecodeError):
        proto.Clear()
    # The opsets come after the graph, so a file that ends between them parses, but lacks them.
    if proto.HasField("graph") and (proto.opset_import or proto.ir_version in (1, 2)):
        return proto
    for mark, offset, advice in _LOOKALIKES:
        if content[offset : offset + 256].lstrip().startswith(mark):
            raise ModelError(f"{what} is not an ONNX model: it is {advice}")
    raise ModelError(
        f"{what} is cut short, damaged or not an ONNX model ({size:,} bytes); "
        "download or export it again"
    )
