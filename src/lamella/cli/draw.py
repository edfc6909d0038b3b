"""`lamella draw`: a picture of a model."""

from pathlib import Path
from typing import Annotated

import lamella
from lamella.cli import options
from lamella.cli.display import note, print_json, progress_display
from lamella.cli.inputs import model_and_inputs
from lamella.files import check_destination


def draw(
    model: options.Model,
    inputs: options.Inputs = None,
    save: Annotated[
        Path | None, options.option("FILE", "A .svg, .dot or .gv file to write.", "--save", "-o")
    ] = None,
    shape: options.Shape = None,
    json: options.Json = False,
    size: options.Size = None,
    weights: options.Weights = None,
    backends: options.Backends = options.DEFAULT_BACKENDS,
    precision: options.Precision = "fp32",
    threads: options.Threads = None,
    fusion: options.Fusion = True,
    winograd: options.Winograd = True,
) -> None:
    """Draw a model, as SVG or for Graphviz.

    Layers that are fused share a box, coloured by its back end. With no file to write, Graphviz's
    text is printed.

    Example: lamella draw resnet50.onnx -o resnet50.svg
    """
    from lamella.analysis.drawing import SUFFIXES

    shapes = options.parse_shapes(shape)
    if save is not None:
        check_destination(save, *SUFFIXES)
    with progress_display() as progress:
        drawing = lamella.draw(
            *model_and_inputs(model, weights, inputs, size),
            shapes=shapes,
            progress=progress,
            **options.compiling(backends, precision, threads, fusion, winograd),
        )
    if save is not None:
        drawing.save(save)
        note(f"saved {save}")
    if json:
        print_json(drawing.to_dict())
    elif save is None:
        print(drawing.dot(), end="")
