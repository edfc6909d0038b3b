"""Folding per-channel scales and shifts, batch normalization among them, into weights."""

import math
from typing import NamedTuple, TypeAlias

import numpy as np

from lamella.graph import Array, DType, Layer, OutputSlot, constant_value
from lamella.graph.rewriter import Edit
from lamella.layers import (
    BatchNormalization,
    Convolution,
    Elementwise,
    Layout,
    MatMul,
    Operation,
    PaddingMode,
    TransposedConvolution,
)
from lamella.optimizer.affine import Affine, Channels, affine_after, as_affine
from lamella.optimizer.matching import finish, frozen, is_described
from lamella.optimizer.ranks import Rank, keeps_shape, rank_of
from lamella.optimizer.rewrite import Declined, expect, need, rewrite
from lamella.optimizer.tied import is_tied

Product: TypeAlias = Convolution | TransposedConvolution | MatMul

# `x + shift` may be small where x is not. Summing the products of x first and adding the shift's
# share afterwards then cancels digits, about as many as the shift has.
_LARGEST_EARLY_SHIFT = 16.0


class Weights(NamedTuple):
    """A product's parameters, seen as [groups, outputs, inputs, taps] in some order."""

    original: Array
    grouped: Array
    output_axis: int
    input_axis: int
    bias: Array | None

    def count(self, axis: int) -> int:
        return int(self.grouped.shape[0] * self.grouped.shape[axis])

    def scaled(self, scale: Array, axis: int) -> Array:
        expect(self.original.itemsize >= 4, "scaled 16-bit weights would lose their precision")
        shape = [size if a in (0, axis) else 1 for a, size in enumerate(self.grouped.shape)]
        factors = _narrowed(scale, self.original.dtype).reshape(shape)
        try:
            with np.errstate(over="raise"):
                return frozen((self.grouped * factors).reshape(self.original.shape))
        except FloatingPointError:
            raise Declined("the scaled weights would overflow") from None


@rewrite(Convolution, TransposedConvolution, MatMul)
def fold_scale_after(layer: Product) -> bool:
    """`(x @ w + b) * scale + shift` is `x @ (w * scale) + (b * scale + shift)`."""
    weights = weights_of(layer)
    if weights is None:
        return False
    output = layer.outputs[0]
    effect, chain = affine_after(output, _channels(layer, weights, weights.output_axis, output))
    if not chain:
        return False
    expect(not (effect.scales and is_tied(layer, weights.original)), "it would copy tied weights")
    bias = effect.shift if weights.bias is None else weights.bias * effect.scale + effect.shift
    scaled = weights.scaled(effect.scale, weights.output_axis) if effect.scales else None
    rest = [_narrowed(bias, weights.original.dtype)] if bias.any() else []
    edit, (x, old, *_) = Edit(layer, *chain), layer.sources
    new = edit.add(layer.clone(), x, old if scaled is None else scaled, *rest)
    return finish(edit, chain[-1].outputs[0], new)


@rewrite(Convolution, TransposedConvolution, MatMul)
def fold_scale_before(layer: Product) -> bool:
    """`(x * scale + shift) @ w + b` is `x @ (scale * w) + (shift @ w + b)`."""
    weights = weights_of(layer)
    if weights is None:
        return False
    x, old = layer.sources[:2]
    channels = _channels(layer, weights, weights.input_axis, x)
    total, chain = Affine.of(channels), list[Layer]()
    while x.reader_count == 1 and (found := _affine_before(x, channels)):
        longer = found[1].then(total)
        if not longer.is_moderate:
            break
        if longer.shifts and (obstacle := _obstacle_to_shift(layer, longer)):
            expect(chain, obstacle)
            break
        chain.append(x.layer)
        x, total = found[0], longer
    if not chain:
        return False
    expect(old.reader_count == 1 or not total.scales, "it would copy weights that are shared")
    expect(not (total.scales and is_tied(layer, weights.original)), "it would copy tied weights")
    scaled = weights.scaled(total.scale, weights.input_axis) if total.scales else None
    rest: list[OutputSlot | Array] = list(layer.sources[2:])
    if total.shifts:
        axes = "goit" if weights.output_axis == 1 else "giot"
        shift = total.shift.reshape(len(weights.grouped), -1)
        bias = np.einsum(f"{axes},gi->go", weights.grouped, shift).ravel()
        rest = [_narrowed(bias if weights.bias is None else bias + weights.bias, channels.dtype)]
    edit = Edit(layer, *reversed(chain))
    new = edit.add(layer.clone(), x, old if scaled is None else scaled, *rest)
    return finish(edit, layer.outputs[0], new)


