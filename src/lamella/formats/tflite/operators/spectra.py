"""Fourier transforms and complex numbers. A complex64 has its real part in its low 32 bits."""

import numpy as np

from lamella import layers
from lamella.errors import UnsupportedError
from lamella.formats.construction import Outputs
from lamella.formats.tflite.node import TfliteNode, operator
from lamella.graph import OutputSlot


@operator("RFFT2D")
def real_fourier(node: TfliteNode) -> Outputs:
    y, lengths = node.add(layers.Unsqueeze(), node.input(0), [-1]), node.input(1)
    for number in (1, 0):
        length = node.add(layers.Gather(), lengths, number)
        y = node.add(layers.Fourier(one_sided=number == 1), y, number - 3, length)
    return _joined(node, *(node.add(layers.Gather(-1), y, part) for part in range(2)))


@operator("REAL", "IMAG", "COMPLEX_ABS")
def to_real(node: TfliteNode) -> Outputs:
    parts = _parts(node, 0)
    if node.type != "COMPLEX_ABS":
        return parts[node.type == "IMAG"]
    squares = (node.square(node.cast(part, np.float64)) for part in parts)  # These cannot overflow.
    return node.cast(node.apply("sqrt", node.apply("add", *squares)), np.float32)


def complex_product(node: TfliteNode) -> OutputSlot:
    (a, b), (c, d) = _parts(node, 0), _parts(node, 1)
    ac, bd, ad, bc = (node.apply("multiply", *pair) for pair in ((a, c), (b, d), (a, d), (b, c)))
    return _joined(node, node.apply("subtract", ac, bd), node.apply("add", ad, bc))


def _parts(node: TfliteNode, index: int) -> list[OutputSlot]:
    if (dtype := node.declared(index).dtype) != np.complex64:
        raise UnsupportedError(f"its input must be complex64, but is {dtype}")
    bits = node.add(layers.BitCast(np.uint64), node.input(index))
    halves = (node.cast(x, np.uint32) for x in (bits, node.apply("shift_right", bits, 32)))
    return [node.add(layers.BitCast(np.float32), half) for half in halves]


def _joined(node: TfliteNode, *parts: OutputSlot) -> OutputSlot:
    low, high = (node.cast(node.add(layers.BitCast(np.uint32), x), np.uint64) for x in parts)
    bits = node.apply("or", low, node.apply("shift_left", high, 32))
    return node.add(layers.BitCast(np.complex64), bits)
