"""Formulas against NumPy, and against Python's integers."""

import itertools
import math

import numpy as np
import pytest

from lamella import InputError, ModelError
from lamella import formula as f
from lamella.formula.evaluate import evaluate
from lamella.formula.expression import Tensor, apply
from lamella.formula.functions import checked, reduce

A = np.array([-100, -2.5, -0.5, 0, 0.5, 1, 3, 100, np.nan], np.float32)
B = np.array([2, -1, 4, 0.5, 0.5, np.nan, -3, 7, 1], np.float32)


def stored(x):
    return Tensor.stored(x, x.shape, x.dtype)


def elementwise(function, *arrays):
    def element(indices):
        return function(*(stored(x)[indices] for x in arrays))

    return evaluate(Tensor(arrays[0].shape, arrays[0].dtype, element))


@pytest.mark.parametrize(
    ("written", "oracle"),
    [
        (lambda a, b: (2 - a) * b + a / 4 - 1 / b, None),
        (lambda a, b: abs(-a) ** b + 2**b + a % b, None),
        (lambda a, b: np.float32(3) * a, None),
        (lambda a, b: ((a < b) | (a >= 3)) ^ (~(b > 0) & (b <= -1)), None),
        (f.minimum, np.minimum),
        (f.maximum, np.maximum),
        (f.equal, np.equal),
        (lambda a, b: f.where(a < 0, b, 2), lambda a, b: np.where(a < 0, b, 2)),
        (lambda a, b: f.clip(a, -1, 2), lambda a, b: np.clip(a, -1, 2)),
        (lambda a, b: f.floor(a) * f.ceil(b), lambda a, b: np.floor(a) * np.ceil(b)),
        (lambda a, b: f.sqrt(a) + f.log(b), lambda a, b: np.sqrt(a) + np.log(b)),
        (lambda a, b: f.tanh(a) * f.exp(b), lambda a, b: np.tanh(a) * np.exp(b)),
        (lambda a, b: f.erf(a), lambda a, b: np.vectorize(math.erf)(a)),
        (lambda a, b: f.sigmoid(a), lambda a, b: (1 + np.tanh(a / 2)) / 2),
        (lambda a, b: f.softplus(a), lambda a, b: np.logaddexp(a, 0)),
    ],
)
def test_floats(written, oracle):
    with np.errstate(all="ignore"):
        expected = (oracle or written)(A.astype(np.float64), B.astype(np.float64))
    actual = elementwise(written, A, B)
    assert actual.dtype == (bool if expected.dtype == bool else np.float32)
    np.testing.assert_allclose(actual, expected, 1e-6, 1e-7)


@pytest.mark.parametrize(
    ("operation", "oracle"),
    [
        ("divide", lambda a, b: int(a / b) if b else 0),
        ("floor_divide", lambda a, b: a // b if b else 0),
        ("modulo", lambda a, b: a % b if b else 0),
        ("remainder", lambda a, b: int(math.fmod(a, b)) if b else 0),
        ("power", lambda a, b: int(a**b) if a or b >= 0 else 0),
    ],
)
def test_integers(operation, oracle):
    pairs = list(itertools.product(range(-7, 8), repeat=2))
    actual = elementwise(lambda a, b: apply(operation, a, b), *np.array(pairs, np.int32).T)
    assert actual.tolist() == list(itertools.starmap(oracle, pairs))


def test_a_cast_truncates():
    assert elementwise(lambda a: f.cast(a, "int32"), A[1:-1]).tolist() == [-2, 0, 0, 0, 1, 3, 100]


def test_reductions_nest_and_may_be_empty():
    a, b = np.arange(6.0).reshape(2, 3), np.arange(12.0).reshape(3, 4) - 5

    def product(row, column):
        return reduce("add", [3], lambda k: stored(a)[row, k[0]] * stored(b)[k[0], column])

    best = Tensor((2,), a.dtype, lambda i: reduce("maximum", [4], lambda j: product(i[0], j[0])))
    assert evaluate(best).tolist() == (a @ b).max(1).tolist()
    empty = Tensor((), a.dtype, lambda _: reduce("maximum", [0], lambda k: stored(a)[0, k[0]]))
    assert evaluate(empty) == -np.inf


def test_an_index_from_data_wraps_or_raises():
    def gather(*indices):
        return elementwise(lambda i: stored(A)[(checked(i, 9),)], np.array(indices))

    assert gather(-9, 6, -2).tolist() == [-100, 3, 100]
    for index in (9, -10):
        with pytest.raises(InputError, match=f"index {index} is out of range"):
            gather(0, index)


@pytest.mark.parametrize(
    ("written", "message"),
    [
        (lambda a, i: max(a, 0), "no truth value"),
        (lambda a, i: a + i, "float32 and int64"),
        (lambda a, i: i * 0.5, "cast them first"),
        (lambda a, i: f.exp(i), "needs float values"),
        (lambda a, i: f.where(a, a, a), "bool condition"),
    ],
)
def test_mistakes_are_explained(written, message):
    with pytest.raises(ModelError, match=message):
        elementwise(written, A, np.arange(9))
