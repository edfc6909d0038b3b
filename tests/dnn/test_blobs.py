import numpy as np
import pytest

import lamella
from tests.support.opencv import OPENCV, on_both, picture, refusal


@on_both()
def test_constants(dnn):
    names = [name for name in vars(OPENCV) if isinstance(getattr(OPENCV, name), int)]
    return [(name, getattr(dnn, name)) for name in names]


@pytest.mark.parametrize("mode", [0, 1, 2])
@on_both()
def test_bytes_are_resized_to_the_same_level(dnn, mode):
    sizes = np.random.default_rng(mode).integers(8, 60, (60, 4)).tolist()
    sizes += [
        [40, 60, 30, 20],
        [20, 30, 60, 40],
        [30, 20, 20, 30],
        [1, 1, 5, 4],
        [480, 641, 300, 300],
    ]
    return [
        dnn.blobFromImageWithParams(
            picture(height, width, (3, 0, 4)[index % 3]),
            dnn.Image2BlobParams((1, 1, 1, 1), size, mode=mode, borderValue=(114, 7.6, 300)),
        )
        for index, (height, width, *size) in enumerate(sizes)
    ]


@pytest.mark.parametrize("crop", [False, True])
@on_both(1e-4)
def test_floats_are_resized_alike(dnn, crop):
    frame = picture(37, 53).astype(np.float32) / 255
    return [dnn.blobFromImage(frame, size=size, crop=crop) for size in [(20, 24), (70, 90)]]


@on_both(1e-6)
def test_means_scales_and_channels(dnn):
    frame = picture(12, 16)
    return [
        dnn.blobFromImage(frame),
        dnn.blobFromImage(frame, 1 / 255, (8, 6), (104, 117, 123), swapRB=True, crop=False),
        dnn.blobFromImage(frame, 0.007843, (8, 8), 127.5),
        dnn.blobFromImage(frame[::2, ::-1], 2, [8, 8], np.array([1.0, 2, 3]), True, True),
        dnn.blobFromImage(frame[..., 0], 2, mean=(1, 2, 3), swapRB=True),
        dnn.blobFromImage(picture(5, 5, 4), 2, None, (1, 2, 3, 4), True),
        dnn.blobFromImage(frame.astype(np.float64), 0.5, (0, 0), None),
        dnn.blobFromImage(frame.astype(np.uint16) * 200),
        dnn.blobFromImage(frame, size=(9, 7), swapRB=True, ddepth=dnn.CV_8U),
        dnn.blobFromImages([frame, picture(7, 9)], 0.5, mean=(1, 2, 3)),
        dnn.blobFromImages(np.stack([frame, frame[::-1]]), size=(4, 4)),
    ]


@on_both(1e-6)
def test_parameters(dnn):
    frames, settings = [picture(12, 30), picture(20, 9)], dnn.Image2BlobParams()
    seen = [settings.scalefactor, settings.size, settings.mean, settings.datalayout]
    settings.scalefactor, settings.mean, settings.size = (0.5, 2, 3), [1, 2, 3], [16, 10]
    settings.swapRB, settings.datalayout = True, dnn.DNN_LAYOUT_NHWC
    settings.paddingmode, settings.borderValue = dnn.DNN_PMODE_LETTERBOX, 114
    return [
        [*seen, settings.scalefactor, settings.size, settings.borderValue],
        dnn.blobFromImageWithParams(frames[0]),
        dnn.blobFromImageWithParams(frames[0], param=settings),
        dnn.blobFromImageWithParams(frames[0], None, settings),
        dnn.blobFromImageWithParams(frames[0], dnn.Image2BlobParams(2)),
        dnn.blobFromImagesWithParams(frames, settings),
    ]


@pytest.mark.parametrize("mode", [0, 1, 2])
@on_both()
def test_boxes_go_back_to_the_picture(dnn, mode):
    settings = dnn.Image2BlobParams(1, (64, 48), mode=mode)
    boxes = np.random.default_rng(0).integers(0, 48, (100, 4)).tolist()
    return [
        settings.blobRectToImageRect((5, 7, 21, 33), (301, 127)),
        *(settings.blobRectsToImageRects(boxes, size) for size in [(101, 327), (640, 360)]),
        settings.blobRectsToImageRects([], (10, 10)),
    ]


@on_both()
def test_images_come_back_from_a_blob(dnn):
    batches = ([picture(4, 6, channels, seed) for seed in (0, 1)] for channels in (3, 0))
    return [dnn.imagesFromBlob(dnn.blobFromImages(frames)) for frames in batches]


@on_both()
def test_what_is_refused(dnn):
    frame = picture(4, 4)
    return [
        refusal(dnn, dnn.blobFromImage, frame[..., :2].copy()),
        refusal(dnn, dnn.blobFromImage, frame, 1, (0, 3)),
        refusal(dnn, dnn.blobFromImage, frame, 1, (3.5, 3)),
        refusal(dnn, dnn.blobFromImage, frame, (1, 2, 3)),
        refusal(dnn, dnn.blobFromImage, frame, 2, (4, 4), 0, False, False, dnn.CV_8U),
        refusal(dnn, dnn.blobFromImage, frame, 1, (4, 4), 0, False, False, dnn.CV_8S),
        refusal(dnn, dnn.blobFromImages, []),
        refusal(dnn, dnn.imagesFromBlob, np.ones((3, 4, 4), np.float32)),
    ]


def test_a_picture_that_was_not_found_is_named_as_the_cause():
    with pytest.raises(lamella.InputError, match="None; check that its file") as caught:
        lamella.dnn.blobFromImage(None, 1, (8, 8))
    assert (caught.value.code, caught.value.msg) == (-215, str(caught.value))
