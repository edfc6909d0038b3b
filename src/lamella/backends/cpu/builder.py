"""The CPU's program builder: it compiles kernels as they are written, and lays out their table."""

import copy
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Concatenate, ParamSpec, TypeVar

import numpy as np

from lamella import stopping
from lamella.backends import Progress, Settings
from lamella.backends.cpu import amx_check
from lamella.backends.cpu.chains import find_chains, write_chain
from lamella.backends.cpu.codegen.compiler import Compiler
from lamella.backends.cpu.codegen.values import F32
from lamella.backends.cpu.kernel import Kernel
from lamella.backends.cpu.microkernels import candidates
from lamella.backends.cpu.microkernels.contract import Microkernel, Request
from lamella.backends.cpu.partition import grid_words
from lamella.backends.cpu.program import CpuProgram, packed_weights
from lamella.backends.cpu.recipe import Recipe
from lamella.backends.cpu.sweep import Sweep
from lamella.backends.cpu.table import UNCUT, Address, Entry
from lamella.backends.cpu.target import Target
from lamella.backends.generating.builder import MemoryPlan, ProgramBuilder
from lamella.backends.generating.views import Buffer, View
from lamella.backends.memory import ALIGNMENT, HUGE_PAGE, allocate
from lamella.graph import Array, DType, Shape
from lamella.sizes import Size, round_up

_Parts = ParamSpec("_Parts")
_Microkernel = TypeVar("_Microkernel", bound=Microkernel)


