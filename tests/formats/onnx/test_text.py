"""Strings, against ONNX Runtime."""

import pickle

import numpy as np
import pytest
from onnx import TensorProto
from onnx_models import parse
from ort_oracle import Net, assert_alike, on_each_device, session

import strop
from strop.runtime import planner

TEXTS = np.array(["The cat, the HAT;a bat", "", "  Größe  ÜBER x9 ", "a,b,,c", "the"], object)


@on_each_device
def test_strings_move_like_numbers(device):
    net = Net()
    x, y = net.input(TEXTS[:4].reshape(2, 2), ["n", 2]), net.input(np.float32([1, -1]))
    joined = net.Concat(x, np.array([["p", "q"]], object), net.StringConcat(x, np.array("!", object)), axis=0)
    picked = net.Gather(net.Transpose(joined), net.ArgMin(y, keepdims=0), axis=1)
    results = [x, joined, net.Reshape(joined, [-1]), picked, net.Slice(joined, [1], [-1]), net.Shape(picked)]
    results += [net.Where(net.Less(y, np.float32(0)), x, np.array("-", object)), net.Equal(x, np.array("", object))]
    results += [net.Identity(np.array(["fixed"], object)), net.Identity(joined), net.Tile(x, [2, 1])]
    model, oracle = net.check(results, device), session(net.model(results).SerializeToString())
    for rows in (2, 2, 5, 0):
        feed = {x: net.rng.choice(TEXTS, (rows, 2)), y: net.floats(2)}
        got = model.run(feed)
        assert_alike(got, oracle.run(None, feed))
        assert not np.shares_memory(got[0], feed[x]) and not np.shares_memory(got[1], got[-2])


def test_casts():
    net = Net()
    reals, whole = net.input(np.float32([0.1, -2, 1e20, np.nan, -np.inf])), net.input(np.int64([-7, 2**60]))
    results = [net.Cast(x, to=TensorProto.STRING) for x in (reals, whole)]
    results += [net.Cast(results[1], to=TensorProto.INT64), net.Cast(net.input(np.array(["1e-3", "4"], object)), to=1)]
    model = net.check(results, "native")
    with pytest.raises(strop.InputError, match="cannot read a string as float32"):
        model.run(net.feed | {"x2": ["one", "4"]})


@pytest.mark.parametrize("attrs", [{}, {"delimiter": ","}, {"maxsplit": 1}, {"delimiter": " ", "maxsplit": 2}], ids=str)
def test_split(attrs):
    net = Net()
    parts, counts = net.node("StringSplit", net.input(TEXTS), outputs=2, **attrs)
    net.check([parts, net.Neg(counts), net.Shape(parts), net.RegexFullMatch(parts, pattern=r"\w+")], "native")


@pytest.mark.parametrize("exact", [0, 1])
@pytest.mark.parametrize("action", ["NONE", "LOWER", "UPPER"])
def test_normalizer(action, exact):
    net, attrs = Net(), {"case_change_action": action, "is_case_sensitive": exact, "locale": "C.UTF-8"}
    inputs = net.input(TEXTS), net.input(np.array([["THE", "the"]], object))
    net.check([net.StringNormalizer(x, stopwords=["the"], **attrs) for x in inputs], "native")


@pytest.mark.parametrize(("mark", "least"), [(0, 1), (1, 2), (0, 3)])
@pytest.mark.parametrize(
    "attrs",
    [{"tokenexp": each} for each in (r"\b\w+\b", r"\p{Ll}+", "t|th|the|.a", "a*")]
    + [{"separators": each} for each in ([" ", "(,|;)"], [",|, ", " +"], ["x*"])],
    ids=str,
)
def test_words_are_counted(attrs, mark, least):
    net = Net()
    words = net.microsoft("Tokenizer", net.input(TEXTS), mark=mark, mincharnum=least, pad_value="#", **attrs)
    pool = {"pool_strings": ["a", "the", "bat", "a", "bat", "cat", "HAT"], "ngram_counts": [0, 3]}
    grams = {"min_gram_length": 1, "max_gram_length": 2, "max_skip_count": 1, "ngram_indexes": [4, 0, 1, 3, 2]}
    counts = [
        net.TfIdfVectorizer(words, mode=mode, weights=[2.0, 3.0, 4.0, 5.0, 6.0], **pool, **grams)
        for mode in ("TF", "IDF", "TFIDF")
    ]
    net.check([words, *counts], "native")


