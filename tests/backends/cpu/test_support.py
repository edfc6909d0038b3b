"""What the cpu back end leaves to NumPy: text, maps, random draws and picture decoding."""

import contextlib

import ml_dtypes
import numpy as np
import pytest

import lamella
from lamella import layers
from lamella.backends.cpu.backend import Cpu
from lamella.graph import BuiltIn, ControlFlow, TensorDescription, describe_layer
from lamella.layers.containers import CONTAINERS

TEXT = {"CategoryMap", "Debug", "RegexMatch", "StringConcat", "StringNormalizer", "StringSplit"}
TEXT |= {"MurmurHash", "Tokenizer"}
IN_PYTHON = TEXT | {"MapToVector", "MapValues", "ZipMap", "Multinomial", "Random", "ImageDecoder"}
# Planning replaces these, or refuses the model.
NEVER_RUN = {"Assign", "Variable", "Merge", "Switch", "TreeEnsemble", "StandIn"}

TYPES = [*"?bBhHiIlLefdFD", ml_dtypes.bfloat16, ml_dtypes.float8_e5m2, ml_dtypes.int4]
# Layers that have no formula for these inputs. A tuple is the shape of an input of each type.
SAMPLES = [
    (layers.NonMaxSuppression(), (1, 5, 4), (1, 2, 5), 3, 0.5),
    (layers.BestDetections(), (1, 5, 1, 4), (1, 5, 2)),
    (layers.DetectionPostProcess(3), (1, 5, 4), (1, 5, 2), (5, 4)),
    (layers.ColumnsToImage(stride=10**6), (1, 2, 1), [9], [2]),
    (layers.Cumulative(), (10**5,), 0),
    (layers.TopK(), (9,), [2]),
    (layers.Unique(), (9,)),
    (layers.NonZero(), (9,)),
    (layers.Determinant(), (3, 3)),
    (layers.Fourier(), (9, 2), 0),
    (layers.Resize(mode="linear", antialias=True), (9,), [4]),
    (layers.PoolingIndices(2), (1, 1, 9)),
    (layers.Pooling("max", 2, pre_padding=2), (1, 1, 0)),
    (layers.NGramCount([(1, 2)]), (9,)),
    (layers.BitCast("uint64"), (9,)),
    (layers.Cast(ml_dtypes.float8_e8m0fnu), (9,)),
    (layers.MatMul(), (3, 3), (3, 3)),
    (layers.Scatter(), (9,), [1], (1,)),
]


def test_every_other_kind_of_layer_has_a_kernel():
    declined, cpu = set(), Cpu()
    for kind in (getattr(layers, name) for name in layers.__all__):
        if isinstance(kind, type) and issubclass(kind, BuiltIn) and kind not in CONTAINERS:
            layer = object.__new__(kind)  # Before shapes are inferred, its class alone decides.
            layer._type, layer.inputs, layer.outputs = (
                None,
                [],
                [lamella.Network().add_input("x", None)],
            )
            layer.outputs[0].description = None
            if not issubclass(kind, ControlFlow) and cpu.unsupported(layer):
                declined.add(kind.__name__)
    assert declined - NEVER_RUN == IN_PYTHON


@pytest.mark.parametrize("sample", SAMPLES, ids=lambda sample: sample[0].type)
def test_kernels_take_every_type_that_their_layer_does(sample):
    reasons = {}
    for dtype in map(np.dtype, TYPES):
        network = lamella.Network()
        described = [
            TensorDescription(x, dtype) if type(x) is tuple else TensorDescription.of(np.array(x))
            for x in sample[1:]
        ]
        inputs = (network.add_input(f"x{n}", x.shape, x.dtype) for n, x in enumerate(described))
        layer = network.add(sample[0].clone(), *inputs)
        with contextlib.suppress(lamella.ModelError):
            described += describe_layer(layer, described)
        if len(described) > len(layer.inputs):
            for slot, description in zip((*layer.sources, *layer.outputs), described, strict=True):
                slot.description = description
            reasons[dtype.name] = Cpu().unsupported(layer)
    assert reasons and reasons == dict.fromkeys(reasons)
