"""ONNX's own node cases, read, written and read again."""

import onnx
import pytest

import lamella
from lamella.formats.onnx.writing import to_model_proto
from lamella.graph import evaluate
from tests.support.saving import in_onnxruntime
from tests.test_onnx_backend import compare, node_cases, plain


def agrees_in_onnxruntime(model, case):
    try:
        for inputs, outputs in case.data_sets:
            feed = dict(zip((x.name for x in model.graph.input), plain(list(inputs)), strict=True))
            compare(in_onnxruntime(model, feed), plain(list(outputs)), case)
    except Exception:
        return False
    return True


@pytest.mark.slow
def test_node_cases_survive():
    for case in node_cases()[::3]:
        network = lamella.load(case.model.SerializeToString())
        model = to_model_proto(network)
        onnx.checker.check_model(model, full_check=True)
        again = lamella.load(model.SerializeToString())
        if all(layer.type != "StandIn" for layer in network):
            for inputs, outputs in case.data_sets:
                compare(evaluate(again, plain(list(inputs))), plain(list(outputs)), case)
        # onnxruntime lacks some operators and types, whoever wrote the file.
        kept = agrees_in_onnxruntime(model, case) or not agrees_in_onnxruntime(case.model, case)
        assert kept, case.name
