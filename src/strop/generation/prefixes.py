"""The caches of recent answers, kept so that a prompt which begins the same way is not read again."""

from __future__ import annotations

import threading
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from strop import limits
from strop.generation.engine import Cache, Engine

MOST_KEPT = 64  # each prompt is compared with them all


class _Kept(NamedTuple):
    tokens: np.ndarray
    cache: Cache
    nbytes: int


class Prefixes:
    """Keeps the latest sequence, and the most recently used others while all fit `limits.max_prefix_bytes`."""

    def __init__(self, engine: Engine) -> None:
        self._engine, self._lock = engine, threading.Lock()
        self._kept: list[_Kept] = []  # the most recently used is last

    def start(self, prompt: Sequence[int]) -> Cache:
        """A cache with the longest known start of `prompt`, short of its last token, whose logits are needed."""
        tokens = np.array(prompt[:-1], np.int32)
        with self._lock:
            lengths = [_shared_length(kept.tokens, tokens) for kept in self._kept]
            if not any(lengths):
                return self._engine.cache()
            best = max(range(len(lengths)), key=lambda i: (lengths[i], i))
            cache = self._kept[best].cache.copy()
            if 2 * lengths[best] > self._kept[best].tokens.size:  # a shared greeting is no reason to keep it
                self._kept.append(self._kept.pop(best))
        cache.rewind(lengths[best])
        return cache

    def keep(self, tokens: Sequence[int], cache: Cache) -> None:
        """Take over `cache`, which holds the start of `tokens`."""
        new = _Kept(np.array(tokens[: cache.length], np.int32), cache, cache.nbytes)
        with self._lock:
            kept = [old for old in self._kept if _shared_length(old.tokens, new.tokens) < old.tokens.size]
            kept = [*kept, new][-MOST_KEPT:]
            while len(kept) > 1 and sum(each.nbytes for each in kept) > limits.max_prefix_bytes:
                del kept[0]
            self._kept = kept if limits.max_prefix_bytes else []


def _shared_length(first: np.ndarray, second: np.ndarray) -> int:
    count = min(first.size, second.size)
    differing = np.flatnonzero(first[:count] != second[:count])
    return int(differing[0]) if differing.size else count
