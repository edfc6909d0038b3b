"""A virtual machine together with what its bytecode stands for: plans, layers and their errors."""

import weakref
from array import array
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from lamella.backends.cpu.program import CpuProgram
from lamella.backends.cpu.table import Address
from lamella.backends.cpu.vm import instructions as op
from lamella.backends.cpu.vm.assembler import Register
from lamella.backends.cpu.vm.layout import HELD, Field, Special
from lamella.backends.cpu.vm.machine import Machine
from lamella.backends.cpu.vm.values import Held, Lent, form_of, read
from lamella.graph import Array, DType, Layer
from lamella.limits import Budget
from lamella.runtime.plan import Plan, PlanCache

_LEAST_UNCOPIED = 64 << 10  # A pause for an array takes as long as copying this many bytes.


class Scope(NamedTuple):
    """What the code of a plan or a layer knows of its surroundings."""

    within: tuple[Layer, ...] = ()  # The branches and loops around it, which errors name.
    returned: Mapping[int, int] = {}  # Which of its results are which of the run's outputs.


class Latest(NamedTuple):
    """Which of a call's plans ran last, as a `PlanCache` wants to know."""

    registers: "array[int]"
    register: Register
    plans: list[Plan]
    counts_memory: bool  # One call of each machine does.
    arena_bytes: dict[Plan, list[int]]  # As operands, for the plans that need no steering.

    @property
    def plan(self) -> Plan:
        return self.plans[self.registers[self.register]]

    @property
    def activation_bytes(self) -> int:
        held = [Register(Special.ARENA_BYTES), Register(Special.HEAP_BYTES)]
        operands = self.arena_bytes.get(self.plan, held)
        used = sum(self.registers[x] if isinstance(x, Register) else x for x in operands)
        return used if self.counts_memory else 0


class Call(NamedTuple):
    """A place that runs a network. Each of its plans jumps back there, so there is no stack."""

    plans: "weakref.ref[PlanCache]"  # Weak, since the outermost owns the machine.
    arguments: Sequence[Register]
    results: Sequence[Register]
    scope: Scope
    entry: Register
    after: Register
    latest: Latest


Handler: TypeAlias = Callable[["Linked"], object]


