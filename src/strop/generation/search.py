"""The search for an answer's tokens. It runs no network: it says what the next pass needs, and takes its logits.

So one caller can drive one search, and a server can put the rows of many into each pass.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from strop.generation.engine import Cache, Row
from strop.generation.sampling import Logprob, Sampler, log_total, logprob_of


class Caches(Protocol):
    """Where a search gets its first cache, and leaves its last."""

    def start(self, prompt: Sequence[int]) -> Cache: ...

    def keep(self, tokens: Sequence[int], cache: Cache) -> None: ...


@dataclass(frozen=True)
class Encoded:
    """The caches of an encoder-decoder, which start from the encoder's pass over `source` and are not kept."""

    engine: Any
    source: Any

    def start(self, prompt: Sequence[int]) -> Cache:
        return self.engine.encode(self.source)

    def keep(self, tokens: Sequence[int], cache: Cache) -> None:
        pass


@dataclass(frozen=True)
class Task:
    """An answer to `prompt` is wanted. It ends at any of `ends`, or after `most` tokens for the reason `cut`."""

    prompt: list[int]
    sampler: Sampler
    ends: Collection[int]
    most: int | None
    cut: str = "length"


class Search(ABC):
    """`tokens` are those of the answer that are settled. Once there is a `reason`, it holds no cache."""

    def __init__(self, task: Task, caches: Caches) -> None:
        self.task, self._caches = task, caches
        self.tokens: list[int] = []
        self.logprobs: list[Logprob] = []
        self.score: float | None = None
        self.reason: str | None = task.cut if task.most == 0 else None
        self.reused = 0  # tokens of the prompt that were in a cache
        self.is_reading = True  # until the whole prompt is in
        self._rows: list[Row] = []

    def rows(self, chunk: int | None = None) -> list[Row]:
        """What the next pass must append, with at most `chunk` tokens of the prompt."""
        if self.is_reading:
            if self._rows:
                cache = self._rows[0][0]
            else:
                cache = self._caches.start(self.task.prompt)
                self.reused = cache.length
            end = None if chunk is None else cache.length + chunk
            self._rows = [(cache, self.task.prompt[cache.length : end])]
        return self._rows

    def advance(self, logits: np.ndarray) -> None:
        """Take the logits of the pass over `rows`."""
        if self.is_reading and self._rows[0][0].length < len(self.task.prompt):
            return
        self.is_reading = False
        self._choose(logits)

    @abstractmethod
    def _choose(self, logits: np.ndarray) -> None:
        """Set the next rows, or finish."""

    @property
    def nbytes(self) -> int:
        return sum(cache.nbytes for cache, _ in self._rows)

    def finish(self, reason: str) -> None:
        """End, and leave the cache for later prompts."""
        if self._rows:
            self._caches.keep(self.task.prompt + self.tokens, self._rows[0][0])
        self.abandon(reason)

    def abandon(self, reason: str) -> None:
        self.reason, self._rows = reason, []


class SingleSearch(Search):
    """One sequence, each of whose tokens is settled as it is chosen."""

    def _choose(self, logits: np.ndarray) -> None:
        task, alternatives = self.task, self.task.sampler.sampling.logprobs
        logprobs = None if alternatives is None else logits[0] - log_total(logits[0])
        token = task.sampler.choose(logits[0], self.tokens)
        if logprobs is not None:
            logprob = logprob_of(token, logprobs, alternatives or 0)
            self.score = (self.score or 0) + logprob.logprob
        if token in task.ends:
            self.finish("stop")
            return
        self.tokens.append(token)
        if logprobs is not None:
            self.logprobs.append(logprob)
        self._rows = [(self._rows[0][0], [token])]
        if len(self.tokens) == task.most:
            self.finish(task.cut)
