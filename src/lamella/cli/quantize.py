"""`lamella quantize`: a quantised model from a float one, and what that cost and gained."""

import dataclasses
import itertools
import math
import re
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Annotated, Any

import typer

from lamella import files, formats, quantization
from lamella.analysis.inputs import made_up_inputs
from lamella.batch.items import Items
from lamella.cli import options
from lamella.cli.display import note, print_json, progress_display
from lamella.cli.inputs import InputFiles, has_pictures
from lamella.cli.options import option
from lamella.errors import InputError
from lamella.formats.saving import data_file_of
from lamella.formats.verbatim import verbatim
from lamella.graph import Array, Network, TensorSpec
from lamella.images import Preparation
from lamella.layers import StandIn
from lamella.runtime.placement import with_bodies
from lamella.text import plain
from lamella.vision.interpreter import Interpreter

_MEASURED = 8  # Calibration samples that the report runs again.
_OPEN_SIZE = 16  # What made-up inputs take for a dynamic size other than the batch.
# Saved as its layers, this operator would copy the KV cache for each token, in other engines.
_KEPT_WHOLE = "GroupQueryAttention"


def quantize(
    model: options.Model,
    out: options.Saved,
    pictures: options.Pictures,
    samples: Annotated[
        list[str] | None,
        typer.Argument(help="Typical inputs: folders, patterns, pictures, .npy or .npz files."),
    ] = None,
    dynamic: Annotated[
        bool, typer.Option("--dynamic", help="Find ranges on every run. It needs no samples.")
    ] = False,
    weight_bits: Annotated[
        int | None, option("4|8", "Quantise only the weights, in blocks. It needs no samples.")
    ] = None,
    block_size: Annotated[int, option("N", "Weights that share a scale: 16 to 256.")] = 32,
    symmetric: Annotated[
        bool,
        typer.Option("--symmetric/--zero-points", help="Whether blocks do without zero points."),
    ] = True,
    calibration: Annotated[
        quantization.Calibration, typer.Option(help="percentile leaves outliers out of a range.")
    ] = quantization.Calibration.MINMAX,
    percentile: Annotated[float, option("P", "The share that is kept at either end.")] = 99.99,
    per_channel: Annotated[
        bool,
        typer.Option("--per-channel/--per-tensor", help="One scale a channel, or one for all."),
    ] = True,
    activation_type: Annotated[str, option("uint8|int8", "The type between layers.")] = "uint8",
    input_type: Annotated[str, option("float32|int8|uint8", "What the model takes.")] = "float32",
    output_type: Annotated[str, option("float32|int8|uint8", "What the model gives.")] = "float32",
    exclude: Annotated[
        list[str] | None, option("NAME", "Keep this layer, or type of layer, float. Repeatable.")
    ] = None,
    check: Annotated[
        list[str] | None, option("FILES", "Measure on these, and not on the samples. Repeatable.")
    ] = None,
    measure: Annotated[
        bool, typer.Option(help="Run both models for the report, which needs memory for both.")
    ] = True,
    shape: options.Shape = None,
    weights: options.Weights = None,
    threads: options.Threads = None,
    as_json: options.Json = False,
) -> None:
    """Quantise a model to 8 or 4 bits, save it as ONNX, and report its error, size and speed.

    Pictures are prepared as by `lamella run`. A .npz file holds one sample, by input name.

    Example: lamella quantize resnet50.onnx photos/ --out resnet50_int8.onnx

    Example: lamella quantize smollm2/model.onnx --weight-bits 4 --out smollm2/model_q4.onnx
    """
    out = out.expanduser()
    files.check_destination(out, ".onnx")
    preparation = pictures.preparation()
    shapes = options.parse_shapes(shape)
    calibrated = not dynamic and weight_bits is None
    if not samples and calibrated:
        raise InputError(
            "there are no samples; name a folder of typical inputs, "
            "or pass --dynamic or --weight-bits, which need none"
        )
    if check and not measure:
        raise InputError("--check names files to measure on; leave it or --no-measure out")
    paths, held_out = _find(samples), _find(check)
    files.refuse_overwriting([out, data_file_of(out)], [*paths, *held_out])
    with verbatim(*([] if weight_bits is None else [_KEPT_WHOLE])):
        network = formats.load(model, weights)
    files.refuse_overwriting([out], network.metadata.files)
    specs = [edge.spec for edge in network.inputs]
    if has_pictures([str(path) for path in (*paths, *held_out)]):
        preparation = Interpreter(network, preparation).preparation
    with progress_display() as progress:
        small = quantization.quantize(
            network,
            _Samples(paths, specs, preparation) if calibrated else None,
            calibration=calibration,
            percentile=percentile,
            per_channel=per_channel,
            activation_type=activation_type,
            input_type=input_type,
            output_type=output_type,
            exclude=exclude or (),
            dynamic=dynamic,
            weight_bits=weight_bits,
            block_size=block_size,
            symmetric=symmetric,
            threads=threads,
            progress=progress,
        )
        report, basis = None, "the files of --check" if held_out else "the samples"
        runnable = small
        if measure and any(isinstance(layer, StandIn) for layer in with_bodies(small)):
            network, runnable = formats.load(model, weights), _read_again(small)
        if measure and (held_out or paths):
            spread = held_out or paths[:: math.ceil(len(paths) / _MEASURED)]
            tests = _Samples(spread, specs, preparation)
            report = quantization.measure(
                network, runnable, tests, threads=threads, progress=progress
            )
    if measure and report is None:
        report, basis = _on_made_up_inputs(network, runnable, shapes, threads), "made-up inputs"
    formats.save(small, out)
    _show(out, small, report, basis, as_json)


