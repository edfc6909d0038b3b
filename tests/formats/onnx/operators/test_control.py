import pickle

import numpy as np
import pytest

import lamella
from lamella import InputError, LamellaError, ModelError, UnsupportedError, layers
from tests.support.agreement import assert_agrees, assert_same, parse, results


def floats(*shape):
    return np.random.default_rng(sum(shape)).standard_normal(shape, np.float32)


NESTED = """
m (bool a, bool b, float[N] x) => (float[?] y) <float[1] k = {3}> {
  twice = Add(x, x)
  y = If(a) <
    then_branch = t () => (float[?] r) {
      inner = Mul(twice, k)
      r = If(b) <
        then_branch = tt () => (float[?] s) { s = Add(inner, x) },
        else_branch = te () => (float[?] s) { s = Concat <axis = 0> (k, inner) }>
    },
    else_branch = e () => (float[?] r) { r = Neg(x) }>
}"""

ON_DATA = """
m (float[N] x) => (float[?] y) <float zero = {0}, float[1] k = {3}> {
  total = ReduceSum <keepdims = 0> (x)
  positive = Greater(total, zero)
  y = If(positive) <
    then_branch = t () => (float[?] r) { r = Mul(x, k) },
    else_branch = e () => (float[?] r) { r = Concat <axis = 0> (x, x) }>
}"""

# The carried tensor grows, though the body declares its first size.
GROWING = """
m (int64 n, bool go, float[1] x) => (float[?] y, int64[?] trips) <int64 last = {3}> {
  y, trips = Loop(n, go, x) <body = b (int64 i, bool c, float[?] v) =>
      (bool more, float[?] w, int64 trip) {
    more = Less(i, last)
    w = Concat <axis = 0> (v, x)
    trip = Identity(i)
  }>
}"""


def test_nested_branches_capture_from_every_level():
    flags = [np.array(False), np.array(True)]
    feeds = [{"a": a, "b": b, "x": floats(n)} for a in flags for b in flags for n in (2, 5)]
    assert_agrees(parse(NESTED), *feeds)


def test_a_branch_that_data_decides():
    assert_agrees(parse(ON_DATA), *({"x": np.full(n, v, "f")} for n in (1, 4) for v in (1, -1)))


def test_outer_constants_are_cloned_and_other_tensors_captured():
    (branch,) = (x for x in lamella.load(parse(ON_DATA)) if isinstance(x, layers.If))
    assert [source.name for source in branch.sources] == ["positive", "x"]
    assert any(isinstance(layer, layers.Constant) for layer in branch.then_body)


def test_loops_stop_at_the_count_or_the_condition():
    cases = [(2, True), (9, True), (0, True), (9, False), (-1, True)]
    feeds = [{"n": np.array(n), "go": np.array(go), "x": floats(1)} for n, go in cases]
    assert_agrees(parse(GROWING), *feeds)
    assert_agrees(parse(GROWING.replace("Loop(n, go,", 'Loop("", go,')), feeds[0])
    assert_agrees(parse(GROWING.replace("Loop(n, go,", 'Loop(n, "",')), *feeds[:2])


def test_what_a_body_declares_is_only_a_hint():
    feed = {"n": np.array(2), "go": np.array(True), "x": np.ones(1, "f")}
    y, _ = results(parse(GROWING.replace("float[?] v", "float[1] v")), feed)
    assert_same(y, np.ones(3, "f"))


def test_an_engine_with_bodies_pickles():
    engine = lamella.compile(parse(GROWING))
    feed = {"n": np.array(2), "go": np.array(True), "x": floats(1)}
    expected = list(engine.run(feed).values())
    assert_same(list(pickle.loads(pickle.dumps(engine)).run(feed).values()), expected)


def stacking(declared, statement, trip="int64 i"):
    return parse(f"""
    m (int64 n, float[N] x) => (float[?, ?] y) <int64[1] axes = {{0}}> {{
      y = Loop(n, "") <body = b ({trip}, bool c) => (bool c, {declared} r) {{ {statement} }}>
    }}""")


@pytest.mark.parametrize(
    ("declared", "statement", "expected"),
    [
        ("float[N]", "r = Neg(x)", np.empty((0, 3), "f")),
        ("int64[1, K]", "r = NonZero(x)", np.empty((0, 1, 0), np.int64)),
    ],
)
def test_a_loop_of_no_trips_has_the_form_of_its_body(declared, statement, expected):
    feed = {"n": np.array(0), "x": floats(3)}
    assert_same(results(stacking(declared, statement), feed), [expected])


def test_a_trip_number_declared_as_a_vector_is_one():
    model = stacking("float[1]", "r = Gather(x, i)", trip="int64[1] i")
    assert_agrees(model, {"n": np.array(2), "x": floats(3)})


def test_stacked_outputs_must_keep_their_shape():
    model = stacking("float[?]", "e = Unsqueeze(i, axes) r = Slice(x, axes, e)")
    with pytest.raises(InputError, match=r"float32\[0\] on trip 0 and float32\[1\] on trip 1"):
        results(model, {"n": np.array(2), "x": floats(3)})


