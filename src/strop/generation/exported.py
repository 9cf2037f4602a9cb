"""The engine for decoders that optimum or onnxruntime-genai exported. It runs a batch's rows one after another."""

from __future__ import annotations

import math
import threading
import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np

from strop.generation.engine import Row
from strop.generation.folder import DecoderFolder
from strop.generation.step import Stepped
from strop.ir import Expr
from strop.runtime.binding import Spec
from strop.runtime.model import Model, load
from strop.runtime.source import Source
from strop.settings import Workload
from strop.storage.memory import ALIGNMENT, aligned_bytes

CHUNK = 512  # tokens of a prompt in one call: enough to keep the multipliers busy, and a bound on working memory
SPARE = 256  # places beyond those that are needed, when a buffer is made
PROMPT_SPEEDUP = 8  # roughly how many tokens of a prompt are read in the time of one single token


class _Buffer:
    """Keys and values with room for `capacity` tokens. Each cache that uses it holds a prefix of its `tokens`."""

    def __init__(self, specs: Sequence[Spec], capacity: int) -> None:
        self.capacity, self.tokens = capacity, list[int]()
        self.long_rope = False  # whether the keys were rotated by the table for long sequences
        self.lock, self.users = threading.Lock(), weakref.WeakSet[DenseCache]()
        self.past_length = np.empty((1, capacity), np.uint8)
        shapes: Any = [[capacity if isinstance(dim, Expr) else dim for dim in spec.shape] for spec in specs]
        size = max(math.prod(shape) * spec.dtype.itemsize for shape, spec in zip(shapes, specs))
        size += -size % ALIGNMENT
        self.nbytes = size * len(specs)
        block = aligned_bytes(self.nbytes, zeroed=True)  # one, so that it is large enough to get huge pages
        self.arrays = [np.ndarray(shapes[i], spec.dtype, block, i * size) for i, spec in enumerate(specs)]


class DenseCache:
    """A prefix of a buffer. Copies share the buffer; whichever would overwrite another's tokens moves out first."""

    def __init__(self, buffer: _Buffer, length: int) -> None:
        self.buffer, self.length = buffer, length
        self.move(buffer, length)

    @property
    def nbytes(self) -> int:
        return self.buffer.nbytes

    def rewind(self, length: int) -> None:
        self.length = length

    def copy(self) -> DenseCache:
        return DenseCache(self.buffer, self.length)

    def move(self, buffer: _Buffer, length: int) -> None:
        with self.buffer.lock:
            self.buffer.users.discard(self)
        with buffer.lock:
            self.buffer, self.length = buffer, length
            buffer.users.add(self)

    def claim(self, tokens: Sequence[int]) -> bool:
        """Take the buffer's next places for `tokens`, if it has them and no other cache uses them."""
        buffer = self.buffer
        with buffer.lock:
            if self.length + len(tokens) > buffer.capacity or any(user.length > self.length for user in buffer.users):
                return False
            buffer.tokens[self.length :] = tokens
            self.length += len(tokens)
            return True


def load_export(folder: DecoderFolder, options: dict[str, Any]) -> ExportedEngine:
    source = Source.open(folder.model, copied=False).rewritten(Stepped(folder.decoder.get("head_size")))
    options = {"workload": Workload(decodes=True), **options}
    return ExportedEngine(load(source, **options), folder.context)


class ExportedEngine:
    """`model` is a decoder after `Stepped`."""

    def __init__(self, model: Model, context_length: int | None) -> None:
        self.model, self.context_length = model, context_length
        (size,) = self.model.outputs[0].shape
        self.vocabulary = size if isinstance(size, int) else self.run([(self.cache(), [0])]).shape[1]

    def cache(self) -> DenseCache:
        return DenseCache(_Buffer(self.model.inputs[2:], 0), 0)

    def run(self, rows: Sequence[Row]) -> np.ndarray:
        caches: list[Any] = [cache for cache, _ in rows]
        originals = [cache.copy() for cache in caches]
        try:
            logits = [self._extend(cache, tokens) for cache, (_, tokens) in zip(caches, rows)]
            return logits[0][None] if len(logits) == 1 else np.stack(logits)
        except BaseException:
            for cache, original in zip(caches, originals):
                cache.move(original.buffer, original.length)
            raise

    def _extend(self, cache: DenseCache, tokens: Sequence[int]) -> np.ndarray:
        total = cache.length + len(tokens)
        switch = self.model.metadata["rope_switch"]
        long_rope = switch is not None and total > switch
        if cache.length and (long_rope != cache.buffer.long_rope or self._is_quicker_afresh(len(tokens), total)):
            tokens = [*cache.buffer.tokens[: cache.length], *tokens]
            cache.move(self._buffer_for(total), 0)
        seen = cache.length
        if not cache.claim(tokens):
            self._move_out(cache, total)
            cache.claim(tokens)
        buffer, ids = cache.buffer, np.array([tokens], np.int64)
        buffer.long_rope = long_rope
        while seen < total:
            count = self._chunk(seen, total)
            part, ids = ids[:, :count], ids[:, count:]
            past_length = buffer.past_length[:, : seen + 1]
            logits = self.model.run(part, past_length, *buffer.arrays, out=[None, *buffer.arrays])[0]
            seen += part.size
        return logits

    def _is_quicker_afresh(self, count: int, total: int) -> bool:
        """Whether to read a whole sequence again, rather than its last `count` tokens one by one."""
        return not self.model.metadata["takes_chunks"] and count > 1 and count * PROMPT_SPEEDUP > total

    def _chunk(self, seen: int, total: int) -> int:
        """The most tokens for the call that follows `seen` of them."""
        if not self.model.metadata["takes_chunks"]:
            return 1 if seen else total
        switch = self.model.metadata["rope_switch"]
        if switch is not None and total > switch:  # so that the graph takes the long table from the start
            return max(CHUNK, switch + 1 - seen)
        return CHUNK

    def _buffer_for(self, total: int) -> _Buffer:
        capacity = total + max(SPARE, total // 2)
        return _Buffer(self.model.inputs[2:], min(capacity, self.context_length or capacity))

    def _move_out(self, cache: DenseCache, total: int) -> None:
        """Give `cache` a buffer of its own, with room for `total` tokens."""
        old, new = cache.buffer, self._buffer_for(total)
        new.tokens = old.tokens[: cache.length]
        for spec, source, target in zip(self.model.inputs[2:], old.arrays, new.arrays):
            used = tuple(slice(cache.length if isinstance(dim, Expr) else None) for dim in spec.shape)
            target[used] = source[used]
        cache.move(new, cache.length)
