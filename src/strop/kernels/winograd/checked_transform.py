"""Winograd's output transform for floats, which sums a tile plainly where sharing its arithmetic could show.

Each result of a tile is touched by the rounding of all its pixels. That is lost in a plain sum's own while no pixel
is far larger than the pixels that a result reads. A NaN, a no-data value or the edge of a mask fails this test. What
a result reads is judged by the second smallest of four groups of channels, as one large term may meet a tiny weight.
"""

from __future__ import annotations

import math
import operator
from dataclasses import dataclass
from functools import reduce
from typing import Any

import numpy as np

from strop.ir import Dim, Node, TensorType
from strop.kernels.cursor import Cursor, Lanes
from strop.kernels.kernel import Builder, Strides
from strop.kernels.step import View
from strop.kernels.tiling import sweep
from strop.kernels.winograd.pixel_sizes import GROUPS
from strop.kernels.winograd.transform import TilesOut
from strop.operators.primitives.contraction import NO_PADS
from strop.operators.registry import PRIMITIVES
from strop.simd import Vec, select
from strop.simd.vector import fold_lanes

IMAGE, SIZES, FILTERS, ROWS_LEFT, COLUMNS_LEFT = range(2, 7)  # views
CONTRAST = 8.0  # the most that a tile's largest pixel may be, over one group of what a result reads
LEAST_WEIGHT, HUGE = 2.0**-60, 1e12  # of a channel, and a size: with inputs up to their ratio, no transform overflows
LARGE_BITS = 0x70000000  # of a float32 that passes any test
PLAIN_SUMS = 8  # at once, which keeps the multipliers busy


