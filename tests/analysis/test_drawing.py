"""Pictures, read back by Graphviz and by an XML parser."""

import itertools
import json
import random
import shutil
import subprocess
from xml.etree import ElementTree

import pytest

import lamella
from lamella.analysis.layout import lay_out
from tests.support.small_models import parse, residual

NAMES = [
    '"]; evil -> x [URL="javascript:x',
    "<script>alert(1)</script>",
    "a&amp;b \\N \\l {a|b} ends in \\",
    "畳み込み",
]


def graphviz(drawing, form):
    if shutil.which("dot") is None:
        pytest.skip("Graphviz is not installed")
    command = ["dot", f"-T{form}"]
    return subprocess.run(
        command, input=drawing.dot().encode(), capture_output=True, check=True
    ).stdout


def texts(svg):
    return [x.text for x in ElementTree.fromstring(svg).iter("{http://www.w3.org/2000/svg}text")]


def chain(names):
    network = lamella.Network()
    x = network.add_input("x", (2,))
    for name in names:
        x = network.add(lamella.layers.Activation("tanh"), x, name=name)
    network.add_output("y", x)
    return lamella.draw(network, backends=["reference"])


def test_fused_layers_share_a_box():
    drawing = lamella.draw(residual())
    groups = [box.layers for box in drawing.boxes[1:-1]]
    assert groups[:2] == [("conv1", "norm1", "relu1"), ("conv2", "skip", "squash")]
    shown = " ".join(texts(drawing.svg()))
    for text in ("groups=2", "float32[8,4,3,3]", "cpu: ", "3 layers fused", "logits (output)"):
        assert text in shown
    edges = json.loads(graphviz(drawing, "json0"))["edges"]
    assert [(edge["tail"], edge["head"]) for edge in edges] == [(n, n + 1) for n in range(6)]
    assert len(lamella.draw(residual(), fusion=False).boxes) == 2 + 9


@pytest.mark.parametrize("render", [lambda x: x.svg(), lambda x: graphviz(x, "svg")])
def test_names_stay_text(render):
    svg = render(chain([*NAMES, "line\nbreak\x00"]))
    assert {f"{name} (Activation)" for name in (*NAMES, r"line\nbreak\x00")} <= set(texts(svg))
    tags = {element.tag.rpartition("}")[2] for element in ElementTree.fromstring(svg).iter()}
    assert not tags & {"script", "a"}


def test_back_ends_and_blockers_have_their_own_colours():
    graph = "(float[2, 2] x) => (float y) { r = Relu(x) y = %s(r) }"
    mixed = lamella.draw(parse(graph % "Det").SerializeToString())
    blocked = lamella.draw(parse(graph % "x.Mystery").SerializeToString())
    assert [box["backend"] for box in mixed.to_dict()["boxes"]] == [None, "cpu", "reference", None]
    assert len({box.colour for box in (*mixed.boxes, blocked.boxes[2])}) == 4
    assert "cannot run: the operator is unknown" in texts(blocked.svg())


def test_work_on_sizes_is_left_out():
    graph = "(float[n, 2] x) => (float[n, 2] y) { s = Shape(x) r = Relu(x) y = Reshape(r, s) }"
    drawing = lamella.draw(parse(graph).SerializeToString())
    assert {name for box in drawing.boxes for name in box.layers} == {"r", "y"}


def test_saving(tmp_path):
    drawing = chain(["only"])
    drawing.save(tmp_path / "a.SVG")
    drawing.save(tmp_path / "a.dot")
    with pytest.raises(lamella.InputError, match=r"\.svg or \.dot"):
        drawing.save(tmp_path / "a.png")
    saved = {path.name: path.read_text() for path in tmp_path.iterdir()}
    assert saved == {"a.SVG": drawing.svg(), "a.dot": drawing.dot()}


@pytest.mark.parametrize("seed", range(5))
def test_boxes_neither_overlap_nor_lie_under_lines(seed):
    choose = random.Random(seed)
    sizes = [(choose.randint(40, 300), choose.randint(20, 90)) for _ in range(40)]
    links = sorted({(choose.randrange(n), n) for n in range(1, 40) for _ in range(2)})
    layout = lay_out(sizes, links)
    boxes = [(x, y, x + w, y + h) for (x, y), (w, h) in zip(layout.corners, sizes, strict=True)]
    for a, b in itertools.combinations(boxes, 2):
        assert a[2] < b[0] or b[2] < a[0] or a[3] < b[1] or b[3] < a[1]
    for left, top, right, bottom in boxes:
        assert 0 < left < right < layout.width
        assert 0 < top < bottom < layout.height
        points = (point for line in layout.lines for point in line[1:])
        assert not any(left < x < right and top <= y < bottom for x, y in points)
    for (writer, reader), (_, tip) in zip(links, layout.arrows, strict=True):
        assert boxes[writer][3] < boxes[reader][1] == tip[1]
        assert boxes[reader][0] < tip[0] < boxes[reader][2]
