"""The arguments of `compile`, and the environment variables."""

import numpy as np
import pytest

import lamella
from lamella.backends.cpu.target import host_targets
from tests.support.serving import assert_dense, dense

MODEL, WEIGHTS = dense()


def test_outputs_names_any_tensor_and_drops_what_follows():
    engine = lamella.compile(MODEL, outputs=["MatMul0.0"])
    x = -np.eye(8, dtype=np.float32)
    assert {name: y.tolist() for name, y in engine.run({"x0": x}).items()} == {
        "MatMul0.0": (-WEIGHTS).tolist()
    }
    assert {name for step in engine.steps for name in step.layers} == {"MatMul0"}


def test_shapes_fixes_open_sizes():
    assert lamella.compile(MODEL).outputs[0].shape == ("rows", 8)
    engine = lamella.compile(MODEL, shapes={"x0": (5, None)})
    assert engine.inputs[0].shape == engine.outputs[0].shape == (5, 8)
    assert_dense(engine, WEIGHTS, 5)
    with pytest.raises(lamella.InputError, match="give axis 0 the size 5"):
        assert_dense(engine, WEIGHTS, 4)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"outputs": ["MatMul0.1"]}, "no tensor 'MatMul0.1'.*did you mean 'MatMul0.0'"),
        ({"shapes": {"x": (1, 8)}}, r"shapes names 'x'.*\['x0'\]"),
        ({"shapes": {"x0": (1, 9)}}, "give axis 1 the size 8"),
        ({"shapes": {"x0": (8,)}}, "must have rank 2"),
        ({"shapes": {"x0": (-1, 8)}}, "whole numbers from 0 up"),
        ({"threads": 0}, "threads is 0"),
        ({"precision": "int3"}, "choose from fp32"),
        ({"limits": {"layers": 5}}, "pass a lamella.Limits"),
    ],
)
def test_a_bad_argument_is_explained(options, message):
    with pytest.raises(lamella.InputError, match=message):
        lamella.compile(MODEL, **options)


def test_editing_a_network_does_not_change_its_engine():
    network = lamella.load(MODEL)
    engine = lamella.compile(network)
    network.layer("c0").value = 0 * WEIGHTS
    assert_dense(engine, WEIGHTS)


@pytest.mark.parametrize("level", range(4))
def test_each_debug_level_adds_to_the_one_below(level, monkeypatch, capsys):
    network = lamella.load(MODEL)
    same = network.add(lamella.layers.Identity(), network.outputs[0].sources[0])
    network.add_output("same", same)
    monkeypatch.setenv("LAMELLA_DEBUG", str(level))
    lamella.compile(network)
    output, errors = capsys.readouterr()
    marks = ("lamella: cpu matmul", "lamella: rewrite 1:", "define void @lamella_")
    assert [mark in errors for mark in marks] == [level > number for number in range(3)]
    assert not output


@pytest.mark.parametrize("target", host_targets(), ids=lambda target: target.name)
def test_the_instruction_set_can_be_capped(target, monkeypatch):
    monkeypatch.setenv("LAMELLA_CPU", target.name)
    engine = lamella.compile(MODEL)
    assert {step.kernel.rpartition(".")[2] for step in engine.steps} == {target.name}
    assert_dense(engine, WEIGHTS)


@pytest.mark.parametrize("variable", ["LAMELLA_CPU", "LAMELLA_DEBUG"])
def test_a_bad_setting_is_explained(variable, monkeypatch):
    monkeypatch.setenv(variable, "fast")
    with pytest.raises(lamella.LamellaError, match=f"{variable} is 'fast'"):
        lamella.compile(MODEL)
