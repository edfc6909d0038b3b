"""Measuring the processor's peak rate of float32 arithmetic, as a yardstick for kernels."""

import time

from lamella.backends import Settings
from lamella.backends.cpu.codegen.assembler import Assembler
from lamella.backends.cpu.codegen.function import Variable
from lamella.backends.cpu.codegen.values import F32
from lamella.backends.cpu.program import CpuProgram
from lamella.backends.cpu.schedule import Kernel, Schedule
from lamella.backends.cpu.target import host_target

_CHAINS, _TURNS, _TASKS = 12, 100_000, 32


def measure_peak(threads: int) -> float:
    """The best rate, in operations a second, of multiply-adds that never leave the registers."""
    with Assembler() as assembler:
        schedule = Schedule(host_target(), Settings(threads), assembler)
        with schedule.kernel("peak") as k:
            _keep_busy(k, threads)
        program = CpuProgram(schedule, [], [], lambda *progress: None).bind(())
    seconds = []
    for _ in range(20):
        start = time.perf_counter()
        program.run([], None)
        seconds.append(time.perf_counter() - start)
    return 2 * schedule.target.lanes * _CHAINS * _TURNS * _TASKS * threads / min(seconds)


def _keep_busy(k: Kernel, threads: int) -> None:
    k.tasks, lanes = _TASKS * threads, k.target.lanes
    factor = (k.task.cast(F32) * 1e-6).spread(lanes)
    chains = [Variable(factor + chain) for chain in range(_CHAINS)]
    for _ in k.range(_TURNS):
        for chain in chains:
            chain.value = chain.value.fma(factor, factor)
    k.scratch(lanes).store(sum((chain.value for chain in chains), factor))
