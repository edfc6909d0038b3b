"""Single operations, against OpenVINO."""

from typing import NamedTuple

import numpy as np
import pytest
from openvino import opset15
from openvino.utils.node_factory import NodeFactory

from tests.support.openvino_models import assert_agrees, parameter, serialised

pytestmark = pytest.mark.slow
random = np.random.default_rng(0)


class Fed(NamedTuple):
    """An input of the model, where a bare array is a constant."""

    value: np.ndarray


def w(*shape):
    return random.standard_normal(shape).astype(np.float32)


def x(*shape):
    return Fed(w(*shape))


def unit(*shape):
    return random.uniform(0.05, 0.95, shape).astype(np.float32)


def truths(*shape):
    return Fed(w(*shape) > 0)


def i(value):
    return np.array(value, np.int64)


def f(value):
    return np.array(value, np.float32)


def case(name, *inputs, opset=15, outputs=None, **attributes):
    return pytest.param(name, opset, inputs, attributes, outputs, id=name)


IMAGE, ODD = x(2, 4, 7, 8), Fed(f([np.nan, np.inf, -np.inf, 1]))
WINDOW = {"strides": [2, 3], "pads_begin": [1, 0], "pads_end": [1, 2]}
DILATED = WINDOW | {"dilations": [2, 1]}
PADDINGS = ("explicit", "valid", "same_upper", "same_lower")
NO_PADS = {"pads_begin": [0] * 4, "pads_end": [0] * 4}
BOXES = f([[0.5, 1, 5, 6], [2, 2, 3.3, 7]])
CORNERS = unit(1, 20, 2) / 2
PRIORS = np.stack([np.concatenate([CORNERS, CORNERS + 0.4], 2), unit(1, 20, 4) / 4], 1)


def interpolate(mode, target=None, **attributes):
    target = i([11, 5]) if target is None else target
    how = "sizes" if target.dtype.kind == "i" else "scales"
    settings = NO_PADS | {"mode": mode, "shape_calculation_mode": how} | attributes
    return case("Interpolate", IMAGE, target, i([2, 3]), **settings)


def recurrent(name, gates, directions, biases=None, **attributes):
    states = [x(2, directions, 3) for _ in range(1 + (gates == 4))]
    weights = [w(directions, 3 * gates, 4), w(directions, 3 * gates, 3)]
    weights.append(w(directions, 3 * (biases or gates)))
    direction = attributes.pop("direction", "bidirectional")
    functions = {1: ["tanh"], 3: ["sigmoid", "tanh"], 4: ["sigmoid", "tanh", "tanh"]}[gates]
    attributes |= {"hidden_size": 3, "activations": functions}
    sequence = [x(2, 5, 4), *states, Fed(i([5, 3])), *weights]
    cell = [x(2, 4), *(x(2, 3) for _ in states), *(value[0] for value in weights)]
    return [
        case(f"{name}Sequence", *sequence, direction=direction, **attributes),
        case(f"{name}Cell", *cell, **attributes),
    ]


