"""A stand-in for libcuda, so that the host code runs through the real bindings with no GPU.

It shows that the calls are well formed and that their objects are released, and nothing about how
a real driver behaves. `install` must come before any other use of CUDA in the process.
"""

import ctypes
import itertools
import re
import traceback

from lamella.backends.cuda import compiler
from lamella.backends.gpu.device import Launch
from tests.support import cuda_emulator

_LIBRARY = """
extern "C" {
void* (*find)(const char*);
int cuGetProcAddress_v2(const char* name, void** to, int, long, int*) {
    return !(*to = find(name));
}
}
"""
# By their numbers: threads, processors, compute capability, and shared memory.
_ATTRIBUTES = {1: 1024, 16: 132, 75: 9, 76: 0, 97: 227 << 10}
_Function = ctypes.CFUNCTYPE(ctypes.c_int, *[ctypes.c_uint64] * 6)
_handles = itertools.count(16)
_kernels, _kept = [], []
alive = {}  # What each handle or address stands for.


class _KernelNode(ctypes.Structure):
    _fields_ = (
        ("function", ctypes.c_uint64),
        ("grid", ctypes.c_uint * 3),
        ("block", ctypes.c_uint * 3),
        ("shared_bytes", ctypes.c_uint),
        ("arguments", ctypes.POINTER(ctypes.POINTER(ctypes.c_int64))),
    )


def _put(place, value, kind=ctypes.c_uint64):
    kind.from_address(place).value = value


def _create(place, thing, handle=None):
    handle = handle or next(_handles)
    alive[handle] = thing
    _put(place, handle)


def _allocate(place, size, *_):
    memory = cuda_emulator.Memory(size)
    _create(place, memory, int(memory))


def _add_kernel(place, graph, _, __, parameters, *___):
    node = _KernelNode.from_address(parameters)
    kernel, count = alive[node.function]
    arguments = [node.arguments[n][0] for n in range(count)]
    alive[graph].append(Launch(kernel, node.grid[0], node.block[0], node.shared_bytes, arguments))
    _put(place, next(_handles))


def _compile(source, architecture):
    """The "binary" is the kernel's number here."""
    device = cuda_emulator.the_device()
    parameters = re.search(r"run\((.*?)\) \{", source, re.DOTALL)[1]
    _kernels.append((device.load(device.compile(source)), len(re.findall(r"[^,]+", parameters))))
    return b"%d\0" % (len(_kernels) - 1)


def _release(handle, *_):
    del alive[handle]


def _copy(to, source, size, *_):
    ctypes.memmove(to, source, size)


_CALLS = {
    "cuDriverGetVersion": lambda to, *_: _put(to, 13000, ctypes.c_int),
    "cuDeviceGetCount": lambda to, *_: _put(to, 1, ctypes.c_int),
    "cuDeviceGet": lambda to, *_: _put(to, 0, ctypes.c_int),
    "cuDeviceGetName": lambda to, *_: ctypes.memmove(to, b"Stand-in\0", 9),
    "cuDeviceGetAttribute": lambda to, key, *_: _put(to, _ATTRIBUTES[key % 2**32], ctypes.c_int),
    "cuModuleLoadData": lambda to, image, *_: _create(to, _kernels[int(ctypes.string_at(image))]),
    "cuModuleGetFunction": lambda to, module, *_: _put(to, module),
    "cuFuncGetAttribute": lambda to, *_: _put(to, 0, ctypes.c_int),
    "cuMemFreeAsync": lambda address, stream, *_: (
        stream == 1 or alive[stream],
        alive.pop(address),
    ),
    "cuGraphAddKernelNode": _add_kernel,
    "cuGraphInstantiateWithFlags": lambda to, graph, *_: _create(to, list(alive[graph])),
    "cuGraphLaunch": lambda graph, *_: cuda_emulator.the_device().time(alive[graph]),
    "cuEventElapsedTime": lambda to, *_: _put(to, 1.0, ctypes.c_float),
}
for _names, _call in {
    "cuMemAlloc cuMemAllocFromPoolAsync": _allocate,
    "cuMemcpyHtoDAsync cuMemcpyDtoHAsync cuMemcpyDtoDAsync": _copy,
    "cuStreamCreate cuGraphCreate cuEventCreate": lambda to, *_: _create(to, []),
    "cuDevicePrimaryCtxRetain cuMemPoolCreate": lambda to, *_: _put(to, next(_handles)),
    "cuGraphAddEventRecordNode": lambda to, *_: _put(to, next(_handles)),
    "cuMemFree cuModuleUnload cuStreamDestroy cuEventDestroy": _release,
    "cuGraphDestroy cuGraphExecDestroy": _release,
    "cuInit cuCtxSynchronize cuCtxPushCurrent cuCtxPopCurrent cuStreamSynchronize": lambda *_: None,
    "cuFuncSetAttribute cuMemPoolSetAttribute cuGraphAddDependencies": lambda *_: None,
}.items():
    _CALLS |= dict.fromkeys(_names.split(), _call)
_CALLS["cuGraphInstantiate"] = _CALLS["cuGraphInstantiateWithFlags"]


@ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_char_p)
def _find(name):
    def call(*arguments):
        try:
            _CALLS[name.decode()](*arguments)
        except Exception:
            traceback.print_exc()
            return 1
        return 0

    _kept.append(_Function(call))
    return ctypes.cast(_kept[-1], ctypes.c_void_p).value


def install():
    library = cuda_emulator.load(cuda_emulator.build(_LIBRARY, "-Wl,-soname,libcuda.so.1"))
    ctypes.c_void_p.in_dll(library, "find").value = ctypes.cast(_find, ctypes.c_void_p).value
    compiler.compile_kernel = _compile
