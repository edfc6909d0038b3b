"""onnxruntime's own file format."""

import contextlib

import numpy as np
import onnx
import onnxruntime
import pytest
from onnxruntime.tools import convert_onnx_models_to_ort as converter

import lamella
from tests.support.agreement import assert_same, parse, results

MODEL = """
    main (float[batch, 3, 4, ?] x, bool wanted, int64 trips, string[2] words, seq(float[2]) items)
        => (y, z, codes, rows, first, joined)
    <float[2, 3, 1, 1] w = {1, -2, 3, 0.5, 0, -1}, int64 zero = {0}, string[1] end = {"é"}> {
        c = Conv <strides = [1, 2], auto_pad = "SAME_UPPER"> (x, w)
        r = LeakyRelu <alpha = 0.25> (c)
        y = If (wanted) <
            then_branch = t () => (a) { a = Softmax <axis = 1> (r) },
            else_branch = e () => (b) { b = Neg (r) }>
        z = Loop (trips, "", r) <body = l (int64 i, bool go, float[?, ?, ?, ?] v) => (on, u) {
            on = Identity (go)
            size = Shape (v)
            k = ConstantOfShape <value = float[1] {1.5}> (size)
            u = Mul (v, k)
        }>
        codes = ai.onnx.ml.LabelEncoder
            <keys_strings = ["ä", "b"], values_floats = [0.5, 2.0], default_float = 0.0> (words)
        flat = Flatten <axis = 0> (codes)
        rows = ai.onnx.ml.ZipMap <classlabels_int64s = [4, 7]> (flat)
        first = SequenceAt (items, zero)
        joined = Concat <axis = 0> (words, end)
    }"""
FEED = {
    "x": np.random.default_rng(0).standard_normal((2, 3, 4, 5), np.float32),
    "wanted": np.array(True),
    "trips": np.array(2),
    "words": np.array(["ä", "c"], object),
    "items": [np.float32([1, 2])],
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder, model = tmp_path_factory.mktemp("ort"), onnx.load_from_string(parse(MODEL))
    model.metadata_props.add(key="names", value="ü" * 20_000)
    onnx.save(model, folder / "model.onnx")
    styles = list(converter.OptimizationStyle)
    converter.convert_onnx_models_to_ort(folder, None, styles, target_platform="amd64")
    return folder


@pytest.mark.parametrize("name", ["model.ort", "model.with_runtime_opt.ort"])
def test_agrees_with_onnxruntime(folder, name):
    expected = onnxruntime.InferenceSession(folder / name).run(None, FEED)
    assert_same(results(folder / name, FEED, backends=["reference"]), expected, 1e-5)


def test_a_session_describes_the_model(folder):
    content = (folder / "model.ort").read_bytes()
    ours, theirs = (x.InferenceSession(content) for x in (lamella.ort, onnxruntime))
    for a, b in zip(ours.get_inputs()[:4], theirs.get_inputs(), strict=False):
        assert (a.name, a.type, a.shape) == (b.name, b.type, b.shape)
    assert ours.get_modelmeta().custom_metadata_map == theirs.get_modelmeta().custom_metadata_map


def test_a_damaged_file_gives_an_error(folder):
    content, random = (folder / "model.ort").read_bytes(), np.random.default_rng(0)
    with pytest.raises(lamella.ModelError, match="cut short"):
        lamella.load(content[:-3000])
    for _ in range(40):
        damaged = np.frombuffer(content, np.uint8).copy()
        damaged[random.integers(8, len(content), 30)] = random.integers(0, 256, 30)
        with contextlib.suppress(lamella.LamellaError):
            lamella.load(damaged.tobytes())
