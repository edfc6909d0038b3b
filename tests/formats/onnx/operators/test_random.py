from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import lamella
from tests.support.agreement import assert_same, results
from tests.support.onnx_graph import Graph

COUNT = 20_000
QUARTERS = np.full(COUNT, 0.25)
LOGITS = np.array([[0, -np.inf, 0]]) + 1000


@pytest.mark.parametrize(
    ("build", "dtype", "mean", "deviation"),
    [
        (lambda g: g.RandomNormal(shape=[COUNT], mean=3.0, scale=2.0, seed=1.0), "f4", 3, 2),
        (lambda g: g.RandomNormalLike(g.input(value=QUARTERS), seed=0.5), "f8", 0, 1),
        (lambda g: g.RandomUniform(shape=[COUNT], low=1.0, high=7.0, seed=-1.0), "f4", 4, 3**0.5),
        (lambda g: g.RandomUniformLike(QUARTERS, dtype=10, seed=1e20), "f2", 0.5, 12**-0.5),
        (lambda g: g.Bernoulli(g.input(value=QUARTERS), seed=2.0), "f8", 0.25, 3**0.5 / 4),
        (lambda g: g.Multinomial(g.input(value=LOGITS), sample_size=COUNT, seed=3.0), "i4", 1, 1),
    ],
)
def test_distributions(build, dtype, mean, deviation):
    g = Graph()
    (draws,) = results(g.model(build(g)), g.feed)
    assert (draws.dtype, draws.size) == (dtype, COUNT)
    moments = draws.astype(float).mean(), draws.astype(float).std()
    assert moments == pytest.approx((mean, deviation), abs=0.03 * deviation)


def test_unseeded_draws_are_neither_folded_nor_shared():
    g = Graph()
    engine = lamella.compile(g.model(g.RandomNormal(shape=[8]), g.RandomNormal(shape=[8])))
    assert len({x.tobytes() for _ in range(2) for x in engine.run({}).values()}) == 4


def test_a_seed_gives_the_same_draws_on_every_run_and_thread():
    g = Graph()
    engine = lamella.compile(g.model(g.RandomUniform(shape=[999], seed=7.0)))
    with ThreadPoolExecutor(4) as pool:
        runs = [list(outputs.values()) for outputs in pool.map(engine.run, [{}] * 8)]
    assert_same(runs, [runs[0]] * 8)


def test_multinomial_needs_a_possible_class():
    g = Graph()
    with pytest.raises(lamella.InputError, match="finite"):
        results(g.model(g.Multinomial(g.input(value=[[-np.inf, -np.inf]]))), g.feed)
