"""What a TFLite file says of its inputs and outputs, in the tables of metadata_schema.fbs.

The files that those tables name are in a zip archive at the model's end.
"""

import io
import zipfile
from typing import NamedTuple

from lamella.errors import ModelError
from lamella.formats.flatbuffer import Table
from lamella.formats.tflite import schema
from lamella.text import decode

_MODEL = "name description version subgraph_metadata"
_SUBGRAPH = "name description input_tensor_metadata output_tensor_metadata"
_TENSOR = "name description dimension_names content process_units stats associated_files"
_NORMALISATION = 1  # In the union ProcessUnitOptions.
_LABEL_FILES = (2, 3)  # Names for the places along an axis, and for a tensor's values.
_MOST_BYTES = 2**24


class TensorNotes(NamedTuple):
    """The mean and deviation are for levels from 0 to 255. What is not stated is empty."""

    mean: list[float]
    deviation: list[float]
    labels: list[str]


def tensor_notes(content: bytes) -> tuple[list[TensorNotes], list[TensorNotes]]:
    """For the inputs and for the outputs, in order."""
    model = Table(content, schema.MODEL)
    for entry in model.items("metadata", "name buffer"):
        if entry.text("name") == "TFLITE_METADATA":
            data = model.item("buffers", entry.integer("buffer"), schema.BUFFER).array("data", "u1")
            for graph in Table(data.tobytes(), _MODEL).items("subgraph_metadata", _SUBGRAPH)[:1]:
                inputs, outputs = (
                    [_notes(x, content) for x in graph.items(f"{side}_tensor_metadata", _TENSOR)]
                    for side in ("input", "output")
                )
                return inputs, outputs
    return [], []


def packed_text(content: bytes, name: str) -> str:
    """The text of a file in the model's archive, or none."""
    try:
        if not zipfile.is_zipfile(io.BytesIO(content)):
            return ""
        with zipfile.ZipFile(io.BytesIO(content)) as archive, archive.open(name) as file:
            return decode(file.read(_MOST_BYTES))
    except KeyError:
        return ""
    except Exception as error:  # zipfile and each decompressor have their own errors.
        raise ModelError(f"the archive at its end is damaged: {error}") from None


def _notes(tensor: Table, content: bytes) -> TensorNotes:
    mean: list[float] = []
    deviation: list[float] = []
    for unit in tensor.items("process_units", "options_type options"):
        if unit.byte("options_type") == _NORMALISATION:
            options = unit.table("options", "mean std")
            mean, deviation = (options.array(x, "float32").tolist() for x in ("mean", "std"))
    files = tensor.items("associated_files", "name description type")
    # Any further files have the same labels in other languages.
    name = next((x.text("name") for x in files if x.byte("type") in _LABEL_FILES), None)
    labels = packed_text(content, name).rstrip().splitlines() if name else []
    return TensorNotes(mean, deviation, [label.strip() for label in labels])
