import os
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

import lamella
from lamella import layers
from lamella.formats import saving
from tests.support.agreement import assert_same
from tests.support.saving import computed, in_onnxruntime, normal

FEED = {"x": normal(2, 200)}


def dense(seed=0):
    network = lamella.Network()
    x, weights = network.add_input("x", ("n", 200)), normal(100, 200, seed=seed).T
    network.add_output("y", network.add(layers.MatMul(), x, weights, normal(100)))
    return network


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.mark.parametrize(
    ("limit", "names"), [(2**30, ["模型.onnx"]), (50_000, ["模型.onnx", "模型.onnx.data"])]
)
def test_weights_go_outside_only_past_the_limit(tmp_path, monkeypatch, limit, names):
    monkeypatch.setattr(saving, "LARGEST", limit)
    for seed in (0, 1):
        lamella.save(dense(seed), tmp_path / names[0])
        assert sorted(os.listdir(tmp_path)) == names
        expected = computed(dense(seed), FEED)
        assert_same(computed(lamella.load(tmp_path / names[0]), FEED), expected, 1e-4)
        assert_same(in_onnxruntime(tmp_path / names[0], FEED), expected, 1e-4)


@pytest.mark.parametrize("dtype", [ml_dtypes.int4, ml_dtypes.bfloat16, bool, object])
def test_every_kind_of_element_survives_outside(tmp_path, dtype):
    values = (np.arange(2001) % 7).astype(str if dtype is object else int).astype(dtype)
    network = lamella.Network()
    network.add_output("y", network.add_constant(values))
    lamella.save(network, tmp_path / "m.onnx", external_data=True)
    assert computed(lamella.load(tmp_path / "m.onnx"), {})[0].tolist() == values.tolist()


@pytest.mark.parametrize(
    ("external", "step"), [(False, 0), (True, 0), (True, 1), (True, 2), (True, 3)]
)
def test_a_failure_leaves_what_was_there(tmp_path, monkeypatch, external, step):
    lamella.save(dense(), tmp_path / "m.onnx", external_data=external)
    before, replace, calls = contents(tmp_path), Path.replace, iter(range(100))

    def failing(source, target):
        if next(calls) == step:
            raise OSError(28, "No space left on device")
        return replace(source, target)

    monkeypatch.setattr(Path, "replace", failing)
    with pytest.raises(lamella.InputError, match=r"m\.onnx: No space left"):
        lamella.save(dense(1), tmp_path / "m.onnx", external_data=external)
    assert contents(tmp_path) == before


def test_equal_networks_give_equal_files(tmp_path):
    for name in "ab":
        lamella.save(dense(), tmp_path / name)
    assert len(set(contents(tmp_path).values())) == 1


def test_mistakes_are_named_and_write_nothing(tmp_path):
    clash = dense()
    clash.outputs[0].name = "x"
    for network, path, message in [
        (dense(), tmp_path, "not a folder"),
        (dense(), tmp_path / "missing" / "m.onnx", "there is no folder"),
        (dense(), None, "must be text or a Path"),
        (tmp_path / "m.onnx", dense(), "a Network and then a path"),
        (lamella.Network(), tmp_path / "m.onnx", "no outputs"),
        (clash, tmp_path / "m.onnx", "both named 'x'"),
    ]:
        with pytest.raises(lamella.LamellaError, match=message):
            lamella.save(network, path)
    assert not contents(tmp_path)
