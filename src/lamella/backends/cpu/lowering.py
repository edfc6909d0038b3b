"""Which generator writes each layer's kernel."""

from collections.abc import Sequence

from lamella import layers
from lamella.backends.cpu.codegen.values import F32
from lamella.backends.cpu.kernels.attention import attend
from lamella.backends.cpu.kernels.convolution import convolve
from lamella.backends.cpu.kernels.formula import arranged, assign
from lamella.backends.cpu.kernels.matmul import multiply
from lamella.backends.cpu.kernels.recurrent import recur
from lamella.backends.cpu.kernels.scatter import scatter
from lamella.backends.cpu.kernels.sliding import pool
from lamella.backends.cpu.schedule import Schedule
from lamella.backends.strided.fusion import Fusion, Role, plain_role
from lamella.backends.strided.lowering import Lowering
from lamella.backends.strided.views import View
from lamella.formula.expression import Axis, Expression
from lamella.graph import Constant, Layer
from lamella.sizes import Size


class CpuLowering(Lowering):
    def __init__(self, schedule: Schedule) -> None:
        self.schedule, self.least_channels = schedule, schedule.target.lanes

    def role_of(self, layer: Layer) -> Role:
        if isinstance(layer, layers.Attention | layers.Recurrent | layers.Scatter):
            return Role.ALONE
        if isinstance(layer, layers.Convolution | layers.MatMul) or _is_plain_pooling(layer):
            return Role.HEAD
        return plain_role(layer)

    def begin(self, layers: tuple[str, ...], operations: Size) -> None:
        self.schedule.begin(layers, operations)

    def weights(self, layer: Constant) -> View:
        return self.schedule.weights(layer.digest, layer.value)

    def assign(self, name: str, target: View, axes: Sequence[Axis], value: Expression) -> None:
        assign(self.schedule, name, target, axes, value)

    def arranged(self, source: View, order: Sequence[int]) -> View:
        return arranged(self.schedule, source, order)

    def head(self, layer: Layer, inputs: Sequence[View], fusion: Fusion) -> View:
        if isinstance(layer, layers.Convolution):
            return convolve(self.schedule, layer, inputs, fusion)
        if isinstance(layer, layers.Pooling):
            return pool(self.schedule, layer, inputs, fusion)
        return multiply(self.schedule, inputs, fusion)

    def alone(self, layer: Layer, inputs: Sequence[View]) -> list[View]:
        if isinstance(layer, layers.Attention):
            return [attend(self.schedule, layer, inputs)]
        if isinstance(layer, layers.Scatter):
            return [scatter(self.schedule, layer, inputs)]
        assert isinstance(layer, layers.Recurrent)
        return recur(self.schedule, layer, inputs)


def _is_plain_pooling(layer: Layer) -> bool:
    if not isinstance(layer, layers.Pooling):
        return False
    return layer.average_share in (0, 1) and layer.sources[0].described.dtype == F32
