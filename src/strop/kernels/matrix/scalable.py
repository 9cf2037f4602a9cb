"""The matrix kernel for vectors whose length only the CPU knows.

Weights are packed in wide blocks of channels, whatever that length. A tile is some pixels by one group of registers,
and takes as many of a block's channels at a time as the group holds.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Self

from strop.ir.dims import at_least, product
from strop.kernels.accumulate import SOURCE, WEIGHTS, Tail
from strop.kernels.cursor import Cursor, Lanes
from strop.kernels.long_sums import Blocks
from strop.kernels.matrix.costs import Size, cover_cycles
from strop.kernels.matrix.prefetch import Prefetch
from strop.kernels.matrix.tiled import Matrix, pixel_axis
from strop.kernels.step import Step
from strop.kernels.tiling import sweep, tile_sizes
from strop.simd import Index, Var
from strop.simd.products import Product
from strop.simd.target import Target

GROUP = 4  # registers that act as one vector
LANES = 8  # of such a vector, for every 64 bits of a register
ROWS = 6
WIDEST = 128  # channels in a block, which fill a group of 1,024-bit registers
USUAL = 32  # lanes in a group of 256-bit ones, for which blocks and costs are chosen


@dataclass(frozen=True)
class ScalableMatrix(Matrix):
    most_blocks = 1

    @classmethod
    def options(cls, target: Target, kind: Product, size: Size, folds: bool = True) -> list[Self]:
        if not isinstance(size.channels, int) or size.channels <= LANES or kind.depth > 1 or kind.total.itemsize != 4:
            return []
        share = -(-size.channels // -(-size.channels // WIDEST))
        granule = USUAL if share > USUAL else LANES
        return [cls(kind, -(-share // granule) * granule, 1)]

    def depth_cycles(self, target: Target, size: Size) -> float:
        return -(-int(size.channels) // USUAL) * cover_cycles(self.product, size.planned_pixels, ROWS, GROUP)

    def describe(self, step: Step, target: Target) -> str:
        return super().describe(step, target).rpartition("x")[0] + f"x{GROUP}v"

    def is_scalable(self, step: Step, target: Target) -> bool:
        """Strides move lanes by position, which needs a fixed width."""
        others = [view for i, view in enumerate(step.views) if view.buffer and i not in (SOURCE, WEIGHTS)]
        return all(view.strides[len(step.space) - 1] in (0, 1) for view in others)

    def _rows(self, step: Step, target: Target) -> int:
        axis = pixel_axis(step)
        extent = 1 if axis is None else step.space[axis]
        return tile_sizes(extent, ROWS)[0][0] if isinstance(extent, int) else ROWS

    def tile(self, rows: Sequence[Cursor], pixels: int | None, channels: Index, prefetch: Prefetch) -> None:
        fn, last = rows[0].fn, len(rows[0].step.space) - 1
        for start, lanes in self._vectors(rows[0], channels):
            moved = [row.moved(last, start) for row in rows]
            tail = Tail(moved[0], [pixels], [(0, lanes)], lanes.width)
            (first,) = tail.start(moved[0], self.product.total)
            totals = [[fn.var(first)] for _ in rows]
            rows[0].places[WEIGHTS].load(lanes.width, lanes.count)  # unused, but its length is then known in the loop
            for here in self._steps(rows, totals):
                weights = self.encoding.widen((here[0].places[WEIGHTS] + start).load(lanes.width, lanes.count))
                for row, (total,) in zip(here, totals):
                    total.set(fn.target.mul_add_part(row.places[SOURCE].load(), weights, total.get(), lanes.count))
            tail.store(moved, [[total.get()] for (total,) in totals])

    def _steps(self, rows: Sequence[Cursor], totals: list[list[Var]]) -> Iterator[list[Cursor]]:
        fn, step = rows[0].fn, rows[0].step
        with Blocks(fn, totals, product(step.inner) if self.is_long(step) else 0) as blocks:
            for taps in fn.nest([fn.size(extent) for extent in step.inner[:-1]], runs=True):
                for begin, end in blocks.runs(fn.size(step.inner[-1])):
                    for k in fn.loop(end, begin, runs=at_least(step.inner[-1], 1)):
                        yield [row.at(enumerate((*taps, k), len(step.space))) for row in rows]

    def _vectors(self, at: Cursor, channels: Index) -> Iterable[tuple[Index, Lanes]]:
        fn, last = at.fn, len(at.step.space) - 1
        assert isinstance(channels, int)
        if not fn.scalable:
            return sweep(fn, channels, last, LANES, LANES, True)
        starts = fn.loop(channels, step=fn.elements(LANES), runs=True)
        return ((start, Lanes(last, LANES, channels - start)) for start in starts)
