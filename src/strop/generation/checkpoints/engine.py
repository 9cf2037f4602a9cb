"""The engine of a checkpoint: any number of sequences share each pass over the weights, and one pool of pages."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from strop.errors import InputError
from strop.generation.checkpoints.pages import Pages, Pool, table_of
from strop.runtime.model import Model

CHUNK = 512  # tokens in one pass: enough to keep the multipliers busy, and a bound on working memory


class _State(NamedTuple):
    """`tokens` are kept only for a long rope, under which all keys must be made again whenever `is_long` changes."""

    pages: Pages = Pages()
    tokens: tuple[int, ...] = ()
    is_long: bool = False
    source: Pages | None = None  # the keys and values that an encoder made


class _Piece(NamedTuple):
    """Those of a row's tokens that go into one pass."""

    row: int
    tokens: Sequence[int]


class PagedCache:
    def __init__(self, pool: Pool, state: _State) -> None:
        self.pool, self.state = pool, state

    @property
    def length(self) -> int:
        return self.state.pages.length

    @property
    def nbytes(self) -> int:
        """Of all its pages, though others may share some."""
        return sum(len(each.pages) for each in (self.state.pages, self.state.source) if each) * self.pool.page_bytes

    def rewind(self, length: int) -> None:
        self.state = self.state._replace(pages=self.state.pages.cut(length), tokens=self.state.tokens[:length])

    def copy(self) -> PagedCache:
        return PagedCache(self.pool, self.state)

    def __del__(self) -> None:
        self.state = _State()
        self.pool.trim()


class PagedEngine:
    """`layers` describes the `model`, and `encoder_decoder` the `encoder`."""

    def __init__(self, model: Model, encoder: Model | None = None) -> None:
        self.encoder, self.has_encoder = encoder, encoder is not None
        self.source_limit: int | None = encoder.metadata["source_limit"] if encoder else None
        self.model, self.vocabulary = model, int(model.outputs[0].shape[1])
        self.context_length, self._long_after = model.metadata["context_length"], model.metadata["long_after"]
        pools = model.inputs[3:]
        self._pool = Pool(len(pools), [*map(int, pools[0].shape[1:])], pools[0].dtype)

    def __reduce__(self) -> tuple[Any, ...]:
        return PagedEngine, (self.model, self.encoder)

    def cache(self) -> PagedCache:
        return PagedCache(self._pool, _State())

    def encode(self, source: Any) -> PagedCache:
        """An empty sequence that attends to these tokens, or to this spectrogram of [mels, frames]."""
        assert self.encoder
        spec = self.encoder.inputs[0]
        source = np.asarray(source, spec.dtype)
        length = len(source) if len(spec.shape) == 1 else self.source_limit
        if not length or length > (self.source_limit or length):
            raise InputError(f"the source has {length} tokens, but the model takes from 1 to {self.source_limit}")
        with self._pool.lock:
            pages = self._extended(Pages(), length)
            numbers, pools = np.array([page.number for page in pages.pages], np.int32), self._pool.arrays
            self.encoder.run(source, numbers, *pools, out=pools)
        return PagedCache(self._pool, _State(source=pages))

    def run(self, rows: Sequence[tuple[Any, Sequence[int]]]) -> np.ndarray:
        states, pending = map(list, zip(*[self._start(cache.state, tokens) for cache, tokens in rows]))
        logits: Any = None
        for pieces in _passes(pending):
            results = self._pass(states, pieces)
            if len(pieces) == len(rows):
                logits = results
            else:
                logits = np.empty((len(rows), self.vocabulary), np.float32) if logits is None else logits
                logits[[piece.row for piece in pieces]] = results
        for (cache, _), state in zip(rows, states):
            cache.state = state
        return logits

    def _start(self, state: _State, tokens: Sequence[int]) -> tuple[_State, Sequence[int]]:
        """What a sequence goes on from, and the tokens that must then pass."""
        if self.has_encoder and state.source is None:
            raise InputError("the model has an encoder, so a sequence must start from a source")
        if self._long_after is None:
            return state, tokens
        whole = (*state.tokens, *tokens)
        if (len(whole) > self._long_after) == state.is_long:
            return state._replace(tokens=whole), tokens
        return _State(Pages(), whole, not state.is_long), whole

    def _pass(self, states: list[_State], pieces: list[_Piece]) -> np.ndarray:
        """The table has a row for each piece, and then one for each source."""
        sources = list({id(source): source for row, _ in pieces if (source := states[row].source)}.values())
        places = {id(source): (i, source.length) for i, source in enumerate(sources, len(pieces))}
        tokens, last, sequences = [], [], []
        with self._pool.lock:
            for i, (row, ids) in enumerate(pieces):
                state, start = states[row], states[row].pages.length
                sequences.append(pages := self._extended(state.pages, len(ids)))
                shared = (i, state.is_long, *places.get(id(state.source), (0, 0)))
                tokens += [(*own, *shared) for own in zip(ids, pages.slots(start), range(start, pages.length))]
                last.append(len(tokens) - 1)
                states[row] = state._replace(pages=pages)
            inputs = np.array(tokens, np.int32), table_of(sequences + sources), np.array(last, np.int32)
            return self.model.run(*inputs, *self._pool.arrays, out=[None, *self._pool.arrays])[0]

    def _extended(self, pages: Pages, count: int) -> Pages:
        try:
            return self._pool.extended(pages, count)
        except MemoryError:
            raise InputError(f"out of memory for the keys and values of {pages.length + count} tokens") from None


def _passes(pending: Sequence[Sequence[int]]) -> Iterator[list[_Piece]]:
    """The rows' tokens in order, `CHUNK` at a time."""
    pieces: list[_Piece] = []
    room = CHUNK
    for row, tokens in enumerate(pending):
        while len(tokens):
            pieces.append(_Piece(row, tokens[:room]))
            tokens, room = tokens[room:], room - len(pieces[-1].tokens)
            if room == 0:
                yield pieces
                pieces, room = [], CHUNK
    if pieces:
        yield pieces
