"""The table from an operator's name to the function that builds its layers."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, TypeAlias, TypeVar

from lamella.graph import OutputSlot

if TYPE_CHECKING:
    from lamella.formats.onnx.node import Node

# A node's outputs in order. Those that the node does not name may be None or left off.
Outputs: TypeAlias = OutputSlot | Sequence[OutputSlot | None]
Builder = TypeVar("Builder", bound="Callable[[Node], Outputs]")
Fallback = TypeVar("Fallback", bound="Callable[[Node], Outputs | None]")

OPERATORS: dict[tuple[str, str], Callable[[Node], Outputs]] = {}
FALLBACKS: list[Callable[[Node], Outputs | None]] = []


def operator(*names: str, domain: str = "") -> Callable[[Builder], Builder]:
    """Register a function for operators. Raising UnsupportedError in it gives a StandIn."""

    def register(builder: Builder) -> Builder:
        for name in names:
            assert (domain, name) not in OPERATORS, f"{name} is registered twice"
            OPERATORS[domain, name] = builder
        return builder

    return register


def fallback(builder: Fallback) -> Fallback:
    """Register a function to try on operators that have none of their own. None declines."""
    FALLBACKS.append(builder)
    return builder
