"""What is measured: each case is a model, and the calls that are made to it in each round."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import TypeVar

import numpy as np

from benchmarks import inputs
from benchmarks.engines import Tensors

MOST_ROUNDS = 40  # Beyond this, the streams would run out of new sizes.
Item = TypeVar("Item")


@dataclass(frozen=True)
class Workload:
    first_calls: Sequence[Tensors]  # They count as compile time.
    round: Callable[[int], Sequence[Tensors]]  # The calls of the round with this number.
    repeats: bool = False  # Whether all calls are the same one.
    carried: Mapping[str, str] = field(default_factory=dict)  # Output -> input of the next call.


@dataclass(frozen=True)
class Case:
    group: str  # The cases of a group share a geometric mean.
    model: str
    workload: Callable[[int], Workload]  # From the number of rounds.
    backends: tuple[str, ...] = ("cpu",)
    tolerance: float = 5e-4  # Relative L2 distance from onnxruntime.
    baseline: str | None = None  # Measure against Lamella on this model, and not against peers.

    @property
    def models(self) -> list[str]:
        return [self.model, self.baseline] if self.baseline else [self.model]


def repeated(make: Callable[..., Tensors], *arguments: object) -> Callable[[int], Workload]:
    def workload(rounds: int) -> Workload:
        calls = [make(*arguments)]
        return Workload(calls, lambda _: calls, repeats=True)

    return workload


def deal(sizes: Sequence[Item], rounds: int, most: int) -> list[list[Item]]:
    """Share out sorted sizes: none is used twice, and every round has small and large ones."""
    random = np.random.default_rng(0)
    strata = np.array_split(np.arange(len(sizes)), min(most, len(sizes) // rounds))
    hands = np.transpose([random.permutation(stratum)[:rounds] for stratum in strata])
    return [[sizes[index] for index in random.permutation(hand)] for hand in hands]


def new_lengths(rounds: int) -> Workload:
    first = 100
    lengths = deal([length for length in range(8, 201) if length != first], rounds, most=24)
    return Workload([inputs.sentences(first)], lambda n: list(map(inputs.sentences, lengths[n])))


def new_image_sizes(rounds: int) -> Workload:
    first, sides = (480, 640), range(192, 769, 32)
    sizes = [(height, width) for height in sides for width in sides if (height, width) != first]
    hands = deal(sorted(sizes, key=np.prod), rounds, most=8)
    return Workload([inputs.page(*first)], lambda n: [inputs.page(*size) for size in hands[n]])


def decoding(rounds: int) -> Workload:
    """One text, which goes on from round to round, so that no cache length comes twice."""
    prompt, count = 16, 24
    return Workload(
        [inputs.tokens(prompt, 0) | inputs.key_value_cache(0), inputs.tokens(1, prompt)],
        lambda n: [inputs.tokens(1, prompt + 1 + n * count + step) for step in range(count)],
        carried={f"present.{slot}": f"past_key_values.{slot}" for slot in inputs.CACHE_SLOTS},
    )


def listening(rounds: int) -> Workload:
    count = 1000
    return Workload(
        [inputs.sound(0) | inputs.silence_state()],
        lambda n: [inputs.sound(1 + n * count + step) for step in range(count)],
        carried={"stateN": "state"},
    )


_IMAGE = repeated(inputs.noise, "input", 1, 3, 224, 224)
_classifier = partial(Case, "CNNs", workload=_IMAGE, tolerance=2e-4)
_model = partial(Case, "transformers and OCR")
_stream = partial(Case, "streams", backends=("cpu", "reference"))

CASES = {
    "resnet18": _classifier("resnet18.onnx"),
    "resnet50": _classifier("resnet50.onnx"),
    "mobilenetv2": _classifier("mobilenetv2.onnx"),
    "minilm": _model("minilm.onnx", repeated(inputs.sentences, 128)),
    "vit_b16": _model("vit_b16.onnx", repeated(inputs.noise, "pixel_values", 1, 3, 224, 224)),
    "ppocr_det": _model("ppocr_det.onnx", repeated(inputs.page, 480, 640)),
    "resnet18_open": Case("open sizes", "resnet18_open.onnx", _IMAGE, baseline="resnet18.onnx"),
    "minilm_stream": _stream("minilm.onnx", new_lengths),
    "ppocr_stream": _stream("ppocr_det.onnx", new_image_sizes),
    "distilgpt2_stream": _stream("distilgpt2_kv.onnx", decoding),
    "silero_stream": _stream("silero_vad.onnx", listening),
    "piper": Case("speech", "piper.onnx", repeated(inputs.phonemes, 40), ("cpu", "reference")),
}
