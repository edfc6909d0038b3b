"""Draw the README's chart from the benchmark's JSON: `python -m benchmarks.chart JSON SVG`."""

import json
import sys
from pathlib import Path

from benchmarks.cases import CASES

_LEFT, _UNIT, _ROW, _TOP = 120, 240, 30, 44


def chart(results: dict) -> str:
    names = [name for name in results["cases"] if CASES[name].group == "batch 1"]
    ratios = [results["cases"][name]["ratio"] for name in names]
    width, bottom = _LEFT + _UNIT * max(*ratios, 1) + 70, _TOP + _ROW * len(names)
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width:.0f}" height="{bottom + 30}" '
        'font-family="sans-serif" font-size="14" fill="#222">',
        '<rect width="100%" height="100%" fill="white"/>',
        '<text x="12" y="24" font-weight="bold">Speed over the fastest other engine</text>',
    ]
    for row, (name, ratio) in enumerate(zip(names, ratios, strict=True)):
        top, end = _TOP + row * _ROW, _LEFT + _UNIT * ratio
        parts += [
            f'<text x="{_LEFT - 10}" y="{top + 16}" text-anchor="end">{name}</text>',
            f'<rect x="{_LEFT}" y="{top}" width="{end - _LEFT:.0f}" height="22" fill="#4a90c2"/>',
            f'<text x="{end + 8:.0f}" y="{top + 16}">{ratio:.2f}x</text>',
        ]
    level = _LEFT + _UNIT
    parts += [
        f'<path d="M{level} {_TOP - 6}V{bottom}" stroke="#222" stroke-dasharray="4"/>',
        f'<text x="{level}" y="{bottom + 18}" text-anchor="middle">as fast</text>',
    ]
    return "\n".join([*parts, "</svg>", ""])


if __name__ == "__main__":
    source, target = map(Path, sys.argv[1:])
    target.write_text(chart(json.loads(source.read_text())))
