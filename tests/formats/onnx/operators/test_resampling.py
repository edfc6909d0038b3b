import numpy as np
import pytest

import lamella
from tests.support.single_node import Case, Fed, normal

IMAGE = (1, 2, 5, 7)
TRANSFORMS = [
    "half_pixel",
    "half_pixel_symmetric",
    "pytorch_half_pixel",
    "align_corners",
    "asymmetric",
]
ROUNDINGS = ["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"]
BOXES = np.array([[0, 0, 6, 4], [1.3, 0.4, 3.1, 3.3], [-9, -6, 30, 2], [2, 2, 2, 2]], np.float32)
EMPTY = np.zeros(0, np.float32)
SAMPLES = np.array([0, 1, 1, 0])


def resize(target, transform="half_pixel", region=None, x=IMAGE, **attributes):
    inputs = [None, target] if isinstance(target[-1], int) else [np.array(target, np.float32)]
    return Case(
        "Resize", x, region, *inputs, coordinate_transformation_mode=transform, **attributes
    )


RESIZES = [
    *(resize([1, 1, 2.0, 0.5], t, nearest_mode=r) for t in TRANSFORMS for r in ROUNDINGS),
    *(
        resize(target, transform, mode=mode, oracle="standard")
        for target in ([1, 1, 1.7, 0.6], [1, 2, 1, 11])
        for transform in TRANSFORMS
        for mode in ("linear", "cubic")
    ),
    resize([1, 1, 2.0, 3.0], "tf_half_pixel_for_nn", EMPTY, opset=11),
    resize([1, 1, 2.0, 0.8], mode="cubic", exclude_outside=1, cubic_coeff_a=-0.5),
    *(resize([1, 2, 2, 9], mode=m, antialias=1, oracle="standard") for m in ("linear", "cubic")),
    *(
        resize([9, 4], mode="linear", axes=[3, -2], keep_aspect_ratio_policy=p, oracle="standard")
        for p in ("stretch", "not_larger", "not_smaller")
    ),
    *(
        resize([1, 2, rows, 4], "tf_crop_and_resize", region, mode=mode, extrapolation_value=9.0)
        for rows, mode in ((1, "linear"), (6, "linear"), (6, "nearest"))
        for region in [[0, 0, 0.11, -0.2, 1, 1, 1.3, 0.7]]
    ),
    resize([1, 2.0, 2.0, 1.0], x=(1, 3, 4, 2)),
    resize([1, 1, 2.0, 2.0], x=Fed(np.arange(12).reshape(1, 1, 3, 4), np.uint8)),
    Case("Resize", IMAGE, None, Fed([1, 1, 3, 2], np.float32), mode="linear"),
    Case("Resize", IMAGE, EMPTY, EMPTY, Fed([1, 2, 10, 14], np.int64), opset=11),
    Case("Resize", IMAGE, [1, 1, 0.6, 1.5], opset=10),
    Case("Resize", IMAGE, [1, 1, 0.6, 1.5], mode="linear", opset=10),
    Case("Upsample", IMAGE, [1, 1, 2.5, 2], opset=9),
    Case("Upsample", IMAGE, scales=[1.0, 1.0, 2.0, 3.0], mode="linear", opset=7),
]

SAMPLINGS = [
    *(
        Case("GridSample", (2, 3, 4, 5), Fed(normal(2, 6, 7, 2) * 1.5), **settings, mode=mode)
        for mode in ("nearest", "linear", "cubic")
        for padding in ("zeros", "border", "reflection")
        for settings in ({"padding_mode": padding, "align_corners": flag} for flag in (0, 1))
    ),
    Case("GridSample", (1, 2, 3, 4, 5), (1, 2, 3, 4, 3)),
    Case("GridSample", IMAGE, (1, 3, 3, 2), mode="bilinear", opset=16),
    *(Case("AffineGrid", (2, 2, 3), [2, 3, 4, 5], align_corners=flag) for flag in (0, 1)),
    Case("AffineGrid", (2, 3, 4), Fed([2, 1, 3, 4, 5], np.int64)),
    *(
        Case("RoiAlign", (2, 3, 5, 7), Fed(BOXES), SAMPLES, output_height=2, output_width=3, **more)
        for more in (
            {"opset": 16},
            {"opset": 10, "spatial_scale": 0.7},
            {"opset": 16, "sampling_ratio": 2},
            {"opset": 16, "coordinate_transformation_mode": "output_half_pixel"},
            {"opset": 16, "sampling_ratio": 1, "mode": "max"},
            {"mode": "max", "opset": 10},
        )
    ),
    Case(
        "MaxRoiPool",
        (2, 3, 5, 7),
        Fed(np.column_stack([SAMPLES, BOXES]), np.float32),
        pooled_shape=[2, 3],
        spatial_scale=0.9,
        opset=17,
    ),
]


@pytest.mark.parametrize("case", RESIZES + SAMPLINGS, ids=str)
def test_agrees_with_the_oracle(case):
    case.check()


@pytest.mark.parametrize(
    ("case", "message"),
    [
        (Case("Resize", IMAGE), "either scales or sizes"),
        (resize([2.0, 2.0]), "4 scales or sizes are needed"),
        (resize([1, 1, -2.0, np.nan]), "scales must be positive"),
        (resize([1, 2, -1, 3]), "cannot be resized to -1"),
        (resize([1, 2, 3, 3], x=(1, 2, 0, 4)), "empty axis 2"),
        (resize([1, 2, 3, 3], "sideways"), "must be one of"),
        (Case("GridSample", IMAGE, (1, 3, 3, 3)), "the grid must have the shape"),
        (Case("RoiAlign", IMAGE, Fed(BOXES), SAMPLES), "index 1 is out of range"),
        (Case("RoiAlign", IMAGE, Fed([[0, 0, np.inf, 1]], np.float32), [0]), "must be finite"),
    ],
    ids=str,
)
def test_mistakes_are_named(case, message):
    with pytest.raises(lamella.LamellaError, match=message):
        case.run()
