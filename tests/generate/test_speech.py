"""SpeechModel, on a model that recites scripts, so that the right segments are known."""

import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import lamella
from lamella import InputError, ModelError, UnsupportedError
from lamella.generate import SpeechModel
from tests.support.scripted_whisper import END, RATE, sound, write

ENGLISH = ["<|en|>", "?"]  # The language and the task are fed, whatever the model says.
FRENCH = [{"<|en|>": 3, "<|fr|>": 4, "one": 9}, "?"]
COUNTING = [*FRENCH, 0, "un", 1.5, 2, "deux", "three", 4, END]
COUNTED = [(0, 1.5, " un"), (2, 4, " deux three")]


def heard(model, audio, *arguments, **options):
    return [(x.start, x.end, x.text) for x in model.transcribe(audio, *arguments, **options)]


def silence(seconds):
    return np.zeros(round(seconds * RATE), np.float32)


@pytest.fixture
def reciting(tmp_path):
    """Without kernels, which take longer to build than these models take to run."""
    return lambda *scripts, **options: SpeechModel(
        write(tmp_path, *scripts, **options), backends=["reference"]
    )


@pytest.mark.parametrize(("form", "bands"), [("merged", 80), ("split", 128)])
def test_segments_languages_and_tasks(form, bands, tmp_path):
    model = SpeechModel(write(tmp_path, COUNTING, form=form, bands=bands), threads=1)
    audio = sound(0, 5)
    assert heard(model, audio) == COUNTED
    assert {x.language for x in model.transcribe(audio)} == {"fr"}
    assert {x.language for x in model.transcribe(audio, "EN")} == {"en"}
    assert heard(model, audio, translate=True)[0] == (0, 1.5, " one")
    assert heard(model, audio, prompt="Ada")[1] == (2, 4, " Ada three")
    assert heard(model, (audio * 32767).astype(np.int16)[:, None]) == COUNTED
    assert [x.name for x in model._decoder.encoder.outputs] == ["last_hidden_state"]
    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(heard, [model] * 3, [audio] * 3)) == [COUNTED] * 3


def test_an_english_only_model_gets_no_language_and_no_task(reciting):
    model = reciting([0, "one", 1, END], is_multilingual=False)
    assert model.languages == ("en",)
    assert heard(model, sound(0, 2)) == heard(model, sound(0, 2), "en") == [(0, 1, " one")]
    with pytest.raises(InputError, match="knows only English"):
        model.transcribe(sound(0, 2), translate=True)
    with pytest.raises(InputError, match="no language 'fr'; it has en"):
        model.transcribe(sound(0, 2), "fr")


def test_the_timestamp_rules_overrule_the_model(reciting):
    script = [
        {"one": 9, END: 9, 1.02: 8, 1: 5},  # The first token is a time within one second.
        {2: 9, "♪": 8, "<|fr|>": 7, "one": 5},  # Text follows a start, unless it is suppressed.
        {0.5: 9, 1: 9, "two": 5},  # An end is after its start.
        {"one": 5, 2: 4.5, 2.02: 4.6, 2.04: 4.5},  # The times together outweigh the text.
        {"one": 9, 2: 8, 2.02: 5},  # A start follows an end, and not before it.
        "three",
        9,  # The audio ends earlier.
    ]
    expected = [(1, 2.02, " one two"), (2.02, 3, " three")]
    assert heard(reciting(ENGLISH + script), sound(0, 3)) == expected


def test_a_window_starts_where_the_last_whole_segment_ends(reciting):
    model = reciting([*FRENCH, 0, "un", 20, 20, "three", END], [*ENGLISH, 0, "two", 15, END])
    segments = list(model.transcribe(np.concatenate([sound(0, 20), sound(1, 15)])))
    assert [(x.start, x.end, x.text) for x in segments] == [(0, 20, " un"), (20, 35, " two")]
    assert segments[1].language == "fr"


def test_windows_overlap_where_a_word_could_be_cut_off(reciting):
    model = reciting([*ENGLISH, 0, "one", 3, END], [*ENGLISH, 1, "two", END])
    audio = np.concatenate([sound(0, 28), sound(1, 4)])
    assert heard(model, audio) == [(0, 3, " one"), (29, 32, " two")]


def test_silence_is_skipped_and_gets_no_words(reciting):
    model = reciting(COUNTING)
    assert heard(model, silence(0)) == heard(model, silence(65)) == []
    audio = np.concatenate([silence(47), sound(0, 1.5), silence(40)])
    assert heard(model, audio) == [(46.75, 48.25, " un")]


