"""Speed-up with more cores: measured up to the cores at hand, and simulated past them.

The simulation cuts each step as that many threads would, times every task on one core, and replays
the pool's dealing and stealing on those times. Each shared step also pays for a barrier, whose cost
is measured on the cores at hand and taken to grow with the logarithm of the threads. It knows
nothing of memory bandwidth, of traffic between caches, or of clock rates.
"""

import ctypes
import heapq
import math
import statistics
import sys
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from functools import partial
from typing import Any, NamedTuple
from unittest import mock

import numpy as np

import lamella
from benchmarks.arguments import build_missing, make_parser
from benchmarks.cases import CASES
from lamella.backends import Settings
from lamella.backends.cpu import program
from lamella.backends.cpu.builder import CpuBuilder
from lamella.backends.cpu.codegen import machine
from lamella.backends.cpu.codegen.compiler import compile_all
from lamella.backends.cpu.codegen.function import Function, Variable
from lamella.backends.cpu.codegen.pointers import Pointer
from lamella.backends.cpu.codegen.values import ADDRESS, I64
from lamella.backends.cpu.partition import LEAST_CYCLES, ParallelAxis
from lamella.backends.cpu.program import BoundCpuProgram
from lamella.backends.cpu.table import Entry, run_task
from lamella.backends.cpu.target import host_target
from lamella.host import usable_cores
from lamella.runtime.native.runner import NativeRunner

COUNTS = (2, 4, 8, 16, 32)
_ROUNDS, _SHORT_STEPS, _SECONDS = 9, 100, 0.25


class TimedStep(NamedTuple):
    threads: int
    tasks: Sequence[float]  # The seconds of each.


