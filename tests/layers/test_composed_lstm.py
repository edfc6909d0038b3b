"""The LSTM step that docs/building.md composes, against its definition."""

import re
from pathlib import Path

import numpy as np
import pytest

import lamella
from tests.support.building import assert_close, run
from tests.support.saving import assert_survives

BATCH, INPUTS, UNITS = 3, 5, 6


def documented():
    page = (Path(__file__).parents[2] / "docs" / "building.md").read_text(encoding="utf-8")
    names = {"lamella": lamella, "layers": lamella.layers}
    exec(re.search(r"(?s)def add_lstm_step.*?(?=```)", page)[0], names)
    return names["add_lstm_step"]


def by_hand(x, hidden, cell, gates, projection, cell_clip, projection_clip):
    def total(name, seen):
        gate = gates[name]
        y = np.float64(x) @ gate["weights"] + hidden @ gate["recurrence"]
        y += gate.get("peephole", 0) * seen
        if "norm" in gate:
            y = (y - y.mean(1, keepdims=True)) / y.std(1, keepdims=True) * gate["norm"]
        return y + gate["bias"]

    def opening(name, seen):
        return 1 / (1 + np.exp(-total(name, seen)))

    keep = opening("forget", cell)
    admit = opening("input", cell) if "input" in gates else 1 - keep
    cell = keep * cell + admit * np.tanh(total("cell", 0))
    cell = cell.clip(-cell_clip, cell_clip) if cell_clip else cell
    y = opening("output", cell) * np.tanh(cell)
    if projection:
        y = y @ projection[0] + sum(projection[1:])
    return y.clip(-projection_clip, projection_clip) if projection_clip else y, cell


@pytest.mark.parametrize(
    ("coupled", "extras", "projected", "clips"),
    [
        (False, (), 0, (0, 0)),
        (True, ("peephole",), 1, (0.5, 0)),
        (False, ("peephole", "norm"), 2, (0.5, 0.4)),
    ],
)
def test_a_step(coupled, extras, projected, clips):
    random = np.random.default_rng(0)

    def normal(*shape):
        return random.standard_normal(shape, np.float32)

    width = 4 if projected else UNITS
    gates = {
        name: {"weights": normal(INPUTS, UNITS), "recurrence": normal(width, UNITS)}
        | {key: normal(UNITS) for key in ("bias", *extras) if (name, key) != ("cell", "peephole")}
        for name in ("input", "forget", "cell", "output")[coupled:]
    }
    settings = gates, (normal(UNITS, width), normal(width))[:projected], *clips
    feed = {"x": normal(BATCH, INPUTS), "h": normal(BATCH, width), "c": normal(BATCH, UNITS)}
    network = lamella.Network()
    inputs = [network.add_input(name, ("batch", x.shape[1])) for name, x in feed.items()]
    results = documented()(network, *inputs, *settings)
    for name, result in zip(("hidden", "cell"), results, strict=True):
        network.add_output(name, result)

    found = run(network, *feed.values(), backends=["cpu"])
    for value, expected in zip(found, by_hand(*feed.values(), *settings), strict=True):
        assert_close(value, expected)
    assert_survives(network, feed)