def test_characters_are_tokens():
    net, attrs = Net(), {"mark": 1, "mincharnum": 1, "pad_value": "#"}
    x = net.input(np.array([*TEXTS, "two\nlines"], object))
    ways = {"separators": [""]}, {"tokenexp": "."}
    net.check([net.microsoft("Tokenizer", x, **attrs, **way) for way in ways], "native")


def test_patterns_are_re2s():
    net = Net()
    x = net.input(np.array(["ÉCOLE", "a\n", "a\v", "aa", "a{,2}", "a", "a.b", "é", "aB", "", "日本"], object))
    patterns = ["(?i)école", r"a$\n", r"a\s", "a{,2}", r"a\z", r"\Qa.b\E", r"\x{e9}", "(?<n>a)", "a(?i)b", "."]
    patterns += ["[[:alpha:]]+", r"\p{Han}*", "(a*)*b"]
    results = [net.RegexFullMatch(x, pattern=pattern) for pattern in patterns]
    data = net.model(results).SerializeToString()
    np.testing.assert_array_equal(strop.load(data).run(net.feed), session(data).run(None, net.feed))


@pytest.mark.parametrize("action", ["LOWER", "UPPER"])
def test_letters_change_case_as_in_c(action):
    net, letters = Net(), [*range(0xA0, 0x180), *range(0x391, 0x3CA), *range(0x400, 0x500), *range(0x1F80, 0x1FB4)]
    x = net.input(np.array([f"a{chr(letter)}" for letter in letters], object))
    net.check([net.StringNormalizer(x, case_change_action=action, locale="C.UTF-8")], "native")


def encoder():
    """Strings and numbers in turn, as a table's columns come."""
    net = Net()
    columns = [net.input(TEXTS[:2, None], ["n", 1]) for _ in range(3)]
    codes = [net.Neg(net.ml("LabelEncoder", x, keys_strings=["a", "nan"], values_int64s=[1, 2])) for x in columns]
    label = net.ml("LabelEncoder", net.Add(*codes[:2]), keys_int64s=[-2, -3], values_strings=["two", "three"])
    return net.model([label, net.Abs(codes[2])]).SerializeToString()


def test_strings_at_the_edges_leave_one_region_which_the_cache_keeps(monkeypatch):
    model, inputs = strop.load(encoder(), cache=True), [[["a"]], np.array([[b"a"]]), np.array([["a"]])]
    assert len(model.plans[0].interfaces) == 1 and not model.native
    monkeypatch.setattr(planner, "make_plan", None)
    for each in (model, pickle.loads(pickle.dumps(model)), strop.load(encoder(), cache=True)):
        assert [y.tolist() for y in each.run(*inputs)] == [[["two"]], [[1]]]


def test_other_objects_count_as_their_text_on_every_call():
    model, a = strop.load(encoder()), np.array([["a"]], object)
    assert [model.run(a, x, a)[0].item() for x in (a, a, np.array([[np.nan]], object))] == ["two", "two", "three"]
    with pytest.raises(strop.InputError, match="'x1': expected strings, got float32"):
        model.run(a, np.float32([[1]]), a)


@pytest.mark.parametrize(
    ("body", "problem"),
    [
        ('y = RegexFullMatch<pattern = "a(?=b)">(x)', "cannot use the pattern"),
        ('y = RegexFullMatch<pattern = "(">(x)', "cannot use the pattern"),
        ("y = Neg(x)", "does not take object"),
        (
            "y = If(c) <then_branch = t () => (string[] p) { p = Identity(x) },"
            "else_branch = e () => (string[] q) { q = Transpose(x) }>",
            "a loop",
        ),
    ],
)
def test_refusals(body, problem):
    with pytest.raises(strop.ModelError, match=problem):
        strop.load(parse(f"(string[2,2] x, bool c) => (string[] y) {{ {body} }}", 20).SerializeToString())
