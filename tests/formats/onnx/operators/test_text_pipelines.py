"""onnxruntime's Tokenizer and MurmurHash3, and what skl2onnx builds on them."""

import numpy as np
import pytest
from onnx import helper
from skl2onnx import to_onnx
from skl2onnx.common.data_types import StringTensorType
from sklearn.feature_extraction import FeatureHasher
from sklearn.feature_extraction.text import CountVectorizer, TfidfTransformer, TfidfVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.naive_bayes import MultinomialNB
from sklearn.pipeline import make_pipeline

import lamella
from lamella.formats.onnx.writing import to_model_proto
from tests.support.agreement import assert_agrees, assert_same
from tests.support.onnx_graph import Graph
from tests.support.saving import in_onnxruntime

TEXTS = np.array(
    ["The cat, the hat: abc ab a", "", "Naïve café\n猫と犬 🙂 x_1", "a" * 70 + " it's 42;;b."],
    object,
)


def model_of(name, x, **attributes):
    g = Graph()
    source = g.input(*((f"size{i}", n) for i, n in enumerate(x.shape)), value=x)
    model = g.proto(g.node(name, source, domain="com.microsoft", **attributes))
    model.opset_import.append(helper.make_opsetid("com.microsoft", 1))
    return model


def check(model, *inputs):
    """The model agrees with onnxruntime, and so does the file that Lamella saves of it."""
    feeds = [{model.graph.input[0].name: x} for x in inputs]
    assert_agrees(model.SerializeToString(), *feeds)
    saved = to_model_proto(lamella.load(model.SerializeToString()))
    for feed in feeds:
        assert_same(in_onnxruntime(saved, feed), in_onnxruntime(model, feed), 1e-5)


@pytest.mark.parametrize(
    "attributes",
    [
        {"tokenexp": r"\b\w\w+\b"},
        {"tokenexp": "a|ab|abc", "mark": 1},
        {"tokenexp": r"\pL+", "mincharnum": 3},
        {"tokenexp": "ca|at, |ïv|ve c", "mincharnum": 3},
        {"tokenexp": "(a+)+b|^.|t*"},
        {"tokenexp": ".", "mark": 1},
        {"separators": [""]},
        {"separators": [" ", "[,:;]", "^a", "と"], "mincharnum": 2, "mark": 1},
        {"separators": [r"\s*"]},
    ],
    ids=str,
)
def test_tokenizer(attributes):
    attributes = {"mark": 0, "mincharnum": 1, "pad_value": "#"} | attributes
    check(model_of("Tokenizer", TEXTS, **attributes), TEXTS, TEXTS[1:2])
    check(model_of("Tokenizer", TEXTS.reshape(2, 2), **attributes), TEXTS.reshape(2, 2))


def test_tokenizer_names_what_is_wrong():
    fixed = {"mark": 0, "mincharnum": 1, "pad_value": ""}
    with pytest.raises(lamella.UnsupportedError, match=r"pattern '\(' cannot be read \(missing"):
        lamella.compile(model_of("Tokenizer", TEXTS, tokenexp="(", **fixed).SerializeToString())
    with pytest.raises(lamella.ModelError, match="needs a tokenexp or separators"):
        lamella.compile(model_of("Tokenizer", TEXTS, **fixed).SerializeToString())
    model = model_of("Tokenizer", TEXTS, tokenexp="a", **fixed).SerializeToString()
    with pytest.raises(lamella.InputError, match="not valid Unicode"):
        lamella.compile(model).run({"x0": np.array(["\udc80"], object)})


@pytest.mark.parametrize("dtype", [object, "int32", "uint32", "int64", "float32", "float64"])
@pytest.mark.parametrize("attributes", [{}, {"seed": -7, "positive": 0}], ids=str)
def test_murmur_hash(dtype, attributes):
    x = np.arange(-6, 6).astype(dtype)
    if dtype is object:
        x = np.array(["aé猫\0bcdefghi"[:length] for length in range(12)], object)
    check(model_of("MurmurHash3", x.reshape(3, 4), **attributes), x.reshape(3, 4), x[None, :0])


@pytest.mark.parametrize(
    "steps",
    [
        [CountVectorizer()],
        [TfidfVectorizer(), LogisticRegression()],
        [CountVectorizer(ngram_range=(1, 2)), TfidfTransformer(), MultinomialNB()],
        [TfidfVectorizer(stop_words="english", sublinear_tf=True)],
        [TfidfVectorizer(analyzer="char", ngram_range=(1, 2))],
        [FeatureHasher(16, input_type="string")],
    ],
    ids=lambda steps: "-".join(type(step).__name__ for step in steps),
)
def test_pipelines(steps):
    column = TEXTS[:, None]
    data = column if isinstance(steps[0], FeatureHasher) else TEXTS
    pipeline = make_pipeline(*steps).fit(data, [0, 1, 0, 1])
    model = to_onnx(pipeline, initial_types=[("text", StringTensorType([None, 1]))])
    for node in model.graph.node:
        if node.op_type == "StringNormalizer":  # onnxruntime's default, en_US, may be missing.
            node.attribute.append(helper.make_attribute("locale", "C.UTF-8"))
    check(model, column, column[:1], column[1:2], np.array([["unseen words"]], object))
