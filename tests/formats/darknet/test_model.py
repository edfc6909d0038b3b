"""Darknet's files: how people save them, and what is said about bad ones."""

import struct

import pytest

import lamella
from benchmarks.generated import darknet_weights
from lamella import ModelError, UnsupportedError
from lamella.graph import registry
from tests.support.caffe_text import normal
from tests.support.opencv_models import (
    assert_outputs_agree,
    listed_layers,
    opencv_net,
    opencv_outputs,
    run,
)

TEXT = """[net]
width=8
height=8

[convolutional]
filters=6
size=1
activation=leaky

[yolo]
mask=1
anchors=3,4,6,5
classes=1
num=2
"""
CONTENT, INPUTS = darknet_weights([normal(24)]), {"data": normal(1, 3, 4, 6)}


def assert_is_the_model(text, weights=CONTENT):
    network = lamella.load(text if isinstance(text, bytes) else text.encode(), weights)
    expected = opencv_outputs(opencv_net("darknet", TEXT, CONTENT), INPUTS)
    assert_outputs_agree(run(network, INPUTS), expected)


@pytest.mark.parametrize(
    "text",
    [
        TEXT.replace("\n", "\r\n"),
        TEXT.replace("\n", "\r"),
        "\ufeff# 测试\n; note\n" + TEXT.replace("\n", "  # = [x]\n"),
        ("# caf\xe9\n" + TEXT).encode("latin-1"),
        TEXT.encode("utf-16"),
        TEXT.replace("=", " =\t").replace(",", " ,\xa0").replace("[", "  [ "),
        TEXT.replace("6,5", "6.0,5,").replace("[net]", "[network]").rstrip(),
    ],
    ids=range(7),
)
def test_text_as_people_save_it(text):
    assert_is_the_model(text)


def test_the_old_header_is_shorter():
    assert_is_the_model(TEXT, struct.pack("<4i", 0, 1, 0, 99) + normal(24).tobytes())


def test_without_weights_the_layers_are_listed_but_do_not_run():
    network, net = lamella.load(TEXT.encode()), opencv_net("darknet", TEXT, None)
    assert [name for name, _ in listed_layers(network)] == list(net.getLayerNames())
    with pytest.raises(UnsupportedError, match="no weights"):
        lamella.compile(network)


def test_weights_cut_anywhere_are_refused():
    for length in range(1, len(CONTENT)):
        with pytest.raises(ModelError, match="cut short"):
            lamella.load(TEXT.encode(), CONTENT[:length])


@pytest.mark.parametrize(
    "weights", [darknet_weights([normal(25)]), normal(29).tobytes()], ids=range(2)
)
def test_another_networks_weights_are_refused(weights):
    with pytest.raises(ModelError, match="belongs to another network"):
        lamella.load(TEXT.encode(), weights)


def test_an_unknown_section_is_a_stand_in_until_it_is_registered():
    class Unchanged(lamella.Layer):
        def forward(self, inputs):
            return [inputs[0] * self.factor]

    text = TEXT.replace("[yolo]", "[novel]\nfactor=1\n[yolo]").encode()
    with pytest.raises(UnsupportedError, match="novel"):
        lamella.compile(lamella.load(text, CONTENT))
    with pytest.raises(UnsupportedError, match=r"\[novel\] at line 10"):
        lamella.load(text, darknet_weights([normal(30)]))
    registry.register_layer("novel", Unchanged)
    try:
        outputs = run(lamella.load(text, CONTENT), INPUTS)
    finally:
        registry.unregister_layer("novel")
    assert_outputs_agree(
        outputs, {"yolo_2": opencv_outputs(opencv_net("darknet", TEXT, CONTENT), INPUTS)["yolo_1"]}
    )


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (TEXT.replace("size=1", "size 1"), "line 7: expected"),
        (TEXT.replace("size=1", "size=1.5"), r"line 5, \[convolutional\].*'size'"),
        (TEXT.replace("classes=1", "classes=3"), "need filters=8"),
        (TEXT.replace("mask=1", "mask=2"), "anchor 2"),
        (TEXT.replace("num=2", "num=3"), "6 numbers"),
        (TEXT + "[route]\nlayers=-3", "layer -3"),
        (TEXT[:24], "no layers"),
    ],
    ids=range(7),
)
def test_a_bad_cfg_is_explained(text, message):
    with pytest.raises(ModelError, match=message):
        lamella.load(text.encode(), CONTENT)


def test_a_setting_in_capitals_is_not_passed_over():
    with pytest.raises(lamella.ModelError, match="'Stride' as 'stride'"):
        lamella.load(b"[net]\nB1=0.9\n[maxpool]\nsize=2\nStride=2\n")
