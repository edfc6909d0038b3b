"""onnxruntime's own `.ort` files, which are ONNX models in FlatBuffers (its ort.fbs)."""

from onnx import (
    AttributeProto,
    GraphProto,
    ModelProto,
    NodeProto,
    SparseTensorProto,
    TensorProto,
    TypeProto,
)

from lamella import limits
from lamella.errors import ModelError, UnsupportedError
from lamella.formats.flatbuffer import Table

_MODEL = """
    ir_version opset_import producer_name producer_version domain model_version doc_string graph
    graph_doc_string metadata_props
"""
_GRAPH = "initializers node_args nodes max_node_index node_edges inputs outputs sparse_initializers"
_NODE = """
    name doc_string domain since_version index op_type type execution_provider_type inputs outputs
    attributes
"""
_ATTRIBUTE = "name doc_string type f i s t g floats ints strings tensors"
_TENSOR = "name doc_string dims data_type raw_data string_data"
_TYPE = "denotation kind value"


def parse_ort(content: bytes) -> ModelProto:
    """The model. What the file records for optimising at run time is not needed."""
    source = Table(content, "ort_version model").table("model", _MODEL)
    if not source.has("graph"):
        raise ModelError("the file has no graph; convert the model again")
    model, copier = ModelProto(), _Copier(len(content))
    for name in ("ir_version", "model_version"):
        setattr(model, name, source.integer(name, code="q"))
    for name in ("producer_name", "producer_version", "domain", "doc_string"):
        setattr(model, name, copier.text(source, name))
    for opset in copier.items(source, "opset_import", "domain version"):
        version = opset.integer("version", code="q")
        model.opset_import.add(domain=copier.text(opset, "domain"), version=version)
    for entry in copier.items(source, "metadata_props", "key value"):
        model.metadata_props.add(key=copier.text(entry, "key"), value=copier.text(entry, "value"))
    model.graph.doc_string = copier.text(source, "graph_doc_string")
    copier.graph(source.table("graph", _GRAPH), model.graph, 0)
    return model


