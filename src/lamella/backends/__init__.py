"""The back ends, one folder each, over a small shared base."""

from lamella.backends.seam import (
    Backend,
    BoundProgram,
    Precision,
    Program,
    Settings,
    Step,
    StepTime,
)

__all__ = ["Backend", "BoundProgram", "Precision", "Program", "Settings", "Step", "StepTime"]
