"""The Caffe reader. Layers get the names, types and defaults that OpenCV gives them."""

from lamella.formats.caffe.model import read_caffe

__all__ = ["read_caffe"]
