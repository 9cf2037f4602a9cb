"""The kernel for `paged_attention`, which serves a prompt, a single token and a batch of sequences alike.

The work is a list of rows, one for each shared head, token and query head of the group, in that order. Neighbouring
rows that read the same pages form a tile. With 3 query heads to a group and tiles of 6 rows, a prompt goes two tokens
at a time, and a decoding step passes over each key once for all 3 heads. Both products are register tiles:

    scores[row, key]      = sum over depth of queries[row, depth] * keys[depth, key]
    results[row, feature] = sum over key of weights[row, key] * values[key, feature]

A row's sums are taken in the same order in any tile, so a sequence gets the same bits alone and in a batch.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from strop.ir import Node, Shape, TensorType
from strop.kernels.attention.softmax import F32, LOWEST, Scoring, higher, weight
from strop.kernels.cursor import Cursor
from strop.kernels.kernel import Builder, Kernel, Strides
from strop.kernels.step import Step, View
from strop.operators.layers.paged_attention import PAGE
from strop.operators.registry import PRIMITIVES
from strop.simd import Index, Pointer, Var, Vec, select
from strop.simd.function import index_max, index_min
from strop.simd.target import Target
from strop.simd.vector import I32, fold_lanes

RESULT, QUERIES, POOL, TABLE, SPANS, ROW_NUMBER, BIAS = range(7)  # the views
TOKEN, HEAD = 1, 2  # axes of the space
BLOCK = 512  # keys whose scores stay in the first-level cache
AHEAD = 4  # pages by which keys and values are fetched early
HEADROOM = 20.0  # halvings of each weight, so that a sum over a million keys overflows only if a softmax's does


@dataclass(frozen=True)
class PagedAttention(Kernel):
    """A tile is `rows` by `vectors` of sums."""

    scoring: Scoring
    rows: int
    vectors: int

    fixed_axes = 4
    takes_tail = False

    def result_type(self, queries: TensorType, *_: TensorType) -> TensorType:
        return TensorType(F32, queries.shape)

    def reference(self, *operands: np.ndarray) -> np.ndarray:
        scale, cap = self.scoring.scale, self.scoring.cap
        return PRIMITIVES["paged_attention"].compute(*operands, scale=scale * (cap or 1), cap=cap)

    def lay_out(self, step: Builder, node: Node) -> Strides:
        """The space is (row, token, head, feature), and inside (page of a sequence, sequence, page, shared head).

        Threads cut only the first axis. The others give the kernel its sizes and strides.
        """
        queries, pool, table, spans, *biases = node.inputs
        count, heads, _ = queries.shape
        step.start(self, (count * heads, *queries.shape), (*table.shape[::-1], *pool.shape[:2]))
        step.add(view := step.dense(queries, 2), (0, *view.strides, 0, 0, 0, 0))
        step.add(view := step.dense(pool), (0, 0, 0, 0, 0, 0, *view.strides[:2]))
        step.add(view := step.dense(table), (0, 0, 0, 0, *view.strides[::-1], 0, 0))
        step.add(view := step.dense(spans, 1), (0, view.strides[0], 0, 0, 0, 0, 0, 0))
        step.add(View(None, I32, 0, ()), (1, 0, 0, 0, 0, 0, 0, 0))
        for bias in biases:
            step.add(view := step.dense(bias, 2), (0, *view.strides[:2], 0, PAGE, 0, 0, 0))

        def arrange(strides: Shape) -> Shape:
            return (0, *strides)

        return arrange

    def granule(self, step: Step, axis: int) -> int:
        return 1 if axis == 0 else 1 << 30

    def cycles(self, step: Step, target: Target) -> float:
        scores = step.estimate(step.space[0] * step.inner[0] * PAGE)
        return scores * (2 * int(step.space[-1]) + 20) / 2 / target.lanes(F32)

    def describe(self, step: Step, target: Target) -> str:
        stored = "float32" if step.views[POOL].dtype == F32 else "float16"
        return f"{stored}_paged_attention_{self.rows}x{self.vectors * target.lanes(F32)}"

    def generate(self, at: Cursor) -> None:
        fn, first = at.fn, at.fn.index(at.places[ROW_NUMBER])
        row, stop = fn.var(first), first + fn.size(at.step.space[0])
        with fn.forever() as done:
            fn.leave(done, row.get() >= stop)
            row.set(row.get() + _Tile(self, at, row.get(), stop).run())


class _Tile:
    """The rows from `row` on that read the same pages. Their queries, scores and sums lie on the stack."""

    def __init__(self, kernel: PagedAttention, at: Cursor, row: Vec, stop: Vec) -> None:
        fn = self.fn = at.fn
        self.kernel, self.at, self.lanes = kernel, at, fn.target.lanes(F32)
        self.width, self.depth = kernel.vectors * self.lanes, int(at.step.space[-1])
        self.pitch = self.depth + -self.depth % self.lanes
        self.group = int(at.step.space[HEAD]) // int(at.step.inner[3])
        rows_of_head = fn.size(at.step.space[TOKEN]) * self.group
        self.head, self.first_row = row / rows_of_head, row % rows_of_head
        self.most = (stop - row).min(rows_of_head - self.first_row).min(kernel.rows)
        self.queries, self.results = (fn.stack(F32, kernel.rows * self.pitch) for _ in range(2))
        self.scores = fn.stack(F32, kernel.rows * BLOCK)
        self.peaks, self.totals, self.factors = (fn.stack(F32, kernel.rows) for _ in range(3))
        self.zero = fn.constant(0.0, F32, self.lanes)
        self.sequence = self.span(0)[0]

    def run(self) -> Vec:
        """Returns the number of its rows."""
        fn = self.fn
        count, first, self.end = self.start_rows()
        for start in fn.loop(self.end, first & -BLOCK, BLOCK):
            block = _Block(start, (first & -self.width).max(start), self.end.min(start + BLOCK))
            for rows in self.each_count(count):
                self.multiply_keys(block, rows)
            for row in fn.loop(count, runs=True):
                self.soften(block, row)
            for rows in self.each_count(count):
                self.add_values(block, first.max(start), rows)
        for row in fn.loop(count, runs=True):
            total, result = (self.totals + row).load(), self.row(row).places[RESULT]
            for start, size in self.pieces(0, self.depth):
                (result + start).store((self.results + row * self.pitch + start).load(self.lanes) / total, size)
        return count

    def each_count(self, count: Vec) -> Iterator[int]:
        for rows in range(1, self.kernel.rows + 1):
            with self.fn.when(count.equals(rows)):
                yield rows

    def row(self, i: Index) -> Cursor:
        row = self.first_row + i
        return self.at.at([(TOKEN, row / self.group), (HEAD, self.head * self.group + row % self.group)])

    def span(self, row: Index) -> tuple[Vec, Vec, Vec]:
        """The sequence, and the first and the end of the keys that the row sees, all held within the table."""
        pages, sequences = (self.fn.size(size) for size in self.at.step.inner[:2])
        place = self.row(row).places[SPANS]
        sequence, first, end = ((place + i).load().to(self.fn.target.index).max(0) for i in range(3))
        return sequence.min(sequences - 1), first, end.min(pages * PAGE)

    def pieces(self, start: int, stop: int) -> list[tuple[int, int]]:
        """(start, size) of each vector of features."""
        return [(each, min(self.lanes, stop - each)) for each in range(start, stop, self.lanes)]

    def start_rows(self) -> tuple[Vec, Vec, Vec]:
        """Copies the queries and clears the sums. Returns the number of rows, and the range of keys that any sees."""
        fn = self.fn
        count, firsts, ends = fn.var(0), fn.var(self.span(0)[1]), fn.var(0)
        with fn.forever() as full:
            fn.leave(full, (row := count.get()) >= self.most)
            sequence, first, end = self.span(row)
            fn.leave(full, sequence.differs(self.sequence))
            for start, size in self.pieces(0, self.depth):
                query = (self.row(row).places[QUERIES] + start).load(self.lanes, size)
                (self.queries + row * self.pitch + start).store(query)
                (self.results + row * self.pitch + start).store(self.zero)
            (self.peaks + row).store(fn.constant(LOWEST, F32))
            (self.totals + row).store(fn.constant(0.0, F32))
            firsts.set(firsts.get().min(first))
            ends.set(ends.get().max(end))
            count.set(row + 1)
        return count.get(), firsts.get(), ends.get()

    def page(self, key: Index) -> Pointer:
        """The keys of the page that holds this position; past the tile's last position, those of its last page."""
        at, fn = self.at, self.fn
        column, sequence, page, head = range(len(at.step.space), len(at.step.extents))
        entry = at.at([(sequence, self.sequence), (column, (self.end - 1).min(key) / PAGE)]).places[TABLE]
        number = entry.load().to(fn.target.index).max(0).min(fn.size(at.step.extents[page]) - 1)
        return at.at([(page, number), (head, self.head)]).places[POOL]

    def values_of(self, page: Pointer) -> Pointer:
        return page + PAGE * self.depth

    def load(self, place: Pointer, size: int | None = None) -> Vec:
        stored = place.load(self.lanes, size)
        return stored if stored.dtype == F32 else self.fn.target.from_half(stored)

    def sums(self, rows: int, vectors: int) -> list[list[Var]]:
        return [[self.fn.var(self.zero) for _ in range(vectors)] for _ in range(rows)]

    def accumulate(self, sums: list[list[Var]], numbers: Pointer, pitch: int, vectors: Sequence[Vec]) -> None:
        """One step of a product: each row's number times the vectors."""
        for row, totals in enumerate(sums):
            factor = (numbers + row * pitch).load().splat(self.lanes)
            for total, vector in zip(totals, vectors):
                total.set(vector.mul_add(factor, total.get()))

    def multiply_keys(self, block: _Block, rows: int) -> None:
        """Lanes past the last key get products with whatever the page holds, which `soften` drops."""
        fn, offsets = self.fn, range(0, self.width, self.lanes)
        for key in fn.loop(block.stop, block.first, self.width, runs=True):
            within = key % PAGE if self.width < PAGE else 0
            columns = [self.page(key + offset // PAGE * PAGE) + within + offset % PAGE for offset in offsets]
            coming = [self.coming(block, key + offset) for offset in range(0, self.width, PAGE)]
            sums = self.sums(rows, len(columns))
            for i in fn.loop(self.depth):
                for page in coming:
                    fn.target.prefetch(page + i * PAGE)
                vectors = [self.load(column + i * PAGE) for column in columns]
                self.accumulate(sums, self.queries + i, self.pitch, vectors)
            for row, totals in enumerate(sums):
                for offset, total in zip(offsets, totals):
                    (self.scores + (key - block.start) + (row * BLOCK + offset)).store(total.get())

    def coming(self, block: _Block, key: Index) -> Pointer:
        """What is read `AHEAD` pages after this key: more keys, or the block's first values."""
        later = self.fn.index(key) + AHEAD * PAGE
        beyond = later >= block.stop
        page = self.page(select(beyond, later - block.stop + block.first, later))
        return page + select(beyond, self.fn.index(PAGE * self.depth), 0)

    def soften(self, block: _Block, row: Index) -> None:
        """Turn a row's products into weights, and find the factor for what the earlier blocks gave."""
        fn, lanes, scoring = self.fn, self.lanes, self.kernel.scoring
        scores, (_, first, end) = self.scores + (row * BLOCK - block.start), self.span(row)
        before = (self.peaks + row).load()
        peaks, sums = fn.var(before.splat(lanes)), fn.var(self.zero)
        for key in fn.loop(block.stop, block.first, lanes, runs=True):
            bias = (self.row(row).places[BIAS] + key).load(lanes) if scoring.biased else None
            positions = fn.lane_numbers(lanes) + fn.index(key).to(I32)
            seen = (positions >= first.to(I32)) & (positions < end.to(I32))
            (scores + key).store(score := select(seen, scoring.score((scores + key).load(lanes), bias), -np.inf))
            peaks.set(higher(peaks.get(), score))
        peak = fold_lanes(peaks.get(), higher)
        for key in fn.loop(block.stop, block.first, lanes, runs=True):
            (scores + key).store(weights := weight((scores + key).load(lanes), peak, HEADROOM))
            sums.set(sums.get() + weights)
        (self.peaks + row).store(peak)
        (self.factors + row).store(factor := weight(before, peak))
        (self.totals + row).store((self.totals + row).load().mul_add(factor, fold_lanes(sums.get(), Vec.__add__)))

    def add_values(self, block: _Block, first: Vec, rows: int) -> None:
        whole = self.depth - self.depth % self.width
        for feature in self.fn.loop(whole, step=self.width):
            self.add_features(block, first, rows, feature, self.pieces(0, self.width))
        if whole < self.depth:
            self.add_features(block, first, rows, 0, self.pieces(whole, self.depth))

    def add_features(self, block: _Block, first: Vec, rows: int, feature: Index, pieces: list[tuple[int, int]]) -> None:
        fn, sums = self.fn, self.sums(rows, len(pieces))
        line = 64 // self.at.step.views[POOL].dtype.itemsize
        for page in fn.loop(block.stop, first & -PAGE, PAGE, runs=True):
            values, coming = (self.values_of(self.page(key)) + feature for key in (page, page + AHEAD * PAGE))
            weights = self.scores + (page - block.start)
            for i in fn.loop(index_min(block.stop - page, PAGE), index_max(first - page, 0)):
                for start in range(pieces[0][0], pieces[-1][0] + 1, line):
                    fn.target.prefetch(coming + i * self.depth + start)
                vectors = [self.load(values + i * self.depth + start, size) for start, size in pieces]
                self.accumulate(sums, weights + i, BLOCK, vectors)
        for row, totals in enumerate(sums):
            factor = (self.factors + row).load()
            for (start, _), total in zip(pieces, totals):
                place = self.results + feature + (row * self.pitch + start)
                place.store(place.load(self.lanes).mul_add(factor, total.get()))


@dataclass(frozen=True)
class _Block:
    """The keys from `first` to `stop`, among the `BLOCK` that begin at `start`."""

    start: Index
    first: Vec
    stop: Vec
