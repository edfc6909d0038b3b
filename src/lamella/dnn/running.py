"""From a net's changing state to engines, which never change."""

import dataclasses
import time
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from lamella.dnn.conventions import matrix
from lamella.dnn.listing import Listing
from lamella.dnn.nodes import Pin
from lamella.dnn.targets import Preferences
from lamella.errors import InputError, ModelError
from lamella.graph import Array, DeclaredShape, Input, Network, Origin, Output
from lamella.runtime import Engine, compile

_MOST_ENGINES = 4  # Each holds its own packed weights.

Shapes = Mapping[int, DeclaredShape]  # By the input's number.


class Feed(NamedTuple):
    """An input in the model's own type and layout."""

    array: Array
    transposed: bool  # Whether it came as NCHW for a model that takes NHWC.


class _Prepared(NamedTuple):
    engine: Engine
    shapes: Shapes
    names: Mapping[int, str]


@dataclasses.dataclass
class Run:
    """One forward pass. It holds all that it needs, so it may take place on another thread."""

    engine: Engine
    inputs: dict[str, Array]
    transposed: list[bool]
    ticks: int = 0

    def __call__(self) -> list[Array]:
        start = time.perf_counter_ns()
        outputs = self.engine.run(self.inputs)
        self.ticks = time.perf_counter_ns() - start
        return list(map(_as_opencv, outputs.values(), self.transposed))


class Runner:
    """Compiles an engine for each set of outputs, when it is first asked for.

    Most scripts keep to one input size, so the first engine is made for exactly that. After a
    change of size, the sizes that changed or that the model leaves open stay open.
    """

    def __init__(self, listing: Listing) -> None:
        self._listing = listing
        self.feeds: dict[int, Feed] = {}
        self.preferences = Preferences()
        self._engines: dict[tuple[Pin, ...], _Prepared] = {}

    @property
    def shapes(self) -> Shapes:
        return {port: feed.array.shape for port, feed in self.feeds.items()}

    def forget_engines(self) -> None:
        self._engines = {}

    def prefer(self, **changes: Any) -> None:
        changed = dataclasses.replace(self.preferences, **changes)
        if changed != self.preferences:  # Scripts repeat their settings for every frame.
            self.preferences = changed
            self.forget_engines()

    def prepare(self, pins: tuple[Pin, ...]) -> Run:
        """A run that gives these outputs, none of them twice."""
        prepared = self._engines.get(pins)
        if prepared is None or not all(map(self._fits, prepared.shapes.items())):
            prepared = self._compile(pins, prepared)
        self._engines.pop(pins, None)
        self._engines[pins] = prepared
        if len(self._engines) > _MOST_ENGINES:
            del self._engines[next(iter(self._engines))]
        inputs = {name: self.feeds[port].array for port, name in prepared.names.items()}
        transposed = any(feed.transposed for feed in self.feeds.values())
        return Run(prepared.engine, inputs, [transposed and pin.node.channels_last for pin in pins])

    def _fits(self, entry: tuple[int, DeclaredShape]) -> bool:
        port, shape = entry
        return fits(self.feeds[port].array.shape, shape)

    def _compile(self, pins: Sequence[Pin], previous: _Prepared | None) -> _Prepared:
        options, edges = self.preferences.options(), self._listing.inputs()
        shapes: dict[int, DeclaredShape] = {}
        for port, feed in self.feeds.items():
            earlier = previous.shapes.get(port) if previous else None
            shapes[port] = _opened(feed.array.shape, earlier, edges[port].shape)
        network = part_of(self._listing, pins, shapes)
        for edge in network.inputs:
            if not edge.outputs[0].reader_count:
                network.remove(edge)
        needed = {edge.id for edge in network.inputs}
        names = {port: edge.name for port, edge in enumerate(edges) if edge.id in needed}
        if missing := [self._listing.input_names[port] for port in names if port not in shapes]:
            raise InputError(
                f"input {', '.join(map(repr, missing))} has no value; "
                "call setInput(blob, name) before forward"
            )
        try:
            engine = compile(network, **options)
        except ModelError as error:
            given = {port: self.feeds[port].array.shape for port in names}
            raise blame_shapes(self._listing, given, error) from error.__cause__
        return _Prepared(engine, {port: shapes[port] for port in names}, names)


def part_of(listing: Listing, pins: Sequence[Pin], shapes: Shapes) -> Network:
    """A network for these outputs and input shapes, which speaks of layers by OpenCV's names."""
    network = reshaped(listing, shapes)
    twins = {layer.id: layer for layer in network}
    for edge in network.outputs:
        network.remove(edge)
    for pin in pins:
        name = f"{pin.node.name}.{pin.port}" if pin.port else pin.node.name
        edge = Output()
        edge.name = name
        network.add(edge, twins[pin.tensor.layer.id].outputs[pin.tensor.index])
    network.remove_unused()
    return network


