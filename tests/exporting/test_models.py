"""What can be exported, with which arguments, and what is refused."""

import importlib.util
import sys

import numpy as np
import pytest

import lamella
from lamella import InputError, UnsupportedError, layers
from tests.support import small_models, tflite_models
from tests.support.building import chain, dense_relu, normal
from tests.support.exported import (
    assert_same,
    convolutions,
    exported,
    module_of,
    parse,
    pictures,
    renamed,
    shell,
)

slow = pytest.mark.slow


def check(source, folder, feeds, examples=(), **options):
    model = exported(source, folder, examples=examples, **options)
    engine = lamella.compile(source, **options)
    for feed in feeds:
        assert_same(model.run(feed), engine.run(feed))
    return model


@slow
@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16", "bf16x3"])
def test_precisions(tmp_path, precision):
    check(convolutions(), tmp_path, [pictures(), pictures(2, 9)], precision=precision)


@slow
def test_an_encoder(tmp_path):
    feeds = [{"x": normal(*sizes, 8)} for sizes in ((1, 20), (3, 1), (2, 300))]
    check(small_models.encoder(), tmp_path, feeds)


@slow
def test_a_network_with_chosen_outputs_and_shapes(tmp_path):
    network, calls = dense_relu()[0], []
    options = {"outputs": ["dense", "y", "x"], "shapes": {"x": (2, 3)}}
    model = check(network, tmp_path, [{"x": normal(2, 3)}], **options)
    assert model.inputs[0].shape == (2, 3)
    assert network.inputs[0].shape == ("n", 3)
    lamella.export(network, tmp_path, threads=3, progress=lambda *x: calls.append(x), name="again")
    assert calls
    assert module_of(tmp_path, "again").Model().threads == 3


@slow
def test_tflite(tmp_path):
    model = tflite_models.Model()
    x, y = model.input((None, 4)), model.tensor((None, 3))
    model.add("FULLY_CONNECTED", [x, normal(3, 4), normal(3)], y)
    check(model.finish(y), tmp_path, [{"t0": normal(n, 4)} for n in (1, 5)])


@slow
def test_no_inputs_and_odd_types(tmp_path):
    check(
        parse("() => (float[3] y, float[3] z) { y = Neg(w) z = Identity(y) }", w=3), tmp_path, [{}]
    )
    graph = """(bool b, float16[n] x) => (bool c, bfloat16[n] y, double s) {
        c = Not(b)  y = Cast<to = 16>(x)  d = Cast<to = 11>(x)  s = ReduceSum<keepdims = 0>(d) }"""
    check(parse(graph), tmp_path / "types", [{"b": np.array(True), "x": np.float16([1, 2.5])}])


def test_a_detector_with_no_boxes_one_box_and_many(tmp_path):
    graph = """(float[1, n, 4] boxes, float[1, 1, n] scores) => (float[k, 4] kept)
        <int64 most = {50}, float overlap = {0.5}, float least = {0.5}, int64 two = {2},
         int64[2] rows = {-1, 4}> {
        chosen = NonMaxSuppression(boxes, scores, most, overlap, least)
        places = Gather<axis = 1>(chosen, two)  flat = Reshape(boxes, rows)
        picked = Gather(flat, places)  kept = MatMul(picked, w) }"""
    boxes = np.float32([[[n, 0, n + 1, 1] for n in range(70)]])
    scores = [np.float32(np.arange(70) < n).reshape(1, 1, -1) for n in (0, 1, 2, 70)]
    feeds = [{"boxes": boxes, "scores": x} for x in scores]
    model = check(parse(graph, w=(4, 4)), tmp_path, feeds)
    assert [len(model.run(feed)["kept"]) for feed in feeds] == [0, 1, 2, 50]


def test_a_loop_whose_late_trip_needs_a_plan_of_its_own(tmp_path):
    graph = """(float[n] x) => (float[m] y) <bool go = {1}, int64 most = {1000}> {
        y = Loop(most, go, x) <body = b (int64 i, bool c, float[k] a) => (bool d, float[l] z)
            <float[1] one = {1}, int64 end = {300}> {
            z = Concat<axis = 0>(a, one)  length = Size(z)  d = Less(length, end) }> }"""
    model = check(parse(graph), tmp_path, [{"x": normal(n)} for n in (1, 7, 299)])
    assert model.run({"x": normal(3)})["y"].shape == (300,)


