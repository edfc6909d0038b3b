"""The arguments that several commands share, and how their text is read."""

import re
from typing import Annotated, TypeAlias

import typer

from lamella.errors import InputError

DEFAULT_BACKENDS = "cpu,reference"

Model: TypeAlias = Annotated[str, typer.Argument(help="An ONNX file, or hf://owner/repo/file.")]
Inputs: TypeAlias = Annotated[
    list[str] | None,
    typer.Argument(
        help="Pictures, .npy or .npz files. NAME=FILE says which input a file is for.",
    ),
]
Backends: TypeAlias = Annotated[
    str, typer.Option(metavar="A,B", help="Back ends, in order of preference.")
]
Threads: TypeAlias = Annotated[
    int | None, typer.Option(min=1, metavar="N", help="Threads to use; by default, one a core.")
]
Fusion: TypeAlias = Annotated[bool, typer.Option(help="Merge layers into single kernels.")]
Winograd: TypeAlias = Annotated[
    bool, typer.Option(help="Use Winograd's algorithm for 3x3 convolutions where it pays.")
]
Outputs: TypeAlias = Annotated[
    list[str] | None,
    typer.Option(
        metavar="NAME", help="Return this tensor instead of the model's outputs. Repeatable."
    ),
]


def parse_names(text: str) -> list[str]:
    return text.replace(",", " ").split()


def parse_sizes(text: str, option: str, example: str) -> tuple[int, ...]:
    """Sizes as people write them: 1x3x8, 1,3,8 or [1, 3, 8]."""
    parts = re.split(r"\s*[x,\N{MULTIPLICATION SIGN}]\s*|\s+", _unbracketed(text).lower())
    if not all(part.isdecimal() and len(part) < 10 for part in parts):
        raise InputError(f"{option} takes sizes such as {example}, but got {text!r}")
    return tuple(map(int, parts))


def parse_numbers(text: str | None, option: str) -> list[float] | None:
    try:
        return None if text is None else [float(part) for part in parse_names(_unbracketed(text))]
    except ValueError:
        raise InputError(
            f"{option} takes numbers such as 0.5 or 0.485,0.456,0.406, but got {text!r}"
        ) from None


def _unbracketed(text: str) -> str:
    return text.strip("[](), ")