def _read_again(network: Network) -> Network:
    """The network as its file will be read, in which operators that were kept whole can run."""
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        formats.save(network, path := Path(folder, "model.onnx"))
        again = formats.load(path)
    again.remove_unused()
    return again


def _find(sources: Sequence[str] | None) -> list[Path]:
    paths = sorted(Items(sources)) if sources else []
    if sources and not paths:
        raise InputError(f"there are no pictures, .npy or .npz files in {', '.join(sources)}")
    return paths


class _Sample(dict[str, Array]):
    label: str


@dataclasses.dataclass
class _Samples:
    """Reads each file only when its turn comes."""

    paths: Sequence[Path]
    specs: Sequence[TensorSpec]
    preparation: Preparation

    def __len__(self) -> int:
        return len(self.paths)

    def __iter__(self) -> Iterator[_Sample]:
        for path in self.paths:
            sample = _Sample(InputFiles([str(path)], self.specs, self.preparation).only_run())
            sample.label = str(path)
            yield sample


def _on_made_up_inputs(
    network: Network, small: Network, shapes: dict[str, tuple[int, ...]], threads: int | None
) -> quantization.Report | None:
    specs = [edge.spec for edge in network.inputs]
    later = itertools.chain.from_iterable((spec.likely_shape or ())[1:] for spec in specs)
    # A decoder's KV cache starts empty, so that its mask is as long as its tokens.
    whole = not shapes.keys().isdisjoint(("", *(spec.name for spec in specs)))
    named = () if whole else (size for size in later if isinstance(size, str))
    usual = {size: (0 if re.fullmatch(r"past\w*", size) else _OPEN_SIZE,) for size in named}
    try:
        inputs = made_up_inputs(specs, None, usual | shapes)
        return quantization.measure(network, small, [inputs], threads=threads)
    except InputError as error:
        if shapes:
            raise
        problem = "nothing is measured, since made-up inputs do not fit; pass --check or --shape"
        note(f"warning: {problem}. {error}")
        return None


def _show(
    out: Path, small: Network, report: quantization.Report | None, basis: str, as_json: bool
) -> None:
    codings = {
        "input": quantization.input_codings(small),
        "output": quantization.output_codings(small),
    }
    if as_json:
        record: dict[str, Any] = {"file": str(out), "file_bytes": out.stat().st_size}
        for side, found in codings.items():
            record[f"{side}s"] = {
                n: c._asdict() | {"dtype": c.dtype.name} for n, c in found.items()
            }
        if report is not None:
            record |= vars(report) | {"measured_on": basis}
            record |= {key: record[key]._asdict() for key in ("weight_bytes", "seconds")}
            for key in ("errors", "layers"):
                record[key] = {n: e if math.isfinite(e) else None for n, e in record[key].items()}
        print_json(record)
        return
    lines = [f"saved {out}"]
    lines += (
        f"{side} {name}: quantised {dtype}, scale {scale:.8g}, zero point {zero}"
        for side, found in codings.items()
        for name, (scale, zero, dtype) in found.items()
    )
    if report is not None:
        lines += (f"measured on {basis}", *str(report).split("\n"))
    print(*map(plain, lines), sep="\n")
