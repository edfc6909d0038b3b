import numpy as np
import pytest

import lamella
from tests.support.single_node import Case, Fed, normal

GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}


def cell(name, direction="forward", lengths=None, full=True, peepholes=False, **attributes):
    count, rows = 1 + (direction == "bidirectional"), GATES[name] * 5
    first = attributes.get("layout")
    states = [(3, count, 5) if first else (count, 3, 5)] * (1 + (name == "LSTM"))
    inputs = [(3, 4, 2) if first else (4, 3, 2), normal(count, rows, 2), normal(count, rows, 5) / 2]
    if full:
        inputs += [normal(count, 2 * rows), lengths and Fed(lengths, np.int32), *states]
    inputs += [normal(count, 15)] * peepholes
    outputs = 1 + len(states)
    return Case(name, *inputs, outputs=outputs, direction=direction, hidden_size=5, **attributes)


CASES = [
    *(cell(name, full=False) for name in GATES),
    *(cell(name, "reverse", clip=0.7) for name in GATES),
    *(cell(name, "bidirectional", [2, 4, 0]) for name in GATES),
    *(cell(name, layout=1, oracle="standard") for name in GATES),
    cell("GRU", "bidirectional", [1, 4, 3], linear_before_reset=1),
    cell("LSTM", "bidirectional", [1, 4, 3], peepholes=True),
    cell("LSTM", input_forget=1),
    cell("RNN", "bidirectional", activations=["Relu", "Softsign"]),
    cell(
        "LSTM",
        activations=["HardSigmoid", "LeakyRelu", "ScaledTanh"],
        activation_alpha=[0.3, 0.1, 1.5],
        activation_beta=[0.4, 0.6],
    ),
]


@pytest.mark.parametrize("case", CASES, ids=str)
def test_agrees_with_the_oracle(case):
    case.check()


@pytest.mark.parametrize(
    ("case", "error", "message"),
    [
        (cell("GRU", lengths=[1, 5, 2]), lamella.InputError, r"must lie in \[0, 4\]"),
        (cell("GRU", lengths=[1, 2]), lamella.ModelError, "the lengths must have the shape"),
        (cell("GRU", activations=["Tanh"]), lamella.ModelError, "needs 2 activations"),
        (cell("RNN", activations=["Sine"]), lamella.UnsupportedError, "'Sine' is unknown"),
    ],
    ids=str,
)
def test_mistakes_are_named(case, error, message):
    with pytest.raises(error, match=message):
        case.run()
