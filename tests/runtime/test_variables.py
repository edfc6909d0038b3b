"""A file's own state, against LiteRT's interpreter and OpenVINO's infer request, call by call."""

import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import onnxruntime
import openvino as ov
import openvino.opset13 as op
import pytest
from ai_edge_litert.interpreter import Interpreter, OpResolverType
from openvino.op.util import Variable, VariableInfo

import lamella
from lamella import InputError, dnn, layers
from tests.formats.tflite.test_models import lstm
from tests.formats.tflite.test_rare_operators import quantized
from tests.support.agreement import assert_same
from tests.support.tflite_models import Model, litert, made, options, schema

RANDOM = np.random.default_rng(0)


def w(*shape):
    return RANDOM.standard_normal(shape, np.float32) / 2


def litert_calls(content, feeds):
    kernels = OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES
    interpreter = Interpreter(model_content=content, experimental_op_resolver_type=kernels)
    interpreter.allocate_tensors()
    for arrays in feeds:
        for edge, array in zip(interpreter.get_input_details(), arrays, strict=True):
            interpreter.set_tensor(edge["index"], array)
        interpreter.invoke()
        yield [
            np.array(interpreter.get_tensor(y["index"])) for y in interpreter.get_output_details()
        ]


def openvino_calls(path, feeds):
    exact = {"INFERENCE_PRECISION_HINT": "f32", "KV_CACHE_PRECISION": "f32"}
    request = ov.Core().compile_model(path, "CPU", exact).create_infer_request()
    return [list(request.infer(arrays).to_tuple()) for arrays in feeds]


def assert_follows(source, feeds, expected, tolerance=1e-4, steps=0, **options):
    """A session gives each call's outputs, also after a reset, and `run` gives the first's."""
    engine = source if isinstance(source, lamella.Engine) else lamella.compile(source, **options)
    session, expected = engine.session(), list(expected)
    assert [x.name for x in session.inputs] == [x.name for x in engine.inputs]

    def check(runner, count):
        for arrays, wanted in zip(feeds[:count], expected, strict=False):
            found = runner.run({x.name: v for x, v in zip(engine.inputs, arrays, strict=True)})
            if steps:
                assert np.abs(np.int64(list(found.values())) - wanted).max() <= steps
            else:
                assert_same(list(found.values()), wanted, tolerance)

    check(session, len(feeds))
    check(engine, 1)
    session.reset()
    check(session, 2)
    return session


def assert_follows_litert(content, feeds, **options):
    return assert_follows(content, feeds, litert_calls(content, feeds), **options)


@pytest.mark.parametrize(
    ("features", "settings", "shape"),
    [
        ((), {}, (2, 3, 5)),
        ((), {"name": "LSTM", "cellClip": 0.3}, (2, 5)),
        (("peepholes", "projection"), {"timeMajor": True}, (3, 2, 5)),
    ],
)
def test_lstm(features, settings, shape):
    content = lstm(w, shape, *features, **settings)
    assert_follows_litert(content, [[w(*shape)] for _ in range(4)], backends=["reference"])


