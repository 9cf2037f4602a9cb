"""The depthwise kernel for a byte dot product, on up to a whole vector of bytes at a time.

Zips interleave tap rows in few instructions, but work within 128 bits, and so leave the channels out of order. Weights
are packed in that order, and the tail works in it too; the packs that narrow its result undo it.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from strop.kernels.accumulate import SOURCE, Tail
from strop.kernels.cursor import Cursor, Lanes
from strop.kernels.depthwise.strips import Depthwise, side_by_side
from strop.kernels.step import Step
from strop.kernels.tiling import sweep, tiles
from strop.simd import Vec, join, portable
from strop.simd.products import Product
from strop.simd.target import Target
from strop.simd.vector import zips

VECTORS = 4  # of sums, from one of bytes
LIVE_PIXELS = 5  # whose registers it needs: the sums of two, and inputs and weights as many as three
MOST_STEPS = 16  # of the product, for one result


@dataclass(frozen=True)
class ZippedDepthwise(Depthwise):
    @staticmethod
    def suits(target: Target, product: Product, channels: int, height: int, width: int) -> bool:
        fits = target.registers >= LIVE_PIXELS * VECTORS and -(-height // 4) * width <= MOST_STEPS
        return product.depth == 4 and fits and channels >= 2 * target.lanes(product.total)

    def channel_order(self, channels: int) -> list[int]:
        runs = portable.pieces(channels // self.lanes, VECTORS)
        order = [start * self.lanes + i for start, size in runs for i in self._order(size * self.lanes)]
        return [*order, *range(len(order), channels)]

    def describe(self, step: Step, target: Target) -> str:
        return f"{super().describe(step, target)}_zipped"

    def cycles(self, step: Step, target: Target) -> float:
        return super().cycles(step, target) / 2

    def granule(self, step: Step, axis: int) -> int:
        return VECTORS * self.lanes if axis == len(step.space) - 1 else 1

    def generate(self, at: Cursor) -> None:
        fn, step = at.fn, at.step
        row, channel = len(step.space) - 3, len(step.space) - 1
        for image in at.nest(range(row)):
            for first, lanes in sweep(fn, step.space[channel], channel, self.lanes, VECTORS * self.lanes, True):
                self._channels(image.moved(channel, first), lanes)

    def _channels(self, at: Cursor, lanes: Lanes) -> None:
        row, column, _ = range(len(at.step.space) - 3, len(at.step.space))
        if lanes.width > self.lanes:
            lanes = replace(lanes, order=self._order(lanes.width))
        tail = Tail(at, (row, column), [(0, lanes)], min(self.lanes, lanes.width))
        # Operands are put in order once; where they already are, loading them again takes fewer registers.
        moved = self.lanes > 4
        known = at.hoist(at.step.result, tail.varying, lanes) if moved else {}
        start = tail.start(at, self.product.total) if moved else []
        for line in at.nest([row]):
            for first, count in tiles(at.fn, at.step.space[column], self._columns(at.step, at.fn.target)):
                here = line.moved(column, first)
                for pixel, sums in self._sums(here, count, lanes, lambda: start or tail.start(at, self.product.total)):
                    tail.store_piece(here.moved(column, pixel), lanes, known, join(sums))

    def _columns(self, step: Step, target: Target) -> int:
        """Sums are finished as soon as they can be, so only those under the filter need registers."""
        pixel, tap = (abs(step.estimate(step.views[SOURCE].strides[axis])) for axis in (len(step.space) - 2, -1))
        most = target.registers // VECTORS - 3
        columns = super()._columns(step, target)
        return columns if (int(step.inner[1]) - 1) * tap < most * pixel else min(most, columns)

    def _sums(
        self, at: Cursor, count: int, lanes: Lanes, start: Callable[[], list[Vec]]
    ) -> Iterator[tuple[int, list[Vec]]]:
        kind, (height, width), channel = self.product, map(int, at.step.inner), len(at.step.space) - 1
        uses = self._uses(at, count, width)
        sums, left = defaultdict[int, list[Vec]](lambda: list(start())), Counter(dict.fromkeys(range(count), width))
        for offset in sorted(uses, key=at.step.estimate):
            for top in range(0, height, kind.depth):
                rows = [at.moved(channel + 1, i) for i in range(top, min(top + kind.depth, height))]
                sources = self._zipped([row.load(SOURCE, lanes, at.fn.size(offset)).splat(lanes.width) for row in rows])
                for (pixel, tap), (i, source) in ((use, each) for use in uses[offset] for each in enumerate(sources)):
                    place = rows[0].at([(channel + 2, tap), (channel, i * self.lanes)])
                    for part in self._weights(place, source.lanes):
                        sums[pixel][i] = at.fn.target.dot(kind, sums[pixel][i], source, part)
            left.subtract(met := Counter(pixel for pixel, _ in uses[offset]))
            yield from ((pixel, sums[pixel]) for pixel in met if not left[pixel])

    def _order(self, width: int) -> tuple[int, ...]:
        vectors = max(width // self.lanes, 1)
        order = np.arange(width).reshape(-1, vectors, 4).transpose(1, 0, 2) if vectors > 1 else np.arange(width)
        return tuple(order.ravel().tolist())

    def _zipped(self, rows: Sequence[Vec]) -> list[Vec]:
        """The bytes past the last row meet zero weights, so they may hold anything."""
        if rows[0].lanes <= self.lanes:
            return [side_by_side(rows, self.product.total)]
        pairs = [rows[:2], rows[2:] or rows[:2]]
        if rows[0].lanes == VECTORS * self.lanes:
            halves = [[half.bits(np.uint16) for half in zips(pair[0], pair[-1])] for pair in pairs]
        else:
            halves = [[side_by_side(pair, np.dtype(np.uint16))] for pair in pairs]
        return [half.bits(self.product.total) for pair in zip(*halves) for half in zips(*pair)]
