"""The operators that generate whole sequences, around decoders whose logits need their caches."""

from unittest import mock

import numpy as np
import onnx.parser
import pytest
from onnx import helper, numpy_helper

import lamella
from lamella.errors import LamellaError
from lamella.formats.onnx.writing import to_model_proto
from lamella.runtime import executor
from tests.support.agreement import assert_same
from tests.support.saving import computed, in_onnxruntime, normal

SIZE, END, PAD = 80, 5, 3
CACHE, STACKED, LOGITS = (
    "float[B, 1, {}, 8]",
    "float[2, B, 1, {}, 8]",
    f"float[B, S, {SIZE}] logits",
)
WEIGHTS = {"words": normal(SIZE, 8), "places": normal(40, 8), "head": normal(8, SIZE)}
WEIGHTS["shift"] = np.where(np.arange(SIZE) == END, 3.5, 0).astype(np.float32)
WEIGHTS |= {name: np.array([n]) for n, name in enumerate(("zero", "one", "two"))}
HEAD = "waves = Sin(mixed) sums = MatMul(waves, head) logits = Add(sums, shift)"


def graph(inputs, outputs, body):
    return onnx.parser.parse_graph(f"g ({', '.join(inputs)}) => ({', '.join(outputs)}) {{{body}}}")


def gpt():
    ids = [f"int32[B, {x}" for x in ("S] input_ids", "S] position_ids", "T] attention_mask")]
    body = f"""
        x = Gather(words, input_ids) p = Gather(places, position_ids) xp = Mul(x, p)
        key = Unsqueeze(xp, one) half = Unsqueeze(key, zero) new = Concat <axis = 0> (half, half)
        present_0 = Concat <axis = 3> (past_0, new)
        keys = ReduceMean <axes = [0, 2], keepdims = 0> (present_0)
        real = Cast <to = 1> (attention_mask) row = Unsqueeze(real, one)
        seen = MatMul(row, keys) mixed = Add(seen, x) {HEAD}"""
    outputs = [LOGITS, STACKED.format("T") + " present_0"]
    return {"decoder": graph([*ids, STACKED.format("P") + " past_0"], outputs, body)}


def pair(tense, kind, length):
    return [f"{CACHE.format(length)} {tense}_{x}_{kind}_0" for x in ("key", "value")]


def decoding(ids, cross, *, is_first, is_masked):
    body = f"x = Gather(words, {ids}) key = Unsqueeze(x, one) value = Cos(key) "
    for x in ("key", "value"):
        joined = f"Identity({x})" if is_first else f"Concat <axis = 2> (past_{x}_self_0, {x})"
        body += f"present_{x}_self_0 = {joined} "
    if is_masked:
        body += "real = Cast <to = 1> (encoder_attention_mask) row = Unsqueeze(real, one) "
        body += f"memory = Squeeze({cross}_key_cross_0, one) heard = MatMul(row, memory) "
    else:
        body += f"heard = ReduceMean <axes = [2], keepdims = 0> ({cross}_value_cross_0) "
    return f"""{body} both = Mul(present_key_self_0, present_value_self_0)
        seen = ReduceSum <keepdims = 0> (both, two) mixed = Sum(seen, heard, x) {HEAD}"""


def encoder_decoder(*, is_whisper=False, also_decodes=True):
    mask = ["int32[B, E] encoder_attention_mask"] * (not is_whisper)
    inputs = [f"{'float[B, E, 8]' if is_whisper else 'int32[B, E]'} encoder_input_ids", *mask]
    body = "encoder_hidden_states = " + ("Neg(" if is_whisper else "Gather(words, ")
    body += """encoder_input_ids) present_key_cross_0 = Unsqueeze(encoder_hidden_states, one)
        present_value_cross_0 = Sin(present_key_cross_0) """
    own, outputs = pair("present", "self", "T"), pair("present", "cross", "E")
    if also_decodes:
        inputs.append("int32[B, S] decoder_input_ids")
        outputs = [LOGITS, "float[B, E, 8] encoder_hidden_states", *own, *outputs]
        body += decoding("decoder_input_ids", "present", is_first=True, is_masked=bool(mask))
    step = decoding("input_ids", "past", is_first=False, is_masked=bool(mask))
    pasts = *pair("past", "self", "P"), *pair("past", "cross", "E")
    return {
        "encoder": graph(inputs, outputs, body),
        "decoder": graph(["int32[B, 1] input_ids", *mask, *pasts], [LOGITS, *own], step),
        "model_type": 1 + is_whisper,
        "decoder_start_token_id": 6,
    }


