"""Strings and n-grams."""

from lamella import layers
from lamella.errors import UnsupportedError
from lamella.formats.construction import Outputs
from lamella.formats.onnx.node import OPERATORS, OnnxNode, microsoft, operator
from lamella.layers.rules import require
from lamella.layers.text import LetterCase

_MOST_COLUMNS = 1 << 24

OPERATORS.layer("StringConcat", 2, lambda _: layers.StringConcat())


@operator("StringSplit")
def string_split(node: OnnxNode) -> Outputs:
    layer = layers.StringSplit(node.text("delimiter", ""), node.integer("maxsplit", -1))
    return node.add_many(layer, node.input(0))


@operator("StringNormalizer")
def string_normalizer(node: OnnxNode) -> Outputs:
    # These languages pair i and I differently from Unicode's default, which Python follows.
    if node.text("locale", "").lower().startswith(("tr", "az", "lt", "turkish")):
        raise UnsupportedError(
            f"the case rules of the locale {node.text('locale')!r} are not known"
        )
    case = LetterCase(node.choice("case_change_action", ["NONE", "LOWER", "UPPER"], "NONE").lower())
    stops, sensitive = node.texts("stopwords", ()), node.flag("is_case_sensitive")
    layer = layers.StringNormalizer(case, stops, sensitive, node.text("locale", ""))
    return node.add(layer, node.input(0))


@operator("RegexFullMatch")
def regex_full_match(node: OnnxNode) -> Outputs:
    layer = layers.RegexMatch(node.text("pattern", ""))
    layer.matcher()  # So that a pattern which cannot run is listed with the other blockers.
    return node.add(layer, node.input(0))


@microsoft("Tokenizer")
def tokenizer(node: OnnxNode) -> Outputs:
    pattern, separators = node.text("tokenexp", ""), node.texts("separators", ())
    require(bool(pattern or separators), "it needs a tokenexp or separators")
    layer = layers.Tokenizer(
        "" if separators or pattern == "." else pattern,  # "." takes line breaks too.
        () if separators == ("",) else separators,
        node.count("mincharnum"),
        node.text("pad_value"),
        node.flag("mark"),
    )
    layer.compiled()
    return node.add(layer, node.input(0))


@microsoft("MurmurHash3")
def murmur_hash(node: OnnxNode) -> Outputs:
    layer = layers.MurmurHash(node.integer("seed", 0), not node.flag("positive", True))
    return node.add(layer, node.input(0))


@operator("TfIdfVectorizer")
def tf_idf(node: OnnxNode) -> Outputs:
    pool: tuple[int | str, ...] = node.texts("pool_strings", ()) or node.integers("pool_int64s")
    starts, columns = node.integers("ngram_counts"), node.integers("ngram_indexes")
    grams = []
    for length, (start, end) in enumerate(zip(starts, (*starts[1:], len(pool)), strict=False), 1):
        fits = 0 <= start <= end <= len(pool) and (end - start) % length == 0
        require(fits, f"ngram_counts does not cut whole {length}-grams out of the pool")
        grams += [pool[place : place + length] for place in range(start, end, length)]
    weights = node.numbers("weights", ()) or (1.0,) * len(columns)
    require(
        len(grams) == len(columns) == len(weights) > 0,
        f"ngram_indexes and weights must have one entry for each of the {len(grams)} n-grams",
    )
    require(
        min(columns) >= 0 and max(columns) < _MOST_COLUMNS,
        f"ngram_indexes must lie from 0 to {_MOST_COLUMNS - 1}",
    )
    if len(set(columns)) < len(columns):
        raise UnsupportedError("two n-grams share a column")

    lengths = range(node.integer("min_gram_length"), node.integer("max_gram_length") + 1)
    counted: list[tuple[int | str, ...]] = [()] * (max(columns) + 1)
    factors = [0.0] * len(counted)
    for gram, column, weight in zip(grams, columns, weights, strict=True):
        counted[column], factors[column] = gram if len(gram) in lengths else (), weight
    layer = layers.NGramCount(tuple(counted), node.integer("max_skip_count"))
    counts, mode = node.add(layer, node.input(0)), node.choice("mode", ["TF", "IDF", "TFIDF"])
    if mode == "IDF":
        counts = node.apply("minimum", counts, 1)
    return counts if mode == "TF" else node.apply("multiply", counts, node.constant(factors))
