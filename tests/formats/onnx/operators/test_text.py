import numpy as np
import pytest

import lamella
from tests.support.agreement import assert_agrees, assert_same, results
from tests.support.onnx_graph import Graph


def strings(g, *rows):
    return g.input(value=np.array(rows, object))


CASES = {
    "concat": lambda g: [g.StringConcat(strings(g, ["a"], ["ß"]), strings(g, "", "x", "yz"))],
    "split": lambda g: g.StringSplit(strings(g, "a,,b", "c"), delimiter=",", outputs=2),
    "split once": lambda g: g.StringSplit(strings(g, " a  b c ", ""), maxsplit=1, outputs=2),
    "match": lambda g: [g.RegexFullMatch(strings(g, "ab1", "ab1x", "é1"), pattern=r"\w+\d")],
}


@pytest.mark.parametrize("case", CASES)
def test_strings(case):
    g = Graph(20)
    assert_agrees(g.model(*CASES[case](g)), g.feed)


@pytest.mark.parametrize(
    ("attributes", "expected"),
    [
        ({"stopwords": ["the"], "case_change_action": "UPPER"}, ["CAFÉ"]),
        ({"stopwords": ["the"], "is_case_sensitive": 1}, ["The", "café"]),
        ({"stopwords": ["THE", "Café"]}, [""]),
    ],
)
def test_normalizer(attributes, expected):
    g = Graph()
    model = g.model(g.StringNormalizer(strings(g, ["The", "café", "the"]), **attributes))
    assert_same(results(model, g.feed), [np.array([expected], object)])


@pytest.mark.parametrize("pattern", [r"\p{Greek}+", "[[:alpha:]]+", "(a+)+b", r"a\sb|a"])
def test_patterns_are_re2s(pattern):
    g = Graph(20)
    x = strings(g, "αβ", "a" * 200, "a\vb", "a b", "a")
    assert_agrees(g.model(g.RegexFullMatch(x, pattern=pattern)), g.feed)


@pytest.mark.parametrize("pattern", [r"(a)\1", "(?=.a).."])
def test_patterns_may_use_what_only_python_has(pattern):
    g = Graph(20)
    model = g.model(g.RegexFullMatch(strings(g, "aa", "ab"), pattern=pattern))
    (matches,) = lamella.compile(model).run(g.feed).values()
    assert matches.tolist() == [True, False]


@pytest.mark.parametrize("pattern", ["(?=a)[[:alpha:]]", "("])
def test_other_patterns_are_refused(pattern):
    g = Graph(20)
    with pytest.raises(lamella.UnsupportedError, match="pattern"):
        lamella.compile(g.model(g.RegexFullMatch(strings(g, "a"), pattern=pattern)))


@pytest.mark.parametrize("mode", ["TF", "IDF", "TFIDF"])
@pytest.mark.parametrize(("least", "most", "skips"), [(1, 3, 0), (2, 2, 2), (1, 3, 50)])
@pytest.mark.parametrize("as_text", [False, True])
def test_tf_idf(mode, least, most, skips, as_text):
    g = Graph()
    tokens, pool = g.random.integers(0, 3, (2, 20)), [0, 2, 0, 1, 2, 2, 1, 0, 1]
    y = g.TfIdfVectorizer(
        g.input(value=tokens.astype(str).astype(object) if as_text else tokens),
        mode=mode,
        min_gram_length=least,
        max_gram_length=most,
        max_skip_count=skips,
        ngram_counts=[0, 2, 6],
        ngram_indexes=[0, 1, 2, 3, 4],
        weights=[0.5, 1.5, 2.0, 3.0, 4.0],
        **({"pool_strings": list(map(str, pool))} if as_text else {"pool_int64s": pool}),
    )
    assert_agrees(g.model(y), g.feed)
