"""An SSD's list of detections, around ONNX's NonMaxSuppression. Every other size is fixed."""

import numpy as np

from lamella import layers
from lamella.formats.onnx.writing.draft import Draft, writes
from lamella.formats.onnx.writing.values import Value

_NOTHING = np.float32(np.finfo(np.float32).min)  # The score of a box that is not kept.


@writes(layers.BestDetections)
def best_detections(draft: Draft, layer: layers.BestDetections, *inputs: Value) -> Value:
    corners, scores = (draft.cast(x, np.float32) for x in inputs)
    images, count, classes = (draft.size(scores, axis) for axis in range(3))
    if layer.background is not None:
        is_background = draft.add("Equal", draft.count_to(classes), layer.background)
        scores = draft.add("Where", is_background, _NOTHING, scores)
    if layer.candidates_per_class is not None:
        count = draft.add("Min", count, [layer.candidates_per_class])
    corners = draft.add("Expand", corners, draft.join([1, 1], classes, [1]))
    scores, corners = (
        draft.add("Transpose", x, perm=[0, 2, 1, 3][:rank])
        for x, rank in ((scores, 3), (corners, 4))
    )
    scores, places = draft.add_many("TopK", 2, scores, count)
    corners = draft.add("GatherND", corners, draft.add("Unsqueeze", places, [-1]), batch_dims=2)
    scores = draft.add("Reshape", _suppress(draft, layer, corners, scores, count), [0, -1])

    candidates = draft.add("Mul", classes, count)
    most = candidates if layer.max_detections is None else draft.value([layer.max_detections])
    scores, places = draft.add_many("TopK", 2, scores, draft.add("Min", most, candidates))
    places, scores = (draft.add("Unsqueeze", x, [-1]) for x in (places, scores))
    corners = draft.add("GatherND", draft.add("Reshape", corners, [0, -1, 4]), places, batch_dims=1)
    image = draft.add(
        "Expand", draft.reshape(draft.count_to(images), (-1, 1, 1)), draft.add("Shape", places)
    )
    numbers = (draft.cast(x, np.float32) for x in (image, draft.add("Div", places, count)))
    rows = draft.reshape(draft.add("Concat", *numbers, scores, corners, axis=-1), (-1, 7))
    filled = draft.reshape(draft.add("Greater", scores, _NOTHING), (-1,))
    rows = draft.add("Compress", rows, filled, axis=0)
    unused = draft.add("Sub", draft.add("Mul", images, most), draft.size(rows, 0))
    rows = draft.add("Pad", rows, draft.join([0, 0], unused, [0]))
    return draft.narrow(draft.reshape(rows, (-1, 7)), inputs[0])


def _suppress(
    draft: Draft, layer: layers.BestDetections, corners: Value, scores: Value, count: Value
) -> Value:
    """The scores of the boxes that are kept. Each class counts as an image, for its own corners."""
    if layer.inclusive:
        corners = draft.add("Add", corners, np.array([0, 0, 1, 1], np.float32))
    boxes = draft.add("Reshape", corners, draft.join([-1], count, [4]))
    table = draft.add("Reshape", scores, draft.join([-1, 1], count))
    thresholds = np.float32(layer.iou_threshold), np.float32(layer.score_threshold)
    kept = draft.add("NonMaxSuppression", boxes, table, count, *thresholds)
    nothing = draft.add("Expand", _NOTHING, draft.add("Shape", table))
    sparse = draft.add("ScatterND", nothing, kept, draft.add("GatherND", table, kept))
    return draft.shaped_like(sparse, scores)
