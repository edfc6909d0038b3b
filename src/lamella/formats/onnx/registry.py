"""The table from an operator's name to the function that builds its layers."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, TypeVar

from lamella.formats.construction import Outputs

if TYPE_CHECKING:
    from lamella.formats.onnx.node import Node

Translation = TypeVar("Translation", bound="Callable[[Node], Outputs]")
Fallback = TypeVar("Fallback", bound="Callable[[Node], Outputs | None]")

OPERATORS: dict[tuple[str, str], Callable[[Node], Outputs]] = {}
FALLBACKS: list[Callable[[Node], Outputs | None]] = []


def operator(*names: str, domain: str = "") -> Callable[[Translation], Translation]:
    """Register a function for operators. Raising UnsupportedError in it gives a StandIn."""

    def register(translation: Translation) -> Translation:
        for name in names:
            assert (domain, name) not in OPERATORS, f"{name} is registered twice"
            OPERATORS[domain, name] = translation
        return translation

    return register


def fallback(translation: Fallback) -> Fallback:
    """Register a function to try on operators that have none of their own. None declines."""
    FALLBACKS.append(translation)
    return translation
