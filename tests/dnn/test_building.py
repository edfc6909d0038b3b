"""Scripts that build nets by hand, or bring layers of their own."""

import numpy as np
import pytest
from onnx import helper

import lamella
from lamella import dnn as ours
from tests.support.onnx_graph import Graph
from tests.support.opencv import on_both, refusal

X = np.random.default_rng(0).standard_normal((1, 2, 5, 5), np.float32)


def weights(*shape):
    return np.random.default_rng(1).uniform(0.1, 1, shape).astype(np.float32)


@on_both()
def test_an_empty_net(dnn):
    net = dnn.Net()
    return net.empty(), net.getLayerNames(), net.getLayerTypes(), net.getUnconnectedOutLayers()


@pytest.mark.parametrize(
    ("type", "parameters", "blobs"),
    [
        ("ReLU", {"negative_slope": 0.1}, []),
        ("ReLU6", {"max_value": 0.5}, []),
        *((name, {}, []) for name in ("Sigmoid", "TanH", "AbsVal", "Swish", "Mish", "Identity")),
        ("Softmax", {"axis": 1}, []),
        ("Flatten", {}, []),
        ("Power", {"scale": 2.0, "shift": 1.0}, []),
        ("Pooling", {"pool": "ave", "kernel_size": 2}, []),
        ("Pooling", {"pool": "MAX", "kernel_size": 2, "stride": 2}, []),
        ("Pooling", {"kernel_size": 2, "stride": 2, "ceil_mode": False}, []),
        ("Resize", {"zoom_factor": 2, "interpolation": "nearest"}, []),
        ("Convolution", {"kernel_size": 3, "num_output": 4, "pad": 1}, [(4, 2, 3, 3), (4,)]),
        ("Convolution", {"kernel_size": 1, "num_output": 4}, [(4, 2, 1, 1)]),
    ],
)
@on_both(1e-5)
def test_one_layer(dnn, type, parameters, blobs):
    net = dnn.Net()
    number = net.addLayerToPrev("only", type, dnn.CV_32F, parameters)
    if blobs:
        net.getLayer(number).blobs = [weights(*shape) for shape in blobs]
    net.setInput(X)
    return number, net.forward()


@on_both(1e-5)
def test_connections_by_name(dnn):
    net = dnn.Net()
    net.setInputsNames(["image"])
    net.setInputShape("image", X.shape)
    numbers = [net.addLayer(name, name, dnn.CV_32F, {}) for name in ("ReLU", "Sigmoid", "TanH")]
    net.connect("", "ReLU")
    net.connect("ReLU", "Sigmoid")
    net.connect(outPin="ReLU", inpPin="TanH")
    net.setInput(X, "image")
    ends = net.getUnconnectedOutLayersNames()
    return numbers, ends, net.forward(ends), net.getFLOPS(X.shape), net.getLayerTypes()


@on_both(1e-5)
def test_a_loaded_net_gets_a_further_layer_and_output(dnn, cnn):
    net = dnn.readNetFromONNX(cnn.plain)
    added = net.addLayerToPrev("prob", "Softmax", dnn.CV_32F, {"axis": 1})
    net.setInput(cnn.blob)
    result = net.forward()
    registered = net.registerOutput("features", 4, 0)
    return added, result, registered, net.getUnconnectedOutLayersNames()


@on_both()
def test_what_is_refused(dnn):
    net = dnn.Net()
    net.setInputsNames(["x"])
    seen = [refusal(dnn, net.addLayer, name, "ReLU", dnn.CV_32F, {}) for name in "aba"]
    seen += [refusal(dnn, net.connect, *pins) for pins in ("ba", "ac", "ca", ("", "a"), "ab")]
    net.setInput(X)
    seen += [
        refusal(dnn, net.forward),
        refusal(dnn, net.addLayerToPrev, "c", "Odd", dnn.CV_32F, {}),
    ]
    return [*seen, refusal(dnn, net.forward)]


