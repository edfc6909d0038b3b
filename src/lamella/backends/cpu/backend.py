"""The CPU back end's answers to the runtime's three questions."""

from lamella import layers
from lamella.backends import Backend, Memory, Precision, Program, Settings
from lamella.backends.cpu.codegen.assembler import Assembler
from lamella.backends.cpu.codegen.machine import llvm_version
from lamella.backends.cpu.codegen.operations import TYPES
from lamella.backends.cpu.codegen.values import F16, F32
from lamella.backends.cpu.kernels.scatter import unscatterable
from lamella.backends.cpu.lowering import INTEGER_PRODUCTS, PRODUCTS, CpuLowering
from lamella.backends.cpu.program import CpuProgram
from lamella.backends.cpu.render import unrenderable
from lamella.backends.cpu.schedule import Schedule
from lamella.backends.cpu.target import Target, host_target
from lamella.backends.seam import Progress
from lamella.backends.strided.fusion import elements_of
from lamella.errors import BackendError
from lamella.graph import Kind, Layer, Network
from lamella.host import usable_cores
from lamella.layers.reshaping import Reshaping
from lamella.optimizer.decompose import can_decompose, decompose
from lamella.sizes import same

_HAND_SCHEDULED = (*PRODUCTS, layers.TransposedConvolution, layers.Attention, layers.Recurrent)


class Cpu(Backend):
    name = "cpu"
    memory = Memory.HOST
    multiplies_integers = True

    def __init__(self, target: Target | None = None) -> None:
        try:
            self.target = target or host_target()
        except (ImportError, OSError) as error:
            raise BackendError(f"the cpu back end cannot load llvmlite: {error}") from None

    def unsupported(self, layer: Layer) -> str | None:
        if isinstance(layer, layers.TransposedConvolution) and not can_decompose(layer):
            return "its weights are not constant"
        hand_scheduled = isinstance(layer, _HAND_SCHEDULED)
        # A Shape is never run: planning folds it.
        has_formula = type(layer).formula is not Layer.formula or isinstance(layer, layers.Shape)
        if not (hand_scheduled or has_formula or isinstance(layer, layers.Scatter)):
            return f"it has no kernel for {layer.type}"
        slots = (*layer.sources, *layer.outputs)
        if any(slot.description is None for slot in slots):
            return None
        for description in (slot.described for slot in slots):
            if description.kind != Kind.TENSOR:
                return "it needs tensors whose sizes are known before they are computed"
            if description.dtype not in TYPES:
                return f"it has no {description.dtype} kernels"
        if isinstance(layer, INTEGER_PRODUCTS):
            single = all(same(n, 1) for zero in layer.sources[2:3] for n in zero.described.shape)
            return None if single else "it has no kernel for a zero point in each row"
        if hand_scheduled:
            dtype = layer.outputs[0].described.dtype
            return None if dtype in (F16, F32) else f"it has no {dtype} kernel for {layer.type}"
        if isinstance(layer, layers.Scatter):
            return unscatterable(layer)
        if isinstance(layer, Reshaping | layers.Concat):
            return None
        elements = elements_of(layer)
        if elements is None:
            return f"it has no kernel for this form of {layer.type}"
        return next(filter(None, map(unrenderable, elements)), None)

    def prepare(self, network: Network, settings: Settings, progress: Progress) -> Program:
        progress("writing kernels", 0, 1)
        decompose(network)
        with Assembler() as assembler:
            schedule = Schedule(self.target, settings, assembler)
            lowered = CpuLowering(schedule, network).lower(network, fusion=settings.fusion)
            return CpuProgram(schedule, lowered.inputs, lowered.outputs, progress)

    def devices(self) -> list[str]:
        return [f"{self.target.architecture} with {self.target.full_name}, {usable_cores()} cores"]

    def caveat(self, settings: Settings) -> str | None:
        if settings.precision == Precision.BF16 and not self.target.multiplies_bfloats:
            return (
                "this processor has no bf16 dot products, so the model runs in fp32, with no gain"
            )
        if settings.precision == Precision.FP16 and not self.target.converts_halves:
            return (
                "this processor cannot convert halves itself: fp16 saves memory, but gains no speed"
            )
        return None

    def fingerprint(self) -> str:
        return repr((self.target, llvm_version()))
