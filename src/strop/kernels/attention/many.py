"""Attention for many queries, which lie across the lanes. Keys and values are broadcast, so nothing of them is packed,
and the softmax needs no sums across lanes:

    scores[key, query]     = sum over depth of keys[key, depth] * queries[depth, query]
    result[feature, query] = sum over key of values[key, feature] * weights[key, query]
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import partial, reduce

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
from strop.simd import Index, Pointer, Var, Vec, select
from strop.simd.function import floor_div, index_min
from strop.simd.target import Target
from strop.simd.vector import fold_lanes, transposed

BLOCK = 96  # keys whose scores stay in the first-level cache
BROADCASTS = 8  # in a tile; with two vectors that fills two multiply-add units


def tile_vectors(target: Target) -> int:
    """The vectors of queries in a tile. Narrow vectors come with more arithmetic units than load units."""
    return 4 if target.lanes(F32) < 8 and target.registers >= 32 else 2


def attend(at: Cursor, scoring: Scoring, tile: type[Tile], least: int) -> Index:
    """Attend with whole tiles of queries, and return how many are done. Those left would fill under `least` lanes."""
    fn, axes = at.fn, Axes.of(at.step)
    lanes, count = fn.target.lanes(F32), fn.size(at.step.space[axes.query])
    rows, padded = tile_vectors(fn.target) * lanes, count + (lanes - least)
    whole, done = count - count % rows, index_min(count, padded - padded % lanes)
    stack = _Stack(at, rows)
    for head in at.nest([axes.group]):
        for start in fn.loop(whole, step=rows):
            tile(head.moved(axes.query, start), scoring, stack, rows // lanes, rows).run()
        for start in fn.loop(done, whole, lanes):
            tile(head.moved(axes.query, start), scoring, stack, 1, index_min(count - start, lanes)).run()
    return done


class _Stack:
    """Matrices with a column for each query of a tile."""

    def __init__(self, at: Cursor, rows: int) -> None:
        heights = int(at.step.inner[1]), int(at.step.space[-1]), BLOCK + BROADCASTS, BLOCK
        self.queries, self.results, self.scores, self.bias = (at.fn.stack(F32, height * rows) for height in heights)
        self.firsts, self.ends = (at.fn.stack(np.int32, rows) for _ in range(2))


class Tile:
    """The code for `count` queries, in so many vectors. Lanes beyond them repeat the last."""

    dtype: np.dtype = F32  # of the lanes that are multiplied
    pack = 1  # numbers in each

    def __init__(self, at: Cursor, scoring: Scoring, stack: _Stack, vectors: int, count: Index) -> None:
        self.at, self.scoring, self.stack, self.count = at, scoring, stack, count
        self.fn, self.axes, self.lanes = at.fn, Axes.of(at.step), at.fn.target.lanes(F32)
        self.width, self.offsets = vectors * self.lanes, range(0, vectors * self.lanes, self.lanes)
        self.broadcasts = min(BROADCASTS, (at.fn.target.registers - vectors - self.pack) // vectors)
        self.steps, self.features = int(at.step.inner[1]) // self.pack, int(at.step.space[-1])
        total = first_total(at).splat(self.lanes)
        self.peaks, self.totals = self.variables(LOWEST), [self.fn.var(total) for _ in self.offsets]

    def variables(self, number: float, dtype: np.dtype = F32) -> list[Var]:
        return [self.fn.var(self.fn.constant(number, dtype, self.lanes)) for _ in self.offsets]

    def row(self, matrix: Pointer, i: Index) -> list[Pointer]:
        return [matrix + i * self.width + offset for offset in self.offsets]

    def load(self, matrix: Pointer, i: Index = 0) -> list[Vec]:
        return [place.load(self.lanes) for place in self.row(matrix, i)]

    def store(self, matrix: Pointer, i: Index, vectors: Sequence[Vec]) -> None:
        for place, vector in zip(self.row(matrix, i), vectors):
            place.store(vector)

    def query(self, at: Cursor, i: Index) -> Cursor:
        is_full = isinstance(self.count, int) and self.count == self.width
        return at.moved(self.axes.query, i if is_full else index_min(i, self.count - 1))

    def run(self) -> None:
        fn, stack = self.fn, self.stack
        first, end = self.keys_seen()
        self.load_queries()
        for feature in fn.loop(self.features):
            self.store(stack.results, feature, [fn.constant(0.0, F32, self.lanes)] * len(self.offsets))
        for start in fn.loop(end, first & -self.pack, BLOCK):
            block, count = self.at.moved(self.axes.key, start), index_min(end - start, BLOCK)
            self.multiply_keys(block, count)
            self.add_values(block, count, self.soften(block, start, count))
        totals = [total.get() for total in self.totals]
        for feature in fn.loop(self.features):
            self.store(
                stack.results, feature, [*map(self.scoring.normalized, self.load(stack.results, feature), totals)]
            )
        self.transpose_out()

    def load_queries(self) -> None:
        self.transpose_in(self.at, QUERIES, self.stack.queries, self.steps)

    def keys_seen(self) -> tuple[Index, Index]:
        """The first and the end of the keys that any of the tile's queries sees."""
        if not self.scoring.ranged:
            return self.scoring.keys_seen(self.at)
        fn, stack = self.fn, self.stack
        for i in fn.loop(self.width):
            for row, position in zip((stack.firsts, stack.ends), self.scoring.keys_seen(self.query(self.at, i))):
                (row + i).store(fn.index(position).to(np.int32))

        def extreme(row: Pointer, pick: Callable[[Vec, Vec], Vec]) -> Vec:
            return fold_lanes(reduce(pick, self.load(row)), pick).to(fn.target.index)

        self.seen_by_all = extreme(stack.firsts, Vec.max), extreme(stack.ends, Vec.min)
        return extreme(stack.firsts, Vec.min), extreme(stack.ends, Vec.max)

    def multiply_add(self, total: Vec, vector: Vec, number: Vec) -> Vec:
        return vector.mul_add(number, total)

    def products(
        self, matrix: Pointer, steps: Index, numbers: Callable[[Index], list[Pointer]], size: int
    ) -> list[list[Vec]]:
        """For each of `size` broadcast numbers, the sum of its products with the matrix's rows."""
        sums = [self.variables(0, self.dtype) for _ in range(size)]
        for i in self.fn.loop(steps, runs=True):
            vectors = self.load(matrix.to(self.dtype), i)
            for place, row in zip(numbers(i), sums):
                number = place.to(self.dtype).load().splat(self.lanes)
                for total, vector in zip(row, vectors):
                    total.set(self.multiply_add(total.get(), vector, number))
        return [[total.get() for total in row] for row in sums]

    def multiply_keys(self, block: Cursor, count: Index) -> None:
        size = self.broadcasts
        for start in self.fn.loop(count, step=size, runs=True):
            keys = [block.moved(self.axes.key, index_min(start + i, count - 1)).places[KEYS] for i in range(size)]
            rows = self.products(self.stack.queries, self.steps, partial(_across, keys), size)
            for i, row in enumerate(rows):
                self.store(self.stack.scores + i * self.width, start, row)

    def real_products(self, block: Cursor, key: Index) -> list[Vec]:
        return self.load(self.stack.scores, key)

    def soften(self, block: Cursor, start: Index, count: Index) -> list[Vec]:
        """Turn the block's products into weights. Returns the factors for what the earlier blocks gave."""
        own_peaks, before = self.score(block, start, count), [peak.get() for peak in self.peaks]
        peaks = [*map(higher, before, own_peaks)]
        sums, factors = self.weigh(count, own_peaks, peaks), [*map(weight, before, peaks)]
        for i, (total, peak) in enumerate(zip(self.totals, self.peaks)):
            total.set(total.get().mul_add(factors[i], sums[i]))
            peak.set(peaks[i])
        return factors

    def score(self, block: Cursor, start: Index, count: Index) -> list[Vec]:
        """Products become scores. Returns the highest."""
        fn, stack, peaks = self.fn, self.stack, self.variables(LOWEST)
        if self.scoring.biased and block.stride(BIAS, self.axes.query) != 0:
            self.transpose_in(block, BIAS, stack.bias, count)
        for ranges in self.ranges(start, count):
            for key in fn.loop(count, runs=True):
                row = [*map(self.scoring.score, self.real_products(block, key), self.bias(block, key))]
                for i, (first, end) in enumerate(ranges):
                    position = fn.index(start + key).to(np.int32)
                    row[i] = select((first <= position) & (end > position), row[i], -np.inf)
                self.store(stack.scores, key, row)
                for peak, score in zip(peaks, row):
                    peak.set(higher(peak.get(), score))
        return [peak.get() for peak in peaks]

    def ranges(self, start: Index, count: Index) -> Iterator[list[tuple[Vec, Vec]]]:
        """The lanes' first and end keys; or nothing, for a block that all see whole."""
        if not self.scoring.ranged:
            yield []
            return
        inside = (self.seen_by_all[0] <= start) & (self.seen_by_all[1] >= start + count)
        with self.fn.when(inside):
            yield []
        with self.fn.when(~inside):
            yield [*zip(self.load(self.stack.firsts), self.load(self.stack.ends))]

    def weigh(self, count: Index, own_peaks: Sequence[Vec], peaks: Sequence[Vec]) -> list[Vec]:
        """Scores become weights, given the highest of this block and of all so far. Returns their sums."""
        scores, sums, halvings = self.stack.scores, self.variables(0.0), headroom(self.at)
        for key in self.fn.loop(count, runs=True):
            row = [weight(score, peak, halvings) for score, peak in zip(self.load(scores, key), peaks)]
            self.store(scores, key, row)
            for total, each in zip(sums, row):
                total.set(total.get() + each)
        return [total.get() for total in sums]

    def bias(self, block: Cursor, key: Index) -> Sequence[Vec | None]:
        if self.scoring.biased and block.stride(BIAS, self.axes.query) != 0:
            return self.load(self.stack.bias, key)
        return [(block.places[BIAS] + key).load() if self.scoring.biased else None] * len(self.offsets)

    def real_sums(self, sums: list[Vec]) -> list[Vec]:
        return sums

    def add_values(self, block: Cursor, count: Index, factors: Sequence[Vec]) -> None:
        steps = floor_div(count + (self.pack - 1), self.pack)
        for start, size in _exact_tiles(self.at, self.features, self.broadcasts):
            values = partial(self.values, block.moved(self.axes.feature, start), size)
            for i, row in enumerate(self.products(self.stack.scores, steps, values, size)):
                results = self.stack.results + i * self.width
                self.store(results, start, [*map(Vec.mul_add, self.load(results, start), factors, self.real_sums(row))])

    def values(self, at: Cursor, size: int, step: Index) -> list[Pointer]:
        return [at.moved(self.axes.key, step * self.pack).places[VALUES] + i for i in range(size)]

    def squares(self, columns: Index) -> Iterator[tuple[Index, Index, int]]:
        """(first query, first column, side) of squares that cover the tile's rows of an operand."""
        fn, lanes = self.fn, self.lanes
        widest = min(1 << columns.bit_length() - 1, lanes) if isinstance(columns, int) else lanes
        for side, serves in ((widest, columns >= widest), (1, columns < widest)):
            if serves is not False:
                with fn.when(serves):
                    for query in fn.loop(self.width, step=side):
                        for column in fn.loop(columns, step=side, runs=True):
                            yield query, index_min(column, columns - side), side

    def transpose_in(self, at: Cursor, view: int, matrix: Pointer, columns: Index) -> None:
        for query, column, side in self.squares(columns):
            rows = [(self.query(at, query + i).places[view].to(F32) + column).load(side) for i in range(side)]
            for i, vector in enumerate(transposed(rows) if side > 1 else rows):
                (matrix + (column * self.width + query) + i * self.width).store(vector)

    def transpose_out(self) -> None:
        for query, column, side in self.squares(self.features):
            corner = self.stack.results + (column * self.width + query)
            rows = [(corner + i * self.width).load(side) for i in range(side)]
            for i, vector in enumerate(transposed(rows) if side > 1 else rows):
                (self.query(self.at, query + i).places[RESULT] + column).store(vector)


def _across(rows: Sequence[Pointer], step: Index) -> list[Pointer]:
    return [row.to(F32) + step for row in rows]


def _exact_tiles(at: Cursor, extent: int, size: int) -> Iterator[tuple[Index, int]]:
    """(start, size), with no overlap, since each tile adds to what is there."""
    whole = extent - extent % size
    for start in at.fn.loop(whole, step=size):
        yield start, size
    if whole < extent:
        yield whole, extent - whole
