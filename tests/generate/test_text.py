"""TextModel on tiny models, against onnxruntime without a cache."""

import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import onnxruntime
import pytest
from tokenizers import Tokenizer, decoders, models

from lamella import InputError, ModelError, UnsupportedError
from lamella.generate import TextModel, decoder
from lamella.generate.folder import Folder
from tests.support.agreement import parse
from tests.support.language_models import (
    CONTEXT,
    END,
    START,
    VOCABULARY,
    WIDTH,
    byte_tokenizer,
    greedy,
    write_folder,
)

PROMPT = [5, 80, 17, 200, 3, 3, 41]
LAYOUTS = {
    "one graph": ["model"],
    "merged": ["decoder_model_merged"],
    "two decoders": ["decoder_model", "decoder_with_past_model"],
    "the first decoder alone": ["decoder_model"],
    "encoder, merged": ["encoder_model", "decoder_model_merged"],
    "encoder, two decoders": ["encoder_model", "decoder_model", "decoder_with_past_model"],
    "encoder, no cache": ["encoder_model", "decoder_model"],
}


def quickly(folder, **options):
    return TextModel(folder, backends=["reference"], **options)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return TextModel(write_folder(tmp_path_factory.mktemp("model")), threads=2)


@pytest.fixture(scope="module")
def expected():
    return greedy(PROMPT, 12)


@pytest.mark.parametrize("backend", ["reference", pytest.param("cpu", marks=pytest.mark.slow)])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_gives_the_greedy_tokens(tmp_path, layout, backend):
    write_folder(tmp_path, {f"{role}.onnx": role for role in LAYOUTS[layout]})
    model = TextModel(tmp_path, backends=[backend])
    for prompt in (PROMPT, [9]):
        tokens = model.tokens(prompt, max_tokens=10, stop_tokens=[])
        assert list(tokens) == greedy(prompt, 10, "encoder" in layout)


def test_a_long_prompt_goes_in_chunks_and_gives_one_row_of_logits(tmp_path, monkeypatch):
    model = quickly(write_folder(tmp_path), context_length=2000)
    prompt, shapes = np.random.default_rng(0).integers(0, 256, 1100), []
    run = decoder.Session.run

    def spy(session, inputs):
        outputs = run(session, inputs)
        assert inputs["attention_mask"].shape[1] == inputs["position_ids"][0, -1] + 1
        shapes.append((inputs["input_ids"].shape[1], outputs["logits"].shape[1]))
        return outputs

    monkeypatch.setattr(decoder.Session, "run", spy)
    assert list(model.tokens(prompt, max_tokens=2)) == greedy(prompt.tolist(), 2)
    assert shapes == [(367, 1), (367, 1), (366, 1), (1, 1)]


def test_a_graph_whose_mask_fits_no_second_chunk_reads_the_prompt_whole(tmp_path, monkeypatch):
    """As the genai builder writes it where it has no GroupQueryAttention."""
    monkeypatch.setattr(decoder, "CHUNK", 4)
    graph = onnx.load(path := write_folder(tmp_path) / "model.onnx")
    nodes = {node.output[0]: node for node in graph.graph.node}
    nodes["every"].input[1] = "count"  # The mask is now [new, new].
    onnx.save(graph, path)
    assert list(quickly(tmp_path).tokens(PROMPT, max_tokens=5)) == greedy(PROMPT, 5)


@pytest.mark.parametrize("stated", [False, True])
def test_a_cache_is_made_again_where_the_keys_change_with_the_length(tmp_path, monkeypatch, stated):
    """As LongRoPE's do. The graph's branch says at what length, or else the configuration."""
    monkeypatch.setattr(decoder, "CHUNK", 3)
    choice = """If(long) <then_branch = t () => (float a) {a = Constant <value_float = -1.0> ()},
                          else_branch = e () => (float b) {b = Constant <value_float = 1.0> ()}>"""
    switch = onnx.parser.parse_graph(f"""g () => () {{
        length = Size(attention_mask)
        nine = Constant <value_int = 9> ()
        long = Greater(length, nine)
        plus = Constant <value_float = 1.0> ()
        minus = Neg(plus)
        sign = {"Where(long, minus, plus)" if stated else choice}
        signed = Mul(wk, sign)}}""")
    write_folder(tmp_path, original_max_position_embeddings=9 if stated else None)
    graph = onnx.load(path := tmp_path / "model.onnx")
    next(node for node in graph.graph.node if node.output == ["key"]).input[1] = "signed"
    for node in reversed(switch.node):
        graph.graph.node.insert(0, node)
    onnx.save(graph, path)

    oracle, tokens = onnxruntime.InferenceSession(path), list(PROMPT)
    while (count := len(tokens)) < 18:
        values = [tokens], [[1] * count], [[*range(count)]], np.zeros((1, 1, 0, WIDTH), np.float32)
        feed = {x.name: value for x, value in zip(oracle.get_inputs(), values, strict=True)}
        tokens.append(int(oracle.run(["logits"], feed)[0][0, -1].argmax()))
    model = quickly(tmp_path)
    for given in (7, 12):
        assert list(model.tokens(tokens[:given], max_tokens=6)) == tokens[given : given + 6]


