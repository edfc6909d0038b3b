"""What the runtime asks of a back end."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any, NamedTuple, TypeAlias

from lamella.graph import Array, DType, Layer, Network
from lamella.sizes import Size

Progress: TypeAlias = Callable[[str, int, int], None]


class Step(NamedTuple):
    """One call of a kernel: its back end, its algorithm, and the model's layers that it covers."""

    backend: str
    kernel: str
    layers: tuple[str, ...]


class StepTime(NamedTuple):
    step: Step
    seconds: float
    operations: int


class Precision(StrEnum):
    """How a back end may hold and multiply the values that the model declares as float32."""

    FP32 = "fp32"
    BF16 = "bf16"  # Products of bfloat16 operands, summed in float32.
    BF16X3 = "bf16x3"  # Operands as two bfloat16 parts each, of which three products are summed.
    FP16 = "fp16"  # Weights and activations stored as float16, and sums in float32.


class Memory(StrEnum):
    """Where a back end keeps tensors. It decides which step shows a transfer to or from it."""

    HOST = "host"  # In NumPy arrays, as the runtime does. No step is needed.
    SHARED = "shared"  # In buffers of its own over the same memory: an "import" step.
    DEVICE = "device"  # In memory of its own: a "copy" step.


@dataclass(frozen=True, eq=False)
class DeviceTensor:
    """A tensor outside the host's memory. `owner` is the caller's object, which supports DLPack."""

    owner: Any
    shape: tuple[int, ...]
    dtype: DType


@dataclass(frozen=True)
class Settings:
    threads: int
    fusion: bool = True
    winograd: bool = True
    precision: Precision = Precision.FP32
    angle_outputs: tuple[int, ...] = ()  # A subgraph's outputs that feed a sine, and stay float32.
    # Inputs that nothing needs afterwards, each with an output that may take over its memory.
    donated: tuple[tuple[int, int], ...] = ()
    # Notes that a back end keeps from one of an engine's plans to the next: how it packed weights.
    layouts: dict[Any, Any] = field(default_factory=dict, compare=False, repr=False)


class BoundProgram(ABC):
    """A program at one input size. Several threads may run it at once."""

    activation_bytes: int = 0
    # Whether it heeds `stopping` by itself, and each output is a new array that owns its memory.
    is_self_contained = False

    @abstractmethod
    def run(self, inputs: Sequence[Any], times: list[StepTime] | None) -> list[Any]:
        """Compute the outputs. If `times` is a list, time each step and append to it.

        Inputs are NumPy arrays of any layout, which must not be written to. So are the outputs.
        """

    def run_on_device(self, inputs: Sequence[Any], times: list[StepTime] | None) -> list[Any]:
        """Like `run`, for a caller who passed tensors that the back end `takes`.

        Any input may be a DeviceTensor. Outputs should be DeviceTensors that no later run changes.
        """
        raise NotImplementedError


class Program(ABC):
    """A prepared network: immutable, good for many input sizes, and picklable for the cache."""

    kernels_built: int = 0

    @property
    @abstractmethod
    def steps(self) -> Sequence[Step]:
        """What a run does, in order."""

    @abstractmethod
    def bind(self, variables: Sequence[int]) -> BoundProgram:
        """Fix the sizes, given the values of the variables that they were traced from."""


class Backend(ABC):
    """A way of running layers. It is pickled with engines, so it holds only its settings."""

    name: str
    # Whether, as the first back end, it wants a quantised model's GEMMs as integer layers.
    multiplies_integers = False

    @property
    def memory(self) -> Memory:
        return Memory.SHARED

    def unavailable(self) -> str | None:
        """Why the back end cannot start here, or None if it can."""
        return None

    @abstractmethod
    def unsupported(self, layer: Layer) -> str | None:
        """Why the back end cannot run a layer, or None if it can.

        A layer whose shapes are not inferred yet has no descriptions: answer for its type alone.
        """

    @abstractmethod
    def prepare(self, network: Network, settings: Settings, progress: Progress) -> Program:
        """Turn a described network of supported layers into a program. It may edit the network.

        If this raises, the layers go to the next back end in the list.
        """

    def caveat(self, settings: Settings) -> str | None:
        """What a user who asked for these settings must be warned of."""
        return None

    def fingerprint(self) -> str | None:
        """All that shapes programs besides the network and the settings. None forbids caching."""
        return None

    def devices(self) -> Sequence[str]:
        """One line about each device that it could use here, for `lamella devices`."""
        return ()

    def takes(self, device: tuple[int, int]) -> bool:
        """Whether it can read tensors in place on this DLPack device: a type and a number.

        A back end that says so defines `to_host`, and its programs define `run_on_device`.
        """
        return False

    def to_host(self, tensor: DeviceTensor) -> Array:
        """A copy of a tensor that it takes or has made, for layers that run elsewhere."""
        raise NotImplementedError


def model_names(layers: Iterable[Layer]) -> tuple[str, ...]:
    """The names, in the user's model, of the nodes that these layers stand for."""
    return tuple(dict.fromkeys(origin.name for layer in layers for origin in layer.origins))


def count_operations(layer: Layer) -> Size:
    inputs = [source.described for source in layer.sources]
    return layer.operations(inputs, [slot.described for slot in layer.outputs])
