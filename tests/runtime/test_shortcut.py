"""A repeated run skips most checks, and must not skip any that would have failed."""

from unittest import mock

import numpy as np
import pytest

import lamella
from lamella import layers
from lamella.runtime import shortcut
from lamella.sizes import Replay

A, B = np.arange(6, dtype=np.float32).reshape(2, 3), np.full((2, 3), 2, np.float32)


def compiled(rows, **options):
    network = lamella.Network()
    a, b = (network.add_input(name, (rows, 3)) for name in "ab")
    network.add_output("negative", network.add(layers.Elementwise("negate"), b))
    network.add_output("difference", network.add(layers.Elementwise("subtract"), a, b))
    return lamella.compile(network, **options)


@pytest.fixture(params=[("rows", 1), ("rows", 20), (2, 1)], ids=["open", "bound", "fixed"])
def engine(request, monkeypatch):
    monkeypatch.setattr(shortcut, "_SHORT_RUN", np.inf)
    rows, runs = request.param
    engine = compiled(rows)
    for _ in range(runs):
        engine.run({"a": A, "b": B})
    flat = getattr(engine._shortcut, "_bound", engine._shortcut)
    assert isinstance(flat, shortcut.Shortcut) == (runs > 1 or rows == 2)
    return engine


@pytest.mark.parametrize(
    "a", [A, np.asfortranarray(A), A[::-1], A.astype(">f4"), A.astype(np.float64), A.tolist()]
)
def test_each_run_has_right_outputs_of_its_own(engine, a):
    first, second = engine.run({"b": B, "a": a}), engine.run({"a": B, "b": A})
    assert list(first) == ["negative", "difference"]
    np.testing.assert_equal(first, {"negative": -B, "difference": np.array(a) - B})
    np.testing.assert_equal(second, {"negative": -A, "difference": B - A})


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ({"a": A}, "'b' is missing"),
        ({"a": A, "c": B}, "no input 'c'"),
        ({"a": A, "b": B, "c": B}, "no input 'c'"),
        ({"a": A, "b": B[:, :2]}, "axis 1"),
        ({"a": A, "b": B.view(np.int32)}, "must be float32"),
        ([A, B], "expected a dict"),
    ],
)
def test_bad_inputs_are_still_refused(engine, inputs, message):
    with pytest.raises(lamella.InputError, match=message):
        engine.run(inputs)


@pytest.mark.parametrize("engine", [("rows", 1), ("rows", 20)], indirect=True)
def test_new_sizes_are_worked_out_natively(engine):
    with mock.patch.object(Replay, "__call__", side_effect=AssertionError):
        for rows in (3, 70, 20_000, 5):
            a = np.arange(rows * 3, dtype=np.float32).reshape(rows, 3)
            outputs = engine.run({"a": a, "b": 3 * a})
            np.testing.assert_equal(outputs, {"negative": -3 * a, "difference": -2 * a})


@pytest.mark.parametrize("engine", [("rows", 1), ("rows", 20)], indirect=True)
def test_sizes_that_do_not_fit_each_other_are_refused(engine):
    with pytest.raises(lamella.InputError, match="2 and 5 do not broadcast"):
        engine.run({"a": A, "b": np.ones((5, 3), np.float32)})
    np.testing.assert_equal(engine.run({"a": A, "b": B})["difference"], A - B)


def test_outputs_at_a_new_size_count_towards_the_memory_limit():
    engine = compiled("rows", limits=lamella.Limits(memory_bytes=1 << 20))
    engine.run({"a": A, "b": B})
    large = np.ones((60_000, 3), np.float32)
    with pytest.raises(lamella.InputError, match="memory_bytes"):
        engine.run({"a": large, "b": large})
