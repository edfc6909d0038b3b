"""A random network under construction, which evaluates each layer as it is added.

Every tensor is computed at two input sizes, and at each size once more with noise of the order of
rounding added after every layer. A layer that is invalid at either size, or that amplifies the
noise, is rejected. So the finished network is valid, and can be compared tightly.
"""

import numpy as np

from lamella import LamellaError, Network, layers
from lamella.graph import OutputSlot, TensorDescription, describe_layer, run_layer

NOISE = 3e-7
LARGEST_DRIFT = 2e-5
MOST_ELEMENTS = 40_000
CHANNELS = (1, 2, 3, 4, 5, 7, 8, 12, 16, 17, 24, 32, 33, 48, 64, 70)


class Rejected(Exception):  # noqa: N818 - the generator just tries something else.
    pass


def need(condition):
    if not condition:
        raise Rejected


def magnitude(x):
    """What errors in an array are measured against. Only floats may have any."""
    return max(float(np.abs(x[np.isfinite(x)]).max(initial=0)), 0.1) if x.dtype.kind == "f" else 0


class GrowingGraph:
    def __init__(self, seed):
        self.random = np.random.default_rng(seed)
        self.network = Network()
        self.values = {}  # For each tensor: exact at both sizes, then noisy at both.
        self.pool = []  # The tensors that later steps may read.
        self.inner = []  # Those inside steps, where a second reader must stop a rewrite.
        self.names = {}

    # Chance.

    def choose(self, *options):
        return options[self.random.integers(len(options))]

    def chance(self, probability=0.5):
        return bool(self.random.random() < probability)

    def between(self, low, high):
        return int(self.random.integers(low, high + 1))

    def several(self, count, *options):
        return tuple(self.choose(*options) for _ in range(count))

    def normal(self, *shape, scale=1.0):
        return np.asarray(self.random.standard_normal(shape) * scale, np.float32)

    def positive(self, *shape):
        return np.asarray(self.random.uniform(0.5, 1.5, shape), np.float32)

    # Looking.

    def shape(self, x):
        """The shape, with a pair of sizes for each axis that differs between the two runs."""
        first, second = (value.shape for value in self.values[x][:2])
        return tuple(a if a == b else (a, b) for a, b in zip(first, second, strict=True))

    def rank(self, x):
        return self.values[x][0].ndim

    def fixed(self, x, axis):
        need(-self.rank(x) <= axis < self.rank(x) and isinstance(self.shape(x)[axis], int))
        return self.shape(x)[axis]

    def axis(self, x):
        need(self.rank(x))
        return self.between(-self.rank(x), self.rank(x) - 1)

    def pick(self):
        """Mostly the newest tensor, so that chains grow long enough to fuse."""
        if self.inner and self.chance(0.08):
            return self.choose(*self.inner)
        return self.pool[-1] if self.chance(0.7) else self.choose(*self.pool)

    # Growing.

    def add_first_input(self):
        rank = self.choose(1, 2, 3, 3, 3, 4, 4, 4, 4, 5)
        channels, is_open = self.choose(min(1, rank - 1), rank - 1), self.chance(0.65)
        longest = {1: 80, 2: 70, 3: 40, 4: 14, 5: 6}[rank]

        def size(axis):
            if axis == channels:
                return self.choose(*CHANNELS)
            a, b = (self.between(1, 3 if axis == 0 and rank > 2 else longest) for _ in range(2))
            return (a, b) if is_open and a != b and self.chance(0.7) else a

        self.pool.append(self.input([size(axis) for axis in range(rank)]))

    def input(self, shape, make=None):
        """Sizes are as `shape` gives them. `make` draws an array, by default a normal one."""
        make = make or self.normal
        arrays = [make(*(s if isinstance(s, int) else s[run] for s in shape)) for run in (0, 1)]
        declared = [
            s if isinstance(s, int) else self.names.setdefault(s, f"size{len(self.names)}")
            for s in shape
        ]
        slot = self.network.add_input(f"x{len(self.network.inputs)}", declared, arrays[0].dtype)
        self.values[slot] = arrays * 2
        return slot

    def constant(self, value):
        plain = isinstance(value, float)
        slot = self.network.add_constant(np.float32(value) if plain else value)
        self.values[slot] = [slot.layer.value] * 4
        return slot

    def add(self, layer, *inputs):
        """The layer's first output. Inputs that are not tensors become constants."""
        sources = [x if isinstance(x, OutputSlot) else self.constant(x) for x in inputs]
        self.network.add(layer, *sources)
        runs = []
        for arrays in zip(*(self.values[source] for source in sources), strict=True):
            try:
                outputs = describe_layer(layer, [TensorDescription.of(x) for x in arrays])
            except LamellaError:
                raise Rejected from None
            need(all(0 < np.prod(x.shape) <= MOST_ELEMENTS and x.rank <= 6 for x in outputs))
            runs.append(run_layer(layer, arrays))
        for slot, (*exact, first, second) in zip(
            layer.outputs, zip(*runs, strict=True), strict=True
        ):
            need(exact[0].ndim == exact[1].ndim)
            self.values[slot] = [*exact, self._disturb(first), self._disturb(second)]
            if self._is_sound(slot):
                self.inner.append(slot)
        return layer.outputs[0]

    def apply(self, operation, *inputs):
        if operation in list(layers.ActivationKind):
            return self.add(layers.Activation(operation), *inputs)
        return self.add(layers.Elementwise(operation), *inputs)

    def keep(self, x):
        need(self._is_sound(x))
        self.pool.append(x)

    def checkpoint(self):
        return len(self.network), len(self.inner), len(self.pool)

    def roll_back(self, checkpoint):
        count, inner, pool = checkpoint
        for layer in reversed(self.network.layers[count:]):
            self.network.remove(layer)
        del self.inner[inner:], self.pool[pool:]

    def finish(self):
        ends = [x for x in self.pool if not x.reader_count] or self.pool[-1:]
        extra = [x for x in self.inner if self.chance(0.04)]
        for index, x in enumerate(ends + extra):
            self.network.add_output(f"y{index}", x)
        inputs = self.network.inputs
        return self.network, [
            {x.name: self.values[x.outputs[0]][i] for x in inputs} for i in (0, 1)
        ]

    def _disturb(self, x):
        if x.dtype.kind != "f":
            return x
        # Rounding is relative to each element, but the terms of a sum can be larger than it is.
        size = np.where(np.isfinite(x), np.abs(x), 0) + min(magnitude(x), 30) / 3
        with np.errstate(over="ignore"):  # A mask may hold the least float.
            return np.asarray(x + self.normal(*x.shape, scale=NOISE) * size, x.dtype)

    def _is_sound(self, x):
        """Whether a tensor is fit to be read by any step, and to be compared."""
        values = self.values[x]
        return values[0].dtype == np.float32 and all(
            np.abs(exact).max() < 100
            and np.abs(noisy - exact).max() < LARGEST_DRIFT * magnitude(exact)
            for exact, noisy in zip(values[:2], values[2:], strict=True)
        )
