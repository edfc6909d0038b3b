"""`lamella bench`, and how it settles open sizes."""

import re

import pytest


@pytest.mark.parametrize(
    ("arguments", "shapes"),
    [
        ("colours.onnx --shape 2x3x8x6", ["[2, 3, 8, 6]"]),
        ("colours.onnx --shape 'image=[2, 3, 8, 6]'", ["[2, 3, 8, 6]"]),
        ("colours.onnx --shape height=4 --shape width=5", ["[1, 3, 4, 5]"]),
        ("colours.onnx green.png", ["[1, 3, 6, 8]"]),
        ("subtract.onnx --shape a=2,7", ["[2, 7]", "[2, 7]"]),
        ("subtract.onnx a=a.npy", ["[1, 3]", "[1, 3]"]),
    ],
)
def test_sizes(lamella, arguments, shapes):
    outcome = lamella(f"bench {arguments} --runs 3")
    assert outcome.code == 0
    assert re.findall(r"float32(.*)", outcome.out) == shapes
    assert re.search(r"median +[\d.]+ m?s over 3 runs", outcome.out)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("colours.onnx", "as in --shape image=1x3x128x128"),
        ("colours.onnx --shape 1x3x-8x8", "--shape takes sizes"),
        ("colours.onnx --shape 1x4x8x8", "'image'"),
        ("colours.onnx --shape depth=3", "fits nothing"),
        ("colours.onnx --shape 999999999x3x999999999x999999999", "too large"),
        ("colours.onnx green.png --shape 1x3x8x8", "both a value and a shape"),
        ("colours.onnx green.png blue.png", "one set of inputs"),
        ("subtract.onnx --shape 2x2", "fits nothing"),
    ],
)
def test_mistakes(lamella, arguments, message):
    outcome = lamella(f"bench {arguments}")
    assert (outcome.code, outcome.out) == (1, "")
    assert message in outcome.err
