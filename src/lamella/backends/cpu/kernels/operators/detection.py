"""NonMaxSuppression, and the detectors' last layers that are built on it.

Those last layers keep an image's best boxes of all classes. So they rank all classes together, and
stop when their output is full: most candidates are then never sorted, decoded or compared.
"""

import math
from collections.abc import Iterator, Sequence
from functools import partial
from typing import NamedTuple

from lamella import formula as f
from lamella import layers
from lamella.backends.cpu.builder import CpuBuilder
from lamella.backends.cpu.codegen import maths, maths64
from lamella.backends.cpu.codegen.function import Variable, dot, unravel
from lamella.backends.cpu.codegen.pointers import Pointer
from lamella.backends.cpu.codegen.values import BOOL, F64, I32, I64, Int, Value, larger
from lamella.backends.cpu.kernel import Failure, Kernel
from lamella.backends.cpu.kernels.formula import arranged, assign, contiguous, fill
from lamella.backends.cpu.kernels.registry import kernel_for
from lamella.backends.cpu.kernels.sorting import MOST_ITEMS
from lamella.backends.cpu.kernels.suppression import strips
from lamella.backends.cpu.kernels.suppression.candidates import Candidates
from lamella.backends.cpu.kernels.suppression.survivors import Survivors
from lamella.backends.cpu.partition import ParallelAxis
from lamella.backends.generating.accesses import axes_of
from lamella.backends.generating.views import BoundedView, View
from lamella.formula.expression import Reduction
from lamella.graph import DType, Layer
from lamella.layers.rules import working_type
from lamella.sizes import Size, hint, maximum, minimum, product, same

_CYCLES_PER_SCORE = 8  # From a quarter, if few pass the threshold, to hundreds if all are kept.
_CYCLES_PER_BOX = 200  # To rank a candidate, and to compare it with those that were kept.


def _fits(layer: Layer) -> bool:
    """Whether an image's scores can be sorted."""
    return hint(product(layer.sources[1].described.shape[1:])) < MOST_ITEMS // 2


def _at(code: Kernel, view: View, *place: Int) -> Pointer:
    return code.pointer(view) + dot(place, code.sizes(view.strides[: len(place)]))


def _row(code: Kernel, view: View, *place: Int) -> list[Value]:
    """The four numbers of a box."""
    return [_at(code, view, *place, n).load() for n in range(4)]


def _dense(builder: CpuBuilder, scores: View) -> View:
    return scores if scores.is_dense((1, 2)) else arranged(builder, scores, range(3))


class _Given(NamedTuple):
    """NonMaxSuppression's inputs. A *unit* is one class of one image."""

    centred: bool
    boxes: View
    scores: View
    cap: View
    threshold: View
    least: Sequence[View]
    room: Size  # For the boxes that a unit keeps.

    @property
    def dtype(self) -> DType:
        return working_type(self.scores.dtype)

    def limits(self, code: Kernel) -> tuple[Value, Value]:
        """The most boxes to keep, and the highest overlap."""
        most = code.pointer(self.cap).load().cast(I64)
        most = most.intrinsic("smax", 0) if self.cap.dtype.kind == "i" else most
        overlap = code.pointer(self.threshold).load().cast(self.dtype)
        return most.intrinsic("umin", code.size(self.room)), overlap

    def place(self, code: Kernel, unit: Int) -> list[Int]:
        return unravel(unit, code.sizes([maximum(n, 1) for n in self.scores.shape[:2]]))

    def collect(self, code: Kernel, candidates: Candidates, place: Sequence[Int]) -> None:
        floors = [code.pointer(view).load().cast(self.dtype) for view in self.least]
        candidates.collect(
            _at(code, self.scores, *place),
            code.size(self.scores.shape[2]),
            lambda x: x > floors[0] if floors else code.constant(True, BOOL, x.width),
        )

    def corners(self, code: Kernel, image: Int, box: Value) -> list[Value]:
        row = _row(code, self.boxes, image, box)
        ends = [(row[n], row[2 + n]) for n in range(2)]
        ends = [(a - b * 0.5, a + b * 0.5) for a, b in ends] if self.centred else ends
        return [(a < b).select(*(a, b)[::order]) for order in (1, -1) for a, b in ends]