def step_seconds(step: TimedStep, barrier: float) -> float:
    """Each thread takes its own range from the front, and then its neighbours' from the back."""
    threads, tasks = step
    if threads <= 1:
        return sum(tasks)
    ends = [len(tasks) * thread // threads for thread in range(threads + 1)]
    ranges = [deque(tasks[ends[thread] : ends[thread + 1]]) for thread in range(threads)]
    clocks = [(0.0, thread) for thread in range(threads)]
    for _ in tasks:
        now, me = clocks[0]
        source = next(filter(None, ranges[me:] + ranges[:me]))
        seconds = source.popleft() if source is ranges[me] else source.pop()
        heapq.heapreplace(clocks, (now + seconds, me))
    return max(clocks)[0] + barrier * math.log2(threads)


def barrier_seconds(cores: int) -> float:
    """What sharing out adds to a step of one short task a core, for each doubling of the cores."""

    def seconds(threads: int) -> float:
        with closing(CpuBuilder(host_target(), Settings(threads))) as builder:
            for _ in range(_SHORT_STEPS):
                with builder.kernel("short") as code:
                    code.parallel(LEAST_CYCLES, ParallelAxis(threads, 1))
                    x = Variable(code.scratch(1).load())
                    for _ in code.range(LEAST_CYCLES // 4):
                        x.value = x.value.fma(0.5, 1)
                    code.scratch(1).store(x.value)
            bound = builder.finish(builder.plan_memory([], []), lambda *_: None).bind(())
        return _usual_seconds(partial(bound.run, [], None)) / _SHORT_STEPS

    added = statistics.median(seconds(cores) - seconds(1) for _ in range(5))
    return max(added, 0) / math.log2(cores)


@contextmanager
def _walking(walk: Callable[..., int]) -> Iterator[None]:
    """Put this in place of the native walk. Repeats and the virtual machine would go around it."""
    none = program._NO_REPEAT
    never = property(lambda _: none, lambda workspace, _: vars(workspace).update(repeat=none))
    with (
        mock.patch.object(program._Workspace, "repeat", never, create=True),
        mock.patch.object(BoundCpuProgram, "walk", walk),
        mock.patch.object(NativeRunner, "run", return_value=None),
    ):
        yield


class TaskTimer:
    """Runs an engine's tasks one by one on this thread."""

    def __init__(self) -> None:
        code = Function(host_target(), (ADDRESS, ADDRESS, I64))
        addresses, entry, task = code.parameters
        for _ in code.when(task >= 0):
            run_task(code, Pointer(addresses, ADDRESS), Pointer(entry, I64), task, 0)
        self._loaded = machine.load(*compile_all(code))
        parameters = ctypes.c_void_p, ctypes.c_void_p, ctypes.c_int64
        self._call = ctypes.CFUNCTYPE(None, *parameters)(self._loaded.address)
        self._overhead = min(self._time(0, 0, -1) for _ in range(1000))

    def steps(self, run: Callable[[], object]) -> list[TimedStep]:
        steps = []

        def walk(bound: BoundCpuProgram, addresses: int, status: Any, first: int, stop: int) -> int:
            for start in bound.program.starts[first:stop]:
                entry, address = bound.table[start:], bound.table[start:].ctypes.data
                tasks = [self._time(addresses, address, n) for n in range(entry[Entry.TASKS])]
                steps.append(TimedStep(entry[Entry.THREADS], np.subtract(tasks, self._overhead)))
            return stop

        with _walking(walk):
            run()
        return steps

    def _time(self, addresses: int, entry: int, task: int) -> float:
        began = time.perf_counter()
        self._call(addresses, entry, task)
        return time.perf_counter() - began


def simulated_steps(
    runs: dict[int, Callable[[], object]], barrier: float
) -> dict[int, list[float]]:
    """For each number of threads: the seconds of each step, and last those spent in Python."""
    timer, rounds = TaskTimer(), {count: [] for count in runs}
    for _ in range(_ROUNDS):
        for count, run in runs.items():
            run_steps = [timer.steps(run) for _ in range(2)]  # The first warms the caches.
            rounds[count].append(run_steps[-1])
    seconds = {}
    for count, results in rounds.items():
        with _walking(lambda *arguments: arguments[-1]):
            in_python = _usual_seconds(runs[count])
        usual = (
            TimedStep(same[0].threads, np.median([step.tasks for step in same], 0).tolist())
            for same in zip(*results, strict=True)
        )
        seconds[count] = [*(step_seconds(x, barrier) for x in usual), in_python]
    return seconds


def two_callers(run: Callable[[], object]) -> float:
    """Their throughput over that of one caller."""

    def rate(_: int) -> float:
        began, runs = time.perf_counter(), 0
        while (elapsed := time.perf_counter() - began) < 2 * _SECONDS:
            run()
            runs += 1
        return runs / elapsed

    with ThreadPoolExecutor(2) as callers:
        return statistics.median(sum(callers.map(rate, (0, 1))) / rate(0) for _ in range(_ROUNDS))


def _usual_seconds(run: Callable[[], object]) -> float:
    times, end = [], time.perf_counter() + _SECONDS
    while len(times) < 3 or time.perf_counter() < end:
        began = time.perf_counter()
        run()
        times.append(time.perf_counter() - began)
    return statistics.median(times)


def main() -> int:
    known = {name: case for name, case in CASES.items() if case.group in ("batch 1", "wider")}
    parser = make_parser("benchmarks.scaling", __doc__, known)
    parser.set_defaults(threads=usable_cores())
    options = parser.parse_args()
    cores = min(options.threads, usable_cores())
    if cores < 2:
        parser.error("measuring a barrier needs two cores")
    names = options.names or [name for name, case in known.items() if case.group == "batch 1"]
    build_missing(options.models, (known[name].model for name in names))

    barrier, counts = barrier_seconds(cores), sorted({*COUNTS, cores})
    real, past = [n for n in counts if n <= cores], [n for n in counts if n > cores]
    headings = [*(f"{n}, measured" for n in real), *(f"{n}, simulated" for n in (cores, *past))]
    print(f"Speed-up over one thread. A barrier takes {barrier * 1e6:.2f} us for each doubling.\n")
    print(f"| Case | {' | '.join(headings)} | Two callers over one, measured |")
    print("|---" * (len(headings) + 2) + "|")
    for name in names:
        inputs, path = known[name].workload(1).first_calls[0], options.models / known[name].model
        runs = {n: partial(lamella.compile(path, threads=n).run, inputs) for n in (1, *counts)}
        rounds = [[_usual_seconds(runs[n]) for n in (1, *real)] for _ in range(_ROUNDS)]
        speed_ups = list(np.median([np.divide(one, others) for one, *others in rounds], 0))
        seconds = simulated_steps({n: runs[n] for n in (1, cores, *past)}, barrier)
        speed_ups += [sum(seconds[1]) / sum(seconds[n]) for n in (cores, *past)]
        cells = [*(f"{x:.1f}" for x in speed_ups), f"{two_callers(runs[cores]):.2f}"]
        print(f"| `{name}` | {' | '.join(cells)} |", flush=True)
    return 0


if __name__ == "__main__":
    sys.exit(main())
