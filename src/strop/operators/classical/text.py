"""Splitting, filtering and counting words, on arrays of strings."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import lru_cache, partial
from typing import Any

import numpy as np

from strop.errors import ModelError
from strop.operators.classical.objects import OBJECT, each

START_MARK, END_MARK = "\x02", "\x03"


@lru_cache(maxsize=256)
def compiled(pattern: str) -> Any:
    """A pattern for UTF-8 bytes. It takes the longest match, as ONNX Runtime has RE2 do."""
    try:
        import re2
    except ImportError:
        raise ModelError("patterns need RE2: pip install 'strop[text]'") from None
    options = re2.Options()
    options.longest_match, options.never_capture, options.log_errors = True, True, False
    try:
        return re2.compile(_utf8(pattern), options)
    except re2.error as error:
        raise ModelError(f"cannot use the pattern {pattern!r}: {error.args[0].decode(errors='replace')}") from None


def matches(x: np.ndarray, pattern: str) -> np.ndarray:
    fullmatch = compiled(pattern).fullmatch
    return each(lambda text: fullmatch(_utf8(text)) is not None, x, bool)


def utf8_words(x: np.ndarray) -> list[np.ndarray]:
    """A vector of strings as columns of little-endian uint32, padded with zeros; and their lengths in bytes."""
    encoded = [_utf8(text) for text in x.tolist()]
    width = max(map(len, encoded), default=0) // 4 + 1
    words = np.array(encoded, f"S{4 * width}").view("<u4").reshape(len(encoded), width)
    return [np.ascontiguousarray(words.T), np.fromiter(map(len, encoded), np.uint32, len(encoded))]


def split(x: np.ndarray, delimiter: str, most: int) -> list[np.ndarray]:
    """The parts of each string, padded with empty ones, and their number."""

    def of(text: str) -> list[str]:
        return text.split(delimiter, most) if text and delimiter else text.strip().split(None, most)

    parts = each(of, x)
    return [_padded(parts, ""), each(len, parts, np.int64)]


def with_case(text: str, upper: bool, only_ascii: bool) -> str:
    """A text in upper or lower case, letter by letter, as C's `towupper` and `towlower` give it."""
    if text.isascii():
        return text.upper() if upper else text.lower()
    return "".join(letter if only_ascii and not letter.isascii() else _other_case(letter, upper) for letter in text)


def _other_case(letter: str, upper: bool) -> str:
    """A letter in the other case.

    Where Python gives several letters: İ loses its dot, ᾳ takes its title case, and ß stays.
    """
    if not upper:
        return letter.lower()[0]
    return next((other for other in (letter.upper(), letter.title()) if len(other) == 1), letter)


def normalized(
    x: np.ndarray, stopwords: frozenset[str], exact: bool, upper: bool | None, only_ascii: bool
) -> np.ndarray:
    """The strings without the stop words. Unless `exact`, the stop words are in lower case and match any."""
    words = x.ravel().tolist()
    if stopwords:
        words = [word for word in words if (word if exact else with_case(word, False, only_ascii)) not in stopwords]
    if upper is not None:
        words = [with_case(word, upper, only_ascii) for word in words]
    return np.array(words or [""], OBJECT).reshape(*x.shape[:-1], -1)


def tokens(x: np.ndarray, token: str | None, separators: Sequence[str], least: int, mark: bool, pad: str) -> np.ndarray:
    """The tokens of each string.

    A token is what `token` matches, or what lies between the separators, if it has at least `least` characters.
    With neither, each character is a token.
    """

    def of(text: str) -> list[str]:
        if token is not None:
            return list(_matches(token, _utf8(text), least))
        found = [text] if separators else list(text)
        for separator in separators:
            found = [part for piece in found for part in _between(separator, _utf8(piece)) if len(part) >= least]
        return found

    parts = each(of, x)
    return _padded(
        each(lambda found: [START_MARK, *found, END_MARK], parts) if mark and any(parts.flat) else parts, pad
    )


def count_grams(
    x: np.ndarray, grams: Mapping[tuple[str, ...], int], lengths: range, most_skipped: int, width: int
) -> np.ndarray:
    """How often each row has each run of words, at the place that `grams` gives it, as [rows, width]."""
    found: list[int] = []  # places in the flat result
    for row, words in enumerate(x.tolist()):
        for length in lengths:
            for gap in range(1, min(most_skipped + 1, len(words)) + 1 if length > 1 else 2):
                runs = zip(*[words[i * gap :] for i in range(length)])
                found += [row * width + place for place in map(grams.get, runs) if place is not None]
    counts = np.zeros(len(x) * width, np.float32)
    np.add.at(counts, np.array(found, np.intp), np.float32(1))
    return counts.reshape(len(x), width)


def _utf8(text: str) -> bytes:
    return text.encode(errors="replace")


@lru_cache(maxsize=256)
def _searcher(pattern: str) -> Callable[[bytes, int, int], list[tuple[int, int]]]:
    """A function from text, start and end to a list with the span of the first match, which is (-1, -1) for none.

    It calls RE2's binding itself, since making a match object for each word takes three times as long.
    """
    regexp = compiled(pattern)._regexp
    return partial(regexp.Match, regexp.Anchor.UNANCHORED)


def _matches(pattern: str, data: bytes, least: int) -> Iterator[str]:
    """The matches that are long enough. After a shorter one, the search goes on from its second character."""
    search, position, length = _searcher(pattern), 0, len(data)
    while position < length:
        start, end = search(data, position, length)[0]
        if start < 0:
            return
        word = data[start:end].decode(errors="replace")
        if len(word) >= least:
            yield word
            position = end
        else:
            position = _next_character(data, start)


def _between(separator: str, data: bytes) -> Iterator[str]:
    """The parts between matches. As in ONNX Runtime, an empty match takes the character after it for the separator."""
    search, position = _searcher(separator), 0
    while position <= len(data):
        start, end = search(data, position, len(data))[0]
        if start < 0:
            break
        yield data[position:start].decode(errors="replace")
        position = end if end > start else _next_character(data, start)
    yield data[position:].decode(errors="replace")


def _next_character(data: bytes, position: int) -> int:
    position += 1
    while position < len(data) and data[position] & 0xC0 == 0x80:
        position += 1
    return position


def _padded(parts: np.ndarray, pad: str) -> np.ndarray:
    width = max(map(len, parts.flat), default=0)
    return np.array([row + [pad] * (width - len(row)) for row in parts.flat], OBJECT).reshape(*parts.shape, width)
