"""Small cases of the faults that scripts/fuzz.py has found, and a short run of it."""

import re
import subprocess
import sys

import ml_dtypes
import numpy as np
import pytest

import lamella
from tests.support.onnx_graph import Graph
from tests.support.serving import ROOT, dense


@pytest.mark.parametrize(("operator", "expected"), [("ReduceMax", 7), ("ReduceMin", -8)])
def test_the_extremes_of_4_bit_integers(operator, expected):
    g = Graph()
    y = g.node(operator, g.input(value=np.array([3, -8, 7], ml_dtypes.int4)))
    assert lamella.compile(g.model(y)).run(g.feed)[y.name].tolist() == [expected]


def test_a_transposed_convolution_of_a_huge_stride():
    g = Graph()
    x, weights, bias = g.input(1, 2, 1, 1), g.weights(2, 2, 1, 1), g.weights(2)
    with pytest.raises(lamella.ModelError, match="tensor_bytes"):
        lamella.compile(g.model(g.ConvTranspose(x, weights, bias, strides=[2**31 - 1] * 2)))


def test_resizing_4_bit_integers():
    g = Graph()
    x = g.input(value=np.array([[-8, 4]], ml_dtypes.int4))
    y = g.Resize(x, None, None, [1, 4], mode="linear")
    assert lamella.compile(g.model(y)).run(g.feed)[y.name].tolist() == [[-8, -5, 1, 4]]


def test_complex_numbers_move_but_are_no_floats():
    g = Graph()
    x = g.input(value=np.array([[1j, 2]], np.complex64))
    y = g.Transpose(g.Concat(x, x, axis=0))
    assert lamella.compile(g.model(y)).run(g.feed)[y.name].tolist() == [[1j, 1j], [2, 2]]
    with pytest.raises(lamella.ModelError, match="needs float values, but got complex64"):
        lamella.compile(g.model(g.Floor(x)))


def test_a_slip_that_no_check_foresaw_is_still_a_lamella_error(monkeypatch):
    engine = lamella.compile(dense()[0], backends=["reference"])
    monkeypatch.setattr(lamella.layers.MatMul, "forward", lambda self, inputs: [][0])
    with pytest.raises(lamella.ModelError, match="IndexError while running") as caught:
        engine.run({"x0": np.ones((1, 8))})
    assert isinstance(caught.value.__cause__, IndexError)


@pytest.mark.slow
def test_a_short_run_finds_no_fault(tmp_path):
    (seed := tmp_path / "seeds" / "onnx" / "dense").mkdir(parents=True)
    (seed / "0").write_bytes(dense()[0])
    command = [sys.executable, "scripts/fuzz.py", "onnx", "--seconds", "0.01", "--folder", tmp_path]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert re.search(r"\d+ result\n", done.stdout)
    assert re.search(r"\d+ refused by load\n", done.stdout)
