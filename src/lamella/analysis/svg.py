"""Boxes and arrows as an SVG picture."""

import html
import unicodedata
from collections.abc import Iterator, Sequence
from itertools import pairwise

from lamella.analysis.diagram import Arrow, Box, Style
from lamella.analysis.layout import Point, lay_out

# The font is monospaced so that the width of a text is known without measuring it.
_CHARACTER, _LINE, _PADDING = 6.7, 14, 7
_HEAD = """<style>
text { font: 11px monospace; fill: #111 }
.title { font-weight: bold }
.detail { fill: #444 }
.remark { font-style: italic }
g rect { stroke: #667 }
.link { fill: none; stroke: #556; stroke-width: 1.2 }
</style>
<marker id="tip" viewBox="0 0 8 8" refX="7" refY="4" markerWidth="6" markerHeight="6" orient="auto">
<path d="M0 0L8 4L0 8z" fill="#556"/>
</marker>
<rect width="100%" height="100%" fill="#fff"/>"""


def svg_text(boxes: Sequence[Box], arrows: Sequence[Arrow]) -> str:
    sizes = list(map(_size, boxes))
    layout = lay_out(sizes, [(arrow.writer, arrow.reader) for arrow in arrows])
    width, height = round(layout.width), round(layout.height)
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" '
        f'viewBox="0 0 {width} {height}">',
        _HEAD,
        *(f'<path class="link" d="{_curve(x)}"/>' for x in layout.lines),
        *(f'<path class="link" marker-end="url(#tip)" d="{_curve(x)}"/>' for x in layout.arrows),
        *(
            part
            for entry in zip(boxes, layout.corners, sizes, strict=True)
            for part in _box(*entry)
        ),
        "</svg>\n",
    ]
    return "\n".join(parts)


def _size(box: Box) -> Point:
    def columns(text: str) -> int:
        return sum(1 + (unicodedata.east_asian_width(c) in "WF") for c in text)

    widest = max(columns(line.text) + (line.style == Style.DETAIL) for line in box.lines)
    return widest * _CHARACTER + 2 * _PADDING, len(box.lines) * _LINE + 2 * _PADDING


def _box(box: Box, corner: Point, size: Point) -> Iterator[str]:
    yield f'<g transform="translate({corner[0]:.1f} {corner[1]:.1f})">'
    yield f'<rect width="{size[0]:.1f}" height="{size[1]}" rx="6" fill="{box.colour}"/>'
    for number, (text, style) in enumerate(box.lines, 1):
        x, y = _PADDING + _CHARACTER * (style == Style.DETAIL), _PADDING + number * _LINE - 3
        yield f'<text class="{style}" x="{x:.1f}" y="{y}">{html.escape(text)}</text>'
    yield "</g>"


def _curve(points: Sequence[Point]) -> str:
    """A path that leaves and meets each point vertically."""
    path = [f"M{points[0][0]:.1f} {points[0][1]:.1f}"]
    for (x0, y0), (x1, y1) in pairwise(points):
        middle = (y0 + y1) / 2
        bend = f"C{x0:.1f} {middle:.1f} {x1:.1f} {y0:.1f} {x1:.1f} {y1:.1f}"
        path.append(f"V{y1:.1f}" if abs(x1 - x0) < 0.05 else bend)
    return "".join(path)
