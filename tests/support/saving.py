"""Checking that a saved network is standard ONNX, and still means the same."""

import numpy as np
import onnx
import onnxruntime

import lamella
from lamella.formats.onnx.writing import to_model_proto
from lamella.graph import evaluate
from tests.support.agreement import assert_same


def in_onnxruntime(model, feed, optimise=False):
    options = onnxruntime.SessionOptions()
    if not optimise:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    # On processors without VNNI, its integer sums otherwise saturate.
    options.add_session_config_entry("session.x64quantprecision", "1")
    # It otherwise rounds wider activations to 8 bits, where they meet 8-bit weights.
    options.add_session_config_entry("session.qdq_matmulnbits_accuracy_level", "1")
    source = model.SerializeToString() if isinstance(model, onnx.ModelProto) else model
    return onnxruntime.InferenceSession(source, options).run(None, feed)


def computed(network, feed):
    return evaluate(network, [feed[edge.name] for edge in network.inputs])


def assert_survives(network, *feeds, elsewhere=True, tolerance=2e-5):
    """The network's results are those of its ONNX form, read again and in onnxruntime."""
    model = to_model_proto(network)
    onnx.checker.check_model(model, full_check=True)
    assert {entry.domain for entry in model.opset_import} <= {"", "ai.onnx.ml"}
    again = lamella.load(model.SerializeToString())
    for feed in feeds:
        expected = computed(network, feed)
        assert_same(computed(again, feed), expected, tolerance)
        if elsewhere:
            assert_same(in_onnxruntime(model, feed), expected, tolerance)
    return model


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32)
