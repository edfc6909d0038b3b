"""Sessions, against onnxruntime with the state passed by hand."""

import os
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import onnxruntime
import pytest

import lamella
from lamella import InputError, layers
from lamella.runtime.compiler import compile_for_sessions
from tests.support.agreement import assert_same, parse
from tests.support.counting import work

ATTEND = """
  keys = Transpose <perm = [0, 1, 3, 2]> ("present.0.key")
  scores = MatMul(x, keys)
  weights = Softmax(scores)
  y = MatMul(weights, "present.0.value")
"""

DECODER = f"""
m (float[B, 2, N, 8] x, float[B, 2, P, 8] "past_key_values.0.key",
    float[B, 2, P, 8] "past_key_values.0.value")
    => (float[B, 2, N, 8] y, float[B, 2, T, 8] "present.0.key",
        float[B, 2, T, 8] "present.0.value") {{
  k = Sin(x)
  v = Tanh(x)
  "present.0.key" = Concat <axis = -2> ("past_key_values.0.key", k)
  "present.0.value" = Concat <axis = 2> ("past_key_values.0.value", v)
  {ATTEND}
}}"""

# As optimum merges a decoder's two forms. Only the first computes the encoder's cache.
MERGED = """
m (float[B, 2, N, 8] x, bool[1] use_cache_branch, float[B, 2, P, 8] "past_key_values.0.decoder.key",
    float[B, 2, E, 8] "past_key_values.0.encoder.key")
    => (float[B, 2, ?, 8] y, float[B, 2, ?, 8] "present.0.decoder.key",
        float[?, 2, ?, 8] "present.0.encoder.key") <float[0, 2, 1, 8] dummy = {}> {
  y, "present.0.decoder.key", "present.0.encoder.key" = If(use_cache_branch) <
    then_branch = t () => (float[?, ?, ?, ?] a, float[?, ?, ?, ?] b, float[?, ?, ?, ?] c) {
      b = Concat <axis = 2> ("past_key_values.0.decoder.key", x)
      a = Concat <axis = 2> (b, "past_key_values.0.encoder.key")
      c = Identity(dummy)
    },
    else_branch = e () => (float[?, ?, ?, ?] a, float[?, ?, ?, ?] b, float[?, ?, ?, ?] c) {
      a = Abs(x)
      b = Identity(x)
      c = Neg(x)
    }>
}"""

RECURRENT = """
m (float[?, 4] x, float[2, ?, 4] state) => (float[?, 4] y, float[2, ?, 4] stateN) {
  sum = Add(state, x)
  stateN = Tanh(sum)
  y = ReduceMax <axes = [0], keepdims = 0> (stateN)
}"""

SCATTERING = """
m (int64[N] at, float[1, N, 4] x, {0}[1, {1}, 4] table) => ({0}[1, 2, 4] y, {0}[1, {1}, 4] next)
    <int64[2] first = {{1, 2}}, int64[1] zero = {{0}}, int64[1] one = {{1}},
     int64[2] ends = {{0, 2}}> {{
  new = CastLike(x, table)
  {2}
  y = Gather <axis = 1> (next, first)
}}"""
SCATTERS = {
    "nd": """rows = Unsqueeze(at, ends)
        zeros = Mul(rows, zero)
        places = Concat <axis = 2> (zeros, rows)
        next = ScatterND <reduction = "add"> (table, places, new)""",
    "elements": """rows = Unsqueeze(at, ends)
        shape = Shape(x)
        places = Expand(rows, shape)
        next = ScatterElements <axis = 1> (table, places, new)""",
    "tensor": """start = Slice(at, zero, one)
        next = TensorScatter(table, new, start)""",
}

KV = {f"present.0.{part}": f"past_key_values.0.{part}" for part in ("key", "value")}
RANDOM = np.random.default_rng(0)
BACKENDS = pytest.mark.parametrize("backend", ["cpu", "reference"])


def floats(*shape):
    return RANDOM.standard_normal(shape, np.float32)


def tokens(count, batch=1):
    return {"x": floats(batch, 2, count, 8)}