@dataclass(frozen=True)
class CheckedTilesOut(TilesOut):
    """`TilesOut` with the check. Its further operands are the padded image, its `PixelSizes`, and the weights as
    [height, width, in, out]. `wanted` is the height and width of the result before it was rounded up to tiles."""

    contrast: float = CONTRAST
    group_contrast: float = math.inf  # the same for any one group of the largest pixel

    @property
    def taps(self) -> tuple[int, ...]:
        return tuple(side - size + 1 for side, size in zip(self.operands, self.sizes))

    @property
    def rare_views(self) -> tuple[int, ...]:
        return (FILTERS,)

    def last_run(self, view: int) -> int:
        return GROUPS if view == SIZES else 1

    def result_type(self, x: TensorType, *_: TensorType, **__: Any) -> TensorType:
        return super().result_type(x)

    def reference(self, x: np.ndarray, *others: np.ndarray, wanted: tuple[int, ...] = ()) -> np.ndarray:
        image, sizes, filters = others
        strides = [int(stride) for stride in self.by_tile(sizes.strides)]
        tiles = np.lib.stride_tricks.as_strided(sizes, (*x.shape[:5], *self.operands, GROUPS), strides)
        read = np.lib.stride_tricks.sliding_window_view(tiles, self.taps, (5, 6)).sum((-2, -1))
        largest, second = tiles.max((5, 6), keepdims=True), np.sort(read)[..., 1:2]
        total, spike = largest.sum(-1, keepdims=True), largest.max(-1, keepdims=True)
        passes = self.as_image(
            (total <= self.contrast * second) & (spike / self.group_contrast <= second) & (total < HUGE)
        )
        geometry = {"strides": (1, 1), "dilations": self.dilations, "pads": NO_PADS}
        plain = PRIMITIVES["convolve"].compute(image, filters.transpose(3, 0, 1, 2), x.dtype, 1, **geometry)
        return np.where(passes, super().reference(x), plain)

    def lay_out(self, step: Builder, node: Node) -> Strides:
        x, image, sizes, filters = node.inputs
        self.start(step, x, image.shape[3])
        for value, along_depth in ((image, 1), (sizes, 0)):
            *tiles, row, column, _ = self.by_tile((view := step.dense(value, 3)).strides)
            step.add(view, (*tiles, 0, 0, 0, row, column, along_depth))
        step.add(view := step.dense(filters), (*[0] * 7, 1, *view.strides[:3]))
        wanted: tuple[Dim, ...] = node.attrs["wanted"]
        for count, strides in zip(wanted, [(0, -1, 0, 0), (0, 0, -1, 0)]):
            step.add(View(None, np.dtype(np.int32), count, ()), (*self.by_tile(strides), 0, 0, 0))
        return self.by_tile

    def tile(self, at: Cursor) -> None:
        passes = self._passes(at)
        with at.fn.when(passes):
            super().tile(at)
        with at.fn.when(~passes, rarely=True):
            self._plainly(at)

    def _passes(self, at: Cursor) -> Vec:
        row, column, _, tap_row, tap_column, _ = range(len(at.step.space) - 3, len(at.step.extents))
        (height, width), (down, across) = self.taps, self.results
        sizes = [
            [at.at([(tap_row, i), (tap_column, j)]).places[SIZES].load(GROUPS) for j in range(self.operands[1])]
            for i in range(self.operands[0])
        ]
        # The bits of sizes order them, with NaN above all.
        largest = reduce(Vec.max, [size.bits(np.uint32) for line in sizes for size in line]).bits(np.float32)
        runs = [[reduce(operator.add, line[j : j + width]) for j in range(across)] for line in sizes]

        def least(view: int, axis: int, candidates: list[Vec]) -> Vec:
            """The smallest of the candidates that belong to results inside the image."""
            inside = [at.fn.index(at.moved(axis, i).places[view]) > 0 for i in range(len(candidates))]
            return reduce(Vec.min, [select(ok, each, LARGE_BITS) for ok, each in zip(inside, candidates)])

        read = [
            [reduce(operator.add, [line[j] for line in runs[i : i + height]]).bits(np.uint32) for j in range(across)]
            for i in range(down)
        ]
        quietest = least(ROWS_LEFT, row, [least(COLUMNS_LEFT, column, line) for line in read])
        (a, b), (c, d) = (half.split(1) for half in quietest.split(2))
        second = a.max(b).min(c.max(d)).min(a.min(b).max(c.min(d))).bits(np.float32)
        total = fold_lanes(largest, operator.add)
        passes = (total <= second * self.contrast) & (total < HUGE)
        if self.group_contrast < self.contrast:
            passes &= fold_lanes(largest, Vec.max) <= second * self.group_contrast
        return passes

    def _plainly(self, at: Cursor) -> None:
        fn, (down, across) = at.fn, self.results
        row, _, channel = range(len(at.step.space) - 3, len(at.step.space))
        rows = max(n for n in range(1, down + 1) if down % n == 0 and (n == 1 or n * across <= PLAIN_SUMS))
        width = fn.target.lanes(at.step.views[IMAGE].dtype)
        for first, lanes in sweep(fn, int(at.step.space[channel]), channel, width, width, True):
            for top in fn.loop(down, step=rows):
                self._rows(at.at([(channel, first), (row, top)]), top, rows, lanes)

    def _rows(self, at: Cursor, top: Any, rows: int, lanes: Lanes) -> None:
        fn, cells = at.fn, list(np.ndindex(rows, self.results[1]))
        row, column, _, tap_row, tap_column, depth = range(len(at.step.space) - 3, len(at.step.extents))
        zero = fn.constant(0, np.float32, lanes.width)
        totals = [fn.var(zero) for _ in cells]
        for i, j, k in fn.nest([*self.taps, int(at.step.inner[2])]):
            here = at.at([(tap_row, i), (tap_column, j), (depth, k)])
            weights = here.load(FILTERS, lanes)
            for total, (y, x) in zip(totals, cells):
                pixel = here.moved(tap_row, top).at([(tap_row, y), (tap_column, x)]).places[IMAGE]
                total.set(pixel.load().mul_add(weights, total.get()))
        for total, (y, x) in zip(totals, cells):
            there = at.at([(row, y), (column, x)])
            there.store(there.finish(lanes, {}, total.get()), lanes)
