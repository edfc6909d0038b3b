"""Turning groups of layers into views and steps."""

from collections.abc import Sequence
from dataclasses import replace

from lamella import formula as f
from lamella import layers
from lamella.backends.cpu.accesses import Access, Accesses, axes_of
from lamella.backends.cpu.fusion import Group, Role, group_layers
from lamella.backends.cpu.kernels.attention import attend
from lamella.backends.cpu.kernels.convolution import convolve
from lamella.backends.cpu.kernels.epilogue import Fusion
from lamella.backends.cpu.kernels.formula import arranged, assign, copy
from lamella.backends.cpu.kernels.matmul import multiply
from lamella.backends.cpu.kernels.recurrent import recur
from lamella.backends.cpu.kernels.sliding import channels_last, pool
from lamella.backends.cpu.schedule import Schedule
from lamella.backends.cpu.views import View, order_by, reshape_groups
from lamella.backends.seam import count_operations, model_names
from lamella.formula.expression import INDEX, Axis, Expression, Load, Tensor, as_expression
from lamella.graph import Constant, Layer, Network, Output, OutputSlot, Shape, TensorDescription
from lamella.layers.reshaping import Reshaping
from lamella.layers.window import Windowed
from lamella.sizes import Size, hint, product, same


class Lowering:
    """Fills a schedule from a network. `inputs` and `outputs` are the caller's dense arrays."""

    def __init__(self, network: Network, schedule: Schedule) -> None:
        self.schedule = schedule
        slots = [edge.outputs[0] for edge in network.inputs]
        self.inputs = [View.dense(slot.described.shape, slot.described.dtype) for slot in slots]
        self._views = dict(zip(slots, self.inputs, strict=True))
        for group in group_layers(network, fusion=schedule.settings.fusion):
            self._lower(group)
        self.outputs: list[View] = []
        for output in network.outputs:
            self.outputs.append(self._deliver(output.sources[0]))

    def _lower(self, group: Group) -> None:
        schedule, first, last = self.schedule, len(self.schedule.steps), group.layers[-1]
        schedule.layers = model_names(group.layers)
        heads = [layer for layer, role in group.roles.items() if role == Role.HEAD]
        if group.roles[last] == Role.VIEW:
            results = self._restride(last)
        elif group.roles[last] == Role.ALONE:
            results = self._alone(last)
        elif heads:
            results = [self._headed(heads[0], group)]
        else:
            results = [self._render(group, slot) for slot in last.outputs]
        self._views.update(zip(last.outputs, results, strict=True))
        if len(schedule.steps) > first:
            schedule.steps[-1].operations = sum(map(count_operations, group.layers))

    def _restride(self, layer: Layer) -> list[View]:
        if isinstance(layer, Reshaping):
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
            result = arranged(self.schedule, view, order).reshaped(shape)
        assert result is not None
        return result

    def _alone(self, layer: Layer) -> list[View]:
        inputs = [self._view(source) for source in layer.sources]
        if isinstance(layer, layers.Attention):
            return [attend(self.schedule, layer, inputs)]
        if isinstance(layer, layers.Recurrent):
            return recur(self.schedule, layer, inputs)
        assert isinstance(layer, layers.Concat)
        slot = layer.outputs[0]
        largest = max(inputs, key=lambda view: hint(product(view.shape)))
        axis = layer.axis % largest.rank
        order = self._wanted_order(slot)
        if order is None:
            moving = [a for a in largest.order if not same(largest.shape[a], 1)]
            # An axis along which the parts have no extent says nothing of its place in memory.
            order = largest.order if axis in moving else range(largest.rank)
        whole = View.dense(slot.described.shape, largest.dtype, order)
        start: Size = 0
        for view in inputs:
            copy(self.schedule, view, whole.sliced(axis, start, view.shape[axis]))
            start += view.shape[axis]
        return [whole]

    def _headed(self, head: Layer, group: Group) -> View:
        slot = group.layers[-1].outputs[0]
        dense = any(isinstance(reader.layer, Output | Reshaping) for reader in slot.readers)

        def finish(axes: Sequence[Axis], total: Expression) -> Expression:
            return self._compose(group, axes, {head.outputs[0]: total})[slot]

        fusion = Fusion(slot.described.shape, finish, dense)
        inputs = [self._view(source) for source in head.sources]
        if isinstance(head, layers.Convolution):
            return convolve(self.schedule, head, inputs, fusion)
        if isinstance(head, layers.Pooling):
            return pool(self.schedule, head, inputs, fusion)
        return multiply(self.schedule, inputs, fusion)

    def _render(self, group: Group, slot: OutputSlot) -> View:
        axes = axes_of(slot.described.shape)
        value = self._compose(group, axes, {})[slot]
        accesses = Accesses([value])
        order = None if accesses.reductions else self._wanted_order(slot)
        order = order or [axes.index(axis) for axis in accesses.slowest_first(axes)]
        target = View.dense(slot.described.shape, slot.described.dtype, order)
        assign(
            self.schedule, "reduction" if accesses.reductions else "formula", target, axes, value
        )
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
            pairs = zip(layer.outputs, results, strict=True)
            elements |= {s: result[axes] for s, result in pairs if len(result.shape) == len(axes)}
        return elements

    def _wanted_order(self, slot: OutputSlot) -> Sequence[int] | None:
        """The order of axes that would spare a reader a copy."""
        shape = slot.described.shape
        for reader in slot.readers:
            if isinstance(reader.layer, Windowed) and reader.index == 0:
                order = channels_last(reader.layer, len(shape))
                if hint(shape[order[-1]]) >= self.schedule.target.lanes:
                    return order
        if any(isinstance(reader.layer, Output) for reader in slot.readers):
            return range(len(shape))
        return None

    def _tensor(self, slot: OutputSlot) -> Tensor:
        """A tensor for a formula to read. Sizes and single numbers need no memory."""
        described = slot.described
        if described.value is not None and (described.holds_sizes or described.value.size == 1):
            return _literals(described)
        return Tensor(described.shape, described.dtype, lambda i: self._view(slot).tensor[i])

    def _view(self, slot: OutputSlot) -> View:
        if slot not in self._views:
            if isinstance(slot.layer, Constant):
                self._views[slot] = self.schedule.weights(slot.layer.digest, slot.layer.value)
            else:
                view = self._views[slot] = View.dense(slot.described.shape, slot.described.dtype)
                axes = axes_of(view.shape)
                assign(self.schedule, "sizes", view, axes, _literals(slot.described)[axes])
        return self._views[slot]

    def _deliver(self, slot: OutputSlot) -> View:
        """An output's array is the tensor's own buffer if that has the layout, or else a copy."""
        view = self._view(slot)
        taken = any(view.buffer is other.buffer for other in (*self.inputs, *self.outputs))
        whole = same(product(view.shape) * view.dtype.itemsize, view.buffer.size)
        free = view.buffer.array is None and not taken
        if free and whole and same(view.offset, 0) and view.is_dense(range(view.rank)):
            return view
        self.schedule.layers = model_names([slot.layer])
        target = View.dense(view.shape, view.dtype)
        copy(self.schedule, view, target)
        return target


def _literals(described: TensorDescription) -> Tensor:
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
