"""The virtual machine's instructions, and the interpreter that is generated from them.

An instruction is its number in `INSTRUCTIONS`, and then the number of a register for each operand.
Constants and the targets of jumps lie in registers too. Each function here emits one's native code.
"""

from collections.abc import Callable
from typing import TypeAlias, TypeVar

import numpy as np

from lamella.backends.cpu.codegen.function import Function
from lamella.backends.cpu.codegen.pointers import Pointer
from lamella.backends.cpu.codegen.values import ADDRESS, BOOL, F32, I8, I32, I64, Value
from lamella.backends.cpu.table import UNCUT, Address, Entry
from lamella.backends.cpu.target import Target
from lamella.backends.cpu.threads import read_clock
from lamella.backends.cpu.vm.layout import (
    ABSENT,
    IMMORTAL,
    RANK_MASK,
    SEQUENCE,
    SEQUENCE_HEADER_BYTES,
    Field,
    Pause,
    Special,
)
from lamella.backends.cpu.vm.objects import Heap, Object, copy_bytes, pointer_at
from lamella.limits import MOST_AXES

Instruction: TypeAlias = Callable[..., None]
_Instruction = TypeVar("_Instruction", bound=Instruction)
INSTRUCTIONS: dict[Instruction, int] = {}
_INTEGERS = [np.dtype(f"i{size}") for size in (8, 1, 4, 2)]


def instruction(function: _Instruction) -> _Instruction:
    INSTRUCTIONS[function] = len(INSTRUCTIONS)
    return function


class Interpreter(Function):
    """`interpret(bytecode, registers)` runs until it must pause, and returns the reason."""

    def __init__(self, target: Target) -> None:
        super().__init__(target, (ADDRESS, ADDRESS), "i64")
        bytecode, self.registers = (Pointer(parameter, I64) for parameter in self.parameters)
        self.heap = Heap(self, self.registers, self.pause)
        self.pool = self.pointer(Special.POOL)
        self.started = read_clock(self, self.pool)
        self.next = self.variable((self.registers + Special.COUNTER).load())
        for _ in self.forever():
            self._counter = self.next.value
            words, (after, *cases) = bytecode + self._counter, self.labels(1 + len(INSTRUCTIONS))
            table = " ".join(f"i64 {number}, label %{label}" for number, label in enumerate(cases))
            self.end_block(f"switch {words.load()}, label %{cases[0]} [{table}]")
            for function, label in zip(INSTRUCTIONS, cases, strict=True):
                self.emit(f"{label}:")
                length = function.__code__.co_argcount
                self.next.value = self._counter + length
                function(self, *(self.registers + (words + n).load() for n in range(1, length)))
                self.end_block(f"br label %{after}")
            self.emit(f"{after}:")

    def pointer(self, special: Special) -> Pointer:
        return (self.registers + special).follow(I64)

    def pause(self, reason: Pause) -> None:
        is_finished = reason in (Pause.DONE, Pause.REQUEST)
        (self.registers + Special.COUNTER).store(self.next.value if is_finished else self._counter)
        self.finish(reason)

    def require(self, condition: Value, otherwise: Pause = Pause.FAILED) -> None:
        for _ in self.when(~condition):
            self.pause(otherwise)

    def jump(self, condition: Value, target: Pointer) -> None:
        for _ in self.when(condition):
            self.next.value = target.load()

    def exactly(self, operation: str, a: Value, b: Value) -> Value:
        """A sum or a product. Python's integers have no bounds, so an overflow is left to them."""
        pair = "{i64, i1}"
        both = self.value(self.call_text(f"llvm.{operation}.with.overflow.i64", pair, (a, b)), I64)
        self.require(~self.value(f"extractvalue {pair} {both.text}, 1", BOOL))
        return self.value(f"extractvalue {pair} {both.text}, 0", I64)


# Size arithmetic.