class ByHand:
    def __init__(self, model, carry, *shapes):
        self.session, self.carry = onnxruntime.InferenceSession(parse(model)), carry
        self.state = {x: np.zeros(s, "f") for x, s in zip(carry.values(), shapes, strict=True)}

    def check(self, session, feed):
        y, *rest = self.session.run(None, feed | self.state)
        self.state |= {x: new for x, new in zip(self.carry.values(), rest, strict=True) if new.size}
        outputs = session.run(feed)
        assert list(outputs) == ["y"]
        assert_same([outputs["y"], *session.state.values()], [y, *self.state.values()], 1e-5)


def decoder_by_hand(batch=1):
    return ByHand(DECODER, KV, *[(batch, 2, 0, 8)] * 2)


@BACKENDS
def test_a_cache_grows_is_forked_cut_back_and_reset(backend):
    engine = lamella.compile(parse(DECODER), backends=[backend])
    session, oracle = engine.session(), decoder_by_hand(3)
    assert [x.name for x in (*session.inputs, *session.outputs)] == ["x", "y"]
    for count in (5, 1, 1, 40, 1):
        oracle.check(session, tokens(count, 3))
    beam, before = session.fork(), oracle.state.copy()
    session.truncate(6)
    oracle.state = {name: x[:, :, :6] for name, x in before.items()}
    oracle.check(session, tokens(2, 3))
    oracle.state = before
    oracle.check(beam, tokens(1, 3))
    session.reset()
    decoder_by_hand(2).check(session, tokens(1, 2))
    session.state = oracle.state
    oracle.check(session, tokens(1, 3))
    assert len(engine.run(tokens(1, 3) | oracle.state)) == 3


def test_carrying_costs_the_same_at_any_length():
    session, lines = lamella.compile(parse(DECODER)).session(), []
    for prompt in (3, 900):
        for count in (prompt, 1, 1):
            session.run(tokens(count))
        places = [x.header[3] for x in session._values if x]
        lines.append(work(session.run, tokens(1))[0])
        assert places == [x.header[3] for x in session._values if x]
    assert lines[0] == lines[1]
    assert in_place(session) == 2


@BACKENDS
def test_a_merged_decoder_keeps_its_encoders_cache(backend):
    carry = {f"present.0.{x}.key": f"past_key_values.0.{x}.key" for x in ("decoder", "encoder")}
    session = lamella.compile(parse(MERGED), backends=[backend]).session()
    oracle = ByHand(MERGED, carry, *[(2, 2, 0, 8)] * 2)
    for step, count in enumerate((4, 1, 1, 3)):
        oracle.check(session, tokens(count, 2) | {"use_cache_branch": np.array([step > 0])})
    session.truncate(5)
    assert [x.shape[2] for x in session.state.values()] == [5, 4]


@BACKENDS
def test_a_state_of_fixed_size_starts_from_zeros(backend):
    session = lamella.compile(parse(RECURRENT), backends=[backend]).session({"stateN": "state"})
    oracle = ByHand(RECURRENT, {"stateN": "state"}, (2, 3, 4))
    for _ in range(3):
        oracle.check(session, {"x": floats(3, 4)})
    with pytest.raises(InputError, match="cannot be cut back"):
        session.truncate(0)


def in_place(session):
    (program,) = (x.program for x in session._engine._compiled.plans.latest.plan.subgraphs)
    return len(program.in_place)


@pytest.mark.parametrize(
    ("kind", "dtype"), [*((kind, "float") for kind in SCATTERS), ("tensor", "float16")]
)
def test_a_scatter_writes_only_its_rows_and_a_failed_one_is_undone(kind, dtype):
    model = onnx.parser.parse_model(
        f'<ir_version: 10, opset_import: ["": 24]> {SCATTERING.format(dtype, 400, SCATTERS[kind])}'
    ).SerializeToString()
    session = lamella.compile(model).session({"next": "table"})
    oracle, table = onnxruntime.InferenceSession(model), session.state["table"]
    for step in range(20):
        feed = {"at": np.arange(2) + step % 7, "x": floats(1, 2, 4)}
        y, table = oracle.run(None, feed | {"table": table})
        assert_same(list(session.run(feed).values()), [y])
        if step % 3 == 2:
            with pytest.raises(InputError, match="index 400"):
                session.run(feed | {"at": np.array([399, 400])})
            with pytest.raises(lamella.RunTimeoutError):
                session.run(feed, timeout=0)
            session = session.fork() if step == 11 else session
        assert_same(session.state["table"], table)
    assert in_place(session) == 1


