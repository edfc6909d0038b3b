"""A language model: a prompt in, and text out as it comes."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from numbers import Integral
from typing import TYPE_CHECKING, Any, TypedDict, Unpack

import numpy as np

from lamella.errors import InputError, ModelError, UnsupportedError
from lamella.formats.sources import Location
from lamella.generate.chat import ChatTemplate, Messages
from lamella.generate.decoder import Decoder
from lamella.generate.folder import Folder
from lamella.generate.sampling import Sampling, check_number
from lamella.text import suggestion

if TYPE_CHECKING:
    from tokenizers import Tokenizer

MAX_TOKENS = 256
_CONTEXT_KEYS = (
    "context_length",
    "max_position_embeddings",
    "n_positions",
    "max_seq_len",
    "max_sequence_length",
    "seq_length",
)


class Settings(TypedDict, total=False):
    """How to generate. What is left out, or None, is as the model's configuration has it."""

    max_tokens: int | None
    temperature: float | None
    top_k: int | None
    top_p: float | None
    repetition_penalty: float | None
    seed: int | None
    stop_tokens: Iterable[int | str] | None


class TextModel:
    """A decoder-only or encoder-decoder model, from a folder or `hf://owner/repo`.

    `variant` chooses files such as model_q4.onnx, `context_length` replaces the configured one, and
    the other options are `lamella.compile`'s. Streams are independent, on any threads.
    """

    def __init__(
        self,
        source: Location,
        *,
        variant: str | None = None,
        context_length: int | None = None,
        **options: Any,
    ) -> None:
        if context_length is not None:
            check_number("context_length", context_length, Integral, 1)
        self._folder = folder = Folder(source, variant)
        self.context_length = context_length or folder.number(*_CONTEXT_KEYS)
        _check_architectures(folder)
        folder.graphs()  # If both are missing, the graph is the one to ask for.
        folder.tokenizer_file()
        self._template = ChatTemplate(folder)
        self._decoder = decoder = Decoder(folder, **options)
        self.tokenizer = folder.tokenizer()  # Last, or its memory would add to the compiler's.
        self._vocabulary = decoder.vocabulary or self.tokenizer.get_vocab_size()
        self.stop_tokens = tuple(self._configured("eos_token"))
        self._opening = []  # What an encoder-decoder's answer starts with.
        if decoder.encoder:
            inputs = {spec.name for spec in decoder.encoder.inputs}
            if others := inputs - {"input_ids", "attention_mask", "position_ids"}:
                raise UnsupportedError(
                    f"the encoder in {folder.location} reads {min(others)!r}, not text; "
                    "for speech, use SpeechModel or `lamella transcribe`"
                )
            self._opening = (folder.numbers("decoder_start_token_id") or self._bos())[:1]
            if not self._opening:
                raise ModelError(
                    f"{folder.location} sets no decoder_start_token_id; copy its config.json"
                )

    @property
    def has_chat_template(self) -> bool:
        return self._template.source is not None

    @property
    def has_encoder(self) -> bool:
        """If so, an encoder reads the prompt, and the answer is a text of its own."""
        return self._decoder.encoder is not None

    def encode(self, prompt: str | Messages, **variables: Any) -> list[int]:
        """The tokens of text, or of messages in the chat template, which also gets `variables`."""
        if not isinstance(prompt, str | list | tuple):
            raise InputError(f"a prompt is text or a list of messages, but this is {prompt!r:.80}")
        is_text = isinstance(prompt, str)
        text = prompt if isinstance(prompt, str) else self._template.render(prompt, variables)
        _check_unicode(text, "the prompt")
        # A template writes the special tokens itself.
        return list(self.tokenizer.encode(text, add_special_tokens=is_text).ids) or self._bos()

    def stream(self, prompt: str | Messages, **settings: Unpack[Settings]) -> Iterator[str]:
        """The text that continues a string, or answers chat messages, a piece at a time."""
        tokens = self.encode(prompt)
        continues = isinstance(prompt, str) and not self.has_encoder
        return self.decode(self.tokens(tokens, **settings), after=tokens if continues else ())

    def decode(self, tokens: Iterable[int], after: Sequence[int] = ()) -> Iterator[str]:
        """The text of tokens as they come, in whole characters. They follow those in `after`."""
        return _pieces(self.tokenizer, tokens, list(after))

    def tokens(self, prompt: Iterable[int], **settings: Unpack[Settings]) -> Iterator[int]:
        """The tokens that follow, up to a stop token, `max_tokens` or the end of the context."""
        for name in settings.keys() - Settings.__annotations__.keys():
            known = f"the settings are {', '.join(Settings.__annotations__)}"
            advice = suggestion(name, Settings.__annotations__, known)
            raise InputError(f"there is no setting {name!r}{advice}")
        given: dict[str, Any] = {name: x for name, x in settings.items() if x is not None}
        count, seed = given.pop("max_tokens", MAX_TOKENS), given.pop("seed", None)
        check_number("max_tokens", count, Integral, 0)
        check_number("seed", 0 if seed is None else seed, Integral, 0)
        stops = self._stops(given.pop("stop_tokens")) if "stop_tokens" in given else None
        sampling, tokens = self._sampling(given), self._checked(prompt, "the prompt")
        if not tokens:
            raise InputError("the prompt is empty, and the model has no token to start from")
        if limit := self.context_length:
            most = limit if self.has_encoder else limit - 1
            if len(tokens) > most:
                raise InputError(
                    f"the prompt is too long: it has {len(tokens)} tokens, but the model's context "
                    f"of {limit} leaves room for {most}; shorten it"
                )
            count = min(count, limit - len(self._opening or tokens))
        stops = [*self.stop_tokens] if stops is None else stops
        return self._generate(tokens, count, sampling, seed, stops)

    def _generate(
        self, prompt: list[int], count: int, sampling: Sampling, seed: int | None, stops: list[int]
    ) -> Iterator[int]:
        decoder, folder = self._decoder, self._folder
        random = np.random.default_rng(seed) if sampling.temperature else None  # A slow import.
        decoding = decoder.start(decoder.encode(prompt) if self.has_encoder else None)
        suppressed, ends = self._valid("suppress_tokens"), self._valid("eos_token_id")
        forced, shortest = self._valid("forced_bos_token_id"), folder.number("min_length") or 0
        gram, new = folder.number("no_repeat_ngram_size"), self._opening or prompt
        phrases = self._barred_phrases()
        for _ in range(count):
            logits, tokens = decoding.feed(new), decoding.tokens
            barred = suppressed + (ends if len(tokens) < shortest else [])
            barred += [x[-1] for x in phrases if tokens[len(tokens) - len(x) + 1 :] == x[:-1]]
            if barred := barred + (_repeating(tokens, gram) if gram else []):
                logits[barred] = -np.inf
            is_forced = forced and len(tokens) == 1
            new = forced[:1] if is_forced else [sampling.choose(logits, tokens, random)]
            if new[0] in stops:
                return
            yield new[0]

    def _barred_phrases(self) -> list[list[int]]:
        """As in transformers, an end token alone is never among them."""
        listed = self._folder.config.get("bad_words_ids")
        listed = listed if isinstance(listed, list) else []
        phrases = (self._checked(x, "bad_words_ids") for x in listed)
        return [x for x in phrases if x and (x[1:] or x[0] not in self.stop_tokens)]

    def _sampling(self, given: Mapping[str, Any]) -> Sampling:
        config = self._folder.config
        neutral: dict[str, Any] = {"top_k": 0, "top_p": 1, "repetition_penalty": 1}
        own = {name: config.get(name, x) for name, x in neutral.items()}
        # To ask for top-k or top-p is to ask for sampling.
        samples = config.get("do_sample") or "top_k" in given or "top_p" in given
        own["temperature"] = config.get("temperature", 1) if samples else 0
        return Sampling(**{**own, **given})

    def _stops(self, given: object) -> list[int]:
        stops = [given] if isinstance(given, str) or not isinstance(given, Iterable) else [*given]
        for at, stop in enumerate(stops):
            if isinstance(stop, str):
                _check_unicode(stop, "a stop token")
                found = self.tokenizer.encode(stop, add_special_tokens=False).ids
                known = self.tokenizer.token_to_id(stop)
                if known is None and len(found) != 1:
                    raise InputError(f"the stop token {stop!r} is {len(found)} tokens, not one")
                stops[at] = found[0] if known is None else known
        return self._checked(stops, "stop_tokens")

    def _checked(self, tokens: object, what: str) -> list[int]:
        if isinstance(tokens, str | bytes) or not np.iterable(tokens):
            raise InputError(f"{what} must be a list of token ids, but is {tokens!r:.60}")
        ids = list(tokens)
        for x in ids:
            is_whole = type(x) is int or isinstance(x, np.integer)
            if not (is_whole and 0 <= x < self._vocabulary):
                raise InputError(
                    f"{what} holds {x!r:.60}, but the model's tokens are the whole numbers "
                    f"from 0 to {self._vocabulary - 1}"
                )
        return list(map(int, ids))

    def _valid(self, key: str) -> list[int]:
        return [x for x in self._folder.numbers(key) if 0 <= x < self._vocabulary]

    def _configured(self, name: str) -> list[int]:
        """A special token's ids in the model's configuration, or else in the tokeniser's."""
        text = self._template.special_tokens.get(name)
        token = None if text is None else self.tokenizer.token_to_id(text)
        return self._valid(f"{name}_id") or ([] if token is None else [token])

    def _bos(self) -> list[int]:
        return self._configured("bos_token")[:1]