@slow
def test_a_decoder_is_covered_from_an_empty_cache_on(tmp_path):
    graph = """(float[b, new, 8] x, float[b, total] mask, float[b, 2, past, 4] past_key)
        => (float[b, 2, new, 4] y, float[b, 2, total, 4] keys)
        <int64[2] axes = {1, 2}, int64[4] heads = {0, 0, 2, 4}> {
        split = Reshape(x, heads)  q = Transpose<perm = [0, 2, 1, 3]>(split)
        keys = Concat<axis = 2>(past_key, q)  turned = Transpose<perm = [0, 1, 3, 2]>(keys)
        scores = MatMul(q, turned)  wide = Unsqueeze(mask, axes)  masked = Add(scores, wide)
        shares = Softmax(masked)  y = MatMul(shares, keys) }"""
    model, engine = exported(parse(graph), tmp_path), lamella.compile(parse(graph))
    for batch, new, past in ((1, 5, 0), (1, 1, 5), (1, 1, 0), (3, 2, 700)):
        feed = {"x": normal(batch, new, 8), "mask": normal(batch, past + new)}
        feed["past_key"] = normal(batch, 2, past, 4)
        actual = model.run(feed)
        for name, y in engine.run(feed).items():
            np.testing.assert_allclose(actual[name], y, 1e-5, 1e-6)


@slow
def test_flags_and_sizes_among_the_inputs(tmp_path):
    graph = """(float[n] x, int64[2] shape, bool flag) => (float[a, b] y) {
        r = Reshape(x, shape)
        y = If(flag) <then_branch = t () => (float[a, b] p) { p = Neg(r) },
                      else_branch = e () => (float[b, a] q) { q = Transpose(r) }> }"""
    cases = (((2, 6), True), ((3, 4), False), ((6, 2), True))
    feeds = [{"x": normal(12), "shape": np.array(x), "flag": np.array(y)} for x, y in cases]
    check(parse(graph), tmp_path, feeds, examples=feeds[:2])


@slow
def test_an_uncovered_size_is_an_error_until_it_is_an_example(tmp_path):
    content = parse("(float[n] a, float[m] b) => (float[k] y) { y = Add(a, b) }")
    empty = {"a": normal(0), "b": normal(1)}
    with pytest.raises(ValueError, match="export again with them as an example"):
        exported(content, tmp_path).run({"a": normal(3), "b": normal(4)})
    check(content, tmp_path / "wider", [empty, {"a": normal(4), "b": normal(4)}], examples=[empty])
    with pytest.raises(InputError, match="3 and 4 do not broadcast"):
        lamella.export(content, tmp_path, examples=[{"a": normal(3), "b": normal(4)}])


def test_examples_give_an_open_rank_and_leave_no_data(tmp_path):
    network = chain(None, layers.Activation("relu"))
    with pytest.raises(InputError, match="needs the type and rank"):
        lamella.export(network, tmp_path, link=False)
    first, second = (
        lamella.export(network, tmp_path / str(n), link=False, examples={"x": normal(2, 2, seed=n)})
        for n in (0, 1)
    )
    assert [x.name for x in first] == ["model.o", "model.h", "model.weights"]
    assert [x.read_bytes() for x in first] == [x.read_bytes() for x in second]


def test_a_model_s_text_stays_text(tmp_path):
    name = '"\'\'\'""" */ ??/ \\\n#error $name ${x} %s%n \1\2 \N{SNOWMAN}1'
    content = parse("(int64[n] x) => (float[n] y) { [at] y = Gather(w, x) }", w=3)
    content = renamed(content, x=name, y=name[::-1], at=name * 40)
    model = check(content, tmp_path, [{name: np.array([2, 0])}])
    with pytest.raises(ValueError, match=r"(?s)^layer .*\\x01\\x02.*7"):
        model.run({name: [7]})
    program = """#include <stdio.h>\n#include "model.h"
        int main(void) { printf("%s|%s", model_inputs[0].name, model_outputs[0].name); }"""
    (tmp_path / "user.c").write_text(program)
    shell("cc", "-std=c99", "-Wall", "-Werror", "user.c", folder=tmp_path)
    assert shell("./a.out", folder=tmp_path) == f"{name}|{name[::-1]}"


