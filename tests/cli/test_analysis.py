"""`lamella inspect`, `draw`, `profile` and `compare`."""

import json
import re

import numpy as np
import pytest

from lamella import layers


def test_inspect(lamella):
    outcome = lamella("inspect colours.onnx --shape 2x3x10x10 --layers")
    assert outcome.code == 0
    assert re.search(r"pooled +GlobalAveragePool +float32\[2, 3, 1, 1\] +600 FLOP", outcome.out)
    assert "2.45 kB summed" in outcome.out
    assert json.loads(lamella("inspect colours.onnx green.png --json").out)["flops"] == 8 * 6 * 3


def test_inspect_one_layer(lamella):
    line = "inspect subtract.onnx --shape m=5 --layer file --backend reference"
    assert re.search(r"runs in +reference", lamella(line).out)
    assert json.loads(lamella(f"{line} --json").out)["outputs"][0]["shape"] == [1, 5]


def test_inspect_lists_blockers_and_says_what_is_missing(lamella):
    assert "layer 'y' (Mystery): the operator is unknown" in lamella("inspect unknown.onnx").out
    outcome = lamella("inspect colours.onnx")
    assert outcome.code == 0
    assert "--shape image=1x3x128x128" in outcome.err


@pytest.mark.parametrize(
    "command", ["run", "batch", "bench", "inspect", "draw", "profile", "compare"]
)
def test_a_model_in_two_files(lamella, folder, command):
    layer = "[convolutional]\nfilters=1\nsize=1\nstride=1\nactivation=linear\n"
    (folder / "net.cfg").write_text(f"[net]\nwidth=2\nheight=2\nchannels=3\n{layer}")
    header, bias_and_weights = np.int32([0, 2, 0, 0, 0]), np.float32([1, 0, 5, 0])
    (folder / "trained.weights").write_bytes(header.tobytes() + bias_and_weights.tobytes())
    extra = {"run": "--scale 1", "batch": "--out results", "bench": "--runs 1"}.get(command, "")
    line = f"{command} net.cfg green.png {extra} --backend reference --weights"
    outcome = lamella(f"{line} trained.weights")
    assert outcome.code == 0
    assert command != "run" or "6 6 6 6" in outcome.out
    assert "missing.weights" in lamella(f"{line} missing.weights").err


def test_draw(lamella, folder):
    assert lamella("draw colours.onnx").out.startswith("digraph")
    boxes = json.loads(lamella("draw subtract.onnx --json -o net.svg").out)["boxes"]
    assert [box["layers"] for box in boxes] == [[], [], ["file"], []]
    assert "file (Sub)" in (folder / "net.svg").read_text()


def test_profile(lamella, folder):
    outcome = lamella("profile colours.onnx green.png --top 1 --trace t.json --html r.html")
    assert outcome.code == 0
    assert outcome.out.count("cpu ") == 1
    assert json.loads((folder / "t.json").read_text())["traceEvents"]
    assert "Profile of colours.onnx" in (folder / "r.html").read_text()
    found = json.loads(lamella("profile subtract.onnx both.npz --backend reference --json").out)
    assert [(step["layers"], step["flops"]) for step in found["steps"]] == [(["file"], 3)]


def test_compare(lamella, monkeypatch):
    outcome = lamella("compare subtract.onnx both.npz --layers")
    assert (outcome.code, "no layer departs" in outcome.out) == (0, True)
    real = layers.Elementwise.formula
    monkeypatch.setattr(layers.Elementwise, "formula", lambda x, xs, d: real(x, xs[::-1], d))
    outcome = lamella("compare subtract.onnx both.npz")
    assert (outcome.code, "layer 'file' (Sub) is the first" in outcome.out) == (1, True)
    assert json.loads(lamella("compare subtract.onnx both.npz --json").out)["first"]["error"] == 2


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("inspect missing.onnx", "missing.onnx"),
        ("inspect colours.onnx --layer poled", "did you mean 'pooled'"),
        ("inspect colours.onnx --shape 1x4x8x8", "'image'"),
        ("inspect colours.onnx --weights relu.onnx", "second file"),
        ("draw colours.onnx -o net.png", "ends in .svg"),
        ("profile colours.onnx", "--shape"),
        ("profile colours.onnx green.png --html colours.onnx", "ends in .html"),
        ("profile colours.onnx --trace green.png", "ends in .json"),
        ("inspect green.png colours.onnx", "the model comes first"),
        ("profile colours.onnx green.png --html nowhere/r.html", "no folder"),
        ("profile colours.onnx green.png --precision fp8", "choose from"),
        ("compare unknown.onnx", "Mystery"),
        ("compare colours.onnx green.png --tolerance -1", "from 0 up"),
    ],
)
def test_mistakes(lamella, line, message):
    outcome = lamella(line)
    assert (outcome.code, outcome.out) == (1, "")
    assert message in outcome.err
