import numpy as np
import pytest

import lamella
from tests.support.single_node import Case, Fed, normal

IMAGE = (2, 6, 4, 5)
VARIANCE = np.linspace(0.5, 2, 6, dtype=np.float32)
STATISTICS = [(6,), (6,), (6,), VARIANCE]
LABELS = Fed([[0, 2, 1], [3, 3, 2]], np.int64)

CASES = [
    *(Case("BatchNormalization", IMAGE, *STATISTICS, opset=n, epsilon=0.1) for n in (7, 9, 15)),
    Case("BatchNormalization", (3, 6), *STATISTICS),
    Case("BatchNormalization", (3, 6, 2), *[(6, 2)] * 3, normal(6, 2) ** 2, opset=7, spatial=0),
    Case("BatchNormalization", IMAGE, *STATISTICS, training_mode=1, outputs=3, oracle="standard"),
    Case("InstanceNormalization", IMAGE, (6,), (6,)),
    Case("InstanceNormalization", (1, 6, 9), normal(6), VARIANCE, epsilon=0.5),
    Case("GroupNormalization", IMAGE, (6,), (6,), num_groups=2),
    Case("GroupNormalization", IMAGE, normal(3), VARIANCE[:3], num_groups=3, opset=18),
    *(Case("LayerNormalization", IMAGE, IMAGE[a:], IMAGE[a:], axis=a) for a in range(-4, 4)),
    Case("LayerNormalization", IMAGE, (4, 5), axis=2, outputs=3),
    Case("LayerNormalization", IMAGE, (5,), (5,), opset=11, outputs=[0, 2]),
    Case("LayerNormalization", Fed(normal(3, 8) * 300, np.float16), normal(8, dtype=np.float16)),
    Case("RMSNormalization", IMAGE, (5,), opset=23),
    Case("RMSNormalization", IMAGE, (4, 5), axis=2, opset=23, epsilon=0.2),
    Case("SimplifiedLayerNormalization", IMAGE, (5,), opset=14, outputs=2),
    *(Case("LpNormalization", IMAGE, p=p, axis=axis) for p in (1, 2) for axis in (1, -1)),
    Case("LpNormalization", Fed([[0, 0], [3, 4]], np.float32)),
    Case("MeanVarianceNormalization", IMAGE, opset=13),
    Case("MeanVarianceNormalization", IMAGE, axes=[1, 2, 3], opset=9),
    Case("LRN", IMAGE, size=3, alpha=0.5, beta=0.6, bias=2.0),
    *(
        Case(name, IMAGE, opset=opset, **axis)
        for name in ("Softmax", "LogSoftmax")
        for opset in (11, 13)
        for axis in ({}, {"axis": 0}, {"axis": -2}, {"axis": 3})
    ),
    *(
        Case(name, (2, 4, 3), LABELS, *weights, reduction=reduction, opset=13, **ignored)
        for name in ("NegativeLogLikelihoodLoss", "SoftmaxCrossEntropyLoss")
        for reduction in ("none", "sum", "mean")
        for weights, ignored in (([], {}), ([VARIANCE[:4]], {"ignore_index": 2}))
    ),
]


@pytest.mark.parametrize("case", CASES, ids=str)
def test_agrees_with_the_oracle(case):
    case.check()


def test_an_old_softmax_on_the_last_axis_needs_no_reshaping():
    model, _ = Case("Softmax", IMAGE, axis=3, opset=11).build()
    assert len(lamella.compile(model, backends=["reference"]).steps) == 1


@pytest.mark.parametrize(
    ("case", "message"),
    [
        (Case("Softmax", IMAGE, axis=4, opset=11), "Softmax"),
        (Case("Softmax", IMAGE, axis=4), "axis 4 does not exist"),
        (Case("GroupNormalization", IMAGE, (6,), (6,), num_groups=4), "does not divide"),
        (Case("BatchNormalization", (2, 5, 3), *STATISTICS), "the scale must have the shape"),
        (Case("LpNormalization", IMAGE, p=3), "must be 1 or 2"),
        (Case("NegativeLogLikelihoodLoss", (2, 3, 3), LABELS), "index 3 is out of range"),
    ],
    ids=str,
)
def test_mistakes_are_named(case, message):
    with pytest.raises(lamella.LamellaError, match=message):
        case.run()
