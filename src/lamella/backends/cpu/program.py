"""A finished CPU program, and running it with one native call."""

import ctypes
import time
import weakref
from collections.abc import Callable, Sequence
from itertools import accumulate, islice
from typing import Any, NamedTuple

import numpy as np

from lamella import forks, stopping
from lamella.backends.cpu.codegen import machine
from lamella.backends.cpu.codegen.machine import ObjectCode
from lamella.backends.cpu.kernel import Failure
from lamella.backends.cpu.pool import the_pool
from lamella.backends.cpu.table import Address, Entry
from lamella.backends.generating.builder import MemoryPlan, ProgramBuilder
from lamella.backends.generating.program import BoundGeneratedProgram, GeneratedProgram, Workspace
from lamella.backends.interface import StepTime
from lamella.backends.memory import allocate
from lamella.errors import InputError
from lamella.formula.evaluate import out_of_range
from lamella.graph import Array
from lamella.layers.detection import wrong_overlap
from lamella.layers.regions import wild_box
from lamella.sizes import Replay, Size, Traced, maximum

# In NumPy's C interface, an array's data pointer follows the object's header. Reading it there is
# ten times as fast as `array.ctypes.data`, which takes as long as a small model does.
_DATA_OFFSET = object.__basicsize__
_ALL_WORDS = memoryview((ctypes.c_char * (1 << 62)).from_address(0)).cast("B").cast("Q")

# Packed weights by their keys, so that all plans and engines of one model share them.
packed_weights: weakref.WeakValueDictionary[Any, Array] = weakref.WeakValueDictionary()
# Those that runs read. Two cache entries may each map a copy, and then only the first is touched.
_read_weights: weakref.WeakValueDictionary[Any, Array] = weakref.WeakValueDictionary()


def address_of(array: Array) -> int:
    return _ALL_WORDS[id(array) + _DATA_OFFSET >> 3]


def dense(array: Array) -> Array:
    """The array, or a copy of it, as kernels can read it."""
    flags = array.flags
    return array if flags.c_contiguous and flags.aligned else array.copy()


class _Loaded:
    """A program's code and weights at their addresses in this process."""

    def __init__(self, program: "CpuProgram") -> None:
        self.code = [machine.load(code) for code in program.code]
        # A constant that was neither packed nor stored is the user's array, and is not handed on.
        shared = (program.is_stored or not isinstance(key, str) for key, _ in program.weights)
        program.weights = self._weights = [
            (key, _read_weights.setdefault(key, array) if is_shared else array)
            for (key, array), is_shared in zip(program.weights, shared, strict=True)
        ]
        packed_weights.update(self._weights)
        edges = program.input_count + len(program.output_forms)
        addresses = [0] * (program.first_edge + edges)
        addresses += [array.ctypes.data for _, array in self._weights]
        self.addresses = np.array(addresses + [code.address for code in self.code], np.uint64)


class _Repeat(NamedTuple):
    """The native call of a run, ready to be made again in this process."""

    generation: int
    admit: Callable[[int], None]
    walk: Callable[[], int]


_NO_REPEAT = _Repeat(-1, lambda threads: None, lambda: 0)


class _Workspace(Workspace):
    def __init__(self, addresses: Array) -> None:
        super().__init__(allocate)
        self.addresses, self.status = addresses.copy(), np.zeros(3, np.int64)
        self.addresses[Address.STATUS] = self.status.ctypes.data
        self.address, self.address_words = self.addresses.ctypes.data, self.addresses.data
        self.offsets: Array | None = None  # Those that `addresses` holds now.
        self.repeat = _NO_REPEAT  # Of the run that they were laid out for.

    def lay_out(self, offsets: Array, size: int) -> None:
        self.offsets, self.repeat = None, _NO_REPEAT
        self.reserve(size)
        self.addresses[Address.SCRATCH :][: len(offsets)] = offsets + self.arena.ctypes.data
        self.offsets = offsets

    def stop(self) -> None:
        """Make every thread skip the rest of the run's tasks."""
        self.status[0] = Failure.STOPPED


class CpuProgram(GeneratedProgram[_Loaded, _Workspace]):
    """Object code, and the table of steps that `threads.walker` goes through.

    Kernels name buffers by their number among a run's addresses: the status words, the scratch
    memory, the arena's buffers, the inputs, the outputs, the weights, and then the kernels.
    """

    amx: object = None  # An `amx_check.Verdict`, if a kernel wanted AMX.
    is_stored = False  # Whether it has come from the cache.

    def __init__(
        self,
        builder: ProgramBuilder[Any],
        memory: MemoryPlan,
        code: Sequence[ObjectCode],
        entries: Sequence[Sequence[Size]],
    ) -> None:
        self.code, self.threads = code, builder.settings.threads
        self.in_place = builder.in_place
        self.arena_count = 1 + len(memory.offsets)
        self.first_edge = Address.SCRATCH + self.arena_count
        words = [word for entry in entries for word in entry]
        self.starts = list(accumulate(map(len, entries), initial=0))
        self.table = np.array([0 if isinstance(x, Traced) else x for x in words], np.int64)
        self.traced_words = np.flatnonzero([isinstance(x, Traced) for x in words])

        scratch: Size = 0
        for entry in entries:
            scratch = maximum(scratch, entry[Entry.SCRATCH] * self.threads)
        # Only the tests read this, to put each buffer between guard pages.
        self.buffer_sizes = Replay([scratch, *(buffer.size for buffer in memory.offsets)])
        arguments: list[Size] = [x for x in words if isinstance(x, Traced)]
        arguments += [memory.arena_bytes, *memory.offsets.values()]
        super().__init__(builder, memory, arguments, scratch)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, is_stored=True)
        packed_weights.update(self.weights)  # For later plans, even if this one never runs.

    def bind(self, variables: Sequence[int]) -> "BoundCpuProgram":
        return BoundCpuProgram(self, variables)

    def failure(self, step: int, status: Array) -> InputError:
        return InputError(f"{self.label(step)}: {problem(*status.tolist())}")

    def load(self) -> _Loaded:
        return _Loaded(self)

    def new_workspace(self) -> _Workspace:
        return _Workspace(self.loaded.addresses)


