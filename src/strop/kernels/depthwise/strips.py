"""The depthwise convolution kernel.

The space is (images..., row, column, channel) and the inner axes are (tap row, tap column). A tile is a run of columns
by one vector of channels, so each input is loaded once for all the taps that meet it. With a grouped product, several
tap rows share a lane.

Weights are packed as [vector of channels][tap row / group][tap column][part][channel][group]. Those too large for a
byte are the sum of two parts.
"""

from __future__ import annotations

import operator
from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any

import numpy as np

from strop.ir import Node, TensorType, Value
from strop.ir.dims import Dim, ceil_div, product
from strop.kernels.accumulate import SOURCE, WEIGHTS, Tail
from strop.kernels.cursor import Cursor, Lanes
from strop.kernels.instructions import cost
from strop.kernels.kernel import Builder, Kernel, Strides
from strop.kernels.long_sums import Blocks
from strop.kernels.matrix.encodings import PLAIN
from strop.kernels.step import Step, dense_strides
from strop.kernels.tiling import sweep, tile_sizes, tiles
from strop.kernels.views import windows
from strop.operators import primitives as p
from strop.operators.primitives.contraction import NO_PADS, slide
from strop.operators.registry import PRIMITIVES
from strop.simd import Var, Vec
from strop.simd.function import index_min
from strop.simd.products import Product
from strop.simd.target import Target

MOST_TAPS = 16  # of a row, in one turn of a loop


