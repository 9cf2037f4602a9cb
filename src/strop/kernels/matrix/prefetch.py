"""Software prefetch of a matrix kernel's weights."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from strop.ir.dims import product
from strop.kernels.accumulate import WEIGHTS
from strop.kernels.cursor import Cursor

MOST_TILES = 48  # weights that serve more tiles than this are not worth prefetching
LINE, AHEAD = 64, 4096  # bytes: of the cache's line, and by which weights that serve one tile are fetched early


class Prefetch:
    """Fetches the weights that come next, which may be the next layer's, a little in each step of every tile."""

    def __init__(self, following: Cursor, shared: Sequence[int], pixels: int | None, rows: int) -> None:
        step, self.start = following.step, following.places[WEIGHTS]
        tiles = 1 if pixels is None else -(-step.estimate(step.space[pixels]) // rows)
        self.tiles = tiles * step.estimate(product(step.space[axis] for axis in shared))
        self.done = following.fn.var(0)
        buffer = step.views[WEIGHTS].buffer
        self.wanted = 1 < self.tiles <= MOST_TILES and buffer is not None and buffer.region == "weights"

    def advance(self, weights: int) -> None:
        if self.wanted:
            self.start.fn.target.prefetch(self.start + self.done.get())
            self.done.set(self.done.get() + -(-weights // self.tiles))


class Stream(Prefetch):
    """For weights that serve one tile and come from memory: fetches all of them, a little before they are read."""

    def __init__(self, at: Cursor) -> None:
        self.start, self.done = at.places[WEIGHTS], at.fn.var(0)

    def advance(self, weights: int) -> None:
        ahead = (self.start + self.done.get()).to(np.uint8) + AHEAD
        for offset in range(0, weights * self.start.dtype.itemsize, LINE):
            self.start.fn.target.prefetch(ahead + offset)
        self.done.set(self.done.get() + weights)
