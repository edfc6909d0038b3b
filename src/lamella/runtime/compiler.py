"""`lamella.compile`: from a model in any form to an engine."""

import os
import re
import warnings
from collections.abc import Callable, Iterable, Sequence
from contextvars import ContextVar, copy_context
from functools import cache, partial
from pathlib import Path
from typing import Any, TypeAlias

from lamella import forks, formats
from lamella.backends import Backend, Progress
from lamella.collector import (
    LARGE_BYTES,
    collect_thoroughly,
    collecting_seldom,
    release_compiler_pages,
)
from lamella.errors import InputError, ModelError, as_last_resort
from lamella.formats import pytorch
from lamella.graph import Constant, Network
from lamella.graph.overridable import overridable_constants
from lamella.graph.validation import check_limits
from lamella.limits import Limits, budget, checked
from lamella.runtime.ahead import Compiled
from lamella.runtime.carrying import keep_last_position, note_switching_lengths
from lamella.runtime.edges import Shapes
from lamella.runtime.engine import Engine, plan_for_sessions, plan_imported
from lamella.runtime.exports import remember
from lamella.runtime.options import Options
from lamella.runtime.pipeline import Pipeline
from lamella.runtime.stored import StoredEngine

Source: TypeAlias = str | os.PathLike[str] | bytes | Network

_for_one_use = ContextVar("for_one_use", default=False)
_for_sessions = ContextVar[tuple[str, ...] | None]("for_sessions", default=None)
_unwanted = ContextVar("unwanted", default="")
_release_once = cache(release_compiler_pages)  # Those that loading LLVM has touched.


@forks.delay()
@collecting_seldom()
def compile(
    source: "Source | pytorch.TorchModel",
    *,
    example: Any = None,
    backends: Sequence[str | Backend] = ("cpu", "reference"),
    threads: int | None = None,
    precision: str = "fp32",
    fusion: bool = True,
    winograd: bool = True,
    outputs: Sequence[str] | None = None,
    shapes: Shapes | None = None,
    signature: str | None = None,
    limits: Limits | None = None,
    progress: Progress | None = None,
) -> Engine:
    """Prepare a model for running.

    `source` is a path, an `hf://owner/repo/file` address, a file's bytes or a Network. Each layer
    goes to the first of `backends` that supports it. `outputs` names tensors to return in place of
    the model's outputs, and `shapes` fixes input sizes that the model leaves open. `limits` bounds
    what the model may ask for. `progress` is called with what is being done, how much of it is
    done, and how much there is. `signature` chooses one of a TFLite file's signatures.

    The source may also be PyTorch's ExportedProgram, or a `torch.nn.Module` with an `example` of
    its arguments: a tensor, a tuple, or a dict of keyword arguments.
    """
    choices = tuple(backends) if isinstance(backends, list | tuple) else (backends,)
    options = Options(choices, threads, precision, fusion, winograd, checked(limits))
    pipeline = Pipeline(options.start_backends(), options.settings(), options.limits)
    for caveat in filter(None, (x.caveat(pipeline.settings) for x in pipeline.backends)):
        warnings.warn(caveat, RuntimeWarning, stacklevel=4)  # Past the decorators.
    outputs = None if outputs is None else names_of(outputs)

    last_positions, unwanted = _for_sessions.get(), _unwanted.get()

    def prepare(network: Network, tidy: Callable[[], None]) -> Compiled:
        if progress is not None:
            progress("optimising", 0, 1)
        with budget(options.limits), as_last_resort("compiling"):
            for edge in [x for x in network.outputs if unwanted and re.search(unwanted, x.name)]:
                network.remove(edge)
            network.metadata.overridable = tuple(overridable_constants(network))
            # Importing merges and folds constants, so one that a run replaces needs this copy.
            original = network.copy() if network.metadata.overridable else None
            pipeline.import_network(network, outputs, shapes or {})
            network.metadata.original = original
            tidy()  # The weights that importing has dropped or merged.
            if last_positions is None:
                compiled = plan_imported(pipeline, network, progress)
            else:
                keep_last_position(network, last_positions)
                note_switching_lengths(network)
                compiled = plan_for_sessions(pipeline, network, None, progress, needs_state=False)
            tidy()  # What planning has left, before storing adds to it.
            return compiled

    if pytorch.is_model(source, example):
        if progress is not None:
            progress("exporting", 0, 1)
        with budget(options.limits):
            source = pytorch.read_model(source, example, shapes, remember)
    model = _resolve(source)
    if isinstance(model, Network):
        if signature is not None:
            raise InputError("a Network has no signatures; pass signature to lamella.load instead")
        with budget(options.limits):
            check_limits(model)
    wanted = not (isinstance(model, Network) and _for_one_use.get())
    arguments = outputs, shapes, signature, last_positions, unwanted
    stored = StoredEngine(model, pipeline, arguments, wanted=wanted)
    compiled = stored.load()
    if compiled is None:
        if progress is not None and not isinstance(model, Network):
            progress("reading", 0, 1)
        _release_once()
        with budget(options.limits):
            network, files = (
                (model.copy(), [])
                if isinstance(model, Network)
                else formats.read(model, signature=signature)
            )
        size = sum(x.value.nbytes for x in network if isinstance(x, Constant))
        tidy = collect_thoroughly if size >= LARGE_BYTES else lambda: None
        compiled = stored.save(files, partial(prepare, network, tidy))
        del network
        tidy()  # A stored engine maps its weights, so the network's copy can go.
    return Engine(compiled, options, stored)


def compile_once(source: Source, **options: Any) -> Engine:
    """`compile` for a tool that uses the engine once. A Network's program is not stored."""
    context = copy_context()
    context.run(_for_one_use.set, True)
    return context.run(compile, source, **options)


def compile_for_sessions(
    source: Source, last_positions: Sequence[str] = (), unwanted: str = "", **options: Any
) -> Engine:
    """An engine that is good only for `session()`, and so is planned only once.

    The outputs in `last_positions` are cut to the last place of their axis 1. A model that has no
    state to carry gives an ordinary engine. Outputs whose names match `unwanted` are not computed.
    """
    context = copy_context()
    context.run(_for_sessions.set, tuple(last_positions))
    context.run(_unwanted.set, unwanted)
    return context.run(compile, source, **options)


def _resolve(source: Source) -> Path | bytes | Network:
    if isinstance(source, Network):
        return source
    if isinstance(source, bytes | bytearray | memoryview):
        return bytes(source)
    if not isinstance(source, str | os.PathLike):
        raise ModelError(
            f"cannot compile a {type(source).__name__}; "
            "pass a path, an hf:// address, a model file's bytes, a Network or a PyTorch module"
        )
    return formats.resolve(source)


def names_of(outputs: Sequence[str]) -> list[str]:
    several = isinstance(outputs, Iterable) and not isinstance(outputs, str)
    names = list(outputs) if several else [outputs]
    if not names or not all(isinstance(name, str) for name in names):
        raise InputError(
            f"outputs is {outputs!r}; give the names of tensors, or None for the model's outputs"
        )
    return list(map(str, names))
