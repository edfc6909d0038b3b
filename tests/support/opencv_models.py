"""Running a Caffe or Darknet model in OpenCV and in Lamella, and comparing all that they give."""

import cv2
import numpy as np
import onnxruntime

import lamella
from lamella.graph import Input, Output


def opencv_net(format, text, weights):
    return cv2.dnn.readNet(
        format, np.frombuffer(weights or b"", np.uint8), np.frombuffer(text.encode(), np.uint8)
    )


def listed_layers(network):
    """The names and types of the model's own layers, in order."""
    inner = (layer for layer in network if not isinstance(layer, Input | Output))
    return list(dict.fromkeys(tuple(layer.origins[0]) for layer in inner))


def opencv_outputs(net, inputs):
    for name, x in inputs.items():
        net.setInput(x, name)
    names = net.getUnconnectedOutLayersNames()
    return {name: ys[0] for name, ys in zip(names, net.forwardAndRetrieve(names), strict=True)}


def run(network, inputs, backends=("reference",), **options):
    return lamella.compile(network, backends=list(backends), **options).run(inputs)


def run_saved(network, inputs, folder):
    """The outputs that onnxruntime computes from the network saved as ONNX."""
    lamella.save(network, folder / "saved.onnx")
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    session = onnxruntime.InferenceSession(folder / "saved.onnx", options)
    names = [output.name for output in session.get_outputs()]
    return dict(zip(names, session.run(None, inputs), strict=True))


def assert_outputs_agree(actual, expected, tolerance=1e-4):
    assert expected
    for name, y in expected.items():
        assert actual[name].shape == y.shape, name
        assert np.isfinite(y).all() and y.any(), name
        np.testing.assert_allclose(actual[name], y, tolerance, tolerance, err_msg=name)


def assert_like_opencv(format, text, weights, inputs, folder, backends=("reference",)):
    """Layers and outputs are OpenCV's, and stay so when the network is saved."""
    net, network = opencv_net(format, text, weights), lamella.load(text.encode(), weights)
    expected = opencv_outputs(net, inputs)
    assert [name for name, _ in listed_layers(network)] == list(net.getLayerNames())
    assert_outputs_agree(run(network, inputs, backends), expected)
    assert_outputs_agree(run_saved(network, inputs, folder), expected)
    return network
