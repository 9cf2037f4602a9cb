"""Operators on strings, and the counting of n-grams."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from strop.errors import ModelError
from strop.formats.onnx.operators.define import choice, microsoft_operator, operator
from strop.ir import TensorType, Value
from strop.operators import primitives as p
from strop.operators.classical import objects, text
from strop.operators.classical.objects import OBJECT, in_python
from strop.operators.tape import assume_equal
from strop.operators.tensors import shapes


@operator
def StringConcat(a: Value, b: Value) -> Value:
    return objects.pairwise(np.add, a, b, OBJECT)


@operator
def RegexFullMatch(x: Value, *, pattern: str) -> list[Value]:
    return in_python(text.matches, [_strings(x)], TensorType(bool, x.shape), pattern=_checked(pattern))


@operator
def StringSplit(x: Value, *, delimiter: str = "", maxsplit: int = -1) -> list[Value]:
    types = TensorType(OBJECT, (*x.shape, p.unknown_size())), TensorType(np.int64, x.shape)
    return in_python(text.split, [_strings(x)], *types, delimiter=delimiter, most=maxsplit)


@operator
def StringNormalizer(
    x: Value,
    *,
    case_change_action: str = "NONE",
    is_case_sensitive: int = 0,
    locale: str = "",
    stopwords: Sequence[str] = (),
) -> list[Value]:
    if locale.startswith(("tr", "az")):
        raise ModelError(f"the locale {locale!r}, which has cases of its own, is not supported")
    problem = f"expected a vector or a single row of strings, not {x.type}"
    assume_equal({1: 1, 2: x.shape[0]}.get(x.rank, 0), 1, problem)
    only_ascii = locale in ("C", "POSIX")
    return in_python(
        text.normalized,
        [_strings(x)],
        TensorType(OBJECT, (*x.shape[:-1], p.unknown_size())),
        stopwords=frozenset(
            word if is_case_sensitive else text.with_case(word, False, only_ascii) for word in stopwords
        ),
        exact=bool(is_case_sensitive),
        upper=choice("case_change_action", case_change_action, {"NONE": None, "LOWER": False, "UPPER": True}),
        only_ascii=only_ascii,
    )


@microsoft_operator
def Tokenizer(
    x: Value, *, mark: int, mincharnum: int, pad_value: str, separators: Sequence[str] = (), tokenexp: str = ""
) -> list[Value]:
    if bool(separators) == bool(tokenexp) or mincharnum < 1:
        raise ModelError("needs separators or tokenexp but not both, and a positive mincharnum")
    by_character = tuple(separators) == ("",) or tokenexp == "."
    return in_python(
        text.tokens,
        [_strings(x)],
        TensorType(OBJECT, (*x.shape, p.unknown_size())),
        token=_checked(tokenexp) if tokenexp and not by_character else None,
        separators=[] if by_character else [_checked(each) for each in separators],
        least=mincharnum,
        mark=bool(mark),
        pad=pad_value,
    )


@operator
def TfIdfVectorizer(
    x: Value,
    *,
    mode: str,
    min_gram_length: int,
    max_gram_length: int,
    max_skip_count: int,
    ngram_counts: Sequence[int],
    ngram_indexes: Sequence[int],
    pool_int64s: Sequence[int] = (),
    pool_strings: Sequence[str] = (),
    weights: Sequence[float] = (),
) -> Value:
    if not 1 <= min_gram_length <= max_gram_length or max_skip_count < 0:
        raise ModelError("needs 1 <= min_gram_length <= max_gram_length, and a max_skip_count that is not negative")
    pool = np.array(pool_strings, OBJECT) if x.dtype == OBJECT else np.array(pool_int64s, np.int64)
    pools = [part.reshape(-1, length) for length, part in enumerate(np.split(pool, ngram_counts)[1:], 1)]
    rows, lengths = shapes.flatten(x, x.rank - 1), range(min_gram_length, min(max_gram_length, len(pools)) + 1)
    count = _count_words if x.dtype == OBJECT else _count_numbers
    found = count(rows, pools, ngram_indexes, lengths, max_skip_count)
    found = p.minimum(found, 1) if choice("mode", mode, {"TF": False, "TFIDF": False, "IDF": True}) else found
    if weights and mode != "TF":  # they are in the order of the pool
        by_place = np.ones(max(ngram_indexes) + 1, np.float32)
        by_place[list(ngram_indexes)] = weights
        found = found * by_place
    return p.reshape(found, (*x.shape[:-1], found.shape[-1]))


def _count_words(rows: Value, pools: list[np.ndarray], places: Sequence[int], lengths: range, skipped: int) -> Value:
    grams = dict(zip([tuple(gram) for pool in pools for gram in pool.tolist()], places, strict=True))
    type = TensorType(np.float32, (rows.shape[0], width := max(places) + 1))
    if min(places) < 0:
        raise ModelError("ngram_indexes cannot be negative")
    return in_python(text.count_grams, [rows], type, grams=grams, lengths=lengths, most_skipped=skipped, width=width)[0]


def _count_numbers(rows: Value, pools: list[np.ndarray], places: Sequence[int], lengths: range, skipped: int) -> Value:
    rows, counts = p.cast(rows, np.int64), []
    for length, grams in enumerate(pools, 1):
        total = p.full((len(grams), rows.shape[0]), 0, np.float32)
        if length in lengths:
            widest = 1 if length == 1 else min(skipped + 1, (int(rows.shape[1]) - 1) // (length - 1))
            total = sum((_occurrences(rows, grams, gap) for gap in range(1, widest + 1)), total)
        counts.append(total)
    slots = p.full((max(places) + 1, rows.shape[0]), 0, np.float32)
    return p.transpose(p.put(slots, np.array(places), p.concat(counts, 0), "sum"), (1, 0))


def _occurrences(rows: Value, grams: np.ndarray, gap: int) -> Value:
    """How often each gram occurs in each row with its items `gap` apart, as [grams, rows]."""
    places = p.iota(rows.shape[1] - (grams.shape[1] - 1) * gap)[:, None] + p.iota(grams.shape[1]) * gap
    hits = p.reduce(p.equal(p.take(rows, places, 1), grams[:, None, None]), "min", [3])
    return p.reduce(p.cast(hits, np.float32), "sum", [2, 3], keepdims=False)


def _strings(x: Value) -> Value:
    if x.dtype != OBJECT or x.dtype.metadata:
        raise ModelError(f"expected strings, not {x.type}")
    return x


def _checked(pattern: str) -> str:
    text.compiled(pattern)
    return pattern
