"""Traced integers. Shape rules run on them once, and a replay serves every later size."""

from lamella.sizes.replay import Replay, unifier
from lamella.sizes.traced import (
    Size,
    Trace,
    Traced,
    ceil_divide,
    hint,
    magnitude,
    maximum,
    minimum,
    product,
    require_equal,
    round_up,
    same,
    scale,
)

__all__ = [
    "Replay",
    "Size",
    "Trace",
    "Traced",
    "ceil_divide",
    "hint",
    "magnitude",
    "maximum",
    "minimum",
    "product",
    "require_equal",
    "round_up",
    "same",
    "scale",
    "unifier",
]
