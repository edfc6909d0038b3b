"""Tensors that stay on a device, with a stand-in for the device."""

import numpy as np
import pytest

import lamella
from lamella.backends import DeviceTensor, Memory
from tests.support.onnx_graph import Graph
from tests.support.tiny_backend import Tiny, TinyProgram

X = np.float32([[-1, 2, -3]])


class Far:
    """A tensor on a device, which spells its type as PyTorch does."""

    def __init__(self, array, number=0):
        self.hidden, self.shape, self.dtype = array, array.shape, f"far.{array.dtype}"
        self.number = number

    def __dlpack_device__(self):
        return 2, self.number


class FarProgram(TinyProgram):
    def run_on_device(self, inputs, times):
        arrays = [x.owner.hidden if isinstance(x, DeviceTensor) else x for x in inputs]
        return [DeviceTensor(Far(y), y.shape, y.dtype) for y in self.run(arrays, times)]


class Device(Tiny):
    name, memory, copies = "device", Memory.DEVICE, 0

    def takes(self, device):
        return device == (2, 0)

    def to_host(self, tensor):
        self.copies += 1
        return tensor.owner.hidden.copy()

    def prepare(self, network, settings, progress):
        return FarProgram(self.name, network)


def relu_engine(*backends):
    g = Graph()
    return lamella.compile(g.model(g.Relu(g.input(("rows", 1), 3))), backends=backends)


def test_outputs_stay_where_the_inputs_are():
    engine = relu_engine(device := Device())
    for x in (X, np.tile(X, (4, 1))):
        (far,), (near,) = engine.run({"x0": Far(x)}).values(), engine.run({"x0": x}).values()
        assert far.hidden.tolist() == near.tolist() == np.maximum(x, 0).tolist()
    assert device.copies == 0


def test_other_back_ends_and_shape_rules_get_copies():
    g = Graph()
    x, shape = g.Relu(g.input(value=X)), g.input(value=[3, 1])
    model = g.model(g.Relu(g.Neg(x) + 1), g.Reshape(x, shape))
    engine = lamella.compile(model, backends=[Device(), "reference"])
    for shape in ([3, 1], [1, 3], [3, 1]):
        far, near = engine.run({"x0": Far(X), "x1": Far(np.array(shape))}).values()
        assert far.hidden.tolist() == [[1, 0, 1]]
        np.testing.assert_array_equal(near, np.float32([0, 2, 0]).reshape(shape), strict=True)


@pytest.mark.parametrize(
    ("backend", "value", "message"),
    [
        ("reference", Far(X), r"'x0' is on DLPack device \(2, 0\).*copy the inputs to the host"),
        (Device(), Far(X, 1), r"'x0' is on DLPack device \(2, 1\)"),
        (Device(), Far(X.astype(np.float16)), "must be float32, but got float16"),
        (Device(), Far(X.T), "give axis 1 the size 3"),
    ],
)
def test_a_tensor_that_cannot_be_taken_is_explained(backend, value, message):
    with pytest.raises(lamella.InputError, match=message):
        relu_engine(backend).run({"x0": value})
