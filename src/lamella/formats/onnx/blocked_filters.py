"""Filters in onnxruntime's blocked layout, and what they reveal of its block size."""

import platform
from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from lamella.graph import Array

BLOCKS = (8, 16)
_LARGEST_VOTER = 1 << 20  # Elements. Larger filters would only take longer to say the same.
_LANDSLIDE = 8


class Filters(NamedTuple):
    """A convolution's weights. They have the plain shape, [O, I, H, W], but another order."""

    stored: Array
    groups: int
    input_is_blocked: bool

    @property
    def is_depthwise(self) -> bool:
        return self.groups > 1 and self.stored.shape[:2] == (self.groups, 1)

    def fit(self, block: int) -> bool:
        outputs, inputs = self.stored.shape[:2]
        if not self.input_is_blocked:
            return self.groups == 1 and inputs < block and outputs % block == 0
        if self.is_depthwise:
            return not outputs % block
        return not (inputs % block or outputs % (block * self.groups))

    def plain(self, block: int) -> Array:
        """They are stored as [O / block, I / inner, H, W, inner, block]."""
        outputs, inputs, *window = self.stored.shape
        inner = block if self.input_is_blocked and not self.is_depthwise else 1
        split = self.stored.reshape(outputs // block, inputs // inner, *window, inner, block)
        return split.transpose(0, 5, 1, 4, 2, 3).reshape(self.stored.shape)


def block_by_magnitudes(convolutions: Iterable[Filters]) -> int | None:
    """The block size with which the weights look trained, if one clearly does.

    Training leaves each filter, input channel and tap with a magnitude of its own, and the wrong
    order mixes those. So each convolution votes by an analysis of variance. Random weights abstain,
    and so do those that are mostly zeros, whose pattern may be anything.
    """
    votes = Counter[int]()
    for filters in convolutions:
        stored = filters.stored
        if stored.size > _LARGEST_VOTER or 2 * np.count_nonzero(stored) <= stored.size:
            continue
        with np.errstate(all="ignore"):
            scores = {block: _explained(filters.plain(block)) for block in BLOCKS}
        loser, winner = sorted(scores, key=scores.__getitem__)
        # By chance, a score is chi-squared with about this many degrees of freedom.
        freedom = sum(stored.shape[:2]) + stored[0, 0].size
        if scores[winner] > 1.2 * scores[loser] + 10 * freedom**0.5:
            votes[winner] += 1
        if abs(votes[8] - votes[16]) == _LANDSLIDE:
            break
    return next((block for block in BLOCKS if 4 * votes[block] > 3 * votes.total()), None)


def _explained(weights: Array) -> float:
    """The sum of squares between filters, channels and taps, in units of the variance."""
    x = np.sqrt(np.abs(weights)).reshape(*weights.shape[:2], -1)  # The root tames outliers.
    between = sum(x.mean(axes).var() for axes in ((1, 2), (0, 2), (0, 1)))
    return float(x.size * between / x.var())


def block_of_host() -> int:
    """What onnxruntime would take here: 8 on x86 without AVX-512, and otherwise 16."""
    from llvmlite import binding

    is_x86 = platform.machine().lower() in ("x86_64", "amd64")
    return 8 if is_x86 and not binding.get_host_cpu_features().get("avx512f") else 16
