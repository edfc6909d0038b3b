"""The size that a Caffe or Darknet file states is the default of every command."""

import json

import numpy as np
import pytest

import lamella as package

FILES = {
    "net.prototxt": """input: "data" input_shape { dim: 10 dim: 3 dim: 4 dim: 12 }
        layer { name: "relu" type: "ReLU" bottom: "data" top: "relu" }""",
    "net.cfg": "[net]\nheight=4\nwidth=12\nchannels=3\n[maxpool]\nsize=1\nstride=1\n",
}


@pytest.fixture(params=FILES)
def model(request, folder):
    (folder / request.param).write_text(FILES[request.param])
    return request.param


def test_pictures_get_it_unless_another_is_asked_for(lamella, model):
    assert "[1, 3, 4, 12]" in lamella(f"run {model} green.png").out
    assert "[1, 3, 5, 2]" in lamella(f"run {model} green.png --size 5x2").out
    assert lamella(f"batch {model} green.png --out results").code == 0
    assert [x.shape for x in np.load("results/green.png.npz").values()] == [(1, 3, 4, 12)]


def test_so_do_made_up_inputs(lamella, model):
    def shape(options):
        return json.loads(lamella(f"inspect {model} --json {options}").out)["inputs"][0]["shape"]

    assert shape("") == [1, 3, 4, 12]
    assert shape("--shape width=7") == [1, 3, 4, 7]
    assert "[1, 3, 4, 12]" in lamella(f"bench {model} --runs 1").out
    assert "[1, 3, 4, 12]" in lamella(f"draw {model}").out
    assert lamella(f"compare {model}").code == 0


def test_it_survives_converting(lamella, model):
    assert lamella(f"convert {model} --out net.onnx").code == 0
    assert "[1, 3, 4, 12]" in lamella("run net.onnx green.png").out
    assert package.load("net.onnx").metadata.properties == {}


@pytest.mark.parametrize("note", ["[", "[1]", '{"x": 3}', '{"x": [1, -2]}', '{"x": "ab"}'])
def test_a_senseless_note_stays_a_property(folder, note):
    network = package.load("relu.onnx")
    network.metadata.properties["lamella.usual_shapes"] = note
    package.save(network, "noted.onnx")
    metadata = package.load("noted.onnx").metadata
    assert (metadata.usual_shapes, list(metadata.properties.values())) == ({}, [note])


def test_a_huge_one_is_refused(lamella, folder):
    (folder / "net.cfg").write_text(FILES["net.cfg"].replace("=4", "=40000").replace("12", "9000"))
    assert "too large to prepare" in lamella("run net.cfg green.png").err
