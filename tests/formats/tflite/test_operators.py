"""Single operators, against LiteRT."""

from typing import NamedTuple

import numpy as np
import pytest

from tests.support.tflite_models import Model, assert_agrees, options

random = np.random.default_rng(0)


class Fed(NamedTuple):
    """An input of the model, where a bare array is a constant."""

    value: np.ndarray


def w(*shape):
    return random.standard_normal(shape).astype(np.float32)


def x(*shape):
    return Fed(w(*shape))


def positive(*shape):
    return Fed(np.abs(w(*shape)) + 0.5)


def truths(*shape):
    return Fed(w(*shape) > 0)


def i(value):
    return np.array(value, np.int32)


def f(value):
    return np.array(value, np.float32)


def case(name, inputs, settings=None, outputs="float32"):
    return pytest.param(name, inputs, settings, outputs.split(), id=name)


def window(kind, padding, **more):
    return options(kind, padding=padding, strideH=2, strideW=3, **more)


def strided(begin, end, step, /, **masks):
    masks = {f"{name}Mask": value for name, value in masks.items()}
    return [
        case("STRIDED_SLICE", [x(3, 4, 5), *bounds], options("StridedSlice", **masks))
        for bounds in ([i(begin), i(end), i(step)], [Fed(i(begin)), Fed(i(end)), i(step)])
    ]


