"""Stands in for OpenCV 4's `cv2.dnn`: write `from lamella import dnn`."""

from time import perf_counter_ns as getTickCount

from lamella.dnn.blobs import (
    Image2BlobParams,
    blobFromImage,
    blobFromImages,
    blobFromImagesWithParams,
    blobFromImageWithParams,
    imagesFromBlob,
)
from lamella.dnn.constants import *
from lamella.dnn.custom import registerLayer, unregisterLayer
from lamella.dnn.layer import AsyncArray, DictValue, Layer
from lamella.dnn.models import (
    ClassificationModel,
    DetectionModel,
    KeypointsModel,
    Model,
    SegmentationModel,
)
from lamella.dnn.net import Net
from lamella.dnn.reading import (
    readNet,
    readNetFromCaffe,
    readNetFromDarknet,
    readNetFromModelOptimizer,
    readNetFromONNX,
    readNetFromTensorflow,
    readNetFromTFLite,
    readNetFromTorch,
)
from lamella.dnn.suppression import NMSBoxes, NMSBoxesBatched, NMSBoxesRotated, softNMSBoxes
from lamella.dnn.targets import getAvailableTargets, setNumThreads
from lamella.errors import LamellaError as error

__all__ = [
    "CV_8S",
    "CV_8U",
    "CV_32F",
    "DNN_BACKEND_CANN",
    "DNN_BACKEND_CUDA",
    "DNN_BACKEND_DEFAULT",
    "DNN_BACKEND_HALIDE",
    "DNN_BACKEND_INFERENCE_ENGINE",
    "DNN_BACKEND_OPENCV",
    "DNN_BACKEND_TIMVX",
    "DNN_BACKEND_VKCOM",
    "DNN_BACKEND_WEBNN",
    "DNN_LAYOUT_NCDHW",
    "DNN_LAYOUT_NCHW",
    "DNN_LAYOUT_ND",
    "DNN_LAYOUT_NDHWC",
    "DNN_LAYOUT_NHWC",
    "DNN_LAYOUT_PLANAR",
    "DNN_LAYOUT_UNKNOWN",
    "DNN_PMODE_CROP_CENTER",
    "DNN_PMODE_LETTERBOX",
    "DNN_PMODE_NULL",
    "DNN_TARGET_CPU",
    "DNN_TARGET_CPU_FP16",
    "DNN_TARGET_CUDA",
    "DNN_TARGET_CUDA_FP16",
    "DNN_TARGET_FPGA",
    "DNN_TARGET_HDDL",
    "DNN_TARGET_MYRIAD",
    "DNN_TARGET_NPU",
    "DNN_TARGET_OPENCL",
    "DNN_TARGET_OPENCL_FP16",
    "DNN_TARGET_VULKAN",
    "SOFT_NMSMETHOD_SOFTNMS_GAUSSIAN",
    "SOFT_NMSMETHOD_SOFTNMS_LINEAR",
    "AsyncArray",
    "ClassificationModel",
    "DetectionModel",
    "DictValue",
    "Image2BlobParams",
    "KeypointsModel",
    "Layer",
    "Model",
    "NMSBoxes",
    "NMSBoxesBatched",
    "NMSBoxesRotated",
    "Net",
    "Net_readFromModelOptimizer",
    "SegmentationModel",
    "SoftNMSMethod_SOFTNMS_GAUSSIAN",
    "SoftNMSMethod_SOFTNMS_LINEAR",
    "blobFromImage",
    "blobFromImageWithParams",
    "blobFromImages",
    "blobFromImagesWithParams",
    "error",
    "getAvailableTargets",
    "getTickCount",
    "getTickFrequency",
    "imagesFromBlob",
    "readNet",
    "readNetFromCaffe",
    "readNetFromDarknet",
    "readNetFromModelOptimizer",
    "readNetFromONNX",
    "readNetFromTFLite",
    "readNetFromTensorflow",
    "readNetFromTorch",
    "registerLayer",
    "setNumThreads",
    "softNMSBoxes",
    "unregisterLayer",
]

Net_readFromModelOptimizer = readNetFromModelOptimizer


def getTickFrequency() -> float:
    """Ticks in a second, for `getPerfProfile` and `getTickCount`."""
    return 1e9
