"""ONNX's own node tests, through the standard back-end interface, on the default back ends."""

import functools
import re
import warnings

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

import lamella
from lamella import onnx_backend
from lamella.formula.operations import kind_of

# Cases whose expected values no independent engine can reach.
EXCUSED = re.compile(
    "|".join(
        (
            r"bernoulli|training_dropout(?!_zero_ratio)",  # They fix one generator's draws.
            r"small_log_probability.*expanded",  # The expansion takes the log of an underflow.
        )
    )
)

# The only cases that may be refused, each with the words in which its error gives the reason.
REFUSED = {
    "test_averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True": (
        "implementations disagree on count_include_pad"  # This case and onnxruntime do.
    ),
}

# What the cpu back end may leave to NumPy: text, maps, random draws and picture decoding.
IN_PYTHON = "object|String|Regex|Map|Random|Multinomial|ImageDecoder"

# The expected values come from a softmax that rounds to float16 after each of its steps. Rounding
# only its result, which is more exact, puts two outputs at 1.2 times the case's own tolerance.
WIDER_TOLERANCE = {"test_attention_4d_causal_fp16_expanded": 2e-3}


@functools.cache
def node_cases():
    from onnx.backend.test.loader import load_model_tests

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # The generators overflow on purpose.
        cases = load_model_tests(kind="node")
    return [case for case in cases if not EXCUSED.search(case.name)]


def plain(value):
    if isinstance(value, onnx.TensorProto):
        return numpy_helper.to_array(value)
    if isinstance(value, list):
        return [plain(item) for item in value]
    return None if value is None else np.asarray(value)


def compare(actual, expected, case):
    if expected is None or isinstance(expected, list):
        assert type(actual) is type(expected)
        for pair in zip(actual or (), expected or (), strict=True):
            compare(*pair, case)
        return
    assert actual.shape == expected.shape
    assert actual.dtype == (object if kind_of(expected.dtype) == "s" else expected.dtype)
    if kind_of(expected.dtype) != "f":
        assert actual.tolist() == expected.tolist()
        return
    # As in ONNX's own runner, bfloat16 may be two units off in its last place.
    rtol = max(case.rtol, 2**-6) if expected.dtype.name == "bfloat16" else case.rtol
    rtol = WIDER_TOLERANCE.get(case.name, rtol)
    wide = np.complex128 if expected.dtype.kind == "c" else np.float64
    np.testing.assert_allclose(actual.astype(wide), expected.astype(wide), rtol, case.atol)


def run_case(case, **options):
    prepared = onnx_backend.prepare(case.model, **options)
    for inputs, outputs in case.data_sets:
        compare(list(prepared.run(plain(list(inputs)))), plain(list(outputs)), case)
    return prepared.engine


def check_cases(cases):
    failed = []
    for case in cases:
        try:
            if case.name in REFUSED:
                with pytest.raises(lamella.UnsupportedError, match=REFUSED[case.name]):
                    run_case(case)
            else:
                for fallback in run_case(case).fallbacks:
                    assert re.search(IN_PYTHON, fallback.reason), fallback
        except Exception as error:
            failed.append(f"{case.name}: {type(error).__name__}: {str(error)[:300]}")
    assert not failed, "\n".join(failed)


def test_a_slice_of_the_node_cases():
    check_cases(node_cases()[::17])


@pytest.mark.slow
@pytest.mark.parametrize("part", range(8))
def test_all_node_cases(part):
    """In parts, so that idle workers can share them."""
    check_cases(node_cases()[part::8])


def test_run_node_gives_outputs_by_place_and_by_name():
    node = helper.make_node("Clip", ["x", "", "high"], ["y"])
    outputs = onnx_backend.run_node(node, [np.float32([-1, 5]), np.float32(2)])
    assert outputs[0].tolist() == outputs["y"].tolist() == [-1, 2]


def test_run_model_takes_an_array_a_list_or_a_dict():
    model = onnx.parser.parse_model(
        '<ir_version: 8, opset_import: ["": 17]> g (float[2] x) => (float[2] y) { y = Neg(x) }'
    )
    x = np.float32([1, -2])
    for inputs in (x, [x], {"x": x}):
        assert onnx_backend.run_model(model, inputs)[0].tolist() == [-1, 2]
    with pytest.raises(lamella.InputError, match="but got 2"):
        onnx_backend.run_model(model, [x, x])
    with pytest.raises(lamella.BackendError, match="CUDA"):
        onnx_backend.prepare(model, "CUDA")
