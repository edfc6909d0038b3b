"""Users' own layers: registering them, and each of their hooks."""

import pickle
from dataclasses import dataclass

import numpy as np
import pytest
from onnx import helper, numpy_helper

import lamella
from lamella import InputError, Layer, ModelError, TensorDescription, UnsupportedError, layers
from lamella.graph import evaluate, registry
from lamella.optimizer import optimize
from tests.support.building import assert_close, chain, named, normal, run
from tests.support.onnx_graph import Graph

X = normal(2, 3, 4, 4)
BOTH = ("cpu", "reference")


@dataclass
class Scale(Layer):
    factor: float = 2.0

    def forward(self, inputs):
        return [inputs[0] * np.float32(self.factor)]


class Shift(Layer):
    factor = 0.0

    def forward(self, inputs):
        return inputs[0] + np.float32(self.factor)


@pytest.fixture(autouse=True)
def _empty_registry():
    yield
    while registry.fingerprint():
        lamella.unregister_layer(registry.fingerprint()[0])


def model_file(folder, operator="Mine", domain="example", outputs=1, inputs=(), **attributes):
    g = Graph()
    ys = g.node(operator, g.input(value=X), *inputs, outputs=outputs, name="mine", **attributes)
    model = g.proto(*(ys if outputs > 1 else [ys]))
    model.graph.node[0].domain = domain
    model.opset_import.extend([helper.make_opsetid(domain, 1)] if domain else [])
    (folder / "model.onnx").write_bytes(model.SerializeToString())
    return folder / "model.onnx"


def run_file(path):
    return list(lamella.compile(path).run({"x0": X}).values())


@pytest.mark.parametrize("type_name", ["Mine", "example.Mine"])
def test_a_file_runs_only_while_its_operator_is_registered(tmp_path, type_name):
    path = model_file(tmp_path, factor=3.0)
    assert lamella.register_layer(type_name)(Scale) is Scale
    assert_close(run_file(path)[0], 3 * X)
    assert lamella.load(path).layer("mine").type == type_name
    engine = lamella.compile(path)
    lamella.unregister_layer(type_name)
    assert_close(pickle.loads(pickle.dumps(engine)).run({"x0": X})["mine.0"], 3 * X)
    with pytest.raises(UnsupportedError, match="mine"):
        lamella.compile(path)


def test_the_cache_never_serves_another_class(tmp_path, monkeypatch):
    path = model_file(tmp_path, "Relu", "")
    assert_close(run_file(path)[0], np.maximum(X, 0))
    lamella.register_layer("Relu", Scale)
    assert_close(run_file(path)[0], 2 * X)
    lamella.register_layer("Relu", Shift)
    assert_close(run_file(path)[0], X)
    monkeypatch.setattr(Shift, "factor", 5.0)
    assert_close(run_file(path)[0], X + 5)
    lamella.unregister_layer("Relu")
    assert_close(run_file(path)[0], 2 * X)
    lamella.unregister_layer("Relu")
    assert_close(run_file(path)[0], np.maximum(X, 0))


def test_attributes_weights_and_the_number_of_outputs_come_from_the_file(tmp_path):
    @lamella.register_layer("Mine")
    class Pair(Layer):
        def forward(self, inputs):
            assert (self.mode, self.axes, self.table.tolist()) == ("fast", (1, 2), [7])
            return [inputs[0] + inputs[1], -inputs[1]]

    table, weights = numpy_helper.from_array(np.array([7])), normal(4)
    path = model_file(tmp_path, outputs=2, inputs=[weights], mode="fast", axes=[1, 2], table=table)
    first, second = run_file(path)
    assert_close(first, X + weights)
    assert_close(second, -weights)


@pytest.mark.parametrize(
    ("cls", "name"), [(Scale, "gain"), (Shift, "forward"), (Shift, "network"), (Shift, "__class__")]
)
def test_an_attribute_that_the_class_cannot_take_is_refused(tmp_path, cls, name):
    lamella.register_layer("Mine", cls)
    path = model_file(tmp_path, **{name: 1})
    with pytest.raises(ModelError, match=rf"node 'mine'.*'{name}'"):
        lamella.load(path)


def test_wrong_registrations_are_explained():
    for arguments in ((Scale,), ("Mine", Scale()), ("Mine", dict), ("", Scale)):
        with pytest.raises(InputError, match="register"):
            lamella.register_layer(*arguments)
    with pytest.raises(InputError, match="not registered"):
        lamella.unregister_layer("Mine")


def test_a_shape_rule_serves_every_size_between_generated_kernels():
    class Doubled(Layer):
        def describe(self, inputs):
            return [TensorDescription([2 * inputs[0].shape[0], np.int64(3)], "float32")]

        def forward(self, inputs):
            return [np.repeat(inputs[0], 2, 0)]

        def operations(self, inputs, outputs):
            return 7 * outputs[0].shape[0]

    network = chain(("n", 3), layers.Activation("relu"), Doubled(), layers.Activation("tanh"))
    engine = lamella.compile(network)
    for x in (normal(1, 3), normal(5, 3)):
        assert_close(engine.run({"x": x})["y"], np.tanh(np.maximum(x, 0)).repeat(2, 0))
    (own,) = (t for t in engine.profile({"x": x}) if t.step.kernel == "Doubled")
    assert own.operations == 70