def test_each_of_three_streams_of_positions_gets_the_texts(tmp_path, expected):
    graph = onnx.load(path := write_folder(tmp_path) / "model.onnx")
    three = onnx.helper.make_tensor_value_info("position_ids", onnx.TensorProto.INT64, [3, 1, "N"])
    graph.graph.input[2].CopyFrom(three)
    (at,) = (node for node in graph.graph.node if node.output == ["at"])
    at.CopyFrom(
        onnx.helper.make_node("ReduceMin", ["position_ids"], ["at"], axes=[0, 1], keepdims=0)
    )
    onnx.save(graph, path)
    assert list(quickly(tmp_path).tokens(PROMPT, max_tokens=12)) == expected


def test_streams_are_independent_on_any_threads(model, expected):
    a, b = (model.tokens(prompt, max_tokens=12) for prompt in (PROMPT, [1, 2]))
    with ThreadPoolExecutor(3) as pool:
        pairs = [list(pool.map(next, (a, b))) for _ in range(12)]
        whole = list(pool.map(lambda _: list(model.tokens(PROMPT, max_tokens=12)), range(6)))
    assert np.transpose(pairs).tolist() == [expected, greedy([1, 2], 12)]
    assert whole == [expected] * 6


def test_it_stops_before_a_stop_token_and_at_the_end_of_the_context(model, expected, tmp_path):
    stop = expected[5]
    before = expected[: expected.index(stop)]
    for given in ([END, stop], stop, [model.tokenizer.id_to_token(stop)]):
        assert list(model.tokens(PROMPT, stop_tokens=given)) == before
    assert len(list(model.tokens(PROMPT, stop_tokens=[]))) == CONTEXT - len(PROMPT)
    assert list(model.tokens(PROMPT, max_tokens=0)) == []

    write_folder(tmp_path)
    (tmp_path / "generation_config.json").write_text(json.dumps({"eos_token_id": [END, stop]}))
    assert list(quickly(tmp_path).tokens(PROMPT)) == before


def test_a_seed_repeats_a_sample(model, expected):
    def sample(**settings):
        return list(model.tokens(PROMPT, max_tokens=12, stop_tokens=[], **settings))

    assert sample(temperature=2, seed=0) == sample(temperature=2, seed=0)
    assert sample(temperature=2, seed=0) != sample(temperature=2, seed=1)
    assert sample(top_p=0.99, seed=0) != expected
    assert sample(temperature=2, top_k=1) == sample(temperature=2, top_p=0) == expected


def test_the_configuration_gives_the_defaults(tmp_path, model, expected):
    own = quickly(write_folder(tmp_path, do_sample=True, temperature=3, top_k=9))
    sample = list(model.tokens(PROMPT, temperature=3, top_k=9, seed=4))
    assert list(own.tokens(PROMPT, seed=4)) == sample
    assert list(own.tokens(PROMPT, temperature=0, max_tokens=12)) == expected


def test_the_configuration_forces_and_bars_tokens(tmp_path, expected):
    def tokens(prompt, **config):
        return list(quickly(write_folder(tmp_path, **config)).tokens(prompt))

    assert expected[0] not in tokens(PROMPT, suppress_tokens=[expected[0]])
    assert expected[0] not in tokens(PROMPT, bad_words_ids=[[expected[0]]])
    first, second, *_ = tokens(PROMPT, bad_words_ids=[expected[:2], [END, expected[0]]])
    assert first == expected[0] and second != expected[1]
    assert tokens(PROMPT, eos_token_id=expected[0]) == []
    assert tokens(PROMPT, eos_token_id=expected[0], min_length=len(PROMPT) + 1)
    assert tokens([START], forced_bos_token_id=7)[:4] == [7, *greedy([START, 7], 3)]
    free, unique = tokens([1]), tokens([1], no_repeat_ngram_size=1)
    assert len(set(free)) < len(free) and len(set(unique)) == len(unique)


def test_a_stream_is_the_text_of_its_tokens(model):
    tokenizer, chat = byte_tokenizer(), [{"role": "user", "content": "é"}]
    for prompt, text in (("Héllo", "Héllo"), (chat, "<s><user>user: é\nanswer:"), ("", "<s>")):
        whole = tokenizer.decode(greedy(tokenizer.encode(text).ids, 12))
        pieces = model.stream(prompt, max_tokens=12, stop_tokens=[])
        assert "".join(pieces) == whole.rstrip("\ufffd")


