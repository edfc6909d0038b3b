"""Writing plans as bytecode: their guards, their sizes, and the order of their subgraphs.

A register that holds an object owns one reference to it, and a callee takes over its arguments'.
"""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from lamella.backends.cpu.program import CpuProgram
from lamella.backends.cpu.vm import instructions as op
from lamella.backends.cpu.vm.assembler import Register
from lamella.backends.cpu.vm.layout import Field
from lamella.backends.cpu.vm.values import NotNativeError, form_of
from lamella.runtime.native.calls import Call, Linked, Scope
from lamella.runtime.native.programs import BoundTable
from lamella.runtime.native.steering import steer
from lamella.runtime.plan import Plan, Steered
from lamella.sizes import Replay

_MOST_COMPARED = 4096  # Elements of a value that a plan was made for.


def link(vm: Linked, call: Call, plan: Plan) -> None:
    """Have a call try this plan first, and the ones that it had before if the guards fail."""
    programs = {n: x.program for n, x in enumerate(plan.subgraphs) if x.backend is not None}
    native = {number: x for number, x in programs.items() if isinstance(x, CpuProgram)}
    if len(native) < len(programs):
        raise NotNativeError
    failed = vm.register(vm.registers[call.entry])
    vm.here(call.entry)
    variables = _match_form(vm, plan, call.arguments, failed)

    constants = plan.tensors.constants
    replays = [plan.guards, plan.resources.replay, constants.replay]
    replays += [program.sizes for program in native.values()]
    known, is_bound, ready = _unless_bound(vm, variables, replays)
    vm.replay(plan.guards, known, failed)
    amounts = vm.replay(plan.resources.replay, known, failed)
    for amount, most in zip(amounts, plan.resources.bounds(vm.budget), strict=True):
        if isinstance(amount, Register):
            vm.emit(op.jump_if_less, most, amount, failed)
    elements = iter(vm.replay(constants.replay, known, failed))
    tables = {n: BoundTable(vm, x, vm.replay(x.sizes, known, failed)) for n, x in native.items()}
    vm.emit(op.move, is_bound, 1)

    vm.here(ready)
    vm.emit(op.move, call.latest.register, len(call.latest.plans))
    call.latest.plans.append(plan)
    if call is vm.calls[0] and not (call.scope.within or plan.needs_steering):
        call.latest.arena_bytes[plan] = [table.arena_bytes for table in tables.values()]
    values = dict(enumerate(call.arguments))
    values |= {number: vm.lend(value) for number, value in constants.fixed.items()}
    for number, (count, shape, dtype) in constants.forms.items():
        values[number] = vm.new_tensor(dtype, shape)
        for index in range(count):
            vm.emit(op.set_element, values[number], index, dtype.itemsize, next(elements))
    _run_subgraphs(vm, call, plan, values, tables)


def _match_form(
    vm: Linked, plan: Plan, arguments: Sequence[Register], failed: Register
) -> list[Callable[[], Register]]:
    """Test the inputs' form. Return, for each variable of the trace, a function that loads it."""
    variables: list[Callable[[], Register]] = []
    for x, (kind, dtype, rank, shape, data) in zip(arguments, plan.form, strict=True):
        form = vm.compute(op.get_field, x, Field.FORM)
        vm.emit(op.jump_unless_equal, form, form_of(dtype, rank, kind), failed)
        variables += [partial(vm.size, x, axis) for axis in range(rank)]
        if shape is None:
            continue
        for axis, size in enumerate(shape):
            vm.emit(op.jump_unless_equal, vm.size(x, axis), size, failed)
        itemsize = min(dtype.itemsize, 8)
        count = int(np.prod(shape)) * dtype.itemsize // itemsize
        elements = [partial(vm.compute, op.get_element, x, n, itemsize) for n in range(count)]
        if data is None:
            variables += elements
        elif count > _MOST_COMPARED:
            raise NotNativeError
        else:
            for load, bits in zip(elements, np.frombuffer(data, f"i{itemsize}"), strict=True):
                vm.emit(op.jump_unless_equal, load(), int(bits), failed)
    return variables


def _unless_bound(
    vm: Linked, variables: Sequence[Callable[[], Register]], replays: Sequence[Replay]
) -> tuple[dict[str, int], Register, Register]:
    """Skip what follows if it has been done for these values of the variables.

    Return the variables by name, the flag that says so, and the label to skip to.
    """
    lines = (line for replay in replays for line in replay.lines)
    used = {name: operands[0] for name, operation, operands in lines if operation == "variable"}
    now = {name: variables[number]() for name, number in used.items()}
    known: dict[str, int] = {name: vm.register() for name in used}
    is_bound, changed, ready = vm.register(), vm.register(), vm.register()
    for name in used:
        vm.emit(op.jump_unless_equal, now[name], known[name], changed)
    vm.emit(op.jump_if_equal, is_bound, 1, ready)
    vm.here(changed)
    vm.emit(op.move, is_bound, 0)
    for name in used:
        vm.emit(op.move, known[name], now[name])
    return known, is_bound, ready


def _run_subgraphs(
    vm: Linked, call: Call, plan: Plan, values: dict[int, Register], tables: dict[int, BoundTable]
) -> None:
    read = {number for x in plan.subgraphs for number in x.reads}.union(plan.results)
    vm.release(*(x for number, x in values.items() if number not in read))
    returned = {} if plan.rest else {plan.results[x]: n for x, n in call.scope.returned.items()}
    for index, (program, _, reads, writes, frees, _) in enumerate(plan.subgraphs):
        results = [vm.register() for _ in writes]
        places = {place: returned[x] for place, x in enumerate(writes) if x in returned}
        scope = Scope(call.scope.within, places)
        if isinstance(program, Steered):
            vm.await_data(values=True)
            steer(vm, program, _handed_over(vm, values, reads, frees), results, scope)
            frees = [number for number in frees if number not in reads]
        else:
            tables[index].run([values[number] for number in reads], results, scope)
        values.update(zip(writes, results, strict=True))
        vm.release(*(values[number] for number in frees))
    results = _handed_over(vm, values, plan.results, plan.results)
    if plan.rest:
        known = {*plan.tensors.constants.fixed, *plan.tensors.constants.forms}
        vm.await_data(values=any(plan.results[n] not in known for n in plan.rest.wanted))
        vm.call(plan.rest, results, call.results, call.scope)
    else:
        for register, result in zip(call.results, results, strict=True):
            vm.emit(op.move, register, result)
    vm.jump(call.after)


def _handed_over(
    vm: Linked, values: dict[int, Register], numbers: Sequence[int], last_uses: Sequence[int]
) -> list[Register]:
    """A reference for each number. A last use takes the plan's own, so sequences grow in place."""
    spare = set(last_uses)
    for number in numbers:
        if number not in spare:
            vm.retained(values[number])
        spare.discard(number)
    return [values[number] for number in numbers]
