"""Splitting, filtering and counting words, on arrays of strings."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from strop.operators.classical.objects import OBJECT, each

START_MARK, END_MARK = "\x02", "\x03"


def matches(x: np.ndarray, pattern: re.Pattern[str]) -> np.ndarray:
    return each(lambda text: pattern.fullmatch(text) is not None, x, bool)


def split(x: np.ndarray, delimiter: str, most: int) -> list[np.ndarray]:
    """The parts of each string, padded with empty ones, and their number."""

    def of(text: str) -> list[str]:
        return text.split(delimiter, most) if text and delimiter else text.strip().split(None, most)

    parts = each(of, x)
    return [_padded(parts, ""), each(len, parts, np.int64)]


def with_case(text: str, upper: bool, only_ascii: bool) -> str:
    """Letter by letter: one whose other case is several letters, such as ß, stays."""
    change = str.upper if upper else str.lower
    if text.isascii():
        return change(text)
    return "".join(c if len(new := change(c)) > 1 or (only_ascii and not c.isascii()) else new for c in text)


def normalized(
    x: np.ndarray, stopwords: frozenset[str], exact: bool, upper: bool | None, only_ascii: bool
) -> np.ndarray:
    """Unless `exact`, the stop words are in lower case and match any."""
    words = x.ravel().tolist()
    if stopwords:
        words = [word for word in words if (word if exact else with_case(word, False, only_ascii)) not in stopwords]
    if upper is not None:
        words = [with_case(word, upper, only_ascii) for word in words]
    return np.array(words or [""], OBJECT).reshape(*x.shape[:-1], -1)


def tokens(
    x: np.ndarray,
    token: re.Pattern[str] | None,
    separators: Sequence[re.Pattern[str]],
    least: int,
    mark: bool,
    pad: str,
) -> np.ndarray:
    """What `token` matches, or else what lies between the separators, if it has at least `least` characters."""

    def of(text: str) -> list[str]:
        found = [text] if token is None else list(_matches(token, text, least))
        for separator in separators:
            found = [part for piece in found for part in _between(separator, piece) if len(part) >= least]
        return found

    parts = each(of, x)
    return _padded(
        each(lambda found: [START_MARK, *found, END_MARK], parts) if mark and any(parts.flat) else parts, pad
    )


def count_grams(
    x: np.ndarray, grams: Mapping[tuple[str, ...], int], lengths: range, most_skipped: int, width: int
) -> np.ndarray:
    """[rows, width]: at the place that `grams` gives each run of words, how often a row has it."""
    counts = np.zeros((len(x), width), np.float32)
    for words, row in zip(x.tolist(), counts):
        for length in lengths:
            for gap in range(1, min(most_skipped + 1, len(words)) + 1 if length > 1 else 2):
                runs = zip(*[words[i * gap :] for i in range(length)])
                np.add.at(row, [place for place in map(grams.get, runs) if place is not None], 1)
    return counts


def _matches(pattern: re.Pattern[str], text: str, least: int) -> Iterator[str]:
    start = 0
    while start < len(text) and (found := pattern.search(text, start)):
        if len(found[0]) >= least:
            yield found[0]
        start = found.end() if len(found[0]) >= least else found.start() + 1


def _between(separator: re.Pattern[str], text: str) -> list[str]:
    return separator.split(text)[:: separator.groups + 1]


def _padded(parts: np.ndarray, pad: str) -> np.ndarray:
    width = max(map(len, parts.flat), default=0)
    return np.array([row + [pad] * (width - len(row)) for row in parts.flat], OBJECT).reshape(*parts.shape, width)
