"""Writes docs/layers.md from the classes in lamella.layers."""

import dataclasses
import inspect
from enum import StrEnum
from pathlib import Path
from typing import Any

from lamella import Layer, layers

PAGE = Path(__file__).parent.parent / "docs" / "layers.md"

INTRODUCTION = """\
# Layers

`python scripts/layer_table.py` generates this page from the classes in `lamella.layers`.
[building.md](building.md) shows how to connect them.

A layer is made with its attributes, which stay settable. Weights, and the shapes and axes that a
model may compute, are inputs. An attribute with no default is required, and those after a `*` are
given by name. A [choice](#choices) is an enum's member or its plain string.
"""


def public_layers() -> list[type[Layer]]:
    return [x for x in _public() if isinstance(x, type) and issubclass(x, Layer)]


def page() -> str:
    lines = [INTRODUCTION, "## Layers", "", "| Layer | Attributes | Meaning |", "|---|---|---|"]
    lines += [f"| `{x.__name__}` | {_attributes(x)} | {_meaning(x)} |" for x in public_layers()]
    lines += ["", "## Choices", "", "| Enum | Values |", "|---|---|"]
    choices = [x for x in _public() if isinstance(x, type) and issubclass(x, StrEnum)]
    lines += [f"| `{x.__name__}` | {', '.join(f'`{value}`' for value in x)} |" for x in choices]
    lines += ["", "## Other names", "", "| Name | Arguments | Meaning |", "|---|---|---|"]
    others = [x for x in _public() if x not in (*public_layers(), *choices)]
    lines += [f"| `{x.__name__}` | {_attributes(x)} | {_meaning(x)} |" for x in others]
    return "\n".join(lines) + "\n"


def _public() -> list[Any]:
    return [getattr(layers, name) for name in layers.__all__]


def _attributes(maker: Any) -> str:
    is_layer = maker in public_layers()
    if is_layer and not dataclasses.is_dataclass(maker):
        return ""
    parameters = list(inspect.signature(maker.__init__ if is_layer else maker).parameters.values())
    words: list[str] = []
    for parameter in parameters[is_layer:]:
        if parameter.kind == parameter.KEYWORD_ONLY and "*" not in words:
            words.append("*")
        default = parameter.default
        shown = f'"{default}"' if isinstance(default, str) else repr(default)
        words.append(parameter.name + ("" if default is parameter.empty else f"={shown}"))
    return f"`{', '.join(words)}`" if words else ""


def _meaning(maker: Any) -> str:
    """The docstring on one line. Outside code, Markdown would take a star for emphasis."""
    pieces = " ".join(maker.__doc__.split()).split("`")
    pieces[::2] = [piece.replace("*", r"\*") for piece in pieces[::2]]
    return "`".join(pieces)


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
