import itertools

import numpy as np
import pytest

import lamella
from lamella import dnn
from tests.support.opencv import OPENCV

TABLE = {
    "DEFAULT": ["CPU", "OPENCL", "OPENCL_FP16", "CPU_FP16"],
    "OPENCV": ["CPU", "OPENCL", "OPENCL_FP16", "CPU_FP16"],
    "INFERENCE_ENGINE": ["CPU", "OPENCL", "OPENCL_FP16", "MYRIAD", "FPGA", "HDDL", "NPU"],
    "HALIDE": ["CPU", "OPENCL"],
    "CUDA": ["CUDA", "CUDA_FP16"],
}


def names(prefix):
    return [name.removeprefix(prefix) for name in dir(dnn) if name.startswith(prefix)]


def prefer(net, backend, target):
    net.setPreferableBackend(getattr(dnn, f"DNN_BACKEND_{backend}"))
    net.setPreferableTarget(getattr(dnn, f"DNN_TARGET_{target}"))


@pytest.fixture
def net(cnn):
    net = dnn.readNetFromONNX(cnn.plain)
    net.setInput(cnn.blob)
    return net


def test_a_blank_pair_is_refused_at_forward_and_can_be_mended(net):
    for backend, target in itertools.product(names("DNN_BACKEND_"), names("DNN_TARGET_")):
        if target not in TABLE.get(backend, ()):
            prefer(net, backend, target)
            with pytest.raises(lamella.BackendError, match=f"DNN_BACKEND_{backend}"):
                net.forward()
    prefer(net, "DEFAULT", "CPU")
    assert net.forward().shape == (1, 5)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("backend", "target", "name"),
    [
        ("DEFAULT", "CPU_FP16", "cpu"),
        ("DEFAULT", "OPENCL", "opencl"),
        ("OPENCV", "OPENCL_FP16", "opencl"),
        ("HALIDE", "CPU", "halide"),
        ("INFERENCE_ENGINE", "CPU", "openvino"),
    ],
)
def test_a_pair_runs_on_its_back_end(net, cnn, backend, target, name):
    theirs = OPENCV.readNetFromONNX(cnn.plain)
    theirs.setInput(cnn.blob)
    prefer(net, backend, target)
    np.testing.assert_allclose(
        net.forward(), theirs.forward(), atol=0.1 if "16" in target else 1e-4
    )
    (step, *_) = (x for x in net._state.latest.engine.steps if "onnx_node!conv" in x.layers)
    assert step.backend == name
    assert f"{name}:" in net.dump()
    available = dnn.getAvailableTargets(getattr(dnn, f"DNN_BACKEND_{backend}"))
    assert getattr(dnn, f"DNN_TARGET_{target}") in available


@pytest.mark.slow
def test_a_missing_device_is_named(net):
    prefer(net, "INFERENCE_ENGINE", "MYRIAD")
    with pytest.raises(lamella.BackendError, match=r"MYRIAD.*CPU"):
        net.forward()


@pytest.mark.slow
def test_the_schedule_file_reaches_halide(net, tmp_path):
    path = tmp_path / "schedule.yml"
    path.write_text("%YAML:1.0\nscheduling:\n  onnx_node!relu:\n    twist: x\n")
    net.setHalideScheduler(path)
    prefer(net, "HALIDE", "CPU")
    with pytest.raises(dnn.error, match="twist"):
        net.forward()
    path.write_text("%YAML:1.0\nscheduling:\n  onnx_node!relu:\n    parallel: y\n")
    assert net.forward().shape == (1, 5)
    assert not net._state.latest.engine.fallbacks


def test_the_number_of_threads(net):
    dnn.setNumThreads(3)
    try:
        net.forward()
    finally:
        dnn.setNumThreads(-1)
    assert net._state.latest.engine.threads == 3


class Doubling:
    def __init__(self, params, blobs):
        pass

    def getMemoryShapes(self, inputs):  # noqa: N802
        return inputs

    def forward(self, inputs):
        raise AssertionError("the back end was to use the node")

    def openvino_node(self, inputs):
        from openvino import opset13

        return [opset13.add(inputs[0], inputs[0])]


@pytest.mark.slow
def test_a_custom_layer_supplies_its_own_node(cnn):
    net = dnn.Net()
    net.addLayerToPrev("twice", "Doubling", dnn.CV_32F, {})
    net.setInput(cnn.blob)
    prefer(net, "INFERENCE_ENGINE", "CPU")
    dnn.registerLayer("Doubling", Doubling)
    try:
        np.testing.assert_array_equal(net.forward(), cnn.blob * 2)
    finally:
        dnn.unregisterLayer("Doubling")
