"""The arguments that several commands share, and how their text is read."""

import re
from collections.abc import Sequence
from typing import Annotated, Any, TypeAlias

import typer

import lamella
from lamella.errors import InputError
from lamella.images import Fit, Preparation

DEFAULT_BACKENDS = "cpu,reference"


def option(metavar: str, text: str, *names: str, **settings: Any) -> Any:
    return typer.Option(*names, metavar=metavar, help=text, **settings)


Model: TypeAlias = Annotated[str, typer.Argument(help="A model file, or hf://owner/repo/file.")]
Weights: TypeAlias = Annotated[
    str | None, option("FILE", "The second file of a Caffe, Darknet or OpenVINO model.")
]
Inputs: TypeAlias = Annotated[
    list[str] | None,
    typer.Argument(
        help="Pictures, .npy or .npz files. NAME=FILE says which input a file is for.",
    ),
]
Backends: TypeAlias = Annotated[
    str, option("A,B", "Back ends, in order of preference.", "--backends", "--backend")
]
Precision: TypeAlias = Annotated[
    str, option("fp32|bf16|fp16", "How float32 values may be held and multiplied.")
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
Shape: TypeAlias = Annotated[
    list[str] | None,
    option(
        "[NAME=]SIZES",
        "An input's shape (x=1x3x480x640), or a named size (length=128). Repeatable.",
    ),
]
Json: TypeAlias = Annotated[bool, typer.Option("--json", help="Print JSON, for programs to read.")]

Size: TypeAlias = Annotated[str | None, option("HxW", "Picture size, if the model's is open.")]
Fitting: TypeAlias = Annotated[
    Fit, typer.Option(help="How a picture gets the input's proportions.")
]
Scale: TypeAlias = Annotated[float | None, option("X", "The level of white: 1, or 255.")]
Mean: TypeAlias = Annotated[str | None, option("R,G,B", "Subtracted from a picture's levels.")]
Deviation: TypeAlias = Annotated[
    str | None, option("R,G,B", "Divides them next.", "--deviation", "--std")
]
Bgr: TypeAlias = Annotated[bool, typer.Option("--bgr", help="Put a picture's blue channel first.")]


def source_of(model: str, weights: str | None) -> "str | lamella.Network":
    """What to compile. A path stays one, since the cache knows whole programs by their files."""
    return model if weights is None else lamella.load(model, weights)


def compiling(
    backends: str, precision: str, threads: int | None, fusion: bool, winograd: bool
) -> dict[str, Any]:
    """The arguments of `lamella.compile` that the shared options stand for."""
    return {
        "backends": parse_names(backends),
        "precision": precision,
        "threads": threads,
        "fusion": fusion,
        "winograd": winograd,
    }


def preparation_of(
    size: str | None,
    fit: Fit = Fit.CROP,
    scale: float | None = None,
    mean: str | None = None,
    deviation: str | None = None,
    bgr: bool = False,
) -> Preparation:
    sizes = () if size is None else parse_sizes(size, "--size", "480x640 (height first)")
    if len(sizes) > 2:
        raise InputError(f"--size takes a height and a width such as 480x640, but got {size!r}")
    return Preparation(
        size=(sizes[0], sizes[-1]) if sizes else None,
        fit=fit,
        scale=scale,
        mean=parse_numbers(mean, "--mean"),
        deviation=parse_numbers(deviation, "--deviation"),
        bgr=bgr,
    )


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


def parse_numbers(text: str | None, option: str) -> list[float] | None:
    try:
        return None if text is None else [float(part) for part in parse_names(_unbracketed(text))]
    except ValueError:
        raise InputError(
            f"{option} takes numbers such as 0.5 or 0.485,0.456,0.406, but got {text!r}"
        ) from None


def _unbracketed(text: str) -> str:
    return text.strip("[](), ")
