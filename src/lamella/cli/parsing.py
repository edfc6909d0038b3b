"""Reading the lists of names, sizes and numbers that people type."""

import re
from collections.abc import Sequence

from lamella.errors import InputError


def parse_shapes(texts: Sequence[str] | None) -> dict[str, tuple[int, ...]]:
    """The values of --shape by name. One that has no name is under the empty one."""
    parts = (text.rpartition("=") for text in texts or ())
    return {name: parse_sizes(sizes, "--shape", "x=1x3x480x640") for name, _, sizes in parts}


def parse_names(text: str) -> list[str]:
    return text.replace(",", " ").split()


def parse_sizes(text: str, option: str, example: str) -> tuple[int, ...]:
    """Sizes as people write them: 1x3x8, 1,3,8 or [1, 3, 8]."""
    parts = re.split(r"\s*[x,\N{MULTIPLICATION SIGN}]\s*|\s+", _unbracketed(text).lower())
    if not all(part.isdecimal() and len(part) < 10 for part in parts):
        raise InputError(f"{option} takes sizes such as {example}, but got {text!r}")
    return tuple(map(int, parts))


def parse_size(text: str | None) -> tuple[int, int] | None:
    """The value of --size, as a height and a width. One number is both."""
    sizes = () if text is None else parse_sizes(text, "--size", "480x640 (height first)")
    if len(sizes) > 2:
        raise InputError(f"--size takes a height and a width such as 480x640, but got {text!r}")
    return (sizes[0], sizes[-1]) if sizes else None


def parse_numbers(text: str | None, option: str) -> list[float] | None:
    try:
        return None if text is None else [float(part) for part in parse_names(_unbracketed(text))]
    except ValueError:
        raise InputError(
            f"{option} takes numbers such as 0.5 or 0.485,0.456,0.406, but got {text!r}"
        ) from None


def _unbracketed(text: str) -> str:
    return text.strip("[](), ")
