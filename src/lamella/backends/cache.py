"""The disposable per-user cache of machine code and prepared programs.

Nothing here may fail a compile: an entry that cannot be read is a miss, and one that cannot be
written is dropped. An entry is a pickle, followed by its arrays so that they can be mapped.

Every load checks the pickle, which holds any code. It checks the arrays too, unless they are large
and a *validation stamp* beside the entry says that this very file was found whole since the
machine started.

Windows refuses to replace or delete a file that any process has mapped. So each version of an entry
gets a name of its own, and an old version stays until it is out of use.
"""

import contextlib
import functools
import hashlib
import mmap
import os
import pickle
import shutil
import struct
import sys
import time
import weakref
import zlib
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextvars import ContextVar
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from lamella.backends.memory import ALIGNMENT, allocate
from lamella.errors import InputError
from lamella.files import DRAFT_SUFFIX, replacing

MOST_BYTES = 8 << 30  # In one namespace, unless its user asks for less.
_MAPPED_BYTES = 8 << 20
_MOST_VERSIONS = 4  # Of one entry. With a few fixed names, a load need not list the folder.
_ABANDONED_SECONDS = 3600  # A half-written entry this old has lost its writer.
_ENTRY, _STAMP, _DRAFT = _SUFFIXES = (".lamella", ".lamella-stamp", DRAFT_SUFFIX)
# The digest and the length of the index, the whole file's length, and the checksum of the rest.
_HEADER = struct.Struct("<32sQQI")

_File = tuple[Path, os.stat_result]
_read_only = ContextVar("read_only", default=False)
_mapped = weakref.WeakValueDictionary[int, mmap.mmap]()  # The entries in use, by identity.


class Usage(NamedTuple):
    entries: int
    size: int


class Deferred(NamedTuple):
    """A part of an entry that is unpickled only if it is needed. Its arrays are still mapped."""

    pickled: bytes
    buffers: list[pickle.PickleBuffer]

    @staticmethod
    def of(value: object) -> "Deferred":
        buffers: list[pickle.PickleBuffer] = []
        return Deferred(pickle.dumps(value, protocol=5, buffer_callback=buffers.append), buffers)

    def load(self) -> Any:
        return pickle.loads(self.pickled, buffers=self.buffers)

    def __reduce__(self) -> tuple[Any, ...]:
        return Deferred, (self.pickled, list(map(pickle.PickleBuffer, self.buffers)))


def directory() -> Path:
    if chosen := os.environ.get("LAMELLA_CACHE_DIR"):
        return Path(os.path.expanduser(chosen))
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


@contextlib.contextmanager
def read_only(wanted: bool) -> Iterator[None]:
    """Within this context, work leaves no mark on the cache: no entry, and no time of use."""
    token = _read_only.set(wanted or _read_only.get())
    try:
        yield
    finally:
        _read_only.reset(token)


def load(namespace: str, key: str) -> Any:
    """The stored object, or None. Its arrays are read-only, and cost no memory until touched."""
    if (path := _latest(_names(namespace, key))) is None:
        return None
    try:
        with path.open("rb") as file:
            status = os.fstat(file.fileno())
            digest, length, total, checksum = _HEADER.unpack(file.read(_HEADER.size))
            if not _is_private(status) or total != status.st_size or length > total:
                return None
            index = file.read(length)
            if _digest(key, index) != digest or not _is_whole(path, file, status, checksum):
                return None
            data = _contents(file, total)
        payload, sizes, numbers = pickle.loads(index)
        places = zip(_starts(_HEADER.size + length, sizes), sizes, strict=False)
        arrays = [data[start : start + size] for start, size in places]
        return pickle.loads(payload, buffers=[arrays[number] for number in numbers])
    except Exception:  # Unpickling runs the code of other packages, which may have changed.
        return None


