"""Programs written for onnxruntime, run on both it and `lamella.ort`."""

import queue
import warnings

import numpy as np
import onnx
import onnxruntime
import pytest

import lamella
from lamella import ort
from tests.support.agreement import assert_same, parse

X = np.arange(-3, 3, dtype=np.float32).reshape(2, 3)
# Freeing a session of onnxruntime holds the GIL and joins its threads, which a callback may be on.
SESSIONS = []


@pytest.fixture
def model(tmp_path):
    proto = onnx.load_from_string(
        parse("""
        pair (float[batch, 3] x) => (float[batch, 3] kept, int64[batch, 1] best) {
            kept = Relu(x)
            best = ArgMax<axis = 1>(x)
        }""")
    )
    proto.producer_name, proto.domain, proto.model_version = "a tool", "org.example", 7
    proto.doc_string, proto.graph.doc_string = "of the model", "of the graph"
    onnx.helper.set_model_props(proto, {"character": "a\n語"})
    onnx.save(proto, tmp_path / "pair.onnx")
    return tmp_path / "pair.onnx"


def described(arguments):
    return [(x.name, x.type, x.shape) for x in arguments]


def runs(library, model):
    session = library.InferenceSession(model, providers=["CPUExecutionProvider"])
    value = library.OrtValue.ortvalue_from_numpy(X)
    return [
        session.run(None, {"x": X}),
        session.run([], {"x": X[:1]}),
        session.run(None, {"x": X, "token_type_ids": None}),
        session.run(["best", "kept"], {"x": X.tolist()}),
        session.run(
            output_names=["best"], input_feed={"x": value}, run_options=library.RunOptions()
        ),
        [x.numpy() for x in session.run_with_ort_values(["kept"], {"x": value})],
    ]


def runs_with_the_usual_options(library, model):
    options = library.SessionOptions()
    options.intra_op_num_threads = options.inter_op_num_threads = 1
    options.graph_optimization_level = library.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.execution_mode = library.ExecutionMode.ORT_SEQUENTIAL
    options.log_severity_level, options.enable_cpu_mem_arena = 4, False
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    providers = [("CPUExecutionProvider", {"arena_extend_strategy": "kSameAsRequested"})]
    session = library.InferenceSession(model.read_bytes(), options, providers)
    return session.run(None, {"x": X})


def binds(library, model):
    session = library.InferenceSession(str(model))
    binding = session.io_binding()
    kept = library.OrtValue.ortvalue_from_shape_and_type([2, 3], np.float32)
    binding.bind_cpu_input("x", X)
    binding.bind_output("best")
    binding.bind_ortvalue_output("kept", kept)
    session.run_with_iobinding(binding)
    return [*binding.copy_outputs_to_cpu(), kept.numpy()]


def binds_by_address(library, model):
    session = library.InferenceSession(str(model))
    binding = library.IOBinding(session)
    x, kept, best = X.copy(), np.empty_like(X), np.empty((2, 1), np.int64)
    binding.bind_input("x", "cpu", 0, np.float32, x.shape, x.ctypes.data)
    binding.bind_output("kept", "cpu", 0, np.float32, kept.shape, kept.ctypes.data)
    binding.bind_output("best", "cpu", 0, onnx.TensorProto.INT64, best.shape, best.ctypes.data)
    x *= -1  # What counts is the memory at the time of the run.
    binding.synchronize_inputs()
    session.run_with_iobinding(binding)
    binding.synchronize_outputs()
    value = binding.get_outputs()[0]
    assert value.data_ptr() == kept.ctypes.data
    facts = [value.element_type(), value.tensor_size_in_bytes(), value.has_value()]
    return [kept, best, np.asarray(value), np.array(facts)]


def runs_in_the_background(library, model):
    options, answers = library.SessionOptions(), queue.Queue()
    options.intra_op_num_threads = 2
    session = library.InferenceSession(model, options)
    SESSIONS.append(session)
    session.run_async(["kept"], {"x": X}, lambda *answer: answers.put(answer), "mine")
    outputs, data, problem = answers.get(timeout=120)
    assert (data, problem) == ("mine", "")
    return outputs


@pytest.mark.parametrize(
    "program", [runs, runs_with_the_usual_options, binds, binds_by_address, runs_in_the_background]
)
def test_a_program_gets_the_same_arrays(program, model):
    assert_same(program(ort, model), program(onnxruntime, model))


def test_a_session_describes_its_model_also_from_the_cache_and_once_the_file_is_gone(model):
    sessions = [library.InferenceSession(model) for library in (onnxruntime, ort, ort)]
    model.unlink()
    theirs, cold, warm = (
        (
            described(session.get_inputs()),
            described(session.get_outputs()),
            session.get_providers(),
            [getattr(session.get_modelmeta(), name) for name in ort.ModelMetadata._fields],
        )
        for session in sessions
    )
    assert cold == warm == theirs


@pytest.mark.parametrize("as_bytes", [False, True])
def test_the_private_attributes_that_libraries_read(model, as_bytes):
    source = model.read_bytes() if as_bytes else model
    ours, theirs = (
        (
            x._model_path,
            x._model_bytes,
            x._providers,
            x._provider_options,
            described(x._inputs_meta),
        )
        for x in (ort.InferenceSession(source), onnxruntime.InferenceSession(source))
    )
    assert ours == theirs