@instruction
def move(vm: Interpreter, result: Pointer, source: Pointer) -> None:
    result.store(source.load())


@instruction
def multiply_add(vm: Interpreter, result: Pointer, a: Pointer, b: Pointer, addend: Pointer) -> None:
    result.store(vm.exactly("sadd", vm.exactly("smul", a.load(), b.load()), addend.load()))


@instruction
def floor_divide(vm: Interpreter, result: Pointer, dividend: Pointer, divisor: Pointer) -> None:
    a, b = dividend.load(), divisor.load()
    vm.require(b.differs(0) & a.differs(-(2**63)))
    quotient = a.binary("sdiv", b)
    result.store(quotient - ((quotient * b).differs(a) & ((a ^ b) < 0)).cast(I64))


@instruction
def minimum(vm: Interpreter, result: Pointer, a: Pointer, b: Pointer) -> None:
    result.store(a.load().intrinsic("smin", b.load()))


@instruction
def maximum(vm: Interpreter, result: Pointer, a: Pointer, b: Pointer) -> None:
    result.store(a.load().intrinsic("smax", b.load()))


@instruction
def scale(vm: Interpreter, result: Pointer, size: Pointer, factor_bits: Pointer) -> None:
    """As `sizes.scale`."""
    scaled = size.load().cast(F32) * factor_bits.load().cast(I32).bits(F32)
    vm.require(abs(scaled) < 2.0**62)
    whole = scaled.cast(I64)
    result.store(whole - (whole.cast(F32) > scaled).cast(I64))


# Control.


@instruction
def jump_if_equal(vm: Interpreter, a: Pointer, b: Pointer, target: Pointer) -> None:
    vm.jump(a.load().equals(b.load()), target)


@instruction
def jump_unless_equal(vm: Interpreter, a: Pointer, b: Pointer, target: Pointer) -> None:
    vm.jump(a.load().differs(b.load()), target)


@instruction
def jump_if_less(vm: Interpreter, a: Pointer, b: Pointer, target: Pointer) -> None:
    vm.jump(a.load() < b.load(), target)


@instruction
def jump_unless_less(vm: Interpreter, a: Pointer, b: Pointer, target: Pointer) -> None:
    vm.jump(a.load() >= b.load(), target)


@instruction
def require_less(vm: Interpreter, a: Pointer, b: Pointer) -> None:
    vm.require(a.load() < b.load())


@instruction
def require_equal(vm: Interpreter, a: Pointer, b: Pointer) -> None:
    vm.require(a.load().equals(b.load()))


@instruction
def poll(vm: Interpreter) -> None:
    """Heed a timeout, and let Python heed Ctrl-C."""
    status = vm.value(f"load volatile i64, {vm.pointer(Special.STATUS).address}", I64)
    vm.require(status.equals(0))
    vm.require(read_clock(vm, vm.pool).equals(vm.started), Pause.CLOCK)


@instruction
def request(vm: Interpreter) -> None:
    vm.pause(Pause.REQUEST)


@instruction
def finish(vm: Interpreter) -> None:
    vm.pause(Pause.DONE)


# Programs. An operand that is a table, or a list, is the first of as many registers as that takes.


@instruction
def set_grid(vm: Interpreter, word: Pointer, value: Pointer, tasks: Pointer) -> None:
    """Set a word of a step's grid. Only a change makes the partitioner cut that step again."""
    for _ in vm.when(word.load().differs(value.load())):
        word.store(value.load())
        tasks.store(vm.integer(UNCUT))


@instruction
def partition(vm: Interpreter, table: Pointer, steps: Pointer, threads: Pointer) -> None:
    vm.call(vm.pointer(Special.PARTITION).address, table.address, steps.load(), threads.load())


