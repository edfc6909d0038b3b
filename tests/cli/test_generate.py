"""`lamella generate` on a tiny model."""

import io
import sys

import pytest

from lamella.generate import TextModel
from tests.support.language_models import byte_tokenizer, greedy, write_folder

GENERATE = "generate chat --backends reference --max-tokens 6"


@pytest.fixture(autouse=True)
def _chat(folder):
    write_folder(folder / "chat")


def answer(prompt):
    tokenizer = byte_tokenizer()
    return tokenizer.decode(greedy(tokenizer.encode(prompt).ids, 6)).rstrip("\ufffd") + "\n"


@pytest.mark.parametrize(
    ("arguments", "prompt"),
    [
        ("Hi", "<s><user>user: Hi\nanswer:"),
        ("Hi --system Be", "<s><user>system: Be\n<user>user: Hi\nanswer:"),
        ("Hi --raw", "Hi"),
        ("--raw", "é"),
    ],
)
def test_it_prints_the_text_alone(lamella, monkeypatch, arguments, prompt):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO("é\r\n".encode("utf-16"))))
    code, out, err = lamella(f"{GENERATE} {arguments}")
    assert (code, out) == (0, answer(prompt))
    assert err.startswith("6 tokens") and "stopped by --max-tokens" in err


def test_a_seed_repeats_and_a_full_context_is_told(lamella):
    first, second, other = (lamella(f"{GENERATE} Hi --temperature 2 --seed {n}") for n in (1, 1, 2))
    assert first.out == second.out != other.out
    assert "end of the model's context" in lamella(f"{GENERATE} Hi --raw --context-length 4").err


def test_a_closed_standard_input_is_no_prompt(lamella, monkeypatch):
    monkeypatch.setattr(sys, "stdin", None)
    code, _, err = lamella("generate chat")
    assert code == 1 and "give a prompt" in err


def test_a_terminal_gets_no_control_characters(lamella, monkeypatch):
    monkeypatch.setattr(TextModel, "decode", lambda *_, **__: ["\x1b[2J\ta\n"])
    assert lamella(f"{GENERATE} Hi").out == "\x1b[2J\ta\n\n"
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    assert lamella(f"{GENERATE} Hi").out == "\\x1b[2J\ta\n\n"


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (f"{GENERATE} {'x' * 50}", "the prompt is too long"),
        (f"{GENERATE} Hi --raw --system Be", "drop one"),
        ("generate absent Hi", "'absent' is not a folder"),
    ],
)
def test_a_mistake_gets_one_message(lamella, line, message):
    code, out, err = lamella(line)
    assert (code, out) == (1, "") and message in err