@pytest.mark.parametrize("steps", [1, 3])
def test_the_cell_reaches_its_clip_over_several_calls(steps):
    content = lstm(lambda *shape: abs(w(*shape)), (1, steps, 5), cellClip=10.0)
    signs = [1] * (24 // steps) + [-0.02] * (24 // steps)
    session = assert_follows_litert(content, [[np.full((1, steps, 5), 9 * x, "f")] for x in signs])
    for _ in range(24):
        session.run({"t0": np.full((1, steps, 5), 9, "f")})
    assert max(x.max() for x in session.state.values()) == 10


def test_integer_lstm():
    model, scales = Model(), (1 / 64, 1 / 128)
    inputs, biases = [model.input((2, 3, 5), "int8", scales[0], 3)], []
    for _ in range(4):
        weights, scale = quantized(model, w(4, 5), np.int8)
        inputs.append(weights)
        unit = scale * scales[0]
        biases.append(model.constant((w(4) / unit).astype(np.int32), scale=unit))
    inputs += [*(quantized(model, w(4, 4), np.int8)[0] for _ in range(4)), -1, -1, -1, *biases]
    inputs += [-1, -1, model.tensor((2, 4), "int8", scales[1], -2, isVariable=True)]
    inputs += [model.tensor((2, 4), "int16", 2**-12, isVariable=True), -1, -1, -1, -1]
    y = model.tensor((2, 3, 4), "int8", scales[1], -2)
    settings = options("UnidirectionalSequenceLSTM", fusedActivationFunction=4)
    model.add("UNIDIRECTIONAL_SEQUENCE_LSTM", inputs, y, settings)
    inner = [model.tensor((), "int16", 2**-12) for _ in range(4)]
    model.graph.operators[0].intermediates = [*inner, model.tensor((), "int8", scales[1], -2)]
    feeds = [[(w(2, 3, 5) * 80).astype(np.int8)] for _ in range(8)]
    assert_follows_litert(model.finish(y), feeds, steps=2, backends=["reference"])


def rnn():
    model = Model()
    state = model.tensor((2, 4), isVariable=True)
    inputs = [model.input((2, 5)), w(4, 5), w(4, 4), w(4), state]
    y = model.add("RNN", inputs, model.tensor((2, 4)), options("RNN", fusedActivationFunction=4))
    y = model.add(
        "FULLY_CONNECTED", [y, w(3, 4), -1], model.tensor((2, 3)), options("FullyConnected")
    )
    return model.finish(y)


@pytest.mark.parametrize("integers", [False, True])
def test_svdf(integers):
    model, settings = Model(), options("SVDF", rank=2, fusedActivationFunction=1)
    if integers:
        weights = [quantized(model, w(12, 7), np.int8)[0], quantized(model, w(12, 5), np.int16)[0]]
        state = model.tensor((3, 60), "int16", 1 / 512, isVariable=True)
        x, y = model.input((3, 7), "int8", 1 / 32, -5), model.tensor((3, 6), "int8", 1 / 32, 3)
    else:
        weights, state = [w(12, 7), w(12, 5)], model.tensor((3, 60), isVariable=True)
        x, y = model.input((3, 7)), model.tensor((3, 6))
    content = model.finish(model.add("SVDF", [x, *weights, -1, state], y, settings))
    feeds = [[(w(3, 7) * 60).astype(np.int8) if integers else w(3, 7)] for _ in range(7)]
    assert_follows_litert(content, feeds, steps=int(integers))


def handle(model, name):
    settings = options("VarHandle", sharedName=name, container="")
    return model.add("VAR_HANDLE", [], model.tensor((), "resource"), settings)


def read(model, variable, *form):
    return model.add("READ_VARIABLE", [variable], model.tensor(*form))


def initialise(model, **values):
    once = Model(model)
    for name, value in values.items():
        once.add("ASSIGN_VARIABLE", [handle(once, name), value], [])
    model.add("CALL_ONCE", [], [], options("CallOnce", initSubgraphIndex=once.index))


def increase(model, variable, x, *form):
    total = model.add("ADD", [read(model, variable, *form), x], model.tensor(*form), options("Add"))
    model.add("ASSIGN_VARIABLE", [variable, total], [])
    return total


def with_control_flow():
    """A branch adds to one variable, and a loop to another while a third counts its trips."""
    model = Model()
    x, flag = model.input((3,)), model.input((1,), "bool")
    initialise(model, a=w(3), b=w(3), step=w(3), trips=np.int32(0))
    then, otherwise, test, body = (Model(model) for _ in range(4))
    given = [(side.input((), "resource"), side.input((3,))) for side in (then, otherwise)]
    then.graph.outputs = [increase(then, *given[0], (3,))]
    otherwise.graph.outputs = [read(otherwise, handle(otherwise, "b"), (3,))]
    settings = options("If", thenSubgraphIndex=then.index, elseSubgraphIndex=otherwise.index)
    y = model.add("IF", [flag, handle(model, "a"), x], model.tensor((3,)), settings)

    counter = (), "int32"
    end = model.add(
        "ADD",
        [read(model, handle(model, "trips"), *counter), np.int32(2)],
        model.tensor(*counter),
        options("Add"),
    )
    less = [read(test, handle(test, "trips"), *counter), test.input(*counter)]
    test.graph.outputs = [test.add("LESS", less, test.tensor((), "bool"))]
    body.graph.outputs = [body.input(*counter)]
    increase(body, handle(body, "b"), read(body, handle(body, "step"), (3,)), (3,))
    increase(body, handle(body, "trips"), np.int32(1), *counter)
    settings = options("While", condSubgraphIndex=test.index, bodySubgraphIndex=body.index)
    last = model.add("WHILE", [end], model.tensor(*counter), settings)
    return model.finish(y, last, *(read(model, handle(model, name), (3,)) for name in "ab"))


def control_feeds():
    return [[w(3), np.array([flag])] for flag in (True, False, True, True, False)]


@pytest.mark.parametrize("backend", ["cpu", "reference"])
def test_resource_variables_in_branches_and_loops(backend):
    session = assert_follows_litert(with_control_flow(), control_feeds(), backends=[backend])
    assert sorted(session.state) == ["a", "b", "trips"]
    assert session.state["trips"] == 4


@pytest.mark.parametrize("form", [("float32",), ("int8", 0.1, 3)])
def test_an_update_of_a_slice_writes_only_that(form):
    model, rows = Model(), 5000
    x, start = model.input((1, 4), *form), model.input((2,), "int32")
    once, cache = Model(model), handle(model, "cache")
    zeros = once.constant(np.zeros((rows, 4), form[0]), scale=(*form, None)[1], zero=3)
    once.add("ASSIGN_VARIABLE", [handle(once, "cache"), zeros], [])
    model.add("CALL_ONCE", [], [], options("CallOnce", initSubgraphIndex=once.index))
    inputs = [read(model, cache, (rows, 4), *form), x, start]
    new = model.add("DYNAMIC_UPDATE_SLICE", inputs, model.tensor((rows, 4), *form))
    model.add("ASSIGN_VARIABLE", [cache, new], [])
    y = model.add("SLICE", [new, np.int32([0, 0]), np.int32([3, 4])], model.tensor((3, 4), *form))
    feeds = [[(w(1, 4) * 20).astype(form[0]), np.int32([row, 0])] for row in (2, 0, 9999, 2)]
    session = assert_follows_litert(model.finish(y), feeds)
    (program,) = (x.program for x in session._engine._compiled.plans.latest.plan.subgraphs)
    assert len(program.in_place) == 1


def test_an_update_of_a_slice_in_a_branch_writes_only_that():
    model, shape = Model(), (5000, 4)
    inputs = [model.input((1,), "bool"), model.input((1, 4)), model.input((2,), "int32")]
    initialise(model, cache=w(*shape))
    then, otherwise = Model(model), Model(model)
    given = [[side.input((1, 4)), side.input((2,), "int32")] for side in (then, otherwise)]
    then.graph.outputs, otherwise.graph.outputs = (x[:1] for x in given)
    old = read(then, cache := handle(then, "cache"), shape)
    new = then.add("DYNAMIC_UPDATE_SLICE", [old, *given[0]], then.tensor(shape))
    then.add("ASSIGN_VARIABLE", [cache, new], [])
    settings = options("If", thenSubgraphIndex=then.index, elseSubgraphIndex=otherwise.index)
    x = model.add("IF", inputs, model.tensor((1, 4)), settings)
    corner = [read(model, handle(model, "cache"), shape), np.int32([0, 0]), np.int32([3, 4])]
    content = model.finish(x, model.add("SLICE", corner, model.tensor((3, 4))))
    feeds = [[np.array([row != 1]), w(1, 4), np.int32([row, 0])] for row in (2, 1, 0, 2)]
    session = assert_follows_litert(content, feeds)
    place = session._values[-1].header[3]
    session.run({spec.name: x for spec, x in zip(session.inputs, feeds[0], strict=True)})
    assert session._values[-1].header[3] == place


def signature(key, part):
    inputs, outputs = (
        [made(schema.TensorMapT, name=x, tensorIndex=n) for x, n in zip(names, edges, strict=False)]
        for names, edges in ((("x", "kv"), part.graph.inputs), (("y", "kv"), part.graph.outputs))
    )
    fields = {"inputs": inputs, "outputs": outputs, "subgraphIndex": part.index}
    return made(schema.SignatureDefT, signatureKey=key, **fields)


@pytest.mark.parametrize("key", [None, "step"])
def test_carry_takes_a_signatures_names(key):
    model = Model()
    total = model.add("ADD", [model.input((3,)), model.input((3,))], model.tensor((3,)))
    model.graph.outputs = [model.add("NEG", [total], model.tensor((3,))), total]
    model.root.signatureDefs = [signature("step", model)]
    engine, x = lamella.compile(model.finish(*model.graph.outputs), signature=key), w(3)
    session = engine.session({"kv": "kv"})
    assert_same([session.run({"x": x})["y"] for _ in range(2)], [-x, -2 * x])


@pytest.mark.parametrize("nesting", ["IF", "WHILE", "WHILE IF", "IF WHILE", "WHILE WHILE"])
def test_variable_tensors_in_subgraphs(nesting):
    def build(model, x, kinds):
        y, counter = model.tensor((2, 4)), ((), "int32")
        if not kinds:
            inputs = [x, w(4, 4), w(4, 4), w(4), model.tensor((2, 4), isVariable=True)]
            return model.add("RNN", inputs, y, options("RNN", fusedActivationFunction=4))
        first, second = Model(model), Model(model)
        if kinds[0] == "IF":
            for side in (first, second):
                side.graph.outputs = [build(side, side.input((2, 4)), kinds[1:])]
            settings = options("If", thenSubgraphIndex=first.index, elseSubgraphIndex=second.index)
            return model.add("IF", [np.array([True]), x], y, settings)
        less, _ = [first.input(*counter), np.int32(3)], first.input((2, 4))
        first.graph.outputs = [first.add("LESS", less, first.tensor((), "bool"))]
        trip = second.add("ADD", [second.input(*counter), np.int32(1)], second.tensor(*counter))
        second.graph.outputs = [trip, build(second, second.input((2, 4)), kinds[1:])]
        settings = options("While", condSubgraphIndex=first.index, bodySubgraphIndex=second.index)
        return model.add("WHILE", [np.int32(0), x], [model.tensor(*counter), y], settings)[1]

    model = Model()
    x = build(model, model.input((2, 4)), [])
    content = model.finish(build(model, x, nesting.split()))
    session = assert_follows_litert(content, [[w(2, 4)] for _ in range(3)], backends=["reference"])
    assert len(session.state) == 1


def test_signatures_share_variables_by_name():
    model = Model()
    initialise(model, total=w(3))
    model.graph.outputs = [increase(model, handle(model, "total"), model.input((3,)), (3,))]
    other = Model(model)
    other.add("CALL_ONCE", [], [], options("CallOnce", initSubgraphIndex=1))
    other.graph.outputs = [read(other, handle(other, "total"), (3,))]

    model.root.signatureDefs = [signature("add", model), signature("get", other)]
    content = model.finish(*model.graph.outputs)
    add, get = (lamella.compile(content, signature=key).session() for key in ("add", "get"))
    totals = [add.run({"x": w(3)})["y"] for _ in range(2)]
    get.state = add.state
    assert_same([get.run({})["y"] for _ in range(2)], [totals[1]] * 2)


def test_a_recurrent_state_takes_the_batch_that_shapes_gives():
    content, feeds = rnn(), [[w(2, 5)] for _ in range(3)]
    assert [x.shape for x in lamella.compile(content).session().state.values()] == [(2, 4)]
    doubled = [
        [np.tile(x, (2, 1)) for x in call] for call in (*feeds, *litert_calls(content, feeds))
    ]
    assert_follows(content, doubled[:3], doubled[3:], shapes={"t1": (4, 5)})


@pytest.mark.parametrize(
    "make",
    [
        lambda: (rnn(), [[w(2, 5)] for _ in range(3)]),
        lambda: (with_control_flow(), control_feeds()),
    ],
)
def test_state_survives(make, tmp_path):
    (content, feeds), saved = make(), tmp_path / "saved.onnx"
    network, expected = lamella.load(content), list(litert_calls(content, feeds))
    for _ in range(2):
        lamella.save(lamella.load(saved) if saved.exists() else network, saved)
    onnx.checker.check_model(saved, full_check=True)
    first = {edge.name: x for edge, x in zip(network.inputs, feeds[0], strict=True)}
    assert_same(onnxruntime.InferenceSession(saved).run(None, first), expected[0], 1e-5)
    engine = pickle.loads(pickle.dumps(lamella.compile(content, backends=["reference"])))
    for source in (
        saved,
        engine,
        network.copy(),
        network.cut(),
        pickle.loads(pickle.dumps(network)),
    ):
        assert_follows(source, feeds, expected, backends=["reference"])
    last = [call[-1:] for call in expected]
    assert_follows(network, feeds, last, backends=["reference"], outputs=[network.outputs[-1].name])
    assert "state of its own" in " ".join(lamella.inspect(network, backends=["reference"]).notes)


@pytest.mark.parametrize("backend", ["cpu", "reference"])
def test_in_a_loop_over_samples_each_is_a_stream(backend):
    model = Model()
    initialise(model, total=w(1, 3), step=w(1, 3))
    x = model.add("RESHAPE", [model.input((1, 3)), np.int32([1, 3])], model.tensor((1, 3)))
    x = model.add("MUL", [x, read(model, handle(model, "step"), (1, 3))], model.tensor((1, 3)))
    inputs = [x, w(3, 3), w(3, 3), w(3), model.tensor((1, 3), isVariable=True)]
    x = model.add("RNN", inputs, model.tensor((1, 3)), options("RNN", fusedActivationFunction=4))
    content, calls = model.finish(increase(model, handle(model, "total"), x, (1, 3))), w(4, 2, 3)
    streams = [litert_calls(content, [[x[None]] for x in calls[:, n]]) for n in range(2)]
    expected = [[np.concatenate([*a, *b])] for a, b in zip(*streams, strict=True)]
    settings = {"shapes": {"t0": (2, 3)}, "backends": [backend]}
    session = assert_follows(content, [[x] for x in calls], expected, **settings)
    assert [x.shape for x in session.state.values()] == [(2, 1, 3)] * 2


def test_an_unrolled_lstm_takes_another_number_of_steps():
    content, x = lstm(w, (4, 2, 5), cellClip=10.0, timeMajor=True), w(6, 2, 5)
    for steps in (2, 6):
        engine = lamella.compile(content, shapes={"t0": (steps, 2, 5)})
        assert_same(
            list(engine.run({"t0": x[:steps]}).values()), litert(content, [x[:steps]]), 1e-5
        )


def test_a_damaged_mark_is_refused(tmp_path):
    lamella.save(lamella.load(rnn()), tmp_path / "saved.onnx")
    content = (tmp_path / "saved.onnx").read_bytes().replace(b"[null, 4]", b"[null,-4]")
    with pytest.raises(lamella.ModelError, match="declares a variable"):
        lamella.load(content)


def test_state_survives_quantisation():
    content, feeds = rnn(), [[w(2, 5)] for _ in range(8)]
    network = lamella.quantize(content, [{"t1": x} for (x,) in feeds])
    assert_follows(network, feeds, litert_calls(content, feeds), 0.03)


def variable(name, shape):
    info = VariableInfo()
    info.variable_id, info.data_shape, info.data_type = name, ov.PartialShape(shape), ov.Type.f32
    return Variable(info)


def saved_ir(folder, y, assigns, inputs):
    ov.save_model(ov.Model([op.result(y)], assigns, inputs), folder / "model.xml", False)
    return folder / "model.xml"


def accumulator(folder, initial="constant"):
    x, total, delayed = (
        op.parameter([1, 4], np.float32, name="x"),
        *(variable(name, [1, 4]) for name in ("to,tal", "7")),
    )
    first = {"constant": [op.constant(w(1, 4))], "computed": [op.sin(x)], "none": []}[initial]
    old, older = op.read_value(*first, total), op.read_value(delayed)
    new = op.tanh(op.add(op.matmul(old, w(4, 4), False, False), x))
    assigns = [op.assign(new, total), op.assign(op.negative(old), delayed)]
    return saved_ir(folder, op.add(new, older), assigns, [x])


@pytest.mark.parametrize("initial", ["constant", "computed", "none"])
def test_read_value_and_assign(initial, tmp_path):
    path, feeds = accumulator(tmp_path, initial), [[w(1, 4)] for _ in range(4)]
    for _ in range(2):  # The second time, it is all in the cache.
        session = assert_follows(path, feeds, openvino_calls(path, feeds))
    assert session._engine.statistics.plans == 0
    assert sorted(session.state) == ["7", "to,tal"]


def in_bodies(folder, nesting, initial):
    """A running total in the innermost bodies. A loop has `n` trips, and a branch tests `n > 1`."""

    def parameters():
        return [op.parameter([1, 4], np.float32), op.parameter([], np.int64)]

    def body(kinds, name):
        """Its inputs, its result and its Assigns."""
        x, n = inputs = parameters()
        if not kinds:
            first = {"constant": [op.constant(w(1, 4))], "computed": [op.sin(x)], "none": []}
            total = variable(name, [1, 4])
            new = op.add(op.read_value(*first[initial], total), x)
            return inputs, op.result(new), [op.assign(op.tanh(new), total)]
        if kinds[0] == "If":
            sides = [body(kinds[1:], f"{name}/{side}") for side in ("then", "else")]
            node = op.if_op(op.greater(n, np.int64(1)).output(0))
            node.set_then_body(ov.Model([sides[0][1]], sides[0][2], sides[0][0]))
            node.set_else_body(ov.Model([sides[1][1]], sides[1][2], sides[1][0]))
            for outer, *inner in zip(inputs, sides[0][0], sides[1][0], strict=True):
                node.set_input(outer.output(0), *inner)
            return inputs, op.result(node.set_output(sides[0][1], sides[1][1])), []
        (inner, result, assigns), true = body(kinds[1:], name), op.constant(np.array([True]))
        node = op.loop(n, op.constant(np.array([True])))
        node.set_function(ov.Model([op.result(true), result], assigns, inner[: len(kinds)]))
        node.set_special_body_ports([-1, 0])
        node.set_merged_input(inner[0], x.output(0), result.output(0))
        if kinds[1:]:  # OpenVINO fails on a body with a ReadValue and an input that is not read.
            node.set_invariant_input(inner[1], n.output(0))
        y = node.get_concatenated_slices(result.output(0), 0, 1, 1, -1, 0)
        node.validate_and_infer_types()
        return inputs, op.result(op.reduce_sum(y, [0], keep_dims=True)), []

    inputs, result, _ = body(nesting.split(), "total")
    ov.save_model(ov.Model([result], inputs), folder / "model.xml", False)
    return folder / "model.xml"


@pytest.mark.parametrize("initial", ["constant", "computed", "none"])
@pytest.mark.parametrize("nesting", ["If", "Loop", "If Loop", "Loop If"])
def test_read_value_and_assign_in_bodies(nesting, initial, tmp_path):
    path = in_bodies(tmp_path, nesting, initial)
    feeds = [[w(1, 4), np.array(n)] for n in (3, 1, 2, 1, 3)]
    expected = openvino_calls(path, feeds)
    lamella.save(lamella.load(path), tmp_path / "saved.onnx")
    assert_follows(tmp_path / "saved.onnx", feeds, expected, backends=["reference"])
    is_native = (nesting, initial) == ("Loop If", "computed")
    assert_follows(path, feeds, expected, backends=["cpu" if is_native else "reference"])


def test_sessions_of_one_engine_keep_their_own_variables(tmp_path):
    path, streams = accumulator(tmp_path, "computed"), [[[w(1, 4)]] * 9 for _ in range(4)]
    engine, expected = lamella.compile(path), [openvino_calls(path, feeds) for feeds in streams]
    assert list(engine.session().state) == ["7"]
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(assert_follows, [engine] * 4, streams, expected))


