"""Collecting garbage seldom while a network is built, and giving memory back afterwards."""

import ctypes
import gc
import mmap
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress

LARGE_BYTES = 32 << 20  # Of weights. For fewer, a thorough collection is not worth its time.
_THRESHOLD = 1_000_000  # New objects between passes. Python's own is a few hundred or thousand.
_COMPILER_LIBRARY = re.compile(r"/(libllvmlite|onnx_cpp2py_export\.[^/]*)\.so$")


@contextmanager
def collecting_seldom() -> Iterator[None]:
    """The threshold is the whole process's, so only the block that raised it lowers it again."""
    before = gc.get_threshold()[0]
    try:
        if 0 < before < _THRESHOLD:
            gc.set_threshold(_THRESHOLD)
        yield
    finally:
        if before != _THRESHOLD == gc.get_threshold()[0]:
            gc.set_threshold(before)


def collect_thoroughly() -> None:
    """Layers and their slots form cycles, so only a collection frees a network's weights."""
    gc.collect()
    release_freed_memory()
    release_compiler_pages()


def release_freed_memory() -> None:
    """Give the system the pages of freed blocks, which glibc would keep within its heap."""
    trim = getattr(ctypes.CDLL(None), "malloc_trim", None) if sys.platform == "linux" else None
    if trim is not None:
        trim(ctypes.c_size_t(0))


def release_compiler_pages() -> None:
    """Unmap the code and constants of LLVM and ONNX. A page that is used again comes back.

    Loading LLVM brings 35 MB of its file into the process, and compiling as much again.
    """
    if sys.platform != "linux":
        return
    import psutil

    with suppress(OSError, psutil.Error):  # A sandbox may hide /proc.
        for part in psutil.Process().memory_maps(grouped=False):
            # Anonymous pages hold relocations or breakpoints, which the file lacks.
            if _COMPILER_LIBRARY.search(part.path) and not ("w" in part.perms or part.anonymous):
                start, end = (int(address, 16) for address in part.addr.split("-"))
                extent = ctypes.c_void_p(start), ctypes.c_size_t(end - start)
                ctypes.CDLL(None).madvise(*extent, mmap.MADV_DONTNEED)
