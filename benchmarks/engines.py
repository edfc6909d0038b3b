"""Each engine behind one small interface, and set up at its best."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

Tensors = dict[str, np.ndarray]


@dataclass(frozen=True)
class Setup:
    """What an engine is told about a model."""

    engine: str
    model: Path
    threads: int | None = None
    backends: tuple[str, ...] = ("cpu", "reference")
    # Where every call has the same sizes, the peers may specialise on them. Lamella does not.
    shapes: Mapping[str, tuple[int, ...]] = field(default_factory=dict)
    named_sizes: Mapping[str, int] = field(default_factory=dict)


class Lamella:
    def __init__(self, setup: Setup) -> None:
        import lamella

        self.engine = lamella.compile(setup.model, backends=setup.backends, threads=setup.threads)
        self.run = self.engine.run


class OnnxRuntime:
    def __init__(self, setup: Setup) -> None:
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = setup.threads or 0
        options.log_severity_level = 3
        for name, size in setup.named_sizes.items():
            options.add_free_dimension_override_by_name(name, size)
        self.session = onnxruntime.InferenceSession(
            setup.model, options, providers=["CPUExecutionProvider"]
        )
        self.names = [output.name for output in self.session.get_outputs()]

    def run(self, inputs: Tensors) -> Tensors:
        return dict(zip(self.names, self.session.run(self.names, inputs), strict=True))


class OpenVino:
    def __init__(self, setup: Setup) -> None:
        import openvino

        core = openvino.Core()
        model = core.read_model(setup.model)
        if setup.shapes:
            model.reshape({name: list(shape) for name, shape in setup.shapes.items()})
        settings = {
            "PERFORMANCE_HINT": "LATENCY",
            "INFERENCE_PRECISION_HINT": "f32",  # It otherwise picks bf16 where the CPU has it.
            "INFERENCE_NUM_THREADS": setup.threads or 0,
        }
        compiled = core.compile_model(model, "CPU", settings)
        self.names = [output.any_name for output in compiled.outputs]
        self.request = compiled.create_infer_request()

    def run(self, inputs: Tensors) -> Tensors:
        outputs = self.request.infer(inputs, share_inputs=True)
        return dict(zip(self.names, outputs.to_tuple(), strict=True))


# The keys are the names of the engines' modules.
ENGINES: dict[str, Callable[[Setup], Any]] = {
    "lamella": Lamella,
    "onnxruntime": OnnxRuntime,
    "openvino": OpenVino,
}


def named_sizes(model: Path, inputs: Tensors) -> dict[str, int]:
    """The values that these inputs give to the sizes which the model declares by name."""
    import onnx

    sizes = {}
    for declared in onnx.load(model, load_external_data=False).graph.input:
        if declared.name in inputs:
            axes = declared.type.tensor_type.shape.dim
            for axis, size in zip(axes, inputs[declared.name].shape, strict=True):
                if axis.dim_param:
                    sizes[axis.dim_param] = size
    return sizes
