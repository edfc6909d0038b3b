"""GroupQueryAttention's windowed and quantised KV caches in sessions, against onnxruntime."""

from itertools import pairwise

import numpy as np
import onnx
import onnxruntime
import pytest

import lamella
from lamella.backends.cpu.vm.layout import Field
from tests.support.agreement import assert_same

RANDOM = np.random.default_rng(0)
CACHES = ("past_key", "past_value")
WINDOWED = ", local_window_size = 4, sliding_window_cache = 1"


def attention(attributes, cache="float[B, 2, P, 16]", inputs="", extras="", dtype="float"):
    present = cache.replace("P", "T")
    return onnx.parser.parse_model(f"""
      <ir_version: 10, opset_import: ["": 21, "com.microsoft": 1]>
      m ({dtype}[B, N, 128] x, {cache} past_key, {cache} past_value, int32[B] last, int32 total
         {inputs}) => ({dtype}[B, N, 64] y, {present} present_key, {present} present_value) {{
        y, present_key, present_value = com.microsoft.GroupQueryAttention
            <num_heads = 4, kv_num_heads = 2 {attributes}>
            (x, "", "", past_key, past_value, last, total {extras})
      }}""").SerializeToString()


def step(count, *lengths):
    x = RANDOM.standard_normal((len(lengths), count, 128), np.float32)
    return {"x": x, "last": np.int32(lengths) - 1, "total": np.array(max(lengths), np.int32)}


class Peer:
    def __init__(self, model, cache):
        self.session, self.state = onnxruntime.InferenceSession(model), dict.fromkeys(CACHES, cache)

    def check(self, session, feed, tolerance=2e-5):
        y, *caches = self.session.run(None, feed | self.state)
        self.state = dict(zip(CACHES, caches, strict=True))
        assert_same(session.run(feed)["y"], y, tolerance)


@pytest.mark.parametrize("backend", ["cpu", "reference"])
def test_a_windowed_cache_that_starts_empty_remembers(backend):
    session = lamella.compile(attention(WINDOWED), backends=[backend]).session()
    whole = Peer(attention(", local_window_size = 4"), np.zeros((1, 2, 0, 16), "f"))
    for start, end in pairwise([0, 2, 3, 15, 16, 17, 20]):
        whole.check(session, step(end - start, end))
        assert_same([*session.state.values()], [x[:, :, -4:] for x in whole.state.values()])
    with pytest.raises(lamella.InputError, match="drops old entries"):
        session.truncate(2)


@pytest.mark.parametrize(("room", "backend"), [(4, "reference"), (7, "cpu")])
def test_each_sample_of_a_fixed_cache_has_its_own_window(room, backend):
    cache = f"float[B, 2, {room}, 16]"
    model = attention(WINDOWED, cache, ", float[1, 4, N, L] bias", ', "", "", "", bias')
    session = lamella.compile(model, backends=[backend]).session()
    peer = Peer(model, np.zeros((2, 2, room, 16), "f"))
    for end in range(1, 20):
        lengths = (end, max(end - 2, 1)) if end < 14 else (end, end - 4)
        peer.check(session, step(1, *lengths) | {"bias": RANDOM.random((1, 4, 1, end), "f")})
        assert_same(session.state["past_key"][:, :, :1], peer.state["past_key"][:, :, :1])
        assert session.state["past_key"].shape == (2, 2, room, 16)


@pytest.mark.parametrize("is_saved", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_window_slides_without_a_copy(is_saved, tmp_path):
    window, entry = 100, 2 * 16 * 4
    source = model = attention(WINDOWED.replace("4", str(window)))
    if is_saved:
        lamella.save(lamella.load(model), source := tmp_path / "saved.onnx")
    session, peer = lamella.compile(source).session(), Peer(model, np.zeros((1, 2, 100, 16), "f"))
    peer.check(session, step(window, window))
    places = []
    for end in range(window + 1, 3 * window):
        peer.check(session, step(1, end))
        places.append(session._values[1].header[Field.DATA])
    assert sum(b - a != entry for a, b in pairwise(places)) <= 2
    before = session.state
    with pytest.raises(lamella.RunTimeoutError):
        session.run(step(3000, end + 3000), timeout=0.001)
    assert_same([*session.state.values()], [*before.values()], 0)


def test_keys_outside_a_local_window_are_not_read():
    model = attention(", local_window_size = 4")
    past = RANDOM.standard_normal((1, 2, 700, 16), np.float32)
    session, peer = lamella.compile(model).session(), Peer(model, past.copy())
    past[:, :, :-3] = np.nan
    session.state = dict.fromkeys(CACHES, past)
    peer.check(session, step(1, 701))


@pytest.mark.parametrize(
    ("bits", "kind", "backend"),
    [
        (8, "PER_CHANNEL", "cpu"),
        (8, "PER_TENSOR", "reference"),
        (4, "PER_CHANNEL", "reference"),
        pytest.param(4, "PER_TENSOR", "cpu", marks=pytest.mark.slow),
    ],
)
def test_a_quantised_cache(bits, kind, backend):
    attributes = f', k_quant_type = "{kind}", v_quant_type = "{kind}", kv_cache_bit_width = {bits}'
    dtype, shape = "int8" if bits == 8 else "uint8", (1,) if kind == "PER_TENSOR" else (1, 2, 1, 16)
    inputs = f", float[4] sinks, float{list(shape)} keys, float{list(shape)} values"
    extras = ', "", "", "", "", sinks, keys, values'
    model = attention(attributes, f"{dtype}[B, 2, P, {2 * bits}]", inputs, extras)
    given = {x: (1 + RANDOM.random(shape, "f")) / 2 ** (bits - 2) for x in ("keys", "values")}
    given["sinks"] = np.float32([0, 1, 2, -1])
    session = lamella.compile(model, backends=[backend]).session()
    peer = Peer(model, np.zeros((1, 2, 0, 2 * bits), dtype))
    for start, end in pairwise([0, 3, 4, 40, 41]):
        peer.check(session, step(end - start, end) | given)
    assert_same([*session.state.values()], [*peer.state.values()], 0)
    if (bits, backend) == (8, "cpu"):
        session.state = dict.fromkeys(CACHES, np.zeros((1, 2, 10**5, 16), dtype))
        before = session._engine.statistics.activation_bytes
        session.run(step(1, 10**5 + 1) | given)
        assert session._engine.statistics.activation_bytes - before < 10**5 * 16
