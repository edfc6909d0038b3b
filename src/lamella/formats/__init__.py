"""Reading model files into networks, with one folder a format."""

from lamella.formats.loading import ModelSource, load, read
from lamella.formats.sources import resolve

__all__ = ["ModelSource", "load", "read", "resolve"]
