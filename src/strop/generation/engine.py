"""What generating needs from a network: a cache for each sequence, and a pass that extends several at once."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Protocol

import numpy as np


class Cache(Protocol):
    """The keys and values of one sequence. Its memory is freed when it is dropped."""

    @property
    def length(self) -> int:
        """The number of tokens that it holds."""

    @property
    def nbytes(self) -> int:
        """The memory that it keeps alive, with whatever it shares with its copies."""

    def rewind(self, length: int) -> None:
        """Forget all but the first `length` tokens."""

    def copy(self) -> Cache:
        """An independent sequence with the same tokens. The two share memory until they differ."""


Row = tuple[Cache, Sequence[int]]


class Engine(Protocol):
    """A decoder's network. It is thread-safe, and pickles."""

    @property
    def vocabulary(self) -> int:
        """The number of logits."""

    @property
    def context_length(self) -> int | None:
        """The most tokens that a cache can hold, if the model says."""

    def cache(self) -> Cache:
        """An empty sequence."""

    def run(self, rows: Sequence[Row]) -> np.ndarray:
        """Append each row's tokens to its cache, and give the float32 logits after each row's last, [rows, vocabulary].

        The caller sees to it that each row has a cache of its own, and at least one token, that the tokens are in the
        vocabulary and that they fit the context. The result is a new array. If it raises, no cache has changed.
        """
