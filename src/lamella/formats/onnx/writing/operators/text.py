"""Strings, n-grams and look-up tables."""

import numpy as np

from lamella import layers
from lamella.formats.onnx.writing.draft import Draft, writes, writes_as
from lamella.formats.onnx.writing.values import DraftNode, Value

writes_as(layers.StringConcat, "StringConcat")
writes_as(layers.RegexMatch, "RegexFullMatch", pattern="pattern")


@writes(layers.StringSplit)
def string_split(draft: Draft, layer: layers.StringSplit, x: Value) -> list[Value]:
    most = None if layer.most_splits < 0 else layer.most_splits
    return draft.add_many("StringSplit", 2, x, delimiter=layer.delimiter or None, maxsplit=most)


@writes(layers.StringNormalizer)
def string_normalizer(draft: Draft, layer: layers.StringNormalizer, x: Value) -> Value:
    return draft.add(
        "StringNormalizer",
        x,
        case_change_action=layer.case.upper(),
        stopwords=list(layer.stop_words),
        is_case_sensitive=layer.case_sensitive,
        locale=layer.locale or None,
    )


@writes(layers.Tokenizer)
def tokenizer(draft: Draft, layer: layers.Tokenizer, x: Value) -> list[Value]:
    # The operator takes "." and [""] for single characters, so those patterns are put in groups.
    pattern = "(?:.)" if layer.pattern == "." else layer.pattern
    separators = [separator or "(?:)" for separator in layer.separators]
    attributes = {
        "tokenexp": pattern
        or (None if separators else "." if layer.least_length < 2 else "(?s:.)"),
        "separators": separators,
        "mincharnum": layer.least_length,
        "pad_value": layer.padding,
        "mark": layer.marks,
    }
    y = Value(np.dtype(object), None if x.shape is None else (*x.shape, None))
    draft.require_opset(1, "com.microsoft")
    return draft.append(DraftNode("Tokenizer", [x], [y], attributes, "com.microsoft"))


@writes(layers.MurmurHash)
def murmur_hash(draft: Draft, layer: layers.MurmurHash, x: Value) -> list[Value]:
    y = Value(np.dtype(np.int32 if layer.signed else np.uint32), x.shape)
    attributes = {"seed": layer.seed, "positive": not layer.signed}
    draft.require_opset(1, "com.microsoft")
    return draft.append(DraftNode("MurmurHash3", [x], [y], attributes, "com.microsoft"))


@writes(layers.NGramCount)
def n_gram_count(draft: Draft, layer: layers.NGramCount, x: Value) -> Value:
    # Of equal grams the last counts.
    columns = {tuple(gram): column for column, gram in enumerate(layer.grams) if gram}
    grams = sorted(columns, key=len)
    longest, texts = len(grams[-1]) if grams else 1, x.dtype == np.object_
    lengths = range(1, longest + 1)
    if len(layer.grams) - 1 not in columns.values():
        # ONNX's output ends at the last column with an n-gram, so add one that is never counted.
        grams.append(("" if texts else 0,) * (longest + 1))
        columns[grams[-1]], lengths = len(layer.grams) - 1, range(1, longest + 2)
    pool = [token for gram in grams for token in gram]
    return draft.add(
        "TfIdfVectorizer",
        x,
        mode="TF",
        min_gram_length=1,
        max_gram_length=longest,
        max_skip_count=layer.most_skips,
        ngram_counts=[sum(len(gram) for gram in grams if len(gram) < n) for n in lengths],
        ngram_indexes=[columns[gram] for gram in grams],
        **{"pool_strings" if texts or isinstance(pool[0], str) else "pool_int64s": pool},
    )


@writes(layers.Lookup)
def lookup(draft: Draft, layer: layers.Lookup, x: Value, keys: Value) -> Value:
    table = keys.constant
    numbers = table is not None and table.dtype == np.float32 and not np.isnan(table).any()
    if table is not None and table.size and (table.dtype.kind in "Oi" or numbers):
        kind = {"O": "strings", "i": "int64s", "f": "floats"}[table.dtype.kind]
        places = {key: place for place, key in enumerate(table.tolist())}
        draft.require_opset(2, "ai.onnx.ml")
        return draft.add(
            "ai.onnx.ml.LabelEncoder",
            draft.cast(x, np.int64) if kind == "int64s" else x,
            values_int64s=list(places.values()),
            default_int64=-1,
            **{f"keys_{kind}": list(places)},
        )
    column = draft.add("Unsqueeze", x, [-1])
    found = draft.add("Equal", column, keys)
    if keys.dtype is not None and keys.dtype.kind == "f":
        missing = draft.add("And", draft.add("IsNaN", column), draft.add("IsNaN", keys))
        found = draft.add("Or", found, missing)
    candidates = draft.add("Where", found, draft.count_to(draft.size(keys, 0)), -1)
    return draft.add("Max", draft.add("ReduceMax", candidates, [-1], keepdims=0), -1)


@writes(layers.CategoryMap)
def category_map(draft: Draft, layer: layers.CategoryMap, x: Value) -> Value:
    return draft.add(
        "ai.onnx.ml.CategoryMapper",
        x,
        cats_strings=list(layer.strings),
        cats_int64s=list(layer.integers),
        default_string=layer.default_string,
        default_int64=layer.default_integer,
    )
