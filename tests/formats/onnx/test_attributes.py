"""An attribute is honoured or refused, in every domain."""

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

import lamella
from lamella import ModelError
from tests.test_onnx_backend import node_cases


def refusals(model):
    network = lamella.load(model.SerializeToString())
    return [layer.reason for layer in network if layer.type == "StandIn"]


def single(type, inputs=("x",), stored=(), domain="", opset=17, **attributes):
    node = helper.make_node(type, inputs, ["y"], domain=domain, **attributes)
    edges = [helper.make_tensor_value_info(x, onnx.TensorProto.FLOAT, None) for x in "xy"]
    weights = [numpy_helper.from_array(value, name) for name, value in dict(stored).items()]
    graph = helper.make_graph([node], "g", edges[:1], edges[1:], weights)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid(domain, opset)])


@pytest.mark.parametrize(
    ("type", "domain"),
    [("Relu", ""), ("HannWindow", ""), ("Binarizer", "ai.onnx.ml"), ("Gelu", "com.microsoft")],
)
def test_an_unknown_attribute_is_refused_by_name(type, domain):
    assert not refusals(single(type, domain=domain))
    assert refusals(single(type, domain=domain, novel=0)) == [
        "the attribute 'novel' is not supported"
    ]


def test_a_function_refuses_an_attribute_that_it_does_not_declare():
    model = single("F", domain="local", novel=1)
    body, opsets = [helper.make_node("Neg", ["a"], ["b"])], [helper.make_opsetid("", 17)]
    model.functions.append(helper.make_function("local", "F", ["a"], ["b"], body, opsets))
    assert "'novel'" in refusals(model)[0]
    model.functions[0].attribute.append("novel")
    assert not refusals(model)


@pytest.mark.parametrize(
    ("attributes", "message"),
    [({"kernel_shape": [2, 2]}, "kernel_shape"), ({"auto_pad": "VALID", "pads": [1] * 4}, "VALID")],
)
def test_attributes_that_contradict_the_node_are_errors(attributes, message):
    with pytest.raises(ModelError, match=message):
        refusals(single("Conv", ["x", "w"], {"w": np.ones((1, 1, 3, 3), "f")}, **attributes))


@pytest.mark.slow
def test_stating_a_standard_default_refuses_no_node_case():
    for case in node_cases():
        if len(case.model.graph.node) > 1 or refusals(case.model):
            continue
        model = onnx.ModelProto.FromString(case.model.SerializeToString())
        (node,) = model.graph.node
        (opset,) = (x.version for x in model.opset_import if x.domain == node.domain)
        stated = {attribute.name for attribute in node.attribute}
        for name, spec in onnx.defs.get_schema(node.op_type, opset, node.domain).attributes.items():
            if spec.default_value.type and name not in stated:
                node.attribute.append(spec.default_value)
        assert not refusals(model), case.name


CONTRIBUTED = {
    # Each operator's number of inputs, and the attributes that it needs or that exporters state.
    "Attention": (3, {"num_heads": 2, "do_rotary": 0, "rotary_embedding_dim": 32}),
    "EmbedLayerNormalization": (7, {"mask_index_type": 1}),
    "MultiHeadAttention": (3, {"num_heads": 2, "mask_filter_value": -1e4, "unidirectional": 0}),
    "RotaryEmbedding": (4, {"interleaved": 0, "num_heads": 0, "rotary_embedding_dim": 0}),
    "GroupQueryAttention": (
        7,
        {"num_heads": 2, "kv_num_heads": 1, "do_rotary": 0, "rotary_interleaved": 0, "softcap": 0.0}
        | {"local_window_size": -1, "scale": 0.1, "k_quant_type": "NONE", "smooth_softmax": -1},
    ),
}


@pytest.mark.parametrize("type", CONTRIBUTED)
def test_what_onnxruntimes_exporters_state_is_accepted(type):
    count, attributes = CONTRIBUTED[type]
    assert not refusals(single(type, ["x"] * count, domain="com.microsoft", **attributes))
    model = single(type, ["x"] * count, domain="com.microsoft", novel=1, **attributes)
    assert "'novel'" in refusals(model)[0]


def test_prepacked_weights_are_refused():
    sizes = {"domain": "com.microsoft", "K": 16, "N": 1, "block_size": 16}
    assert "weight_prepacked" in refusals(single("MatMulNBits", weight_prepacked=1, **sizes))[0]
