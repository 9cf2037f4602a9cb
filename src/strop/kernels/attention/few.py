"""Attention for one query at a time, as in a decoder's step. The depth lies across the lanes, and the heads that share
a key and value head go together, so that the cache passes through the core once."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from strop.kernels.attention.softmax import (
    BIAS,
    F32,
    KEYS,
    LOWEST,
    QUERIES,
    RESULT,
    VALUES,
    Axes,
    Scoring,
    first_total,
    headroom,
    higher,
    weight,
)
from strop.kernels.cursor import Cursor
from strop.kernels.tiling import tiles
from strop.simd import Index, Pointer, Vec, portable, select
from strop.simd.function import index_min
from strop.simd.vector import fold_each, fold_lanes

BLOCK = 32  # keys; each pass over a block prefetches for the next, and a short one keeps memory busy
HEADS = 4  # that go together
LINE = 16  # floats in a cache line


def attend(at: Cursor, scoring: Scoring, first: Index) -> None:
    """Attend with each query from `first` on."""
    axes = Axes.of(at.step)
    for query in at.fn.loop(at.fn.size(at.step.space[axes.query]), first):
        for start, size in tiles(at.fn, at.step.space[axes.group], HEADS):
            _Heads(at.at([(axes.query, query), (axes.group, start)]), scoring, size).run()


class _Heads:
    def __init__(self, at: Cursor, scoring: Scoring, count: int) -> None:
        fn = self.fn = at.fn
        self.at, self.scoring, self.axes, self.lanes = at, scoring, Axes.of(at.step), fn.target.lanes(F32)
        self.heads = range(count)
        self.depth, self.features = (self.pieces(int(size)) for size in (at.step.inner[1], at.step.space[-1]))
        self.pitch = len(self.features) * self.lanes
        self.partial, self.scores = fn.stack(F32, count * BLOCK * self.lanes), fn.stack(F32, count * BLOCK)
        self.results = fn.stack(F32, count * self.pitch)
        self.peaks, self.totals, self.factors = (fn.stack(F32, count) for _ in range(3))
        self.zero = fn.constant(0.0, F32, self.lanes)

    def pieces(self, size: int) -> list[tuple[int, int]]:
        """(start, count) of each vector in a row."""
        return [(start, min(self.lanes, size - start)) for start in range(0, size, self.lanes)]

    def load(self, row: Pointer, pieces: Sequence[tuple[int, int]]) -> list[Vec]:
        """A row as vectors, with zeros past its end."""
        vectors = [((row + start).load(self.lanes, count), count) for start, count in pieces]
        return [x if n == self.lanes else select(portable.first_lanes(x, self.lanes, n), x, 0.0) for x, n in vectors]

    def run(self) -> None:
        fn, (first, end) = self.fn, self.scoring.keys_seen(self.at)
        for head in fn.loop(len(self.heads)):
            (self.peaks + head).store(fn.constant(LOWEST, F32))
            (self.totals + head).store(first_total(self.at))
        for start in fn.loop(len(self.heads) * self.pitch, step=self.lanes):
            (self.results + start).store(self.zero)
        for start in fn.loop(end, first, BLOCK):
            block, count = self.at.moved(self.axes.key, start), index_min(end - start, BLOCK)
            self.multiply_keys(block, count)
            for head in fn.loop(len(self.heads)):
                self.soften(block.moved(self.axes.group, head), head, count)
            self.add_values(block, count)
        for head in fn.loop(len(self.heads)):
            total, result = (self.totals + head).load(), self.at.moved(self.axes.group, head).places[RESULT]
            for start, count in self.features:
                weighted = (self.results + head * self.pitch + start).load(self.lanes)
                (result + start).store(self.scoring.normalized(weighted, total), count)

    def prefetch(self, row: Pointer, pieces: Sequence[tuple[int, int]]) -> None:
        for start, _ in pieces:
            if start % LINE == 0:
                self.fn.target.prefetch(row + start)

    def multiply_keys(self, block: Cursor, count: Index) -> None:
        """Store a vector of products for each head and key, whose lanes have yet to be summed."""
        queries = [self.load(self.at.moved(self.axes.group, head).places[QUERIES], self.depth) for head in self.heads]
        for key in self.fn.loop(count, runs=True):
            here = block.moved(self.axes.key, key)
            self.prefetch(here.places[VALUES], self.features)
            row = self.load(here.places[KEYS], self.depth)
            for head, query in enumerate(queries):
                total = row[0] * query[0]
                for a, b in zip(row[1:], query[1:]):
                    total = a.mul_add(b, total)
                (self.partial + key * self.lanes + head * BLOCK * self.lanes).store(total)

    def soften(self, block: Cursor, head: Index, count: Index) -> None:
        fn, lanes, scores = self.fn, self.lanes, self.scores + head * BLOCK
        before = (self.peaks + head).load()
        peaks, sums = fn.var(before.splat(lanes)), fn.var(self.zero)
        for start in fn.loop(count, step=lanes, runs=True):
            partial, left = self.partial + (head * BLOCK + start) * lanes, index_min(count - start, lanes)
            products = fold_each([(partial + i * lanes).load(lanes) for i in range(lanes)], Vec.__add__)
            bias = (block.places[BIAS] + start).load(lanes, left) if self.scoring.biased else None
            row = select(portable.first_lanes(products, lanes, left), self.scoring.score(products, bias), -np.inf)
            (scores + start).store(row)
            peaks.set(higher(peaks.get(), row))
        peak, halvings = fold_lanes(peaks.get(), higher), headroom(self.at)
        for start in fn.loop(count, step=lanes, runs=True):
            (scores + start).store(row := weight((scores + start).load(lanes), peak, halvings))
            sums.set(sums.get() + row)
        (self.peaks + head).store(peak)
        (self.factors + head).store(factor := weight(before, peak))
        (self.totals + head).store((self.totals + head).load().mul_add(factor, fold_lanes(sums.get(), Vec.__add__)))

    def add_values(self, block: Cursor, count: Index) -> None:
        fn, heads = self.fn, self.heads
        size = (fn.target.registers - len(heads) - 1) // len(heads)
        for pieces in np.array_split(self.features, -(-len(self.features) // size)):
            columns = [(int(start), int(n)) for start, n in pieces]
            sums = [[fn.var(self.zero) for _ in columns] for _ in heads]
            for key in fn.loop(count, runs=True):
                here = block.moved(self.axes.key, key)
                if columns[0][0] == 0:
                    self.prefetch(here.moved(self.axes.key, BLOCK).places[KEYS], self.depth)
                weights = [(self.scores + key + head * BLOCK).load().splat(self.lanes) for head in heads]
                for column, totals in zip(columns, zip(*sums)):
                    (vector,) = self.load(here.places[VALUES], [column])
                    for total, each in zip(totals, weights):
                        total.set(vector.mul_add(each, total.get()))
            for head in heads:
                factor = (self.factors + head).load()
                for (start, _), total in zip(columns, sums[head]):
                    place = self.results + (head * self.pitch + start)
                    place.store(place.load(self.lanes).mul_add(factor, total.get()))