def test_pins_with_numbers_and_labels():
    net = ours.Net()
    net.setInputsNames(["left", "right"])
    net.addLayer("halves", "Slice", ours.CV_32F, {"axis": 1, "slice_point": 1})
    net.addLayer("joined", "Concat", ours.CV_32F, {"axis": 1})
    net.addLayer("turned", "Permute", ours.CV_32F, {"order": [0, 2, 3, 1]})
    for pins in [(".left", "halves.0"), (".1", "joined.1"), ("joined", "turned")]:
        net.connect(*pins)
    net.setInput(X, "left")
    with pytest.raises(lamella.ModelError, match=r"'joined'.*input 0 is not connected"):
        net.forward()
    net.connect("halves.1", "joined.0")
    net.setInput(-X, "right")
    expected = np.concatenate([X[:, 1:], -X], 1).transpose(0, 2, 3, 1)
    np.testing.assert_array_equal(net.forward(), expected)
    with pytest.raises(lamella.InputError, match="no output 'middle'"):
        net.connect(".middle", "joined")


def test_weights_come_through_parameters_and_set_param():
    net, matrix, bias = ours.Net(), weights(3, 50), weights(3)
    net.addLayerToPrev("fc", "InnerProduct", ours.CV_32F, {"blobs": [matrix]})
    net.setInput(X)
    np.testing.assert_allclose(net.forward(), X.reshape(1, 50) @ matrix.T, atol=1e-5)
    net.setParam("fc", 1, bias)
    np.testing.assert_allclose(net.forward(), X.reshape(1, 50) @ matrix.T + bias, atol=1e-5)


def test_a_loaded_layer_is_connected_to_another():
    g = Graph()
    x = g.input(value=X)
    net = ours.readNetFromONNX(g.model(g.Neg(g.Relu(g.Sigmoid(x, name="a"), name="b"))))
    net.connect("", "b.0")
    net.setInput(X)
    np.testing.assert_array_equal(net.forward(), -np.maximum(X, 0))


class Affine:
    """Written as OpenCV's tutorial has it: sizes are noted in one method for the other."""

    def __init__(self, params, blobs):
        self.margin, self.factors = params["margin"], params.get("factors", (1, 1))
        self.offset = blobs[0].sum() if blobs else 0

    def getMemoryShapes(self, inputs):  # noqa: N802
        batch, channels, height, width = inputs[0]
        self.end = width - self.margin
        return [[batch, channels, height, self.end]]

    def forward(self, inputs):
        (x,) = inputs
        x *= self.factors[1]
        return [x[..., : self.end] + self.offset]


def custom_model():
    g = Graph()
    x = g.Affine(g.Relu(g.input(value=X)), g.weights(3), margin=2, factors=[1.0, 2.5], domain="my")
    model = g.proto(g.Sigmoid(x))
    model.opset_import.append(helper.make_opsetid("my", 1))
    model.graph.output[0].type.CopyFrom(helper.make_tensor_type_proto(1, (1, 2, 5, 3)))
    return np.frombuffer(model.SerializeToString(), np.uint8)


@on_both(1e-5)
def test_a_custom_onnx_operator_at_changing_sizes(dnn):
    seen = [refusal(dnn, dnn.readNetFromONNX, custom_model())]
    dnn.registerLayer("my.Affine", Affine)
    try:
        net = dnn.readNetFromONNX(custom_model())
        for blob in (X, X[..., :4], X, X[..., :4]):
            net.setInput(blob)
            seen.append(net.forward())
        return seen, net.getLayer(2).type, net.getLayer(2).blobs
    finally:
        dnn.unregisterLayer("my.Affine")


@on_both(1e-5)
def test_a_built_in_type_is_replaced_for_a_while(dnn):
    def run():
        net = dnn.Net()
        net.addLayerToPrev("only", "ReLU", dnn.CV_32F, {"margin": 1})
        net.setInput(X)
        return net.forward()

    dnn.registerLayer("ReLU", Affine)
    try:
        replaced = run()
    finally:
        dnn.unregisterLayer("ReLU")
    return replaced, run(), dnn.unregisterLayer("Unheard")


def test_a_custom_layer_that_breaks_its_promise_is_named():
    class Liar(Affine):
        def forward(self, inputs):
            return inputs

    ours.registerLayer("my.Affine", Liar)
    net = ours.readNetFromONNX(custom_model())
    ours.unregisterLayer("my.Affine")
    net.setInput(X)
    with pytest.raises(ours.error, match=r"Affine1.*getMemoryShapes promised \[\(1, 2, 5, 3\)\]"):
        net.forward()
    with pytest.raises(lamella.InputError, match="getMemoryShapes and forward"):
        ours.registerLayer("Plain", dict)
