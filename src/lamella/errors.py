"""The errors that a user of Lamella can cause."""

from collections.abc import Iterable


class LamellaError(Exception):
    """The base of every error that Lamella raises on purpose."""


class ModelError(LamellaError):
    """A model file or a graph is missing, damaged or inconsistent."""


class UnsupportedError(LamellaError):
    """A model is valid, but Lamella cannot run it. `blockers` lists every cause."""

    def __init__(self, message: str, blockers: Iterable[str] = ()) -> None:
        self.blockers = tuple(blockers)
        super().__init__("\n  - ".join((message, *self.blockers)))


class InputError(LamellaError):
    """An input or an argument does not fit the model or the call."""


class BackendError(LamellaError):
    """A back end is unknown, cannot start, or failed."""