class Linked(Machine):
    def __init__(self, threads: int, budget: Budget) -> None:
        super().__init__(threads)
        self.budget = budget
        self.calls: list[Call] = []
        # By the place at which the machine pauses. A failure's handler raises its error.
        self.requests: dict[int, tuple[Scope, Handler | Call]] = {}
        self.failures: dict[int, tuple[Scope, Handler]] = {}
        self.lent: dict[int, Lent] = {}  # To this run, by their addresses.
        self.returnable: set[int] = set()  # Those of them that are new arrays for the caller.
        # The trips of the outermost loop and all inside it, and whether Python steers that.
        self.trips, self.is_in_loop = self.register(), self.register()

    def call(
        self,
        plans: PlanCache,
        arguments: Sequence[Register],
        results: Sequence[Register],
        scope: Scope,
    ) -> None:
        """Emit a run of a network. Inputs that no linked plan serves lead to a request for one."""
        entry, after = self.register(), self.register()
        latest = Latest(self.registers, self.register(), [], not self.calls, {})
        self.calls.append(Call(weakref.ref(plans), arguments, results, scope, entry, after, latest))
        again = self.here()
        self.jump(entry)
        self.here(entry)
        self.request(scope, self.calls[-1])
        self.jump(again)
        self.here(after)

    def request(self, scope: Scope, handler: Handler | Call) -> None:
        self.emit(op.request)
        self.requests[len(self.bytecode)] = scope, handler

    def on_failure(self, scope: Scope, handler: Handler) -> None:
        """Of the next instruction. Without a handler, the executor does the whole run again."""
        self.failures[len(self.bytecode)] = scope, handler

    def new_tensor(self, dtype: DType, shape: Sequence[int]) -> Register:
        tensor = self.register()
        self.allocate(tensor, dtype, shape, self.product(dtype.itemsize, shape))
        return tensor

    def allocate(self, tensor: Register, dtype: DType, shape: Sequence[int], size: int) -> None:
        self.emit(op.allocate, tensor, form_of(dtype, len(shape)), size)
        for axis, extent in enumerate(shape):
            self.emit(op.set_field, tensor, Field.SIZES + axis, extent)

    # An exported library has no Python to ask, and so overrides what follows.

    def addresses_of(self, program: CpuProgram) -> Register:
        """A block with the addresses that a program's kernels are given."""
        addresses = self.block(program.loaded.addresses.tolist())
        self.registers[addresses + Address.STATUS] = self.status.ctypes.data
        return addresses

    def arena_bytes(self, total: int, shared: int) -> int:
        """For a run, given a program's own total and the part of it that is no thread's scratch."""
        return total

    def blame(self, scope: Scope, program: CpuProgram, step: Register) -> None:
        """If the next instruction fails, one of this program's steps did."""
        self.on_failure(scope, partial(_raise_failure, program, step))

    def await_data(self, *, values: bool) -> None:
        """What follows depends on sizes that kernels store and, maybe, on their `values`."""

    def allocate_output(
        self, tensor: Register, dtype: DType, shape: Sequence[int], size: int, scope: Scope, n: int
    ) -> None:
        """The run's output `n`. A large one is written straight into the caller's array."""
        after = self.register()
        with self.skipped(op.jump_if_less, size, _LEAST_UNCOPIED):
            self.request(scope, partial(_provide_array, tensor, dtype, shape))
            self.jump(after)
        self.allocate(tensor, dtype, shape, size)
        self.here(after)

    def allocate_from(
        self,
        tensor: Register,
        dtype: DType,
        shape: Sequence[int],
        size: int,
        old: Register,
        scope: Scope,
    ) -> None:
        """A tensor that starts with the bytes of `old`: that itself, if a session can spare it."""
        references, after = self.compute(op.get_field, old, Field.REFERENCES), self.register()
        with self.skipped(op.jump_if_equal, references, HELD):
            self.allocate(tensor, dtype, shape, size)
            fields = (tensor, Field.DATA), (old, Field.DATA), (old, Field.BYTES)
            self.emit(op.copy, *(self.compute(op.get_field, *x) for x in fields))
            self.jump(after)
        with self.skipped(op.jump_unless_less, self.compute(op.get_field, old, Field.ROOM), size):
            self.request(scope, lambda vm: vm.lent[vm.registers[old]].reserve(vm.value_of(size)))
        self.emit(op.move, tensor, self.retained(old))
        for field, value in enumerate((size, *shape), Field.BYTES):
            self.emit(op.set_field, tensor, field, value)
        self.here(after)

    def move_to_output(self, tensor: Register, scope: Scope) -> None:
        """The same for a tensor that has its room already, but no elements yet."""
        size = self.compute(op.get_field, tensor, Field.BYTES)
        with self.skipped(op.jump_if_less, size, _LEAST_UNCOPIED):
            unused = self.compute(op.move, tensor)
            self.request(scope, lambda vm: vm.provide(tensor, np.empty_like(*vm.view([tensor]))))
            self.release(unused)

    def lend(self, value: Any) -> Register:
        """A register with a constant."""
        self.kept.append(lent := Lent(value))
        return self.register(lent.address)

    # For Python, while a run is paused.

    def provide(self, register: Register, output: Array) -> None:
        self.put(register, output)
        self.returnable.add(self.registers[register])

    def put(self, register: Register, value: Any) -> None:
        """Give a paused run a value."""
        if type(lent := value) is Held:
            lent.header[0] = HELD  # Its references, by number: this runs for every cache.
        else:
            lent = Lent(value)
        self.lent[lent.address], self.registers[register] = lent, lent.address

    def view(self, registers: Sequence[Register]) -> list[Any]:
        """The values that a paused run holds."""
        return [read(self.registers[register], copy=False) for register in registers]


def _provide_array(tensor: Register, dtype: DType, shape: Sequence[int], vm: Linked) -> None:
    vm.provide(tensor, np.empty(tuple(map(vm.value_of, shape)), dtype))


def _raise_failure(program: CpuProgram, step: Register, vm: Linked) -> None:
    raise program.failure(vm.registers[step], vm.status)
