"""The matrix kernel for a product that is written a tile at a time."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from strop.ir.dims import at_least
from strop.kernels.accumulate import SOURCE, WEIGHTS
from strop.kernels.cursor import Cursor
from strop.kernels.long_sums import Blocks
from strop.kernels.matrix.costs import Size
from strop.kernels.matrix.prefetch import Prefetch
from strop.kernels.matrix.tiled import Matrix
from strop.simd import Index, Var, Vec
from strop.simd.target import Target
from strop.simd.tile_products import TileProduct

RUN_CYCLES = 2.0


@dataclass(frozen=True)
class WholeTile(Matrix):
    product: TileProduct

    @property
    def most_blocks(self) -> int:
        return max(self.product.widest // self.vectors, 1)

    def total_cycles(self, target: Target, size: Size) -> float:
        """Results are narrowed and stored in runs of a power of two of vectors, so fewer and longer runs cost less."""
        cycles = super().total_cycles(target, size)
        if self.product.total.kind == "f":
            return cycles
        blocks = size.estimate(size.channels) / self.block
        return cycles + size.planned_pixels * blocks * self.vectors.bit_count() * RUN_CYCLES

    def generate(self, at: Cursor) -> None:
        self.product.versions(at.fn)  # so that their conditions are computed once, before all loops
        super().generate(at)

    def sum_taps(self, rows: Sequence[Cursor], totals: list[list[Var]], prefetch: Prefetch) -> None:
        fn = rows[0].fn
        start = self.product.sums_from([[total.get() for total in row] for row in totals])
        sums = [[fn.var(each) for each in row] for row in start]
        for holds, product in self.product.versions(fn):
            with fn.when(holds):
                Matrix.sum_taps(replace(self, product=product), rows, sums, prefetch)
        finished = self.product.rows_from([[each.get() for each in row] for row in sums], self.lanes)
        for row, values in zip(totals, finished):
            for total, value in zip(row, values):
                total.set(value)

    def sum_depth(self, rows: Sequence[Cursor], totals: list[list[Var]], prefetch: Prefetch, blocks: Blocks) -> None:
        fn, step = rows[0].fn, rows[0].step
        count, together = step.inner[-1], step.views[SOURCE].strides[-1] == self.group
        size = self.product.steps if together else 1
        rest = count % size
        for begin, end in blocks.runs(fn.size(count - rest)):
            for first in fn.loop(end, begin, size, runs=at_least(count, size)):
                prefetch.advance(size * self.step_weights)
                self._take(rows, totals, first, size)
        if not isinstance(rest, int):
            for first in fn.loop(fn.size(count), fn.size(count - rest)):
                self._take(rows, totals, first, 1)
        elif rest:
            self._take(rows, totals, fn.size(count - rest), rest)

    def _take(self, rows: Sequence[Cursor], totals: list[list[Var]], first: Index, steps: int) -> None:
        kind, step = self.product, rows[0].step
        depth, last, columns = len(step.extents) - 1, len(step.space) - 1, kind.columns(self.lanes)
        rows = [row.moved(depth, first) for row in rows]

        def weights(k: int, j: int) -> Vec:
            block, channel = divmod(j * columns, self.block)
            place = rows[0].moved(depth, k).moved(last, block * self.block).places[WEIGHTS]
            return self.encoding.load(place.opaque() + channel * kind.depth, kind, self.lanes)

        sums = [[total.get() for total in row] for row in totals]
        kind.multiply(sums, [row.places[SOURCE].opaque() for row in rows], weights, steps)
        for row, values in zip(totals, sums):
            for total, value in zip(row, values):
                total.set(value)
