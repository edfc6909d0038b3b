"""Object code for functions: from the cache, or else compiled while the next are being written."""

from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing

from lamella import debug, stopping
from lamella.backends import cache
from lamella.backends.cpu.codegen import machine
from lamella.backends.cpu.codegen.function import Function
from lamella.backends.cpu.codegen.machine import ObjectCode
from lamella.collector import release_compiler_pages, release_freed_memory
from lamella.host import usable_cores

_NAMESPACE = "kernels"
_MOST_BYTES = 256 << 20
_MOST_THREADS = 4  # Python cannot write kernels fast enough for more.


class Compiler:
    """Compiles each distinct function once, and counts them."""

    def __init__(self) -> None:
        self.compiled = 0
        self._code: dict[str, bytes | Future[bytes]] = {}
        self._threads = ThreadPoolExecutor(min(usable_cores(), _MOST_THREADS), "lamella-compiler")

    def close(self) -> None:
        self._threads.shutdown(cancel_futures=True)

    def start(self, function: Function) -> str:
        """Begin on a function. Return the name to ask `finish` for."""
        stopping.check()
        target = function.target
        recipe = (function.module("_"), target.triple, target.features, cache.source_key())
        name = "lamella_" + cache.key_of(*recipe, machine.llvm_version())
        if name not in self._code:
            text, loaded = function.module(name), machine.find_loaded(name)
            debug.log(debug.Level.CODE, text)
            if target.for_export:
                self._code[name] = text.encode()
            else:
                known = loaded.data if loaded else cache.load(_NAMESPACE, name)
                self._code[name] = known or machine.start_compiling(text, target, self._threads)
        return name

    def finish(self, name: str) -> ObjectCode:
        code = self._code[name]
        if isinstance(code, Future):
            code = self._code[name] = code.result()
            cache.store(_NAMESPACE, name, code)
            self.compiled += 1
            if name.endswith("00"):  # Pruning is slow, so only one kernel in 256 triggers it.
                cache.prune(_NAMESPACE, _MOST_BYTES)
        return ObjectCode(name, code)


def compile_all(*functions: Function) -> list[ObjectCode]:
    """For the functions that a process needs once, as its first run starts."""
    with closing(Compiler()) as compiler:
        objects = list(map(compiler.finish, [compiler.start(function) for function in functions]))
    if compiler.compiled:
        release_freed_memory()
        release_compiler_pages()
    return objects
