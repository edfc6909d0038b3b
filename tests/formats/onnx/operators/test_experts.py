"""MoE and QMoE, against onnxruntime's CPU provider."""

import subprocess
import sys

import numpy as np
import pytest

import lamella
from lamella import generate
from lamella.errors import LamellaError
from lamella.formats.onnx.writing import to_model_proto
from lamella.graph import Constant
from tests.support.agreement import assert_same
from tests.support.language_models import byte_tokenizer
from tests.support.saving import computed, in_onnxruntime
from tests.support.single_node import Case, Fed

COUNT = 5
SWIGLU = {"activation_type": "swiglu", "swiglu_fusion": 1}
GPT_OSS = SWIGLU | {"activation_alpha": 1.702, "activation_beta": 1.0, "swiglu_limit": 0.7}


def packed(values, bits):
    digits = values[..., None] >> np.arange(bits, dtype=np.uint8) & 1
    return np.packbits(digits.reshape(*values.shape[:-1], -1), -1, "little")


def mixture(
    bits=0, *, tokens=(2, 9), sizes=(64, 32), zeros=False, bias=True, dtype="float32", **options
):
    """`ties`, `routing` and `legacy` shape the inputs. The other options are attributes."""
    random, (width, inner), block = np.random.default_rng(bits), sizes, options.get("block_size")
    ties, routing, legacy = (options.pop(name, False) for name in ("ties", "routing", "legacy"))

    def normal(*shape):
        return random.standard_normal(shape).astype(dtype)

    x, scores = normal(*tokens, width), normal(int(np.prod(tokens)), COUNT)
    inputs, points = [Fed(x), Fed(scores.round() if ties else scores)], []
    for columns, depth in ((inner * (1 + options.get("swiglu_fusion", 0)), width), (width, inner)):
        shape = (COUNT, depth, -1) if legacy else (COUNT, columns, -1)
        if bits:
            values = random.integers(0, 2**bits, (COUNT, columns, depth), np.uint8)
            scales = normal(COUNT, columns, *([depth // block] if block else [])) / 2 ** (bits + 1)
            points.append(packed(random.integers(0, 2**bits, scales.shape, np.uint8), bits))
            inputs += packed(values, bits).reshape(shape), scales
        else:
            inputs.append(normal(COUNT, columns, depth).reshape(shape) / 6)
        inputs.append(normal(COUNT, columns) if bias else None)
    if bits:
        inputs += None, None, None, *(points if zeros else [None, None]), None
        inputs.append(Fed(abs(normal(*scores.shape))) if routing else None)
        options["expert_weight_bits"] = bits
    return Case("QMoE" if bits else "MoE", *inputs, domain="com.microsoft", **{"k": 2} | options)


CASES = [
    mixture(sizes=(20, 7), ties=True),
    mixture(activation_type="gelu", bias=False, tokens=(1,), k=1),
    mixture(activation_type="silu", legacy=True, normalize_routing_weights=1),
    mixture(**GPT_OSS, legacy=True, k=COUNT),
    mixture(4, activation_type="identity", sizes=(20, 6), zeros=True, ties=True),
    mixture(4, **GPT_OSS, block_size=16, zeros=True, tokens=(1, 1)),
    mixture(4, **SWIGLU, block_size=32, bias=False, routing=True),
    mixture(4, **SWIGLU, routing=True, normalize_routing_weights=1, tokens=(3,)),
    mixture(8, **SWIGLU, zeros=True, accuracy_level=4, tokens=(3,)),
    mixture(2, **SWIGLU, block_size=16, zeros=True, tokens=(3,)),
    mixture(2, **SWIGLU, tokens=(3,)),
    mixture(4, **SWIGLU, block_size=32, dtype="float16", tokens=(3,)),
    mixture(4, **SWIGLU, block_size=32, accuracy_level=4),
    mixture(8, **SWIGLU, block_size=32, accuracy_level=4, zeros=True, tokens=(3,)),
]


@pytest.mark.parametrize("case", CASES, ids=str)
def test_agrees_with_onnxruntime_on_the_cpu_alone_and_once_saved(case):
    model, feed = case.build()
    expected, network = in_onnxruntime(model, feed), lamella.load(model)
    is_rounded = case.attributes.get("accuracy_level") and "block_size" in case.attributes
    tolerance = 5e-3 if is_rounded or expected[0].dtype == np.float16 else 2e-5
    saved = to_model_proto(network).SerializeToString()
    engine = lamella.compile(model, backends=["cpu"], threads=2)
    assert_same(list(engine.run(feed).values()), expected, tolerance)
    assert_same(computed(network, feed), expected, tolerance)
    assert_same(computed(lamella.load(saved), feed), expected, tolerance)
    assert_same(in_onnxruntime(saved, feed), expected, tolerance)


def test_an_expert_that_is_not_chosen_has_no_effect():
    case = mixture(4, **SWIGLU, block_size=32, tokens=(3,))
    case.inputs[1].value[:, 2] = -9
    expected = case.run()
    case.inputs[3][2] = np.nan
    assert_same(case.run(), expected, 0)


def test_quantised_weights_stay_small():
    case = mixture(4, **SWIGLU, block_size=32)
    stored = sum(x.nbytes for x in case.inputs if isinstance(x, np.ndarray))
    network = lamella.load(case.build()[0])
    assert sum(x.value.nbytes for x in network if isinstance(x, Constant)) <= stored


def test_scores_that_are_not_finite_spoil_only_their_own_tokens():
    case = mixture(4, **SWIGLU, block_size=32, tokens=(4,))
    case.inputs[1].value[:3] = np.array([[-np.nan], [np.inf], [-np.inf]])
    model, feed = case.build()
    (y,) = case.run()
    assert np.isnan(y[:3]).all()
    assert_same([y[3]], [computed(lamella.load(model), feed)[0][3]], 2e-5)


@pytest.mark.parametrize(
    ("case", "message"),
    [
        (mixture(k=COUNT + 1), "k is 6, but there are only 5 experts"),
        (mixture(activation_type="tanh"), "activation must be one of"),
        (mixture(activation_type="swiglu"), "swiglu_fusion=1"),
        (mixture(use_sparse_mixer=1), "use_sparse_mixer is for GPUs"),
        (mixture(4, quant_type="fp4"), "must be plain integers"),
        (mixture(4, fc2_expert_weight_bits=8), r"fc2's weights must be uint8 \[5, 64, 32\]"),
        (mixture(4, legacy=True), r"fc1's weights must be uint8 \[5, 32, 32\]"),
    ],
    ids=str,
)
def test_what_cannot_run_is_named(case, message):
    with pytest.raises(LamellaError, match=message):
        case.run()


def tiny_model(folder, name):
    import torch
    import transformers

    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "vocab_size": 272}
    sizes |= {"num_attention_heads": 4, "num_key_value_heads": 2, "num_experts_per_tok": 2}
    sizes |= {"initializer_range": 0.2, "bos_token_id": 256, "eos_token_id": 257, "pad_token_id": 0}
    torch.manual_seed(0)
    if name == "GptOss":
        config = transformers.GptOssConfig(
            **sizes, head_dim=16, num_local_experts=6, sliding_window=8
        )
        model = transformers.GptOssForCausalLM(config)
    else:
        sizes |= {"head_dim": 64, "layer_types": ["linear_attention", "full_attention"]}
        sizes |= {"num_experts": 6, "moe_intermediate_size": 32}
        sizes |= {"shared_expert_intermediate_size": 32, "linear_num_value_heads": 4}
        sizes |= {"linear_key_head_dim": 16, "linear_value_head_dim": 16, "linear_num_key_heads": 2}
        rotary = {"rope_type": "default", "mrope_section": [3, 3, 2], "mrope_interleaved": True}
        sizes["rope_parameters"] = rotary | {"rope_theta": 1e4, "partial_rotary_factor": 0.25}
        vision = {"depth": 1, "hidden_size": 32, "num_heads": 2, "out_hidden_size": 64}
        config = transformers.Qwen3_5MoeConfig(text_config=sizes, vision_config=vision)
        model = transformers.Qwen3_5MoeForConditionalGeneration(config)
    state = model.state_dict()
    for key, value in list(state.items()):
        if name == "GptOss" and key.endswith("_proj"):  # The builder reads its experts as MXFP4.
            count, depth, columns = value.shape
            shape = count, columns, depth // 32
            state[f"{key}_blocks"] = torch.randint(256, (*shape, 16), dtype=torch.uint8)
            state[f"{key}_scales"] = torch.randint(121, 124, shape, dtype=torch.uint8)
    model.save_pretrained(folder, state_dict=state)
    transformers.PreTrainedTokenizerFast(tokenizer_object=byte_tokenizer()).save_pretrained(folder)


@pytest.mark.slow
@pytest.mark.parametrize(("name", "precision"), [("GptOss", "int4"), ("Qwen3.5", "fp32")])
def test_the_genai_builders_models_give_its_tokens(tmp_path, name, precision):
    genai = pytest.importorskip("onnxruntime_genai")  # From the extra `bench`.
    source, built = str(tmp_path / "source"), str(tmp_path / "built")
    tiny_model(source, name)
    options = ["-i", source, "-o", built, "-p", precision, "-e", "cpu", "-c", str(tmp_path)]
    command = [sys.executable, "-m", "onnxruntime_genai.models.builder", *options]
    subprocess.run(
        [*command, "--extra_options", "hf_token=false", "exclude_embeds=false"], check=True
    )

    prompt, oracle = list(range(40, 60)), genai.Model(built)
    parameters = genai.GeneratorParams(oracle)
    parameters.set_search_options(max_length=len(prompt) + 10, do_sample=False)
    generator = genai.Generator(oracle, parameters)
    generator.append_tokens(prompt)
    while not generator.is_done():
        generator.generate_next_token()
    expected = generator.get_sequence(0).tolist()[len(prompt) :]
    model = generate.TextModel(built, backends=["cpu"], threads=2)
    assert list(model.tokens(prompt, max_tokens=10, temperature=0)) == expected
    assert len(set(expected)) > 5
