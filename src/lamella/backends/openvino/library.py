"""Importing OpenVINO without its telemetry, and the one Core that a process needs."""

import functools
import importlib
import sys
import threading
from typing import Any

# `import openvino` tries to import its converter, which starts the telemetry as it loads.
_CONVERTER = "openvino.tools.ovc"
_importing = threading.Lock()


@functools.cache
def openvino() -> Any:
    with _importing:
        if "openvino" in sys.modules:
            return importlib.import_module("openvino")
        modules: dict[str, Any] = sys.modules
        modules[_CONVERTER] = None
        try:
            module = importlib.import_module("openvino")
        finally:
            del modules[_CONVERTER]
        vars(module).setdefault("__getattr__", _converter_on_request)
        return module


def _converter_on_request(name: str) -> Any:
    """The program around Lamella may still want what the import left out."""
    if name != "convert_model":
        raise AttributeError(f"module 'openvino' has no attribute {name!r}")
    return importlib.import_module(_CONVERTER).convert_model


@functools.cache
def core() -> Any:
    return openvino().Core()


def cause_of(error: Exception) -> str:
    """OpenVINO's message, without the trail of source files that it passed through."""
    lines = (line.strip() for line in str(error).splitlines())
    kept = [line for line in lines if line and not line.startswith("Exception from ")]
    return " ".join(kept)[:600] or type(error).__name__
