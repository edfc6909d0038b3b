"""OpenCV's back ends and targets, as Lamella's back ends and precisions."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from lamella.backends import Backend, registry
from lamella.dnn import constants
from lamella.dnn.conventions import Vector, number, reported, vector
from lamella.errors import BackendError


class _Route(NamedTuple):
    backend: str
    precision: str = "fp32"
    device: str | None = None


_ROUTES = {
    "OPENCV": {
        "CPU": _Route("cpu"),
        "OPENCL": _Route("opencl"),
        "OPENCL_FP16": _Route("opencl", "fp16"),
        "CPU_FP16": _Route("cpu", "fp16"),
    },
    "INFERENCE_ENGINE": {
        "CPU": _Route("openvino", device="CPU"),
        "OPENCL": _Route("openvino", device="GPU"),
        "OPENCL_FP16": _Route("openvino", "fp16", "GPU"),
        "MYRIAD": _Route("openvino", "fp16", "MYRIAD"),
        "FPGA": _Route("openvino", device="FPGA"),
        "HDDL": _Route("openvino", "fp16", "HDDL"),
        "NPU": _Route("openvino", "fp16", "NPU"),
    },
    "HALIDE": {"CPU": _Route("halide", device="cpu"), "OPENCL": _Route("halide", device="opencl")},
    "CUDA": {"CUDA": _Route("cuda"), "CUDA_FP16": _Route("cuda", "fp16")},
}
_ROUTES["DEFAULT"] = _ROUTES["OPENCV"]

_threads: int | None = None


@dataclass(frozen=True)
class Preferences:
    """What a script has asked for. A pair is judged only when it is used, as it is set in turn."""

    backend: int = constants.DNN_BACKEND_DEFAULT
    target: int = constants.DNN_TARGET_CPU
    schedule: str | None = None
    fusion: bool = True
    winograd: bool = True

    def options(self) -> dict[str, Any]:
        """The arguments for `compile`. What the chosen back end lacks runs on the CPU."""
        route = self._route()
        first = [] if route.backend == "cpu" else [_started(route, self.schedule)]
        return {
            "backends": [*first, "cpu", "reference"],
            "threads": _threads,
            "precision": route.precision,
            "fusion": self.fusion,
            "winograd": self.winograd,
        }

    def _route(self) -> _Route:
        backend, target = _name("BACKEND", self.backend), _name("TARGET", self.target)
        if backend not in _ROUTES:
            raise BackendError(
                f"Lamella has no DNN_BACKEND_{backend}; choose from {_listed('BACKEND', _ROUTES)}"
            )
        if target not in _ROUTES[backend]:
            others = [name for name, routes in _ROUTES.items() if target in routes]
            raise BackendError(
                f"DNN_BACKEND_{backend} does not run on DNN_TARGET_{target}; set the target to one "
                f"of {_listed('TARGET', _ROUTES[backend])}"
                + (f", or the back end to one of {_listed('BACKEND', others)}" if others else "")
            )
        return _ROUTES[backend][target]


@reported
def setNumThreads(nthreads: int) -> None:
    """Limit the nets that have not run yet. Zero means one, and a negative number all cores."""
    global _threads
    _threads = None if number(nthreads, "the number of threads") < 0 else max(int(nthreads), 1)


@reported
def getAvailableTargets(be: int) -> Vector:
    """The targets that this back end can start on, here and now."""
    found = []
    for target, route in _ROUTES.get(_name("BACKEND", be), {}).items():
        try:
            _started(route, None)
        except BackendError:
            continue
        found.append(getattr(constants, f"DNN_TARGET_{target}"))
    return vector(np.array(found, np.int32))


def _started(route: _Route, schedule: str | None) -> Backend:
    settings = {
        "halide": {"target": route.device, "schedule": schedule},
        "openvino": {"device": route.device},
    }
    return registry.start(registry.built_in_class(route.backend)(**settings.get(route.backend, {})))


def _name(kind: str, value: int) -> str:
    prefix = f"DNN_{kind}_"
    names = (name for name, x in vars(constants).items() if name.startswith(prefix) and x == value)
    return next(names, repr(value)).removeprefix(prefix)


def _listed(kind: str, names: Any) -> str:
    return ", ".join(f"DNN_{kind}_{name}" for name in names)
