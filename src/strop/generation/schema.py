"""Holds an answer to a JSON schema, by llguidance."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np

from strop.errors import InputError, ModelError, StropError
from strop.generation.text.tokenizer import Tokenizer

try:
    import llguidance
except ImportError:
    raise StropError("a schema needs llguidance: install strop's `generate` extra") from None

# A little white space is allowed, as models were trained with it; with no bound, small ones write nothing else.
LAYOUT = {"whitespace_pattern": r"[ \n][ \t]{0,20}"}
SPECIAL_MARK = b"\xff"  # by which llguidance tells a special token from text that spells it


class _Vocabulary(SimpleNamespace):
    def __call__(self, text: bytes) -> list[int]:
        """Only for forced tokens, which the grammar turns off: the model is free to spell a key as it likes."""
        return []


def vocabulary_for(tokenizer: Tokenizer, size: int, ends: Sequence[int]) -> Any:
    """The tokens' bytes, as llguidance needs them. It takes a second or so to make, so keep it."""
    if not ends:
        raise ModelError("the model names no stop token, so an answer to a schema could not end")
    tokens = [tokenizer.token_bytes(token) for token in range(size)]
    for token in range(size):
        if tokenizer.is_silent(token) or token in ends:
            tokens[token] = SPECIAL_MARK + (tokens[token] or b"<[%d]>" % token)
    vocabulary = _Vocabulary(tokens=tokens, eos_token_id=ends[0], bos_token_id=None)
    return llguidance.LLTokenizer(llguidance.TokenizerWrapper(vocabulary), eos_token=list(ends))


class SchemaRule:
    """Forbids the tokens that no valid document goes on with. It follows one answer."""

    def __init__(self, vocabulary: Any, schema: Any) -> None:
        if not isinstance(schema, Mapping):
            raise InputError(f"schema must be a JSON schema, as a dict, not {type(schema).__name__}")
        try:
            text = json.dumps({**schema, "x-guidance": LAYOUT}, allow_nan=False)
        except (TypeError, ValueError, RecursionError) as error:
            raise InputError(f"schema is not JSON: {error}") from None
        grammar = '%llguidance {"no_forcing": true}\nstart: %json ' + text
        limits = llguidance.LLParserLimits(verbose_errors=False)
        self._matcher = llguidance.LLMatcher(vocabulary, grammar, log_level=0, limits=limits)
        self._taken = 0
        self._check()

    def __call__(self, scores: np.ndarray, answer: Sequence[int]) -> None:
        self._matcher.consume_tokens(list(answer[self._taken :]))
        self._taken = len(answer)
        mask = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        self._check()
        np.putmask(scores, np.unpackbits(~mask, count=scores.size, bitorder="little").view(bool), -np.inf)

    def _check(self) -> None:
        if self._matcher.is_error():
            raise InputError(f"schema cannot be followed: {self._matcher.get_error().strip().splitlines()[0]:.300}")