@pytest.mark.parametrize(
    ("hooks", "message"),
    [
        ({"forward": lambda self, x: 1 / 0}, "forward raised ZeroDivisionError"),
        ({"forward": lambda self, x: None}, "must return a list of arrays"),
        ({"forward": lambda self, x: [x[0], x[0]]}, "gave 2 outputs, not 1"),
        ({"forward": lambda self, x: [x[0][0]]}, "its shape rule says"),
        ({"forward": lambda self, x: x[0].fill(0)}, "read-only"),
        ({"describe": lambda self, x: [x[0].shape]}, "list of TensorDescription"),
        ({"describe": lambda self, x: [TensorDescription((-1,), "f")]}, "whole number"),
        ({"finalize": lambda self, x, y: {}[0]}, "finalize raised KeyError"),
    ],
)
def test_a_faulty_hook_is_blamed_on_its_layer(hooks, message):
    cls = type("Faulty", (Shift,), {"__module__": __name__, **hooks})
    with pytest.raises(ModelError, match=f"'faulty'.*{message}"):
        run(chain(X.shape, cls()), X)


def test_finalize_runs_once_a_size_on_a_clone():
    sizes = []

    class Ramp(Layer):
        def finalize(self, inputs, outputs):
            sizes.append(outputs[0].shape)
            self.ramp = np.arange(inputs[0].shape[0], dtype=np.float32)

        def forward(self, inputs):
            return [inputs[0] + self.ramp]

    layer = Ramp()
    network = chain(("n",), layer)
    engine = lamella.compile(network)
    for size in (3, 5, 3, 5):
        assert engine.run({"x": np.ones(size, "f")})["y"].tolist() == list(range(1, size + 1))
    assert sizes.count((3,)) == sizes.count((5,)) == 1
    assert not hasattr(layer, "ramp")
    assert layer.run([1.0, 1.0])[0].tolist() == [1, 2]
    assert evaluate(network, [np.zeros(2, "f")])[0].tolist() == [0, 1]


def test_scratch_buffers_have_the_shapes_asked_for():
    class Cube(Layer):
        def scratch(self, inputs):
            return [TensorDescription(inputs[0].shape, "float64")]

        def forward(self, inputs, scratch):
            np.square(inputs[0], out=scratch[0])
            return [(scratch[0] * inputs[0]).astype(np.float32)]

    assert_close(run(chain(("n", 3, 4, 4), Cube()), X), X**3)


class Increment(Layer):
    in_place = True

    def forward(self, inputs):
        inputs[0] += 1
        return [inputs[0]]


@pytest.mark.parametrize("backends", [("reference",), BOTH])
def test_working_in_place_harms_neither_the_caller_nor_another_reader(backends):
    network = chain(X.shape, Increment(), named("kept", Increment()), Increment(), Increment())
    network.add_output("kept", network.layer("kept"))
    view = network.add(layers.Flatten(), network.layer("kept"))
    network.add_output("through_view", network.add(Increment(), view))
    x = X.copy()
    y, kept, through_view = run(network, x, backends=backends)
    assert_close(y, X + 4)
    assert_close(kept, X + 2)
    assert_close(through_view, X.reshape(2, -1) + 3)
    assert_close(Increment().run(x)[0], X + 1)
    assert_close(evaluate(network, [x])[1], X + 2)
    assert (x == X).all()


def test_working_in_place_reuses_a_tensor_that_nothing_else_needs():
    addresses = []

    class Watched(Increment):
        def forward(self, inputs):
            addresses.append(inputs[0].ctypes.data)
            return super().forward(inputs)

    assert_close(run(chain(X.shape, Watched(), Watched(), Watched()), X), X + 3)
    assert len(addresses) == 3 and len(set(addresses)) == 1


@pytest.mark.parametrize("dtype", ["float16", "float64"])
def test_a_layer_that_knows_only_float32_is_converted_around(dtype):
    class Single(Scale):
        float32_only = True

        def forward(self, inputs):
            assert inputs[0].dtype == np.float32
            return super().forward(inputs)

    x = X.astype(np.float16).astype(dtype)
    for y in (run(chain(X.shape, Single(), dtype=dtype), x), Single().run(x)[0]):
        np.testing.assert_array_equal(y, 2 * x, strict=True)


class Square(Layer):
    def forward(self, inputs):
        return [inputs[0] ** 2]

    def formula(self, inputs, described):
        (x,) = inputs
        return [type(x)(x.shape, x.dtype, lambda indices: x[indices] * x[indices])]


def test_a_layer_chooses_its_back_ends():
    class Fussy(Square):
        def supports(self, backend):
            return backend != "cpu"

    for layer, backend in ((Square(), "cpu"), (Fussy(), "reference")):
        engine = lamella.compile(chain(X.shape, layer))
        assert {step.backend for step in engine.steps} == {backend}
        assert_close(engine.run({"x": X})["y"], X**2)
    with pytest.raises(UnsupportedError, match="fussy"):
        lamella.compile(chain(X.shape, Fussy()), backends=["cpu"])


