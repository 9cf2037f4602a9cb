"""Software prefetch of a matrix kernel's weights."""

from __future__ import annotations

from collections.abc import Sequence

from strop.ir.dims import product
from strop.kernels.accumulate import WEIGHTS
from strop.kernels.cursor import Cursor

MOST_TILES = 48  # weights that serve more tiles than this are not worth prefetching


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
