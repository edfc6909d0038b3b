"""The 8-bit LSTM step, against its definition on exact integer sums."""

import numpy as np
import pytest

import lamella
from lamella import ModelError, layers
from tests.support.saving import assert_survives

RANDOM = np.random.default_rng(0)
WEIGHTS = {
    "weights": RANDOM.integers(0, 256, (24, 5), np.uint8),
    "recurrence": RANDOM.integers(0, 256, (24, 6), np.uint8),
    "bias": RANDOM.integers(-9000, 9000, 24, np.int32),
    "scale": 0.03,
    "zero_point": 110,
}


def lstm(**changes):
    network = lamella.Network()
    forms = (("data", 5, "uint8"), ("cell", 6, "int16"), ("previous", 6, "uint8"))
    inputs = [network.add_input(name, ("n", width), dtype) for name, width, dtype in forms]
    cell, output = layers.add_quantized_lstm(network, *inputs, **WEIGHTS | changes)
    network.add_output("cell", cell)
    network.add_output("output", output)
    return network


@pytest.mark.parametrize("backend", ["reference", "cpu"])
def test_a_step_is_within_one_code(backend):
    random = np.random.default_rng(1)
    data, previous = (random.integers(0, 256, (50, width), np.uint8) for width in (5, 6))
    cell = random.integers(-(2**15), 2**15, (50, 6), np.int16) >> random.integers(0, 5, 6, np.int16)
    matrix = np.hstack([WEIGHTS["weights"], WEIGHTS["recurrence"]]).astype(int) - 110
    sums = (np.hstack([data, previous]).astype(int) - 128) @ matrix.T + WEIGHTS["bias"]
    gates = np.clip(np.rint(sums * 0.03 / 128 * 4096), -(2**15), 2**15 - 1) / 4096
    enter, forget, _, leave = np.hsplit(1 / (1 + np.exp(-gates)), 4)
    new = forget * cell + enter * np.tanh(gates[:, 12:18]) * 2048
    new = np.clip(np.rint(new), -(2**15), 2**15 - 1)
    output = np.clip(np.rint(leave * np.tanh(new / 2048) * 128) + 128, 0, 255)

    engine = lamella.compile(lstm(), backends=[backend])
    found = engine.run({"data": data, "cell": cell, "previous": previous})
    assert (found["cell"].dtype, found["output"].dtype) == (np.int16, np.uint8)
    assert abs(found["cell"] - new).max() <= 1 and abs(found["output"] - output).max() <= 1


def test_a_step_survives_saving():
    random = np.random.default_rng(2)
    data, previous = (random.integers(0, 256, (3, width), np.uint8) for width in (5, 6))
    cell = random.integers(-4000, 4000, (3, 6), np.int16)
    assert_survives(lstm(), {"data": data, "cell": cell, "previous": previous})


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"bias": np.zeros(24)}, "must be uint8, uint8 and int32"),
        ({"recurrence": WEIGHTS["weights"]}, "must have the shapes"),
        ({"scale": 0}, "positive"),
        ({"zero_point": 256}, "zero point"),
    ],
)
def test_wrong_weights_are_explained(changes, message):
    with pytest.raises(ModelError, match=message):
        lstm(**changes)
