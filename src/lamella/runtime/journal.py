"""Undoing a failed run's Scatters into state, without copying the state before every run."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from lamella.backends.cpu.vm.values import Held
from lamella.graph import Array
from lamella.layers import Scatter

_ENTRY_BYTES = 400  # What Python needs to keep two more arrays.


class Log(NamedTuple):
    """The Scatters that update one tensor in place, and the outputs that say what a run wrote."""

    scatters: Sequence[Scatter]
    outputs: range
    # Then those are each Scatter's indices and updates. With branches or loops they are two
    # sequences that follow one unused element: of a Scatter's number and indices, and of updates.
    is_flat: bool

    def entries(self, results: Sequence[Any]) -> Iterable[tuple[Scatter, Array, Array]]:
        own = results[self.outputs.start : self.outputs.stop]
        if self.is_flat:
            return zip(self.scatters, own[::2], own[1::2], strict=True)
        places, updates = own
        return zip((self.scatters[n] for n in places[1::2]), places[2::2], updates[1:], strict=True)


class Journal:
    """A checkpoint of a tensor, and a redo log of the updates since.

    The checkpoint is renewed once the log is half its size, so a run's amortised cost is in
    proportion to its own updates.
    """

    def __init__(self, held: Held) -> None:
        self.held, self._checkpoint = held, held.array.copy()
        self._log: list[tuple[Scatter, Array, Array]] = []
        self._bytes = 0

    def record(self, entries: Iterable[tuple[Scatter, Array, Array]]) -> None:
        for entry in entries:
            self._log.append(entry)
            self._bytes += entry[1].nbytes + entry[2].nbytes + _ENTRY_BYTES
        if 2 * self._bytes > self._checkpoint.nbytes:
            self._checkpoint[...], self._log, self._bytes = self.held.array, [], 0

    def restore(self) -> None:
        """Make the tensor what it was after the last run that was recorded."""
        array = self.held.array
        array[...] = self._checkpoint
        for scatter, indices, updates in self._log:
            scatter.write(array, indices, updates)
