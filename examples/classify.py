"""Build ResNet-18 layer by layer from its trained weights, and classify a photo.

    python examples/classify.py [PHOTO]

The first run downloads the weights (47 MB) from huggingface.co.
"""

import json
import statistics
import sys
import timeit
from pathlib import Path
from time import perf_counter

import numpy as np
from huggingface_hub import hf_hub_download
from safetensors.numpy import load_file

import lamella
from lamella import layers
from lamella.images import Preparation, read_image

CAT = Path(__file__).with_name("cat.jpg")


def build_resnet18(weights: dict[str, np.ndarray]) -> lamella.Network:
    """The network as trained. Compiling merges each norm, sum and ReLU into a convolution."""
    network = lamella.Network()

    def convolve(x, name, norm_name, stride=1):
        filters = weights[f"{name}.weight"]
        padding = filters.shape[-1] // 2
        convolution = layers.Convolution(stride=stride, pre_padding=padding, post_padding=padding)
        x = network.add(convolution, x, filters, name=name)  # An array becomes a constant.
        parts = ("weight", "bias", "running_mean", "running_var")
        norm = [weights[f"{norm_name}.{part}"] for part in parts]
        return network.add(layers.BatchNormalization(epsilon=1e-5), x, *norm, name=norm_name)

    def relu(x):
        return network.add(layers.Activation("relu"), x)

    def residual_block(x, name, stride):
        y = relu(convolve(x, f"{name}.conv1", f"{name}.bn1", stride))
        y = convolve(y, f"{name}.conv2", f"{name}.bn2")
        if stride > 1:
            x = convolve(x, f"{name}.downsample.0", f"{name}.downsample.1", stride)
        return relu(network.add(layers.Elementwise("add"), x, y))

    # A size with a name stays open: one engine takes a batch of any length.
    x = network.add_input("image", ("batch", 3, 224, 224), "float32")
    x = relu(convolve(x, "conv1", "bn1", stride=2))
    x = network.add(layers.Pooling("max", window=3, stride=2, pre_padding=1, post_padding=1), x)
    for stage in (1, 2, 3, 4):
        x = residual_block(x, f"layer{stage}.0", stride=1 if stage == 1 else 2)
        x = residual_block(x, f"layer{stage}.1", stride=1)
    x = network.add(layers.Reduce("mean", keep_dims=False), x, [2, 3])
    x = network.add(layers.MatMul(), x, weights["fc.weight"].T, weights["fc.bias"], name="fc")
    network.add_output("probabilities", network.add(layers.Softmax(), x))
    return network


def download(repository: str, file: str) -> Path:
    try:
        return Path(hf_hub_download(repository, file))
    except Exception as error:  # The hub's client passes on whatever its transport raises.
        sys.exit(f"cannot download {file} from huggingface.co/{repository}: {error}")


def main(photo: Path) -> None:
    picture = read_image(photo)
    weights = load_file(download("timm/resnet18.a1_in1k", "model.safetensors"))
    # The same thousand ImageNet classes. The weights' own repository does not name them.
    labels = json.loads(download("microsoft/resnet-50", "config.json").read_bytes())["id2label"]

    began = perf_counter()
    engine = lamella.compile(build_resnet18(weights))
    inputs = {"image": Preparation().apply(picture, engine.inputs[0])}  # As ImageNet models expect.
    probabilities = engine.run(inputs)["probabilities"][0]
    first_result = perf_counter() - began

    print(f"{photo.name}:")
    for index in np.argsort(-probabilities)[:5]:
        print(f"{probabilities[index]:7.1%}  {labels[str(index)]}")
    seconds = statistics.median(timeit.repeat(lambda: engine.run(inputs), number=1, repeat=20))
    print(f"Compiled in {first_result:.1f} s. One run takes {seconds * 1000:.1f} ms.")


if __name__ == "__main__":
    try:
        main(Path(sys.argv[1]) if len(sys.argv) > 1 else CAT)
    except lamella.LamellaError as error:
        sys.exit(f"error: {error}")