def test_a_run_that_fails_loses_nothing():
    session, oracle = lamella.compile(parse(DECODER)).session(), decoder_by_hand()
    oracle.check(session, tokens(3))
    with pytest.raises(InputError):
        session.run(tokens(1, batch=2))
    with pytest.raises(lamella.RunTimeoutError):
        session.run(tokens(2000), timeout=0.001)
    oracle.check(session, tokens(1))


def test_sessions_are_independent_on_any_threads():
    engine = lamella.compile(parse(DECODER), threads=2)

    def converse(feeds):
        session, oracle = engine.session(), decoder_by_hand()
        for feed in feeds:
            oracle.check(session, feed)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(converse, [[tokens(n + 1), *map(tokens, [1] * 20)] for n in range(8)]))


def test_a_second_process_finds_every_plan(tmp_path):
    (path := tmp_path / "decoder.onnx").write_bytes(parse(DECODER))
    for is_warm in (False, True):
        for engine in (lamella.compile(path), compile_for_sessions(path)):
            session, oracle = engine.session(), decoder_by_hand()
            for count in (4, 1, 1):
                oracle.check(session, tokens(count))
            assert (session._engine.statistics.plans == 0) == is_warm


@pytest.mark.parametrize(
    ("act", "message"),
    [
        (lambda engine: engine.session(), "carry="),
        (lambda engine: engine.session({"state": "stateN"}), "'state' is no output"),
        (lambda engine: engine.session(["stateN"]), "give a dict"),
        (lambda engine: engine.session({"y": "state", "stateN": "state"}), "two outputs"),
        (lambda engine: engine.session({"y": "state"}).run({"x": floats(1, 4)}), "rank 3"),
        (lambda engine: setattr(engine.session({"stateN": "state"}), "state", {"x": 1}), "carry"),
    ],
)
def test_mistakes_are_named(act, message):
    with pytest.raises(InputError, match=message):
        act(pickle.loads(pickle.dumps(lamella.compile(parse(RECURRENT)))))


@pytest.mark.parametrize("axis", [0, 2, -1])
def test_each_sample_is_written_at_its_offset(axis, tmp_path):
    network, batch = lamella.Network(), int(axis == 0)

    def shape(length):
        return [length if n == axis % 4 else 3 if n == batch else 9 for n in range(4)]

    declared = {"past": shape("P"), "new": shape("N"), "offsets": [3], "total": [1]}
    inputs = [
        network.add_input(name, sizes, "int64" if len(sizes) == 1 else "float32")
        for name, sizes in declared.items()
    ]
    present = network.add(layers.CacheUpdate(axis), *inputs)
    network.add_output("present", present)
    lamella.save(network, tmp_path / "saved.onnx")
    oracle, past = onnxruntime.InferenceSession(tmp_path / "saved.onnx"), floats(*shape(0))
    engines = [lamella.compile(network, backends=[x]) for x in ("cpu", "reference")]
    session = engines[0].session()
    session.state = {"past": past}
    for count, offsets, total in ((4, [0, 0, 0], 4), (1, [4, 2, 0], 5), (2, [-1, 6, 9], 7)):
        feed = {
            "new": floats(*shape(count)),
            "offsets": np.array(offsets),
            "total": np.array([total]),
        }
        results = [engine.run(feed | {"past": past})["present"] for engine in engines]
        (past,) = oracle.run(None, feed | {"past": past})
        assert session.run(feed) == {}
        assert_same([*results, session.state["past"]], [past] * 3)


