"""From the text of a module to machine code, by way of the cache."""

import contextlib
import functools
import os
import threading
import weakref
from collections.abc import Iterator
from typing import Any, NamedTuple

from lamella import debug
from lamella.backends import cache
from lamella.backends.cpu.codegen.function import Function
from lamella.backends.cpu.target import Target

_SHELF = "kernels"
_SHELF_BYTES = 256 << 20
# The loader reserves memory by section, and forgets the table through which code calls the C
# library. This unused data makes it reserve a page, which the table then fits into.
_ROOM = "\n@room = internal global [8 x i8] zeroinitializer"
lock = threading.RLock()  # For all use of LLVM, and of the pool's records. A fork waits for it.
_library_locks: list[Any] = []  # llvmlite's own, which freeing any of its objects takes.
_held_for_fork = contextlib.ExitStack()


class ObjectCode(NamedTuple):
    """An object file that defines one function. The name is a hash of all that shaped it."""

    name: str
    data: bytes


class LoadedCode:
    """A function in executable memory, which is freed with this object."""

    def __init__(self, code: ObjectCode) -> None:
        llvm = _llvm()
        machine = llvm.Target.from_triple(llvm.get_process_triple()).create_target_machine()
        # One reserved block keeps the code within reach of its constants' 32-bit offsets.
        self._engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), machine, use_lmm=True)
        self._engine.add_object_file(llvm.ObjectFileRef.from_data(code.data))
        self._engine.finalize_object()
        self.code, self.address = code, int(self._engine.get_function_address(code.name))
        assert self.address


_loaded: weakref.WeakValueDictionary[str, LoadedCode] = weakref.WeakValueDictionary()


def load(code: ObjectCode) -> LoadedCode:
    with lock:
        return _loaded.get(code.name) or _loaded.setdefault(code.name, LoadedCode(code))


class Assembler:
    """Turns functions into object code, each distinct one once, and counts those it compiled."""

    def __init__(self) -> None:
        self.compiled = 0
        self._done: dict[str, ObjectCode] = {}

    def assemble(self, function: Function) -> ObjectCode:
        target = function.target
        recipe = (function.module("_"), target.triple, target.features, cache.source_key())
        name = "lamella_" + cache.key_of(*recipe, llvm_version())
        if name not in self._done:
            debug.log(debug.Level.CODE, function.module(name))
            loaded = _loaded.get(name)
            data = loaded.code.data if loaded else cache.load(_SHELF, name)
            if data is None:
                data = _compile(function.module(name), target)
                cache.store(_SHELF, name, data)
                self.compiled += 1
                if name.endswith("00"):  # Listing the shelf is slow, so only one in 256 does.
                    cache.prune(_SHELF, _SHELF_BYTES)
            self._done[name] = ObjectCode(name, data)
        return self._done[name]


def assembly(function: Function) -> str:
    """A function's instructions as text, for reading."""
    with _optimised(function.module("kernel"), function.target) as module:
        return str(_machine(function.target).emit_assembly(module))


def llvm_version() -> tuple[int, ...]:
    return tuple(_llvm().llvm_version_info)


def _compile(text: str, target: Target) -> bytes:
    with _optimised(text, target) as module:
        return bytes(_machine(target).emit_object(module))


@contextlib.contextmanager
def _optimised(text: str, target: Target) -> Iterator[Any]:
    """A module in a context of its own, since the shared one would keep its constants for ever.

    All is closed here and not by finalizers, in which Python would drop a Ctrl-C.
    """
    llvm = _llvm()
    with lock, llvm.create_context() as own, llvm.parse_assembly(text + _ROOM, own) as module:
        machine = _machine(target)
        module.triple, module.data_layout = machine.triple, str(machine.target_data)
        module.verify()
        with llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options()) as builder:
            _passes().run(module, builder)
        yield module


@functools.cache  # llvmlite never frees one.
def _passes() -> Any:
    # The generators have done the unrolling and vectorising, so few passes are worth their time.
    passes = _llvm().create_new_module_pass_manager()
    passes.add_sroa_pass()
    passes.add_simplify_cfg_pass()
    return passes


@functools.cache
def _machine(target: Target) -> Any:
    cpu = "x86-64" if target.architecture == "x86_64" else ""
    features = ",".join("+" + feature for feature in target.features)
    triple = target.triple + ("-elf" if "windows" in target.triple else "")  # MCJIT loads no COFF.
    create = _llvm().Target.from_triple(triple).create_target_machine
    return create(cpu=cpu, features=features, opt=2, reloc="pic", codemodel="small")


@functools.cache
def _llvm() -> Any:
    from llvmlite import binding

    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    _library_locks.append(binding.ffi.lib._lock)
    return binding


def _before_fork() -> None:
    """A child must not inherit a lock whose holder stayed behind, nor LLVM in mid-call."""
    lock.acquire()
    for each in _library_locks:
        _held_for_fork.enter_context(each)


def _after_fork() -> None:
    _held_for_fork.close()
    lock.release()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_before_fork, after_in_parent=_after_fork, after_in_child=_after_fork
    )
