"""`Net`: OpenCV's methods, over a network and the engines that are compiled from it."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from typing import Any, overload

import numpy as np

from lamella.analysis import draw
from lamella.dnn import building, quantizing
from lamella.dnn.conventions import (
    NotFoundError,
    Scalar,
    Vector,
    number,
    numbers,
    reported,
    reported_methods,
    scalar,
    vector,
)
from lamella.dnn.costs import Costs, checked_shape, checked_shapes, shares_of_time
from lamella.dnn.grouping import list_layers
from lamella.dnn.layer import AsyncArray, DictValue, Layer
from lamella.dnn.listing import Listing
from lamella.dnn.loading import read
from lamella.dnn.nodes import Node, Pin
from lamella.dnn.running import Run, Runner, Shapes, feed_of, part_of
from lamella.errors import InputError, ModelError
from lamella.files import write_text
from lamella.graph import Array, Network

_UNSET: Any = object()


@reported_methods
class Net:
    """An empty net, to build with `addLayer`, or one over a copy of a `lamella.Network`."""

    _built_for: dict[int, int] | None  # The inputs' ranks.
    _latest: Run | None
    _shares: tuple[object, Array] | None  # Of the time, for an engine and its input shapes.

    def __init__(self, network: Network | None = None) -> None:
        self._adopt(list_layers(Network() if network is None else network.copy(), None))

    @staticmethod
    @reported
    def readFromModelOptimizer(
        xml: Any = None,
        bin: Any = None,
        *,
        bufferModelConfig: Any = None,
        bufferWeights: Any = None,
    ) -> Net:
        """Read OpenVINO's IR, from two paths or two buffers."""
        model = xml if bufferModelConfig is None else bufferModelConfig
        return Net._of(read(model, bin if bufferWeights is None else bufferWeights, "openvino"))

    # Running.

    def setInput(
        self, blob: Array, name: str = "", scalefactor: float = 1.0, mean: Scalar = None
    ) -> None:
        """Set an input, by default the first, to a copy of `(blob - mean) * scalefactor`."""
        port, array = (
            self._listing.input_port(name),
            numbers(blob, "the blob", "an array of numbers"),
        )
        scale = 1 if scalefactor is None else number(scalefactor, "scalefactor")
        offsets = () if mean is None else scalar(mean, "mean")
        self._runner.feeds[port] = feed_of(self._listing, port, array, scale, offsets)

    @overload
    def forward(self, outputName: str = "", /) -> Array: ...
    @overload
    def forward(self, outBlobNames: list[str] | tuple[str, ...], /) -> tuple[Array, ...]: ...
    @overload
    def forward(self, *arguments: Any, **keywords: Any) -> Any: ...
    def forward(  # type: ignore[misc]
        self,
        first: Any = None,
        second: Any = _UNSET,
        /,
        *,
        outputName: Any = None,
        outputBlobs: Any = _UNSET,
        outBlobNames: Any = None,
    ) -> Any:
        """`forward([name])` gives one array, by default from the last layer.

        `forward(names)` gives a tuple with one for each name, and `forward(None, name)` a tuple
        with all the outputs of one layer.
        """
        listed = isinstance(first, list | tuple | np.ndarray)
        names = first if listed and len(first) and isinstance(first[0], str) else outBlobNames
        if names is not None:
            return self._compute([self._pin(name) for name in names])
        if listed or second is not _UNSET or outputBlobs is not _UNSET:
            return self.forwardAndRetrieve([outputName if second is _UNSET else second])[0]
        return self._compute([self._pin(outputName if first is None else first)])[0]

    def forwardAndRetrieve(self, outBlobNames: Sequence[str]) -> tuple[tuple[Array, ...], ...]:
        """All the outputs of each of these layers."""
        names = [outBlobNames] if isinstance(outBlobNames, str) else outBlobNames
        groups = [self._pin(name).node.pins() for name in names]
        outputs = iter(self._compute([pin for group in groups for pin in group]))
        return tuple(tuple(next(outputs) for _ in group) for group in groups)

    def forwardAsync(self, outputName: str = "") -> AsyncArray:
        """Start a forward pass on the present inputs, which may be set again at once."""
        run = self._latest = self._runner.prepare((self._pin(outputName),))
        return AsyncArray(lambda: run()[0])

    def getPerfProfile(self) -> tuple[int, Array]:
        """The ticks of the latest forward pass, and each layer's part of them from id 1 on."""
        run = self._latest
        if run is None:
            raise InputError("there is nothing to report yet; call forward first")
        key = (run.engine, [x.shape for x in run.inputs.values()])
        if self._shares is None or self._shares[0] != key:
            self._shares = key, shares_of_time(self._listing, run)
        ticks = np.rint(self._shares[1] * run.ticks)
        return int(ticks.sum()), ticks

    def setPreferableBackend(self, backendId: int) -> None:
        self._runner.prefer(backend=int(number(backendId, "the back end")))

    def setPreferableTarget(self, targetId: int) -> None:
        self._runner.prefer(target=int(number(targetId, "the target")))

    def setHalideScheduler(self, scheduler: str | os.PathLike[str]) -> None:
        """Name the YAML file of schedules that DNN_BACKEND_HALIDE will use."""
        self._runner.prefer(schedule=os.path.abspath(scheduler) if scheduler else None)

    def enableFusion(self, fusion: bool) -> None:
        self._runner.prefer(fusion=bool(fusion))

    def enableWinograd(self, useWinograd: bool) -> None:
        self._runner.prefer(winograd=bool(useWinograd))

    # Building and editing.

    def addLayer(self, name: str, type: str, dtype: int, params: Mapping[str, Any]) -> int:
        """Add an unconnected layer, and return its id. Its weights go in `getLayer(id).blobs`."""
        self._changed()
        return building.add(self._listing, name, type, params).id

    def addLayerToPrev(self, name: str, type: str, dtype: int, params: Mapping[str, Any]) -> int:
        added = self.addLayer(name, type, dtype, params)
        building.connect(self._listing, Pin(self._listing.node(added - 1)), name)
        return added

    def connect(self, outPin: str, inpPin: str) -> None:
        """Pins are `layer`, `layer.number` or `layer.label`. An empty layer is the input."""
        self._changed()
        building.connect(self._listing, self._listing.pin(outPin), inpPin)

    def registerOutput(self, outputName: str, layerId: int, outputPort: int) -> int:
        source = self._listing.pin(f"{self._listing.node(layerId).name}.{outputPort}")
        added = self.addLayer(outputName, "Identity", 0, {})
        building.connect(self._listing, source, outputName)
        self._listing.results.append(self._listing.node(added))
        return added

    def setInputsNames(self, inputBlobNames: Sequence[str]) -> None:
        self._listing.name_inputs(inputBlobNames)

    def setInputShape(self, inputName: str, shape: Sequence[int]) -> None:
        """Declare the shape that the counts and the Model classes go by, if they are given none."""
        self._listing.inputs()[self._listing.input_port(inputName)].shape = checked_shape(shape)

    def getParam(self, layer: Any = None, numParam: int = 0, *, layerName: Any = None) -> Array:
        node = self._listing.node(layer if layerName is None else layerName)
        return node.blob_values()[_blob_index(node, numParam)].copy()

    def setParam(
        self, layer: Any = None, numParam: int = 0, blob: Any = None, *, layerName: Any = None
    ) -> None:
        """Replace one of a layer's weights. The next forward pass uses it."""
        node = self._listing.node(layer if layerName is None else layerName)
        following = node.recipe is not None and numParam == len(node.recipe.blobs)
        building.set_blob(node, numParam if following else _blob_index(node, numParam), blob)
        self._changed()

    def quantize(
        self,
        calibData: Sequence[Array],
        inputsDtype: int,
        outputsDtype: int,
        perChannel: bool = True,
    ) -> Net:
        """An int8 net, calibrated on one batch for each input. The types are CV_32F or CV_8S."""
        feeds = quantizing.calibration_feeds(self._listing, calibData)
        listing = self._built({port: feed.array.shape for port, feed in feeds.items()})
        return Net._of(quantizing.quantized(listing, feeds, inputsDtype, outputsDtype, perChannel))

    def getInputDetails(self) -> tuple[Array, Array]:
        """A quantised net's scales and zero points, one of each for each input."""
        return quantizing.details(self._built(), inputs=True)

    def getOutputDetails(self) -> tuple[Array, Array]:
        return quantizing.details(self._built(), inputs=False)

    # Looking.

    def empty(self) -> bool:
        return len(self._listing.nodes) == 1

    def getLayerId(self, layer: str) -> int:
        return self._listing.id_of(layer)

    def getLayerNames(self) -> tuple[str, ...]:
        """The names of the layers from id 1 on."""
        return tuple(node.name for node in self._listing.nodes[1:])

    def getLayer(self, layerId: Any = None, *, layerName: str | None = None) -> Layer:
        key = layerId._value if isinstance(layerId, DictValue) else layerId
        return Layer(self, self._listing.node(key if layerName is None else layerName))

    def getLayerTypes(self) -> tuple[str, ...]:
        return tuple(sorted({node.type for node in self._listing}))

    def getLayersCount(self, layerType: str) -> int:
        return sum(node.type == layerType for node in self._listing)

    def getUnconnectedOutLayers(self) -> Vector:
        return vector(np.array([node.id for node in self._listing.ends()], np.int32))

    def getUnconnectedOutLayersNames(self) -> tuple[str, ...]:
        return tuple(node.name for node in self._listing.ends())

    def getLayersShapes(self, *arguments: Any, **keywords: Any) -> tuple[Any, ...]:
        """For input shapes: the ids, and the shapes of each layer's inputs and outputs."""
        costs, nodes = self._costs(arguments, keywords)
        inputs = (filter(None, node.sources) if node.id else node.pins() for node in nodes)
        return (
            np.array([node.id for node in nodes], np.int32),
            tuple(tuple(map(costs.shape, pins)) for pins in inputs),
            tuple(tuple(map(costs.shape, node.pins())) for node in nodes),
        )

    def getFLOPS(self, *arguments: Any, **keywords: Any) -> int:
        """The operations for `([layerId,] shape or shapes)`."""
        costs, nodes = self._costs(arguments, keywords)
        return sum(map(costs.operations, nodes))

    def getMemoryConsumption(self, *arguments: Any, **keywords: Any) -> tuple[int, int]:
        """The bytes of the weights and of all outputs, for `([layerId,] shape or shapes)`."""
        costs, nodes = self._costs(arguments, keywords)
        weights, outputs = zip(*map(costs.memory, nodes), strict=True)
        return sum(weights), sum(outputs)

    def dump(self) -> str:
        """Graphviz text with the layers' parameters, back ends and fused groups."""
        self._pin("")
        network = part_of(self._listing, self._listing.end_pins(), self._runner.shapes)
        return draw(network, **self._runner.preferences.options()).dot()

    def dumpToFile(self, path: str | os.PathLike[str]) -> None:
        write_text(path, self.dump())

    # For this package's other classes.

    @staticmethod
    def _of(listing: Listing) -> Net:
        net = Net.__new__(Net)
        net._adopt(listing)
        return net

    def _adopt(self, listing: Listing) -> None:
        self._listing, self._runner = listing, Runner(listing)
        self._built_for = self._latest = self._shares = None

    def _changed(self) -> None:
        self._built_for = self._shares = None
        self._runner.forget_engines()

    def _built(self, shapes: Shapes | None = None) -> Listing:
        shapes = self._runner.shapes if shapes is None else shapes
        ranks = {port: len(shape) for port, shape in shapes.items()}
        if ranks != self._built_for:
            self._built_for = None
            building.build(self._listing, shapes)
            self._built_for = ranks
        return self._listing

    def _pin(self, name: Any) -> Pin:
        if self.empty():
            raise ModelError("the net is empty; read a model with readNet, or call addLayer")
        listing = self._built()
        if name is None or (isinstance(name, str) and not name):
            return Pin(listing.nodes[-1])
        pin = listing.pin(name)
        if pin.port >= len(pin.node.outputs):
            why = "" if pin.node.outputs else ", since quantising merged it with its neighbour"
            raise NotFoundError(f"{pin.node.label} has no output {pin.port}{why}")
        return pin

    def _compute(self, pins: list[Pin]) -> tuple[Array, ...]:
        distinct = tuple(dict.fromkeys(pins))
        if not distinct:
            return ()
        run = self._runner.prepare(distinct)
        outputs, self._latest = run(), run
        if len(distinct) == len(pins):
            return tuple(outputs)
        return tuple(outputs[distinct.index(pin)].copy() for pin in pins)

    def _costs(
        self, arguments: Sequence[Any], keywords: dict[str, Any]
    ) -> tuple[Costs, list[Node]]:
        names = ("layerId", "netInputShape", "netInputShapes")
        given = [*arguments, *(keywords[name] for name in names if name in keywords)]
        if len(given) not in (1, 2) or not keywords.keys() <= set(names):
            raise InputError("give an input shape or a list of them, after a layer's id if any")
        nodes = [self._listing.node(key) for key in given[:-1]] or self._listing.nodes
        shapes = checked_shapes(self._listing, given[-1])
        return Costs(self._built(shapes), shapes), nodes

    def _set_blobs(self, node: Node, values: Sequence[Array]) -> None:
        self._changed()
        building.set_blobs(node, values)

    def _run_alone(self, node: Node, inputs: Sequence[Array]) -> tuple[Array, ...]:
        alone = Net._of(building.isolated(self._listing, node, len(inputs)))
        for port, blob in enumerate(inputs):
            alone.setInput(blob, f".{port}")
        return alone.forwardAndRetrieve([""])[0]

    def _keep_all_regions(self) -> None:
        self._changed()
        building.keep_all_regions(self._listing)


def _blob_index(node: Node, index: int) -> int:
    count = len(node.recipe.blobs if node.recipe else node.blobs)
    if not isinstance(index, int | np.integer) or not 0 <= index < count:
        raise NotFoundError(f"{node.label} has {count} blobs, so there is no blob {index!r}")
    return index