def test_pieces_are_whole_characters(model):
    tokens = model.encode("a 猫🐈é")
    assert list(model.decode([START, *tokens, END])) == [*"a 猫🐈é"]
    assert list(model.decode(tokens[:-3])) == [*"a 猫"]


def test_pieces_keep_their_spaces_and_survive_bad_bytes(model, monkeypatch):
    words = ["▁Hi", "▁there", "▁", "<0xC3>", "<0xA9>", "<0xFF>"]
    tokenizer = Tokenizer(models.BPE({x: n for n, x in enumerate(words)}, []))
    steps = decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()
    tokenizer.decoder = decoders.Sequence([*steps, decoders.Strip(" ", 1, 0)])
    monkeypatch.setattr(model, "tokenizer", tokenizer)
    assert list(model.decode([0, 1, 2, 2, 3, 4, 1])) == ["Hi", " there", " ", " ", "é", " there"]
    assert list(model.decode([1], after=[0])) == [" there"]
    assert "".join(model.decode([3, 4, 5, 1])) == "é\ufffd there"


def test_a_saved_truncation_does_not_cut_the_prompt(tmp_path):
    tokenizer = byte_tokenizer()
    tokenizer.enable_truncation(2)
    tokenizer.enable_padding(length=9)
    tokenizer.save(str(write_folder(tmp_path) / "tokenizer.json"))
    assert len(quickly(tmp_path).encode("Hello")) == 5


@pytest.mark.parametrize(
    ("prompt", "settings", "message"),
    [
        ("x" * CONTEXT, {}, f"too long: it has {CONTEXT} tokens.*room for {CONTEXT - 1}"),
        ("\udc80", {}, "not valid Unicode"),
        (None, {}, "text or a list of messages"),
        (["Hello"], {}, "list of messages such as"),
        ([{"role": "user", "text": "x"}], {}, "no 'content'"),
        ("x", {"temperature": -1}, "temperature is -1"),
        ("x", {"temperature": float("nan")}, "temperature is nan"),
        ("x", {"top_p": 90}, "top_p is 90; give a number from 0 to 1"),
        ("x", {"top_k": 0.5}, "top_k is 0.5; give a whole number"),
        ("x", {"max_tokens": -1}, "max_tokens is -1"),
        ("x", {"seed": "a"}, "seed is 'a'"),
        ("x", {"max_new_tokens": 3}, "did you mean 'max_tokens'"),
        ("x", {"stop_tokens": ["stop"]}, "is 4 tokens"),
        ("x", {"stop_tokens": [VOCABULARY]}, "stop_tokens holds 259"),
    ],
)
def test_a_bad_call_fails_before_the_first_token(model, prompt, settings, message):
    with pytest.raises(InputError, match=message):
        model.stream(prompt, **settings)


@pytest.mark.parametrize("prompt", [[], [-1], [VOCABULARY], [1.0], [[1]], "text", 3])
def test_bad_tokens_are_refused(model, prompt):
    with pytest.raises(InputError, match="the prompt"):
        model.tokens(prompt)


def test_variants_are_chosen_by_name_or_by_path(tmp_path):
    write_folder(tmp_path, {"onnx/model_q4.onnx": "model"})
    assert quickly(tmp_path)._decoder.has_cache
    write_folder(tmp_path, {"onnx/model_fp16.onnx": "no_cache"})
    with pytest.raises(ModelError, match="several variants; set variant to one of fp16, q4"):
        quickly(tmp_path)
    with pytest.raises(ModelError, match="no variant 'q8'"):
        quickly(tmp_path, variant="q8")
    assert quickly(tmp_path, variant="q4")._decoder.has_cache
    assert not quickly(tmp_path / "onnx" / "model_fp16.onnx")._decoder.has_cache


def test_the_genai_builders_configuration_names_the_graph(tmp_path, expected):
    write_folder(tmp_path, {"chat.onnx": "model", "model.onnx": "decoder_with_past_model"})
    (tmp_path / "config.json").unlink()
    own = {"context_length": 10, "eos_token_id": [END], "decoder": {"filename": "chat.onnx"}}
    text = json.dumps({"model": own, "search": {"do_sample": False, "temperature": 1.0}})
    (tmp_path / "genai_config.json").write_text(text, encoding="utf-16")
    assert list(quickly(tmp_path).tokens(PROMPT)) == expected[:3]


