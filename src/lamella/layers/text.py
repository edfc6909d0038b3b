"""Layers on strings, which are arrays of Python objects, and on tokens."""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from enum import StrEnum, auto
from typing import Any

import numpy as np

from lamella import forks, stopping
from lamella import formula as f
from lamella.errors import InputError, UnsupportedError
from lamella.formula.expression import Expression, Tensor
from lamella.formula.functions import reduce
from lamella.graph import Array, BuiltIn, Descriptions, TensorDescription
from lamella.layers.rules import broadcast_shapes, common_type, require, require_count


class StringConcat(BuiltIn):
    """Each string of the first input followed by the second's. The inputs broadcast."""

    arity = (2, 2)

    def describe(self, inputs: Descriptions) -> list[TensorDescription]:
        dtype = common_type(inputs, "s")
        return [TensorDescription(broadcast_shapes(x.shape for x in inputs), dtype)]

    def forward(self, inputs: Sequence[Array]) -> list[Array]:
        return [np.asarray(inputs[0] + inputs[1], object)]


class StringSplit(BuiltIn):
    """The pieces of each string along a new last axis, padded with "", and how many there are.

    Without a `delimiter`, strings split at runs of white space.
    """

    delimiter: str = ""
    most_splits: int = -1

    output_count = 2

    def describe(self, inputs: Descriptions) -> list[TensorDescription]:
        common_type(inputs, "s")
        return [TensorDescription.unknown(), TensorDescription(inputs[0].shape, np.dtype(np.int64))]

    def forward(self, inputs: Sequence[Array]) -> list[Array]:
        (x,) = inputs
        texts = x.flat if self.delimiter else (text.strip() for text in x.flat)
        rows = [text.split(self.delimiter or None, self.most_splits) for text in texts]
        counts = np.array([len(row) for row in rows], np.int64)
        return [_padded(rows, x.shape, ""), counts.reshape(x.shape)]


class LetterCase(StrEnum):
    NONE = auto()
    LOWER = auto()
    UPPER = auto()


class StringNormalizer(BuiltIn):
    """Drop the `stop_words` from [words] or [1, words], and change the case of the rest.

    If no word is left, one empty string is. The case rules are Unicode's. `locale` is only saved,
    for onnxruntime, which fails without it on a system that lacks en_US.
    """

    case: LetterCase = LetterCase.NONE
    stop_words: Sequence[str] = ()
    case_sensitive: bool = False
    locale: str = ""

    def describe(self, inputs: Descriptions) -> list[TensorDescription]:
        (x,) = inputs
        common_type(inputs, "s")
        fits = x.rank == 1 or (x.rank == 2 and x.shape[0] == 1)
        require(fits, "the input must be [words] or [1, words]")
        return [TensorDescription.unknown()]

    def forward(self, inputs: Sequence[Array]) -> list[Array]:
        key = str if self.case_sensitive else str.lower
        stops = {key(word) for word in self.stop_words}
        words = [word for word in inputs[0].flat if key(word) not in stops]
        if self.case != LetterCase.NONE:
            words = list(map(str.lower if self.case == LetterCase.LOWER else str.upper, words))
        return [np.array(words or [""], object, ndmin=inputs[0].ndim)]


class RegexMatch(BuiltIn):
    r"""Whether each whole string matches `pattern`. \w, \d and \s are ASCII.

    The syntax is RE2's, or Python's for what that lacks, such as lookarounds.
    """

    pattern: str

    def describe(self, inputs: Descriptions) -> list[TensorDescription]:
        common_type(inputs, "s")
        self.matcher()
        return [TensorDescription(inputs[0].shape, np.dtype(np.bool_))]

    def forward(self, inputs: Sequence[Array]) -> list[Array]:
        matches = map(self.matcher(), inputs[0].flat)
        return [np.array([match is not None for match in matches], bool).reshape(inputs[0].shape)]

    def matcher(self) -> Callable[[str], object]:
        try:
            expression = _expression(self.pattern)
        except UnsupportedError:
            # Stored networks may have such patterns. Python would misread a class like [[:alpha:]].
            with suppress(re.error, OverflowError, RecursionError):
                if not re.search(r"\[.*\[:\^?[a-z]+:\]", self.pattern):
                    return re.compile(self.pattern, re.ASCII).fullmatch
            raise
        return lambda text: expression.fullmatch(_utf8(text))


