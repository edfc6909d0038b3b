"""Kernels whose threads share one long line: every way of cutting it gives the same result."""

import numpy as np
import pytest

import lamella
from lamella import layers
from lamella.backends.cpu.program import CpuProgram
from lamella.backends.cpu.table import Entry
from lamella.graph import evaluate
from lamella.runtime.native.runner import NativeRunner
from tests.backends.cpu.operators.test_detection import scattered


@pytest.fixture
def run_shared(monkeypatch):
    """Run a layer on a small feed and on large ones, at which the `kernel` must use threads."""
    bound, bind = [], CpuProgram.bind
    monkeypatch.setattr(CpuProgram, "bind", lambda *x: bound.append(bind(*x)) or bound[-1])
    monkeypatch.setattr(NativeRunner, "run", lambda *_, **__: None)  # It would bind by itself.

    def threads_of(kernel):
        program = bound[-1].program
        step = [step.kernel.split(".")[0] for step in program.steps].index(kernel)
        return bound[-1].table[program.starts[step] + Entry.THREADS]

    def run(kernel, add, shapes, feeds, exact=True):
        network, results = lamella.Network(), {}
        given = enumerate(zip(shapes, feeds[0], strict=True))
        inputs = [network.add_input(f"x{n}", shape, x.dtype) for n, (shape, x) in given]
        for number, slot in enumerate(add(network, *inputs).outputs):
            network.add_output(f"y{number}", slot)
        for threads in (1, 2, 7):
            engine = lamella.compile(network, backends=["cpu"], threads=threads)
            for number, feed in enumerate(feeds):
                found = list(engine.run({f"x{n}": x for n, x in enumerate(feed)}).values())
                if number not in results:
                    results[number] = evaluate(network, feed) if exact else found
                np.testing.assert_equal(found, results[number])
                assert (threads_of(kernel) > 1) == (threads > 1 and number > 0)
            assert engine.statistics.plans <= 1
        return list(results.values())

    return run


def awkward_lines():
    random = np.random.default_rng(0)
    spread = random.normal(size=20_001).astype("f")
    spread[::9] = random.choice([np.nan, np.inf, -np.inf, 0], len(spread[::9]))
    lines = spread, np.sort(spread)[1:], np.full(9000, np.nan, "f"), spread[:15_000].round()
    return [spread[:50], *lines]


def test_unique(run_shared):
    feeds = [[x] for x in awkward_lines()]
    run_shared("unique_sort", lambda net, x: net.add(layers.Unique(), x), [["n"]], feeds)


def test_unique_rows_as_they_first_occur(run_shared):
    random, layer = np.random.default_rng(0), layers.Unique(0, sort=False)
    feeds = [[random.integers(-9, 9, (count, 3)) << 59] for count in (20, 9001)]
    run_shared("unique_sort", lambda net, x: net.add(layer, x), [["n", 3]], feeds)


def test_top_k_of_a_whole_line(run_shared):
    def add(network, x):
        return network.add(layers.TopK(), x, network.add(layers.Shape(), x))

    run_shared("top_k", add, [["n"]], [[x] for x in awkward_lines()])


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_suppression_of_one_class(run_shared, dtype):
    """Sparse and crowded boxes, some too wide for a strip, and a cap that ends the search."""
    random, feeds = np.random.default_rng(0), []
    for count, field, most, overlap in (
        (40, 99, 40, 0.5),
        (3200, 1000, 9999, 0.3),
        (3201, 500, 9999, 0.0),
        (3202, 3000, 1700, 0.5),
        (3203, 20, 9999, 0.7),
    ):
        boxes, scores = scattered(random, count, field), random.random((1, 1, count)).round(3)
        boxes[0, ::200, 2] += field
        boxes[0, 7::211, 0], boxes[0, 9::211, 2], scores[..., ::97] = np.nan, np.inf, np.nan
        limits = np.array(most), np.float32(overlap), np.float32(0.05)
        feeds.append([boxes.astype(dtype), scores.astype(dtype), *limits])

    def add(network, *inputs):
        return network.add(layers.NonMaxSuppression(), *inputs)

    run_shared("suppression_strips", add, [[1, "n", 4], [1, 1, "n"], [], [], []], feeds)


@pytest.mark.parametrize(("exclusive", "reverse"), [(False, False), (True, True)])
def test_long_sums_never_fall_and_round_less(run_shared, exclusive, reverse):
    random, layer = np.random.default_rng(0), layers.Cumulative("sum", exclusive, reverse)
    feeds = [[random.random((2, length), "f") ** 9] for length in (100, 68_000, 300_123)]
    found = run_shared(
        "cumulative_blocks", lambda net, x: net.add(layer, x, 1), [[2, "n"]], feeds, exact=False
    )
    for (x,), (y,) in zip(feeds, found, strict=True):
        in_order, exact = (layer.forward([z, np.array(1)])[0] for z in (x, np.float64(x)))
        assert np.abs(y - exact).max() <= np.abs(in_order - exact).max()
        assert (np.diff(y[:, ::-1] if reverse else y) >= 0).all()


@pytest.mark.parametrize("reduction", ["none", "add"])
def test_updates_of_one_element_keep_their_order(run_shared, reduction):
    random, layer = np.random.default_rng(0), layers.Scatter(reduction=reduction)
    feeds = [
        [random.random(size, "f"), random.integers(-size, size, count), random.random(count, "f")]
        for size, count in ((5, 9), (1000, 40_001), (3, 20_000))
    ]
    run_shared("scatter", lambda net, *x: net.add(layer, *x), [["n"], ["m"], ["m"]], feeds)
