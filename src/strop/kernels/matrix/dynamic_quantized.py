"""The matrix kernel for rows from `QuantizeRows`: it sums small integers exactly, and gives floats.

Each channel's weights end, as the rows do, in a trailer of an int32 and their scale. That number is their sum, which
the row's zero point multiplies, or for paired int16 the sum of their pairs' products. Sums start from what cancels it.

Rows that `QuantizeRows` has marked are then done again, in float32, from a second table of the weights as they were.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from strop.ir import Dim, TensorType, Value
from strop.kernels.accumulate import SOURCE, WEIGHTS
from strop.kernels.cursor import Cursor, Lanes
from strop.kernels.long_sums import Blocks
from strop.kernels.matrix.costs import Size
from strop.kernels.matrix.marked_rows import any_marked, marked_rows
from strop.kernels.matrix.pairs import crossed, pair_order, sum_pairs
from strop.kernels.matrix.prefetch import Prefetch
from strop.kernels.matrix.quantize_rows import trailer_start
from strop.kernels.matrix.tiled import Matrix, pixel_axis
from strop.kernels.step import Step
from strop.operators import primitives as p
from strop.simd import Index, Var, Vec
from strop.simd.function import index_min
from strop.simd.products import FLOATS
from strop.simd.target import Target
from strop.simd.vector import F32, I32

FLOAT_WEIGHTS = 3  # the view of the second table, [block of channels][depth][channel in block]
FLOAT_SUMS = 8  # in a tile of marked rows: enough to keep the multipliers busy, and little code


@dataclass(frozen=True)
class DynamicQuantizedMatrix(Matrix):
    pairs: int = 0  # elements of the depth that are paired with as many others
    float_depth: int = 0  # if rows may be marked, their length
    trailing_steps = 2

    @property
    def tables(self) -> int:  # type: ignore[override]
        return 2 if self.float_depth else 1

    @property
    def rare_views(self) -> tuple[int, ...]:
        return (FLOAT_WEIGHTS,) if self.float_depth else ()

    def tables_for(self, integers: np.ndarray, scales: np.ndarray, floats: np.ndarray) -> list[Value]:
        """The packed tables, from weights as [..., channels, 1, depth], and their scales as [..., channels, 1, 1]."""
        depth, group = integers.shape[-1], self.product.depth
        spare = np.zeros((*integers.shape[:-1], trailer_start(depth, self.product) - depth), integers.dtype)
        number = integers.sum(-1, I32) if group == 4 else crossed(integers, self.pairs, np.int32)
        trailer = [each.view(integers.dtype) for each in (number[..., None], scales)]
        data = np.concatenate([integers, spare, *trailer], -1)
        tables = self.pack(p.constant(data[..., pair_order(data.shape[-1], self.pairs, group)] if self.pairs else data))
        if self.float_depth:
            plain = Matrix(FLOATS, self.lanes, self.vectors)
            tables += plain.pack(p.constant(floats))
        return tables

    def result_type(self, x: TensorType, table: TensorType, *_: TensorType, channels: Dim, **window: Any) -> TensorType:
        return TensorType(F32, super().result_type(x, table, channels=channels).shape)

    def reference(self, x: np.ndarray, *tables: np.ndarray, channels: int, **window: Any) -> np.ndarray:
        depth, group = x.shape[-1], self.product.depth
        weights = self.unpack(depth, *tables)[..., :channels, 0, np.argsort(pair_order(depth, self.pairs, group))]
        end = depth - 2 * group
        of_rows, of_channels = (np.ascontiguousarray(each[..., end:]).view(I32) for each in (x, weights))
        total = x[..., :end].astype(float) @ weights[..., :end].swapaxes(-1, -2).astype(float)
        if group == 4:
            total -= of_rows[..., :1] * of_channels[..., None, :, 0].astype(float)
        elif self.pairs:
            total += (crossed(x, self.pairs, np.int32) - of_rows[..., 0])[..., None]
            total += (crossed(weights, self.pairs, np.int32) - of_channels[..., 0])[..., None, :]
        total *= of_rows[..., 1:].view(F32) * of_channels.view(F32)[..., None, :, 1].astype(float)
        if not self.float_depth:
            return total
        rows = (x[..., : self.float_depth].astype(I32) << 16).view(F32)
        floats = self.unpack(self.float_depth, tables[1])[..., :channels, 0, :]
        return np.where(of_rows[..., 1:] == 0, rows.astype(float) @ floats.swapaxes(-1, -2), total)

    def total_cycles(self, target: Target, size: Size) -> float:
        return super().total_cycles(target, size) / self.product.links

    def describe(self, step: Step, target: Target) -> str:
        return f"{super().describe(step, target)}_scaled{'_paired' if self.pairs else ''}"

    def generate(self, at: Cursor) -> None:
        super().generate(at)
        if self.float_depth:
            with at.fn.when(any_marked(at, _is_marked), rarely=True):
                self._redo_marked_rows(at)

    def _redo_marked_rows(self, at: Cursor) -> None:
        pixels, last = pixel_axis(at.step), len(at.step.space) - 1
        for outer in at.nest(axis for axis in range(last) if axis != pixels):
            for rows in marked_rows(outer, pixels, _is_marked, max(FLOAT_SUMS // self.vectors, 1)):
                for start in at.fn.loop(at.fn.size(at.step.space[last]), step=self.block, runs=True):
                    self._float_tile(outer, pixels, rows, start)

    def sum_depth(self, rows: Sequence[Cursor], totals: list[list[Var]], prefetch: Prefetch, blocks: Blocks) -> None:
        if self.pairs or self.product.depth == 4:
            self._start(rows, totals)
        if self.pairs:
            sum_pairs(self, rows, totals, prefetch, int(rows[0].step.inner[-1]) - 2, self.pairs, True)
        elif self.product.links > 1:
            self._sum_linked(rows, totals, prefetch)
        else:
            super().sum_depth(rows, totals, prefetch, blocks)

    def _sum_linked(self, rows: Sequence[Cursor], totals: list[list[Var]], prefetch: Prefetch) -> None:
        """Accumulate several steps at once. The weights were scaled so that those cannot saturate."""
        fn, step, links = rows[0].fn, rows[0].step, self.product.links
        depth, last, steps = len(step.extents) - 1, len(step.space) - 1, int(step.inner[-1]) - self.trailing_steps
        blocks = [rows[0].moved(last, i * self.block) for i in range(-(-len(totals[0]) // self.vectors))]

        def take(first: Index, count: int) -> None:
            sources = [[row.moved(depth, first).moved(depth, k).places[SOURCE] for k in range(count)] for row in rows]
            self.accumulate(totals, sources, [block.moved(depth, first).places[WEIGHTS] for block in blocks])

        for first in fn.loop(steps - steps % links, step=links):
            prefetch.advance(links * self.step_weights)
            take(first, links)
        if steps % links:
            take(steps - steps % links, steps % links)

    def _start(self, rows: Sequence[Cursor], totals: list[list[Var]]) -> None:
        for j in range(len(totals[0])):
            of_channels = -self._channel_trailer(rows[0], j, 0)
            for row, sums in zip(rows, totals):
                of_row = _trailer(row, 0).places[SOURCE].to(I32).load()
                sums[j].set(of_channels - of_row if self.pairs else of_channels * of_row)

    def results(self, rows: Sequence[Cursor], sums: list[list[Vec]], start: Sequence[Vec]) -> list[list[Vec]]:
        of_channels = [self._channel_trailer(rows[0], j, 1).bits(F32) for j in range(len(sums[0]))]
        of_rows = [_trailer(row, 1).places[SOURCE].to(F32).load() for row in rows]
        return [[x.to(F32) * own * scale for x, scale in zip(row, of_channels)] for row, own in zip(sums, of_rows)]

    def _channel_trailer(self, row: Cursor, vector: int, part: int) -> Vec:
        """The numbers (part 0) or the bits of the scales (part 1) for one of a tile's vectors of channels."""
        block, vector = divmod(vector, self.vectors)
        place = _trailer(row, part).moved(len(row.step.space) - 1, block * self.block).places[WEIGHTS]
        return (place.to(I32) + vector * self.lanes).load(self.lanes)

    def _float_tile(self, at: Cursor, pixels: int | None, rows: Sequence[Index], start: Index) -> None:
        """One block of channels for some marked rows. The sums go through memory, so that the tail is written once."""
        fn, last, lanes = at.fn, len(at.step.space) - 1, self.lanes
        here, offsets = at.moved(last, start), range(0, self.block, lanes)
        totals = [[fn.var(fn.constant(0, F32, lanes)) for _ in offsets] for _ in rows]
        sources = [here.moved(pixels, row).places[SOURCE] for row in rows]
        for k in fn.loop(self.float_depth):
            weights = [(here.places[FLOAT_WEIGHTS] + k * self.block + offset).load(lanes) for offset in offsets]
            for source, sums in zip(sources, totals):
                x = ((source + k).load().to(I32) << 16).bits(F32)
                for total, weight in zip(sums, weights):
                    total.set(weight.mul_add(x, total.get()))
        positions, spilled = fn.stack(fn.target.index, len(rows)), fn.stack(F32, len(rows) * self.block)
        for i, (row, sums) in enumerate(zip(rows, totals)):
            (positions + i).store(row)
            for offset, total in zip(offsets, sums):
                (spilled + i * self.block + offset).store(total.get())
        channels = fn.index(index_min(fn.size(at.step.space[last]) - start, self.block))
        for which in fn.loop(len(rows)):
            for first in fn.loop(channels, step=lanes, runs=True):
                there = here.moved(pixels, (positions + which).load()).moved(last, first)
                piece = Lanes(last, lanes, (channels - first).min(lanes) if lanes > 1 else None)
                there.store(there.finish(piece, {}, (spilled + which * self.block + first).load(lanes)), piece)


def _trailer(at: Cursor, part: int) -> Cursor:
    return at.moved(len(at.step.extents) - 1, at.fn.size(at.step.inner[-1] - 2 + part))


def _is_marked(row: Cursor) -> Vec:
    return _trailer(row, 1).places[SOURCE].to(I32).load().equals(0)
