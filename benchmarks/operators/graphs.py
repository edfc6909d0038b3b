"""Small ONNX models from a line of text, and seeded tensors for them."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import onnx
from onnx import helper, numpy_helper

from benchmarks.engines import Tensors

_HEADER = '<ir_version: 10, opset_import: ["": 21, "com.microsoft": 1, "ai.onnx.ml": 3]>'


class Case(NamedTuple):
    """Nodes in ONNX's text syntax. Names that start with y are outputs, and capitals constants."""

    sizes: tuple[int, int]  # The usual n, and the n with ten times the data or the products.
    nodes: str
    tensors: Callable[[int], dict[str, Any]]  # From n.
    fresh: str | None = None  # This input has a row for each call.
    rounds: bool = False  # Whether the outputs are rounded floats, and so may be off by one.
    attributes: Callable[[], Tensors] = dict  # Those of the first node that are too long for text.

    def build(self, n: int) -> tuple[onnx.ModelProto, Tensors]:
        """The model, which has fixed input sizes, and its inputs."""
        model, inputs = onnx.parser.parse_model(f"{_HEADER} case () => () {{ {self.nodes} }}"), {}
        for name, values in self.attributes().items():
            model.graph.node[0].attribute.append(helper.make_attribute(name, values.tolist()))
        for name, value in self.tensors(n).items():
            array = np.asarray(value)
            if array.dtype == np.float64 and not isinstance(value, np.ndarray):
                array = array.astype(np.float32)
            if name.isupper():
                model.graph.initializer.append(numpy_helper.from_array(array, name))
            else:
                inputs[name] = array
                kind = helper.np_dtype_to_tensor_dtype(array.dtype)
                shape = array.shape[1:] if name == self.fresh else array.shape
                model.graph.input.append(helper.make_tensor_value_info(name, kind, shape))
        names = (name for node in model.graph.node for name in node.output)
        model.graph.output.extend(onnx.ValueInfoProto(name=x) for x in names if x.startswith("y"))
        return onnx.shape_inference.infer_shapes(model, strict_mode=True), inputs


def normal(*shape: int, seed: int = 0) -> np.ndarray:
    return np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32)


def uniform(*shape: int, seed: int = 0) -> np.ndarray:
    return np.random.default_rng([seed, *shape]).random(shape, np.float32)


def whole(limit: int, *shape: int, dtype: type = np.int64, seed: int = 0) -> np.ndarray:
    return np.random.default_rng([seed, *shape]).integers(0, limit, shape, dtype)


def weights(*shape: int, seed: int = 1) -> np.ndarray:
    """Scaled so that a product keeps its input's size, if the first axis is the output's."""
    return normal(*shape, seed=seed) * float(np.prod(shape[1:]) ** -0.5)


def distinct(limit: int, count: int) -> np.ndarray:
    return np.random.default_rng(limit).choice(limit, count, replace=False)


def boxes(count: int, side: float) -> np.ndarray:
    """The corners of boxes in a square picture, whose sides are 2% to 22% of its own."""
    low = uniform(count, 2) * 0.78
    return np.hstack([low, low + 0.02 + 0.2 * uniform(count, 2, seed=1)]) * side
