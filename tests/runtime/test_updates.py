"""State that branches, loops and later plans update in place, against onnxruntime."""

import numpy as np
import onnxruntime
import pytest

import lamella
from lamella.backends.cpu.vm.layout import Field
from tests.support.agreement import assert_same, parse

RANDOM = np.random.default_rng(0)
ROWS = 20000
CONSTANTS = "<int64[1] zero = {0}, float nought = {0}, int64 thrice = {3}>"
IS_POSITIVE = "sum = ReduceSum <keepdims = 0> (x)  flag = Greater(sum, nought)"


def appending(old, new, x="x"):
    return f"{new} = Concat <axis = 2> ({old}, {x})"


def scattering(old, new, x="x"):
    return f"""{new}_rows = Reshape({x}, rows)
        {new} = ScatterND <reduction = "add"> ({old}, at, {new}_rows)"""


def branch(update, old, new, otherwise=None):
    other = (otherwise or (lambda a, b: f"{b} = Identity({a})"))(old, f"{new}_b")
    return f"""{new} = If(flag) <
        then_branch = t () => ({new}_a) {{ {update(old, f"{new}_a")} }},
        else_branch = e () => ({new}_b) {{ {other} }}>"""


def loop(update, old, new, stacked=""):
    return f"""{new} {stacked and ", stack"} = Loop(thrice, "", {old}) <
        body = b (int64 trip, bool on, {new}_in) => (bool still, {new}_out {stacked and ", y0"}) {{
          still = Identity(on)
          {update(f"{new}_in", f"{new}_out")}
          {stacked and f"y0 = {stacked}({new}_out)"} }}>"""


def after_data(update, old, new):
    """The sizes of the update's operands are known only once NonZero has run."""
    return f"""found = NonZero(x)
        count = Shape <start = 1> (found)
        wide = Expand(nought, count)
        bias = ReduceSum <keepdims = 0> (wide)
        late = Add(x, bias)
        {update(old, new, "late")}"""


def twice(update, old, new):
    return update(old, f"{new}_half") + "\n" + update(f"{new}_half", new)


FORMS = {
    "branch": lambda update: branch(update, "past", "present"),
    "both branches": lambda update: branch(update, "past", "present", update),
    "loop": lambda update: loop(update, "past", "present"),
    "branch in loop": lambda update: loop(lambda *x: branch(update, *x), "past", "present"),
    "loop in branch": lambda update: branch(lambda *x: loop(update, *x), "past", "present"),
    "before a branch": lambda update: update("past", "early") + branch(update, "early", "present"),
    "later plan": lambda update: after_data(update, "past", "present"),
}
QUICK = ("branch in loop", "before a branch", "later plan")


def model_of(update, form, reader=None):
    """The last step fails for a wrong `pick`, after the state has been updated."""
    shape = "1, 2, {}, 4" if update is appending else f"{ROWS}, 4"
    axis, rows = (2 if update is appending else 0), ", int64[2] rows = {2, 4}>"
    return parse(f"""
      m (float[1, 2, 1, 4] x, int64[2, 1] at, int64[1] pick, float[{shape.format("P")}] past)
          => (y, float[{shape.format("T")}] present) {CONSTANTS.replace(">", rows)} {{
        {IS_POSITIVE}
        {form}
        {reader or f"y = Gather <axis = {axis}> (present, pick)"}
      }}""")


def follow(model, is_cache, steps=6):
    """Run a session beside onnxruntime, with failures between. Note where its state lies."""
    session, peer = lamella.compile(model).session(), onnxruntime.InferenceSession(model)
    past = RANDOM.standard_normal((1, 2, ROWS // 2, 4) if is_cache else (ROWS, 4), np.float32)
    session.state, places = {"past": past}, []
    for step in range(steps):
        x = RANDOM.random((1, 2, 1, 4), np.float32) * (-1) ** step
        feed = {"x": x, "at": np.array([[step % 3], [7]]), "pick": np.array([-is_cache])}
        y, past = peer.run(None, feed | {"past": past})
        assert_same(session.run(feed)["y"], y, 1e-6)
        places.append(session._values[-1].header[Field.DATA])
        if step > 2:
            with pytest.raises(lamella.InputError, match="index"):
                session.run(feed | {"pick": np.array([10**6])})
            with pytest.raises(lamella.RunTimeoutError):
                session.run(feed, timeout=0)
        assert_same(session.state["past"], past, 1e-6)
    return session, places


@pytest.mark.parametrize("update", [appending, scattering])
@pytest.mark.parametrize(
    "form", [x if x in QUICK else pytest.param(x, marks=pytest.mark.slow) for x in FORMS]
)
def test_state_is_not_copied_and_a_failed_run_is_undone(form, update):
    session, places = follow(model_of(update, FORMS[form](update)), update is appending)
    assert len(set(places)) == 1
    assert session._engine.statistics.activation_bytes < 4 * ROWS  # A quarter of the state.


READERS = {
    "in a branch": branch(
        lambda x, y: f"{y} = Gather <axis = 2> ({x}, pick)",
        "present",
        "y",
        lambda x, y: f"{y} = Gather <axis = 2> ({x}, pick)",
    ),
    "after a branch": branch(lambda x, y: f"{y} = Identity({x})", "pick", "at_last")
    + "y = Gather <axis = 2> (present, at_last)",
    "in a later plan": """found = NonZero(pick)  places = Add(found, pick)
        y = Gather <axis = 2> (present, places)""",
}


@pytest.mark.parametrize("reader", READERS)
def test_a_reader_in_another_program_gets_no_copy(reader):
    model = model_of(appending, appending("past", "present"), READERS[reader])
    session, places = follow(model, True, 4)
    assert len(set(places)) == 1
    assert session._engine.statistics.activation_bytes < 4 * ROWS


def test_scatters_in_a_row_share_the_state():
    session, places = follow(model_of(scattering, twice(scattering, "past", "present")), False)
    assert len(set(places)) == 1
    assert session._engine.statistics.activation_bytes < 4 * ROWS


def test_a_value_that_is_still_needed_is_not_overwritten():
    """A loop stacks each trip's state, and the old state is read after the loop."""
    form = loop(scattering, "past", "looped", "Identity")
    form += "trips = ReduceSum <keepdims = 0> (stack, zero)  present = Sum(trips, looped, past)"
    follow(model_of(scattering, form), False, 4)
    form = loop(scattering, "past", "present", "Identity") + "both = Add(stack, past)"
    follow(model_of(scattering, form, "y = Gather <axis = 1> (both, pick)"), False, 4)


def test_a_timeout_within_a_loop_is_undone():
    model = model_of(scattering, FORMS["loop"](scattering).replace("thrice", "pick"))
    session = lamella.compile(model).session()
    feed = {"x": np.ones((1, 2, 1, 4), "f"), "at": np.array([[0], [7]])}
    session.run(feed | {"pick": np.array([2])})
    with pytest.raises(lamella.RunTimeoutError):
        session.run(feed | {"pick": np.array([10**12])}, timeout=0.01)
    expected = np.zeros((ROWS, 4), "f")
    expected[[0, 7]] = 2
    assert_same(session.state["past"], expected)
