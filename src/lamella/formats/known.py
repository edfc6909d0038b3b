"""The formats that Lamella reads or has advice for, and how their files are recognised."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from lamella.errors import ModelError, UnsupportedError
from lamella.formats.files import ModelFile


class Signature(NamedTuple):
    """How a kind of file is recognised: its usual extensions, and a pattern for its first bytes."""

    suffixes: Sequence[str]
    start: bytes | None = None

    def in_content(self, file: ModelFile) -> bool:
        return self.start is not None and re.match(self.start, file.head, re.DOTALL) is not None

    def in_name(self, file: ModelFile) -> bool:
        return file.suffix in self.suffixes


class Format(NamedTuple):
    """A format that Lamella reads.

    `reader` names a function, which is imported only when it is needed. It takes the model's
    `ModelFile` and, where the format has a weights file, that or None. It returns the network.
    """

    title: str
    reader: str
    model: Signature
    weights: Signature | None = None
    weights_suffice: bool = False  # Whether that file is a whole model, if it comes alone.


_COMMENTS = rb"(?:\s|[#;][^\r\n]*+)*+"
_LENGTH = rb"[\x80-\xff]{0,4}[\x00-\x7f]"  # Of a protobuf field.
_PRINTABLE = rb"[\x20-\x7e]"

FORMATS = {
    "onnx": Format(
        "ONNX",
        "lamella.formats.onnx:read_onnx",
        Signature([".onnx", ".ort"], rb"\x08[\x01-\x7f][\x12\x1a\x22\x28\x32\x3a]|.{4}ORTM"),
    ),
    "tflite": Format(
        "TFLite",
        "lamella.formats.tflite:read_tflite",
        Signature([".tflite", ".lite"], rb".{4}TFL3"),
    ),
    "openvino": Format(
        "OpenVINO IR",
        "lamella.formats.openvino:read_openvino",
        Signature([".xml"], rb"(?:\s|<\?[^>]*+>|<!--(?>.*?-->))*+<(?:net\s|!DOCTYPE\s+net\b)"),
        Signature([".bin"]),
    ),
    "tensorflow": Format(
        "TensorFlow",
        "lamella.formats.tensorflow:read_tensorflow",
        Signature([".pbtxt"], _COMMENTS + rb"(?:node|library|versions)\s*:?\s*[{<]"),
        # A node, with its name and its operator.
        Signature(
            [".pb"],
            rb"\x0a%b\x0a%b%b*+\x12.[A-Z]\w*+[\x0a\x1a\x22\x2a]" % (_LENGTH, _LENGTH, _PRINTABLE),
        ),
        weights_suffice=True,
    ),
    "pytorch": Format(
        "PyTorch",
        "lamella.formats.pytorch:read_pt2",
        Signature(
            [".pt2"],
            rb"PK\x03\x04.{26}[^/]{0,255}/"
            rb"(?:data/(?:weights|constants|sample_inputs|aotinductor)/|models/|archive_format)",
        ),
    ),
    "caffe": Format(
        "Caffe",
        "lamella.formats.caffe:read_caffe",
        Signature(
            [".prototxt"],
            _COMMENTS + rb"(?:name|input\w*|layers?|force_backward|state|debug_info)\s*[:{<]",
        ),
        # The network's name, if it has one, and then a layer.
        Signature(
            [".caffemodel"],
            rb"(?:\x0a[\x00-\x7f]%b*+)?(?:\xa2\x06|\x12)%b[\x0a\x12\x1a\x22]"
            % (_PRINTABLE, _LENGTH),
        ),
    ),
    "darknet": Format(
        "Darknet",
        "lamella.formats.darknet:read_darknet",
        Signature([".cfg"], _COMMENTS + rb"\[\s*net(?:work)?\s*\]"),
        Signature([".weights"], rb"[\0\1]\0\0\0[\0-\3]\0\0\0[\0-\x0f]\0\0\0"),
    ),
}

_TF2ONNX = "convert it to ONNX: pip install tf2onnx, then python -m tf2onnx.convert"

_OTHER_FRAMEWORKS = [
    (
        Signature([], rb"\x08\x01\x12[\x80-\xff]{1,4}[\x00-\x7f]\x0a|saved_model_schema_version"),
        f"a TensorFlow SavedModel; {_TF2ONNX} --saved-model FOLDER --output model.onnx",
    ),
    (
        Signature([".meta", ".ckpt"]),
        f"a TensorFlow checkpoint; freeze it, or {_TF2ONNX} --checkpoint FILE.meta "
        "--inputs NAME:0 --outputs NAME:0 --output model.onnx",
    ),
    (
        Signature([".h5", ".hdf5", ".keras"], rb"\x89HDF|PK\x03\x04.{26}metadata\.json"),
        "a Keras (TensorFlow) model; convert it to ONNX: load it with keras.saving.load_model "
        "and call model.export('model.onnx', format='onnx'), or use tf2onnx",
    ),
    (
        Signature([".t7", ".net"], rb"\x04\0\0\0\x01\0\0\0\x03\0\0\0V 1|4\n1\n3\nV 1"),
        "a Torch7 model; convert it to ONNX: load it with torch.utils.serialization.load_lua of "
        "PyTorch 0.4, copy the weights into a torch.nn.Module, and call torch.onnx.export",
    ),
    (
        Signature(
            [".pt", ".pth", ".torchscript"],
            rb"\x80\x02\x8a\x0a\x6c\xfc\x9c\x46|PK\x03\x04.{26}[^/]{0,255}/(?:data\.pkl|data/\d)",
        ),
        "a PyTorch file, and so a pickle; load the model in PyTorch, and call "
        "lamella.compile(model, example=(example,)) or "
        "torch.onnx.export(model, (example,), 'model.onnx')",
    ),
]

# By a pattern for their first bytes.
_FAILED_DOWNLOADS = {
    rb"\Z": "empty; download or export it again",
    rb"version https://git-lfs": "a Git LFS pointer; run `git lfs pull` to get the file itself",
    rb"(?i)\s*<(?:!doctype html|html)": "a web page; download the raw file",
}

_INPUT = "the model comes first, and its inputs after it"

# What else people pass for an ONNX model.
_LOOKALIKES = {
    rb"\s*<": "a web page or XML; download the raw model file",
    rb"\s*\{": "JSON; give the .onnx file",
    rb"PK\x03\x04": "a zip archive or a PyTorch checkpoint; unpack it or export it to ONNX",
    rb"\x1f\x8b": "a gzip archive; unpack it",
    rb"\xff\xd8\xff": f"a JPEG picture; {_INPUT}",
    rb"\x89PNG": f"a PNG picture; {_INPUT}",
    rb"\x93NUMPY": f"a NumPy array; {_INPUT}",
    rb"GGUF": "a GGUF file; use an ONNX export of the model",
    rb'.{8}\{"': "a safetensors file, which has weights but no graph; use an ONNX export",
}


class Part(NamedTuple):
    """Which file of which format something is."""

    format: Format
    is_weights: bool
    certain: bool  # Whether the content says so, and not only the name.


def recognise(file: ModelFile, formats: Sequence[Format]) -> Part | None:
    """What a file is. Content counts first, since files get renamed and buffers have no name."""
    for test in (Signature.in_content, Signature.in_name):
        for foreign, advice in _OTHER_FRAMEWORKS:
            if test(foreign, file):
                raise UnsupportedError(f"Lamella cannot read {file.name}, which is {advice}")
        for format in formats:
            for signature, is_weights in ((format.model, False), (format.weights, True)):
                if signature is not None and test(signature, file):
                    return Part(format, is_weights, test is Signature.in_content)
    return None


def refuse_failed_download(file: ModelFile) -> None:
    for start, advice in _FAILED_DOWNLOADS.items():
        if Signature([], start).in_content(file):
            raise ModelError(f"{file.name} is {advice}")


def refuse_lookalike(file: ModelFile) -> None:
    """Say what a file that does not parse as ONNX is, if its first bytes tell."""
    others = [
        (format.model.start, f'in {format.title} format; load it with format="{name}"')
        for name, format in FORMATS.items()
        if name != "onnx"
    ]
    for start, advice in (*others, *_LOOKALIKES.items()):
        if Signature([], start).in_content(file):
            raise ModelError(f"{file.name} is not an ONNX model: it is {advice}")
