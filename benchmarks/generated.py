"""Full-size Caffe and Darknet networks with generated weights, for comparing with OpenCV.

Each function of `NETWORKS` writes a network's two files into a folder. The weights are seeded, and
scaled so that an input with values from 0 to 1 keeps every layer's values near 1.
"""

import math
import struct
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np


class Files(NamedTuple):
    description: Path
    weights: Path
    shape: tuple[int, ...]  # Of the input, which is named "data".


def field(number: int, content: bytes | int) -> bytes:
    """One field of a protobuf message."""
    if isinstance(content, int):
        return _varint(number << 3) + _varint(content)
    return _varint(number << 3 | 2) + _varint(len(content)) + content


def _varint(value: int) -> bytes:
    return bytes([value]) if value < 128 else bytes([value & 127 | 128]) + _varint(value >> 7)


def blob(array: np.ndarray) -> bytes:
    """A BlobProto. Halves are stored raw, as in OpenCV's face detector."""
    shape = field(7, field(1, b"".join(map(_varint, array.shape))))
    if array.dtype == np.float16:
        return shape + field(10, 2) + field(12, array.astype("<f2").tobytes())
    return shape + field(5, array.astype("<f4").tobytes())


def caffemodel(weights: Mapping[str, Sequence[np.ndarray]]) -> bytes:
    return field(1, b"generated") + b"".join(
        field(100, field(1, name.encode()) + b"".join(field(7, blob(x)) for x in blobs))
        for name, blobs in weights.items()
    )


def darknet_weights(arrays: Iterable[np.ndarray]) -> bytes:
    return struct.pack("<3iq", 0, 2, 5, 0) + b"".join(x.astype("<f4").tobytes() for x in arrays)


def _kernels(random: np.random.Generator, *shape: int, gain: float = 2) -> np.ndarray:
    """Each filter sums to zero, so that the mean which a ReLU leaves does not build up."""
    values = random.standard_normal(shape, np.float32)
    values -= values.mean(tuple(range(1, len(shape))), keepdims=True)
    return values * np.float32(math.sqrt(1.4 * gain / math.prod(shape[1:])))


