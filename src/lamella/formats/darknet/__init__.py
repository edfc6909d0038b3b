"""The Darknet reader. Layers get the names, types and output shapes that OpenCV gives them."""

from lamella.formats.darknet.model import read_darknet

__all__ = ["read_darknet"]
