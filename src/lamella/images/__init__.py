"""Reading pictures, and preparing them as a model's input."""

from lamella.images.preparing import Fit, Preparation
from lamella.images.reading import read_image

__all__ = ["Fit", "Preparation", "read_image"]