def store(namespace: str, key: str, value: object) -> None:
    """Write an entry so that a reader sees all of it or none."""
    names = _names(namespace, key)
    old = _latest(names)
    path = next((name for name in names if not os.path.exists(name)), None)
    if path is None or _read_only.get():
        return
    try:
        payload, buffers = Deferred.of(value)
    except Exception:  # Another package's back end may hold anything.
        return
    # Weights that both a network and its program hold are written once.
    places = [(np.frombuffer(x.raw(), np.uint8).ctypes.data, x.raw().nbytes) for x in buffers]
    distinct = dict(zip(places, buffers, strict=True))
    numbers = {place: number for number, place in enumerate(distinct)}
    arrays = [buffer.raw() for buffer in distinct.values()]
    sizes = [len(array) for array in arrays]
    index = pickle.dumps((payload, sizes, [numbers[place] for place in places]))
    *starts, total = _starts(_HEADER.size + len(index), sizes)
    with contextlib.suppress(OSError, InputError):
        path.parents[1].mkdir(mode=0o700, parents=True, exist_ok=True)
        path.parent.mkdir(mode=0o700, exist_ok=True)
        # A cache must not be what fills a disk.
        if total > min(MOST_BYTES, shutil.disk_usage(path.parent).free // 2):
            return
        with replacing(path, private=True) as file:
            file.write(bytes(_HEADER.size) + index)
            checksum = 0
            for start, array in zip((*starts, total), (*arrays, memoryview(b"")), strict=True):
                for piece in (memoryview(bytes(start - file.tell())), array):
                    file.write(piece)
                    checksum = zlib.crc32(piece, checksum)
            file.seek(0)
            file.write(_HEADER.pack(_digest(key, index), len(index), total, checksum))
            inode = os.fstat(file.fileno()).st_ino
        if old and old != path:
            _delete(old)
        if total >= _MAPPED_BYTES and (status := path.stat()).st_ino == inode:
            _write_stamp(path, status)
    release(arrays)


def release(arrays: Iterable[object]) -> None:
    """Take the entries that these arrays lie in out of memory, until a page is next touched."""
    for owner in {id(_owner(array)) for array in arrays}:
        if (entry := _mapped.get(owner)) is not None and hasattr(mmap, "MADV_DONTNEED"):
            with contextlib.suppress(OSError):  # The process has locked its memory.
                entry.madvise(mmap.MADV_DONTNEED)


def _owner(array: object) -> object:
    base = array.obj if isinstance(array, memoryview) else getattr(array, "base", None)
    return array if base is None else _owner(base)


def prune(namespace: str, most_bytes: int = MOST_BYTES) -> Usage:
    """Delete the least recently used entries beyond the bound. Return what stayed, being in use."""
    entries: defaultdict[str, list[_File]] = defaultdict(list)
    for path, status in _files(directory() / namespace):
        if path.suffix != _DRAFT:
            entries[path.stem].append((path, status))
        elif time.time() - status.st_mtime > _ABANDONED_SECONDS:
            _delete(path)
        else:
            most_bytes -= status.st_size
    excess = []
    for files in sorted(entries.values(), key=lambda files: -max(s.st_mtime for _, s in files)):
        most_bytes -= sum(status.st_size for _, status in files)
        excess += files if most_bytes < 0 else []
    return _total([(path, status) for path, status in excess if not _delete(path)])


def usage() -> dict[str, Usage]:
    """What each namespace holds."""
    found = {folder.name: list(_files(folder)) for folder in sorted(directory().glob("*/"))}
    return {namespace: _total(files) for namespace, files in found.items() if files}


def clear() -> Usage:
    """Delete every entry, but no other file of the user's folder. Return those that were in use."""
    kept = []
    for folder in (directory() / namespace for namespace in usage()):
        kept += [(path, status) for path, status in _files(folder) if not _delete(path)]
        with contextlib.suppress(OSError):
            folder.rmdir()
    return _total(kept)


def _total(files: list[_File]) -> Usage:
    return Usage(sum(p.suffix == _ENTRY for p, _ in files), sum(s.st_size for _, s in files))


def _names(namespace: str, key: str) -> list[Path]:
    folder = directory() / namespace
    return [folder / f"{key}.{number}{_ENTRY}" for number in range(_MOST_VERSIONS)]


def _latest(names: list[Path]) -> Path | None:
    """An entry's newest version. The others are deleted, unless they are still in use."""
    written = {}
    for path in names:
        with contextlib.suppress(OSError):
            written[path] = path.stat().st_mtime_ns
    latest = max(written, key=written.__getitem__, default=None)
    for path in written.keys() - {latest}:
        _delete(path)
    return latest


def _files(folder: Path) -> Iterator[_File]:
    """A namespace's files, which other processes may be deleting."""
    with contextlib.suppress(OSError):
        for path in list(folder.iterdir()):
            with contextlib.suppress(OSError):
                if path.suffix in _SUFFIXES:
                    yield path, path.stat()


def _delete(path: Path) -> bool:
    """Whether the file is gone. An entry takes its validation stamp along."""
    try:
        path.unlink(missing_ok=True)
        path.with_suffix(_STAMP).unlink(missing_ok=True)
    except OSError:
        return False
    return True


def _contents(file: BinaryIO, size: int) -> memoryview:
    if size >= _MAPPED_BYTES:
        mapped = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        _mapped[id(mapped)] = mapped
        return memoryview(mapped)
    # A map holds a file descriptor, which many small engines would run out of.
    block = allocate(size)
    file.seek(0)
    block[:] = np.frombuffer(file.read(), np.uint8)
    return block.data.toreadonly()


def _is_whole(path: Path, file: BinaryIO, status: os.stat_result, checksum: int) -> bool:
    """Whether the rest of the file has this checksum. It also notes the use, for pruning."""
    large, stamp = status.st_size >= _MAPPED_BYTES, path.with_suffix(_STAMP)
    with contextlib.suppress(OSError):
        if not _read_only.get():
            os.utime(stamp if large else path)
    with contextlib.suppress(OSError):
        if large and stamp.read_bytes() == _stamp(status):
            return True
    found = 0
    while piece := file.read(1 << 20):
        found = zlib.crc32(piece, found)
    if large and found == checksum:
        _write_stamp(path, status)
    return found == checksum


def _write_stamp(path: Path, status: os.stat_result) -> None:
    with (
        contextlib.suppress(InputError, OSError),
        replacing(path.with_suffix(_STAMP), private=True) as file,
    ):
        file.write(_stamp(status))


def _stamp(status: os.stat_result) -> bytes:
    """What changes with any write to a file, and with a restart, which may have lost writes."""
    import psutil

    started = psutil.boot_time() // 10  # Some systems compute it anew, a little off each time.
    return repr((status.st_ino, status.st_mtime_ns, status.st_ctime_ns, started)).encode()


def _digest(key: str, index: bytes) -> bytes:
    return hashlib.sha256(key.encode() + index).digest()  # A renamed entry is no good either.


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