@instruction
def lay_out(
    vm: Interpreter, addresses: Pointer, offsets: Pointer, count: Pointer, size: Pointer
) -> None:
    """Place a program's buffers in the arena."""
    for _ in vm.when(size.load() > (vm.registers + Special.ARENA_BYTES).load()):
        (vm.registers + Special.WANTED_BYTES).store(size.load())
        vm.pause(Pause.ARENA)
    arena = (vm.registers + Special.ARENA).load()
    for number in vm.range(count.load()):
        (addresses + Address.SCRATCH + number).store(arena + (offsets + number).load())


@instruction
def walk(
    vm: Interpreter,
    addresses: Pointer,
    table: Pointer,
    steps: Pointer,
    threads: Pointer,
    done: Pointer,
) -> None:
    """Run a program. `done` counts its steps across a pause, and is otherwise 0."""
    position = vm.variable(0)
    for _ in vm.range(done.load()):
        position.value += (table + position.value + Entry.LENGTH).load()
    pointers = (x.address for x in (vm.pool, addresses, table + position.value))
    arguments = (*pointers, steps.load() - done.load(), threads.load())
    more = vm.value(vm.call_text(vm.pointer(Special.WALK).address, "i64", arguments), I64)
    done.store(done.load() + more)
    vm.require(vm.pointer(Special.STATUS).load().equals(0))
    vm.require(done.load().equals(steps.load()), Pause.CLOCK)
    done.store(vm.integer(0))


# Objects.


@instruction
def allocate(vm: Interpreter, result: Pointer, form: Pointer, size: Pointer) -> None:
    vm.require(size.load().compare("lt", 1 << 61, unsigned=True))
    result.store(vm.heap.allocate(form.load(), size.load()).address)


@instruction
def retain(vm: Interpreter, x: Pointer) -> None:
    Object(x.load())[Field.REFERENCES] += 1


@instruction
def release(vm: Interpreter, x: Pointer) -> None:
    vm.heap.release(Object(x.load()))


@instruction
def get_field(vm: Interpreter, result: Pointer, x: Pointer, field: Pointer) -> None:
    result.store(Object(x.load())[field.load()])


@instruction
def set_field(vm: Interpreter, x: Pointer, field: Pointer, value: Pointer) -> None:
    Object(x.load())[field.load()] = value.load()


@instruction
def get_element(
    vm: Interpreter, result: Pointer, x: Pointer, index: Pointer, itemsize: Pointer
) -> None:
    """An element's bits, as a signed integer."""
    for dtype in _INTEGERS:
        for _ in vm.when(itemsize.load().equals(dtype.itemsize)):
            result.store((Object(x.load()).data(dtype) + index.load()).load().cast(I64))


@instruction
def set_element(
    vm: Interpreter, x: Pointer, index: Pointer, itemsize: Pointer, value: Pointer
) -> None:
    for dtype in _INTEGERS:
        for _ in vm.when(itemsize.load().equals(dtype.itemsize)):
            (Object(x.load()).data(dtype) + index.load()).store(value.load())


@instruction
def copy(vm: Interpreter, target: Pointer, source: Pointer, size: Pointer) -> None:
    copy_bytes(pointer_at(target.load(), I8), pointer_at(source.load(), I8), size.load())


# Sequences.


@instruction
def append(vm: Interpreter, sequence: Pointer, tensor: Pointer) -> None:
    """Hand a reference over to a sequence that has no other user."""
    old, item = Object(sequence.load()), Object(tensor.load())
    size, form = old[Field.BYTES], item[Field.FORM] & ~RANK_MASK
    vm.require((form & (SEQUENCE | ABSENT)).equals(0))
    vm.require(size.equals(0) | old[Field.FORM].equals(form | SEQUENCE))
    room = (vm.integer(1) << old[Field.SIZE_CLASS]) - SEQUENCE_HEADER_BYTES
    for _ in vm.when(size.equals(room)):
        larger = vm.heap.allocate(form | SEQUENCE, size + I64.itemsize)
        copy_bytes(larger.data(), old.data(), size)
        vm.heap.free(old)
        sequence.store(larger.address)
    new = Object(sequence.load())
    pointer_at(new[Field.DATA] + size).store(item.address)
    new[Field.FORM], new[Field.BYTES] = form | SEQUENCE, size + I64.itemsize


