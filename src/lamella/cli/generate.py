"""`lamella generate`: a language model's text, as it comes."""

import re
import sys
import time
from collections.abc import Iterable, Iterator
from typing import Annotated

import typer

from lamella.cli import options
from lamella.cli.display import note, progress_display
from lamella.cli.options import option
from lamella.errors import InputError
from lamella.generate.text import MAX_TOKENS, TextModel
from lamella.text import counted, decode, duration, plain

_CONTROL = re.compile("[\0-\x08\x0b-\x1f\x7f-\x9f]")


def generate(
    model: Annotated[str, typer.Argument(help="A model's folder, or hf://owner/repo.")],
    compiling: options.Compiling,
    prompt: Annotated[str, typer.Argument(help="Text, or - to read standard input.")] = "-",
    system: Annotated[str | None, option("TEXT", "A chat model's system message.")] = None,
    raw: Annotated[
        bool, typer.Option("--raw", help="Continue the prompt, without the chat template.")
    ] = False,
    max_tokens: Annotated[int, option("N", "The most tokens to write.", min=0)] = MAX_TOKENS,
    temperature: Annotated[float | None, option("X", "0 takes the likeliest.", min=0)] = None,
    top_k: Annotated[int | None, option("K", "Sample from the K likeliest.", min=0)] = None,
    top_p: Annotated[
        float | None, option("P", "Sample from the likeliest that add up to P.", min=0, max=1)
    ] = None,
    repetition_penalty: Annotated[
        float | None, option("X", "Above 1, tokens that have occurred are less likely.")
    ] = None,
    seed: Annotated[int | None, option("N", "Makes sampling repeatable.", min=0)] = None,
    stop: Annotated[
        list[str] | None, option("TOKEN", "Stop at this token's text too. Repeatable.")
    ] = None,
    variant: Annotated[str | None, option("NAME", "Such as q4, for model_q4.onnx.")] = None,
    context_length: Annotated[
        int | None, option("N", "In place of the model's configured one.", min=1)
    ] = None,
) -> None:
    """Write a language model's answer to a prompt, or its continuation.

    A model with a chat template gets the prompt as the user's message. Sampling is as the model's
    configuration has it, unless an option says otherwise.

    Example: lamella generate smollm2 "Why is the sky blue?"
    """
    if raw and system is not None:
        raise InputError("--system needs the chat template, which --raw leaves out; drop one")
    if prompt == "-":
        if sys.stdin is None or sys.stdin.isatty():
            raise InputError("give a prompt after the model, or pipe one in")
        prompt = decode(sys.stdin.buffer.read()).removesuffix("\n")

    began = time.perf_counter()
    with progress_display() as progress:
        arguments = compiling.arguments() | {"context_length": context_length}
        language = TextModel(model, variant=variant, progress=progress, **arguments)
    is_chat = system is not None or (language.has_chat_template and not raw)
    turns = (("system", system), ("user", prompt))
    messages = [{"role": role, "content": text} for role, text in turns if text is not None]
    given = language.encode(messages if is_chat else prompt)
    tokens = language.tokens(
        given,
        max_tokens=max_tokens,
        temperature=temperature,
        top_k=top_k,
        top_p=top_p,
        repetition_penalty=repetition_penalty,
        seed=seed,
        stop_tokens=[*language.stop_tokens, *(stop or ())],
    )
    times: list[float] = []
    before = () if is_chat or language.has_encoder else given
    for piece in language.decode(_timed(tokens, times), after=before):
        # Control characters could command a terminal. A file or a pipe gets the text unchanged.
        shown = _CONTROL.sub(lambda x: plain(x[0]), piece) if sys.stdout.isatty() else piece
        print(shown, end="", flush=True)
    print()

    summary = counted(len(times), "token")
    if times:
        summary += f", the first after {duration(times[0] - began)}"
    if times[1:]:
        summary += f" and then {(len(times) - 1) / (times[-1] - times[0]):.1f} a second"
    if len(times) == max_tokens:
        summary += "; stopped by --max-tokens"
    elif len(times) + (1 if language.has_encoder else len(given)) == language.context_length:
        summary += "; stopped at the end of the model's context"
    note(summary)


def _timed(tokens: Iterable[int], times: list[float]) -> Iterator[int]:
    for token in tokens:
        times.append(time.perf_counter())
        yield token
