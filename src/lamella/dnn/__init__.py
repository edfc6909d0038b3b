"""Stands in for OpenCV 4's `cv2.dnn`: write `from lamella import dnn`."""

from lamella.dnn.blobs import (
    Image2BlobParams,
    blobFromImage,
    blobFromImages,
    blobFromImagesWithParams,
    blobFromImageWithParams,
    imagesFromBlob,
)
from lamella.dnn.constants import *
from lamella.dnn.suppression import NMSBoxes, NMSBoxesBatched, NMSBoxesRotated, softNMSBoxes
from lamella.errors import LamellaError as error
