"""The answers to the runtime's three questions that are the same for OpenCL and CUDA."""

from abc import abstractmethod
from collections.abc import Iterable

from lamella import layers
from lamella.backends import Backend, Memory, Program, Progress, Settings, registry
from lamella.backends.gpu.device import Device
from lamella.backends.gpu.lowering import GpuLowering
from lamella.backends.gpu.operations import F16, F32, F64, TYPES
from lamella.backends.gpu.program import GpuProgram
from lamella.backends.gpu.schedule import Schedule
from lamella.backends.strided.fusion import elements_of
from lamella.errors import BackendError
from lamella.graph import DType, Kind, Layer, Network
from lamella.layers.reshaping import Reshaping
from lamella.optimizer.decompose import can_decompose, decompose

_FLOAT_KERNELS = (layers.Convolution, layers.TransposedConvolution, layers.MatMul, layers.Attention)


class GpuBackend(Backend):
    memory = Memory.DEVICE

    @abstractmethod
    def open(self) -> Device:
        """The chosen device, which is opened once in a process. It raises BackendError."""

    def lowering(self, schedule: Schedule) -> GpuLowering:
        return GpuLowering(schedule)

    def unavailable(self) -> str | None:
        try:
            self.open()
        except BackendError as error:
            return str(error)
        except ImportError as error:
            return registry.missing_library(self.name, error)
        return None

    def unsupported(self, layer: Layer) -> str | None:
        if isinstance(layer, layers.TransposedConvolution) and not can_decompose(layer):
            return "its weights are not constant"
        hand_scheduled = isinstance(layer, (*_FLOAT_KERNELS, layers.Scatter))
        # A Shape is never run: planning folds it.
        has_formula = type(layer).formula is not Layer.formula or isinstance(layer, layers.Shape)
        if not (hand_scheduled or has_formula):
            return f"it has no kernel for {layer.type}"
        slots = (*layer.sources, *layer.outputs)
        if any(slot.description is None for slot in slots):
            return None
        if any(slot.described.kind != Kind.TENSOR for slot in slots):
            return "it needs tensors whose sizes are known before they are computed"
        if reason := self._lacks(slot.described.dtype for slot in slots):
            return reason
        if isinstance(layer, _FLOAT_KERNELS):
            dtype = layer.outputs[0].described.dtype
            return None if dtype in (F16, F32) else f"it has no {dtype} kernel for {layer.type}"
        if isinstance(layer, Reshaping | layers.Concat | layers.Scatter):
            return None
        elements = elements_of(layer)
        if elements is None:
            return f"it has no kernel for this form of {layer.type}"
        return self._lacks(node.dtype for element in elements for node in element.walk())

    def prepare(self, network: Network, settings: Settings, progress: Progress) -> Program:
        progress("packing weights", 0, 1)
        decompose(network)
        device = self.open()
        schedule = Schedule(device.target, settings)
        edges = self.lowering(schedule).lower(network, fusion=settings.fusion)
        return GpuProgram(self.name, device, schedule, edges, progress)

    def fingerprint(self) -> str:
        device = self.open()
        return repr((device.number, device.identity, device.target))

    def _lacks(self, types: Iterable[DType]) -> str | None:
        for dtype in types:
            if dtype not in TYPES:
                return f"it has no {dtype} kernels"
            if dtype == F64 and not self.open().target.doubles:
                return "the device cannot compute in float64"
        return None
