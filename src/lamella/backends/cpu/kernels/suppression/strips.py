"""Suppression of one class's boxes by several threads, each of which has a strip of the picture.

Boxes clash only if their cores meet (see `survivors.py`). A task goes through the boxes whose cores
meet its strip, best first. One that clashes with a kept box is suppressed. One whose core leaves
the strip is *in doubt*, and so is one that clashes with a box in doubt. Any other is kept.

No box in doubt clashes with a better one that was kept, so a last pass need only compare those with
each other. The result is that of the greedy algorithm, wherever the strips lie.
"""

from collections.abc import Callable, Sequence
from enum import IntEnum

from lamella.backends.cpu.codegen.function import Variable
from lamella.backends.cpu.codegen.pointers import Pointer
from lamella.backends.cpu.codegen.values import BOOL, F32, I64, Int, Range, Value
from lamella.backends.cpu.kernel import Kernel
from lamella.backends.cpu.kernels.sample_sort import key_range
from lamella.backends.cpu.kernels.sorting import key_of
from lamella.backends.cpu.kernels.suppression.candidates import Candidates
from lamella.backends.cpu.kernels.suppression.survivors import Survivors, with_area
from lamella.backends.generating.views import View
from lamella.graph import DType
from lamella.sizes import Size, ceil_divide, maximum, minimum

LEAST_BOXES = 384  # For each strip.
_MOST_STRIPS = 8  # Of all classes. Narrower ones would leave most boxes in doubt.


class Verdict(IntEnum):
    KEPT = 0
    SUPPRESSED = 1


def verdicts_for(units: Size, boxes: Size, most: Size) -> View:
    """A bit for each box and verdict, as [units, strips, words]. It has no strips, or several."""
    strips = minimum(most // LEAST_BOXES, _MOST_STRIPS // maximum(units, 1))
    return View.dense((units, strips * minimum(strips // 2, 1), 2 * ceil_divide(boxes, 64)), I64)


def has_verdict(words: Pointer, box: Value, verdict: Verdict) -> Value:
    return ((words + (box // 64 * 2 + verdict)).load() >> box % 64 & 1).differs(0)


def merge_verdicts(code: Kernel, verdicts: View, unit: Int, words: Pointer) -> Value:
    """Gather those of a unit's strips. Return whether there are any: if not, `words` is unset."""
    (_, strips, count), found = code.sizes(verdicts.shape), code.variable(0)
    for _ in code.when(strips > 0):
        for word in code.range(count):
            merged = code.variable(0)
            for strip in code.range(unit * strips, (unit + 1) * strips):
                merged.value |= (code.pointer(verdicts) + strip * count + word).load()
            (words + word).store(merged.value)
            found.value |= merged.value
    return found.value.differs(0)


def judge_strip(
    code: Kernel,
    candidates: Candidates,
    corners: Callable[[Value], Sequence[Value]],
    limits: tuple[Value, Value],
    room: tuple[Size, DType],
    strip: tuple[Range, Int],
    words: Pointer,
) -> None:
    """Set bits in `words`. `limits` are the most boxes to keep and the highest overlap.

    The `strip` is the task's range of so many equal shares of the candidates.
    """
    (most, overlap), kept, doubtful = limits, Survivors(code, *room), Survivors(code, *room)
    kept.begin(overlap)
    doubtful.begin(overlap)

    def centre(index: Value) -> Value:
        box = corners(candidates.place(index))
        return key_of(((box[0] + box[2]) * 0.5).cast(F32))

    candidates.keep(lambda place: code.constant(True, BOOL))
    own, crossing = key_range(code, centre, candidates.count, *strip), code.variable(0)

    def lies(box: Sequence[Value]) -> tuple[Value, Value]:
        """Whether a box's core meets the strip, and whether it leaves it."""
        low, high = (key_of(x.cast(F32)) for x in kept.core(box)[::2])
        meets = ~(own.starts_after(high) | own.ends_before(low))
        return meets, own.starts_after(low) | own.ends_before(high)

    def stays(place: Value) -> Value:
        meets, leaves = lies(with_area(corners(place)))
        crossing.value += (meets & leaves).cast(I64)
        return meets

    candidates.keep(stays)
    for _ in code.when(2 * crossing.value < candidates.count):
        for place, leave in candidates.best_first(most):
            leave.unless(kept.count < most)
            box, pair = with_area(corners(place)), words + place // 64 * 2
            word = code.variable(Verdict.SUPPRESSED)
            for _ in code.when(kept.is_clear(box, overlap)):
                is_sure = Variable(~lies(box)[1])
                for _ in code.when(is_sure.value):
                    is_sure.value = doubtful.is_clear(box, overlap)
                for sure in code.branches(is_sure.value):
                    (kept if sure else doubtful).add(box)
                    word.value = Verdict.KEPT if sure else -1
            for _ in code.when(word.value >= 0):
                (pair + word.value).store(
                    (pair + word.value).load() | code.integer(1) << place % 64
                )