def test_calibration_sees_the_state_as_it_develops(tmp_path):
    path, feeds = accumulator(tmp_path, "none"), [[w(1, 4)] for _ in range(8)]
    network = lamella.quantize(path, [{"x": x} for (x,) in feeds])
    assert_follows(network, feeds, openvino_calls(path, feeds), 0.04)


@pytest.mark.parametrize("backend", [pytest.param("cpu", marks=pytest.mark.slow), "reference"])
def test_a_kv_cache_with_beams(backend, tmp_path):
    x = op.parameter([-1, 2, -1, 8], np.float32, name="x")
    beams = op.parameter([-1], np.int32, name="beam_idx")
    shape = op.concat([op.gather(op.shape_of(x), [0], 0), op.constant([2, 0, 8])], 0)
    caches, assigns = [], []
    for name, new in (("key", op.sin(x)), ("value", op.cos(x))):
        cache = variable(name, [-1, 2, -1, 8])
        past = op.gather(op.read_value(op.broadcast(np.float32(0), shape), cache), beams, 0)
        caches.append(op.concat([past, new], -2))
        assigns.append(op.assign(caches[-1], cache))
    path = saved_ir(tmp_path, op.scaled_dot_product_attention(x, *caches), assigns, [x, beams])
    orders = [0, 0], [0, 1], [1, 0], [1, 1, 0], [0, 1, 2], [0, 1]
    feeds = [
        [w(len(order), 2, 1 + 2 * (not n), 8), np.int32(order)] for n, order in enumerate(orders)
    ]
    expected = openvino_calls(path, feeds)
    lamella.save(lamella.load(path), tmp_path / "saved.onnx")
    for source in (tmp_path / "saved.onnx", path):
        session = assert_follows(source, feeds, expected, backends=[backend])
    with pytest.raises(InputError, match=r"'beam_idx' is \[0, 2\], but the state has 2"):
        session.run({"x": feeds[1][0], "beam_idx": np.int32([0, 2])})
    session.truncate(3)
    place = session._values[-1].header[3]
    assert_same(
        list(session.run(dict(zip(("x", "beam_idx"), feeds[1], strict=True))).values()),
        expected[1],
        1e-5,
    )
    assert backend != "cpu" or session._values[-1].header[3] == place


