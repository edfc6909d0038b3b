"""What `run` takes, and what it says about the rest."""

import numpy as np
import pytest

import lamella
from lamella import layers


@pytest.fixture(scope="module")
def engine():
    network = lamella.Network()
    table = network.add_input("table", ("rows", 3))
    ids = network.add_input("ids", (None,), "int32")
    network.add_output("picked", network.add(layers.Gather(), table, ids, name="pick"))
    return lamella.compile(network)


TABLE, IDS = np.arange(6, dtype=np.float32).reshape(2, 3), np.int32([1, 0])


@pytest.mark.parametrize(
    ("feed", "message"),
    [
        ([TABLE, IDS], r"expected a dict .* but got list.*'table': float32\[rows, 3\]"),
        ({"table": TABLE}, "input 'ids' is missing"),
        ({"table": TABLE, "id": IDS}, "no input 'id'.*'ids': int32"),
        ({"table": TABLE[0], "ids": IDS}, r"'table' must have rank 2.*\[3\] of rank 1"),
        ({"table": TABLE.T, "ids": IDS}, r"'table' .*\[3, 2\]; give axis 1 the size 3"),
        ({"table": TABLE, "ids": [0.5]}, "'ids' must be int32, but got float64.*astype"),
        ({"table": TABLE > 0, "ids": IDS}, "'table' must be float32, but got bool"),
        ({"table": TABLE, "ids": [2**31]}, "'ids' .* int64 values that do not fit"),
        ({"table": np.full((2, 3), 1e300), "ids": IDS}, "'table' .* values that do not fit"),
        ({"table": [[1.0], [2.0, 3.0]], "ids": IDS}, "'table' cannot be read as an array"),
        ({"table": None, "ids": IDS}, "'table' must be .* but got NoneType"),
        ({"table": TABLE, "ids": [2]}, "'pick'.*2"),
        ({"table": TABLE, "ids": [-3]}, "'pick'.*-3"),
        ({"table": TABLE[:0], "ids": [0]}, "'pick'"),
    ],
)
def test_a_bad_input_is_named_and_the_engine_still_works(engine, feed, message):
    with pytest.raises(lamella.InputError, match=message):
        engine.run(feed)
    assert engine.run({"table": TABLE, "ids": IDS})["picked"].tolist() == TABLE[::-1].tolist()


def test_values_that_fit_are_converted(engine):
    result = engine.run({"ids": [-1], "table": TABLE.astype(np.float64)})["picked"]
    np.testing.assert_array_equal(result, TABLE[1:], strict=True)


def test_outputs_belong_to_the_caller():
    network = lamella.Network()
    x, weight = network.add_input("x", (2,)), network.add_constant(np.float32([1, 2]))
    for name, source in {"a": x, "b": x, "c": weight}.items():
        network.add_output(name, source)
    engine, given = lamella.compile(network), np.float32([3, 4])
    for number, result in enumerate(first := list(engine.run({"x": given}).values())):
        result[:] = number
    assert [y.tolist() for y in first] == [[0, 0], [1, 1], [2, 2]]
    assert [y.tolist() for y in engine.run({"x": given}).values()] == [[3, 4], [3, 4], [1, 2]]
