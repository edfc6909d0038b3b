"""A CPU program in bytecode: filling in its table, and running it on objects."""

from bisect import bisect_right
from collections.abc import Sequence
from itertools import islice

from lamella.backends.cpu.program import CpuProgram
from lamella.backends.cpu.table import Entry
from lamella.backends.cpu.vm import instructions as op
from lamella.backends.cpu.vm.assembler import Register
from lamella.backends.cpu.vm.layout import Field
from lamella.runtime.native.calls import Linked, Scope


class BoundTable:
    """Making one emits what `BoundCpuProgram` does, given the results of the program's `sizes`."""

    def __init__(self, vm: Linked, program: CpuProgram, sizes: Sequence[int]) -> None:
        self._vm, self._program, operands = vm, program, iter(sizes)
        total_bytes = next(operands)
        shapes = [(dtype, list(islice(operands, rank))) for dtype, rank in program.output_forms]
        self._outputs = [(dtype, x, vm.product(dtype.itemsize, x)) for dtype, x in shapes]
        self._table = vm.block(program.table.tolist())
        self._offsets = vm.block([0] * program.arena_count)
        for word in program.traced_words.tolist():
            entry = program.starts[bisect_right(program.starts, word) - 1]
            if Entry.GRID <= word - entry < Entry.COUNTS:
                tasks = Register(self._table + entry + Entry.TASKS)
                vm.emit(op.set_grid, Register(self._table + word), next(operands), tasks)
            else:
                vm.emit(op.move, Register(self._table + word), next(operands))
        offsets = list(operands)
        self.arena_bytes = vm.arena_bytes(total_bytes, offsets[0])
        for word, operand in enumerate(offsets, self._offsets):
            if isinstance(operand, Register):
                vm.emit(op.move, Register(word), operand)
            else:
                vm.registers[word] = operand
        vm.emit(op.partition, self._table, len(program.steps), vm.threads)

    def run(self, inputs: Sequence[Register], outputs: Sequence[Register], scope: Scope) -> None:
        vm, program = self._vm, self._program
        for place, (tensor, form) in enumerate(zip(outputs, self._outputs, strict=False)):
            if place in program.in_place:
                vm.allocate_from(tensor, *form, inputs[program.in_place[place]], scope)
            elif place in scope.returned:
                vm.allocate_output(tensor, *form, scope, scope.returned[place])
            else:
                vm.allocate(tensor, *form)
        addresses, done = vm.addresses_of(program), vm.register()
        edges = map(Register, range(addresses + program.first_edge, done))
        for tensor in (*inputs, *outputs):
            vm.emit(op.get_field, next(edges), tensor, Field.DATA)
        bounded = [(outputs[place], *program.output_forms[place]) for place in program.bounded]
        for tensor, _, _ in bounded:  # Kernels store the sizes that data decides in the header.
            vm.emit(op.multiply_add, next(edges), Field.SIZES, 8, tensor)
        vm.emit(op.lay_out, addresses, self._offsets, program.arena_count, self.arena_bytes)
        vm.blame(scope, program, done)
        vm.emit(op.walk, addresses, self._table, len(program.steps), vm.threads, done)
        for tensor, dtype, rank in bounded:
            size = vm.product(dtype.itemsize, [vm.size(tensor, axis) for axis in range(rank)])
            vm.emit(op.set_field, tensor, Field.BYTES, size)
