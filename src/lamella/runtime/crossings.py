"""The steps at which tensors pass from one back end to another."""

import time
from collections.abc import Callable, Sequence
from typing import Any

from lamella.backends import Backend, BoundProgram, Memory, Program, Step, StepTime

_KERNELS = {Memory.SHARED: "import", Memory.DEVICE: "copy"}


def with_crossings(program: Program, backend: Backend, *, receives: bool, sends: bool) -> Program:
    """The program, with a step at each end where it meets another back end."""
    if backend.memory == Memory.HOST or not (receives or sends):
        return program
    step = Step(backend.name, _KERNELS[backend.memory], ())
    return _Crossing(program, [step] * receives, [step] * sends)


class _Crossing(Program):
    def __init__(self, inner: Program, before: list[Step], after: list[Step]) -> None:
        self.inner, self.before, self.after = inner, before, after

    @property
    def steps(self) -> Sequence[Step]:
        return [*self.before, *self.inner.steps, *self.after]

    def bind(self, variables: Sequence[int]) -> BoundProgram:
        return _BoundCrossing(self, self.inner.bind(variables))


class _BoundCrossing(BoundProgram):
    """A back end moves its own tensors, so the crossings share the time that its steps leave."""

    def __init__(self, crossing: _Crossing, inner: BoundProgram) -> None:
        self.before, self.after, self.inner = crossing.before, crossing.after, inner
        self.activation_bytes = inner.activation_bytes

    def run(self, inputs: Sequence[Any], times: list[StepTime] | None) -> list[Any]:
        return self._run(self.inner.run, inputs, times)

    def run_on_device(self, inputs: Sequence[Any], times: list[StepTime] | None) -> list[Any]:
        return self._run(self.inner.run_on_device, inputs, times)

    def _run(
        self, run: Callable[..., list[Any]], inputs: Sequence[Any], times: list[StepTime] | None
    ) -> list[Any]:
        if times is None:
            return run(inputs, None)
        own: list[StepTime] = []
        start = time.perf_counter()
        outputs = run(inputs, own)
        rest = max(time.perf_counter() - start - sum(entry.seconds for entry in own), 0)
        share = rest / (len(self.before) + len(self.after))
        times += [StepTime(step, share, 0) for step in self.before] + own
        times += [StepTime(step, share, 0) for step in self.after]
        return outputs
