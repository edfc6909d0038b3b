"""Making a fork wait until no other thread holds a lock that the child would need.

Only the forking thread lives on in a child, so a lock that another one held stays taken for ever.
That includes Python's lock on a module that is being imported, and Lamella imports on first use.
"""

import _imp
import concurrent.futures.thread  # noqa: F401 - its own fork hooks must come after the wait.
import os
import sys
import threading
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from itertools import dropwhile
from traceback import walk_stack

# An import may itself be waiting for the thread that forks, so the wait has to end.
_PATIENCE_SECONDS = 30

guards: list[Callable[[], AbstractContextManager[object]]] = []  # Each is held across a fork.
_held: dict[int, ExitStack] = {}  # By the thread that is forking.


def _before_fork() -> None:
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while True:
        with ExitStack() as stack:
            entered = list(guards)
            for guard in entered:
                stack.enter_context(guard())
            _imp.acquire_lock()  # No import can begin from here on.
            stack.callback(_imp.release_lock)
            if (entered == guards and not _others_are_importing()) or time.monotonic() > deadline:
                _held[threading.get_ident()] = stack.pop_all()
                return
        time.sleep(0.002)


def _after_fork() -> None:
    if stack := _held.pop(threading.get_ident(), None):
        stack.close()


def _others_are_importing() -> bool:
    """Whether Lamella's code is inside an import. The program's own imports are its own affair."""
    for thread, innermost in sys._current_frames().items():
        if thread != threading.get_ident():
            modules = [str(frame.f_globals.get("__name__")) for frame, _ in walk_stack(innermost)]
            callers = dropwhile(lambda name: name != "importlib._bootstrap", modules)
            if any(name.partition(".")[0] == "lamella" for name in callers):
                return True
    return False


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_before_fork, after_in_parent=_after_fork, after_in_child=_after_fork
    )
