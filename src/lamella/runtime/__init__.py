"""From a network to results: placement, planning for input sizes, and the engine."""

from lamella.runtime.compiler import compile
from lamella.runtime.engine import Engine

__all__ = ["Engine", "compile"]
