"""The CUDA back end: the shared GPU kernels, and tensor cores wherever operands are float16."""

from collections.abc import Sequence

import numpy as np

from lamella import layers, pickles
from lamella.backends import DeviceTensor
from lamella.backends.cuda import attention, dlpack, tensor_cores
from lamella.backends.generating.views import View
from lamella.backends.gpu.backend import GpuBackend
from lamella.backends.gpu.device import Device
from lamella.backends.gpu.kernels import tiled
from lamella.backends.gpu.kernels.epilogue import EpilogueWriter
from lamella.backends.gpu.kernels.gemm import Gemm
from lamella.backends.gpu.lowering import GpuLowering
from lamella.backends.gpu.operations import F16
from lamella.errors import BackendError
from lamella.graph import Array, Layer


class _CudaLowering(GpuLowering):
    def add_gemm(self, name: str, gemm: Gemm, writer: EpilogueWriter) -> None:
        generator = tensor_cores if gemm.dtype == F16 else tiled
        generator.add_gemm(self.builder, name, gemm, writer)

    def opaque(self, layer: Layer, inputs: Sequence[View]) -> list[View]:
        narrow = self.operand_type(layer) == F16
        fuses = isinstance(layer, layers.Attention) and not layer.has_sinks
        if fuses and narrow and attention.fits(inputs):
            assert isinstance(layer, layers.Attention)
            stored = self.stored_type(layer.outputs[0])
            return [attention.attend(self.builder, layer, inputs, stored)]
        return super().opaque(layer, inputs)


@pickles.versioned
class CUDA(GpuBackend):
    """Runs on the NVIDIA GPU with this number, as `lamella devices` lists them."""

    name = "cuda"
    _lowering = _CudaLowering

    def __init__(self, device: int = 0) -> None:
        if isinstance(device, bool) or not isinstance(device, int | np.integer) or device < 0:
            raise BackendError(f"the CUDA device is {device!r}; give its number, from 0 up")
        self.device = int(device)

    def open(self) -> Device:
        from lamella.backends.cuda.device import open_device

        return open_device(self.device)

    def devices(self) -> Sequence[str]:
        from lamella.backends.cuda.device import device_names

        return [f"{number}: {name}" for number, name in enumerate(device_names())]

    def takes(self, device: tuple[int, int]) -> bool:
        return tuple(device) == (dlpack.CUDA_MEMORY, self.device)

    def to_host(self, tensor: DeviceTensor) -> Array:
        device, array = self.open(), np.empty(tensor.shape, tensor.dtype)
        queue, memory = device.queue(), device.allocate(array.nbytes)
        queue.take(memory, 0, tensor)
        queue.read(memory, 0, array)
        return array
