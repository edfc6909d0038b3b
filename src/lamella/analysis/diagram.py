"""Boxes of text with arrows between them, and their form in Graphviz's language."""

from collections.abc import Sequence
from enum import StrEnum, auto
from typing import NamedTuple

from lamella.backends import Step


class Style(StrEnum):
    TITLE = auto()
    DETAIL = auto()
    REMARK = auto()


class Line(NamedTuple):
    text: str  # It has no control characters.
    style: Style


class Box(NamedTuple):
    lines: tuple[Line, ...]
    colour: str
    layers: tuple[str, ...] = ()
    step: Step | None = None


class Arrow(NamedTuple):
    """A tensor, and the numbers of the boxes that write and read it."""

    writer: int
    reader: int
    tensor: str


def dot_text(boxes: Sequence[Box], arrows: Sequence[Arrow]) -> str:
    """Nodes are numbered and labels are plain strings, so that no name can become markup."""
    statements = ['node [shape=box, style="rounded,filled", fontname="Helvetica", fontsize=10]']
    for number, box in enumerate(boxes):
        label = "".join(
            f"{'  ' * (x.style != Style.TITLE)}{_escaped(x.text)}\\l" for x in box.lines
        )
        statements.append(f'n{number} [label="{label}", fillcolor="{box.colour}"]')
    statements += (f"n{arrow.writer} -> n{arrow.reader}" for arrow in arrows)
    return "digraph model {\n" + "".join(f"  {statement};\n" for statement in statements) + "}\n"


def _escaped(text: str) -> str:
    # Graphviz reads entities even in a plain string.
    return text.replace("\\", "\\\\").replace('"', '\\"').replace("&", "&amp;")
