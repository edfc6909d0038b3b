"""Turning groups of layers into views and steps."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import partial
from typing import Any, Generic, TypeVar

from lamella import formula as f
from lamella import layers
from lamella.backends.angles import angles, divisors
from lamella.backends.generating.accesses import Access, Accesses, axes_of
from lamella.backends.generating.builder import ProgramBuilder
from lamella.backends.generating.fusion import Epilogue, Group, Role, group_layers, plain_role
from lamella.backends.generating.views import BoundedView, Buffer, View, order_by, reshape_groups
from lamella.backends.interface import Program, Progress, count_operations, model_names
from lamella.formula.expression import INDEX, Axis, Expression, Load, Tensor, as_expression
from lamella.graph import (
    Constant,
    DType,
    Layer,
    Network,
    Output,
    OutputSlot,
    Shape,
    TensorDescription,
)
from lamella.layers.quantized_products import PRODUCTS
from lamella.layers.reshaping import Reshaping
from lamella.layers.window import Windowed
from lamella.optimizer.float16 import widens_weights
from lamella.sizes import Size, hint, product, same

Builder = TypeVar("Builder", bound=ProgramBuilder[Any])


class Lowering(ABC, Generic[Builder]):
    """Walks a network group by group. A back end's subclass chooses each kernel's generator."""

    least_channels = 1  # From this many up, windows read fastest with their channels last.
    narrow_type: DType | None = None  # The 16-bit float that the user's precision allows.

    def __init__(self, builder: Builder, network: Network) -> None:
        self.builder, self.network = builder, network
        self._views: dict[OutputSlot, View] = {}
        self._joined: dict[Layer, tuple[View, list[View]]] = {}  # Each Concat's whole and parts.
        self._deferred: dict[OutputSlot, Group] = {}
        self._joins_in_place = False
        self._angles: set[OutputSlot] = set()
        self._narrow: dict[OutputSlot, DType] = {}

    def lower(self, progress: Progress, *, joins_in_place: bool = False) -> Program:
        self._joins_in_place = joins_in_place
        builder, network, fusion = self.builder, self.network, self.builder.settings.fusion
        results = [output.sources[0] for output in network.outputs]
        if self.narrow_type is not None:
            self._angles = angles(network, builder.settings.angle_outputs)
            narrow = self.narrowable() - self._angles - divisors(network) - set(results)
            self._narrow = dict.fromkeys(narrow, self.narrow_type)
        for slot in (edge.outputs[0] for edge in network.inputs):
            self._views[slot] = View.dense(slot.described.shape, slot.described.dtype)
        inputs, outputs = list(self._views.values()), list[View]()
        for group in group_layers(network, self.role_of, fusion=fusion):
            loaded = (self._deferred.get(x) for layer in group.layers for x in layer.sources)
            members = [*group.layers, *(other.layers[0] for other in loaded if other)]
            builder.begin(model_names(members), sum(map(count_operations, group.layers)))
            if fusion and group.is_deferred:
                self._deferred[group.layers[0].outputs[0]] = group
            else:
                self._lower(group)
        taken = {view.buffer for view in inputs}
        for slot in results:
            outputs.append(self._deliver(slot, taken))
            taken.add(outputs[-1].buffer)
        outputs += [view.extents for view in outputs if isinstance(view, BoundedView)]
        return builder.finish(builder.plan_memory(inputs, outputs), progress)

    # What a back end defines, or may do better.

    @abstractmethod
    def assign(self, name: str, target: View, axes: Sequence[Axis], value: Expression) -> None:
        """Add a step that stores `value` at every position of `axes` in `target`, in its type."""

    @abstractmethod
    def root(self, layer: Layer, inputs: Sequence[View], epilogue: Epilogue) -> View:
        """Add the steps of a ROOT layer and of the layers fused after it."""

    @abstractmethod
    def opaque(self, layer: Layer, inputs: Sequence[View]) -> list[View]:
        """Add the steps of an OPAQUE layer."""

    def role_of(self, layer: Layer) -> Role:
        if isinstance(layer, layers.Attention | layers.Recurrent | layers.Scatter):
            return Role.OPAQUE
        if isinstance(layer, layers.Pooling) and layer.average_share in (0, 1):
            return Role.ROOT if self.has_pooling_kernel(layer) else plain_role(layer)
        return Role.ROOT if isinstance(layer, PRODUCTS) else plain_role(layer)

    def has_pooling_kernel(self, layer: layers.Pooling) -> bool:
        """Whether `root` takes this maximum or average pooling, which is otherwise a formula."""
        return False

    def narrowable(self) -> set[OutputSlot]:
        """The float32 tensors that may be stored in `narrow_type`, unless some need more."""
        return set()

    def weights(self, layer: Constant) -> View:
        return self.builder.weights(layer.digest, layer.value)

    def arranged(self, source: View, order: Sequence[int]) -> View:
        """A dense copy with this order of axes."""
        target = View.dense(source.shape, source.dtype, order)
        self._copy(source, target)
        return target

    # The walk.

    def stored_type(self, slot: OutputSlot) -> DType:
        return self._narrow.get(slot, slot.described.dtype)

    def _copy(self, source: View, target: View) -> None:
        axes = axes_of(target.shape)
        self.assign("copy", target, axes, source.tensor[axes])

    def _lower(self, group: Group) -> None:
        last = group.layers[-1]
        roots = [layer for layer, role in group.roles.items() if role == Role.ROOT]
        if group.roles[last] == Role.VIEW:
            results = self._lower_view(last)
        elif group.roles[last] == Role.OPAQUE:
            results = self._lower_opaque(last)
        elif roots:
            results = [self._lower_root(roots[0], group)]
        else:
            results = [self._lower_formula(group, slot) for slot in last.outputs]
        self._views.update(zip(last.outputs, results, strict=True))

    def _lower_view(self, layer: Layer) -> list[View]:
        if isinstance(layer, Reshaping) or widens_weights(layer):
            return [self._reshape(self._view(layer.sources[0]), layer.outputs[0].described.shape)]
        described = [source.described for source in layer.sources]
        inputs = [Tensor.stored(s, s.described.shape, s.described.dtype) for s in layer.sources]
        views = []
        for slot, tensor in zip(layer.outputs, layer.formula(inputs, described) or (), strict=True):
            axes = axes_of(slot.described.shape)
            load = tensor[axes]
            assert isinstance(load, Load)
            access = Access.of(self._view(load.source), load.indices)
            strides = tuple(access.strides.get(axis, 0) for axis in axes)
            views.append(replace(access.view, shape=slot.described.shape, strides=strides))
        return views

    def _reshape(self, view: View, shape: Shape) -> View:
        result = view.reshaped(shape)
        if result is None:
            # The copy joins the axes that must merge, and otherwise keeps the order in memory.
            groups = [old for old, _ in reshape_groups(view.shape, shape)]
            ranked = order_by(
                {n: view.strides[old[-1]] for n, old in enumerate(groups)}, len(groups)
            )
            order = [axis for n in ranked for axis in groups[n]]
            order = [axis for axis in range(view.rank) if axis not in order] + order
            result = self.arranged(view, order).reshaped(shape)
        assert result is not None
        return result

    def _lower_opaque(self, layer: Layer) -> list[View]:
        inputs = [self._view(source) for source in layer.sources]
        if not isinstance(layer, layers.Concat):
            with self._precision_of(layer):
                return self.opaque(layer, inputs)
        if layer not in self._joined:
            largest = max(inputs, key=lambda view: hint(product(view.shape)))
            order = self._wanted_order(layer.outputs[0])
            if order is None:
                moving = [a for a in largest.order if not same(largest.shape[a], 1)]
                # A part with one element along the joined axis gives that axis no place in memory.
                placed = layer.axis % largest.rank in moving
                order = largest.order if placed else range(largest.rank)
            self._join(layer, order)
        whole, parts = self._joined[layer]
        for view, part in zip(inputs, parts, strict=True):
            if view is not part:
                self._copy(view, part)
        return [whole]

    def _join(self, layer: layers.Concat, order: Sequence[int]) -> None:
        """Give a Concat's output its memory, and each of its inputs a slice of that."""
        slot = layer.outputs[0]
        whole = self._place(slot, order)
        whole = whole or View.dense(slot.described.shape, self.stored_type(slot), order)
        axis, parts = layer.axis % whole.rank, []
        start: Size = 0
        for source in layer.sources:
            parts.append(whole.sliced(axis, start, source.described.shape[axis]))
            start += source.described.shape[axis]
        self._joined[layer] = whole, parts

    def _place(self, slot: OutputSlot, order: Sequence[int]) -> View | None:
        """A tensor's part of a Concat that reads it, so that it is written there at once."""
        reader = next((x for x in slot.readers if isinstance(x.layer, layers.Concat)), None)
        if reader is None or not self._joins_in_place:
            return None
        concat, joined = reader.layer, reader.layer.outputs[0]
        assert isinstance(concat, layers.Concat)
        dense = any(isinstance(x.layer, Output | Reshaping) for x in slot.readers)
        if dense or self.stored_type(slot) != self.stored_type(joined):
            return None
        if concat not in self._joined:
            if list(self._wanted_order(joined) or order) != list(order):
                return None
            self._join(concat, order)
        part = self._joined[concat][1][reader.index]
        return part if same(part.strides[order[-1]], 1) else None

    def _lower_root(self, root: Layer, group: Group) -> View:
        slot = group.layers[-1].outputs[0]
        dense = any(isinstance(reader.layer, Output | Reshaping) for reader in slot.readers)

        def finish(axes: Sequence[Axis], total: Expression) -> Expression:
            total = f.cast(total, root.outputs[0].described.dtype)
            return self._compose(group, axes, {root.outputs[0]: total})[slot]

        epilogue = Epilogue(
            slot.described.shape, finish, dense, self.stored_type(slot), partial(self._place, slot)
        )
        inputs = [self._view(source) for source in root.sources]
        with self._precision_of(root):
            return self.root(root, inputs, epilogue)

    def _precision_of(self, layer: Layer) -> AbstractContextManager[None]:
        return self.builder.in_float32(wanted=not self._angles.isdisjoint(layer.outputs))

    def _lower_formula(self, group: Group, slot: OutputSlot) -> View:
        axes = axes_of(slot.described.shape)
        value = self._compose(group, axes, {})[slot]
        accesses = Accesses([value])
        order = None if accesses.reductions else self._wanted_order(slot)
        order = order or [axes.index(axis) for axis in accesses.slowest_first(axes)]
        target = self._place(slot, order)
        target = target or View.dense(slot.described.shape, self.stored_type(slot), order)
        self.assign("reduction" if accesses.reductions else "formula", target, axes, value)
        return target

    def _compose(
        self, group: Group, axes: Sequence[Axis], given: dict[OutputSlot, Expression]
    ) -> dict[OutputSlot, Expression]:
        """The element at `axes` of each tensor of a group. They all have the same shape."""
        elements = dict(given)

        def tensor(slot: OutputSlot) -> Tensor:
            if slot not in elements:
                return self._tensor(slot)
            return Tensor(slot.described.shape, slot.described.dtype, lambda _: elements[slot])

        for layer in (layer for layer in group.layers if layer.outputs[0] not in given):
            described = [source.described for source in layer.sources]
            results = layer.formula([tensor(source) for source in layer.sources], described) or ()
            outputs = zip(layer.outputs, results, strict=True)
            elements |= {s: result[axes] for s, result in outputs if len(result.shape) == len(axes)}
        return elements

    def _wanted_order(self, slot: OutputSlot) -> Sequence[int] | None:
        """The order of axes that would spare a reader a copy."""
        shape = slot.described.shape
        for reader in slot.readers:
            if isinstance(reader.layer, Windowed) and reader.index == 0:
                order = reader.layer.channels_last(len(shape))
                if hint(shape[order[-1]]) >= self.least_channels:
                    return order
        readers = [reader.layer for reader in slot.readers]
        # The second half of a split Resize takes vectors along the last axis.
        is_half = all(isinstance(x, layers.Resize) for x in (slot.layer, *readers))
        if is_half or any(isinstance(reader, Output) for reader in readers):
            return range(len(shape))
        return None

    def _tensor(self, slot: OutputSlot) -> Tensor:
        """A tensor for a formula to read. Sizes and single numbers need no memory."""
        described = slot.described
        if slot in self._deferred and slot not in self._views:
            sources = slot.layer.sources
            tensors = slot.layer.formula(
                list(map(self._tensor, sources)), [x.described for x in sources]
            )
            assert tensors is not None
            return tensors[0]
        if described.value is not None and (described.holds_sizes or described.value.size == 1):
            return _literals(described)
        dtype = described.dtype
        return Tensor(described.shape, dtype, lambda i: f.cast(self._view(slot).tensor[i], dtype))

    def _view(self, slot: OutputSlot) -> View:
        if slot not in self._views:
            if slot in self._deferred:
                self._views[slot] = self._lower_formula(self._deferred[slot], slot)
            elif isinstance(slot.layer, Constant):
                self._views[slot] = self.weights(slot.layer)
            else:
                view = self._views[slot] = View.dense(slot.described.shape, slot.described.dtype)
                axes = axes_of(view.shape)
                self.assign("sizes", view, axes, _literals(slot.described)[axes])
        return self._views[slot]

    def _deliver(self, slot: OutputSlot, taken: set[Buffer]) -> View:
        """An output's array is the tensor's own buffer if that has the layout, or else a copy."""
        self.builder.begin(model_names([slot.layer]), 0)
        view = self._view(slot)
        if isinstance(view, BoundedView):
            return view
        whole = same(product(view.shape) * view.dtype.itemsize, view.buffer.size)
        free = view.buffer.array is None and view.buffer not in taken
        whole = whole and view.dtype == slot.described.dtype
        if free and whole and same(view.offset, 0) and view.is_dense(range(view.rank)):
            return view
        target = View.dense(view.shape, slot.described.dtype)
        self._copy(view, target)
        return target


def _literals(described: TensorDescription) -> Tensor:
    """A small known tensor as a chain of selections among its values, with no loads."""
    assert described.value is not None
    value = described.value

    def element(indices: tuple[Expression, ...]) -> Expression:
        first, *others = (as_expression(x, described.dtype) for x in value.ravel().tolist())
        place = as_expression(0, INDEX)
        for index, extent in zip(indices, value.shape, strict=True):
            place = place * extent + index
        for number, other in enumerate(others, 1):
            first = f.where(f.equal(place, number), other, first)
        return first

    return Tensor(described.shape, described.dtype, element)