class BoundCpuProgram(BoundGeneratedProgram[_Workspace]):
    is_self_contained = True

    def __init__(self, program: CpuProgram, variables: Sequence[int]) -> None:
        super().__init__(program, variables)
        self.program, self.table, values = program, program.table.copy(), iter(self.arguments)
        try:
            self.table[program.traced_words] = list(islice(values, len(program.traced_words)))
            self.offsets = np.array(list(islice(values, program.arena_count)), np.uint64)
        except OverflowError:
            raise InputError("these input sizes need more memory than can be addressed") from None
        self.table_address = self.table.ctypes.data
        self._count = len(program.steps)
        the_pool().partition(self.table_address, self._count, program.threads)

    def run(self, inputs: Sequence[Any], times: list[StepTime] | None) -> list[Any]:
        """`launch` written out flat for a repeat: Python takes most of the time of a tiny model."""
        program = self.program
        try:
            workspace = program.idle.pop()
        except IndexError:
            return super().run(inputs, times)
        generation, admit, walk = workspace.repeat
        is_ready = workspace.offsets is self.offsets and generation == forks.generation
        if not is_ready or times is not None or stopping.active():
            program.idle.append(workspace)
            return super().run(inputs, times)
        addresses, number, outputs = workspace.address_words, program.first_edge, []
        for array in inputs:
            if not array.flags.carray:
                program.idle.append(workspace)
                return super().run(inputs, times)
            addresses[number] = _ALL_WORDS[id(array) + _DATA_OFFSET >> 3]
            number += 1
        for shape, dtype in self.outputs:
            outputs.append(array := np.empty(shape, dtype))
            addresses[number] = _ALL_WORDS[id(array) + _DATA_OFFSET >> 3]
            number += 1
        admit(program.threads)
        if (done := walk()) < self._count:
            if not workspace.status[0]:
                done = self.walk(workspace.address, workspace.status, done, self._count)
            if done < self._count:
                raise program.failure(done, workspace.status)
        program.idle.append(workspace)
        return outputs

    def launch(
        self, workspace: _Workspace, inputs: Sequence[Any], seconds: list[float] | None
    ) -> list[Any]:
        program, addresses = self.program, workspace.address_words
        arrays = list(map(dense, inputs))
        outputs = self.empty_outputs()
        for end, start in program.in_place.items():  # Only a session's machine spares this copy.
            outputs[end].reshape(-1)[: arrays[start].size] = arrays[start].reshape(-1)
        is_stale = workspace.repeat.generation != forks.generation
        if workspace.offsets is not self.offsets:
            workspace.lay_out(self.offsets, self.activation_bytes)
        elif is_stale and not (program.in_place or program.bounded):
            pool, arguments = the_pool(), (self.table_address, self._count, program.threads)
            walk = pool.prepare_walk(workspace.address, *arguments)
            workspace.repeat = _Repeat(forks.generation, pool.admit, walk)
        for number, array in enumerate(arrays + outputs, program.first_edge):
            addresses[number] = address_of(array)

        if seconds is not None:
            done = self._walk_timed(workspace, seconds)
        elif stopping.active():
            with stopping.interrupting(workspace.stop):
                done = self.walk(workspace.address, workspace.status, 0, self._count)
        else:
            done = self.walk(workspace.address, workspace.status, 0, self._count)
        if done < self._count:
            raise program.failure(done, workspace.status)
        return outputs

    def walk(self, addresses: int, status: Array, step: int, stop: int) -> int:
        """Run a range of steps. Return the one that failed, or else `stop`.

        Native code returns now and then, to let Python handle signals.
        """
        pool, threads, starts = the_pool(), self.program.threads, self.program.starts
        pool.admit(threads)
        while True:
            entry = self.table_address + starts[step] * 8
            step += pool.walk(pool.address, addresses, entry, stop - step, threads)
            if step == stop or status[0]:
                return step

    def _walk_timed(self, workspace: _Workspace, seconds: list[float]) -> int:
        for step in range(len(seconds)):
            start = time.perf_counter()
            if self.walk(workspace.address, workspace.status, step, step + 1) == step:
                return step
            seconds[step] = time.perf_counter() - start
        return len(seconds)


def problem(failure: int, number: int, extent: int) -> str:
    if failure == Failure.LENGTH:
        return f"sequence lengths must lie in [0, {extent}], but one is {number}"
    if failure == Failure.DIGIT:
        return f"values must be below {extent}, but one is {number}"
    if failure == Failure.BOX:
        return wild_box(number)
    if failure == Failure.OVERLAP:
        return wrong_overlap(float(np.int64(number).view(np.float64)))
    return out_of_range(number, extent)
