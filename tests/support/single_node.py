"""One ONNX node as a test case, checked against onnxruntime or the standard's own evaluator."""

import numpy as np
from onnx import helper

import lamella
from lamella.graph import evaluate
from tests.support.onnx_graph import Graph


class Case:
    """A tuple is a random input of that shape, `Fed` an input's value, and the rest constants."""

    def __init__(self, operator, *inputs, opset=22, outputs=1, oracle="runtime", **attributes):
        self.operator, self.inputs, self.attributes = operator, inputs, attributes
        self.opset, self.outputs, self.oracle = opset, outputs, oracle

    def __str__(self):
        settings = [f"{key}={value}" for key, value in self.attributes.items() if key != "domain"]
        return "-".join([self.operator, str(self.opset), *settings]).replace(" ", "")[:150]

    def build(self):
        """The model's bytes, and its feed. `outputs` is a count, or the indices of those named."""
        g = Graph(self.opset)

        def operand(x):
            if isinstance(x, Fed):
                return g.input(value=x.value)
            return g.input(*x) if isinstance(x, tuple) else x

        named = range(self.outputs) if isinstance(self.outputs, int) else self.outputs
        count = max(named) + 1
        results = g.node(
            self.operator, *map(operand, self.inputs), outputs=count, **self.attributes
        )
        results = [results] if count == 1 else results
        for index in set(range(count)) - set(named):
            g.nodes[-1].output[index] = ""
        model = g.proto(*(results[index] for index in named))
        if "domain" in self.attributes:
            model.opset_import.append(helper.make_opsetid(self.attributes["domain"], 1))
        return model.SerializeToString(), g.feed

    def run(self):
        model, feed = self.build()
        return list(lamella.compile(model).run(feed).values())

    def check(self, expected=None):
        """Both the plain evaluator and a compiled engine give the oracle's outputs."""
        model, feed = self.build()
        expected = expected or _ORACLES[self.oracle](model, feed)
        for outputs in (evaluate(lamella.load(model), list(feed.values())), self.run()):
            for found, wanted in zip(outputs, expected, strict=True):
                tolerance = 4e-3 if wanted.dtype == np.float16 else 5e-5
                np.testing.assert_allclose(found, wanted, tolerance, tolerance, strict=True)


class Fed:
    def __init__(self, value, dtype=None):
        self.value = value if dtype is None else np.array(value, dtype)


def normal(*shape, dtype=np.float32):
    """Seeded by the shape, so that a case does not depend on those before it."""
    return np.random.default_rng(shape).standard_normal(shape).astype(dtype)


def _runtime(model, feed):
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return onnxruntime.InferenceSession(model, options).run(None, feed)


def _standard(model, feed):
    from onnx.reference import ReferenceEvaluator

    return ReferenceEvaluator(model).run(None, feed)


_ORACLES = {"runtime": _runtime, "standard": _standard}