@rewrite(BatchNormalization)
def expand_batch_normalization(layer: BatchNormalization) -> bool:
    """A batch normalization that was not folded into weights becomes a multiply and an add."""
    x, gain = layer.sources[0], constant_value(layer.sources[1])
    if gain is None or not is_described(layer):
        return False
    rank, dtype = x.described.rank, x.described.dtype
    expect(dtype in (np.float32, np.float64), "narrow floats would be rounded twice")
    trailing = max(rank - 2, 0) if layer.layout == Layout.NCHW else 0
    channels = Channels(gain.size, trailing, Rank(rank, True), dtype)
    effect = need(as_affine(layer, x, channels), "its statistics are not moderate constants")
    scale, shift = (_narrowed(v, dtype).reshape(-1, *[1] * trailing) for v in effect)
    edit = Edit(layer)
    scaled = edit.add(Elementwise(Operation.MULTIPLY), x, scale)
    return finish(edit, layer.outputs[0], edit.add(Elementwise(Operation.ADD), scaled, shift))


def weights_of(layer: Product) -> Weights | None:
    """The weights and bias, if they are float constants of matching shapes."""
    weights, *biases = map(constant_value, layer.sources[1:])
    if weights is None or weights.dtype.kind != "f" or not weights.size:
        return None
    groups = 1 if isinstance(layer, MatMul) else layer.groups
    valid = weights.ndim == 2 if isinstance(layer, MatMul) else weights.ndim >= 3
    if not valid or not isinstance(groups, int | np.integer) or groups < 1 or len(weights) % groups:
        return None
    grouped = weights.reshape(groups, -1, weights.shape[1], math.prod(weights.shape[2:]))
    axes = (1, 2) if isinstance(layer, Convolution) else (2, 1)
    result = Weights(weights, grouped, *axes, biases[0] if biases else None)
    wanted = ((result.count(result.output_axis),), weights.dtype)
    return result if all(b is not None and (b.shape, b.dtype) == wanted for b in biases) else None


def _channels(layer: Product, weights: Weights, axis: int, tensor: OutputSlot) -> Channels:
    size, dtype, rank = weights.count(axis), weights.original.dtype, weights.original.ndim
    if isinstance(layer, MatMul):
        return Channels(size, 0, rank_of(tensor), dtype)
    return Channels(size, rank - 2 if layer.layout == Layout.NCHW else 0, Rank(rank, True), dtype)


def _affine_before(tensor: OutputSlot, channels: Channels) -> tuple[OutputSlot, Affine] | None:
    """The input of the scale or shift that makes this tensor, and its effect."""
    layer = tensor.layer
    variables = [source for source in layer.sources if constant_value(source) is None]
    if len(variables) != 1:
        return None
    (x,) = variables
    effect = as_affine(layer, x, channels)
    if effect and (isinstance(layer, BatchNormalization) or keeps_shape(layer, x)):
        return x, effect
    return None


def _obstacle_to_shift(layer: Product, effect: Affine) -> str:
    if isinstance(layer, TransposedConvolution):
        return "its outputs sum different numbers of shifted inputs"
    if isinstance(layer, Convolution) and (
        layer.padding_mode != PaddingMode.EXPLICIT_ROUND_DOWN
        or np.any(layer.pre_padding)
        or np.any(layer.post_padding)
    ):
        return "the padding is not shifted"
    return "the shift is too large" if np.abs(effect.shift).max() > _LARGEST_EARLY_SHIFT else ""


def _narrowed(vector: Array, dtype: DType) -> Array:
    result = vector.astype(dtype)
    expect(np.isfinite(result).all(), "the folded values do not fit the weights' type")
    return frozen(result)
