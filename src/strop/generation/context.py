"""`Context`: a sequence of tokens and their keys and values, for a decoding loop of one's own."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from strop.errors import InputError
from strop.generation.engine import Cache, Engine


class Context:
    """Made by `Decoder.context`. It serves one thread at a time; a call that raises leaves it as it was."""

    def __init__(self, engine: Engine, cache: Cache) -> None:
        self._engine, self._cache = engine, cache

    @property
    def length(self) -> int:
        """The number of tokens taken in."""
        return self._cache.length

    def has_room(self, count: int) -> bool:
        limit = self._engine.context_length
        return limit is None or self.length + count <= limit

    def extend(self, tokens: Sequence[int]) -> np.ndarray:
        """Take in more tokens, and give the logits of the one after them."""
        tokens = checked_tokens(tokens, self._engine.vocabulary)
        if not tokens or not self.has_room(len(tokens)):
            limit = self._engine.context_length
            raise InputError(f"cannot add {len(tokens)} tokens to {self.length}: the model's context is {limit}")
        return self._engine.run([(self._cache, tokens)])[0]

    def rewind(self, length: int) -> None:
        """Forget all but the first `length` tokens."""
        if not isinstance(length, int | np.integer) or not 0 <= length <= self.length:
            raise InputError(f"cannot rewind to {length!r}: the context has {self.length} tokens")
        self._cache.rewind(int(length))

    def copy(self) -> Context:
        """Another context with the same tokens, which goes on independently."""
        return Context(self._engine, self._cache.copy())

    def __copy__(self) -> Context:
        return self.copy()

    def __deepcopy__(self, memo: Any) -> Context:
        return self.copy()


def checked_tokens(tokens: Any, vocabulary: int) -> list[int]:
    """`tokens` as a list of plain integers, if they are all in the vocabulary."""
    if not isinstance(tokens, Sequence | np.ndarray) or getattr(tokens, "ndim", 1) != 1:
        raise InputError(f"tokens must be a list of integers, not {type(tokens).__name__}")
    for token in tokens:
        if not isinstance(token, int | np.integer) or not 0 <= token < vocabulary:
            raise InputError(f"token {token!r:.40} is not among the model's {vocabulary}")
    return [int(token) for token in tokens]
