"""Running a network, or one steered layer, on the virtual machine."""

from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

from lamella import limits, stopping
from lamella.backends.cpu.vm import instructions as op
from lamella.backends.cpu.vm.assembler import Register
from lamella.backends.cpu.vm.layout import Pause, Special
from lamella.backends.cpu.vm.values import NotNativeError, read
from lamella.errors import InputError, ModelError
from lamella.graph import Array, TensorDescription
from lamella.graph.evaluate import blamed_on
from lamella.runtime.native.calls import Call, Linked, Scope
from lamella.runtime.native.linker import link
from lamella.runtime.native.steering import steer
from lamella.runtime.pipeline import Pipeline
from lamella.runtime.plan import MOST_PLANS, PlanCache, Steered
from lamella.runtime.resources import check_memory


class _Unlinkable(NotNativeError):  # noqa: N818 - a signal, which users never see.
    """Not only this run is beyond the machine, but all that go the same way."""


class NativeRunner:
    """The machines of one network or steered layer: as many as have been busy at one time."""

    def __init__(self) -> None:
        self._idle: list[_Running] = []
        self.is_usable = True

    def run(
        self, pipeline: Pipeline, target: PlanCache | Steered, inputs: Sequence[Any]
    ) -> list[Any] | None:
        """New arrays, or None if the executor must do this run. Nothing has had an effect then.

        A session's state comes as `Held` tensors. One that is updated in place gives its `Sizes`.
        """
        if not self.is_usable:
            return None
        try:
            try:
                vm = self._idle.pop()
            except IndexError:
                vm = _Running(pipeline, target, len(inputs))
            if stopping.active():
                with stopping.interrupting(vm.stop):
                    results = vm.run(pipeline, inputs)
            else:
                results = vm.run(pipeline, inputs)
        except NotNativeError as signal:
            self.is_usable = not isinstance(signal, _Unlinkable)
            return None
        if not vm.is_crowded:
            self._idle.append(vm)  # One that met an error is dropped, with its objects.
        return results


class _Running(Linked):
    def __init__(self, pipeline: Pipeline, target: PlanCache | Steered, input_count: int) -> None:
        super().__init__(pipeline.settings.threads, limits.Budget(pipeline.limits))
        self.is_crowded = False  # With plans that their caches have long dropped.
        self._weight_bytes = 0
        count = target.output_count
        self._inputs = [self.register() for _ in range(input_count)]
        self._results = [self.register() for _ in range(count)]
        carried = {x.output: x.input for x in getattr(target, "carried", ())}
        self._carried_from: list[Any] = [carried.get(place) for place in range(count)]
        scope, top = Scope((), {n: n for n in range(count)}), self.here()
        try:
            if isinstance(target, Steered):
                steer(self, target, self._inputs, self._results, scope)
            else:
                self.call(target, self._inputs, self._results, scope)
        except NotNativeError:
            raise _Unlinkable from None
        self.emit(op.finish)
        self.release(*self._results)
        self.emit(op.finish)
        self.jump(top)

    def run(self, pipeline: Pipeline, inputs: Sequence[Any]) -> list[Any]:
        registers = self.registers
        try:
            for register, value in zip(self._inputs, inputs, strict=True):
                self.put(register, value)
        except NotNativeError:
            raise _Unlinkable from None
        # A loop that Python steers around this one shares its budget of trips.
        outer = limits.active()
        outer = outer if outer and outer.limits is pipeline.limits else None
        registers[self.is_in_loop] = outer is not None
        registers[self.trips] = outer.used["loop_trips"] if outer else 0
        while pause := self.resume():
            self._attend(pipeline, pause)
        if outer is not None:
            outer.used["loop_trips"] = registers[self.trips]
        results = []
        for register, source in zip(self._results, self._carried_from, strict=True):
            address = registers[register]
            sizes = None if source is None else inputs[source].sizes_in(address)
            results.append(sizes or self._result(address))
        self.resume_briefly()
        self.lent.clear()
        self.returnable.clear()
        self._note_latest()
        return results

    def provide(self, register: Register, output: Array) -> None:
        super().provide(register, output)  # Its pages are not touched yet.
        held = self.registers[Special.ARENA_BYTES] + self.registers[Special.HEAP_BYTES]
        self._check_memory(held)

    def _result(self, address: int) -> Any:
        if address not in self.returnable:
            return read(address)
        self.returnable.remove(address)
        return self.lent[address].trimmed()

    def _note_latest(self) -> None:
        first = self.calls[0].plans() if self.calls else None
        if first is None or first.latest is not self.calls[0].latest:
            for call in self.calls:
                if (plans := call.plans()) and call.latest.plans:
                    plans.latest = call.latest

    def _attend(self, pipeline: Pipeline, pause: int) -> None:
        """Do what the machine has paused for."""
        if pause in (Pause.HEAP, Pause.ARENA):
            return self.grow(pause, self._check_memory)
        if pause == Pause.CLOCK:
            return stopping.check()
        handlers = self.requests if pause == Pause.REQUEST else self.failures
        if (place := self.registers[Special.COUNTER]) in handlers:
            scope, handler = handlers[place]
            with ExitStack() as stack:
                for layer in scope.within:
                    stack.enter_context(blamed_on(layer))
                self._link(pipeline, handler) if isinstance(handler, Call) else handler(self)
        if pause == Pause.FAILED:
            raise NotNativeError
        return None

    def _check_memory(self, working_bytes: int) -> None:
        outputs = sum(self.lent[address].value.nbytes for address in self.returnable)
        try:
            check_memory(self._weight_bytes + working_bytes + outputs, self.budget)
        except (InputError, ModelError):  # The executor holds less, and says what is too much.
            raise NotNativeError from None

    def _link(self, pipeline: Pipeline, call: Call) -> None:
        plans, inputs = call.plans(), list(map(TensorDescription.of, self.view(call.arguments)))
        assert plans is not None
        plan = pipeline.plan_for(plans, inputs)
        assert plan is not None, "a plan must pass its own guards"
        if plan in call.latest.plans:
            raise NotNativeError
        try:
            link(self, call, plan)
        except (NotNativeError, OverflowError):
            raise _Unlinkable from None
        plans.latest = call.latest
        self._weight_bytes = max(self._weight_bytes, plan.resources.weight_bytes)
        self.is_crowded |= len(call.latest.plans) > 2 * MOST_PLANS