class CpuBuilder(ProgramBuilder[Kernel]):
    def __init__(self, target: Target, settings: Settings) -> None:
        super().__init__("cpu", settings)
        self.target, self._compiler = target, Compiler()
        self._written: dict[bytes, Kernel] = {}  # By recipe.
        self.paired: dict[object, Any] = {}  # Balancing weights takes a copy, so it is done once.
        self._kept: dict[int, object] = {}
        self._members: list[Kernel] = []  # Of chains, which have no steps of their own.
        self._free: Array = np.empty(0, np.uint8)
        self._amx: amx_check.Verdict | None = None
        self.postponed: Callable[[], None] | None = None
        self._postponed_group: tuple[tuple[str, ...], Size] = (), 0

    def microkernel(self, request: Request) -> Microkernel:
        """The fastest for a product, of those that this process can run."""
        return self.first_usable(candidates(self.target, request))

    def first_usable(self, microkernels: Iterable[_Microkernel]) -> _Microkernel:
        return next(x for x in microkernels if not x.needs_amx or self._may_use_amx())

    def _may_use_amx(self) -> bool:
        self._amx = amx_check.Verdict(self.target, amx_check.is_usable(self.target))
        return self._amx.usable

    @contextmanager
    def kernel(self, name: str, microkernel: Microkernel | None = None) -> Iterator[Kernel]:
        """A new step, whose code the caller writes within this context."""
        kernel = Kernel(self.target)
        yield kernel
        self._add_step(name, microkernel, kernel)

    def write(
        self,
        name: str,
        microkernel: Microkernel | None,
        generator: Callable[Concatenate[Kernel, _Parts], None],
        *parts: _Parts.args,
        **named: _Parts.kwargs,
    ) -> None:
        """A new step, written by `generator(code, *parts)` unless a like one was: see `Recipe`."""
        try:
            recipe = Recipe((generator, parts, named), self._kept)
        except RecursionError:  # A very deep formula.
            with self.kernel(name, microkernel) as code:
                return generator(code, *parts, **named)
        if recipe.key not in self._written:
            generator, parts, named = recipe.parts()
            generator(code := Kernel(self.target), *parts, **named)
            code.object_name, self._written[recipe.key] = self._compiler.start(code), code
        code = self._written[recipe.key]
        kernel = copy.copy(code)
        kernel.arguments = recipe.filled(code.arguments)
        return self._add_step(name, microkernel, kernel)

    def postpone(self, write: Callable[[], None], *, joins: bool = False) -> None:
        """Have `write` add the present group's steps just before any later step.

        Until then, a writer that `joins` the next group's work to theirs may take its place.
        """
        if not joins:
            self._write_postponed()
        layers, operations = self._postponed_group if joins else ((), 0)
        layers = tuple(dict.fromkeys((*layers, *self.layers)))
        self.postponed, self._postponed_group = write, (layers, operations + self._group_operations)

    def _write_postponed(self) -> None:
        write, self.postponed = self.postponed, None
        if write is not None:
            present = self.layers, self._group_operations
            self.begin(*self._postponed_group)
            write()
            self.begin(*present)

    def _add_step(self, name: str, microkernel: Microkernel | None, kernel: Kernel) -> None:
        self._write_postponed()
        stopping.check()
        suffix, extension = (microkernel.name, microkernel.extension) if microkernel else ("", "")
        self._add(f"{name}{suffix}.{self.target.name}{extension}", kernel)

    def declare(self, sweep: Sweep | None) -> None:
        """Say how the latest step moves down its image, so that it can join a chain."""
        self.kernels[-1].sweep = sweep

    def weights(self, key: Any, array: Array) -> View:
        """Each plan folds its constants anew. Equal keys share one array between plans."""
        return super().weights(key, packed_weights.get(key, array))

    def packed(
        self, key: Any, shape: Shape, fill: Callable[[Array], object], dtype: DType = F32
    ) -> View:
        """A view of weights that `fill` writes into zeros, unless they exist already."""
        array = packed_weights.get(key)
        if array is None:
            sizes = tuple(map(int, shape))
            memory = self._reserve(math.prod(sizes) * dtype.itemsize)
            memory.fill(0)
            array = memory.view(dtype).reshape(sizes)
            with np.errstate(all="ignore"):
                fill(array)
            array.flags.writeable = False
            packed_weights[key] = array
        return self.weights(key, array)

    def plan_memory(self, inputs: Sequence[View], outputs: Sequence[View]) -> MemoryPlan:
        self._write_postponed()
        if self.settings.fusion:
            edges = {view.buffer for view in outputs}
            self._join_chains({x: steps for x, steps in self._uses.items() if x not in edges})
        return super().plan_memory(inputs, outputs)

    def _join_chains(self, uses: dict[Buffer, list[int]]) -> None:
        """Replace the members of each chain by one step."""
        steps, kernels, operations = self.steps, self.kernels, self.operations
        if len(chains := list(find_chains(kernels, uses))) == len(steps):
            return
        self.steps, self.kernels, self.operations, self._uses = [], [], [], {}
        for chain in chains:
            names = [steps[n].kernel.partition(".") for n in chain]
            layers = dict.fromkeys(layer for n in chain for layer in steps[n].layers)
            self.begin(tuple(layers), sum(operations[n] for n in chain))
            kernel = kernels[chain.start]
            if len(chain) > 1:
                self._members += kernels[chain.start : chain.stop]
                write_chain(kernel := Kernel(self.target), self._members[-len(chain) :])
            instruction_set = max((name[2] for name in names), key=len)
            self._add(f"{'+'.join(name[0] for name in names)}.{instruction_set}", kernel)

    def _add(self, name: str, kernel: Kernel) -> None:
        self.add(name, kernel, [x for x in kernel.arguments if isinstance(x, Buffer)])
        kernel.object_name = kernel.object_name or self._compiler.start(kernel)

    def finish(self, memory: MemoryPlan, progress: Progress) -> CpuProgram:
        objects, kernels = {}, [*self._members, *self.kernels]
        for done, kernel in enumerate(kernels):
            progress("generating kernels", done, len(kernels))
            objects[kernel] = self._compiler.finish(kernel.object_name)
        distinct = list(dict.fromkeys(objects.values()))
        edges = [view.buffer for view in (*memory.inputs, *memory.outputs)]
        everything = (*memory.offsets, *edges, *memory.weights, *distinct)
        numbers = {item: number for number, item in enumerate(everything, Address.SCRATCH + 1)}
        numbers |= {kernel: numbers[code] for kernel, code in objects.items()}
        entries = []
        for kernel in self.kernels:
            arguments = [
                numbers[x] if isinstance(x, Buffer | Kernel) else x for x in kernel.arguments
            ]
            header = [
                Entry.ARGUMENTS + len(arguments),
                numbers[kernel],
                UNCUT,
                1,
                kernel.scratch_bytes,
            ]
            entries.append([*header, *grid_words(kernel.unit_cycles, kernel.axes), *arguments])
        program = CpuProgram(self, memory, distinct, entries)
        program.kernels_built, program.amx = self._compiler.compiled, self._amx
        return program

    def close(self) -> None:
        self._compiler.close()

    def _reserve(self, size: int) -> Array:
        # Weights follow one another in large blocks, so that even small ones lie on huge pages.
        if size > len(self._free):
            self._free = allocate(max(size, 16 * HUGE_PAGE) if size > HUGE_PAGE // 128 else size)
        block, self._free = self._free[:size], self._free[int(round_up(size, ALIGNMENT)) :]
        return block
