"""Decoder blocks as exporters write them: what a session makes of each, against onnxruntime."""

import numpy as np
import onnx
import onnxruntime
import pytest

import lamella
from lamella.graph import TensorDescription
from lamella.runtime.compiler import compile_for_sessions
from tests.support.agreement import assert_same, parse

HEADS, KEY_HEADS, SIZE = 6, 2, 16
CACHES = [f"past_key_values.0.{name}" for name in ("key", "value")]
RANDOM = np.random.default_rng(0)
TABLE = np.cos(RANDOM.uniform(0, 7, (2, 700, SIZE // 2)))


def block(inputs, body, constants="", dtype="float", size=SIZE):
    caches = ", ".join(f'{dtype}[B, 2, P, {size}] "{name}"' for name in CACHES)
    presents = caches.replace("past_key_values", "present").replace("P", "T")
    body = body.replace("PAST", '"past_key_values.0').replace("NOW", '"present.0')
    outputs = f"{dtype}[B, N, 96] y, {presents}"
    return parse(f"m ({inputs}, {caches}) => ({outputs}) {constants} {{ {body} }}")


def grouped(dtype="float", window=-1, sinks=False):
    """As onnxruntime-genai's builder writes it, which leaves the caches' head size open."""
    inputs = f"{dtype}[B, N, 160] x, int64[B, T] mask, {dtype}[700, 8] cos, {dtype}[700, 8] sin"
    body = f"""
      counts = ReduceSum <keepdims = 0> (mask, one)
      last = Sub(counts, one)
      lengths = Cast <to = 6> (last)
      width = Shape <start = 1> (mask)
      total = Cast <to = 6> (width)
      y, NOW.key", NOW.value" = com.microsoft.GroupQueryAttention
        <num_heads = 6, kv_num_heads = 2, do_rotary = 1, local_window_size = {window}>
        (x, "", "", PAST.key", PAST.value", lengths, total, cos, sin{', "", "", sinks' * sinks})"""
    constants = "<int64[1] one = {1}" + ", float[6] sinks = {0, 1, -2, 3, 5, 9}" * sinks + ">"
    return block(inputs, body, constants, dtype, "D")


def spelled(attention):
    """As optimum exports Llama: `rotate_half`, Concat, `repeat_kv`, and a mask of every pair."""
    rotations = "".join(
        f"""
        {x}_low = Slice({x}, zero, half, last)
        {x}_high = Slice({x}, half, end, last)
        {x}_negated = Neg({x}_high)
        {x}_swapped = Concat <axis = -1> ({x}_negated, {x}_low)
        {x}_cos = Mul({x}, cosines)
        {x}_sin = Mul({x}_swapped, sines)
        {x}_rotated = Add({x}_cos, {x}_sin)"""
        for x in "qk"
    )
    repeats = "".join(
        f"""
        NOW.{x}" = Concat <axis = -2> (PAST.{x}", {new})
        {x}_apart = Unsqueeze(NOW.{x}", two)
        {x}_repeated = Expand({x}_apart, thrice)
        {x}_batch = Shape <end = 1> (NOW.{x}")
        {x}_rest = Shape <start = 2> (NOW.{x}")
        {x}_shape = Concat <axis = 0> ({x}_batch, six, {x}_rest)
        {x}s = Reshape({x}_repeated, {x}_shape)"""
        for x, new in (("key", "k_rotated"), ("value", "v"))
    )
    constants = """<int64[1] zero = {0}, int64[1] two = {2}, int64[1] six = {6},
        int64[1] half = {8}, int64[1] end = {999}, int64[1] last = {-1},
        int64[3] thrice = {3, 1, 1}, int64[3] counts = {6, 2, 2},
        int64[4] by_head = {0, 0, 10, 16}, int64[3] merged = {0, 0, 96}>"""
    inputs = "float[B, N, 160] x, float[B, 1, N, T] bias, float[N, 16] cosines, float[N, 16] sines"
    body = f"""
      split = Reshape(x, by_head)
      heads = Transpose <perm = [0, 2, 1, 3]> (split)
      q, k, v = Split <axis = 1> (heads, counts)
      {rotations} {repeats} {attention}"""
    return block(inputs, body, constants)


PRODUCTS = """
  transposed = Transpose <perm = [0, 1, 3, 2]> (keys)
  scores = MatMul(q_rotated, transposed)
  masked = Add(scores, bias)
  weights = Softmax(masked)
  attended = MatMul(weights, values)
  tokens = Transpose <perm = [0, 2, 1, 3]> (attended)
  y = Reshape(tokens, merged)"""
MULTI_HEAD = (
    "".join(
        f"""
        {x}_tokens = Transpose <perm = [0, 2, 1, 3]> ({x})
        {x}_merged = Reshape({x}_tokens, merged)"""
        for x in ("q_rotated", "keys", "values")
    )
    + """
    y = com.microsoft.MultiHeadAttention <num_heads = 6>
      (q_rotated_merged, keys_merged, values_merged, "", "", bias)"""
)


def inputs_for(session, past, count):
    total = past + count
    causal = np.where(np.tri(count, total, past), 0, np.finfo(np.float32).min)
    every = {
        "x": RANDOM.standard_normal((1, count, (HEADS + 2 * KEY_HEADS) * SIZE)),
        "mask": np.ones((1, total)),
        "bias": causal[None, None],
        **dict(zip(("cos", "sin"), TABLE, strict=True)),
        **dict(zip(("cosines", "sines"), np.tile(TABLE[:, past:total], 2), strict=True)),
    }
    return {spec.name: every[spec.name].astype(spec.dtype) for spec in session.inputs}


def activation_bytes(session, past, count):
    """What a run would need beside its inputs and its outputs."""
    pipeline, plans = session._engine._compiled[:2]
    values = [*inputs_for(session, 0, 1).values()]
    shapes = {"N": count, "T": past + count}
    inputs = [
        TensorDescription(
            tuple(shapes.get(*x) for x in zip(s.shape, y.shape, strict=True)), y.dtype
        )
        for s, y in zip(session.inputs, values, strict=True)
    ]
    inputs += [TensorDescription((past, 1, KEY_HEADS, SIZE), values[0].dtype)] * 2
    return pipeline.bind(plans.find(inputs), inputs).activation_bytes


@pytest.mark.parametrize(
    ("model", "tolerance", "most_steps"),
    [
        (grouped(), 2e-5, 16),
        (grouped(window=40), 2e-5, 18),
        (grouped("float16"), 1e-2, 19),
        (grouped(sinks=True), 2e-5, 16),
        (spelled(PRODUCTS), 2e-5, 7),
        (spelled(MULTI_HEAD), 2e-5, 7),
    ],
    ids=["grouped", "window", "float16", "sinks", "products", "multi-head"],
)
def test_a_block_reads_its_cache_where_it_lies(model, tolerance, most_steps):
    session = compile_for_sessions(model, backends=["cpu"], threads=2).session()
    peer = onnxruntime.InferenceSession(model)
    empty = np.zeros((1, KEY_HEADS, 0, SIZE), session.inputs[0].dtype)
    state, past = dict.fromkeys(CACHES, empty), 0
    for count in (30, 1, 3, 450, 1, 9, 200, 1):
        inputs = inputs_for(session, past, count)
        y, *caches = peer.run(None, inputs | state)
        assert_same(session.run(inputs)["y"], y, tolerance)
        state, past = dict(zip(CACHES, caches, strict=True)), past + count
    for name, cache in session.state.items():
        assert_same(cache, state[name], tolerance)

    (plan,) = session._engine._compiled.plans.plans
    assert len(plan.subgraphs[0].program.in_place) == 2
    assert len(session.steps) <= most_steps
    # A token copies no cache, and a prompt makes no mask of every query and key.
    assert activation_bytes(session, 10**5, 1) < 10**5 * KEY_HEADS * SIZE
    assert activation_bytes(session, 0, 10**4) < 10**8 // 2


@pytest.mark.parametrize(
    "model",
    [grouped(window=40, sinks=True), pytest.param(grouped("float16"), marks=pytest.mark.slow)],
    ids=["float32", "float16"],
)
def test_a_saved_block_runs_the_same_steps(model, tmp_path):
    saved = tmp_path / "saved.onnx"
    for _ in range(2):
        lamella.save(lamella.load(saved if saved.exists() else model), saved)
    first, second = (compile_for_sessions(x, threads=2).session() for x in (model, saved))
    peer, state = onnxruntime.InferenceSession(saved), {}
    for past, count in ((0, 30), (30, 1), (31, 1)):
        inputs, state = inputs_for(first, past, count), first.state
        y = first.run(inputs)["y"]
        np.testing.assert_array_equal(second.run(inputs)["y"], y)
    assert_same(peer.run(["y"], inputs | state)[0], y, 1e-2 if y.itemsize == 2 else 2e-5)
    assert [x.kernel for x in second.steps] == [x.kernel for x in first.steps]
    assert len(second._engine._compiled.plans.latest.plan.subgraphs[0].program.in_place) == 2


@pytest.mark.parametrize("edit", ["operator", "constant", "output", "mark"])
def test_a_saved_attention_that_was_edited_is_read_as_it_is(edit, tmp_path):
    network = lamella.Network()
    x = network.add_input("x", (1, 2, 3, 4))
    network.add_output("y", network.add(lamella.layers.Attention(0.25), x, x, x))
    lamella.save(network, tmp_path / "saved.onnx")
    model, feed = onnx.load(tmp_path / "saved.onnx"), {"x": RANDOM.random((1, 2, 3, 4), np.float32)}
    assert "Attention" in {layer.type for layer in lamella.load(model.SerializeToString())}
    (scaling,) = (node for node in model.graph.node if node.op_type == "Mul")
    if edit == "operator":
        scaling.op_type = "Div"
    elif edit == "constant":
        (scale,) = model.graph.initializer
        scale.raw_data = np.float32(3).tobytes()
    elif edit == "output":
        model.graph.output.add(name=scaling.output[0])
    else:
        model.graph.node[-1].doc_string = model.graph.node[-1].doc_string.replace("0.25", "9")
    content = model.SerializeToString()
    found = lamella.compile(content, backends=["reference"]).run(feed)
    assert_same([*found.values()], onnxruntime.InferenceSession(content).run(None, feed), 1e-5)


def test_keys_and_values_in_one_cache_grow_in_place():
    """As onnxruntime's optimiser writes GPT-2."""
    model = parse("""
      m (float[B, N, 8] x, float[8, 24] w, float[24] b, float[2, B, 2, P, 4] past_0)
          => (float[B, N, 8] y, float[2, B, 2, T, 4] present_0) {
        y, present_0 = com.microsoft.Attention <num_heads = 2, unidirectional = 1>
          (x, w, b, "", past_0)
      }""")
    session, peer = compile_for_sessions(model).session(), onnxruntime.InferenceSession(model)
    past = np.zeros((2, 1, 2, 0, 4), np.float32)
    for count in (12, 1, 2):
        shapes = {"x": (1, count, 8), "w": (8, 24), "b": (24,)}
        inputs = {name: RANDOM.standard_normal(x, np.float32) / 2 for name, x in shapes.items()}
        y, past = peer.run(None, inputs | {"past_0": past})
        assert_same([session.run(inputs)["y"], session.state["past_0"]], [y, past], 2e-5)
    (plan,) = session._engine._compiled.plans.plans
    assert len(plan.subgraphs[0].program.in_place) == 1
    assert [x.kernel.partition(".")[0] for x in session.steps].count("copy") <= 4
