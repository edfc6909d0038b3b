"""The back ends, one folder each, over a small shared base."""

from lamella.backends.seam import Backend, BoundProgram, Program, Settings, Step, StepTime

__all__ = ["Backend", "BoundProgram", "Program", "Settings", "Step", "StepTime"]