@dataclass(frozen=True)
class Depthwise(Kernel):
    product: Product
    lanes: int
    parts: int = 1
    fixed_axes = 3
    weights_view = WEIGHTS

    def channel_order(self, channels: int) -> list[int]:
        """The order in which weights are packed."""
        return list(range(channels))

    def pack(self, weights: Value) -> Value:
        """`weights` is [channels, height, width, parts]."""
        (channels, height, width, parts), group = map(int, weights.shape), self.product.depth
        if (order := self.channel_order(channels)) != sorted(order):
            weights = p.take(weights, p.constant(np.array(order)))
        padded = p.pad(weights, ((0, -channels % self.lanes), (0, -height % group), (0, 0), (0, 0)))
        split = p.reshape(padded, (-1, self.lanes, ceil_div(height, group), group, width, parts))
        return p.transpose(split, (0, 2, 4, 5, 1, 3))

    def result_type(self, x: TensorType, table: TensorType, **window: Any) -> TensorType:
        """`x` is already padded, and `window` is its size, strides and dilations."""
        return TensorType(self.product.total, (*slide(x.shape, pads=NO_PADS, **window), x.shape[3]))

    def reference(self, x: np.ndarray, table: np.ndarray, size: tuple[int, int], **window: Any) -> np.ndarray:
        channels, total = x.shape[3], self.product.total
        packed = table.sum(3, total).transpose(0, 3, 1, 4, 2).reshape(len(table) * self.lanes, -1, size[1], 1)
        weights = packed[np.argsort(self.channel_order(channels)), : size[0]]
        return PRIMITIVES["convolve"].compute(x, weights, total, channels, pads=NO_PADS, **window)

    def lay_out(self, step: Builder, node: Node) -> Strides:
        x, table = node.inputs
        step.start(self, node.output.shape, node.attrs["size"])
        source, packed = step.dense(x, 3), step.dense(table)
        per_vector, per_rows, per_column = dense_strides(table.shape)[:3]
        step.add(source, windows(source.strides, node.attrs["strides"], node.attrs["dilations"]))
        step.add(packed, (0, 0, 0, per_vector // self.lanes, per_rows // self.product.depth, per_column))
        return tuple

    def describe(self, step: Step, target: Target) -> str:
        taps = "x".join(map(str, step.inner))
        return f"{self.product.a.name}_depthwise{taps}_{self._columns(step, target)}x{self.lanes}"

    def cycles(self, step: Step, target: Target) -> float:
        return (
            step.estimate(product(step.space))
            / self.lanes
            * (step.estimate(product(step.inner)) / 2 + cost(step.result) / 3)
        )

    def granule(self, step: Step, axis: int) -> int:
        return self.lanes if axis == len(step.space) - 1 else 1

    def generate(self, at: Cursor) -> None:
        """Down a strip of columns and channels, so that each input row is still in cache for the taps below it."""
        fn, step = at.fn, at.step
        row, column, channel = range(len(step.space) - 3, len(step.space))
        chunk = self._chunk(step, fn.target)
        for image in at.nest(range(row)):
            for start, count in tiles(fn, step.space[column], self._columns(step, fn.target)):
                for base in fn.loop(int(step.space[channel]), step=chunk):
                    for here in image.at([(column, start), (channel, base)]).nest([row]):
                        for first, lanes in sweep(fn, chunk, channel, self.lanes, self.lanes, True):
                            self._tile([here.moved(channel, first).moved(column, i) for i in range(count)], lanes)

    def _chunk(self, step: Step, target: Target) -> int:
        """The most channels, dividing all of them, whose inputs for one tile leave room in the first-level cache."""
        channels, (height, width) = int(step.space[-1]), map(int, step.inner)
        strides, columns = (
            [abs(step.estimate(each)) for each in step.views[SOURCE].strides],
            self._columns(step, target),
        )
        down = max(strides[-5], 1)
        rows = ((height - 1) * strides[-2] + 2 * down) / min(down, strides[-2] or down)
        across = len({pixel * strides[-4] + tap * strides[-1] for pixel, tap in np.ndindex(columns, width)})
        each = (rows * across + height * width + columns) * step.views[SOURCE].dtype.itemsize
        most = max(target.l1_bytes * 7 // 8 // each, self.lanes)
        sizes = [size for size in range(self.lanes, int(most) + 1, self.lanes) if channels % size == 0]
        return channels if channels <= most else max(sizes, default=channels)

    def _columns(self, step: Step, target: Target) -> int:
        size = max(min(target.registers - min(int(step.inner[1]), 5) - 2 - self.product.spare, target.most_columns), 1)
        extent = step.space[-2]
        return tile_sizes(extent, size)[0][0] if isinstance(extent, int) else size

    def _tile(self, pixels: Sequence[Cursor], lanes: Lanes) -> None:
        at, group = pixels[0], self.product.depth
        column, height = len(at.step.space) - 2, int(at.step.inner[0])
        tail = Tail(at, [column], [(0, lanes)], lanes.width)
        (start,) = tail.start(at, self.product.total)
        totals = [at.fn.var(start) for _ in pixels]
        taps = height * int(at.step.inner[1])
        with Blocks(at.fn, [totals], taps if self.product.total.kind == "f" else 0) as blocks:
            if taps <= 25 or group > 1:
                for top in range(0, height, group):
                    self._rows(at.moved(column + 2, top), totals, lanes, min(group, height - top), blocks)
            else:
                for here in at.nest([column + 2]):
                    self._rows(here, totals, lanes, 1, blocks)
        tail.store(pixels, [[total.get()] for total in totals])

    def _rows(self, at: Cursor, totals: Sequence[Var], lanes: Lanes, rows: int, blocks: Blocks) -> None:
        """Add the taps of `rows` tap rows, which share a lane."""
        axis, width = len(at.step.extents) - 1, int(at.step.inner[1])
        whole = width - width % MOST_TAPS
        for begin, end in blocks.runs(width):
            for first in at.fn.loop(index_min(end, whole), begin, MOST_TAPS):
                self._taps(at.moved(axis, first), totals, lanes, rows, MOST_TAPS)
        self._taps(at.moved(axis, whole), totals, lanes, rows, width - whole)

    def _taps(self, at: Cursor, totals: Sequence[Var], lanes: Lanes, rows: int, width: int) -> None:
        kind, column = self.product, len(at.step.space) - 2
        uses = self._uses(at, len(totals), width)
        sums = [total.get() for total in totals]
        weights: dict[int, list[Vec]] = {}
        order = sorted(uses, key=at.step.estimate)
        for i in range(len(order)):
            offset = order[i // 2 + i % 2 * -(-len(order) // 2)]  # from two places in turn, to use other sums
            source = self._source(at, lanes, offset, rows)
            for pixel, tap in uses[offset]:
                if tap not in weights:
                    weights[tap] = self._weights(at.moved(column + 3, tap), lanes.width)
                for part in weights[tap]:
                    sums[pixel] = at.fn.target.dot(kind, sums[pixel], source, part)
        for total, value in zip(totals, sums):
            total.set(value)

    def _uses(self, at: Cursor, pixels: int, width: int) -> dict[Dim, list[tuple[int, int]]]:
        """For the offset of each input column, the pixels and taps that meet it."""
        column, uses = len(at.step.space) - 2, dict[Dim, list[tuple[int, int]]]()
        for pixel, tap in np.ndindex(pixels, width):
            offset = pixel * at.stride(SOURCE, column) + tap * at.stride(SOURCE, column + 3)
            uses.setdefault(offset, []).append((pixel, tap))
        return uses

    def _weights(self, at: Cursor, width: int) -> list[Vec]:
        places = [at.places[WEIGHTS] + part * self.lanes * self.product.depth for part in range(self.parts)]
        return [PLAIN.load(place, self.product, width) for place in places]

    def _source(self, at: Cursor, lanes: Lanes, offset: Dim, rows: int) -> Vec:
        kind, tap_row = self.product, len(at.step.space)
        loaded = [at.moved(tap_row, row).load(SOURCE, lanes, at.fn.size(offset)) for row in range(rows)]
        return (loaded[0].to(kind.total) if kind.depth == 1 else side_by_side(loaded, kind.total)).splat(lanes.width)


def side_by_side(rows: Sequence[Vec], dtype: np.dtype) -> Vec:
    """Vectors of bytes as one of a wider type, with the first in the low bits."""
    return reduce(operator.or_, [row.to(np.uint8).to(dtype) << 8 * i for i, row in enumerate(rows)])
