"""The page of guarantees, and the promises on it that no single module keeps."""

import re
from pathlib import Path

import numpy as np
import pytest

import lamella
from tests.support.onnx_graph import Graph

ROOT = Path(__file__).parent.parent


def test_every_test_that_the_page_names_exists():
    named = re.findall(r"`(test_\w+)`", (ROOT / "docs" / "guarantees.md").read_text("utf-8"))
    source = "".join(path.read_text("utf-8") for path in (ROOT / "tests").rglob("test_*.py"))
    assert named
    assert not set(named) - set(re.findall(r"^def (test_\w+)", source, re.MULTILINE))


def test_no_text_of_a_model_reaches_generated_code(monkeypatch, capsys):
    """Neither the kernels nor the Python that replays sizes."""
    text = "}\n'\"; raise SystemExit('marker') #"
    g = Graph()
    y = g.Relu(g.input((text, 2), 3) @ g.weights(3, 3), name=text)
    monkeypatch.setenv("LAMELLA_DEBUG", "3")
    sources = []
    monkeypatch.setattr(
        "lamella.sizes.replay.exec",
        lambda *call: sources.append(call[0]) or exec(*call),
        raising=False,
    )
    assert lamella.compile(g.model(y)).run(g.feed)[y.name].shape == (2, 3)
    kernels = re.findall(r"^define .*?^}$", capsys.readouterr().err, re.DOTALL | re.MULTILINE)
    assert kernels
    assert sources
    assert "marker" not in "".join(kernels + sources)


NETWORK = """{}<net version="11"><layers>
    <layer id="0" name="{}" type="Parameter" version="opset1"><data shape="1" element_type="f32"/>
        <output><port id="0"><dim>1</dim></port></output></layer>
    <layer id="1" name="y" type="Result" version="opset1"><input><port id="0"/></input></layer>
</layers><edges><edge from-layer="0" from-port="0" to-layer="1" to-port="0"/></edges></net>"""


@pytest.mark.parametrize("kind", ["a file", "a billion"])
def test_xml_entities_are_inert(kind, tmp_path):
    plain = lamella.compile(NETWORK.format("", "x").encode())
    assert next(iter(plain.run({"x": np.float32([2])}).values())) == 2
    (secret := tmp_path / "secret").write_text("swordfish")
    entities = f'<!ENTITY e9 SYSTEM "{secret.as_uri()}">'
    if kind == "a billion":
        entities = "".join(f'<!ENTITY e{n + 1} "{f"&e{n};" * 10}">' for n in range(9))
    declaration = f'<!DOCTYPE net [<!ENTITY e0 "ha">{entities}]>'
    with pytest.raises(lamella.ModelError, match=r"(?i)entit|DTD|doctype") as caught:
        lamella.load(NETWORK.format(declaration, "&e9;").encode(), format="openvino")
    assert "swordfish" not in str(caught.value)