def reshaped(listing: Listing, shapes: Shapes) -> Network:
    """A copy that declares these input shapes. OpenCV tries any, whatever a model declares."""
    network = listing.network.copy()
    twins = {layer.id: layer for layer in network}
    for node in listing:
        for layer in node.layers:
            twins[layer.id].origins = (Origin(node.name, node.type),)
    for port, edge in enumerate(listing.inputs()):
        twin = twins[edge.id]
        assert isinstance(twin, Input)
        twin.shape = shapes.get(port, edge.shape)
    return network


def blame_shapes(listing: Listing, shapes: Shapes, error: ModelError) -> Exception:
    """The error of a model that cannot be planned, or of the input that it was not made for."""
    for port, shape in shapes.items():
        edge = listing.inputs()[port]
        if not fits(shape, edge.shape):
            return InputError(
                f"input {listing.input_names[port]!r} has the shape {list(shape)}, but the model "
                f"was made for {edge.spec} and cannot adapt: {error}"
            )
    return error


def fits(shape: DeclaredShape, declared: DeclaredShape | None) -> bool:
    if declared is None or shape == declared:
        return True
    pairs = zip(shape, declared, strict=False)
    return len(shape) == len(declared) and all(a == b or not isinstance(b, int) for a, b in pairs)


def comes_channels_first(listing: Listing, port: int, shape: Sequence[int]) -> bool:
    """OpenCV gives NCHW to TFLite's NHWC models. A blob that can only be NHWC is left as it is."""
    declared = listing.inputs()[port].shape or ()
    if not listing.entrance.channels_last or not len(shape) == len(declared) == 4:
        return False
    as_given, turned = tuple(shape[1:]), (*shape[2:], shape[1])
    return fits(turned, declared[1:]) or not (
        fits(as_given, declared[1:]) or shape[3] == declared[3] != shape[1]
    )


def feed_of(listing: Listing, port: int, blob: Array, scale: float, mean: Sequence[float]) -> Feed:
    """A copy of a blob, with a mean for each channel subtracted and then scaled."""
    edge, transposed = listing.inputs()[port], comes_channels_first(listing, port, blob.shape)
    blob = blob.transpose(0, 2, 3, 1) if transposed else blob
    if scale != 1 or any(mean):
        axis = 3 if listing.entrance.channels_last and blob.ndim == 4 else 1
        offsets = np.zeros(blob.shape[axis] if blob.ndim > 1 else 1, np.float32)
        offsets[: len(mean)] = mean[: len(offsets)]
        offsets[4:] = mean[0] if len(set(mean)) == 1 else 0
        offsets = offsets.reshape(-1, *[1] * (blob.ndim - axis - 1))
        blob = (blob.astype(np.float32) - offsets) * np.float32(scale)
    if edge.shape is not None and len(edge.shape) < 2 and blob.size == max(blob.shape, default=1):
        blob = blob.reshape(-1 if edge.shape or blob.size != 1 else ())  # From a column.
    with np.errstate(all="ignore"):
        array = blob.astype(edge.dtype or np.float32, order="C")
    if array.dtype.kind in "iu" and array.dtype != blob.dtype and (array != blob).any():
        raise InputError(
            f"input {listing.input_names[port]!r} is {array.dtype}, but the blob has values that "
            "are fractions or do not fit; convert it (for a quantised net, see getInputDetails)"
        )
    return Feed(array, transposed)


def _opened(
    shape: tuple[int, ...], earlier: DeclaredShape | None, declared: DeclaredShape | None
) -> DeclaredShape:
    if earlier is None or len(earlier) != len(shape):
        return shape
    if declared is None or len(declared) != len(shape):
        declared = shape
    return tuple(
        own if not isinstance(own, int) else size if size == old else None
        for size, old, own in zip(shape, earlier, declared, strict=True)
    )


def _as_opencv(output: Any, transposed: bool) -> Array:
    """OpenCV 4 has only float32 and bytes. Integers that float32 would change stay as they are."""
    if not isinstance(output, np.ndarray):
        raise InputError("the output is a sequence or absent; use lamella.compile for this model")
    if output.dtype not in (np.float32, np.int8, np.uint8, object):
        floats = output.astype(np.float32)
        output = output if output.dtype.kind in "iu" and (floats != output).any() else floats
    if transposed and output.ndim == 4:
        return np.ascontiguousarray(output.transpose(0, 3, 1, 2))
    return matrix(output)
