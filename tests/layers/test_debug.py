"""The lines that Debug prints."""

import json

import numpy as np

import lamella
from lamella import layers
from tests.support.building import assert_close, dense_relu, normal


def printed(capsys):
    return [json.loads(line) for line in capsys.readouterr().out.splitlines()]


def test_watching_prints_every_tensor_on_every_run(capsys):
    (network, weights, bias), x = dense_relu(), normal(2, 3)
    assert len(layers.Debug.watch(network)) == 3 and layers.Debug.watch(network) == []
    engine, dense = lamella.compile(network), x @ weights + bias
    for _ in range(2):
        assert_close(engine.run({"x": x})["y"], np.maximum(dense, 0))
        lines = printed(capsys)
        assert [line["layerName"] for line in lines] == ["x", "dense", "relu"]
    line = lines[1]
    assert (line["layerGuid"], line["outputSlot"]) == (network.layer("dense").guid, 0)
    assert_close(np.array(line["data"]), dense)
    assert_close(np.array([line["min"], line["max"]]), [dense.min(), dense.max()])
    assert line["shape"] == [2, 4]


def test_odd_tensors_are_still_json(capsys):
    for x in (np.array([1, np.inf], np.float16), np.zeros((0, 2)), np.array(["a"]), True):
        layers.Debug().run(x)
    found = [(line["min"], line["max"], line["data"]) for line in printed(capsys)]
    assert found == [(1, None, [1, None]), (None, None, []), (None, None, ["a"]), (True,) * 3]
