"""What back ends that generate kernels share: which layers they support, and how they prepare."""

from abc import abstractmethod
from contextlib import closing
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from lamella import layers
from lamella.backends.generating.fusion import elements_of
from lamella.backends.interface import Backend, Program, Progress, Settings
from lamella.formula.expression import Apply
from lamella.graph import DType, Kind, Layer, Network
from lamella.layers.reshaping import Reshaping
from lamella.optimizer.decompose import decompose

if TYPE_CHECKING:  # An engine from the cache lowers nothing.
    from lamella.backends.generating.lowering import Lowering


class GeneratingBackend(Backend):
    """It renders any formula whose types and operations it has, and hand-schedules a few layers."""

    _joins_in_place = False  # Whether kernels can store into a part of a Concat's output.
    _scheduled: ClassVar[tuple[type[Layer], ...]] = (
        layers.Attention,
        layers.Convolution,
        layers.MatMul,
        layers.Scatter,
        layers.TransposedConvolution,
    )

    @abstractmethod
    def lowering(self, network: Network, settings: Settings) -> "Lowering[Any]":
        """This back end's lowering of a network, with a new program builder."""

    def prepare(self, network: Network, settings: Settings, progress: Progress) -> Program:
        progress("writing kernels", 0, 1)
        decompose(network, joins_in_place=self._joins_in_place)
        lowering = self.lowering(network, settings)
        with closing(lowering.builder):
            return lowering.lower(progress, joins_in_place=self._joins_in_place)

    def unsupported(self, layer: Layer) -> str | None:
        scheduled = self._schedules(layer)
        # A Shape is never run: it is folded into a constant.
        has_formula = type(layer).formula is not Layer.formula or isinstance(layer, layers.Shape)
        if not (scheduled or has_formula):
            return f"it has no kernel for {layer.type}"
        slots = (*layer.sources, *layer.outputs)
        if any(slot.description is None for slot in slots):
            return None
        if any(slot.described.kind != Kind.TENSOR for slot in slots):
            return "it needs tensors whose sizes are known before they are computed"
        for slot in slots:
            if reason := self._lacks_type(slot.described.dtype):
                return reason
        if scheduled:
            return self._lacks_kernel(layer)
        return None if isinstance(layer, Reshaping | layers.Concat) else self._lacks_formula(layer)

    def _schedules(self, layer: Layer) -> bool:
        return isinstance(layer, self._scheduled)

    @abstractmethod
    def _lacks_type(self, dtype: DType) -> str | None:
        """Why no kernel can hold such elements, or None."""

    def _lacks_operation(self, node: Apply) -> str | None:
        """Why this operation of a formula cannot be rendered, or None."""
        return None

    def _lacks_kernel(self, layer: Layer) -> str | None:
        """Why a layer that the back end schedules itself does not fit its kernel, or None."""
        dtype = layer.outputs[0].described.dtype
        fits = isinstance(layer, layers.Scatter) or dtype in (np.float16, np.float32)
        return None if fits else f"it has no {dtype} kernel for {layer.type}"

    def _lacks_formula(self, layer: Layer) -> str | None:
        elements = elements_of(layer)
        if elements is None:
            return f"it has no kernel for this form of {layer.type}"
        for node in (node for element in elements for node in element.walk()):
            if reason := self._lacks_type(node.dtype):
                return reason
            if isinstance(node, Apply) and (reason := self._lacks_operation(node)):
                return reason
        return None
