import numpy as np
import pytest

import lamella
from tests.support.single_node import Case, Fed, normal


def transposed(x, weights, *bias, **attributes):
    return Case("ConvTranspose", x, normal(*weights), *bias, **attributes)


CASES = [
    transposed((1, 3, 4, 4), (3, 1, 4, 4), group=3, strides=[2, 2], pads=[1] * 4),
    transposed((2, 4, 3, 5), (4, 3, 2, 2), normal(6), group=2, strides=[2, 2]),
    transposed((1, 2, 9), (2, 3, 16), normal(3), strides=[8], pads=[4, 4]),
    transposed((1, 2, 3, 4), (2, 3, 3, 2), strides=[3, 2], output_padding=[2, 1], dilations=[2, 3]),
    transposed((1, 2, 3, 2, 3), (2, 1, 2, 3, 1), strides=[1, 2, 3], pads=[1, 0, 0, 0, 2, 1]),
    transposed((1, 1, 3, 3), (1, 2, 3, 3), normal(2), strides=[3, 2], output_shape=[10, 8]),
    *(
        transposed((1, 2, 3, 4), (2, 2, 3, 5), strides=[2, 2], auto_pad=mode, **shape)
        for mode in ("SAME_UPPER", "SAME_LOWER", "NOTSET")
        for shape in ({}, {"output_shape": [6, 8]})
    ),
    Case("ConvTranspose", (1, 2, 3, 4), (2, 3, 3, 3), (3,), auto_pad="VALID", opset=7),
    Case("DeformConv", (2, 2, 4, 5), (3, 2, 2, 2), (2, 8, 3, 4)),
    Case(
        "DeformConv",
        *[(2, 4, 5, 5), (6, 2, 2, 3), (2, 24, 3, 3), (6,), (2, 12, 3, 3)],
        group=2,
        offset_group=2,
        strides=[2, 1],
        dilations=[1, 2],
        pads=[1, 1, 0, 1],
    ),
    Case("Col2Im", (2, 12, 9), [4, 5], [2, 3]),
    Case(
        "Col2Im",
        (1, 8, 12),
        Fed([5, 6], np.int64),
        [2, 2],
        strides=[2, 1],
        dilations=[1, 2],
        pads=[1, 0, 0, 0],
    ),
]


@pytest.mark.parametrize("case", CASES, ids=str)
def test_agrees_with_the_oracle(case):
    case.check()


@pytest.mark.parametrize(
    ("case", "message"),
    [
        (transposed((1, 3, 4), (2, 1, 2)), "expect 2 input channels"),
        (transposed((1, 2, 2), (2, 1, 2), pads=[2, 2]), "leaves nothing"),
        (Case("DeformConv", (2, 2, 4, 5), (3, 2, 2, 2), (2, 6, 3, 4)), "the offsets must have"),
        (Case("Col2Im", (2, 12, 8), [4, 5], [2, 3]), "the columns must have"),
    ],
    ids=str,
)
def test_mistakes_are_named(case, message):
    with pytest.raises(lamella.ModelError, match=message):
        case.run()
