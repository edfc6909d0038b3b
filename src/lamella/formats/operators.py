"""What the readers of ONNX and OpenVINO share: an operator whose inputs are listed in order."""

from collections.abc import Sequence

from lamella.errors import ModelError, UnsupportedError
from lamella.formats.construction import Builder, Outputs
from lamella.graph import OutputSlot


class Operator(Builder):
    """One operator of a file, and the means to build its layers."""

    inputs: Sequence[OutputSlot | None]  # None stands for an absent optional input.

    def wants(self, index: int) -> bool:
        """Whether the model uses this output."""
        raise NotImplementedError

    def optional(self, index: int) -> OutputSlot | None:
        return self.inputs[index] if index < len(self.inputs) else None

    def input(self, index: int) -> OutputSlot:
        tensor = self.optional(index)
        if tensor is None:
            raise ModelError(f"input {index} is required, but missing")
        return tensor

    def required(self, count: int | None = None) -> list[OutputSlot]:
        """The first `count` inputs, or all of them. None of those may be absent."""
        return [self.input(index) for index in range(count or max(len(self.inputs), 1))]

    def complete(self, built: Outputs, count: int) -> list[OutputSlot | None]:
        """What was built, as a list. It must have each of `count` outputs that is wanted."""
        outputs: list[OutputSlot | None] = [built] if isinstance(built, OutputSlot) else [*built]
        for index in filter(self.wants, range(count)):
            if index >= len(outputs) or outputs[index] is None:
                raise UnsupportedError(f"its output {index} is not supported")
        return outputs