RELU6 = {"fusedActivationFunction": 3}
DILATED = {"dilationHFactor": 2, "dilationWFactor": 1}
IMAGE = x(2, 7, 8, 4)
CASES = [
    *(case(n, [x(2, 3), x(3)], options(n.title(), **RELU6)) for n in ("ADD", "SUB", "MUL", "DIV")),
    *(
        case(name, [Fed(4 * w(3, 5))])
        for name in (
            *("ABS", "CEIL", "COS", "FLOOR", "ROUND", "SIGN", "SIN", "NEG", "SQUARE", "RELU"),
            *("RELU6", "RELU_N1_TO_1", "RELU_0_TO_1", "LOGISTIC", "TANH", "ELU", "HARD_SWISH"),
            *("LOG_SOFTMAX", "ZEROS_LIKE", "EXP"),
        )
    ),
    *(case(name, [positive(3, 5)]) for name in ("LOG", "RSQRT", "SQRT")),
    *(
        case(name, [x(2, 6), x(2, 6)])
        for name in ("MAXIMUM", "MINIMUM", "FLOOR_MOD", "FLOOR_DIV", "SQUARED_DIFFERENCE", "ATAN2")
    ),
    *(
        case(name, [Fed(i([-7, 7, 3, -3])), i([2, -2, 3, -2])], outputs=result)
        for names, result in (
            ("EQUAL NOT_EQUAL LESS LESS_EQUAL GREATER GREATER_EQUAL", "bool"),
            ("FLOOR_DIV FLOOR_MOD BITWISE_XOR", "int32"),
        )
        for name in names.split()
    ),
    case("RIGHT_SHIFT", [Fed(i([-70, 70])), i([2, 3])], outputs="int32"),
    *(case(n, [truths(8), truths(8)], outputs="bool") for n in ("LOGICAL_AND", "LOGICAL_OR")),
    case("LOGICAL_NOT", [truths(8)], outputs="bool"),
    case("POW", [positive(5), x(5)]),
    case("ADD_N", [x(5), x(5), x(5)]),
    case("SELECT", [Fed(np.array([True, False, True])), x(3, 3), x(3, 3)]),
    case("SELECT_V2", [Fed(np.array([True, False, True])), x(3, 3), x(3, 1)]),
    case("LEAKY_RELU", [x(9)], options("LeakyRelu", alpha=0.3)),
    *(case("PRELU", [IMAGE, w(1, 1, size)]) for size in (1, 4)),
    *(case("GELU", [x(9)], options("Gelu", approximate=flag)) for flag in (False, True)),
    case("SOFTMAX", [x(2, 5)], options("Softmax", beta=0.7)),
    case("L2_NORMALIZATION", [IMAGE], options("L2Norm")),
    case(
        "LOCAL_RESPONSE_NORMALIZATION",
        [IMAGE],
        options("LocalResponseNormalization", radius=1, bias=2.0, alpha=0.3, beta=0.6),
    ),
    *(
        case(name, [x(2, 3, 4), i(axes)], options("Reducer", keepDims=keep))
        for name in ("MEAN", "SUM", "REDUCE_PROD", "REDUCE_MAX", "REDUCE_MIN")
        for axes, keep in (([0, -1], True), (1, False))
    ),
    *(
        case(n, [truths(9, 2), i(1)], options("Reducer"), "bool")
        for n in ("REDUCE_ANY", "REDUCE_ALL")
    ),
    case("CUMSUM", [x(3, 4), i(1)], options("Cumsum", exclusive=True, reverse=True)),
    case("CAST", [Fed(5 * w(9))], outputs="int32"),
    case("FAKE_QUANT", [x(40)], options("FakeQuant", min=-0.7, max=1.2, numBits=4)),
    *(
        entry
        for padding in (0, 1)
        for entry in (
            case("CONV_2D", [IMAGE, w(5, 3, 2, 4), w(5)], window("Conv2D", padding, **RELU6)),
            case("CONV_2D", [IMAGE, w(6, 3, 2, 2), w(6)], window("Conv2D", padding, **DILATED)),
            case(
                "DEPTHWISE_CONV_2D",
                [IMAGE, w(1, 3, 2, 8), w(8)],
                window("DepthwiseConv2D", padding, depthMultiplier=2, **DILATED, **RELU6),
            ),
            case(
                "CONV_3D",
                [x(1, 4, 5, 6, 2), w(2, 2, 3, 2, 3), w(3)],
                window("Conv3D", padding, strideD=1, **DILATED),
            ),
            *(
                case(name, [IMAGE], window("Pool2D", padding, filterHeight=2, filterWidth=4))
                for name in ("AVERAGE_POOL_2D", "MAX_POOL_2D", "L2_POOL_2D")
            ),
        )
    ),
    *(
        case(
            "TRANSPOSE_CONV",
            [given(i([1, *sizes, 5])), w(5, 3, 4, 2), x(1, 3, 4, 2), w(5)],
            window("TransposeConv", padding, **RELU6),
        )
        for given in (np.asarray, Fed)
        for padding, sizes in ((0, (6, 12)), (0, (5, 10)), (1, (7, 13)), (1, (8, 15)))
    ),
    case(
        "CONV_3D_TRANSPOSE",
        [i([1, 2, 6, 12, 3]), w(2, 3, 4, 3, 2), x(1, 2, 3, 4, 2), w(3)],
        window("Conv3D", 0, strideD=1),
    ),
    *(
        case("FULLY_CONNECTED", [x(2, 3, 4), w(5, 4), b], options("FullyConnected", **settings))
        for b, settings in ((w(5), RELU6), (-1, {"keepNumDims": True}))
    ),
    case("FULLY_CONNECTED", [x(2, 3, 4), x(5, 12), w(5)], options("FullyConnected")),
    case("BATCH_MATMUL", [x(2, 4, 3), w(5, 4)], options("BatchMatMul", adjX=True, adjY=True)),
    *(
        case(name, [IMAGE, i([11, 5])], options(kind, alignCorners=a, halfPixelCenters=b))
        for name, kind in (
            ("RESIZE_BILINEAR", "ResizeBilinear"),
            ("RESIZE_NEAREST_NEIGHBOR", "ResizeNearestNeighbor"),
        )
        for a, b in ((False, False), (True, False), (False, True))
    ),
    case("RESHAPE", [x(2, 6), i([3, -1])]),
    case("RESHAPE", [x(2, 6)], options("Reshape", newShape=[4, 3])),
    *(case("SQUEEZE", [x(1, 3, 1)], options("Squeeze", squeezeDims=a)) for a in ([], [-1])),
    case("EXPAND_DIMS", [x(2, 3), i(-1)]),
    case("TRANSPOSE", [x(2, 3, 4), i([2, 0, 1])]),
    case("CONCATENATION", [x(2, 3), w(2, 1)], options("Concatenation", axis=-1)),
    case("PACK", [x(2, 3), x(2, 3)], options("Pack", valuesCount=2, axis=-1)),
    case("UNPACK", [x(3, 2)], options("Unpack", num=2, axis=1), "float32 float32"),
    case("SPLIT", [i(1), x(3, 4)], options("Split", numSplits=2), "float32 float32"),
    case("SPLIT_V", [x(3, 5), i([-1, 2]), i(1)], options("SplitV", numSplits=2), "float32 float32"),
    case("SLICE", [x(4, 5), i([1, 2]), i([2, -1])]),
    *strided([1, -1, 0], [3, 0, 4], [1, -2, 2]),
    *strided([1, 2, 3], [2, 1, 0], [1, -1, -1], begin=3, end=6),
    *strided([-1, 1], [0, 2], [1, 1], shrinkAxis=3),
    *strided([0, 0, 1], [0, 0, 4], [1, 1, 2], newAxis=1, ellipsis=2),
    case("REVERSE_V2", [x(3, 4), i([1])]),
    case("REVERSE_SEQUENCE", [x(2, 3, 4), i([3, 1])], options("ReverseSequence", seqDim=2)),
    case("PAD", [x(2, 3), i([[1, 0], [2, 3]])]),
    case("PADV2", [x(2, 3), i([[1, 0], [2, 3]]), f(7)]),
    *(
        case("MIRROR_PAD", [x(3, 4), i([[1, 0], [2, 3]])], options("MirrorPad", mode=mode))
        for mode in (0, 1)
    ),
    case("TILE", [x(2, 3), i([2, 3])]),
    case("BROADCAST_TO", [x(2, 1), i([3, 2, 4])]),
    case("BROADCAST_ARGS", [Fed(i([2, 1])), i([3, 1, 4])], outputs="int32"),
    case("FILL", [Fed(i([2, 3])), f(4)]),
    case("SHAPE", [x(2, 3)], options("Shape", outType=2), "int32"),
    case("RANK", [x(2, 3)], outputs="int32"),
    case("RANGE", [i(2), Fed(i(11)), i(3)], outputs="int32"),
    case("SPACE_TO_DEPTH", [x(2, 4, 6, 3)], options("SpaceToDepth", blockSize=2)),
    case("DEPTH_TO_SPACE", [x(2, 2, 3, 12)], options("DepthToSpace", blockSize=2)),
    case("SPACE_TO_BATCH_ND", [IMAGE, i([2, 3]), i([[1, 2], [0, 1]])]),
    case("BATCH_TO_SPACE_ND", [x(12, 3, 2, 2), i([2, 3]), i([[1, 2], [0, 1]])]),
    case("GATHER", [x(3, 4), Fed(i([[3, 0]]))], options("Gather", axis=-1)),
    case("GATHER", [x(2, 3, 4, 2), i([[3, 0], [1, 1]])], options("Gather", axis=2, batchDims=1)),
    case("EMBEDDING_LOOKUP", [Fed(i([2, 0])), w(3, 4)]),
    case("GATHER_ND", [x(3, 4, 2), i([[2, 0], [1, 3]])]),
    case("SCATTER_ND", [i([[2], [0], [2]]), x(3, 2), i([4, 2])]),
    case("SPARSE_TO_DENSE", [i([1, 3]), i([5]), x(2), f(9)], options("SparseToDense")),
    case("SEGMENT_SUM", [x(4, 2), Fed(i([0, 0, 1, 2]))]),
    case("DYNAMIC_UPDATE_SLICE", [x(4, 5), x(2, 3), Fed(i([1, 4]))]),
    case("ONE_HOT", [Fed(i([[0, 2, -1]])), i(4), f(5), f(1)], options("OneHot", axis=1)),
    case("ARG_MAX", [x(3, 4), i(1)], options("ArgMax", outputType=2), "int32"),
    case("ARG_MIN", [x(3, 4), i([0])], options("ArgMin", outputType=4), "int64"),
    case("TOPK_V2", [x(3, 6), i(2)], outputs="float32 int32"),
    case("WHERE", [truths(3, 4)], outputs="int64"),
    case("UNIQUE", [Fed(f([3, 1, 3, 2, 1]))], options("Unique"), "float32 int32"),
    case("BUCKETIZE", [Fed(f([-1, 0, 0.5, 9]))], options("Bucketize", boundaries=[0, 1]), "int32"),
    *(
        case(
            f"NON_MAX_SUPPRESSION_V{4 + len(sigma)}",
            [Fed(np.abs(w(12, 4))), x(12), i(10), f(0.1), f(-0.5), *sigma],
            outputs=outputs,
        )
        for sigma, outputs in (([], "int32 int32"), ([f(0)], "int32 float32 int32"))
    ),
]


@pytest.mark.parametrize(("name", "inputs", "settings", "types"), CASES)
def test_agrees_with_litert(name, inputs, settings, types):
    model = Model()
    tensors = [model.input(v.value.shape, v.value.dtype) if type(v) is Fed else v for v in inputs]
    outputs = model.add(name, tensors, [model.tensor((), dtype) for dtype in types], settings)
    assert_agrees(model.finish(*outputs), [v.value for v in inputs if type(v) is Fed])
