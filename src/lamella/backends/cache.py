"""The disposable per-user cache of machine code and prepared programs.

Nothing here may fail a compile: an entry that cannot be read is a miss, and one that cannot be
written is dropped. An entry is a pickle, followed by its arrays so that they can be mapped.
"""

import contextlib
import functools
import hashlib
import mmap
import os
import pickle
import struct
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np

from lamella.backends.memory import ALIGNMENT

_MOST_BYTES = 8 << 30
_HEADER = struct.Struct("<32sQQ")  # The index's digest and length, and the whole file's length.


def directory() -> Path:
    if chosen := os.environ.get("LAMELLA_CACHE_DIR"):
        return Path(chosen).expanduser()
    import platformdirs

    return platformdirs.user_cache_path("lamella")


def key_of(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:40]


@functools.cache
def source_key() -> str:
    """A hash of Lamella's own source and of what it runs on: any change voids stored programs."""
    files = sorted(Path(__file__).parents[1].rglob("*.py"))
    source = hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()
    return key_of(source, sys.version, np.__version__)


def load(shelf: str, key: str) -> Any:
    """The stored object, or None. Its arrays are read-only, and cost no memory until touched."""
    path = directory() / shelf / key
    try:
        with path.open("rb") as file:
            if not _is_private(os.fstat(file.fileno())):
                return None
            data = memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
        digest, length, total = _HEADER.unpack_from(data)
    except (OSError, ValueError, struct.error):
        return None
    index = data[_HEADER.size : _HEADER.size + length]
    if total != len(data) or hashlib.sha256(index).digest() != digest:
        return None
    with contextlib.suppress(OSError):
        os.utime(path)  # Pruning goes by the last use.
    payload, sizes = pickle.loads(index)
    starts = _starts(_HEADER.size + length, sizes)
    return pickle.loads(
        payload, buffers=[data[s : s + n] for s, n in zip(starts, sizes, strict=False)]
    )


def store(shelf: str, key: str, value: object) -> None:
    """Write an entry so that a reader sees all of it or none."""
    buffers: list[pickle.PickleBuffer] = []
    payload = pickle.dumps(value, protocol=5, buffer_callback=buffers.append)
    arrays = [buffer.raw() for buffer in buffers]
    sizes = [len(array) for array in arrays]
    index = pickle.dumps((payload, sizes))
    *starts, total = _starts(_HEADER.size + len(index), sizes)
    if total > _MOST_BYTES:
        return
    folder = directory() / shelf
    with contextlib.suppress(OSError):
        folder.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        folder.mkdir(mode=0o700, exist_ok=True)
        descriptor, temporary = tempfile.mkstemp(dir=folder, suffix=".part")
        try:
            with os.fdopen(descriptor, "wb") as file:
                file.write(_HEADER.pack(hashlib.sha256(index).digest(), len(index), total) + index)
                for start, array in zip((*starts, total), (*arrays, memoryview(b"")), strict=True):
                    file.write(bytes(start - file.tell()))
                    file.write(array)
            os.replace(temporary, folder / key)
        finally:
            Path(temporary).unlink(missing_ok=True)


def prune(shelf: str, most_bytes: int = _MOST_BYTES) -> None:
    """Delete a shelf's least recently used entries until it is within its bound."""
    with contextlib.suppress(OSError):
        entries = [(entry.stat(), entry) for entry in (directory() / shelf).iterdir()]
        for status, entry in sorted(entries, key=lambda pair: -pair[0].st_mtime):
            most_bytes -= status.st_size
            if most_bytes < 0:
                entry.unlink(missing_ok=True)


def _starts(position: int, sizes: list[int]) -> list[int]:
    """Where each array begins, and last where the file ends."""
    starts = []
    for size in (*sizes, 0):
        position += -position % ALIGNMENT
        starts.append(position)
        position += size
    return starts


def _is_private(status: os.stat_result) -> bool:
    """Entries hold code, so only those that nobody else could have written are used."""
    if not hasattr(os, "getuid"):
        return True
    return status.st_uid == os.getuid() and not status.st_mode & 0o022
