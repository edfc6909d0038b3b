"""`lamella bench`: how fast a model runs here."""

import time
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Annotated

import numpy as np
import typer

import lamella
from lamella.cli import options
from lamella.cli.display import duration, print_table, progress_display
from lamella.cli.inputs import InputFiles, check_present
from lamella.errors import InputError
from lamella.graph import Array, Kind, TensorSpec
from lamella.images import Preparation

_SECONDS, _LEAST_RUNS = 2.0, 5  # How long to measure, unless a number of runs is given.


def bench(
    model: options.Model,
    inputs: options.Inputs = None,
    shape: Annotated[
        list[str] | None,
        typer.Option(
            metavar="[NAME=]SIZES",
            help="An input's shape (x=1x3x480x640), or a named size (length=128). Repeatable.",
        ),
    ] = None,
    runs: Annotated[
        int | None, typer.Option(min=1, metavar="N", help="Runs to time; by default, 2 s of them.")
    ] = None,
    outputs: options.Outputs = None,
    backends: options.Backends = options.DEFAULT_BACKENDS,
    threads: options.Threads = None,
    fusion: options.Fusion = True,
    winograd: options.Winograd = True,
) -> None:
    """Time a model.

    An input without a file is filled with random floats, or with ones. An open batch size is 1,
    and other open sizes need --shape.

    Example: lamella bench minilm.onnx --shape input_ids=1x128
    """
    check_present(inputs or [])
    began = time.perf_counter()
    with progress_display() as progress:
        engine = lamella.compile(
            model,
            backends=options.parse_names(backends),
            threads=threads,
            fusion=fusion,
            winograd=winograd,
            outputs=outputs or None,
            progress=progress,
        )
        files = InputFiles(inputs or [], engine.inputs, Preparation())
        if len(files.unnamed) > 1:
            raise InputError("bench times one set of inputs; pass one file, or NAME=FILE for each")
        arrays = made_up_inputs(engine.inputs, next(files.runs())[1], shape or [])
        progress("first run", 0, 1)  # It compiles the layers whose sizes depend on data.
        engine.run(arrays)
    first_result = time.perf_counter() - began

    times: list[float] = []
    deadline = time.perf_counter() + (0 if runs else _SECONDS)
    while len(times) < (runs or _LEAST_RUNS) or time.perf_counter() < deadline:
        began = time.perf_counter()
        engine.run(arrays)
        times.append(time.perf_counter() - began)

    median, slow = np.percentile(times, (50, 90))
    activations = engine.statistics.activation_bytes
    operations = sum(entry.operations for entry in engine.profile(arrays))
    steps = Counter(step.backend for step in engine.steps)
    rows = [
        *(["input", f"{name} {x.dtype}{list(x.shape)}"] for name, x in arrays.items()),
        ["first result", f"{duration(first_result)}, compiling included"],
        ["median", f"{duration(median)} over {len(times)} runs"],
        ["fastest", duration(min(times))],
        ["90% within", duration(slow)],
        ["arithmetic", f"{operations / 1e9:.3g} GFLOP at {operations / median / 1e9:.1f} GFLOP/s"],
        ["activations", f"{activations / 1e6:.1f} MB"],
        ["steps", ", ".join(f"{count} on {name}" for name, count in steps.items()) or "none"],
    ]
    print_table(rows, "<<")


def made_up_inputs(
    specs: Sequence[TensorSpec], given: Mapping[str, Array], shape_options: Sequence[str]
) -> dict[str, Array]:
    """The `given` arrays, and others for the remaining inputs. Sizes of one name agree."""
    shapes, sizes = _read_shapes(specs, shape_options)
    if both := shapes.keys() & given.keys():
        raise InputError(f"input {min(both)!r} has both a file and a --shape; give only one")
    shapes |= {name: array.shape for name, array in given.items()}
    for spec in specs:
        for axis, size in zip(spec.shape or (), shapes.get(spec.name, ()), strict=False):
            if isinstance(axis, str):
                sizes.setdefault(axis, size)
    random, arrays = np.random.default_rng(0), dict(given)
    for spec in specs:
        if spec.name in given or (spec.optional and spec.name not in shapes):
            continue
        if spec.kind != Kind.TENSOR:
            raise InputError(f"input {spec.name!r} is a {spec}, which bench cannot make up")
        shape = shapes[spec.name] if spec.name in shapes else _settled_shape(spec, sizes)
        dtype = np.dtype(np.float32) if spec.dtype is None else spec.dtype
        try:
            # One is a valid token, mask and divisor, where a random integer is often none.
            values = np.ones(shape, dtype) if dtype.kind in "iubO" else random.random(shape, "f")
        except ValueError:
            raise InputError(f"input {spec.name!r} of {list(shape)} is too large to hold") from None
        arrays[spec.name] = np.asarray(values).astype(str if dtype.hasobject else dtype, copy=False)
    return arrays


def _read_shapes(
    specs: Sequence[TensorSpec], texts: Sequence[str]
) -> tuple[dict[str, tuple[int, ...]], dict[str, int]]:
    """The shapes of inputs, and the values of named sizes."""
    inputs = [spec.name for spec in specs]
    axes = sorted({axis for spec in specs for axis in spec.shape or () if isinstance(axis, str)})
    shapes, sizes = {}, {}
    for text in texts:
        name, _, value = text.rpartition("=")
        numbers = options.parse_sizes(value, "--shape", "x=1x3x480x640")
        if name in inputs or (not name and len(inputs) == 1):
            shapes[name or inputs[0]] = numbers
        elif name in axes and len(numbers) == 1:
            sizes[name] = numbers[0]
        else:
            named = f", or NAME=SIZE for a size of {axes}" if axes else ""
            raise InputError(
                f"--shape {text} fits nothing; give NAME=SIZES for an input of {inputs}{named}"
            )
    return shapes, sizes


def _settled_shape(spec: TensorSpec, sizes: Mapping[str, int]) -> tuple[int, ...]:
    known = [sizes.get(axis) if isinstance(axis, str) else axis for axis in spec.shape or ()]
    if spec.shape is None or None in known[1:]:
        example = "x".join(str(size or (128 if axis else 1)) for axis, size in enumerate(known))
        raise InputError(
            f"input {spec.name!r} is {spec}, which leaves sizes open; "
            f"set them, as in --shape {spec.name}={example or '1x3x224x224'}"
        )
    return tuple(1 if size is None else size for size in known)
