"""Time resnet50 in fp16 on an NVIDIA GPU: Lamella beside PyTorch's cuDNN path under CUDA graphs.

The weights are generated, with batch norm already folded into them. Tensors stay on the device,
and a call is timed from its start until its result is complete. PyTorch runs twice: as a model is
usually written, and with cuDNN's own fused convolution, bias, sum and ReLU.
"""

import argparse
import sys
import time
from collections.abc import Callable
from statistics import median
from typing import Any

import numpy as np

import lamella
from lamella import layers
from lamella.backends import CUDA

STAGES = ((3, 64, 1), (4, 128, 2), (6, 256, 2), (3, 512, 2))  # Blocks, their width, the stride.
TURN = 0.1  # Seconds that an engine spends in each round.
TOLERANCE = 1e-2  # As a share of the largest logit.


class Model:
    """ResNet-50's structure. Subclasses say how to compute its pieces."""

    def __init__(self) -> None:
        self._weights: dict[str, tuple[Any, Any]] = {}
        self._random = np.random.default_rng(0)

    def __call__(self, x: Any) -> Any:
        x, channels = self.pool(self.convolve(x, *self.weights("stem", 64, 3, 7, 7), 2)), 64
        for stage, (blocks, width, first_stride) in enumerate(STAGES):
            for block in range(blocks):
                name, stride, wide = f"{stage}.{block}.", 1 if block else first_stride, 4 * width
                y = self.convolve(x, *self.weights(name + "a", width, channels, 1, 1), 1)
                y = self.convolve(y, *self.weights(name + "b", width, width, 3, 3), stride)
                if block == 0:
                    shortcut = self.weights(name + "shortcut", wide, channels, 1, 1, gain=1)
                    x = self.convolve(x, *shortcut, stride, relu=False)
                last = self.weights(name + "c", wide, width, 1, 1, gain=0.2)
                x, channels = self.convolve(y, *last, 1, residual=x), wide
        return self.classify(x, *self.weights("classifier", 1000, channels))

    def weights(self, name: str, *shape: int, gain: float = 2) -> tuple[Any, Any]:
        if name not in self._weights:
            spread = (gain / np.prod(shape[1:])) ** 0.5
            matrix = self._random.standard_normal(shape, np.float32) * spread
            bias = self._random.standard_normal(shape[0], np.float32) * 0.05
            self._weights[name] = tuple(self.adopt(x.astype(np.float16)) for x in (matrix, bias))
        return self._weights[name]

    def adopt(self, array: Any) -> Any:
        return array


class LamellaModel(Model):
    def network_for(self, batch: int) -> lamella.Network:
        self._network = lamella.Network()
        x = self._network.add_input("input", (batch, 3, 224, 224), "float16")
        self._network.add_output("logits", self(x))
        return self._network

    def add(self, layer: Any, *inputs: Any) -> Any:
        return self._network.add(layer, *inputs).outputs[0]

    def convolve(self, x, weights, bias, stride, residual=None, relu=True):
        padding = weights.shape[-1] // 2
        layer = layers.Convolution(stride=stride, pre_padding=padding, post_padding=padding)
        y = self.add(layer, x, weights, bias)
        y = y if residual is None else self.add(layers.Elementwise("add"), y, residual)
        return self.add(layers.Activation("relu"), y) if relu else y

    def pool(self, x):
        return self.add(layers.Pooling("max", 3, stride=2, pre_padding=1, post_padding=1), x)

    def classify(self, x, weights, bias):
        x = self.add(layers.Reduce("mean", keep_dims=False), x, [2, 3])
        return self.add(layers.MatMul(), x, weights.T, bias)