def search(operator, inputs, outputs=1, **attributes):
    """A model and its feed. Python's numbers become vectors of 32 bits."""

    def shape(x):
        return x.shape if x.ndim == 1 else [None] * x.ndim

    feed = {}
    for index, x in enumerate(inputs):
        if x is not None:
            x = np.atleast_1d(x)
            feed[f"in{index}"] = x.astype(np.float32 if x.dtype.kind == "f" else np.int32)
    reads = ["" if x is None else f"in{index}" for index, x in enumerate(inputs)]
    names = [f"out{index}" for index in range(outputs)]
    attributes |= {"eos_token_id": END, "pad_token_id": PAD}
    node = helper.make_node(operator, reads, names, domain="com.microsoft", **attributes)
    declared = [
        helper.make_tensor_value_info(name, 6 if x.dtype == np.int32 else 1, shape(x))
        for name, x in feed.items()
    ]
    results = [helper.make_tensor_value_info(x, 1 if n else 6, None) for n, x in enumerate(names)]
    weights = [numpy_helper.from_array(value, name) for name, value in WEIGHTS.items()]
    opsets = [helper.make_opsetid("", 17), helper.make_opsetid("com.microsoft", 1)]
    whole = helper.make_graph([node], "search", declared, results, weights)
    return helper.make_model(whole, opset_imports=opsets, ir_version=8).SerializeToString(), feed


def oracle(model, feed):
    """Once every greedy sequence has ended, onnxruntime leaves the rest uninitialised."""
    results, start = in_onnxruntime(model, feed), feed["in0"].shape[1]
    if results[0].ndim == 2:
        written = results[0][:, start:]
        written[:, np.logical_or.accumulate((written == PAD).all(0))] = PAD
    return results


PROMPTS = [[PAD, PAD, 9, 20], [7, 30, 7, 11], [PAD, 41, PAD, 2]]
ALLOWED, ALLOWED_FIRST = normal(SIZE) > -1, normal(3, SIZE) > 0
ALLOWED[END] = True
TIMES = {"translate": 7, "transcribe": 8, "start_of_lm": 9, "no_timestamps": 10}
TIMES = {f"{name}_token_id": n for name, n in (TIMES | {"beginning_timestamp": 20}).items()}
BEAMS = [14, 6, 3, 2, 1.2, 1.3]
CASES = {
    "greedy": search("GreedySearch", [PROMPTS, 30, 7], **gpt()),
    "greedy with rules": search(
        "GreedySearch",
        [PROMPTS, 24, 12, 1.5, ALLOWED, ALLOWED_FIRST, normal(3, 4) > -0.5],
        no_repeat_ngram_size=2,
        init_decoder=gpt()["decoder"],
        **gpt(),
    ),
    "gpt": search("BeamSearch", [PROMPTS, *BEAMS, ALLOWED, ALLOWED_FIRST], 2, **gpt()),
    "gpt with all scores": search("BeamSearch", [PROMPTS, 8, 8, 2, 1, 1.0, 1.0], 3, **gpt()),
    "t5": search(
        "BeamSearch",
        [PROMPTS, *BEAMS],
        2,
        no_repeat_ngram_size=3,
        early_stopping=1,
        **encoder_decoder(also_decodes=False),
    ),
    "older t5": search(
        "BeamSearch", [PROMPTS, *BEAMS], 2, no_repeat_ngram_size=1, **encoder_decoder()
    ),
    "whisper": search(
        "WhisperBeamSearch",
        [normal(3, 5, 8), *BEAMS, None, None, None, [[6, 8]] * 3, 1, None, None, 0.8],
        2,
        early_stopping=1,
        **TIMES,
        **encoder_decoder(is_whisper=True),
    ),
}


def cases(*quick):
    names = [x if x in quick else pytest.param(x, marks=pytest.mark.slow) for x in CASES]
    return pytest.mark.parametrize("name", names)


@cases("greedy with rules", "gpt", "t5", "whisper")
def test_gives_onnxruntimes_sequences_and_does_once_saved(name):
    model, feed = CASES[name]
    network, expected = lamella.load(model), oracle(model, feed)
    assert len(np.unique(expected[0])) > 8
    assert_same(computed(network, feed), expected, 1e-4)
    assert_same(in_onnxruntime(to_model_proto(network), feed), expected, 1e-4)


@cases("greedy")
def test_runs_natively_at_any_size(name):
    (model, feed), random = CASES[name], np.random.default_rng(0)
    engine = lamella.compile(model, backends=["cpu"], threads=2)
    for batch in (3, 1, 2) * 5:
        own = {key: x[:batch] if x.ndim > 1 else x for key, x in feed.items()}
        own["in0"] = random.permuted(own["in0"])
        if "all scores" not in name:  # onnxruntime does not write those of steps it skips.
            own["in1"] = random.integers(8, 30, 1, np.int32)
        if "greedy" not in name:
            own["in3"] = random.integers(own["in4"], 5, 1, np.int32)
        with mock.patch.object(executor, "_run_plan", side_effect=AssertionError("in Python")):
            assert_same(list(engine.run(own).values()), oracle(model, own), 1e-4)


@pytest.mark.parametrize(
    ("case", "message"),
    [
        (search("Sampling", [PROMPTS, 9], **gpt()), "lamella.generate"),
        (search("GreedySearch", [PROMPTS, 4], **gpt()), "max_length"),
        (search("BeamSearch", [PROMPTS, 9, 1, 2, 3], **gpt()), "num_return_sequences"),
    ],
    ids=["sampling", "no room after the prompt", "more sequences than beams"],
)
def test_what_cannot_run_is_refused(case, message):
    with pytest.raises(LamellaError, match=message):
        lamella.compile(case[0], backends=["reference"]).run(case[1])
