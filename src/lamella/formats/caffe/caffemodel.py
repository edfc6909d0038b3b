"""The weights in a caffemodel file. All else in it repeats the prototxt, and is left unread."""

import functools
import math
from typing import Any

import numpy as np
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory
from google.protobuf.message import DecodeError
from google.protobuf.unknown_fields import UnknownFieldSet

from lamella.errors import ModelError
from lamella.formats.files import ModelFile
from lamella.graph import Array
from lamella.limits import MOST_AXES

_FLOATS = 5
# Each message's fields, by Caffe's numbers. Packed numbers are declared as bytes, which NumPy
# then takes as they are. Every field repeats, which the wire format allows of any.
_SCHEMA = {
    "Net": [("layers", 100, "Layer"), ("layers_v1", 2, "LayerV1")],
    "Layer": [("name", 1, "bytes"), ("blobs", 7, "Blob")],
    "LayerV1": [("name", 4, "bytes"), ("blobs", 6, "Blob"), ("layers_v0", 1, "LayerV0")],
    "LayerV0": [("name", 1, "bytes"), ("blobs", 50, "Blob")],
    "Shape": [("sizes", 1, "int64")],
    "Blob": [
        ("num", 1, "int64"),
        ("channels", 2, "int64"),
        ("height", 3, "int64"),
        ("width", 4, "int64"),
        ("floats", _FLOATS, "bytes"),
        ("shape", 7, "Shape"),
        ("doubles", 8, "bytes"),
        ("raw_type", 10, "int64"),
        ("raw", 12, "bytes"),
    ],
}
_RAW_TYPES = {0: "<f8", 1: "<f4", 2: "<f2"}


def read_weights(file: ModelFile) -> dict[str, list[list[Array]]]:
    """For each name, the blobs of each layer that bears it and has any."""
    net = _net_class()()
    try:
        net.ParseFromString(file.content())
    except DecodeError:
        net.Clear()
    if not net.layers and not net.layers_v1:
        raise ModelError(
            f"{file.name} is cut short, damaged or not a caffemodel; download it again, or pass "
            "the weights that belong to this network"
        )
    weights: dict[str, list[list[Array]]] = {}
    oldest = [inner for layer in net.layers_v1 for inner in layer.layers_v0]
    for layer in (*net.layers, *net.layers_v1, *oldest):
        if layer.name and layer.blobs:
            name = layer.name[-1].decode(errors="replace")
            try:
                weights.setdefault(name, []).append(list(map(_array, layer.blobs)))
            except ValueError as error:
                raise ModelError(
                    f"{file.name} is cut short or damaged: a blob of layer {name!r} {error}"
                ) from None
    return weights


def _array(blob: Any) -> Array:
    legacy = (blob.num, blob.channels, blob.height, blob.width)
    if any(legacy):
        shape = [sizes[-1] if sizes else 0 for sizes in legacy]
    else:
        shape = [size for part in blob.shape for size in part.sizes] or [1]
    content, type = _content(blob)
    if len(shape) > MOST_AXES or min(shape) < 1:
        raise ValueError(f"has the shape {shape[:MOST_AXES]}")
    if len(content) != math.prod(shape) * np.dtype(type).itemsize:
        raise ValueError(f"has {len(content):,} bytes, which do not fill its shape {shape}")
    with np.errstate(all="ignore"):
        return np.frombuffer(content, type).astype(np.float32, copy=False).reshape(shape)


def _content(blob: Any) -> tuple[bytes, str]:
    if blob.floats:
        return b"".join(blob.floats), "<f4"
    if blob.doubles:
        return b"".join(blob.doubles), "<f8"
    if blob.raw:
        code = blob.raw_type[-1] if blob.raw_type else 0
        if code not in _RAW_TYPES:
            raise ValueError(f"has the raw data type {code}, which is no float")
        return blob.raw[-1], _RAW_TYPES[code]
    # A writer need not pack its floats. One by one, they are not the bytes that were declared.
    fields: Any = UnknownFieldSet(blob)
    bits = [field.data for field in fields if (field.field_number, field.wire_type) == (_FLOATS, 5)]
    return np.array(bits, "<u4").tobytes(), "<f4"


@functools.cache
def _net_class() -> Any:
    file = descriptor_pb2.FileDescriptorProto(name="caffe.proto")
    kinds = descriptor_pb2.FieldDescriptorProto
    for message_name, fields in _SCHEMA.items():
        message = file.message_type.add(name=message_name)
        for name, number, type in fields:
            field = message.field.add(name=name, number=number, label=kinds.LABEL_REPEATED)
            if type in _SCHEMA:
                field.type, field.type_name = kinds.TYPE_MESSAGE, f".{type}"
            else:
                field.type = kinds.TYPE_BYTES if type == "bytes" else kinds.TYPE_INT64
    pool: Any = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return message_factory.GetMessageClass(pool.FindMessageTypeByName("Net"))