@pytest.mark.parametrize("backend", ["opencl", "openvino", "halide"])
@pytest.mark.slow
def test_other_back_ends_carry_state(backend):
    try:
        engine = lamella.compile(parse(DECODER), backends=[backend, "reference"])
    except lamella.BackendError as error:
        pytest.skip(str(error))
    session, oracle = engine.session(), decoder_by_hand()
    for count in (3, 1, 1):
        oracle.check(session, tokens(count))
    session.truncate(2)
    oracle.state = {name: x[:, :, :2] for name, x in oracle.state.items()}
    oracle.check(session, tokens(1))


@BACKENDS
def test_no_array_is_shared_with_the_caller(backend):
    model = """
    m (float[20000] x, float[20000] a, float[20000] b)
        => (float[20000] y, float[20000] old, float[20000] nextA, float[20000] nextB) {
      y = Add(a, b)
      old = Identity(b)
      nextA = Identity(x)
      nextB = Identity(y)
    }"""
    engine = lamella.compile(parse(model), backends=[backend])
    session, state = engine.session({"nextA": "a", "nextB": "b"}), {"a": floats(20000)}
    a, b = state["a"].copy(), np.zeros(20000, "f")
    session.state = state
    for _ in range(3):
        x = floats(20000)
        outputs = session.run({"x": x})
        assert_same(list(outputs.values()), [a + b, b])
        a, b = x.copy(), a + b
        for array in (x, *outputs.values(), *state.values(), *session.state.values()):
            array[:] = np.nan


@pytest.mark.parametrize("is_warm", [False, True])
def test_a_session_needs_no_file(is_warm, tmp_path):
    (path := tmp_path / "model.onnx").write_bytes(parse(RECURRENT.replace("Tanh", "Sin")))
    engine = [lamella.compile(path) for _ in range(1 + is_warm)][-1]
    path.write_bytes(parse(RECURRENT.replace("Tanh", "Cos")))
    for name in ("Sin", "Cos"):
        session = engine.session({"stateN": "state"})
        oracle = ByHand(RECURRENT.replace("Tanh", name), {"stateN": "state"}, (2, 3, 4))
        for _ in range(2):
            oracle.check(session, {"x": floats(3, 4)})
        if path.exists():
            engine = lamella.compile(path)
            path.unlink()


@pytest.mark.skipif(not hasattr(os, "fork"), reason="the system cannot fork")
def test_a_forked_process_goes_on_from_its_own_copy():
    session, oracle = lamella.compile(parse(DECODER), threads=2).session(), decoder_by_hand()
    oracle.check(session, tokens(3))
    feed = tokens(2)
    expected = session.fork().run(feed)["y"]
    if not (child := os.fork()):
        try:
            session.truncate(3)
            os._exit(int(not np.array_equal(session.run(feed)["y"], expected)))
        finally:
            os._exit(2)
    assert os.waitpid(child, 0)[1] == 0
    oracle.check(session, tokens(1))


@pytest.mark.parametrize(
    "update",
    [
        "scaled = Neg(old) new = Concat <axis = 1> (scaled, x)",
        "new = Concat <axis = -2> (x, old)",
        """turned = Transpose <perm = [0, 2, 1]> (old) also = Transpose <perm = [0, 2, 1]> (x)
        both = Concat <axis = 2> (turned, also) new = Transpose <perm = [0, 2, 1]> (both)""",
        """first = Constant <value_ints = [-2]> () last = Constant <value_ints = [99]> ()
        axis = Constant <value_ints = [1]> () kept = Slice(old, first, last, axis)
        new = Concat <axis = 1> (kept, x)""",
    ],
)
def test_state_that_gains_entries_starts_empty(update):
    model = parse(f"""m (float[B, 1, 4] x, float[B, L, 4] old)
        => (float[B, 1, 4] y, float[B, M, 4] new) {{
        {update} y = ReduceLogSumExp <axes = [1]> (new) }}""")
    session, oracle = (
        lamella.compile(model).session({"new": "old"}),
        onnxruntime.InferenceSession(model),
    )
    state = np.zeros((3, 0, 4), np.float32)
    for x in np.random.default_rng(0).standard_normal((4, 3, 1, 4), np.float32):
        y, state = oracle.run(None, {"x": x, "old": state})
        assert_same([session.run({"x": x})["y"], session.state["old"]], [y, state], 1e-5)