def test_a_body_may_shadow_an_outer_name():
    model = parse("""
    m (int64 n, float[1] x, float[1] k) => (float[1] y) {
      y = Loop(n, "", k) <body = b (int64 i, bool c, float[1] x) => (bool c, float[1] r)
          <float[1] k = {10}> { r = Mul(x, k) }>
    }""")
    feed = {"n": np.array(2), "x": np.array([7], "f"), "k": np.array([2], "f")}
    assert_same(results(model, feed), [np.array([200], "f")])


def scanning(attributes, lengths="", rank=3):
    def sizes(count):
        return ", ".join("?" * count)

    return f"""
    m (float[{sizes(rank - 1)}] s, float[{sizes(rank)}] a, float[{sizes(rank)}] b, float k,
       int64[?] lengths) => (float[{sizes(rank - 1)}] last, float[{sizes(rank)}] all) {{
      last, all = Scan({lengths} s, a, b) <num_scan_inputs = 2, {attributes}
        body = f (state, p, q) => (next, out) {{
          scaled = Mul(state, k)
          next = Add(scaled, p)
          out = Sub(next, q)
        }}>
    }}"""


def scan_feed(state, scanned, lengths=()):
    inputs = {"s": floats(*state), "a": floats(*scanned), "b": floats(*scanned) ** 2}
    return inputs | {"k": np.array(0.5, "f"), "lengths": np.array(lengths, np.int64)}


@pytest.mark.parametrize(
    ("attributes", "shape"),
    [
        ("", (4, 2, 3)),
        ("scan_input_directions = [1, 0], scan_output_directions = [1],", (4, 2, 3)),
        ("scan_input_axes = [1, -2], scan_output_axes = [-1],", (2, 4, 3)),
        ("scan_output_axes = [1], scan_output_directions = [1],", (4, 2, 3)),
    ],
)
def test_scan(attributes, shape):
    assert_agrees(parse(scanning(attributes)), scan_feed((2, 3), shape))


def test_scan_of_nothing():
    feed = scan_feed((2, 3), (0, 2, 3))
    assert_same(results(parse(scanning("")), feed), [feed["s"], np.empty((0, 2, 3), "f")])


@pytest.mark.parametrize("attributes", ["", "scan_input_directions = [1, 1],"])
def test_scanned_inputs_must_be_equally_long(attributes):
    feed = scan_feed((2, 3), (4, 2, 3)) | {"b": floats(5, 2, 3)}
    with pytest.raises(InputError, match=r"Scan.*out of range"):
        results(parse(scanning(attributes)), feed)


@pytest.mark.parametrize("lengths", ['"",', "lengths,"])
@pytest.mark.parametrize("attributes", ["", "directions = [1, 0],"])
def test_scan_with_a_batch_in_opset_8(lengths, attributes):
    model = parse(scanning(attributes, lengths), opset=8)
    assert_agrees(model, scan_feed((2, 3), (2, 4, 3), [4, 2]))


def test_sequence_map_walks_sequences_and_passes_tensors():
    model = parse("""
    m (seq(float[?]) a, seq(float[?]) b, float[1] t, float[1] k) => (seq(float[?]) y) {
      y = SequenceMap(a, t, b) <body = f (float[?] p, float[1] q, float[?] r) => (float[?] s) {
        u = Sum(p, q, r)
        s = Mul(u, k)
      }>
    }""")
    feed = {
        "a": [floats(2), floats(5)],
        "b": [floats(1), floats(5)],
        "t": floats(1),
        "k": floats(1),
    }
    assert_agrees(model, feed)
    assert results(model, feed | {"a": [], "b": []}) == [[]]
    with pytest.raises(InputError, match="equally long"):
        results(model, feed | {"b": [floats(1)]})


def test_blockers_in_bodies_are_all_listed():
    model = parse(ON_DATA.replace("Mul(", "local.First(").replace("Concat <", "local.Second <"))
    with pytest.raises(UnsupportedError, match=r"(?s)(First.*Second|Second.*First)"):
        lamella.compile(model)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (ON_DATA.replace("Mul(x, k)", "Mul(x, missing)"), "missing"),
        (ON_DATA.replace("e () => (float[?] r)", "e () => (r, x)"), "give 1 outputs"),
        (ON_DATA.replace("t ()", "t (float z)"), "take 0 inputs"),
        (ON_DATA.replace("Mul(x, k)", "Mul(x, y)"), "cycle"),
        (GROWING.replace("int64 i, bool c,", "int64 i,"), "take 3 inputs"),
        (scanning("scan_input_axes = [0],"), "2 entries"),
        (scanning("").replace("num_scan_inputs = 2", "num_scan_inputs = 4"), "from 1 to 3"),
    ],
)
def test_misshapen_control_flow(text, message):
    with pytest.raises(ModelError, match=message):
        lamella.load(parse(text))


def test_a_condition_must_be_one_bool():
    with pytest.raises(LamellaError, match="the condition must be one bool"):
        results(parse(ON_DATA.replace("Greater(total,", "Greater(x,")), {"x": floats(3)})
