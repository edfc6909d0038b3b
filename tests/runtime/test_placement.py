"""Which back end gets each layer, and what passes between them."""

import pickle

import numpy as np
import pytest

import lamella
from lamella import layers
from lamella.backends import Memory
from lamella.graph import evaluate
from tests.support.onnx_graph import Graph
from tests.support.serving import assert_dense, dense
from tests.support.tiny_backend import Tiny

X = np.linspace(-2, 2, 6, dtype=np.float32).reshape(2, 3)


class Remote(Tiny):
    name, memory = "remote", Memory.DEVICE


class Broken(Tiny):
    name = "broken"

    def prepare(self, network, settings, progress):
        progress("compiling", 0, 1)
        raise RuntimeError("the compiler is on fire")

    def fingerprint(self):
        return self.name


def diamond():
    """relu -> tanh -> softmax -> add -> last, and tanh -> add. Both ends suit `Tiny`."""
    g = Graph()
    y = g.Tanh(g.Relu(g.input(("rows", 2), 3), name="relu"), name="tanh")
    y = g.Add(g.Softmax(y, name="softmax"), y, name="add")
    return lamella.load(g.model(g.Tanh(y, name="last")))


def places(engine):
    (y,) = engine.run({"x0": X}).values()
    t = np.tanh(np.maximum(X, 0))
    np.testing.assert_allclose(y, np.tanh(np.exp(t) / np.exp(t).sum(1, keepdims=True) + t), 1e-5)
    return {name: step.backend for step in engine.steps for name in step.layers}


def test_each_layer_goes_to_the_first_that_supports_it():
    engine = lamella.compile(diamond(), backends=[Tiny(), "reference"])
    assert [name for name, place in places(engine).items() if place == "tiny"] == [
        "relu",
        "tanh",
        "last",
    ]
    assert engine.fallbacks == tuple(
        ("tiny", (name,), "it knows only relu and tanh") for name in ("softmax", "add")
    )
    assert set(places(lamella.compile(diamond(), backends=["cpu", Tiny()])).values()) == {"cpu"}


@pytest.mark.parametrize(("backend", "crossing"), [(Tiny(), "import"), (Remote(), "copy")])
def test_neighbours_form_subgraphs_with_steps_between_them(backend, crossing):
    engine = lamella.compile(diamond(), backends=[backend, "reference"])
    places(engine)
    assert engine.steps == (
        (backend.name, "precompiled", ("relu", "tanh")),
        (backend.name, crossing, ()),
        ("reference", "Softmax", ("softmax",)),
        ("reference", "Elementwise", ("add",)),
        (backend.name, crossing, ()),
        (backend.name, "precompiled", ("last",)),
    )
    assert tuple(time.step for time in engine.profile({"x0": X})) == engine.steps


def test_the_hosts_back_ends_need_no_steps_between_them():
    network = diamond()
    network.layer("softmax").backend = "reference"
    assert all(step.layers for step in lamella.compile(network).steps)


@pytest.mark.parametrize("backends", [["cpu", "reference"], ["cpu"]], ids=["listed", "unlisted"])
@pytest.mark.parametrize("name", ["relu", "tanh", "softmax", "add", "last"])
def test_a_pinned_layer_goes_to_its_back_end(name, backends):
    network = diamond()
    network.layer(name).backend = "reference"
    engine = pickle.loads(pickle.dumps(lamella.compile(network, backends=backends)))
    assert [layer for layer, place in places(engine).items() if place != "cpu"] == [name]


def test_a_pin_that_cannot_be_kept_is_an_error():
    network = diamond()
    network.layer("softmax").backend = "tiny"
    with pytest.raises(lamella.UnsupportedError, match=r"'softmax'.*pinned to tiny: it knows only"):
        lamella.compile(network, backends=[Tiny(), "reference"])
    with pytest.raises(lamella.BackendError, match=r"'softmax'.*pinned.*no back end 'tiny'"):
        lamella.compile(network)


def test_a_list_without_the_reference_names_every_layer_that_is_left():
    with pytest.raises(lamella.UnsupportedError, match="add 'reference'") as caught:
        lamella.compile(diamond(), backends=[Tiny()])
    assert [blocker.split("'")[1] for blocker in caught.value.blockers] == ["softmax", "add"]


def test_a_back_end_that_fails_hands_its_layers_on():
    with pytest.warns(RuntimeWarning, match="the broken back end failed.*on fire"):
        engine = lamella.compile(diamond(), backends=[Broken(), Tiny(), "reference"])
    assert places(engine)["relu"] == places(engine)["last"] == "tiny"
    reason = "it failed: RuntimeError: the compiler is on fire"
    assert ("broken", ("relu",), reason) in engine.fallbacks


def test_a_failure_is_not_cached():
    model, weights = dense()
    for _ in range(2):
        with pytest.warns(RuntimeWarning, match="on fire"):
            assert_dense(lamella.compile(model, backends=[Broken(), "reference"]), weights)


def test_a_failure_with_nothing_behind_it_is_an_error():
    g = Graph()
    with pytest.raises(lamella.BackendError, match=r"(?s)'Relu0'.*on fire"):
        lamella.compile(g.model(g.Relu(g.input(2))), backends=[Broken()])


def test_a_caller_who_cancels_is_not_taken_for_a_failure():
    class CancelledError(Exception):
        pass

    def progress(what, done, total):
        if what == "compiling":
            raise CancelledError

    with pytest.raises(CancelledError):
        lamella.compile(diamond(), backends=[Broken(), "reference"], progress=progress)


class Flip(lamella.Layer):
    def forward(self, inputs):
        return [inputs[0][..., ::-1]]


@pytest.mark.parametrize(
    ("first", "last"),
    [
        ("cpu", "tiny"),
        pytest.param("opencl", "halide", marks=pytest.mark.slow),
        pytest.param("openvino", "opencl", marks=pytest.mark.slow),
    ],
)
def test_a_model_with_a_numpy_layer_runs_across_three_back_ends(first, last):
    random, network = np.random.default_rng(0), lamella.Network()
    x = network.add_input("x", (1, 3, "height", 8))
    y = network.add(layers.Convolution(), x, random.standard_normal((4, 3, 3, 3), np.float32))
    tail = network.add(layers.Activation("tanh"), network.add(Flip(), y))
    tail.backend = last
    network.add_output("y", tail)
    engine = lamella.compile(network, backends=[first, Tiny(), "reference"])
    for height in (8, 5):
        image = random.standard_normal((1, 3, height, 8), np.float32)
        result = engine.run({"x": image})["y"]
        np.testing.assert_allclose(result, *evaluate(network, [image]), atol=1e-5)
    assert list(dict.fromkeys(step.backend for step in engine.steps)) == [first, "reference", last]
