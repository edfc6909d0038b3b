"""A folder of tiny models and inputs, and a way to type commands in it."""

import shlex
from typing import NamedTuple

import numpy as np
import onnx
import pytest
from PIL import Image

from lamella.cli import main

MODELS = {
    # Its classes are red, green and blue.
    "colours": """(float[batch, 3, height, width] image) => (float[batch, 3] scores)
        { pooled = GlobalAveragePool(image) scores = Flatten(pooled) }""",
    "subtract": "(float[n, m] a, float[n, m] b) => (float[n, m] file) { file = Sub(a, b) }",
    "relu": "(float[n, c, h, w] x) => (float[n, c, h, w] y) { y = Relu(x) }",
    "square": "(float[1, 3, h, w] x) => (float[1, 3, h, w] y) { y = MatMul(x, x) }",
    "unknown": "(float[1] x) => (float[1] y) { y = vendor.Mystery(x) }",
}


class Outcome(NamedTuple):
    code: int
    out: str
    err: str


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, graph in MODELS.items():
        text = f'<ir_version: 8, opset_import: ["": 17, "vendor": 1]> {name} {graph}'
        onnx.save(onnx.parser.parse_model(text), f"{name}.onnx")
    Image.new("RGB", (8, 6), "lime").save("green.png")
    Image.new("RGB", (5, 7), "blue").save("blue.png")
    (tmp_path / "labels.txt").write_text("red\ngreen\nblue\n")
    a, b = np.float32([[5, 7, 9]]), np.float32([[1, 2, 3]])
    np.save("a.npy", a)
    np.save("b.npy", b)
    np.savez("both.npz", b=b, a=a)
    np.savez("unnamed.npz", a)
    return tmp_path


@pytest.fixture
def lamella(folder, capsys):
    def type_command(line):
        with pytest.raises(SystemExit) as ending:
            main(shlex.split(line))
        return Outcome(ending.value.code, *capsys.readouterr())

    return type_command
