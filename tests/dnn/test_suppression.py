import numpy as np
import pytest

import lamella.dnn
from tests.support.opencv import on_both, refusal


def crowd(seed, count=150):
    """Whole-numbered boxes and scores with ties, so that values fall on the thresholds."""
    random = np.random.default_rng(seed)
    boxes = np.hstack([random.integers(0, 30, (count, 2)), random.integers(1, 20, (count, 2))])
    return boxes.tolist(), (random.integers(0, 50, count) / 50).tolist()


@pytest.mark.parametrize("seed", range(3))
@on_both()
def test_upright_boxes(dnn, seed):
    boxes, scores = crowd(seed)
    classes = [index % 3 for index in range(len(boxes))]
    return [
        *(dnn.NMSBoxes(boxes, scores, 0.3, overlap) for overlap in (0, 0.2, 0.25, 0.4, 0.5, 1)),
        dnn.NMSBoxes(np.array(boxes) / 7, np.float32(scores), 0.1, 0.45),
        dnn.NMSBoxes(boxes, scores, score_threshold=0.1, nms_threshold=0.9, eta=0.97),
        dnn.NMSBoxes(boxes, scores, 0.1, 0.3, top_k=20),
        dnn.NMSBoxes(boxes, scores, 1, 0.3),
        dnn.NMSBoxes([], [], 0.5, 0.3),
        dnn.NMSBoxes([[0, 0, 5, 5], [1, 1, 0, 0], [9, 9, 0, 0]], [0.9, 0.8, 0.7], 0, 0.5),
        dnn.NMSBoxesBatched(boxes, scores, classes, 0.3, 0.4),
        dnn.NMSBoxesBatched(boxes, scores, classes, 0.3, 0.8, 0.9, 60),
    ]


@pytest.mark.parametrize("seed", range(3))
@on_both()
def test_rotated_boxes(dnn, seed):
    random = np.random.default_rng(seed)
    rows = random.uniform((0, 0, 2, 2, -180), (60, 60, 30, 12, 180), (80, 5)).tolist()
    boxes = [((x, y), (width, height), angle) for x, y, width, height, angle in rows]
    boxes += [((100, 100), (10, 10), 0), ((100, 100), (2, 2), 30), boxes[0]]
    scores = [*random.uniform(0, 1, 80).tolist(), 0.9, 0.8, 0.5]
    return [dnn.NMSBoxesRotated(boxes, scores, 0.1, overlap) for overlap in (0.05, 0.3, 0.6)]


@on_both(1e-5)
def test_soft_suppression(dnn):
    boxes, scores = crowd(0, 60)
    return [
        dnn.softNMSBoxes(boxes, scores, 0.2, 0.3),
        dnn.softNMSBoxes(boxes, scores, 0.2, 0.3, top_k=5, sigma=0.1),
        dnn.softNMSBoxes(boxes, scores, 0.2, 0.3, method=dnn.SOFT_NMSMETHOD_SOFTNMS_LINEAR),
        dnn.softNMSBoxes(boxes, scores, 2, 0.3),
    ]


@on_both()
def test_what_is_refused(dnn):
    boxes, scores = crowd(0, 3)
    return [
        refusal(dnn, dnn.NMSBoxes, boxes, scores[:2], 0.1, 0.5),
        refusal(dnn, dnn.NMSBoxes, boxes, scores, -1, 0.5),
        refusal(dnn, dnn.NMSBoxes, boxes, scores, 0.1, 0.5, 0),
        refusal(dnn, dnn.NMSBoxesBatched, boxes, scores, [1], 0.1, 0.5),
    ]


@pytest.mark.parametrize("name", ["sigma", "top_k"])
def test_soft_suppression_names_a_setting_that_is_no_number(name):
    with pytest.raises(lamella.dnn.error, match=f"{name} must be a number"):
        lamella.dnn.softNMSBoxes(*crowd(0, 3), 0.1, 0.5, **{name: "1"})
