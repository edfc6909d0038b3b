import pickle
from unittest import mock

import numpy as np
import onnxruntime
import pytest
from onnx import TensorProto, helper

import lamella
import lamella.ort
from lamella.cli import main
from lamella.runtime import executor
from tests.support.agreement import assert_same, parse
from tests.support.machine_learning import check, model_of, normal
from tests.support.saving import in_onnxruntime

INTEGER, STRING, FLOAT = TensorProto.INT64, TensorProto.STRING, TensorProto.FLOAT
CLASSIFIER = """g (float[rows, 2] x) => ({0}[rows] label, seq(map({0}, float)) chances) {{
    first, scores = ai.onnx.ml.LinearClassifier<classlabels_{1} = {2}, post_transform = "SOFTMAX",
        coefficients = [1.0, 0.0, 0.0, 1.0], intercepts = [0.0, 0.5]>(x)
    label = Identity(first)
    chances = ai.onnx.ml.ZipMap<classlabels_{0}s = {2}>(scores)
}}"""
NUMBERED = parse(CLASSIFIER.format("int64", "ints", "[3, 8]"))
NAMED = parse(CLASSIFIER.format("string", "strings", '["cat", "dog"]'))


def map_of(keys, values):
    return helper.make_map_type_proto(keys, helper.make_tensor_type_proto(values, []))


@pytest.mark.parametrize("keys", [[4], [9, 2, 5], [1, 1, 0], ["b", "a'}"], [*range(40, 0, -1)]])
@pytest.mark.parametrize("rows", [(), (3,)])
def test_zip_map(keys, rows):
    x, name = normal(*rows, len(keys)), "strings" if isinstance(keys[0], str) else "int64s"
    check(model_of("ZipMap", x, **{f"classlabels_{name}": keys}), x, backends=["cpu"], tolerance=0)


@pytest.mark.parametrize(
    ("model", "backends"), [(NUMBERED, ["cpu"]), (NAMED, ["cpu", "reference"])]
)
def test_a_classifier_takes_the_shortcut(model, backends):
    engine = pickle.loads(pickle.dumps(lamella.compile(model, backends=backends)))
    for x in (normal(1, 2), -normal(1, 2), normal(5, 2), -normal(5, 2)):
        assert_same(list(engine.run({"x": x}).values()), in_onnxruntime(model, {"x": x}), 1e-6)
        assert engine._shortcut is not None
    assert engine.run({"x": normal(0, 2)})["chances"] == []
    with mock.patch.object(executor, "run", side_effect=AssertionError):
        for x in (normal(1, 2), normal(5, 2), -normal(1, 2)):
            assert_same(list(engine.run({"x": x}).values()), in_onnxruntime(model, {"x": x}), 1e-6)


@pytest.mark.parametrize("model", [NUMBERED, NAMED])
def test_a_session_describes_maps(model):
    ours, theirs = (x.InferenceSession(model).get_outputs()[1] for x in (lamella.ort, onnxruntime))
    assert (ours.type, ours.shape) == (theirs.type, theirs.shape)


def test_commands_show_and_save_maps(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "m.onnx").write_bytes(NAMED)
    np.save("x.npy", x := normal(3, 2))

    def typed(line):
        with pytest.raises(SystemExit) as ending:
            main(line.split())
        assert not ending.value.code
        return capsys.readouterr().out

    assert "sequence of maps from string to float32" in typed("inspect m.onnx")
    assert "chances.dog" in typed("run m.onnx x.npy -o y.npz")
    assert "dog" in typed("run m.onnx x.npy --top 2")
    typed("compare m.onnx x.npy")
    typed("batch m.onnx x.npy --out results")
    expected = [row["dog"] for row in in_onnxruntime(NAMED, {"x": x})[1]]
    for path in ("y.npz", *(tmp_path / "results").glob("*.npz")):
        np.testing.assert_allclose(np.load(path)["chances.dog"], expected, 1e-5)


@pytest.mark.parametrize(
    ("keys", "vocabulary", "given"),
    [
        (STRING, {"string_vocabulary": ["b", "c", "a"]}, {"a": 1.5, "b": 2.0, "z": 3.0}),
        (INTEGER, {"int64_vocabulary": [7, 3]}, {3: 0.1}),
    ],
)
def test_dict_vectorizer(keys, vocabulary, given):
    check(model_of("DictVectorizer", map_of(keys, FLOAT), **vocabulary), given, backends=["cpu"])


@pytest.mark.parametrize("form", ["DENSE", "SPARSE"])
@pytest.mark.parametrize("target", ["TO_FLOAT", "TO_INT64", "TO_STRING"])
def test_cast_map(target, form):
    model = model_of("CastMap", map_of(INTEGER, FLOAT), cast_to=target, map_form=form, max_map=5)
    check(model, {3: 1.5, 0: -2.0, 9: 4.0}, backends=["cpu"])


@pytest.mark.parametrize(
    ("name", "values", "settings", "given", "expected"),
    [
        ("DictVectorizer", INTEGER, {"int64_vocabulary": [7, 3]}, {3: 2**60 + 1}, [0, 2**60 + 1]),
        ("DictVectorizer", STRING, {"int64_vocabulary": [7, 3]}, {3: "x"}, ["", "x"]),
        ("CastMap", STRING, {}, {2: "7.5", 1: "-3"}, [-3, 7.5]),
        ("CastMap", STRING, {"cast_to": "TO_INT64"}, {2: "7", 1: "-3"}, [-3, 7]),
    ],
)
def test_maps_that_onnxruntime_cannot_be_fed(name, values, settings, given, expected):
    engine = lamella.compile(model_of(name, map_of(INTEGER, values), **settings))
    assert engine.run({"x0": given})["y0"].tolist() == [expected]


def test_maps_are_checked():
    model = model_of("DictVectorizer", map_of(STRING, FLOAT), string_vocabulary=["a", "b"])
    engine = lamella.compile(model)
    assert engine.run({"x0": [{"b": 2}]})["y0"].tolist() == [[0, 2]]
    assert engine.run({"x0": {}})["y0"].tolist() == [[0, 0]]
    for wrong in ({1: 2.0}, {"a": "b"}, np.zeros(2), [{}, {}]):
        with pytest.raises(lamella.InputError, match="map from string to float32"):
            engine.run({"x0": wrong})
