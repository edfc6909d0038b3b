"""The arguments that several commands share, singly or as groups."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, TypeAlias

import typer

import lamella
from lamella.cli.parsing import parse_names, parse_numbers, parse_size
from lamella.images import Fit, Preparation

SECOND_FILE = "The second file of a Caffe, Darknet or OpenVINO model."


def option(metavar: str, text: str, *names: str, **settings: Any) -> Any:
    return typer.Option(*names, metavar=metavar, help=text, **settings)


Model: TypeAlias = Annotated[str, typer.Argument(help="A model file, or hf://owner/repo/file.")]
Weights: TypeAlias = Annotated[str | None, option("FILE", SECOND_FILE)]
Inputs: TypeAlias = Annotated[
    list[str] | None,
    typer.Argument(
        help="Pictures, .npy or .npz files. NAME=FILE says which input a file is for.",
    ),
]
Threads: TypeAlias = Annotated[
    int | None, typer.Option(min=1, metavar="N", help="Threads to use; by default, one a core.")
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
Saved: TypeAlias = Annotated[Path, option("FILE.onnx", "Where to save the model.", "--out", "-o")]


@dataclass
class Compiling:
    """How to compile."""

    backends: Annotated[
        str, option("A,B", "Back ends, in order of preference.", "--backends", "--backend")
    ] = "cpu,reference"
    precision: Annotated[
        str, option("fp32|bf16|fp16", "How float32 values may be held and multiplied.")
    ] = "fp32"
    threads: Threads = None
    fusion: Annotated[bool, typer.Option(help="Merge layers into single kernels.")] = True
    winograd: Annotated[
        bool, typer.Option(help="Use Winograd's faster convolutions and products where they pay.")
    ] = True

    def arguments(self) -> dict[str, Any]:
        """For `lamella.compile`."""
        return vars(self) | {"backends": parse_names(self.backends)}


@dataclass
class Pictures:
    """How to prepare pictures."""

    size: Size = None
    fit: Annotated[Fit, typer.Option(help="How a picture gets the input's proportions.")] = Fit.CROP
    scale: Annotated[float | None, option("X", "The level of white: 1, or 255.")] = None
    mean: Annotated[str | None, option("R,G,B", "Subtracted from a picture's levels.")] = None
    deviation: Annotated[
        str | None, option("R,G,B", "Divides them next.", "--deviation", "--std")
    ] = None
    bgr: Annotated[bool, typer.Option("--bgr", help="Put a picture's blue channel first.")] = False

    def preparation(self) -> Preparation:
        return Preparation(
            size=parse_size(self.size),
            fit=self.fit,
            scale=self.scale,
            mean=parse_numbers(self.mean, "--mean"),
            deviation=parse_numbers(self.deviation, "--deviation"),
            bgr=self.bgr,
        )


def source_of(model: str, weights: str | None) -> "str | lamella.Network":
    """What to compile. A path stays one, since the cache knows whole programs by their files."""
    return model if weights is None else lamella.load(model, weights)