def _check_unicode(text: str, what: str) -> None:
    """Bytes that the terminal's encoding lacks reach Python as lone surrogates."""
    try:
        text.encode()
    except UnicodeError as error:
        raise InputError(f"{what} is not valid Unicode: {error}") from None


def _check_architectures(folder: Folder) -> None:
    """These heads give logits for each position too, so the graph does not tell them apart."""
    names = folder.config.get("architectures")
    for name in map(str, names if isinstance(names, list) else ()):
        if name.endswith(("ForMaskedLM", "ForTokenClassification")):
            raise UnsupportedError(
                f"{folder.location} holds a {name}, which does not predict the next token; "
                "run its graph with lamella.compile or `lamella run`"
            )


def _repeating(tokens: list[int], size: int) -> list[int]:
    """The tokens that would complete an n-gram of this size for the second time."""
    tail, starts = tokens[len(tokens) - size + 1 :], range(len(tokens) - size + 1)
    return [tokens[at + size - 1] for at in starts if tokens[at : at + size - 1] == tail]


def _pieces(tokenizer: "Tokenizer", tokens: Iterable[int], window: list[int]) -> Iterator[str]:
    """A token's text depends on those before it, so each is decoded along with the last piece's.

    The library's DecodeStream does the same, but raises where a model writes invalid UTF-8.
    """
    shown, start = tokenizer.decode(window), len(window)
    text = shown
    for token in tokens:
        window.append(token)
        text = tokenizer.decode(window)
        if len(text) > len(shown) and not text.endswith("\N{REPLACEMENT CHARACTER}"):
            # One bad byte can make a whole run of bytes invalid, even those that were shown.
            yield text[len(shown) :] if text.startswith(shown) else tokenizer.decode(window[start:])
            window = window[start:]
            shown = text = tokenizer.decode(window)
            start = len(window)
    if rest := text[len(shown) :].rstrip("\N{REPLACEMENT CHARACTER}"):
        yield rest
