"""The CPU back end as the runtime sees it: whether it starts, and which layers it supports."""

from typing import TYPE_CHECKING

from lamella import layers
from lamella.backends import Memory, Precision, Settings
from lamella.backends.cpu.codegen.machine import llvm_version
from lamella.backends.cpu.codegen.narrow import register_type
from lamella.backends.cpu.codegen.operations import holds, instruction_for
from lamella.backends.cpu.complex_pairs import PARTS
from lamella.backends.cpu.target import Target, host_target
from lamella.backends.generating.backend import GeneratingBackend
from lamella.errors import BackendError
from lamella.formula.expression import Apply
from lamella.graph import DType, Layer, Network
from lamella.host import usable_cores
from lamella.layers.quantized_products import PRODUCTS
from lamella.optimizer.narrow import needs_widening, widened

if TYPE_CHECKING:
    from lamella.backends.cpu.lowering import CpuLowering


class Cpu(GeneratingBackend):
    name = "cpu"
    memory = Memory.HOST
    multiplies_integers = True
    _joins_in_place = True
    _scheduled = (*GeneratingBackend._scheduled, *PRODUCTS, layers.Recurrent)

    def __init__(self, target: Target | None = None) -> None:
        try:
            self.target = target or host_target()
        except (ImportError, OSError) as error:
            raise BackendError(f"the cpu back end cannot load llvmlite: {error}") from None

    def lowering(self, network: Network, settings: Settings) -> "CpuLowering":
        # An engine from the cache needs none of the kernel generators.
        from lamella.backends.cpu.builder import CpuBuilder
        from lamella.backends.cpu.lowering import CpuLowering

        return CpuLowering(CpuBuilder(self.target, settings), network)

    def unsupported(self, layer: Layer) -> str | None:
        from lamella.backends.cpu.kernels.operators import generator_for

        layer = widened(layer) if needs_widening(layer) else layer
        if isinstance(layer, layers.CacheUpdate):  # Its formula would guard on an empty cache.
            described = layer.outputs[0].description
            return self._lacks_type(described.dtype) if described else None
        return None if generator_for(layer) else super().unsupported(layer)

    def devices(self) -> list[str]:
        features = ", ".join((self.target.full_name, *self.target.extensions))
        return [f"{self.target.architecture} with {features}; {usable_cores()} cores"]

    def caveat(self, settings: Settings) -> str | None:
        if settings.precision == Precision.BF16 and not self.target.multiplies_bf16:
            return "this processor has no fast bf16 dot products, so the model runs in fp32"
        if settings.precision == Precision.BF16X3 and not self.target.uses("amx-bf16"):
            return "this processor has no AMX, which bf16x3 needs, so the model runs in fp32"
        if settings.precision == Precision.FP16 and not self.target.converts_fp16:
            return "this processor cannot convert fp16 itself: it saves memory, but gains no speed"
        return None

    def fingerprint(self) -> str:
        return repr((self.target, llvm_version()))

    def _lacks_type(self, dtype: DType) -> str | None:
        return None if holds(dtype) or dtype in PARTS else f"it has no {dtype} kernels"

    def _lacks_operation(self, node: Apply) -> str | None:
        dtype = node.arguments[-1].dtype
        if node.operation == "cast" or instruction_for(node.operation, register_type(dtype)):
            return None
        return f"it has no kernel for {node.operation} in {dtype}"

    def _lacks_kernel(self, layer: Layer) -> str | None:
        return None
