import numpy as np
import pytest

import lamella
from lamella import dnn as ours
from tests.support.onnx_graph import Graph
from tests.support.opencv import buffer_of, on_both, picture, refusal

FRAME = picture(45, 70)


@on_both(1e-4)
def test_classification(dnn, cnn, tmp_path):
    (tmp_path / "cnn.onnx").write_bytes(cnn.plain)
    model = dnn.ClassificationModel(str(tmp_path / "cnn.onnx"))
    model.setInputScale(1 / 255)
    seen = [model.classify(FRAME), model.getEnableSoftmaxPostProcessing()]
    model.setInputParams(scale=1 / 60, size=(8, 8), mean=(120, 110, 100), swapRB=True, crop=True)
    seen += [model.predict(FRAME), model.setEnableSoftmaxPostProcessing(True).classify(FRAME)]
    model = dnn.Model(dnn.readNetFromONNX(cnn.forked))
    model.setInputSize(8, 8).setInputSize((8, 8)).setInputMean(100).setInputScale(
        (0.01, 0.02, 0.03)
    )
    model.setInputCrop(False).setInputSwapRB(True).enableWinograd(False)
    model.setPreferableBackend(dnn.DNN_BACKEND_OPENCV).setPreferableTarget(dnn.DNN_TARGET_CPU)
    return [*seen, model.predict(FRAME), model.setOutputNames(["fc.0"]).predict(FRAME)]


@on_both(1e-4)
def test_segmentation_and_keypoints(dnn):
    g = Graph()
    maps = g.Conv(g.input(1, 3, 12, 16), g.weights(6, 3, 3, 3), kernel_shape=[3, 3])
    heat, points = buffer_of(g, maps), buffer_of(g, maps.reshape(1, -1, 2))
    kinds = [
        (dnn.SegmentationModel, heat),
        (dnn.KeypointsModel, heat),
        (dnn.KeypointsModel, points),
    ]
    models = [kind(dnn.readNetFromONNX(model)) for kind, model in kinds]
    for model in models:
        model.setInputScale(0.01)
    return [
        models[0].segment(FRAME),
        [models[1].estimate(FRAME, threshold) for threshold in (-99, 3, 99)],
        models[2].estimate(FRAME),
    ]


@on_both(1e-4)
def test_ssd(dnn, ssd):
    model = dnn.DetectionModel(*ssd)
    model.setInputScale(1 / 127).setInputMean((127, 127, 127))
    found = model.detect(FRAME, confThreshold=0.3)
    assert len(found[0]) > 3
    return found, model.detect(FRAME, 1.5)


@on_both(1e-4)
def test_yolo(dnn, yolo):
    model = dnn.DetectionModel(dnn.readNet(*yolo))
    model.setInputParams(1 / 255, (32, 64))
    seen = [model.detect(FRAME, 0.3), model.detect(FRAME, 0.3, 0.4), model.getNmsAcrossClasses()]
    assert len(seen[0][0]) > len(seen[1][0]) > 2
    return [*seen, model.setNmsAcrossClasses(True).detect(FRAME, 0.25, nmsThreshold=0.3)]


@on_both()
def test_what_is_refused(dnn, cnn):
    return [
        refusal(dnn, dnn.DetectionModel(dnn.readNetFromONNX(cnn.plain)).detect, FRAME),
        refusal(dnn, dnn.ClassificationModel(dnn.readNetFromONNX(cnn.forked)).classify, FRAME),
    ]


def test_an_open_size_must_be_set_and_then_stays():
    g = Graph()
    model = ours.Model(ours.readNetFromONNX(g.model(g.Relu(g.input(1, 3, ("h", 4), ("w", 4))))))
    with pytest.raises(lamella.InputError, match="call setInputSize"):
        model.predict(FRAME)
    model.setInputSize(width=70, height=45).setInputParams(scale=2)
    np.testing.assert_array_equal(model.predict(FRAME)[0][0], FRAME.transpose(2, 0, 1) * 2.0)