def test_dnn_keeps_an_irs_state_and_warns_of_any_other(tmp_path):
    path, feeds = accumulator(tmp_path), [[w(1, 4)] for _ in range(4)]
    net = dnn.readNet(str(path))
    for number, ((x,), (y,)) in enumerate(zip(feeds, openvino_calls(path, feeds), strict=True)):
        net.setInput(x)
        found = net.forward() if number % 2 else net.forward(net.getLayerNames()[-2:])[1]
        assert_same(found, y, 1e-5)
    with pytest.warns(RuntimeWarning, match="session"):
        dnn.readNetFromTFLite(rnn())


def test_mistakes_in_a_built_network_are_named():
    network = lamella.Network()
    total = network.add(layers.Variable("total"), np.float32([1]))
    y = network.add(layers.Elementwise("add"), total, network.add_input("x", [1]))
    network.add_output("y", y)
    assign = network.add(layers.Assign("sum"), y)
    with pytest.raises(lamella.ModelError, match="no Variable has"):
        lamella.compile(network).session()
    assign.variable = "total"
    assert_follows(network, [[np.float32([2])]] * 2, [[np.float32([3])], [np.float32([5])]])
    network.add(layers.Assign("total"), y)
    with pytest.raises(lamella.ModelError, match="two layers assign"):
        lamella.compile(network).session()
