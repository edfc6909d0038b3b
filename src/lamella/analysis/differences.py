"""What a comparison with the reference has found."""

from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from lamella.backends import Step


@dataclass(frozen=True)
class Difference:
    """How far one tensor is from the reference's.

    `error` is the largest difference as a share of the tensor's largest magnitude. It is infinite
    where a shape, a NaN or an infinity differs.
    """

    layer: str
    type: str
    tensor: str
    step: Step | None
    error: float
    absolute_error: float
    tolerance: float

    @property
    def departs(self) -> bool:
        return self.error > self.tolerance

    def to_dict(self) -> dict[str, Any]:
        # JSON has no infinity.
        fields = {k: None if v == np.inf else v for k, v in asdict(self).items()}
        return fields | {"step": self.step and self.step._asdict(), "departs": self.departs}


@dataclass(frozen=True)
class Comparison:
    """`layers` has each step's own error, and `outputs` the errors of the whole run."""

    first: Difference | None
    layers: tuple[Difference, ...]
    outputs: tuple[Difference, ...]

    def to_dict(self) -> dict[str, Any]:
        return {
            "first": self.first and self.first.to_dict(),
            "layers": [difference.to_dict() for difference in self.layers],
            "outputs": [difference.to_dict() for difference in self.outputs],
        }

    def __str__(self) -> str:
        if self.first is None:
            largest = max((x.error for x in self.layers if x.tolerance < np.inf), default=0)
            text = f"no layer departs from the reference; the largest error is {largest:.2g}"
            if any(output.departs for output in self.outputs):
                text += "\nthe outputs differ by more, since the model magnifies rounding"
            return text
        x = self.first
        text = (
            f"layer {x.layer!r} ({x.type}) is the first to depart from the reference: tensor "
            f"{x.tensor!r} has an error of {x.error:.2g} (absolute {x.absolute_error:.2g}), "
            f"where {x.tolerance:.2g} is allowed"
        )
        if x.step is not None:
            text += f"\nit runs in the {x.step.backend} step {x.step.kernel}"
            others = [repr(name) for name in x.step.layers if name != x.layer]
            text += f", fused with {', '.join(others)}" if others else ""
        if all(x.tensor != other.tensor or other.departs for other in self.layers):
            return text
        return f"{text}\nthe fault vanishes when inner tensors are watched, so it may lie earlier"
