"""Small ONNX models, written as expressions.

g = Graph()
x = g.input(2, ("length", 5))
model = g.model(g.Relu(x * 2 + g.weights(5)))
"""

from functools import partial, partialmethod

import numpy as np
from onnx import helper, numpy_helper


class Value:
    """A tensor of the graph. Python numbers beside it are float32, and lists of ints are int64."""

    __array_ufunc__ = None  # So that `array * value` comes here too.

    def __init__(self, graph, name):
        self.graph, self.name = graph, name

    def _combine(self, operator, reverse, other):
        other = np.float32(other) if type(other) in (int, float) else other
        return self.graph.node(operator, *((other, self) if reverse else (self, other)))

    __add__, __radd__ = partialmethod(_combine, "Add", 0), partialmethod(_combine, "Add", 1)
    __sub__, __rsub__ = partialmethod(_combine, "Sub", 0), partialmethod(_combine, "Sub", 1)
    __mul__, __rmul__ = partialmethod(_combine, "Mul", 0), partialmethod(_combine, "Mul", 1)
    __truediv__ = partialmethod(_combine, "Div", 0)
    __rtruediv__ = partialmethod(_combine, "Div", 1)
    __pow__ = partialmethod(_combine, "Pow", 0)
    __matmul__ = partialmethod(_combine, "MatMul", 0)

    def reshape(self, *shape):
        return self.graph.Reshape(self, list(shape))

    def transpose(self, *permutation):
        return self.graph.Transpose(self, perm=permutation)


class Graph:
    """`g.Conv(x, w, pads=[1] * 4)` adds that node. `feed` holds a value for each input."""

    def __init__(self, opset=17):
        self.opset = opset
        self.random = np.random.default_rng(0)
        self.feed, self.inputs, self.nodes, self.initializers = {}, [], [], []

    def input(self, *sizes, value=None):
        """A size is a number, or a name and a number for an open one. `value` may be given."""
        if value is None:
            shape = [size if isinstance(size, int) else size[1] for size in sizes]
            value = self.random.standard_normal(shape, np.float32)
        value, name = _array(value), f"x{len(self.inputs)}"
        declared = [size if isinstance(size, int) else size[0] for size in sizes or value.shape]
        kind = helper.np_dtype_to_tensor_dtype(value.dtype)
        self.inputs.append(helper.make_tensor_value_info(name, kind, declared))
        self.feed[name] = value
        return Value(self, name)

    def constant(self, value):
        name = f"c{len(self.initializers)}"
        self.initializers.append(numpy_helper.from_array(_array(value), name))
        return Value(self, name)

    def weights(self, *shape):
        return self.constant(self.random.standard_normal(shape, np.float32) * 0.5)

    def positive(self, *shape):
        return self.constant(self.random.uniform(0.5, 1.5, shape).astype(np.float32))

    def batch_norm(self, x, channels):
        statistics = (make(channels) for make in (self.weights,) * 3 + (self.positive,))
        return self.BatchNormalization(x, *statistics)

    def node(self, operator, *inputs, outputs=1, name=None, **attributes):
        name = name or f"{operator}{len(self.nodes)}"
        reads = [
            "" if x is None else (x if isinstance(x, Value) else self.constant(x)).name
            for x in inputs
        ]
        writes = [f"{name}.{index}" for index in range(outputs)]
        self.nodes.append(helper.make_node(operator, reads, writes, name, **attributes))
        values = [Value(self, write) for write in writes]
        return values[0] if outputs == 1 else values

    def __getattr__(self, operator):
        if not operator[0].isupper():
            raise AttributeError(operator)
        return partial(self.node, operator)

    def proto(self, *outputs):
        """The model, whose outputs declare neither type nor shape."""
        results = [helper.make_empty_tensor_value_info(output.name) for output in outputs]
        graph = helper.make_graph(self.nodes, "test", self.inputs, results, self.initializers)
        return helper.make_model(
            graph, opset_imports=[helper.make_opsetid("", self.opset)], ir_version=10
        )

    def model(self, *outputs):
        return self.proto(*outputs).SerializeToString()


def _array(value):
    """An array as it is. Python floats become float32."""
    array = np.asarray(value)
    typed = isinstance(value, np.ndarray | np.generic)
    return array if typed or array.dtype.kind != "f" else array.astype(np.float32)