class TorchModel(Model):
    def __init__(self, torch: Any, dtype: Any, *, fused: bool = False) -> None:
        super().__init__()
        self._torch, self._dtype, self._fused = torch, dtype, fused

    def adopt(self, array):
        tensor = self._torch.from_numpy(array).to("cuda", self._dtype)
        last = self._torch.channels_last
        return tensor.contiguous(memory_format=last) if tensor.ndim == 4 else tensor

    def convolve(self, x, weights, bias, stride, residual=None, relu=True):
        torch, window = self._torch, ([stride] * 2, [weights.shape[-1] // 2] * 2, [1, 1], 1)
        if self._fused and residual is not None:
            return torch.cudnn_convolution_add_relu(x, weights, residual, 1, bias, *window)
        if self._fused and relu:
            return torch.cudnn_convolution_relu(x, weights, bias, *window)
        y = torch.nn.functional.conv2d(x, weights, bias, *window)
        y = y if residual is None else y.add_(residual)
        return y.relu_() if relu else y

    def pool(self, x):
        return self._torch.nn.functional.max_pool2d(x, 3, 2, 1)

    def classify(self, x, weights, bias):
        return self._torch.nn.functional.linear(x.mean((2, 3)), weights, bias)


def as_graph(torch: Any, model: TorchModel, image: Any) -> Callable[[], Any]:
    x, graph, stream = model.adopt(image), torch.cuda.CUDAGraph(), torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        for _ in range(3):  # cuDNN tries its algorithms during the first of these.
            model(x)
    torch.cuda.synchronize()
    with torch.cuda.graph(graph):
        logits = model(x)

    def run(held: Any = (model, x)) -> Any:
        graph.replay()
        torch.cuda.synchronize()
        return logits

    return run


def seconds_for(run: Callable[[], Any]) -> float:
    times: list[float] = []
    while sum(times) < TURN:
        start = time.perf_counter()
        run()
        times.append(time.perf_counter() - start)
    return median(times)


def measure(torch: Any, batch: int, rounds: int) -> bool:
    """Print one row of the table for each engine, and say whether all were right."""
    image = np.random.default_rng(batch).standard_normal((batch, 3, 224, 224)).astype(np.float16)
    oracle = TorchModel(torch, torch.float32)
    expected = oracle(oracle.adopt(image))
    engine = lamella.compile(LamellaModel().network_for(batch), backends=["cuda"])
    feed = {"input": torch.from_numpy(image).cuda()}
    runs = {
        "Lamella": lambda: engine.run(feed)["logits"],
        "PyTorch": as_graph(torch, TorchModel(torch, torch.float16), image),
        "PyTorch, fused cuDNN": as_graph(
            torch, TorchModel(torch, torch.float16, fused=True), image
        ),
    }
    times: dict[str, list[float]] = {name: [] for name in runs}
    for _ in range(rounds):
        for name, run in runs.items():
            times[name].append(seconds_for(run))
    correct = True
    for name, run in runs.items():
        error = float((torch.from_dlpack(run()) - expected).abs().max() / expected.abs().max())
        ratio = median(a / b for a, b in zip(times["Lamella"], times[name], strict=True))
        low, middle, high = (1000 * pick(times[name]) for pick in (min, median, max))
        figures = f"{middle:.3f} | {low:.3f} to {high:.3f} | {ratio:.2f}x | {error:.1e}"
        print(f"| {batch} | {name} | {figures} |")
        correct &= error <= TOLERANCE
    return correct


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("--batches", type=int, nargs="+", default=[1, 32], metavar="N")
    parser.add_argument("--rounds", type=int, default=7, metavar="N", help="default: 7")
    parser.add_argument("--if-present", action="store_true", help="succeed if there is no GPU")
    options = parser.parse_args()
    if min(options.rounds, *options.batches) < 1:
        parser.error("rounds and batches must be 1 or more")
    try:
        reason = CUDA().unavailable()
        if reason is None:
            import torch

            reason = None if torch.cuda.is_available() else "this PyTorch was built without CUDA"
    except ImportError as error:
        reason = f"{error}; install lamella[bench]"
    if reason:
        print(f"the GPU benchmark did not run: {reason}", file=sys.stderr)
        return 0 if options.if_present else 1

    torch.backends.cudnn.benchmark, torch.backends.cudnn.allow_tf32 = True, False
    versions = f"torch {torch.__version__}, cuDNN {torch.backends.cudnn.version()}"
    print(f"resnet50, fp16, {torch.cuda.get_device_name()}, {versions}\n")
    print("| Batch | Engine | ms | Range of rounds | Lamella's time over it | Error against fp32 |")
    print("|---|---|---|---|---|---|")
    with torch.no_grad():
        correct = [measure(torch, batch, options.rounds) for batch in options.batches]
    return 0 if all(correct) else 1


if __name__ == "__main__":
    sys.exit(main())
