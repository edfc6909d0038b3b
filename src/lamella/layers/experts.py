"""A sparse mixture of experts (Shazeer et al., 2017): each token passes through a few of them."""

from collections.abc import Sequence
from enum import StrEnum, auto

import numpy as np

from lamella import formula as f
from lamella.formula.evaluate import evaluate
from lamella.formula.expression import Expression, Tensor
from lamella.graph import Array, BuiltIn, Descriptions, TensorDescription
from lamella.layers.activation import Activation, ActivationKind
from lamella.layers.quantized_blocks import BlockLayout, BlockMatMul
from lamella.layers.rules import common_type, require, require_count, require_shape, widened
from lamella.sizes import Size, product, require_equal


class ExpertActivation(StrEnum):
    IDENTITY = auto()
    RELU = auto()
    GELU = auto()  # In its tanh form, as in GEGLU.
    SILU = auto()
    SWIGLU = auto()
    GEGLU = auto()


class Experts(BuiltIn, kw_only=True):
    """For each token, the weighted sum of the `k` two-layer perceptrons with the highest scores.

    The scores are [tokens, experts], and a tie goes to the later expert. The weights of the sum are
    their softmax, or else the last input. With `normalize`, the chosen weights add up to 1.

    The matrices are [experts, columns, depth] or, with `layouts`, one packed matrix an expert. For
    a gated activation, `up` has each gate's column before that of its value (Shazeer, 2020).
    """

    k: int = 1
    normalize: bool = False
    activation: ExpertActivation = ExpertActivation.RELU
    # SwiGLU is g * sigmoid(alpha * g) * (v + beta), where g and |v| are clipped at `limit`.
    alpha: float = 1.0
    beta: float = 0.0
    limit: float = np.inf
    layouts: Sequence[BlockLayout] = ()
    accuracy_level: int = 0  # As in BlockMatMul.

    arity = (6, 7)
    input_labels = ("data", "scores", "up", "up bias", "down", "down bias", "routing weights")

    @property
    def is_gated(self) -> bool:
        return self.activation in (ExpertActivation.SWIGLU, ExpertActivation.GEGLU)

    @property
    def products(self) -> list[BlockMatMul]:
        """What one expert does with its two packed matrices. Empty if they are floats."""
        level = self.accuracy_level
        return [BlockMatMul(**x._asdict(), accuracy_level=level) for x in self.layouts]

    def describe(self, inputs: Descriptions) -> list[TensorDescription]:
        x, scores, up, up_bias, down, down_bias, *routing = inputs
        floats = [x, scores, up_bias, down_bias, *routing, *(() if self.layouts else (up, down))]
        dtype = common_type(floats, "f")
        require(dtype.itemsize in (2, 4), f"the data must have 16 or 32 bits, not {dtype}")
        require(x.rank > 0 and up_bias.rank == 2, "the data needs an axis, and the biases two")
        (count, columns), width = up_bias.shape, x.shape[-1]
        require_count(self.k, "k")
        require(self.k <= count, f"k is {self.k}, but there are only {count} experts")
        require(columns % (1 + self.is_gated) == 0, "each gate must have a value")
        for each in (scores, *routing):
            require_shape(each.shape, (product(x.shape[:-1]), count), "the router's outputs")
        require(down_bias.rank == 2, "the biases must have two axes")
        fits = require_equal(width, down_bias.shape[1])
        require(fits, f"the data has {width} columns, but the experts give {down_bias.shape[1]}")
        require_shape(down_bias.shape, (count, width), "the down bias")
        shapes = (columns, width), (width, columns // (1 + self.is_gated))
        require(len(self.layouts) in (0, 2), "both matrices need a layout, or neither")
        for index, (matrix, name) in enumerate(((up, "up"), (down, "down"))):
            shape: Sequence[Size] = shapes[index]
            if self.layouts:
                packed = self.products[index]
                packed.check_weights(TensorDescription(matrix.shape[1:], matrix.dtype))
                require_shape((packed.columns, packed.depth), shape, f"each {name} matrix")
                shape = packed.layout.shape
            require_shape(matrix.shape, (count, *shape), f"the {name} matrices")
        return [TensorDescription(x.shape, dtype)]

    def hidden(self, sums: Tensor) -> Tensor:
        """The activation of the first layer's float32 results, [rows, columns]."""

        def element(indices: tuple[Expression, ...]) -> Expression:
            row, column = indices
            if not self.is_gated:
                return self._activated(sums[row, column])
            gate, value = sums[row, column * 2], sums[row, column * 2 + 1]
            if self.activation == ExpertActivation.GEGLU:
                return self._activated(gate) * value
            value = f.clip(value, -self.limit, self.limit) + self.beta
            return self._activated(f.minimum(gate, self.limit)) * value

        return Tensor((sums.shape[0], sums.shape[1] // (1 + self.is_gated)), sums.dtype, element)

    def _activated(self, x: Expression) -> Expression:
        if self.activation == ExpertActivation.IDENTITY:
            return x
        kinds = {"swiglu": "silu", "gelu": "gelu_tanh", "geglu": "gelu_tanh"}
        alpha = self.alpha if self.activation == ExpertActivation.SWIGLU else None
        kind = ActivationKind(kinds.get(self.activation, self.activation))
        return Activation(kind, alpha).expression(x)

    def forward(self, inputs: Sequence[Array]) -> list[Array]:
        x, scores, up, up_bias, down, down_bias, *routing = inputs
        rows = widened(x).reshape(len(scores), x.shape[-1])
        chosen, shares = self._route(widened(scores), *map(widened, routing))
        y = np.zeros_like(rows)
        for expert in np.unique(chosen):
            tokens, places = np.nonzero(chosen == expert)
            sums = self._multiply(0, rows[tokens], up[expert]) + widened(up_bias[expert])
            hidden = evaluate(self.hidden(Tensor.stored(sums, sums.shape, sums.dtype)))
            results = self._multiply(1, hidden, down[expert]) + widened(down_bias[expert])
            y[tokens] += shares[tokens, places, None] * results
        return [y.reshape(x.shape).astype(x.dtype)]

    def _route(self, scores: Array, weights: Array | None = None) -> tuple[Array, Array]:
        """Each token's experts, and their shares of its result. A NaN is the highest score."""
        chosen = np.argsort(scores, kind="stable")[:, ::-1][:, : self.k]
        if weights is None:
            weights = np.exp(scores - scores.max(1, keepdims=True))
            weights /= weights.sum(1, keepdims=True)
        shares = np.take_along_axis(weights, chosen, 1)
        total = shares.sum(1, keepdims=True)
        return chosen, shares / np.where(total == 0, 1, total) if self.normalize else shares

    def _multiply(self, index: int, a: Array, matrix: Array) -> Array:
        return (
            self.products[index].forward([a, matrix])[0] if self.layouts else a @ widened(matrix).T
        )

    def operations(self, inputs: Descriptions, outputs: Descriptions) -> Size:
        columns = inputs[3].shape[1]
        return 2 * self.k * product(inputs[0].shape) * (columns + columns // (1 + self.is_gated))
