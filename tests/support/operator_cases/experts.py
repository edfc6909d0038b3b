"""Mixtures of experts, whose experts get no token, a few, or more than a task holds."""

import numpy as np

from lamella import layers


def experts(c):
    count, width, inner = c.choose(1, 3, 9), c.choose(16, 37, 80), c.choose(7, 32, 48)
    layer = layers.Experts(
        k=c.between(1, min(count, 3)),
        normalize=c.choose(True, False),
        activation=c.choose("relu", "swiglu", "swiglu", "geglu"),
        alpha=1.7,
        beta=1.0,
        limit=c.choose(2.0, np.inf),
    )
    bits, size, has_zeros = c.choose(0, 4, 4, 8), c.choose(16, 32), c.choose(True, False)
    # A sum's last bit may change how it is quantised for the second product, so these are exact.
    if bits and c.choose(True, False):
        layer.accuracy_level, layer.activation = 4, "relu"

    def matrices(columns, depth):
        if not bits:
            return c.operand(count, columns, depth)
        shape, each = (columns, -(-depth // size)), []
        for _ in range(count):
            values = c.random.integers(0, 256, (*shape, size * bits // 8), np.uint8)
            zeros = c.random.integers(0, 2**bits, shape, np.uint8) if has_zeros else None
            scales = np.exp2(c.random.integers(-2, 0, shape) - bits).astype(np.float32)
            product, packed = layers.BlockMatMul.packing(values, scales, zeros, depth, bits)
            each.append(packed)
        layer.layouts = (*layer.layouts, product.layout)
        return np.stack(each)

    def rows(*shape):
        x = c.values(*shape)
        if layer.accuracy_level:
            x[:, ::size] = 127
        return x

    tokens, columns = c.size(1, c.choose(4, 30, 300)), inner * (1 + layer.is_gated)
    x, scores = c.input(tokens, width, make=rows), c.input(tokens, count)
    up = matrices(columns, width), c.values(count, columns)
    down = matrices(width, inner), c.values(count, width)
    c.kernel, c.tolerance = "experts", 2e-5
    return c.add(layer, x, scores, *up, *down, *[scores][: c.between(0, 1)])


GENERATORS = [experts]
