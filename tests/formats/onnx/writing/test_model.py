"""What a written model keeps besides its results."""

from dataclasses import dataclass

import numpy as np
import onnx
import pytest

import lamella
from lamella import layers
from lamella.formats.onnx.writing import to_model_proto
from lamella.graph import TensorDescription
from lamella.graph.specialise import specialise
from lamella.optimizer import optimize
from lamella.sizes import Trace
from tests.support.agreement import assert_same, parse
from tests.support.growing_graph import magnitude
from tests.support.random_graphs import TOLERANCE, generate
from tests.support.saving import assert_survives, computed, in_onnxruntime, normal

CLASSIFIER = """
classifier (float[batch, 2, height, ?] image) => (float[batch, 3] scores, float[batch, 2] rows)
<float[3, 2] weights = {1, 2, 3, 4, 5, 6}, float[3] bias = {1, 0, -1}> {
    [rectify] positive = Relu(image)
    [pool] pooled = GlobalAveragePool(positive)
    [flatten] rows = Flatten(pooled)
    [unread] spare = Neg(rows)
    [dense] scores = Gemm<transB = 1>(rows, weights, bias)
}"""


def outline(model):
    nodes = [(n.name, n.op_type, list(n.input), list(n.output)) for n in model.graph.node]
    return nodes, list(model.graph.input), list(model.graph.output)


def test_nodes_names_sizes_and_metadata_survive():
    original = onnx.load_from_string(parse(CLASSIFIER))
    original.producer_name, original.producer_version, original.domain = "maker", "2.1", "org.x"
    original.doc_string, original.graph.doc_string, original.model_version = "Über", "inner", 7
    onnx.helper.set_model_props(original, {"labels": "猫\n犬", "empty": ""})
    model = to_model_proto(lamella.load(original.SerializeToString()).copy())
    assert outline(model) == outline(original)
    for field in ("producer_name", "producer_version", "domain", "doc_string", "model_version"):
        assert getattr(model, field) == getattr(original, field)
    assert model.metadata_props == original.metadata_props
    assert (model.graph.name, model.graph.doc_string) == ("classifier", "inner")


def test_outputs_may_be_inputs_constants_and_each_other():
    network = lamella.Network()
    x = network.add_input("x", (2,))
    relu = network.add(layers.Activation("relu"), x, name="copy")
    sources = {"x": x, "copy": x, "a": relu, "b": relu, "fixed": network.add_constant(normal(2))}
    for name, source in sources.items():
        network.add_output(name, source)
    model = assert_survives(network, {"x": normal(2)})
    assert [y.name for y in model.graph.output] == list(sources)


def test_a_declaration_that_an_edit_made_untrue_is_corrected():
    network = lamella.load(parse(CLASSIFIER))
    network.layer("weights").value, network.layer("bias").value = normal(5, 2), normal(5)
    model = assert_survives(network, {"image": normal(1, 2, 3, 3)})
    assert model.graph.output[0].type.tensor_type.shape.dim[1].dim_value == 5


def test_a_planned_network_keeps_its_sizes_open():
    network = lamella.load(
        parse("""
        g (float[n, m] x) => (float[?, ?] y)
        <int64[2] two = {2, 2}, int64[2] pads = {0, 1}, int64[2] start = {0, 0}> {
            shape = Shape(x)
            half = Div(shape, two)
            ends = Add(half, pads)
            part = Slice(x, start, ends)
            count = ReduceProd(ends)
            factor = Cast<to = 1>(count)
            y = Mul(part, factor)
        }""")
    )
    trace = Trace()
    described = TensorDescription((trace.variable(6), trace.variable(8)), np.dtype(np.float32))
    planned = specialise(network, [described], trace).network
    optimize(planned)
    assert "SizeConstant" in {layer.type for layer in planned}
    planned.inputs[0].dtype = planned.inputs[0].shape = None
    for feed in ({"x": normal(6, 8)}, {"x": normal(9, 5)}):
        assert_same(in_onnxruntime(to_model_proto(planned), feed), computed(network, feed))


