"""The work of a call as a count, which unlike its time is repeatable."""

import gc
import sys


def work(function, *arguments):
    """The lines and calls of Python that a call executes, and its result."""
    lines = 0

    def count(frame, event, argument):
        nonlocal lines
        lines += 1
        return count

    previous = sys.gettrace()
    gc.disable()  # The finalizers of what earlier tests left behind would count too.
    sys.settrace(count)
    try:
        result = function(*arguments)
    finally:
        sys.settrace(previous)
        gc.enable()
    return lines, result
