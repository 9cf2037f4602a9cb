"""`Context`: the keys and values of the tokens so far, which each step extends where they lie."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from strop.errors import InputError
from strop.ir import Expr
from strop.runtime.model import Model
from strop.storage.memory import ALIGNMENT, aligned_bytes

CHUNK = 512  # tokens of a prompt in one call: enough to keep the multipliers busy, and a bound on working memory
SPARE = 256  # places beyond those that are needed, when the cache is made or grows


class Context:
    """`model` is a decoder after `step.Stepped`, and `limit` the most tokens that it can take."""

    def __init__(self, model: Model, limit: int | None) -> None:
        self.model, self.limit, self.length = model, limit, 0
        self.caches: list[np.ndarray] = []
        self._ruler = np.empty((1, 0), np.uint8)

    def has_room(self, count: int) -> bool:
        return self.limit is None or self.length + count <= self.limit

    def extend(self, tokens: Sequence[int]) -> np.ndarray:
        """Take in more tokens, and give the logits of the one after them."""
        if not len(tokens) or not self.has_room(len(tokens)):
            raise InputError(f"cannot add {len(tokens)} tokens to {self.length}: the model's context is {self.limit}")
        if self.length + len(tokens) > self._ruler.size:
            self._grow(self.length + len(tokens))
        ids = np.array([tokens], np.int64)
        chunk = CHUNK if self.model.metadata["takes_chunks"] else 1 if self.length else len(tokens)
        for start in range(0, len(tokens), chunk):
            part, caches = ids[:, start : start + chunk], self.caches
            logits = self.model.run(part, self._ruler[:, : self.length + 1], *caches, out=[None, *caches])[0]
            self.length += part.size
        return logits

    def _grow(self, needed: int) -> None:
        capacity = max(needed + SPARE, 2 * self._ruler.size)
        capacity = min(capacity, self.limit or capacity)
        self._ruler = np.empty((1, capacity), np.uint8)
        specs = self.model.inputs[2:]
        shapes: Any = [[capacity if isinstance(dim, Expr) else dim for dim in spec.shape] for spec in specs]
        size = max(math.prod(shape) * spec.dtype.itemsize for shape, spec in zip(shapes, specs))
        size += -size % ALIGNMENT
        block = aligned_bytes(size * len(specs), zeroed=True)  # one, so that it is large enough to get huge pages
        caches = [np.ndarray(shape, spec.dtype, block, i * size) for i, (shape, spec) in enumerate(zip(shapes, specs))]
        for new, old in zip(caches, self.caches):
            new[tuple(map(slice, old.shape))] = old
        self.caches = caches