def test_sizes_that_are_marked_as_open_keep_their_words():
    proto = onnx.load_from_string(parse("g (float[?,?,?,?] x) => (float[?,?,?,?] y) {y = Relu(x)}"))
    for edge in (proto.graph.input[0], proto.graph.output[0]):
        for size, word in zip(edge.type.tensor_type.shape.dim, ["None", "?", "?"], strict=False):
            size.dim_param = word
    for fixed in ({}, {"?": 5}):
        shapes = []
        for library in (ort, onnxruntime):
            options = library.SessionOptions()
            for name, size in fixed.items():
                options.add_free_dimension_override_by_name(name, size)
            session = library.InferenceSession(proto.SerializeToString(), options)
            shapes.append(described(session.get_inputs()))
        assert shapes[0] == shapes[1]


def test_setting_the_same_providers_compiles_nothing(model):
    session = ort.InferenceSession(model)
    engine = session.engine
    session.set_providers(["CPUExecutionProvider"])
    assert session.engine is engine


def test_addresses_that_cannot_be_bound_are_named(model):
    binding, address = ort.InferenceSession(model).io_binding(), X.ctypes.data
    for arguments, problem in [
        (("cuda", 0, np.float32, X.shape, address), "on the device 'cuda'"),
        (("cpu", 0, np.float32, X.shape, 0), "the address 0"),
        (("cpu", 0, np.float32, (-1, 3), address), "needs its element_type and shape"),
        (("cpu", 0, object, X.shape, address), "object cannot be bound"),
        (("cpu", 0, onnx.TensorProto.INT4, X.shape, address), "int4 cannot be bound"),
    ]:
        with pytest.raises(lamella.LamellaError, match=problem):
            binding.bind_input("x", *arguments)


def test_types_have_their_onnx_names():
    types = ["double", "float16", "uint8", "bool", "string", "bfloat16", "float8e4m3fn"]
    declared = [f"{name}[2, ?]" for name in types] + ["seq(float[2])", "optional(int32[1])"]
    inputs, outputs = (
        ", ".join(f"{kind} {letter}{index}" for index, kind in enumerate(declared))
        for letter in "xy"
    )
    nodes = "\n".join(f"y{index} = Identity(x{index})" for index in range(len(declared)))
    model = parse(f"g ({inputs}) => ({outputs}) {{ {nodes} }}", 21)
    ours, theirs = ort.InferenceSession(model), onnxruntime.InferenceSession(model)
    assert described(ours.get_inputs()) == described(theirs.get_inputs())


def test_maps_and_sequences_are_described_and_wrapped():
    model = parse("""
        g (float[n, 3] x) => (seq(map(int64, float)) maps, seq(float[n, 3]) rows, float[n, 3] y) {
            maps = ai.onnx.ml.ZipMap<classlabels_int64s = [7, -1, 3]>(x)
            rows = SequenceConstruct(x, x)
            y = Neg(x)
        }""")

    def facts(library, x):
        session = library.InferenceSession(model)
        values = session.run_with_ort_values(None, {"x": library.OrtValue.ortvalue_from_numpy(x)})
        binding = session.io_binding()
        binding.bind_cpu_input("x", x)
        binding.bind_output("maps")
        session.run_with_iobinding(binding)
        values = [*values, *binding.get_outputs()]
        return (
            described(session.get_outputs()),
            [(v.data_type(), v.is_tensor(), v.is_tensor_sequence()) for v in values],
            values[1].element_type(),
            repr([session.run(["maps"], {"x": x}), binding.copy_outputs_to_cpu()]),
        )

    for x in (X, X[:0]):
        assert facts(ort, x) == facts(onnxruntime, x)


def test_options_fix_a_size_and_write_the_model(model, tmp_path):
    options = ort.SessionOptions()
    options.add_free_dimension_override_by_name("batch", 2)
    options.optimized_model_filepath = str(tmp_path / "again.onnx")
    session = ort.InferenceSession(model, options)
    assert session.get_inputs()[0].shape == [2, 3]
    again = onnxruntime.InferenceSession(tmp_path / "again.onnx")
    assert_same(session.run(None, {"x": X}), again.run(None, {"x": X}))


def test_a_missing_provider_is_passed_over_with_a_warning(model):
    with pytest.warns(UserWarning, match="DmlExecutionProvider is not available"):
        session = ort.InferenceSession(model, providers=["DmlExecutionProvider"])
    assert session.get_providers() == ["CPUExecutionProvider"]
    with warnings.catch_warnings(action="error"):
        session.set_providers(ort.get_available_providers())


def test_mistakes_are_named(model):
    session, stopped = ort.InferenceSession(model), ort.RunOptions(terminate=True)
    with pytest.raises(lamella.InputError, match=r"\['worst'\].*\['kept', 'best'\]"):
        session.run(["worst"], {"x": X})
    with pytest.raises(lamella.InputError, match="'x' is missing"):
        session.run(None, {})
    with pytest.raises(lamella.InputError, match="terminate"):
        session.run(None, {"x": X}, stopped)
    with pytest.raises(AttributeError):
        ort.SessionOptions().intra_op_threads = 1
    answers = queue.Queue()
    session.run_async(None, {}, lambda *answer: answers.put(answer), None)
    assert "'x' is missing" in answers.get(timeout=120)[2]


@pytest.mark.parametrize("options", [["CPUExecutionProvider"], onnxruntime.SessionOptions()])
def test_options_of_another_kind_are_named(model, options):
    with pytest.raises(lamella.InputError, match="ort's SessionOptions"):
        ort.InferenceSession(model, options)