def test_the_genai_builders_two_graphs_have_variants(tmp_path):
    roles = {"encoder": "encoder_model", "decoder": "decoder_model"}
    write_folder(tmp_path, {f"{x}{end}.onnx": roles[x] for x in roles for end in ("", "_q4")})
    named = {x: {"filename": f"{x}.onnx"} for x in roles}
    (tmp_path / "genai_config.json").write_text(json.dumps({"model": named}))
    for folder, end in [
        (Folder(tmp_path), ""),
        (Folder(tmp_path / "decoder.onnx"), ""),
        (Folder(tmp_path, "q4"), "_q4"),
        (Folder(tmp_path / "encoder_q4.onnx"), "_q4"),
    ]:
        last, _, first = folder.graphs()
        assert (first.name, last.name) == (f"encoder{end}.onnx", f"decoder{end}.onnx")
    with pytest.raises(ModelError, match=r"has no decoder_q8\.onnx"):
        quickly(tmp_path, variant="q8")


def test_the_hub_gives_only_the_chosen_files_and_works_offline(tmp_path, monkeypatch, expected):
    files = {"onnx/model.onnx": "model", "onnx/model_q4.onnx": "model"}
    snapshot, fetched = write_folder(tmp_path / "c0ffee", files), set()
    listing = [*files, "tokenizer.json", "config.json", "model.safetensors"]

    def download(repository, file, repo_type, revision):
        fetched.add((repository, file))
        return str(snapshot / file)

    def offline(*args, **kwargs):
        raise OSError("no connection")

    monkeypatch.setattr("huggingface_hub.hf_hub_download", download)
    monkeypatch.setattr("huggingface_hub.list_repo_files", lambda *_, **__: listing)
    assert list(quickly("hf://o/r", variant="q4").tokens(PROMPT, max_tokens=12)) == expected
    assert fetched == {("o/r", x) for x in listing[1:4]}

    monkeypatch.setattr("huggingface_hub.list_repo_files", offline)
    for known in (str(snapshot / "tokenizer.json"), None):
        monkeypatch.setattr("huggingface_hub.try_to_load_from_cache", lambda *_, x=known, **__: x)
        if known:
            assert list(quickly("hf://o/r/").tokens(PROMPT, max_tokens=12)) == expected
    with pytest.raises(ModelError, match="cannot fetch hf://o/r: no connection"):
        quickly("hf://o/r")
    with pytest.raises(ModelError, match="'hf://o' is not a repository's address"):
        quickly("hf://o")


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("tokenizer.json", None, "has no tokenizer.json"),
        ("tokenizer.json", "{}", "tokenizer.json in .* is damaged"),
        ("config.json", "{", "config.json in .* is not valid JSON"),
        ("config.json", "[]", "must hold a JSON object"),
        ("config.json", '{"eos_token_id": "2"}', "sets eos_token_id to '2'"),
        ("config.json", '{"is_encoder_decoder": true}', "has no encoder_model.onnx"),
        ("model.onnx", None, "has no .onnx file; export"),
        ("genai_config.json", '{"model": {"decoder": {"filename": "../m"}}}', "has no ../m"),
    ],
)
def test_a_missing_or_damaged_file_is_named(tmp_path, name, content, message):
    path = write_folder(tmp_path) / name
    path.write_text(content) if content else path.unlink()
    with pytest.raises(ModelError, match=message):
        quickly(tmp_path)


@pytest.mark.parametrize(
    ("graph", "message"),
    [
        ("(float[1, N, 4] inputs_embeds) => (float[1, N, 4] logits)", "supplies.*inputs_embeds"),
        ("(int64[1, N] input_ids) => (int64[1, N] hidden)", "no output 'logits'"),
        ("(int64[B, 2] input_ids) => (int64[B, 2] logits)", "classifier"),
    ],
)
def test_a_graph_that_is_no_decoder_is_refused(tmp_path, graph, message):
    source, result = (part.split()[-1] for part in graph.split(")")[:2])
    model = parse(f"m {graph} {{ {result} = Abs({source}) }}")
    onnx.save(onnx.load_from_string(model), write_folder(tmp_path) / "model.onnx")
    with pytest.raises(UnsupportedError, match=f"(?s)is not a decoder.*{message}"):
        quickly(tmp_path)


def test_other_mistakes_in_opening_a_model(tmp_path, monkeypatch):
    with pytest.raises(ModelError, match="is not a folder"):
        quickly(tmp_path / "absent")
    with pytest.raises(UnsupportedError, match="BertForMaskedLM"):
        quickly(write_folder(tmp_path, architectures=["BertForMaskedLM"]))
    with pytest.raises(InputError, match="takes no outputs"):
        quickly(write_folder(tmp_path), outputs=["rows"])
    monkeypatch.setitem(sys.modules, "tokenizers", None)
    with pytest.raises(UnsupportedError, match=r"tokenizers.*lamella\[generate\]"):
        quickly(tmp_path)


def test_plain_text_imports_no_heavy_library(tmp_path):
    code = f"""
import sys
from lamella import generate
list(generate.TextModel({str(write_folder(tmp_path))!r}, backends=["reference"]).stream("a"))
print(sorted({{"jinja2", "huggingface_hub", "torch", "transformers", "av"}} & sys.modules.keys()))
"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "[]"
