"""Layers that are saved as many standard nodes, but must be one again to read a cache in place.

The last node's doc string names the layer and its inputs, and has a digest of all the nodes. If a
tool has edited any of them, the digest differs, and they are read as they are.
"""

import hashlib
import json
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import fields
from typing import TypeAlias

from onnx import NodeProto

from lamella.graph import Array, Layer
from lamella.layers import Attention, CacheUpdate
from lamella.layers.attention import Causality

SPELLED = (Attention, CacheUpdate)
Constants: TypeAlias = Callable[[str], Array | None]
_MARK = "Lamella's layer: "
_MOST_NODES = 100  # Of one layer. It bounds the search from each mark.


def mark(
    last: NodeProto,
    layer: Attention | CacheUpdate,
    inputs: list[str],
    producers: Mapping[str, NodeProto],
    constants: Constants,
) -> None:
    settings = {field.name: getattr(layer, field.name) for field in fields(layer)}
    text = json.dumps([layer.type, settings, inputs], default=lambda number: number.item())
    if found := _digest(last, text, inputs, producers, constants):
        last.doc_string = f"{_MARK}{text} {found[0]}"


def rejoin(
    nodes: Sequence[NodeProto], uses: Counter[str], constants: Constants
) -> tuple[Sequence[NodeProto], dict[str, Layer]]:
    """The nodes with one in place of each marked group, and those ones' layers by their outputs."""
    marked = [x for x in nodes if isinstance(x.doc_string, str) and x.doc_string.startswith(_MARK)]
    producers = {name: node for node in nodes for name in node.output} if marked else {}
    replaced: dict[str, NodeProto | None] = {}
    joined: dict[str, Layer] = {}
    for last in marked:
        text, _, digest = last.doc_string.removeprefix(_MARK).rpartition(" ")
        layer, inputs = _parsed(text)
        found = _digest(last, text, inputs, producers, constants)
        if layer is None or found is None or found[0] != digest:
            continue
        reads = Counter(name for node in found[1] for name in node.input)
        inner = [node.output[0] for node in found[1][1:]]
        if all(uses[name] == reads[name] for name in inner):
            node = NodeProto(name=last.name, op_type=layer.type, input=inputs, output=last.output)
            replaced |= dict.fromkeys(inner) | {last.output[0]: node}
            joined[last.output[0]] = layer
            uses.subtract(reads - Counter(inputs))
    kept = (replaced.get(node.output[0], node) if node.output else node for node in nodes)
    return [node for node in kept if node is not None] if joined else nodes, joined


def _digest(
    last: NodeProto,
    text: str,
    inputs: Sequence[str],
    producers: Mapping[str, NodeProto],
    constants: Constants,
) -> tuple[str, list[NodeProto]] | None:
    """Of the nodes and constants between the inputs and the last node; and those nodes."""
    digest, group, seen = hashlib.sha256(text.encode()), [last], {""}
    for node in group:
        if len(group) > _MOST_NODES or len(node.output) != 1:
            return None
        bare = NodeProto(op_type=node.op_type, domain=node.domain, attribute=node.attribute)
        digest.update(bare.SerializeToString() + repr([*node.input, *node.output]).encode())
        for name in (name for name in node.input if name not in seen):
            seen.add(name)
            if name in inputs:
                continue
            if name in producers:
                group.append(producers[name])
            elif (value := constants(name)) is not None and value.size <= _MOST_NODES:
                digest.update(repr((value.dtype.name, value.tolist())).encode())
            else:
                return None
    return (digest.hexdigest()[:16], group) if seen.issuperset(inputs) else None


def _parsed(text: str) -> tuple[Layer | None, list[str]]:
    with suppress(ValueError, TypeError, KeyError, OverflowError, RecursionError):
        kind, given, inputs = json.loads(text)
        if kind == "CacheUpdate":
            return CacheUpdate(int(given["axis"])), [*map(str, inputs)]
        flags = ("zero_masked_rows", "zero_nan_weights", "has_sinks")
        layer = Attention(
            None if given["scale"] is None else float(given["scale"]),
            Causality(given["causal"]),
            float(given["softcap"]),
            fills=tuple(map(float, given["fills"])),
            **{name: bool(given[name]) for name in flags},
        )
        return layer, [*map(str, inputs)]
    return None, []