class _Caffe:
    """Collects a prototxt and its weights. Each method returns its layer's top."""

    def __init__(self, size: int) -> None:
        self.shape = (1, 3, size, size)
        self.lines = ['input: "data"', *(f"input_dim: {size}" for size in self.shape)]
        self.channels, self.weights = {"data": 3}, {}
        self.random = np.random.default_rng(0)

    def layer(self, name, type, bottoms, settings="", *, channels=None, top=None) -> str:
        top, sources = top or name, " ".join(f'bottom: "{bottom}"' for bottom in bottoms)
        self.lines.append(
            f'layer {{ name: "{name}" type: "{type}" {sources} top: "{top}" {settings} }}'
        )
        self.channels[top] = channels or self.channels[bottoms[0]]
        return top

    def conv(self, name, x, filters, size, stride=1, *, pad=None, groups=1, gain=2, relu=True):
        kernels = _kernels(self.random, filters, self.channels[x] // groups, size, size, gain=gain)
        self.weights[name] = [kernels, self.random.normal(0, 0.05, filters)]
        settings = (
            f"convolution_param {{ num_output: {filters} kernel_size: {size} stride: {stride} "
            f"pad: {size // 2 if pad is None else pad} group: {groups} }}"
        )
        self.layer(name, "Convolution", [x], settings, channels=filters)
        return self.relu(name) if relu else name

    def relu(self, x: str) -> str:
        return self.layer(f"{x}/relu", "ReLU", [x], top=x)

    def norm(self, name: str, x: str, *, in_place: bool = True) -> str:
        count, random = self.channels[x], self.random
        sums = [random.normal(0, 0.2, count), random.uniform(1.6, 2.4, count), np.full(1, 2.0)]
        self.weights[f"{name}_bn"] = sums
        self.weights[f"{name}_scale"] = [random.uniform(0.8, 1.2, count), sums[0] / 2]
        top = self.layer(f"{name}_bn", "BatchNorm", [x], top=x if in_place else None)
        return self.layer(
            f"{name}_scale", "Scale", [top], "scale_param { bias_term: true }", top=top
        )

    def pool(self, name, x, size, stride, pad=0, method="MAX") -> str:
        settings = f"pool: {method} kernel_size: {size} stride: {stride} pad: {pad}"
        return self.layer(name, "Pooling", [x], f"pooling_param {{ {settings} }}")

    def concat(self, name: str, parts: Sequence[str], axis: int = 1) -> str:
        channels = sum(self.channels[part] for part in parts)
        settings = f"concat_param {{ axis: {axis} }}"
        return self.layer(name, "Concat", parts, settings, channels=channels)

    def detect(self, sources, classes: int, top_k: int, keep: int, threshold: float) -> None:
        """SSD's head. A source is a top, its priors' least and largest size, and their ratios."""
        parts = {"loc": [], "conf": [], "priorbox": []}
        for x, least, most, ratios in sources:
            priors = 1 + bool(most) + 2 * len(ratios)
            for kind, width in (("loc", 4), ("conf", classes)):
                size = 3 if classes == 2 else 1
                y = self.conv(f"{x}_mbox_{kind}", x, priors * width, size, gain=1, relu=False)
                if kind == "conf":  # As in a trained detector, most priors see background.
                    self.weights[y][1][::classes] += 4
                order = "permute_param { order: 0 order: 2 order: 3 order: 1 }"
                y = self.layer(f"{y}_perm", "Permute", [y], order)
                parts[kind].append(self.layer(f"{y}_flat", "Flatten", [y]))
            settings = f"min_size: {least} " + (f"max_size: {most} " if most else "")
            settings += f"aspect_ratio: {list(ratios)} variance: [0.1, 0.1, 0.2, 0.2]"
            settings = f"prior_box_param {{ {settings} flip: true clip: false offset: 0.5 }}"
            parts["priorbox"].append(self.layer(f"{x}_priorbox", "PriorBox", [x, "data"], settings))
        loc, y, priors = (
            self.concat(f"mbox_{kind}", tops, 2 if kind == "priorbox" else 1)
            for kind, tops in parts.items()
        )
        shape = f"reshape_param {{ shape {{ dim: 0 dim: -1 dim: {classes} }} }}"
        y = self.layer("mbox_conf_reshape", "Reshape", [y], shape)
        y = self.layer("mbox_conf_softmax", "Softmax", [y], "softmax_param { axis: 2 }")
        y = self.layer("mbox_conf_flatten", "Flatten", [y])
        settings = (
            f"include {{ phase: TEST }} detection_output_param {{ num_classes: {classes} "
            "share_location: true background_label_id: 0 code_type: CENTER_SIZE "
            f"nms_param {{ nms_threshold: 0.45 top_k: {top_k} }} "
            f"keep_top_k: {keep} confidence_threshold: {threshold} }}"
        )
        self.layer("detection_out", "DetectionOutput", [loc, y, priors], settings)

    def write(self, stem: Path, dtype: type = np.float32) -> Files:
        files = Files(stem.with_suffix(".prototxt"), stem.with_suffix(".caffemodel"), self.shape)
        files.description.write_text("\n".join(self.lines) + "\n")
        weights = {name: [x.astype(dtype) for x in blobs] for name, blobs in self.weights.items()}
        files.weights.write_bytes(caffemodel(weights))
        return files


def mobilenet_ssd(folder: Path) -> Files:
    """MobileNet v1 under an SSD head for the 20 classes of Pascal VOC."""
    net = _Caffe(300)
    x = net.conv("conv0", "data", 32, 3, 2, gain=16)
    for number, filters in enumerate([64, 128, 128, 256, 256, *[512] * 6, 1024, 1024], 1):
        stride, depth = 2 if number in (2, 4, 6, 12) else 1, net.channels[x]
        x = net.conv(f"conv{number}/dw", x, depth, 3, stride, groups=depth, gain=2.6)
        x = net.conv(f"conv{number}", x, filters, 1)
    sources = [("conv11", 60, None, [2]), ("conv13", 105, 150, [2, 3])]
    for number, filters in enumerate([512, 256, 256, 128], 14):
        x = net.conv(
            f"conv{number}_2", net.conv(f"conv{number}_1", x, filters // 2, 1), filters, 3, 2
        )
        least = sources[-1][2]
        sources.append((x, least, min(least + 45, 300) + (number == 17) * 15, [2, 3]))
    net.detect(sources, 21, top_k=100, keep=100, threshold=0.25)
    return net.write(folder / "mobilenet_ssd")


def face_ssd(folder: Path) -> Files:
    """A ResNet-10 under an SSD head for one class, in halves, like OpenCV's face detector."""
    net = _Caffe(300)
    x = net.conv("conv1", net.norm("data", "data", in_place=False), 32, 7, 2, gain=8, relu=False)
    x, tops = net.pool("conv1_pool", net.relu(net.norm("conv1", x)), 3, 2), []
    for number, (filters, stride) in enumerate([(32, 1), (128, 2), (256, 2), (256, 1)], 1):
        name, y = f"layer{number}", x
        if number > 1:
            tops.append(y := net.relu(net.norm(f"{name}_in", x, in_place=False)))
            x = net.conv(f"{name}_expand", y, filters, 1, stride, gain=1, relu=False)
        y = net.conv(
            f"{name}_conv1", y, min(filters, 128) if number == 4 else filters, 3, stride, relu=False
        )
        y = net.conv(f"{name}_conv2", net.relu(net.norm(name, y)), filters, 3, gain=1, relu=False)
        x = net.layer(f"{name}_sum", "Eltwise", [y, x])
    x = net.relu(net.norm("last", x))
    settings = (
        "norm_param { across_spatial: false scale_filler { value: 20 } channel_shared: false }"
    )
    net.weights["conv4_3_norm"] = [net.random.uniform(6, 10, 128)]
    tops = [net.layer("conv4_3_norm", "Normalize", [tops[1]], settings), x]
    for number, filters in enumerate([256, 128, 128, 128], 6):
        x = net.conv(f"conv{number}_1", x, filters // 2, 1)
        tops.append(x := net.conv(f"conv{number}_2", x, filters, 3, 2 if number < 8 else 1))
    sizes, ratios = [30, 60, 111, 162, 213, 264, 315], [[2], [2, 3], [2, 3], [2, 3], [2], [2]]
    net.detect(zip(tops, sizes, sizes[1:], ratios, strict=False), 2, 400, 200, threshold=0.01)
    return net.write(folder / "face_ssd", np.float16)


_INCEPTIONS = {  # The filters of the 1x1, the 3x3's two, the 5x5's two, and after the pooling.
    "3a": (64, 96, 128, 16, 32, 32),
    "3b": (128, 128, 192, 32, 96, 64),
    "4a": (192, 96, 208, 16, 48, 64),
    "4b": (160, 112, 224, 24, 64, 64),
    "4c": (128, 128, 256, 24, 64, 64),
    "4d": (112, 144, 288, 32, 64, 64),
    "4e": (256, 160, 320, 32, 128, 128),
    "5a": (256, 160, 320, 32, 128, 128),
    "5b": (384, 192, 384, 48, 128, 128),
}


def googlenet(folder: Path) -> Files:
    net = _Caffe(224)
    local = "lrn_param { local_size: 5 alpha: 0.0001 beta: 0.75 }"
    x = net.pool("pool1", net.conv("conv1/7x7_s2", "data", 64, 7, 2, gain=16), 3, 2)
    x = net.conv("conv2/3x3_reduce", net.layer("norm1", "LRN", [x], local), 64, 1)
    x = net.layer("norm2", "LRN", [net.conv("conv2/3x3", x, 192, 3)], local)
    for stage, (ones, before3, threes, before5, fives, pooled) in _INCEPTIONS.items():
        name = f"inception_{stage}"
        x = net.pool(f"pool_{stage}", x, 3, 2) if stage.endswith("a") else x
        branches = [
            net.conv(f"{name}/1x1", x, ones, 1),
            net.conv(f"{name}/3x3", net.conv(f"{name}/3x3_reduce", x, before3, 1), threes, 3),
            net.conv(f"{name}/5x5", net.conv(f"{name}/5x5_reduce", x, before5, 1), fives, 5),
            net.conv(f"{name}/pool_proj", net.pool(f"{name}/pool", x, 3, 1, 1), pooled, 1),
        ]
        x = net.concat(f"{name}/output", branches)
    x = net.pool("pool5", x, 7, 1, method="AVE")
    x = net.layer("drop", "Dropout", [x], "dropout_param { dropout_ratio: 0.4 }", top=x)
    net.weights["classifier"] = [_kernels(net.random, 1000, 1024), np.zeros(1000)]
    x = net.layer("classifier", "InnerProduct", [x], "inner_product_param { num_output: 1000 }")
    net.layer("prob", "Softmax", [x])
    return net.write(folder / "googlenet")


class _Darknet:
    """Collects a cfg and its weights. Each method returns its section's number."""

    def __init__(self, size: int) -> None:
        self.shape = (1, 3, size, size)
        self.sections = [f"[net]\nbatch=1\nwidth={size}\nheight={size}\nchannels=3"]
        self.channels, self.weights = [], []
        self.random = np.random.default_rng(0)

    def section(self, type: str, channels: int | None = None, **settings: object) -> int:
        self.sections.append("\n".join([f"[{type}]", *(f"{k}={v}" for k, v in settings.items())]))
        self.channels.append(channels or self.channels[-1])
        return len(self.channels) - 1

    def conv(self, filters: int, size: int, stride: int = 1, *, last: bool = False) -> int:
        random, depth = self.random, self.channels[-1] if self.channels else 3
        bias = random.normal(0, 0.1, filters)
        if last:  # As in a trained detector, most cells see no object.
            bias[4::85] -= 3
        scale, variance = random.uniform(0.8, 1.2, (2, filters))
        self.weights += [bias] if last else [bias, scale, random.normal(0, 0.1, filters), variance]
        gain = 0.7 if last else 1.7 if self.channels else 16
        self.weights.append(_kernels(random, filters, depth, size, size, gain=gain))
        if last:  # Boxes stay near their anchors' sizes.
            self.weights[-1][np.arange(filters) % 85 < 4] *= 0.25
        settings = (
            {"activation": "linear"} if last else {"batch_normalize": 1, "activation": "leaky"}
        )
        return self.section(
            "convolutional", filters, filters=filters, size=size, stride=stride, pad=1, **settings
        )

    def route(self, *layers: int, **settings: int) -> int:
        channels = sum(self.channels[layer] for layer in layers) // settings.get("groups", 1)
        return self.section("route", channels, layers=", ".join(map(str, layers)), **settings)

    def heads(self, fine: int, masks: Sequence[str], **settings: object) -> None:
        """What both tiny networks end in: one head, and a second on a grid twice as fine."""
        anchors = "10,14,  23,27,  37,58,  81,82,  135,169,  344,319"
        self.conv(256, 1)
        for mask, filters in zip(masks, (512, 256), strict=True):
            if filters == 256:
                self.route(-4)
                self.conv(128, 1)
                self.section("upsample", stride=2)
                self.route(-1, fine)
            self.conv(filters, 3)
            self.conv(255, 1, last=True)
            self.section("yolo", mask=mask, anchors=anchors, classes=80, num=6, **settings)

    def write(self, stem: Path) -> Files:
        files = Files(stem.with_suffix(".cfg"), stem.with_suffix(".weights"), self.shape)
        files.description.write_text("\n\n".join(self.sections) + "\n")
        files.weights.write_bytes(darknet_weights(self.weights))
        return files


def yolov3_tiny(folder: Path) -> Files:
    net = _Darknet(416)
    for filters in (16, 32, 64, 128, 256, 512):
        net.conv(filters, 3)
        net.section("maxpool", size=2, stride=1 if filters == 512 else 2)
    net.conv(1024, 3)
    net.heads(8, ["3,4,5", "0,1,2"])
    return net.write(folder / "yolov3_tiny")


def yolov4_tiny(folder: Path) -> Files:
    net = _Darknet(416)
    net.conv(32, 3, 2)
    net.conv(64, 3, 2)
    for filters in (64, 128, 256):
        net.conv(filters, 3)
        net.route(-1, groups=2, group_id=1)
        net.conv(filters // 2, 3)
        net.conv(filters // 2, 3)
        net.route(-1, -2)
        net.conv(filters, 1)
        net.route(-6, -1)
        net.section("maxpool", size=2, stride=2)
    net.conv(512, 3)
    net.heads(23, ["3,4,5", "1,2,3"], scale_x_y=1.05)
    return net.write(folder / "yolov4_tiny")


NETWORKS: dict[str, Callable[[Path], Files]] = {
    write.__name__: write
    for write in (mobilenet_ssd, face_ssd, googlenet, yolov3_tiny, yolov4_tiny)
}