@pytest.mark.parametrize("level", [1e-3, 0.3])
def test_steady_noise_gets_no_words(level, reciting):
    model, time = reciting(*[COUNTING] * 4), np.arange(10 * RATE) / RATE
    noise = np.random.default_rng(0).normal(0, level, len(time))
    assert heard(model, noise) == heard(model, level * np.sin(314 * time)) == []
    assert heard(model, noise + level * sound(0, 10) * 2) == COUNTED


def test_words_must_outweigh_the_models_doubt(reciting):
    doubt, unsure = [{"<|nospeech|>": 6, "<|en|>": 5}, "?"], {"one": 5.5, "two": 5}
    scripts = [*doubt, 0, unsure], [*doubt, 0, "one"], [*ENGLISH, 0, unsure]
    model = reciting(*scripts, [*doubt, 0, *[unsure] * 16])
    assert [len(heard(model, sound(script, 2))) for script in range(4)] == [0, 1, 1, 1]


@pytest.mark.parametrize(
    "loop",
    [
        [0, *[{"one": 5, 3: 0}, {"two": 5, 3: 0}] * 38],
        [x for n in range(9) for x in (3 * n, *["one", "two"] * 3, 3 * n + 3)],
    ],
)
def test_a_loop_is_cut_and_hides_no_later_speech(loop, reciting):
    model = reciting(ENGLISH + loop, [*ENGLISH, 0, "three", 2])
    first, second = heard(model, np.concatenate([sound(0, 3), sound(1, 26)]))
    assert first == (0, 3, " one two" * (3 if loop[1] == "one" else 1))
    assert second == (3, 5, " three")


def test_a_window_that_fills_the_context_goes_on_in_the_next(reciting):
    words = [str(x) for x in np.random.default_rng(0).choice(["one", "two", "three"], 80)]
    model = reciting([*ENGLISH, 0, "un", 3, 3, *words], [*ENGLISH, 0, "deux", 2])
    audio = np.concatenate([sound(0, 3), sound(1, 4)])
    assert heard(model, audio) == [(0, 3, " un"), (3, 5, " deux")]


def test_a_variant_in_a_subfolder(tmp_path):
    write(tmp_path / "onnx", COUNTING)
    write(tmp_path / "onnx", [*ENGLISH, 0, "two", 1], variant="_quantized")
    for name in ("config.json", "tokenizer.json"):
        (tmp_path / "onnx" / name).rename(tmp_path / name)
    model = SpeechModel(tmp_path, variant="quantized", backends=["reference"])
    assert heard(model, sound(0, 5)) == [(0, 1, " two")]


def test_bad_arguments_are_refused_before_the_first_segment(reciting):
    model, audio = reciting(COUNTING), sound(0, 1)
    for arguments, message in [
        ({"audio": "missing.wav"}, "no such file"),
        ({"audio": np.stack([audio, audio])}, r"shape \[2, 16000\]"),
        ({"audio": audio * np.nan}, "NaN"),
        ({"audio": audio * 32767}, "16-bit values / 32768"),
        ({"audio": audio.astype(np.int32)}, "is int32"),
        ({"audio": b"RIFF"}, "cannot transcribe this bytes"),
        ({"audio": audio, "language": "French"}, "it has en, fr"),
        ({"audio": audio, "prompt": "one " * 40}, "too long"),
        ({"audio": audio, "prompt": "<|fr|>"}, "control token"),
        ({"audio": audio, "prompt": 3}, "must be Unicode text"),
    ]:
        with pytest.raises(InputError, match=message):
            model.transcribe(**arguments)


def test_bad_folders(tmp_path):
    def refused(error, message):
        with pytest.raises(error, match=message):
            SpeechModel(tmp_path, backends=["reference"])

    write(tmp_path, COUNTING)
    with pytest.raises(UnsupportedError, match="use SpeechModel"):
        lamella.generate.TextModel(tmp_path, backends=["reference"])
    for config, message in [({"feature_size": 128}, "80 mel bins"), ({"n_fft": 0}, "sets n_fft")]:
        (tmp_path / "preprocessor_config.json").write_text(json.dumps(config))
        refused(ModelError, message)
    tokenizer = tmp_path / "tokenizer.json"
    tokenizer.write_bytes(tokenizer.read_bytes().replace(b"notimestamps", b"other"))
    refused(UnsupportedError, "no token <.notimestamps.>")
    (tmp_path / "encoder_model.onnx").unlink()
    refused(UnsupportedError, "no encoder_model.onnx")


def test_logits_that_are_not_finite_are_an_error(reciting):
    with pytest.raises(ModelError, match="not finite"):
        heard(reciting([*ENGLISH, 0, {"one": np.nan}]), sound(0, 1))
