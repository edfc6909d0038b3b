import numpy as np
import pytest
from onnx import helper, numpy_helper

import lamella
from tests.support.agreement import assert_agrees, assert_same, results
from tests.support.onnx_graph import Graph


def model_of(g, name, *inputs, **attributes):
    model = g.proto(g.node(name, *inputs, domain="ai.onnx.ml", **attributes))
    model.opset_import.append(helper.make_opsetid("ai.onnx.ml", 5))
    return model.SerializeToString()


@pytest.mark.parametrize(
    ("name", "inputs", "attributes"),
    [
        ("ArrayFeatureExtractor", [[1.0, 2.0, 3.0], [2, 0]], {}),
        ("ArrayFeatureExtractor", [[[1, 2, 3], [4, 5, 6]], [[2], [0]]], {}),
        ("Binarizer", [[0.5, 1.0, 1.5]], {"threshold": 1.0}),
        ("LabelEncoder", [[3, 1, 9]], {"keys_int64s": [1, 3], "values_strings": ["a", "b"]}),
        (
            "LabelEncoder",
            [[np.nan, 2.0, 5.0]],
            {"keys_floats": [2.0, np.nan], "values_int64s": [7, 8], "default_int64": 4},
        ),
    ],
)
def test_agrees(name, inputs, attributes):
    g = Graph()
    assert_agrees(model_of(g, name, *(g.input(value=x) for x in inputs), **attributes), g.feed)


def forest(g, **changes):
    """Two trees of three splits each."""
    x = g.random.integers(0, 4, (60, 3)).astype("f")
    x[::7, 0] = np.nan
    attributes = {
        "n_targets": 2,
        "tree_roots": [0, 3],
        "nodes_modes": numpy_helper.from_array(np.uint8([0, 1, 2, 3, 4, 6])),
        "nodes_splits": numpy_helper.from_array(np.float32([1, 2, 2, 1, 3, 0])),
        "membership_values": numpy_helper.from_array(np.float32([0, 2, np.nan])),
        "nodes_featureids": [0, 1, 2, 0, 1, 2],
        "nodes_missing_value_tracks_true": [1, 0, 0, 0, 0, 0],
        "nodes_truenodeids": [1, 0, 2, 4, 4, 6],
        "nodes_falsenodeids": [2, 1, 3, 5, 5, 7],
        "nodes_trueleafs": [0, 1, 1, 0, 1, 1],
        "nodes_falseleafs": [0, 1, 1, 0, 1, 1],
        "leaf_targetids": [0, 1, 1, 0, 0, 1, 0, 1],
        "leaf_weights": numpy_helper.from_array(g.random.standard_normal(8, np.float32)),
    }
    return model_of(g, "TreeEnsemble", g.input(value=x), **attributes | changes)


@pytest.mark.parametrize("function", range(4))
def test_trees(function):
    g = Graph()
    assert_agrees(forest(g, aggregate_function=function), g.feed)


def test_transformed_scores():
    """These follow the schema: onnxruntime swaps the codes of softmax and the logistic."""
    graphs = [Graph() for _ in range(3)]
    plain, softmax, logistic = (
        results(forest(g, post_transform=code), g.feed)[0] for code, g in enumerate(graphs)
    )
    assert_same(softmax, np.exp(plain) / np.exp(plain).sum(1, keepdims=True), 1e-6)
    assert_same(logistic, 1 / (1 + np.exp(-plain)), 1e-6)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"nodes_truenodeids": [0, 0, 2, 4, 4, 6]}, "cycle"),
        ({"tree_roots": [6]}, "does not exist"),
        ({"nodes_featureids": [0, 1, 2, 0, 1, 3]}, "feature 3"),
        ({"nodes_featureids": [0]}, "equally long"),
        ({"n_targets": 1}, "one of 1 targets"),
    ],
)
def test_damaged_trees(changes, message):
    g = Graph()
    with pytest.raises(lamella.LamellaError, match=message):
        results(forest(g, **changes), g.feed)