class _Copier:
    """Fills protobuf messages. Tables may point to the same data, so what is copied is counted."""

    def __init__(self, size: int) -> None:
        self._left = 16 * size + (1 << 22)  # Names are stored once, however often they are used.

    def _spend(self, count: int) -> None:
        self._left -= count
        if self._left < 0:
            raise ModelError("the file is damaged: it refers to far more data than it holds")

    def data(self, table: Table, field: str) -> bytes:
        data = table.array(field, "uint8")
        self._spend(len(data))
        return data.tobytes()

    def text(self, table: Table, field: str) -> str:
        return self.data(table, field).decode(errors="replace")

    def strings(self, table: Table, field: str) -> list[bytes]:
        views = table.strings(field)
        self._spend(sum(4 + len(view) for view in views))
        return [view.tobytes() for view in views]

    def names(self, table: Table, field: str) -> list[str]:
        return [name.decode(errors="replace") for name in self.strings(table, field)]

    def numbers(self, table: Table, field: str, dtype: str = "int64") -> list[int]:
        values = table.array(field, dtype)
        self._spend(values.nbytes)
        return list(values.tolist())

    def items(self, table: Table, field: str, fields: str) -> list[Table]:
        self._spend(64 * len(table.array(field)))
        return table.items(field, fields)

    def graph(self, source: Table, graph: GraphProto, depth: int) -> None:
        limits.current().check("nesting", depth, "subgraphs are nested {} deep or more")
        for tensor in self.items(source, "initializers", _TENSOR):
            self._tensor(tensor, graph.initializer.add())
        for sparse in self.items(source, "sparse_initializers", "values indices dims"):
            self._sparse(sparse, graph.sparse_initializer.add())
        values = self.items(source, "node_args", "name doc_string type")
        types = {self.text(value, "name"): value.table("type", _TYPE) for value in values}
        for field, edges in (("inputs", graph.input), ("outputs", graph.output)):
            for name in self.names(source, field):
                edge = edges.add(name=name)
                if name in types:
                    self._type(types[name], edge.type, 0)
        for node in self.items(source, "nodes", _NODE):
            self._node(node, graph.node.add(), depth)

    def _node(self, source: Table, node: NodeProto, depth: int) -> None:
        for name in ("name", "domain", "op_type"):
            setattr(node, name, self.text(source, name))
        if source.integer("type"):
            raise UnsupportedError(
                f"node {node.name!r} was compiled for an execution provider; use the .onnx file"
            )
        node.input.extend(self.names(source, "inputs"))
        node.output.extend(self.names(source, "outputs"))
        for attribute in self.items(source, "attributes", _ATTRIBUTE):
            self._attribute(attribute, node.attribute.add(), depth)

    def _attribute(self, source: Table, attribute: AttributeProto, depth: int) -> None:
        attribute.name = self.text(source, "name")
        match kind := source.integer("type"):
            case AttributeProto.FLOAT:
                attribute.f = source.real("f")
            case AttributeProto.INT:
                attribute.i = source.integer("i", code="q")
            case AttributeProto.STRING:
                attribute.s = self.data(source, "s")
            case AttributeProto.TENSOR:
                self._tensor(source.table("t", _TENSOR), attribute.t)
            case AttributeProto.GRAPH:
                self.graph(source.table("g", _GRAPH), attribute.g, depth + 1)
            case AttributeProto.FLOATS:
                attribute.floats.extend(self.numbers(source, "floats", "float32"))
            case AttributeProto.INTS:
                attribute.ints.extend(self.numbers(source, "ints"))
            case AttributeProto.STRINGS:
                attribute.strings.extend(self.strings(source, "strings"))
            case _:
                raise UnsupportedError(f"the attribute {attribute.name!r} has the type {kind}")
        attribute.type = kind  # type: ignore[assignment, unused-ignore]

    def _tensor(self, source: Table, tensor: TensorProto) -> None:
        tensor.name, tensor.data_type = self.text(source, "name"), source.integer("data_type")
        tensor.dims.extend(self.numbers(source, "dims"))
        if tensor.data_type == TensorProto.STRING:
            tensor.string_data.extend(self.strings(source, "string_data"))
        else:
            tensor.raw_data = self.data(source, "raw_data")

    def _sparse(self, source: Table, sparse: SparseTensorProto) -> None:
        self._tensor(source.table("values", _TENSOR), sparse.values)
        self._tensor(source.table("indices", _TENSOR), sparse.indices)
        sparse.dims.extend(self.numbers(source, "dims"))

    def _type(self, source: Table, declared: TypeProto, depth: int) -> None:
        limits.current().check("nesting", depth, "types are nested {} deep or more")
        kind = source.byte("kind")
        if kind == 1:
            self._tensor_type(source.table("value", "elem_type shape"), declared.tensor_type)
        elif kind == 2:
            item = source.table("value", "elem_type").table("elem_type", _TYPE)
            self._type(item, declared.sequence_type.elem_type, depth + 1)
        elif kind == 3:
            pair = source.table("value", "key_type value_type")
            declared.map_type.key_type = pair.integer("key_type")
            self._type(pair.table("value_type", _TYPE), declared.map_type.value_type, depth + 1)

    def _tensor_type(self, source: Table, declared: TypeProto.Tensor) -> None:
        declared.elem_type = source.integer("elem_type")
        if source.has("shape"):
            declared.shape.SetInParent()
        for axis in self.items(source.table("shape", "dim"), "dim", "value"):
            size, dimension = axis.table("value", "kind value name"), declared.shape.dim.add()
            if size.byte("kind") == 1:
                dimension.dim_value = size.integer("value", code="q")
            elif size.byte("kind") == 2:
                dimension.dim_param = self.text(size, "name")
