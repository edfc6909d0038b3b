"""The CUDA back end with no GPU: each kernel's own source, compiled by g++ and run on the CPU."""

import ctypes
import functools
import mmap
import subprocess
import tempfile
import threading
import time
from pathlib import Path

import numpy as np

from lamella.backends.cuda.backend import CUDA
from lamella.backends.cuda.dialect import PRELUDE
from lamella.backends.gpu.device import ENTRY, Device, Queue, Target

HERE = Path(__file__).parent
FLAGS = [
    "-std=c++17",
    "-shared",
    "-fPIC",
    "-pipe",
    "-w",
    "-fno-strict-aliasing",
    "-ffp-contract=off",
]
# A vector that is not aligned ends the process, as it would end a GPU's context.
KERNEL_FLAGS = ["-O0", "-fsanitize=alignment,bounds", "-fsanitize-undefined-trap-on-error"]
FAULTS = (None, "deadlock", "bad shared address", "bad copy", "no AWAIT_EARLIER_KERNELS")
_one_at_a_time = threading.Lock()


def build(source, *flags):
    with tempfile.TemporaryDirectory() as folder:
        command = ["g++", *FLAGS, *flags, f"-I{HERE}", "-xc++", "-", "-o", f"{folder}/library.so"]
        result = subprocess.run(command, input=source, text=True, capture_output=True)
        assert result.returncode == 0, f"{result.stderr}\n{source}"
        return Path(folder, "library.so").read_bytes()


@functools.cache
def load(binary, mode=ctypes.RTLD_LOCAL):
    with tempfile.NamedTemporaryFile(suffix=".so") as file:
        file.write(binary)
        file.flush()
        return ctypes.CDLL(file.name, mode)


class Memory:
    """Bytes that start out as NaN, between two pages that cannot be touched."""

    def __init__(self, size):
        size, page = -(-size // 32) * 32, mmap.PAGESIZE
        length = -(-size // page) * page
        whole = np.frombuffer(mmap.mmap(-1, length + 2 * page), np.uint8)
        for start in (0, page + length):
            assert not ctypes.CDLL(None).mprotect(
                ctypes.c_void_p(whole.ctypes.data + start), page, 0
            )
        self.bytes = whole[page + length - size : page + length]
        self.bytes[:] = 0xFF

    def __int__(self):
        return self.bytes.ctypes.data


class EmulatedDevice(Device, Queue):
    target = Target(PRELUDE, threads=1024, shared_bytes=227 << 10, processors=132, doubles=True)
    number, identity = 0, "emulated"

    def __init__(self):
        self._emulator = load(build('#include "emulator.cpp"', "-O2"), ctypes.RTLD_GLOBAL)

    def __reduce__(self):
        return the_device, ()

    def compile(self, source):
        entry = f'extern "C" void entry(const long long* values) {{ call({ENTRY}, values); }}'
        return build(f'#include "cuda.h"\n{source}\n{entry}', *KERNEL_FLAGS, "-nostdlib")

    def load(self, binary):
        return load(binary).entry

    def allocate(self, size):
        return Memory(size)

    def queue(self):
        return self

    def write(self, memory, offset, array):
        memory.bytes[offset : offset + array.nbytes] = array.reshape(-1).view(np.uint8)

    def read(self, memory, offset, array):
        array.reshape(-1).view(np.uint8)[:] = memory.bytes[offset : offset + array.nbytes]

    def record(self, launches):
        return lambda: self.time(launches)

    def time(self, launches):
        seconds = []
        for kernel, groups, threads, shared_bytes, arguments, _ in launches:
            assert shared_bytes <= self.target.shared_bytes
            values, start = (ctypes.c_int64 * len(arguments))(*map(int, arguments)), time.time()
            with _one_at_a_time:
                fault = self._emulator.launch(kernel, values, groups, threads, shared_bytes)
            assert not fault, FAULTS[fault]
            seconds.append(time.time() - start)
        return seconds

    def finish(self):
        pass


_new_device = functools.cache(EmulatedDevice)


def the_device():
    """Threads that compile all ask for it, and kernels link only with the first one loaded."""
    with _one_at_a_time:
        return _new_device()


class EmulatedCUDA(CUDA):
    def open(self):
        return the_device()