CASES = [
    *(
        case(name, Fed(unit(3, 5) * 2 - 1))
        for name in (
            *("Abs", "Acos", "Asin", "Asinh", "Atan", "Atanh", "Cos", "Cosh", "Erf", "Exp", "Sign"),
            *("Floor", "Ceiling", "Negative", "Sin", "Sinh", "Tan", "Relu", "Sigmoid", "Tanh"),
            *("Mish", "SoftPlus", "SoftSign", "HSwish", "HSigmoid", "Swish"),
        )
    ),
    *(case(name, Fed(unit(6) + 1)) for name in ("Log", "Sqrt", "Acosh")),
    *(
        case(name, x(2, 3), x(3))
        for name in (
            "Add",
            "Subtract",
            "Multiply",
            "Divide",
            "Maximum",
            "Minimum",
            "SquaredDifference",
        )
    ),
    *(
        case(name, Fed(i([-7, 7, 3, -3])), i([2, -2, 3, -2]))
        for name in (
            *("Equal", "NotEqual", "Less", "LessEqual", "Greater", "GreaterEqual", "Mod"),
            *("FloorMod", "Divide", "BitwiseAnd", "BitwiseOr", "BitwiseXor"),
        )
    ),
    case("Divide", Fed(i([-7, 7])), i([2, -2]), m_pythondiv=False),
    *(case(f"Logical{name}", truths(8), truths(8)) for name in ("And", "Or", "Xor")),
    case("LogicalNot", truths(8)),
    case("Power", Fed(unit(5)), x(5)),
    case("Select", truths(3), x(2, 3), f(1)),
    *(
        case("Round", Fed(f([-2.5, 0.5, 1.5, 0.4])), mode=f"half_{m}")
        for m in ("to_even", "away_from_zero")
    ),
    case("IsNaN", ODD),
    case("IsFinite", ODD),
    case("IsInf", ODD, detect_negative=False),
    case("Clamp", x(9), min=-0.5, max=float("inf")),
    case("Clamp", Fed(np.arange(-3, 4, dtype=np.int32)), min=-1.5, max=1.5),
    case("Elu", x(9), alpha=0.7),
    *(case(name, x(9), f(0.3), f(0.6)) for name in ("Selu", "HardSigmoid")),
    case("Swish", x(9), f(1.7)),
    *(case("Gelu", x(9), approximation_mode=mode) for mode in ("erf", "tanh")),
    *(case("PRelu", IMAGE, w(*shape)) for shape in ((1,), (4,), (8,), (1, 4, 1, 1))),
    *(case(name, IMAGE, axis=-2) for name in ("Softmax", "LogSoftmax")),
    *(
        case(f"Reduce{name}", x(2, 3, 4), i(axes), keep_dims=keep)
        for name in ("Mean", "Sum", "Prod", "Max", "Min", "L1", "L2")
        for axes, keep in (([0, -1], True), (1, False))
    ),
    *(case(f"ReduceLogical{name}", truths(9, 2), i(1)) for name in ("Or", "And")),
    case("CumSum", x(3, 4), i(1), exclusive=True, reverse=True),
    case("Convert", Fed(5 * w(9)), destination_type="i32"),
    case("ConvertLike", Fed(i([1, 2])), f(0)),
    *(
        entry
        for padding in PADDINGS
        for entry in (
            case("Convolution", IMAGE, w(5, 4, 3, 2), auto_pad=padding, **DILATED),
            case("GroupConvolution", IMAGE, w(2, 3, 2, 3, 2), auto_pad=padding, **DILATED),
            case("ConvolutionBackpropData", IMAGE, w(4, 3, 3, 4), auto_pad=padding, **DILATED),
            case("MaxPool", IMAGE, kernel=[2, 4], auto_pad=padding, outputs=1, **DILATED),
            case(
                "AvgPool", IMAGE, kernel=[2, 4], auto_pad=padding, **WINDOW, **{"exclude-pad": True}
            ),
        )
    ),
    *(
        case("ConvolutionBackpropData", IMAGE, w(4, 3, 3, 4), i([14, 24]), auto_pad=mode, **DILATED)
        for mode in ("same_upper", "same_lower", "explicit")
    ),
    case("GroupConvolutionBackpropData", IMAGE, w(2, 2, 3, 3, 4), output_padding=[1, 0], **DILATED),
    case("MaxPool", IMAGE, kernel=[3, 3], axis=2, **DILATED),
    case("MaxPool", IMAGE, kernel=[3, 4], rounding_type="ceil", opset=1, **WINDOW),
    *(
        case(
            "AvgPool", IMAGE, kernel=[3, 4], rounding_type=mode, **WINDOW, **{"exclude-pad": False}
        )
        for mode in ("floor", "ceil", "ceil_torch")
    ),
    *(
        case(f"Adaptive{kind}Pool", IMAGE, i(size), index_element_type="i32", outputs=1)
        for kind in ("Avg", "Max")
        for size in ([1, 1], [3, 5], [9, 2])
    ),
    case(
        "DeformableConvolution",
        *(IMAGE, x(2, 12, 3, 3), w(5, 4, 3, 2)),
        bilinear_interpolation_pad=True,
        group=1,
        deformable_group=1,
        **DILATED,
    ),
    *(interpolate(mode) for mode in ("linear_onnx", "linear", "cubic", "bilinear_pillow")),
    interpolate("bicubic_pillow", cube_coeff=-0.5),
    interpolate("linear_onnx", f([2, 0.6]), coordinate_transformation_mode="align_corners"),
    interpolate(
        "nearest", f([2, 2]), coordinate_transformation_mode="asymmetric", nearest_mode="floor"
    ),
    interpolate("nearest", nearest_mode="simple", pads_begin=[0, 0, 1, 1]),
    case(
        "Interpolate",
        *(IMAGE, i([14, 16]), f([2, 2]), i([2, 3])),
        opset=4,
        mode="linear_onnx",
        shape_calculation_mode="scales",
    ),
    case("Interpolate", IMAGE, i([9, 13]), opset=1, mode="linear", axes=[2, 3], align_corners=True),
    case("GridSample", IMAGE, x(2, 3, 3, 2), padding_mode="reflection", align_corners=True),
    case("MatMul", x(2, 4, 3), w(5, 4), transpose_a=True, transpose_b=True),
    case("MatMul", x(4), x(2, 4, 3), transpose_a=True),
    case("Einsum", x(2, 3, 4), x(4, 5), equation="bij,jk->bki"),
    *(
        case(
            "ScaledDotProductAttention",
            x(*lead, 3, 4),
            x(*keys, 5, 4),
            x(*keys, 5, 6),
            *more,
            causal=causal,
        )
        for lead, keys, more, causal in (
            ((2, 2), (2, 2), (), True),
            ((2, 2), (2, 2), (x(2, 1, 1, 5), f(0.3)), False),
            ((2, 2), (2, 2), (f(0), Fed(f(0.3))), False),
            ((2,), (2,), (Fed(np.tri(3, 5, dtype=bool)),), False),
            ((2, 3), (1, 3), (), False),
        )
    ),
    case("DFT", x(3, 4, 2), i([0, 1]), i([-1, 6])),
    case("IDFT", x(3, 4, 2), i([-1])),
    case("RDFT", x(3, 6), i([0, 1])),
    case("IRDFT", x(3, 4, 2), i([0, 1])),
    case("BatchNormInference", IMAGE, w(4), w(4), w(4), unit(4), epsilon=0.01),
    case("GroupNormalization", IMAGE, w(4), w(4), num_groups=2, epsilon=0.01),
    *(
        case("MVN", IMAGE, i([2, 3]), normalize_variance=scales, eps=0.1, eps_mode=f"{side}_sqrt")
        for scales, side in ((True, "inside"), (True, "outside"), (False, "inside"))
    ),
    case("MVN", IMAGE, opset=2, across_channels=True, normalize_variance=True, eps=0.1),
    *(case("NormalizeL2", IMAGE, i([1]), eps=2.0, eps_mode=mode) for mode in ("add", "max")),
    case("GRN", IMAGE, bias=0.1),
    *(case("LRN", IMAGE, i(a), alpha=0.3, beta=0.6, bias=2.0, size=3) for a in ([1], [2, 3])),
    case("ShapeOf", IMAGE, output_type="i32"),
    case("Range", i(2), Fed(i(11)), i(3), output_type="f32"),
    case("Eye", Fed(i(3)), i(4), i(1), i([2]), output_type="f32"),
    case("Reshape", x(2, 6), i([0, 3, -1]), special_zero=True),
    *(case("Squeeze", x(1, 3, 1), *axes) for axes in ([], [i([-1])], [i([0, 1])])),
    case("Unsqueeze", x(2, 3), i([0, -1])),
    *(case("Transpose", x(2, 3, 4), i(order)) for order in ([2, 0, 1], [])),
    case("Concat", x(2, 3), w(2, 1), axis=-1),
    case("Split", x(3, 4), i(1), num_splits=2),
    case("VariadicSplit", x(3, 5), i(1), i([-1, 2])),
    case("Slice", x(4, 5), i([1, -1]), i([3, 0]), i([1, -2])),
    case("SliceScatter", x(4, 5), x(4, 2), i([1]), i([5]), i([2]), i([1])),
    case(
        "StridedSlice",
        *(x(3, 4, 5), i([1, 0, 0, 3]), i([2, 0, 0, 0]), i([1, 1, 1, -1])),
        begin_mask=[0, 0, 0, 0],
        end_mask=[0, 0, 0, 1],
        shrink_axis_mask=[1, 0, 0, 0],
        ellipsis_mask=[0, 1, 0, 0],
        new_axis_mask=[0, 0, 1, 0],
    ),
    case("Broadcast", x(3, 1), i([2, 1, 4]), mode="bidirectional"),
    case("Broadcast", x(3), i([2, 3, 4]), i([1]), mode="explicit"),
    *(case("Tile", x(2, 3), i(repeats)) for repeats in ([2], [2, 1, 3])),
    *(
        case("Pad", x(3, 4), i([1, 0]), i([2, 3]), pad_mode=m)
        for m in ("edge", "reflect", "symmetric")
    ),
    case("Pad", x(3, 4), i([1, -1]), i([2, 3]), f(7), pad_mode="constant"),
    case("Reverse", x(3, 4), i([1]), opset=1, mode="index"),
    case("ReverseSequence", x(2, 3, 4), i([3, 1]), batch_axis=0, seq_axis=2),
    case("Roll", x(3, 4), i([1, -5]), i([0, -1])),
    case("ShuffleChannels", x(2, 6, 2, 2), axis=1, group=2),
    *(
        case(name, x(2, 8, 4, 6), block_size=2, mode=mode)
        for name in ("DepthToSpace", "SpaceToDepth")
        for mode in ("blocks_first", "depth_first")
    ),
    case("SpaceToBatch", IMAGE, i([1, 1, 2, 3]), i([0, 0, 1, 0]), i([0, 0, 0, 1])),
    case("BatchToSpace", x(12, 2, 3, 2), i([1, 1, 2, 3]), i([0, 0, 1, 0]), i([0, 0, 0, 1])),
    case("Gather", x(3, 4), Fed(i([[-1, 0]])), i(-1)),
    case("Gather", x(2, 3, 4, 2), i([[3, 0], [1, 1]]), i(2), batch_dims=1),
    case("GatherElements", x(2, 3), i([[2], [0]]), axis=1),
    *(case("GatherND", x(2, 2, 3), i([[[2], [0]]] * 2), batch_dims=2, opset=n) for n in (5, 8)),
    *(
        case(
            "ScatterElementsUpdate",
            x(2, 3),
            i([[2, 2], [0, 1]]),
            x(2, 2),
            i(1),
            reduction=r,
            use_init_val=u,
        )
        for r in ("sum", "prod", "max")
        for u in (True, False)
    ),
    case("ScatterNDUpdate", x(3, 2), i([[2], [0]]), x(2, 2), reduction="sub"),
    case("ScatterUpdate", x(2, 5, 3), i([[4, 0]]), x(2, 1, 2, 3), i(1)),
    case("OneHot", Fed(i([[0, 2, 7]])), i(4), f(5), f(1), axis=1),
    *(case("TopK", x(3, 6), i(3), axis=1, mode="min", sort=s) for s in ("value", "index")),
    case("NonZero", truths(3, 4)),
    case("Unique", Fed(f([3, 1, 3, 2, 1])), sorted=False),
    *(
        case("Bucketize", Fed(f([-1, 0, 0.5, 9])), f([0, 1]), with_right_bound=b, output_type="i32")
        for b in (True, False)
    ),
    case(
        "CTCGreedyDecoder", x(9, 2, 3), f(np.arange(9)[:, None] < [9, 6]), ctc_merge_repeated=True
    ),
    case("CTCGreedyDecoderSeqLen", x(2, 9, 3), Fed(np.int32([9, 6])), merge_repeated=True),
    *recurrent("LSTM", 4, 2),
    *recurrent("GRU", 3, 1, direction="reverse"),
    *recurrent("GRU", 3, 2, 4, linear_before_reset=True),
    *recurrent("RNN", 1, 1, direction="forward"),
    *(
        case(
            "PriorBox",
            *(Fed(i([3, 4])), i([30, 50])),
            min_size=[8.0],
            max_size=[14.0],
            aspect_ratio=[2.0],
            flip=True,
            offset=0.3,
            variance=[0.1, 0.1, 0.2, 0.2],
            step=step,
            clip=not step,
        )
        for step in (0.0, 9.0)
    ),
    case(
        "PriorBoxClustered",
        *(i([3, 4]), Fed(i([30, 50]))),
        width=[4.0, 9.0],
        height=[6.0, 3.0],
        offset=0.5,
        variance=[0.1],
        clip=False,
    ),
    *(
        case(
            "DetectionOutput",
            *(x(2, 80), Fed(unit(2, 60)), PRIORS.reshape(1, 2, 80)),
            keep_top_k=[12],
            top_k=9,
            nms_threshold=0.4,
            normalized=True,
            confidence_threshold=threshold,
            code_type=f"caffe.PriorBoxParameter.{code}",
            clip_after_nms=code == "CORNER",
        )
        for code, threshold in (("CENTER_SIZE", 0.8), ("CORNER", 0.1))
    ),
    case("NonMaxSuppression", Fed(unit(2, 12, 4)), x(2, 2, 12), i(4), f(0.1), f(-0.5)),
    *(
        case(
            "ROIAlign",
            *(IMAGE, BOXES, i([1, 0])),
            pooled_h=2,
            pooled_w=3,
            sampling_ratio=2,
            spatial_scale=0.8,
            mode="avg",
            aligned_mode=mode,
        )
        for mode in ("asymmetric", "half_pixel_for_nn", "half_pixel")
    ),
    case(
        "ROIPooling",
        IMAGE,
        np.c_[f([1, 0]), BOXES],
        output_size=[2, 2],
        spatial_scale=0.8,
        method="max",
    ),
    *(
        case(
            "RegionYolo",
            x(1, 16, 2, 3),
            coords=4,
            classes=3,
            num=2,
            mask=[0, 1],
            do_softmax=flag,
            axis=1,
            end_axis=3,
        )
        for flag in (True, False)
    ),
    case("ReorgYolo", x(2, 8, 4, 6), stride=[2]),
]


@pytest.mark.parametrize(("name", "opset", "inputs", "attributes", "outputs"), CASES)
def test_agrees_with_openvino(name, opset, inputs, attributes, outputs):
    nodes = [parameter(v.value) if type(v) is Fed else opset15.constant(v) for v in inputs]
    node = NodeFactory(f"opset{opset}").create(name, nodes, attributes)
    parameters = [node for node in nodes if node.get_type_name() == "Parameter"]
    files = serialised(node.outputs()[:outputs], parameters)
    assert_agrees(files, [v.value for v in inputs if type(v) is Fed], tolerance=1e-4)