def test_an_unknown_operator_is_passed_on_as_it_was():
    model = onnx.load_from_string(
        parse("""
        g (float[2, 2] x) => (float[2, 2] y) {
            scaled = com.microsoft.SampleOp(x)
            y = HardSwish(scaled)
        }""")
    )
    model.opset_import.add(domain="com.microsoft", version=1)
    network, feed = lamella.load(model.SerializeToString()), {"x": normal(2, 2)}
    assert network.layer("scaled").type == "StandIn"
    assert_same(in_onnxruntime(to_model_proto(network), feed), in_onnxruntime(model, feed))


def test_an_unknown_operator_keeps_its_absent_inputs_and_what_its_graph_reads():
    network = lamella.load(
        parse("""
        g (float[2] x) => (float[2] y) {
            outer = Neg(x)
            y = local.Odd<body = b () => (float[2] z) { z = Abs(outer) }>(x, "", x)
        }""")
    )
    network.layer("outer").outputs[0].name = "renamed"
    first, odd = to_model_proto(network).graph.node
    assert (odd.domain, list(odd.input)) == ("local", ["x", "", "x"])
    assert odd.attribute[0].g.node[0].input == first.output == ["renamed"]


@dataclass
class Blend(lamella.Layer):
    share: float = 0.5
    axes: tuple = ()
    options: dict | None = None
    flip: bool = False
    table: np.ndarray | None = None

    def forward(self, inputs):
        return [inputs[0] * np.float32(self.share) + inputs[1]]


class Renaming(lamella.Layer):
    @classmethod
    def from_parameters(cls, parameters, blobs=()):
        layer = cls()
        layer.twice = 2 * parameters["factor"]
        return layer

    def forward(self, inputs):
        return [inputs[0] * self.twice]


@pytest.fixture
def registered():
    classes = {"Blend": Blend, "local.Renaming": Renaming}
    for name, cls in classes.items():
        lamella.register_layer(name, cls)
    yield
    for name in classes:
        lamella.unregister_layer(name)


def with_blend(**parameters):
    network = lamella.Network()
    x = network.add_input("x", ("n", 4, 4, 2))
    blend = network.add(Blend(**parameters), x, normal(2), name="blend")
    network.add_output("y", network.add(layers.Pooling("max", 2, layout="NHWC"), blend))
    return network


def test_a_registered_layer_loads_again_with_exactly_its_parameters(registered):
    parameters = {"share": 0.1, "axes": (1, 2), "options": {"a": None}, "flip": True}
    network, feed = with_blend(**parameters, table=normal(100)), {"x": normal(1, 4, 4, 2)}
    again = lamella.load(to_model_proto(network).SerializeToString())
    attributes = again.layer("blend").attributes
    assert_same(attributes.pop("table"), normal(100))
    assert attributes == parameters and attributes["flip"] is True
    assert_same(computed(again, feed), computed(network, feed))


def test_a_layer_that_transforms_its_parameters_is_saved_with_the_first_ones(registered):
    network = lamella.load(
        parse("g (float[1] x) => (float[1] y) { y = local.Renaming<factor = 3>(x) }")
    )
    again = lamella.load(to_model_proto(network).SerializeToString())
    assert computed(again, {"x": np.float32([1])}) == [6]
    network.layer("y").twice = 5
    with pytest.raises(lamella.UnsupportedError, match="would not make the same layer"):
        to_model_proto(network)


def test_an_unregistered_layer_is_refused_with_the_remedy():
    with pytest.raises(
        lamella.UnsupportedError, match=r"'blend'.*register_layer\('Blend', Blend\)"
    ):
        to_model_proto(with_blend())


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(30))
def test_random_networks_before_and_after_optimising(seed):
    network, feeds = generate(seed)
    optimised = network.copy()
    optimize(optimised)
    for form in (network, optimised):
        model = to_model_proto(form)
        again = lamella.load(model.SerializeToString())
        for feed in feeds:
            for results in (computed(again, feed), in_onnxruntime(model, feed)):
                for y, expected in zip(results, computed(network, feed), strict=True):
                    assert (y.shape, y.dtype) == (expected.shape, expected.dtype)
                    slack = TOLERANCE * magnitude(expected)
                    np.testing.assert_allclose(y * 1.0, expected * 1.0, rtol=0, atol=slack)
