"""Conversion between element types."""

import itertools

import numpy as np
import pytest
from onnx import TensorProto, helper

from lamella import InputError, ModelError, layers
from tests.support.layers import check_layer

CODES = [code for name, code in TensorProto.DataType.items() if code and "COMPLEX" not in name]
TYPES = [helper.tensor_dtype_to_np_dtype(code) for code in CODES]


def cast(x, dtype, **settings):
    return check_layer(layers.Cast(dtype, **settings), x)[0]


def test_one_survives_every_pair_of_types():
    for first, second in itertools.product(TYPES, repeat=2):
        assert cast(cast(cast(np.float32([1]), first), second), "float32").tolist() == [1]


def test_eight_bit_floats_saturate_on_request():
    x, dtype = np.float32([1e6, -np.inf]), helper.tensor_dtype_to_np_dtype(TensorProto.FLOAT8E4M3FN)
    assert cast(x, dtype).tolist() == [448, -448]
    assert np.isnan(cast(x, dtype, saturate=False)).all()


def test_strings():
    texts = np.array(["0.1", "-INF", "NaN"], object)
    assert cast(cast(texts, "float32"), object).tolist() == texts.tolist()
    assert cast(np.array([str(2**53 + 1), "-2.9"], object), "int64").tolist() == [2**53 + 1, -2]
    with pytest.raises(InputError, match="'ten' is not a number"):
        cast(np.array("ten", object), "float32")


def test_casts_that_take_their_type_from_the_inputs():
    assert check_layer(layers.CastLike(), [2.5], np.zeros((0, 3), np.int8))[0].dtype == np.int8
    widened = [check_layer(layers.Widen(), np.ones(1, t))[0].dtype for t in ("f2", "f8", "i4")]
    assert widened == [np.float32, np.float64, np.float64]


def test_bit_cast():
    assert check_layer(layers.BitCast("uint32"), np.float32(1))[0] == 0x3F800000
    with pytest.raises(ModelError, match="one width"):
        check_layer(layers.BitCast("uint8"), np.float32(1))
