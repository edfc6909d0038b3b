import numpy as np
import pytest

from lamella import InputError
from tests.support.agreement import assert_agrees, assert_same, parse, results
from tests.support.onnx_graph import Graph


def three(g):
    return g.SequenceConstruct(g.input(1, 2), g.input(3, 2), g.input(0, 2))


def rows(g):
    return g.SplitToSequence(g.input(3, 2), keepdims=0)


CASES = {
    "at": lambda g: g.SequenceAt(three(g), g.input(value=np.int32(-2))),
    "length": lambda g: g.SequenceLength(three(g)),
    "append": lambda g: g.SequenceInsert(three(g), g.input(5)),
    "insert": lambda g: g.SequenceInsert(three(g), g.input(5), -1),
    "insert into empty": lambda g: g.SequenceInsert(g.SequenceEmpty(), g.input(5), 0),
    "erase last": lambda g: g.SequenceErase(three(g)),
    "erase": lambda g: g.SequenceErase(three(g), -3),
    "identity": lambda g: g.Identity(three(g)),
    "join": lambda g: g.Relu(g.ConcatFromSequence(three(g), axis=-2)),
    "stack": lambda g: g.ConcatFromSequence(rows(g), axis=-1, new_axis=1),
    "split by one": lambda g: g.SplitToSequence(g.input(3, 2), axis=-1),
    "split evenly": lambda g: g.SplitToSequence(g.input(7, 2), 3),
    "split by lengths": lambda g: g.SplitToSequence(g.input(2, 5), [2, 0, 3], axis=1),
}


@pytest.mark.parametrize("case", CASES)
def test_sequences(case):
    g = Graph()
    assert_agrees(g.model(CASES[case](g)), g.feed)


def test_an_edit_leaves_the_sequence_as_it_was():
    g = Graph()
    items = three(g)
    assert_agrees(g.model(g.SequenceErase(items), g.SequenceLength(items), items), g.feed)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda g: g.SequenceAt(three(g), 3), "position 3 is out of range"),
        (lambda g: g.SequenceInsert(three(g), g.input(1), -4), "position -4 is out of range"),
        (lambda g: g.SequenceErase(g.SequenceEmpty()), "sequence of 0"),
        (lambda g: g.SequenceInsert(three(g), [1]), "cannot hold int64"),
        (lambda g: g.ConcatFromSequence(three(g), axis=1), "cannot be joined"),
        (lambda g: g.ConcatFromSequence(g.SequenceEmpty(), axis=0), "is empty"),
        (lambda g: g.SplitToSequence(g.input(4), [1, 2]), "add up to 4"),
        (lambda g: g.SplitToSequence(g.input(4), 0), "must be positive"),
    ],
)
def test_bad_data(build, message):
    g = Graph()
    with pytest.raises(InputError, match=message):
        results(g.model(build(g)), g.feed)


def test_an_optional_input_with_a_default():
    model = parse("""
    m (optional(float[2]) o, float[2] x) => (float[2] y) {
      given = OptionalHasElement(o)
      y = If(given) <
        then_branch = t () => (float[2] r) { v = OptionalGetElement(o) r = Add(v, x) },
        else_branch = e () => (float[2] r) { r = Neg(x) }>
    }""")
    x = np.array([1, 2], "f")
    assert_agrees(model, {"o": x, "x": x}, {"o": None, "x": x})


def test_an_absent_optional_has_no_value():
    model = parse("m (optional(float[2]) o) => (float[2] y) { y = OptionalGetElement(o) }")
    assert_same(results(model, {"o": np.ones(2, "f")}), [np.ones(2, "f")])
    with pytest.raises(InputError, match="holds nothing"):
        results(model, {"o": None})
