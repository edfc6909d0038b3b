"""Stands in for `onnxruntime`: write `from lamella import ort as onnxruntime`."""

from lamella.ort.options import (
    ExecutionMode,
    ExecutionOrder,
    GraphOptimizationLevel,
    RunOptions,
    SessionOptions,
    disable_telemetry_events,
    set_default_logger_severity,
    set_default_logger_verbosity,
)
from lamella.ort.providers import get_all_providers, get_available_providers, get_device
from lamella.ort.session import InferenceSession, ModelMetadata
from lamella.ort.values import IOBinding, NodeArg, OrtValue

__all__ = [
    "ExecutionMode",
    "ExecutionOrder",
    "GraphOptimizationLevel",
    "IOBinding",
    "InferenceSession",
    "ModelMetadata",
    "NodeArg",
    "OrtValue",
    "RunOptions",
    "SessionOptions",
    "disable_telemetry_events",
    "get_all_providers",
    "get_available_providers",
    "get_device",
    "set_default_logger_severity",
    "set_default_logger_verbosity",
]

__version__ = "1.22.0"  # Of the interface, for programs that check it.