def test_a_refusal_names_every_layer_that_needs_python(tmp_path):
    graph = """(float[n] x, bool flag) => (float[n] y, float[k, m] z) {
        [first] noise = RandomUniformLike(x)  places = NonZero(noise)  wide = Cast<to = 1>(places)
        [second] z = RandomNormalLike(wide)
        y = If(flag) <then_branch = t () => (float[n] p) { [third] p = RandomNormalLike(x) },
                      else_branch = e () => (float[n] q) { q = Neg(x) }> }"""
    with pytest.raises(UnsupportedError, match="need Python") as caught:
        lamella.export(parse(graph), tmp_path)
    assert all(name in str(caught.value) for name in ("first", "second", "third"))
    unknown = "(float[1] x) => (float[1] y) { [one] a = x.Odd(x) [two] y = x.Odder(a) }"
    with pytest.raises(UnsupportedError, match=r"(?s)one.*two"):
        lamella.export(parse(unknown), tmp_path)
    with pytest.raises(UnsupportedError, match=r"'x' .*only tensors of numbers"):
        lamella.export(parse("(string[1] x) => (string[1] y) { y = Identity(x) }"), tmp_path)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("options", "words"),
    [
        *(({"name": x}, "serve in C") for x in ("", "2d", "a-b", "../a", "a\n", "é", "a" * 65, 1)),
        *(
            ({"name": x}, "has taken")
            for x in ("class", "None", "os", "numpy", "m", "stdio", "sem")
        ),
        ({"system": "linux"}, "system is 'linux'"),
        ({"targets": ["wasm"]}, "pass it as system='wasm'"),
        ({"system": "linux-aarch64", "targets": ["avx2"]}, "neon_dot, neon; but it has 'avx2'"),
        ({"targets": []}, "it has none"),
        ({"backends": ["opencl"]}, "only the cpu back end"),
        ({"backends": None}, "only the cpu back end"),
        ({"outputs": []}, "outputs is"),
        ({"signature": "main"}, "has no signatures"),
        ({"threads": 0}, "threads"),
        ({"examples": [{"z": 1}]}, "no input 'z'"),
    ],
)
def test_bad_arguments(tmp_path, options, words):
    with pytest.raises(InputError, match=words):
        lamella.export(dense_relu()[0], tmp_path, **options)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("file", ["model.py", "model.h", "model.weights"])
def test_a_file_of_the_user_s_own_is_kept(tmp_path, file):
    (tmp_path / file).write_text("mine")
    with pytest.raises(InputError, match=f"{file} is not from an export"):
        lamella.export(dense_relu()[0], tmp_path)
    with pytest.raises(InputError, match="is a file"):
        lamella.export(dense_relu()[0], tmp_path / file)
    assert [x.read_text() for x in tmp_path.iterdir()] == ["mine"]


def test_without_the_extra_only_an_object_file_is_made(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "ziglang", None)
    assert importlib.util.find_spec("ziglang") is None
    with pytest.raises(lamella.BackendError, match=r"pip install 'lamella\[export\]'"):
        lamella.export(dense_relu()[0], tmp_path)
    for _ in range(2):  # An export may replace an earlier one.
        assert lamella.export(dense_relu()[0], tmp_path, link=False)[0].stem == "model"


@slow
def test_tied_embeddings_are_in_the_weights_once(tmp_path):
    table, network = normal(1000, 64), lamella.Network()
    rows = network.add(layers.Gather(), table, network.add_input("ids", (None,), "int64"))
    network.add_output("y", network.add(layers.MatMul(), rows, table.T.copy()))
    check(network, tmp_path, [{"ids": np.array([0, 999, -2])}])
    (weights,) = tmp_path.rglob("*.weights")
    assert weights.stat().st_size < 1.2 * table.nbytes