class Tokenizer(BuiltIn):
    """The tokens of each string along a new last axis, padded with `padding`.

    Tokens are the longest matches of `pattern` or, without one, what is left between those of each
    of the `separators` in turn. All are in RE2's syntax. With neither, each character is a token.
    Those under `least_length` characters are dropped. `marks` adds U+0002 before and U+0003 after.
    """

    pattern: str = ""
    separators: Sequence[str] = ()
    least_length: int = 1
    padding: str = ""
    marks: bool = False

    def describe(self, inputs: Descriptions) -> list[TensorDescription]:
        common_type(inputs, "s")
        require(inputs[0].rank in (1, 2), "the input must be [texts] or [rows, texts]")
        require_count(self.least_length, "least_length")
        require(
            not (self.pattern and self.separators), "it takes a pattern or separators, not both"
        )
        self.compiled()
        return [TensorDescription.unknown()]

    def forward(self, inputs: Sequence[Array]) -> list[Array]:
        expressions = self.compiled()
        rows = [self._tokens(text, expressions) for text in inputs[0].flat]
        if self.marks and any(rows):
            rows = [["\x02", *row, "\x03"] for row in rows]
        return [_padded(rows, inputs[0].shape, self.padding)]

    def compiled(self) -> list[Any]:
        return [_expression(x) for x in ([self.pattern] if self.pattern else self.separators)]

    def _tokens(self, text: str, expressions: Sequence[Any]) -> list[str]:
        stopping.check()
        pieces = [text] if expressions else list(text)
        for expression in expressions:
            cut = self._matches if self.pattern else self._gaps
            pieces = [x.decode() for piece in pieces for x in cut(expression, _utf8(piece))]
        return [piece for piece in pieces if len(piece) >= self.least_length]

    def _matches(self, expression: Any, text: bytes) -> Iterator[bytes]:
        place = 0
        while place < len(text) and (match := expression.search(text, place)):
            start, place = match.span()
            if len(match[0].decode()) >= self.least_length:
                yield match[0]
            else:  # A longer match may start inside this one.
                place = _after_character(text, start)

    def _gaps(self, expression: Any, text: bytes) -> Iterator[bytes]:
        place = 0
        while place < len(text):
            match = expression.search(text, place)
            start, end = match.span() if match else (len(text), len(text))
            if len(text[place:start].decode()) >= self.least_length:
                yield text[place:start]
            place = end if end > start else _after_character(text, start)


class MurmurHash(BuiltIn):
    """The 32-bit MurmurHash3 (Appleby, 2011) of each string's UTF-8, or of each number's bytes.

    The result is int32 if `signed`, and uint32 otherwise.
    """

    seed: int = 0
    signed: bool = False

    def describe(self, inputs: Descriptions) -> list[TensorDescription]:
        (x,) = inputs
        fits = common_type(inputs, "sif").hasobject or x.dtype.itemsize in (4, 8)
        require(fits, f"it takes strings, or numbers of 32 or 64 bits, but not {x.dtype}")
        return [TensorDescription(x.shape, np.dtype(np.int32 if self.signed else np.uint32))]

    def forward(self, inputs: Sequence[Array]) -> list[Array]:
        x = inputs[0].ravel()
        if x.dtype.hasobject:
            keys, y = list(map(_utf8, x)), np.empty(x.size, np.uint32)
            lengths = np.array(list(map(len, keys)))
            for length in set(lengths.tolist()):
                (places,) = np.nonzero(lengths == length)
                data = np.frombuffer(b"".join(keys[place] for place in places), np.uint8)
                y[places] = self._hashed(data.reshape(len(places), length))
        else:
            y = self._hashed(x.view(np.uint8).reshape(x.size, x.itemsize))
        return [y.view(np.int32 if self.signed else np.uint32).reshape(inputs[0].shape)]

    def _hashed(self, rows: Array) -> Array:
        count, length = rows.shape
        words = np.pad(rows, ((0, 0), (0, -length % 4))).view("<u4") * 0xCC9E2D51
        words = (words << 15 | words >> 17) * 0x1B873593
        state: Array = np.full(count, int(self.seed) % 2**32, np.uint32)
        for index, word in enumerate(words.T):
            state ^= word
            if index < length // 4:  # A last, partial word is not mixed.
                state = (state << 13 | state >> 19) * 5 + 0xE6546B64
        state ^= length
        for shift, factor in ((16, 0x85EBCA6B), (13, 0xC2B2AE35), (16, 1)):
            state = (state ^ state >> shift) * factor
        return state


def _expression(pattern: str) -> Any:
    """RE2 is the syntax that ONNX names, and it never backtracks, whatever pattern a file has."""
    with forks.delay():
        import re2

    options = re2.Options()
    options.longest_match, options.never_capture, options.log_errors = True, True, False
    try:
        return re2.compile(_utf8(pattern), options)
    except re2.error as error:
        reason = error.args[0].decode(errors="replace")
        raise UnsupportedError(
            f"the pattern {pattern!r} cannot be read ({reason}); write it in RE2's syntax"
        ) from None


