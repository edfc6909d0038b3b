"""The sizes of an SSD's prior boxes, which Caffe and OpenVINO describe alike."""

import itertools
import math
from collections.abc import Sequence

from lamella.layers.rules import require

MOST_PRIORS = 1 << 12  # In one cell.


def prior_extents(
    least: Sequence[float],
    most: Sequence[float],
    aspect_ratios: Sequence[float],
    *,
    flip: bool,
    squares_first: bool = True,
) -> list[tuple[float, float]]:
    """The width and height of each prior of a cell.

    Each of the `least` sizes gives a square, a larger one if it has a partner in `most`, and an
    oblong for each ratio and, with `flip`, for its inverse.
    """
    count = len(least) * (len(aspect_ratios) + 1)
    require(count <= MOST_PRIORS, "it has too many priors in each cell")
    ratios: list[float] = []
    for ratio in aspect_ratios:
        if all(abs(ratio - known) >= 1e-6 for known in (1, *ratios)):
            ratios += [ratio, 1 / ratio] if flip else [ratio]
    extents = []
    for size, largest in itertools.zip_longest(least, most[: len(least)]):
        larger = [(math.sqrt(size * largest),) * 2] if largest else []
        oblong = [(size * math.sqrt(ratio), size / math.sqrt(ratio)) for ratio in ratios]
        extents += [(size, size), *(larger + oblong if squares_first else oblong + larger)]
    return extents
