"""Reading a user's arrays, and writing results."""

import io
import os
import time
import zipfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

import numpy as np

from lamella.errors import InputError
from lamella.graph import Array

_NPY, _NPZ = b"\x93NUMPY", b"PK"
UNNAMED = "arr_0"  # What numpy.savez calls an array that was given no name.


def read_bytes(path: Path) -> bytes:
    try:
        content = path.read_bytes()
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    if not content:
        raise InputError(f"{path} is empty")
    return content


def decode_arrays(content: bytes, path: Path) -> Array | dict[str, Array] | None:
    """The array of a .npy file, the arrays of a .npz file, or None for another kind of file."""
    if not content.startswith((_NPY, _NPZ)):
        if path.suffix.lower() in (".npy", ".npz"):
            raise InputError(f"{path} is not a NumPy file; write it with numpy.save or numpy.savez")
        return None
    try:
        arrays = _load(content)
    except Exception as error:  # The header parser, zipfile and zlib each have their own errors.
        if "allow_pickle" in str(error):
            raise InputError(
                f"{path} holds Python objects, and loading those could run code; "
                "save arrays of numbers or strings"
            ) from None
        raise InputError(f"{path} is damaged or cut short: {error}") from None
    if isinstance(arrays, dict) and not all(isinstance(x, np.ndarray) for x in arrays.values()):
        raise InputError(f"{path} is an archive of other things than arrays; use numpy.savez")
    return arrays


def _load(content: bytes, tries: int = 20) -> Array | dict[str, Array]:
    try:
        loaded = np.load(io.BytesIO(content), allow_pickle=False)
        return loaded if isinstance(loaded, np.ndarray) else dict(loaded)
    except SystemError:  # Python's parser, which reads the header, can fail if threads meet in it.
        if tries == 1:
            raise
        time.sleep(0.02 / tries)  # Or the same threads may meet again.
        return _load(content, tries - 1)


def tensors_of(outputs: Mapping[str, Any]) -> dict[str, Array]:
    """Outputs as arrays of NumPy's own types. A sequence gives name.0, name.1 and so on."""
    tensors: dict[str, Array] = {}
    for name, value in outputs.items():
        if isinstance(value, list):
            tensors |= tensors_of({f"{name}.{index}": x for index, x in enumerate(value)})
        elif value is not None and value.dtype.hasobject:
            tensors[name] = value.astype(str)
        elif value is not None:
            own = value.dtype.type.__module__ == "numpy"  # Unlike bfloat16, float8 and int4.
            tensors[name] = value if own else value.astype(np.float32)
    return tensors


def check_destination(path: Path, *suffixes: str) -> None:
    """Refuse, before any work is done, a place where results could not be saved."""
    if path.is_dir() or (suffixes and path.suffix.lower() not in suffixes):
        ending = f" that ends in {' or '.join(suffixes)}" if suffixes else ", not a folder"
        raise InputError(f"cannot save to {path}: name a file{ending}")
    if not path.parent.is_dir():
        raise InputError(f"cannot save to {path}: there is no folder {path.parent}")


@contextmanager
def replacing(path: str | os.PathLike[str], drafts: Path | None = None) -> Iterator[IO[bytes]]:
    """A file to write, which takes the place of `path` whole or, on any failure, not at all.

    Until then it lies in the folder `drafts`, or else beside `path`.
    """
    target = Path(path).resolve()  # A link stays a link.
    draft = (drafts or target.parent) / f".lamella-{os.urandom(8).hex()}.part"
    try:
        if target.exists() and not (target.is_file() or target.is_dir()):
            with target.open("wb") as stream:  # A device or a pipe must not be replaced.
                yield stream
            return
        try:
            with draft.open("xb") as file:
                yield file
            draft.replace(target)
        finally:
            draft.unlink(missing_ok=True)
    except OSError as error:
        raise InputError(f"cannot save to {path}: {error.strerror}") from None


def write_text(path: str | os.PathLike[str], text: str) -> None:
    with replacing(path) as file:
        file.write(text.encode())


def write_npz(file: IO[bytes], arrays: Mapping[str, Array], comment: bytes = b"") -> None:
    # Not numpy.savez, which mistakes an array named "file" for its own argument.
    with zipfile.ZipFile(file, "w") as archive:
        archive.comment = comment
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.save(member, array, allow_pickle=False)
