"""What only a GPU can show: the driver's calls, and tensors shared with PyTorch."""

import gc

import numpy as np
import pytest

import lamella
from lamella import layers
from lamella.backends import CUDA
from tests.support.backends import needs_gpu

pytestmark = [pytest.mark.slow, needs_gpu]


@pytest.fixture
def torch():
    import torch

    if not torch.cuda.is_available():
        pytest.skip("needs a PyTorch that can use the GPU")
    return torch


def doubling(*after):
    network = lamella.Network()
    x = network.add_input("x", ("rows", 3, "columns"), "float32")
    y = network.add(layers.Elementwise("add"), x, x).outputs[0]
    for layer in after:
        y = network.add(layer, y).outputs[0]
    network.add_output("y", y)
    return network


def test_tensors_of_any_layout_stay_on_the_device(torch):
    engine = lamella.compile(doubling(), backends=["cuda"])
    whole = torch.randn(8, 3, 50, device="cuda")
    views = [whole, whole[2:], whole[::2, :, 1::3], whole.transpose(0, 2), whole[:0]]
    views.append(whole[:1, :1].expand(4, 3, 50))
    results = [torch.from_dlpack(engine.run({"x": x})["y"]) for x in views]
    del engine
    gc.collect()
    for x, y in zip(views, results, strict=True):
        assert y.is_cuda
        assert torch.equal(y, 2 * x)


def test_a_run_waits_for_the_work_that_makes_its_input(torch):
    engine = lamella.compile(doubling(), backends=["cuda"])
    x = torch.zeros(4, 3, 5, device="cuda")
    engine.run({"x": x})
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(100_000_000)
        x += 1
        assert torch.from_dlpack(engine.run({"x": x})["y"]).min() == 2


def test_a_device_tensor_reaches_layers_that_run_on_the_host(torch):
    engine = lamella.compile(doubling(layers.NonZero()), backends=["cuda", "reference"])
    x = torch.randn(2, 3, 4, device="cuda").relu()
    np.testing.assert_array_equal(engine.run({"x": x})["y"], np.nonzero(x.cpu().numpy()))


def test_a_missing_device_lists_those_present():
    with pytest.raises(lamella.BackendError, match=r"no device 99; choose from 0 \("):
        lamella.compile(doubling(), backends=[CUDA(device=99)])
