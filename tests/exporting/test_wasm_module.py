"""The JavaScript module: its sizes, its retries and its errors."""

import numpy as np
import onnx
import pytest

import lamella
from lamella import layers
from tests.support import wasm

ODD = 'a"\\`${x}\n</script>é\u2028'
LOOKUP = """
const model = await Model.load();
const table = { data: Float32Array.of(1, 2, 3, 4), shape: [2, 2] };
const rows = (...x) => ({ data: BigInt64Array.from(x, BigInt), shape: [x.length] });
const first = (model) => Object.values(model.run({ table, ["__proto__"]: rows(1) }))[0];
const right = { data: Float32Array.of(3, 4), shape: [1, 2] };
"""


@pytest.fixture(scope="module")
def lookup(tmp_path_factory):
    network, folder = lamella.Network(), tmp_path_factory.mktemp("lookup")
    table = network.add_input("table", ("length", 2), "float32")
    rows = network.add_input("__proto__", ("count",), "int64")
    network.add_output(ODD, network.add(layers.Gather(0), table, rows))
    wasm.export(network, folder)
    return folder


def test_open_sizes_and_odd_names(lookup):
    random = np.random.default_rng(0)
    feeds = [
        {"table": random.random((n, 2), np.float32), "__proto__": random.integers(-n, n, count)}
        for n, count in ((3, 5), (200_000, 300_000), (1, 1), (4, 0))
    ]
    for feed, outputs in zip(feeds, wasm.run(lookup, feeds), strict=True):
        np.testing.assert_array_equal(outputs[ODD], feed["table"][feed["__proto__"]], strict=True)


def test_a_bad_input_is_named_and_the_model_goes_on(lookup):
    script = """
    const kept = first(model);
    for (const [change, message] of [
      [{ tabel: table }, /no input "tabel"; the inputs are \\["table","__proto__"\\]/],
      [{ table: undefined }, /input "table" is missing/],
      [{ table: null }, /must be { data: Float32Array, shape: \\[null,2\\] }/],
      [{ table: table.data }, /must be/],
      [{ table: { ...table, data: [1, 2, 3, 4] } }, /must be/],
      [{ table: { ...table, shape: [4] } }, /must be/],
      [{ table: { ...table, shape: [-2, -2] } }, /must be/],
      [{ table: { ...table, shape: [0.5, 8] } }, /must be/],
      [{ table: { ...table, shape: [3, 2] } }, /has 4 elements, but its shape needs 6/],
      [{ table: { ...table, shape: [1, 4] } }, /axis 1 has the size 4, but must have 2/],
      [{ ["__proto__"]: rows(7) }, /index 7/],
      [{ ["__proto__"]: rows(2 ** 32) }, /index 4294967296/],
    ]) {
      assert.throws(() => model.run({ table, ["__proto__"]: rows(0), ...change }), message);
    }
    const part = { data: Float32Array.of(9, 5, 6, 7, 8).subarray(1), shape: [2, 2] };
    const [other] = Object.values(model.run({ table: part, ["__proto__"]: rows(1) }));
    assert.deepEqual([...other.data], [7, 8]);
    assert.deepEqual(kept, right);
    """
    wasm.run_script(lookup, LOOKUP + script)


def test_the_end_of_memory(lookup):
    script = """
    const high = await loadAt(2 ** 32 - 2 ** 20);
    const large = { data: new Float32Array(2 ** 20), shape: [2 ** 19, 2] };
    assert.throws(() => high.run({ table: large, ["__proto__"]: rows(0) }), /out of memory/);
    assert.throws(() => high.run({ table, ["__proto__"]: rows(7) }), /index 7/);
    assert.deepEqual(first(high), right);
    """
    wasm.run_script(lookup, LOOKUP + script)


def test_loading(lookup):
    script = """
    const [library, weights] = ["net.wasm", "net.weights"].map((x) => readFileSync(x));
    const buffer = Uint8Array.from(weights).buffer;
    assert.deepEqual(first(await Model.load({ library, weights: buffer })), right);
    assert.deepEqual(first(await Model.load({ library: "./net.wasm" })), right);
    await assert.rejects(Model.load({ weights: "lost.weights" }), /lost.weights/);
    await assert.rejects(Model.load({ weights: weights.subarray(0, 40) }), /cut short/);
    await assert.rejects(Model.load({ weights: library }), /not the weights/);
    await assert.rejects(Model.load({ library: library.subarray(0, 999) }), /is damaged/);
    await assert.rejects(Model.load({ library: library.subarray(0, 8) }), /not that of the model/);
    """
    wasm.run_script(lookup, LOOKUP + script)


def test_it_retries_where_a_loop_decides_the_sizes(tmp_path):
    model = onnx.parser.parse_model("""
        <ir_version: 8, opset_import: ["": 17]>
        doubling (float[n] x, float limit) => (float[m] y) {
            yes = Constant <value = bool {1}> ()
            y = Loop("", yes, x) <body = f (int64 i, bool c, float[a] v) => (bool go, float[b] w) {
                w = Concat <axis = 0> (v, v)
                total = ReduceSum <keepdims = 0> (w)
                go = Less(total, limit)
            }>
        }""")
    wasm.export(model.SerializeToString(), tmp_path)
    x, copies = np.float32([1, 0, 0]), (4, 1 << 17, 2)
    feeds = [{"x": x, "limit": np.array(n, np.float32)} for n in copies]
    for n, outputs in zip(copies, wasm.run(tmp_path, feeds), strict=True):
        np.testing.assert_array_equal(outputs["y"], np.tile(x, n), strict=True)


def test_a_complex_number_is_two_floats(tmp_path):
    network, x = lamella.Network(), np.array([[1j, 2, 3 - 4j], [5, 6j, 7]])
    given = network.add_input("x", x.shape, x.dtype)
    network.add_output("y", network.add(layers.Transpose(), given))
    wasm.export(network, tmp_path)
    np.testing.assert_array_equal(wasm.run(tmp_path, [{"x": x}])[0]["y"], x.T, strict=True)
