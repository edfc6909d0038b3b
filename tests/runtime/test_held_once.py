"""Weights are held once: by tied layers, by an engine's plans, and by its sessions."""

import pickle
from dataclasses import replace

import numpy as np
import pytest

import lamella
from lamella import layers
from lamella.backends import cache, memory
from lamella.backends.cpu.backend import Cpu
from lamella.backends.cpu.program import CpuProgram
from lamella.backends.cpu.target import host_target
from lamella.errors import InputError
from lamella.runtime import stored

pytestmark = pytest.mark.filterwarnings("ignore:this processor")
TOKENS, WIDTH = 2101, 128


def noise(seed, *shape):
    return np.random.default_rng(seed).standard_normal(shape, np.float32) / 8


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("LAMELLA_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(stored, "_MOST_TINY", 1 << 30)


@pytest.fixture
def held(monkeypatch):
    """A function for the bytes of the distinct weights that the test's runs have read."""
    programs, load = [], CpuProgram.load
    monkeypatch.setattr(CpuProgram, "load", lambda self: programs.append(self) or load(self))
    return lambda: sum({x.ctypes.data: x.nbytes for y in programs for _, x in y.weights}.values())


def tied(table, form="twice", rows=None, scale=None, head=None):
    network = lamella.Network()
    ids = network.add_input("ids", (rows,), "int64")
    matrix = network.add(lamella.graph.Constant(table.T.copy() if form == "columns" else table))
    found = x = network.add(layers.Gather(int(form == "columns")), matrix, ids)
    weights = table.T.copy() if head is None else head
    if form == "transpose":
        weights = network.add(layers.Transpose(), matrix)
    elif form == "columns":
        found = x = network.add(layers.Transpose(), found)
        weights = matrix
    x = network.add(layers.Activation("tanh"), x)
    if scale:
        x = network.add(layers.Elementwise("multiply"), x, np.float32(scale))
    network.add_output("found", found)
    network.add_output("logits", network.add(layers.MatMul(), x, weights))
    return network


def check(engine, table, *, looked_up=None, scale=1, head=None, tolerance=1e-5):
    ids = np.array([0, -1, 47, 48, 63, 64, TOKENS - 1, 2000])
    outputs = engine.run({"ids": ids})
    wanted = (table if looked_up is None else looked_up)[ids]
    assert outputs["found"].tobytes() == wanted.tobytes()
    logits = np.tanh(wanted, dtype=float) * scale @ (table.T if head is None else head)
    np.testing.assert_allclose(outputs["logits"], logits, atol=tolerance)


def paired():
    return [Cpu(replace(host_target(), separate_adders=True))]


@pytest.mark.parametrize("form", ["twice", "transpose", "columns"])
def test_a_tied_table_is_read_from_the_panels_of_its_head(form, held):
    table = noise(len(form), TOKENS, WIDTH)
    table[47, 3] = -0.0
    engine = lamella.compile(tied(table, form, 8))
    check(engine, table)
    assert table.nbytes <= held() < 1.1 * table.nbytes
    # The network has it once, for later plans, and the program once.
    assert cache.usage()["programs"].size < 2.2 * table.nbytes
    with pytest.raises(InputError, match=str(TOKENS)):
        engine.run({"ids": np.full(8, TOKENS)})  # The last panel has room for it.
    check(pickle.loads(pickle.dumps(engine)), table)


@pytest.mark.skipif(host_target().name != "avx512", reason="paired products need AVX-512")
@pytest.mark.parametrize("is_exact", [True, False])
def test_balanced_panels_serve_only_if_they_give_the_table_back(is_exact, held):
    table = noise(20, TOKENS, WIDTH) * np.exp2(np.arange(WIDTH) % 3, dtype=np.float32)
    if not is_exact:
        table[48] *= np.float32(1e-39)  # Balancing takes denormals for zeros.
    engine = lamella.compile(tied(table), backends=paired(), precision="fp32")
    check(engine, table, tolerance=1e-4)
    if any("paired" in step.kernel for step in engine.steps):  # AMX may be chosen instead.
        assert round(held() / table.nbytes) == 2 - is_exact


def test_no_scale_is_folded_into_a_tied_head(held):
    table = noise(21, TOKENS, WIDTH)
    check(lamella.compile(tied(table, rows=8, scale=0.3)), table, scale=0.3)
    assert held() < 1.1 * table.nbytes


def test_a_head_that_differs_in_one_weight_is_not_tied():
    table = noise(22, TOKENS, WIDTH)
    head = table.T.copy()
    head[5, -1] += 1
    check(lamella.compile(tied(table, rows=8, head=head)), table, head=head)


@pytest.mark.parametrize(("dtype", "precision"), [("float32", "fp16"), ("float16", "fp32")])
def test_a_tied_table_in_fp16(dtype, precision, held):
    table = noise(23, TOKENS, WIDTH).astype(dtype)
    engine = lamella.compile(tied(table, rows=8), precision=precision)
    check(engine, table, looked_up=table.astype(np.float16).astype(dtype), tolerance=5e-3)
    assert held() < 1.1 * 2 * table.size


def test_with_bf16_the_lookup_stays_float32():
    table = noise(24, TOKENS, WIDTH)
    check(lamella.compile(tied(table, rows=8), precision="bf16"), table, tolerance=3e-2)


def test_a_session_reads_its_engines_weights(held):
    weights, network = noise(25, 512, 512), lamella.Network()
    x = network.add_input("x", (1, 512))
    network.add_output("y", network.add(layers.MatMul(), x, weights))
    start = noise(26, 1, 512)
    for _ in range(2):  # The second time, both come from the cache.
        engine = lamella.compile(network.copy())
        session = engine.session(carry={"y": "x"})
        session.state = {"x": engine.run({"x": start})["y"]}
        session.run({})
        np.testing.assert_allclose(session.state["x"], start @ weights @ weights, atol=1e-4)
    assert cache.usage()["programs"].entries == 2
    assert held() == weights.nbytes


@pytest.mark.parametrize("rows", [8, 128])
def test_a_plan_for_few_rows_takes_the_layout_of_an_earlier_one(rows, held):
    weights, network = noise(rows, 512, 1056), lamella.Network()
    flag, xs = network.add_input("flag", (), "bool"), (noise(27, rows, 512), noise(28, 1, 512))
    inputs = [network.add_input(name, x.shape) for name, x in zip("ab", xs, strict=True)]
    bodies = [lamella.Network(), lamella.Network()]
    for number, body in enumerate(bodies):
        x = [body.add_input(name, None) for name in "ab"][number]
        body.add_output("y", body.add(layers.MatMul(), x, weights))
    network.add_output("y", network.add(layers.If(*bodies), flag, *inputs))
    target = replace(host_target(), extensions=())  # AMX has a number format of its own.
    engine = lamella.compile(network, backends=[Cpu(target)])
    for flag, x in zip((True, False), xs, strict=True):
        y = engine.run({"flag": np.array(flag), "a": xs[0], "b": xs[1]})["y"]
        np.testing.assert_allclose(y, x @ weights, atol=1e-4)
    assert held() < 1.1 * weights.nbytes


def test_releasing_keeps_the_values_of_mapped_and_of_other_arrays():
    values, own = np.arange(3 << 20, dtype=np.float32), memory.allocate(4 << 20)
    own.fill(7)
    cache.store("programs", "key", values)
    mapped = cache.load("programs", "key")
    cache.release([mapped[5:], own, values.data])
    assert (mapped == values).all() and (own == 7).all()
