"""Traced integers against Python's own."""

import math
import operator
import pickle
import random

import numpy as np
import pytest

from lamella import sizes
from lamella.sizes import Replay, Trace, hint, same

# Each operation on traced sizes, and on plain integers.
OPERATIONS = [
    *((f, f) for f in (operator.add, operator.sub, operator.mul, operator.floordiv, operator.mod)),
    (sizes.minimum, min),
    (sizes.maximum, max),
    (lambda a, b: abs(a) - b, lambda a, b: abs(a) - b),
    (lambda a, b: sizes.ceil_divide(a, 4), lambda a, b: -(-a // 4)),
    (lambda a, b: sizes.round_up(a, 3), lambda a, b: a + -a % 3),
    (lambda a, b: sizes.scale(a, 0.3), lambda a, b: math.floor(np.float32(a) * np.float32(0.3))),
    *((f, f) for f in (lambda a, b: a if a < b else -b, lambda a, b: a + 1 if a == b else b)),
    *((f, f) for f in (lambda a, b: a if a >= b else 7, lambda a, b: int(a) + b)),
]


def execute(program, variables, side):
    values = [*variables, -3, 0, 1, 2, 6]
    for operation, a, b in program:
        try:
            values.append(operation[side](values[a], values[b]))
        except ZeroDivisionError:
            values.append(-1)
    return values


def test_a_replay_gives_what_python_would_or_declines():
    generator, served = random.Random(0), 0

    def draw():
        return [generator.randrange(9), generator.randrange(9), generator.randrange(-6, 7)]

    for _ in range(400):
        program = [
            (generator.choice(OPERATIONS), generator.randrange(count), generator.randrange(count))
            for count in range(8, 15)
        ]
        trace, first = Trace(), draw()
        variables = [trace.variable(x, signed=index == 2) for index, x in enumerate(first)]
        traced = execute(program, variables, 0)
        replay = pickle.loads(pickle.dumps(Replay(traced, trace.guards.values())))
        assert replay(first) == list(map(hint, traced)) == execute(program, first, 1)
        for values in (draw() for _ in range(10)):
            if (found := replay(values)) is not None:
                served += 1
                assert found == execute(program, values, 1)
    assert served > 1500


def test_equal_computations_are_one_object_and_need_no_guard():
    trace = Trace()
    a, b = trace.variable(4), trace.variable(6)
    assert same(a + b + a, b + 2 * a) and same(a * b, b * a) and same((2 * a + 1) // 2, a)
    assert same(a - a, 0) and same(sizes.maximum(a, 0), a) and not same(a, 4)
    assert a >= 0 and a + 1 > a
    assert not trace.guards


def test_a_comparison_guards_and_a_minimum_does_not():
    trace = Trace()
    a = trace.variable(4)
    least = sizes.minimum(a, 5)
    assert Replay([least], trace.guards.values())([9]) == [5]
    assert a < 5
    replay = Replay([least], trace.guards.values())
    assert (replay([3]), replay([5])) == ([3], None)
    with pytest.raises(TypeError):
        hash(a)


def test_a_trial_assumes_what_a_rule_requires_and_the_unifier_respells_it():
    trace = Trace(trial=True)
    a, b = trace.variable(4), trace.variable(6)
    area = b * b + 1
    assert sizes.require_equal(a, b)
    assert same(sizes.unifier(trace)(area), a * a + 1)
    replay = Replay([area], trace.guards.values())
    assert (replay([3, 3]), replay([4, 6])) == ([10], None)