def _utf8(text: str) -> bytes:
    try:
        return text.encode()
    except UnicodeEncodeError:
        raise InputError(f"the text {text!r:.60} is not valid Unicode") from None


def _after_character(text: bytes, start: int) -> int:
    """UTF-8's continuation bytes start with the bits 10."""
    return next((i for i in range(start + 1, len(text)) if text[i] >> 6 != 2), len(text))


def _padded(rows: Sequence[list[str]], shape: Sequence[int], padding: str) -> Array:
    width = max(map(len, rows), default=0)
    pieces = np.array([row + [padding] * (width - len(row)) for row in rows], object)
    return pieces.reshape(*shape, width)


class NGramCount(BuiltIn):
    """How often each of the `grams` occurs along the last axis, as float32 [..., len(grams)].

    A gram's tokens may lie evenly apart, with up to `most_skips` others between neighbours.
    The entry of `grams` for a column that counts nothing is empty.
    """

    grams: Sequence[tuple[int | str, ...]]
    most_skips: int = 0

    def describe(self, inputs: Descriptions) -> list[TensorDescription]:
        (x,) = inputs
        kinds = {"s" if isinstance(gram[0], str) else "i" for gram in self.grams if gram}
        common_type(inputs, "".join(kinds) or "is")
        require(x.rank in (1, 2), "the input must be [tokens] or [rows, tokens]")
        require(self.most_skips >= 0, f"most_skips cannot be negative, but is {self.most_skips}")
        return [TensorDescription((*x.shape[:-1], len(self.grams)), np.dtype(np.float32))]

    def forward(self, inputs: Sequence[Array]) -> list[Array]:
        (x,) = inputs
        columns = {gram: column for column, gram in enumerate(self.grams) if gram}
        steps = range(1, min(self.most_skips, x.shape[-1]) + 2)
        patterns = {(len(gram), step if gram[1:] else 1) for gram in columns for step in steps}
        counts = np.zeros((*x.shape[:-1], len(self.grams)), np.float32)
        for tokens, row in zip(np.atleast_2d(x).tolist(), np.atleast_2d(counts), strict=True):
            for length, step in patterns:
                for gram in zip(*(tokens[i * step :] for i in range(length)), strict=False):
                    if gram in columns:
                        row[columns[gram]] += 1
        return [counts]


class Lookup(BuiltIn):
    """Inputs: data and a vector of keys. Each element's last place among the keys, or -1."""

    arity = (2, 2)

    def describe(self, inputs: Descriptions) -> list[TensorDescription]:
        common_type(inputs)
        require(inputs[1].rank == 1, "the keys must be a vector")
        return [TensorDescription(inputs[0].shape, np.dtype(np.int64))]

    def forward(self, inputs: Sequence[Array]) -> list[Array]:
        def items(x: Array) -> list[object]:
            # NaN equals nothing, so None stands for it.
            return [item if item == item else None for item in x.ravel().tolist()]

        places = {key: place for place, key in enumerate(items(inputs[1]))}
        found = [places.get(item, -1) for item in items(inputs[0])]
        return [np.array(found, np.int64).reshape(inputs[0].shape)]

    def formula(self, inputs: Sequence[Tensor], described: Descriptions) -> list[Tensor] | None:
        x, keys = inputs

        def element(indices: tuple[Expression, ...]) -> Expression:
            def candidate(place: tuple[Expression, ...]) -> Expression:
                item, key = x[indices], keys[place]
                found = f.equal(item, key) | ~(f.equal(item, item) | f.equal(key, key))
                return f.where(found, place[0], -1)

            return f.maximum(reduce("maximum", keys.shape, candidate), -1)

        return None if x.dtype.hasobject else [Tensor(x.shape, np.dtype(np.int64), element)]


class CategoryMap(BuiltIn):
    """Strings to the `integers` at their places, or integers to the `strings`, by the input."""

    strings: Sequence[str]
    integers: Sequence[int]
    default_string: str = "_Unused"
    default_integer: int = -1

    def describe(self, inputs: Descriptions) -> list[TensorDescription]:
        counts = len(self.strings), len(self.integers)
        require(counts[0] == counts[1], "it has {} strings, but {} integers".format(*counts))
        dtype = np.int64 if common_type(inputs, "is").hasobject else object
        return [TensorDescription(inputs[0].shape, np.dtype(dtype))]

    def forward(self, inputs: Sequence[Array]) -> list[Array]:
        (x,), items = inputs, inputs[0].ravel().tolist()
        if x.dtype.hasobject:
            numbers = dict(zip(self.strings, self.integers, strict=True))
            y = np.array([numbers.get(item, self.default_integer) for item in items], np.int64)
        else:
            names = dict(zip(self.integers, self.strings, strict=True))
            y = np.array([names.get(item, self.default_string) for item in items], object)
        return [y.reshape(x.shape)]