def test_a_node_for_a_back_end_is_found_by_its_name():
    class Native(Layer):
        def halide_node(self, inputs):
            return inputs[::-1]

    assert Native().node_builder("halide")([1, 2]) == [2, 1]
    assert Native().node_builder("openvino") is None


class PerChannel(Layer):
    def scale_shift(self):
        return self.blobs[0], 0.5

    def forward(self, inputs):
        return [inputs[0] * inputs[1][:, None, None] + np.float32(0.5)]


@pytest.mark.parametrize(
    ("layout", "options", "folded"),
    [("NCHW", {}, True), ("NCHW", {"fusion": False}, False), ("NHWC", {}, False)],
)
def test_a_scale_and_shift_is_folded_into_a_convolution_along_its_channels(layout, options, folded):
    x, convolution = normal(1, 4, 4, 4), layers.Convolution(layout=layout)
    network = chain(x.shape, (convolution, normal(4, 4, 1, 1)), (PerChannel(), normal(4)))
    engine = lamella.compile(network, backends=["reference"], **options)
    apart = [("convolution",), ("perchannel",)]
    assert [step.layers for step in engine.steps] == ([sum(apart, ())] if folded else apart)
    assert_close(engine.run({"x": x})["y"], evaluate(network, [x])[0])


class Greedy(Layer):
    """Takes on an activation, and any layer of the `wanted` type before it."""

    def __init__(self, wanted="Elementwise"):
        self.wanted, self.fused, self.activation = wanted, [], None

    def absorb_activation(self, activation):
        self.activation = activation
        return True

    def fuse(self, following):
        self.fused += [following] * (following.type == self.wanted)
        return following.type == self.wanted

    def unfuse(self):
        self.fused, self.activation = [], None

    def forward(self, inputs):
        y = -inputs[0]
        for layer in filter(None, [*self.fused, self.activation]):
            (y,) = layer.run(y)
        return [y]


def greedy_chain():
    add, later = (named(name, layers.Elementwise("add")) for name in ("add", "later"))
    relu = named("relu", layers.Activation("relu"))
    return chain(X.shape, Greedy(), (add, np.float32(1)), relu, (later, np.float32(-2)))


def steps_of(network, **options):
    engine = lamella.compile(network, backends=["reference"], **options)
    assert_close(engine.run({"x": X})["y"], np.maximum(1 - X, 0) - 2)
    return [step.layers for step in engine.steps]


def test_a_layer_fuses_up_to_an_activation_and_the_user_s_own_stays_as_it_is():
    network = greedy_chain()
    assert steps_of(network) == [("greedy", "add", "relu"), ("later",)]
    assert len(steps_of(network, fusion=False)) == 4
    assert (network.layer("greedy").fused, network.layer("greedy").activation) == ([], None)
    network.add_output("inner", network.layer("add"))
    assert steps_of(network) == [("greedy", "add"), ("relu",), ("later",)]


def test_fusing_is_undone():
    network = greedy_chain()
    optimize(network)
    greedy = network.layer("greedy")
    assert greedy.merged_names == ("add", "relu")
    assert len(steps_of(network, fusion=False)) == 4
    assert [layer.name for layer in network.unfuse(greedy)] == ["add", "relu"]
    assert (greedy.attached, greedy.merged_names, greedy.activation) == ((), (), None)
    assert len(steps_of(network, fusion=False)) == 4


def test_a_fused_layer_that_changes_the_shape_is_never_a_silent_fault():
    with pytest.raises(ModelError, match=r"'greedy'.*shape rule says"):
        run(chain(X.shape, Greedy("Flatten"), layers.Flatten()), X)


def test_a_subclass_of_a_built_in_layer_keeps_its_own_forward():
    class Raised(layers.Convolution):
        def forward(self, inputs):
            return [super().forward(inputs)[0] + 1]

    class Negated(layers.Identity):
        def forward(self, inputs):
            return [-inputs[0]]

    weights, double = normal(2, 3, 1, 1), (layers.Elementwise("multiply"), np.float32(2))
    network = chain(X.shape, (Raised(), weights), double, Negated(), layers.Flatten())
    expected = -2 * (np.einsum("nchw,fc->nfhw", X, weights[..., 0, 0]) + 1)
    assert_close(run(network, X, backends=BOTH), expected.reshape(2, -1))


def test_a_formula_is_fused_into_the_convolution_before_it():
    activation = layers.Formula(lambda x: x * lamella.formula.tanh(lamella.formula.softplus(x)))
    weights = normal(2, 3, 1, 1)
    engine = lamella.compile(chain(X.shape, (layers.Convolution(), weights), activation))
    y = np.einsum("nchw,fc->nfhw", X, weights[..., 0, 0])
    assert engine.steps[0].layers == ("convolution", "formula")
    assert_close(engine.run({"x": X})["y"], y * np.tanh(np.logaddexp(y, 0)))
    with pytest.raises(ModelError, match=r"only operators and lamella.formula"):
        layers.Formula(np.tanh).run(X)