@instruction
def join_room(
    vm: Interpreter, result: Pointer, sequence: Pointer, along: Pointer, added: Pointer
) -> None:
    """Room to concatenate a sequence's tensors or, if `added` is 1, to stack them."""
    items, new = Object(sequence.load()), added.load()
    vm.require(items.length > 0)
    first = items.item(0)
    rank = first.rank + new
    axis = along.load() + (along.load() < 0).select(rank, 0)
    vm.require((axis >= 0) & (axis < rank) & (rank <= MOST_AXES))
    size, length, stacks = vm.variable(0), vm.variable(0), new.equals(1)
    for item in map(items.item, vm.range(items.length)):
        vm.require(item[Field.FORM].equals(first[Field.FORM]))
        for other in vm.range(first.rank):
            vm.require(item.size(other).equals(first.size(other)) | (axis.equals(other) & ~stacks))
        size.value = vm.exactly("sadd", size.value, item[Field.BYTES])
        for taken in vm.branches(stacks):
            length.value = vm.exactly("sadd", length.value, new if taken else item.size(axis))

    whole = vm.heap.allocate(first[Field.FORM] + new, size.value)
    for other in vm.range(first.rank):
        whole[other + (axis <= other).select(new, 0) + Field.SIZES] = first.size(other)
    whole[axis + Field.SIZES] = length.value
    result.store(whole.address)


@instruction
def fill_joined(vm: Interpreter, tensor: Pointer, sequence: Pointer, along: Pointer) -> None:
    """Copy a sequence's tensors into the room that `join_room` has made."""
    whole, items = Object(tensor.load()), Object(sequence.load())
    axis = along.load() + (along.load() < 0).select(whole.rank, 0)
    for _ in vm.when(whole[Field.BYTES] > 0):
        rows, start = whole.rows(axis), vm.variable(0)
        stride = whole[Field.BYTES] // rows
        for item in map(items.item, vm.range(items.length)):
            target, source, width = (
                whole.data() + start.value,
                item.data(),
                item[Field.BYTES] // rows,
            )
            for row in vm.range(rows):
                copy_bytes(target + row * stride, source + row * width, width)
            start.value += width


@instruction
def cut(
    vm: Interpreter,
    result: Pointer,
    tensor: Pointer,
    along: Pointer,
    start: Pointer,
    length: Pointer,
    dropped: Pointer,
) -> None:
    """A range along one axis. If `dropped` is 1, the result lacks that axis.

    It is a copy, unless it is one stretch of a tensor that outlives the run and is never written.
    """
    x, axis, gone = Object(tensor.load()), along.load(), dropped.load()
    size = x[Field.BYTES] // x.size(axis).intrinsic("smax", 1) * length.load()
    rows, is_lasting = x.rows(axis), x[Field.REFERENCES] > IMMORTAL // 2
    is_view = is_lasting & x[Field.ROOM].equals(0) & rows.equals(1)
    piece = vm.heap.allocate(x[Field.FORM] - gone, is_view.select(0, size))
    for other in vm.range(piece.rank):
        own = x.size(other + (axis <= other).select(gone, 0))
        piece[other + Field.SIZES] = (axis.equals(other) & gone.equals(0)).select(
            length.load(), own
        )
    for _ in vm.when(size > 0):
        stride, width = x[Field.BYTES] // rows, size // rows
        first = x[Field.DATA] + stride // x.size(axis) * start.load()
        target, source = piece.data(), pointer_at(first, I8)
        for row in vm.range(is_view.select(0, rows)):
            copy_bytes(target + row * width, source + row * stride, width)
        piece[Field.DATA], piece[Field.BYTES] = is_view.select(first, piece[Field.DATA]), size
    result.store(piece.address)