@kernel_for(layers.NonMaxSuppression, _fits)
def suppress(
    builder: CpuBuilder, layer: layers.NonMaxSuppression, inputs: Sequence[View]
) -> list[View]:
    boxes, scores, most, overlap, *least = inputs
    images, classes, count = scores.shape
    constant = most.constant()
    cap = min(max(int(constant[1].item()), 0), MOST_ITEMS) if constant else MOST_ITEMS
    room = minimum(count, cap) if constant else count
    kept, counts = View.dense((images, classes, room), I32), View.dense((images, classes), I64)
    rows = BoundedView.up_to((images * classes * room, 3), I64)
    given = _Given(
        bool(layer.centered), boxes, contiguous(builder, scores), most, overlap, least, room
    )
    verdicts = strips.verdicts_for(images * classes, count, room)
    if shared := cap >= 2 * strips.LEAST_BOXES and not same(verdicts.shape[1], 0):
        builder.write("suppression_strips", None, _judge_strips, given, verdicts)
    builder.write("suppression", None, _suppress, given, verdicts if shared else None, kept, counts)
    builder.write("suppression_rows", None, _list, overlap, kept, counts, rows.room, rows.extents)
    return [rows]


def _judge_strips(code: Kernel, given: _Given, verdicts: View) -> None:
    """Give no verdicts where sharing would not pay, such as where the search ends early."""
    count, (_, parts, words) = given.scores.shape[2], code.sizes(verdicts.shape)
    units, (start, stop) = code.parallel(
        count * _CYCLES_PER_BOX // maximum(verdicts.shape[1], 1),
        ParallelAxis(verdicts.shape[0], fetch_cycles=count * _CYCLES_PER_BOX // 4),
        ParallelAxis(verdicts.shape[1]),
    )
    candidates, (most, overlap) = Candidates(code, count, given.dtype), given.limits(code)
    for unit in code.range(*units):
        place, own = given.place(code, unit), _at(code, verdicts, unit, start)
        for at, lanes in code.vectors((stop - start) * words):
            (own + at).store(code.integer(0), lanes)
        for _ in code.when((most >= 2 * strips.LEAST_BOXES) & (stop - start < parts)):
            given.collect(code, candidates, place)
            found = candidates.count
            for _ in code.when((found >= 2 * strips.LEAST_BOXES) & (2 * most >= found)):
                corners = partial(given.corners, code, place[0])
                room, strip = (count, given.dtype), ((start, stop), parts)
                strips.judge_strip(code, candidates, corners, (most, overlap), room, strip, own)


def _suppress(code: Kernel, given: _Given, verdicts: View | None, kept: View, counts: View) -> None:
    images, classes, count = given.scores.shape
    candidates, (most, overlap) = Candidates(code, count, given.dtype), given.limits(code)
    survivors, words = Survivors(code, given.room, given.dtype), code.scratch(count // 32 + 2, I64)
    for unit in code.range(*code.units(images * classes, count * _CYCLES_PER_SCORE)):
        place, found = given.place(code, unit), code.variable(0)
        given.collect(code, candidates, place)
        judged = strips.merge_verdicts(code, verdicts, unit, words) if verdicts else False
        for _ in code.when(judged):
            candidates.keep(lambda box: ~strips.has_verdict(words, box, strips.Verdict.SUPPRESSED))
        survivors.begin(overlap)
        for box, leave in candidates.best_first(most):
            leave.unless(found.value < most)
            stays = Variable(code.constant(False, BOOL))
            for _ in code.when(judged):
                stays.value = strips.has_verdict(words, box, strips.Verdict.KEPT)
            for _ in code.when(~stays.value):
                for _ in survivors.admit(given.corners(code, place[0], box), overlap):
                    stays.value = True
            for _ in code.when(stays.value):
                _at(code, kept, *place, found.value).store(box)
                found.value += 1
        _at(code, counts, *place).store(found.value)


def _list(
    code: Kernel, threshold: View, kept: View, counts: View, rows: View, extents: View
) -> None:
    overlap = code.pointer(threshold).load().cast(F64)
    for _ in code.when(~((overlap >= 0) & (overlap <= 1))):
        code.fail(overlap.bits(I64), 0, Failure.OVERLAP)
    filled = code.variable(0)
    for place, box in _all_kept(code, kept, counts):
        for column, value in enumerate((*place, box)):
            (code.pointer(rows) + (filled.value * 3 + column)).store(code.integer(value))
        filled.value += 1
    code.pointer(extents).store(code.vector([filled.value, code.integer(3)], 2))


def _all_kept(code: Kernel, kept: View, counts: View) -> Iterator[tuple[Sequence[Int], Value]]:
    """Loop over the first `counts` numbers of each row of `kept`. Yield the row and the number."""
    for _, place in code.grid(code.sizes(counts.shape)):
        for number in code.range(_at(code, counts, *place).load()):
            yield place, _at(code, kept, *place, number).load().cast(I64)


class _Choice(NamedTuple):
    """BestDetections' settings."""

    per_class: int | None
    least: float
    overlap: float
    background: int | None
    inclusive: bool
    eta: float


@kernel_for(layers.BestDetections, _fits)
def best_detections(
    builder: CpuBuilder, layer: layers.BestDetections, inputs: Sequence[View]
) -> list[View]:
    corners, scores = inputs[0], _dense(builder, inputs[1])
    images, boxes, classes = scores.shape
    room = minimum(layer.rows(boxes, classes), boxes * classes)
    kept, counts = View.dense((images, room), I32), View.dense((images,), I64)
    choice = _Choice(
        layer.candidates_per_class and min(int(layer.candidates_per_class), MOST_ITEMS),
        float(layer.score_threshold),
        float(layer.iou_threshold),
        layer.background if 0 <= (layer.background or 0) < MOST_ITEMS else None,
        bool(layer.inclusive),
        float(layer.eta),
    )
    corners = corners.broadcast((images, boxes, classes, 4))
    rows = View.dense(layer.outputs[0].described.shape, scores.dtype)
    builder.write("best_detections", None, _choose, choice, corners, scores, kept, counts)
    fill(builder, rows, 0)
    builder.write("detection_rows", None, _describe, corners, scores, kept, counts, rows)
    return [rows]


def _choose(
    code: Kernel, choice: _Choice, corners: View, scores: View, kept: View, counts: View
) -> None:
    images, boxes, classes = scores.shape
    most, columns = code.size(kept.shape[1]), code.integer(code.size(maximum(classes, 1)))
    dtype = working_type(scores.dtype)
    candidates = Candidates(code, boxes * classes, dtype)
    survivors = Survivors(code, kept.shape[1], dtype, labelled=True)
    tried, overlaps = code.scratch(classes, I64), code.scratch(classes, F64)
    adapts = choice.eta < 1 and choice.overlap > 0.5

    def is_foreground(places: Value) -> Value:
        return (places % columns.cast(I32)).differs(choice.background or 0)

    for image in code.range(*code.units(images, boxes * classes * _CYCLES_PER_SCORE)):
        for label in code.range(code.size(classes)):
            (tried + label).store(code.integer(0))
            (overlaps + label).store(code.constant(choice.overlap, F64))
        candidates.collect(
            _at(code, scores, image),
            code.size(boxes * classes),
            lambda x: x > choice.least,
            None if choice.background is None else is_foreground,
        )
        survivors.begin(code.constant(choice.eta / 2 if adapts else choice.overlap, dtype))
        for place, leave in candidates.best_first(most):
            leave.unless(survivors.count < most)
            box, label = place // columns, place % columns
            earlier, overlap = (tried + label).load(), (overlaps + label).load()
            (tried + label).store(earlier + 1)
            for _ in code.when(choice.per_class is None or earlier < choice.per_class):
                row = _row(code, corners, image, box, label)
                row[2:] = [x + 1 for x in row[2:]] if choice.inclusive else row[2:]
                for number in survivors.admit(row, overlap.cast(dtype), label):
                    _at(code, kept, image, number).store(place)
                    (overlaps + label).store((overlap > 0.5).select(overlap * choice.eta, overlap))
        _at(code, counts, image).store(survivors.count)


def _describe(
    code: Kernel, corners: View, scores: View, kept: View, counts: View, rows: View
) -> None:
    filled = code.variable(0)
    for (image,), place in _all_kept(code, kept, counts):
        where = image, *unravel(place, code.sizes([maximum(n, 1) for n in scores.shape[1:]]))
        row = image, where[2], _at(code, scores, *where).load(), *_row(code, corners, *where)
        for column, value in enumerate(row):
            _at(code, rows, filled.value, column).store(code.integer(value))
        filled.value += 1


class _PostProcess(NamedTuple):
    """DetectionPostProcess's settings."""

    most: int
    least: float
    overlap: float
    scales: Sequence[float]
    classes: int
    rows_per_box: int
    per_class: int | None  # None for the fast kind of suppression.


@kernel_for(layers.DetectionPostProcess, _fits)
def post_process(
    builder: CpuBuilder, layer: layers.DetectionPostProcess, inputs: Sequence[View]
) -> list[View]:
    encodings, scores, anchors = inputs
    columns = int(scores.shape[2])
    settings = _PostProcess(
        int(layer.max_detections),
        float(layer.score_threshold),
        float(layer.iou_threshold),
        tuple(map(float, layer.scales)),
        int(layer.classes(columns)),
        1 if layer.regular else int(layer.classes_per_detection),
        min(int(layer.detections_per_class), MOST_ITEMS) if layer.regular else None,
    )
    named = scores.sliced(2, columns - settings.classes, settings.classes)
    if layer.regular:
        ranked = _dense(builder, named.permuted((0, 2, 1)))
    else:
        dtype = working_type(scores.dtype)
        ranked, (*place, label) = View.dense(scores.shape[:2], dtype), axes_of(named.shape)
        best = Reduction(dtype, "maximum", (label,), f.cast(named.tensor[[*place, label]], dtype))
        assign(builder, "reduction", ranked, place, best)
    outputs = [View.dense(slot.described.shape, scores.dtype) for slot in layer.outputs]
    given = encodings, anchors, named, ranked
    builder.write("post_process", None, _post_process, settings, *given, outputs)
    return outputs


def _post_process(
    code: Kernel,
    settings: _PostProcess,
    encodings: View,
    anchors: View,
    scores: View,
    ranked: View,
    outputs: Sequence[View],
) -> None:
    """`ranked` has the scores class by class, or for the fast kind each box's best."""
    regular, classes, count = (
        settings.per_class is not None,
        settings.classes,
        product(ranked.shape[1:]),
    )
    boxes = code.integer(code.size(maximum(scores.shape[1], 1)))
    dtype = working_type(scores.dtype)
    candidates = Candidates(code, count, dtype)
    survivors = Survivors(code, minimum(settings.most, count), dtype, labelled=regular)
    found, overlap = code.scratch(classes, I64), code.constant(settings.overlap, dtype)
    corners_out, classes_out, scores_out, count_out = outputs

    for image in code.range(*code.units(scores.shape[0], count * _CYCLES_PER_SCORE)):
        for view in outputs[:3]:
            for at, lanes in code.vectors(code.size(product(view.shape[1:]))):
                (_at(code, view, image) + at).store(code.constant(0, dtype), lanes)
        for label in code.range(classes):
            (found + label).store(code.integer(0))
        candidates.collect(
            _at(code, ranked, image), code.size(count), lambda x: x >= settings.least
        )
        survivors.begin(overlap)
        for place, leave in candidates.best_first(settings.most):
            leave.unless(survivors.count < settings.most)
            label, box = place // boxes, place % boxes
            earlier = (found + label).load()
            for _ in code.when(settings.per_class is None or earlier < settings.per_class):
                encoded = _row(code, encodings, image, box)
                corners = _decoded(encoded, _row(code, anchors, box), settings.scales)
                for number in survivors.admit(corners, overlap, label if regular else None):
                    (found + label).store(earlier + 1)
                    ranks = min(settings.rows_per_box, classes)
                    best = _best_classes(code, scores, (image, box), ranks)
                    for rank, chosen in [(0, label)] if regular else best:
                        row = image, number * settings.rows_per_box + rank
                        _at(code, corners_out, *row).store(code.vector(corners, 4))
                        _at(code, classes_out, *row).store(chosen)
                        score = _at(code, scores, image, box, chosen).load()
                        _at(code, scores_out, *row).store(score)
        _at(code, count_out, image).store(survivors.count)


def _decoded(
    encoded: Sequence[Value], anchor: Sequence[Value], scales: Sequence[float]
) -> list[Value]:
    moves = [x / scale for x, scale in zip(encoded, scales, strict=True)]
    centres = [moves[n] * anchor[2 + n] + anchor[n] for n in range(2)]
    exp = maths64.exp if moves[0].dtype == F64 else maths.exp
    halves = [exp(moves[n]) * anchor[n] * 0.5 for n in (2, 3)]
    return [x + sign * half for sign in (-1, 1) for x, half in zip(centres, halves, strict=True)]


def _best_classes(
    code: Kernel, scores: View, box: Sequence[Int], count: int
) -> Iterator[tuple[Int, Value]]:
    """Loop over a box's best classes, each the best of those that rank below the one before."""
    last, last_score = (
        code.variable(-1),
        Variable(code.constant(math.inf, working_type(scores.dtype))),
    )
    for rank in code.range(count):
        best, best_score = code.variable(-1), Variable(last_score.value)
        for label in code.range(code.size(scores.shape[2])):
            score = _at(code, scores, *box, label).load()
            tied = score.equals(last_score.value) & (last.value < label)
            better = (best.value < 0) | (score > best_score.value)
            takes = ((score < last_score.value) | tied) & better
            best.value = takes.select(code.integer(label), best.value)
            best_score.value = takes.select(score, best_score.value)
        last.value, last_score.value = larger(best.value, 0), best_score.value
        yield rank, last.value
