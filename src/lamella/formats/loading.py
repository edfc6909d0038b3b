"""From a path, an address or bytes to a network."""

import os
from pathlib import Path
from typing import TypeAlias

from lamella.errors import InputError, ModelError
from lamella.formats.sources import Location, resolve
from lamella.graph import Network

ModelSource: TypeAlias = Location | bytes | bytearray | memoryview


def load(source: ModelSource, weights: ModelSource | None = None) -> Network:
    """Read a model from a path, an `hf://owner/repo/file` address or bytes.

    `weights` is the second file of a format that has two. An operator that Lamella cannot run
    becomes a `StandIn` layer, so that the network can still be inspected and edited.
    """
    if weights is not None:
        raise InputError(
            "an ONNX model holds its weights or names the files that do; leave `weights` out"
        )
    return read(source)[0]


def read(source: ModelSource) -> tuple[Network, list[Path]]:
    """A model's network, and every file that was read for it, starting with the model's own."""
    from lamella.formats.onnx import read_onnx  # Importing onnx is slow.

    if isinstance(source, bytes | bytearray | memoryview):
        return read_onnx(bytes(source))
    if not isinstance(source, str | os.PathLike):
        raise InputError(
            "a model must be a path, an hf://owner/repo/file address or bytes, "
            f"but got a {type(source).__name__}"
        )
    path = resolve(source)
    try:
        return read_onnx(path)
    except OSError as error:
        raise ModelError(f"cannot read {error.filename or path}: {error.strerror}") from None
