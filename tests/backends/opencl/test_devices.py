"""Choosing an OpenCL device, and keeping within its limits."""

import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest

import lamella
from lamella import layers
from lamella.backends import OpenCL
from tests.support import gpu_cases, kernel_cases
from tests.support.cuda_emulator import EmulatedCUDA, the_device

pytestmark = pytest.mark.slow  # `make test` must not need an OpenCL driver.
ROOT = Path(__file__).parents[3]


def run_python(script, **variables):
    command = [sys.executable, "-c", script]
    result = subprocess.run(
        command, cwd=ROOT, env=os.environ | variables, capture_output=True, text=True, timeout=300
    )
    assert result.returncode == 0, result.stderr
    return result.stdout


def test_a_device_is_chosen_by_number_kind_or_name():
    lines = OpenCL().devices()
    number = next(n for n, line in enumerate(lines) if "Portable Computing Language" in line)
    for choice in (number, str(number), "portable computing"):
        assert OpenCL(choice).open().number == number
    assert "(cpu, " in lines[OpenCL("CPU").open().number]


@pytest.mark.parametrize("choice", [99, -1, "no such thing"])
def test_a_missing_device_lists_those_present(choice):
    assert "choose from 0: " in OpenCL(choice).unavailable()


def test_with_no_driver_it_says_what_to_install(tmp_path):
    script = "from lamella.backends import OpenCL; print(OpenCL().unavailable())"
    assert "pocl-opencl-icd" in run_python(script, OCL_ICD_VENDORS=str(tmp_path))


def test_without_float64_those_layers_are_declined(monkeypatch):
    device = OpenCL().open()
    monkeypatch.setattr(device, "target", replace(device.target, doubles=False))
    network = lamella.Network()
    x = network.add_input("x", (3,), "float64")
    network.add_output("y", network.add(layers.Activation("tanh"), x))
    with pytest.raises(lamella.UnsupportedError, match="float64"):
        lamella.compile(network, backends=["opencl"])


def test_a_buffer_beyond_the_device_is_refused():
    with pytest.raises(lamella.InputError, match="device allows"):
        OpenCL().open().allocate(1 << 50)


@pytest.mark.parametrize(("threads", "shared_bytes"), [(1, 1024), (12, 1024), (64, 2048)])
def test_the_shared_kernels_fit_small_devices(threads, shared_bytes, monkeypatch):
    """On the emulator, which compiles them much faster than PoCL does."""
    device, launch = the_device(), the_device().time
    small = replace(device.target, threads=threads, shared_bytes=shared_bytes)
    monkeypatch.setattr(device, "target", small)

    def checked(launches):
        assert all(x.threads <= threads for x in launches)
        return launch(launches)

    monkeypatch.setattr(device, "time", checked)
    for generator in (kernel_cases.convolution, kernel_cases.matmul, gpu_cases.long_rows):
        for seed in range(2):
            gpu_cases.check(generator, seed, EmulatedCUDA(), "fp32")


def test_a_reported_limit_on_groups_is_kept_and_a_fork_is_an_error():
    script = """
import os, lamella
from tests.support import gpu_cases, kernel_cases
backend = gpu_cases.OpenCL("portable computing")
for generator in (kernel_cases.matmul, gpu_cases.long_rows):
    gpu_cases.check(generator, 0, backend, "fp32")
print(backend.open().target.threads, flush=True)
if os.fork() == 0:
    try:
        gpu_cases.check(kernel_cases.matmul, 0, backend, "fp32")
    except lamella.LamellaError as error:
        print(error, flush=True)
    os._exit(0)
os.wait()
"""
    threads, complaint = run_python(script, POCL_MAX_WORK_GROUP_SIZE="16").split("\n", 1)
    assert threads == "16"
    assert "spawn" in complaint
