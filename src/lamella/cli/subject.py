"""The options of the commands that look at one run of a model, and the work that they share."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import lamella
from lamella.cli import options
from lamella.cli.display import progress_display
from lamella.cli.inputs import check_present, one_run
from lamella.cli.parsing import parse_shapes
from lamella.graph import Array

_Findings = TypeVar("_Findings")


@dataclass
class Subject:
    """A model, and files or shapes for its inputs. A slip in them is refused before any compile."""

    model: options.Model
    inputs: options.Inputs = None
    shape: options.Shape = None
    size: options.Size = None
    weights: options.Weights = None

    def __post_init__(self) -> None:
        self.shapes = parse_shapes(self.shape)
        self._preparation = options.Pictures(self.size).preparation()
        check_present(self.inputs or [])

    def compiled(self, **arguments: Any) -> tuple["lamella.Engine", dict[str, Array]]:
        """An engine, and the arrays of the files. Some inputs may still be missing."""
        engine = lamella.compile(options.source_of(self.model, self.weights), **arguments)
        return engine, one_run(self.inputs, engine.inputs, self._preparation)

    def analyse(self, analysis: Callable[..., _Findings], **arguments: Any) -> _Findings:
        """Call `lamella.inspect` or its like, which compiles the model itself."""
        with progress_display() as progress:
            source, given = self._source_and_arrays()
            return analysis(source, given, shapes=self.shapes, progress=progress, **arguments)

    def _source_and_arrays(self) -> tuple["str | lamella.Network", dict[str, Array]]:
        if not self.inputs:
            return options.source_of(self.model, self.weights), {}
        network = lamella.load(self.model, self.weights)  # Only it says what the files are for.
        specs = [edge.spec for edge in network.inputs]
        return network, one_run(self.inputs, specs, self._preparation)
