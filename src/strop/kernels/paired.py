"""Float matrix products by Winograd's inner product, for cores whose adders stand idle beside their multipliers.

`(x0 + w1) * (x1 + w0)` is `x0 * w0 + x1 * w1` and two terms that each depend on one operand alone. The first third of
the depth is paired so with the second, and the last is multiplied as usual, which keeps all the units busy. Two more
steps take the unwanted terms off: `1 * -sum(w0 * w1)` and `sum(x0 * x1) * -1`.

Rows come from `NormalizeRows`. Those that it has marked are done again, as plain sums.
"""

from __future__ import annotations

import operator
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import reduce
from typing import Any

import numpy as np

from strop.ir import Value
from strop.kernels.accumulate import SOURCE, WEIGHTS
from strop.kernels.cursor import Cursor
from strop.kernels.long_sums import Blocks
from strop.kernels.matrix import Matrix, pixel_axis
from strop.kernels.normalize_rows import EXTRA, pair_count
from strop.kernels.prefetch import Prefetch
from strop.kernels.step import Step
from strop.operators import primitives as p
from strop.simd import Index, Var, Vec, select
from strop.simd.target import Target

PLAIN_ROWS = 4  # in a tile of the second pass; enough to keep the multipliers busy


def _order(depth: int) -> np.ndarray:
    """In which a row's weights are packed."""
    third = pair_count(depth - EXTRA)
    return np.concatenate([np.arange(3 * third).reshape(3, third).T.ravel(), np.arange(3 * third, depth)])


@dataclass(frozen=True)
class PairedMatrix(Matrix):
    pairs: bool = True  # false in the second pass

    def pack(self, weights: Value) -> list[Value]:
        data = p.static(weights)
        third = pair_count(data.shape[-1])
        crossed = np.einsum("...k,...k", data[..., :third], data[..., third : 2 * third], dtype=float)
        whole = np.concatenate([data, np.stack([-crossed, -np.ones_like(crossed)], -1).astype(data.dtype)], -1)
        return super().pack(p.constant(whole[..., _order(whole.shape[-1])]))

    def unpack(self, depth: int, *tables: np.ndarray) -> np.ndarray:
        return super().unpack(depth, *tables)[..., np.argsort(_order(depth))]

    def reference(self, x: np.ndarray, *tables: np.ndarray, channels: int, **window: Any) -> np.ndarray:
        rows, weights = x.astype(float), self.unpack(x.shape[-1], *tables)[:channels, 0].astype(float)
        third = pair_count(x.shape[-1] - EXTRA)
        of_rows, of_weights = ((each[..., :third] * each[..., third : 2 * third]).sum(-1) for each in (rows, weights))
        return rows @ weights.T + np.where(rows[..., -EXTRA, None] == 0, 0, of_rows[..., None] + of_weights)

    def describe(self, step: Step, target: Target) -> str:
        return f"{super().describe(step, target)}_paired"

    def generate(self, at: Cursor) -> None:
        super().generate(at)
        fn, last, axis = at.fn, len(at.step.space) - 1, pixel_axis(at.step)
        count = 1 if axis is None else fn.size(at.step.space[axis])
        for outer in at.nest(each for each in range(last) if each != axis):
            marked, found = fn.stack(fn.target.index, PLAIN_ROWS), fn.var(0)
            for row in fn.loop(count, runs=True):
                (marked + found.get()).store(fn.index(row))
                found.set(waiting := found.get() + _is_plain(outer.moved(axis, row)).to(fn.target.index))
                with fn.when(waiting >= select(fn.index(row) + 1 < count, PLAIN_ROWS, 1), rarely=True):
                    rows = [outer.moved(axis, (marked + (waiting - 1).min(i)).load()) for i in range(PLAIN_ROWS)]
                    replace(self, pairs=False).across_channels(rows, axis, 1)
                    found.set(0)

    def tile(self, rows: Sequence[Cursor], pixels: int | None, channels: Index, prefetch: Prefetch) -> None:
        with rows[0].fn.when(not self.pairs or ~reduce(operator.and_, map(_is_plain, rows))):
            super().tile(rows, pixels, channels, prefetch)

    def is_long(self, step: Step) -> bool:
        """Its weights have no pattern, so roundings do not pile up on one side."""
        return False

    def sum_depth(self, rows: Sequence[Cursor], totals: list[list[Var]], prefetch: Prefetch, _: Blocks) -> None:
        fn, step = rows[0].fn, rows[0].step
        depth, third = int(step.inner[-1]), pair_count(int(step.inner[-1]) - EXTRA)
        starts = range(0, len(totals[0]) * self.lanes, self.block)
        blocks = [rows[0].moved(len(step.space) - 1, start).places[WEIGHTS] for start in starts]

        def take(source: Index, packed: Index) -> None:
            sources = [[row.places[SOURCE] + source] for row in rows]
            self.accumulate(totals, sources, [block + packed * self.block for block in blocks])

        for k in fn.loop(third):
            prefetch.advance(3 * self.block)
            if not self.pairs:
                for part in fn.loop(3):
                    take(k + part * third, k * 3 + part)
                continue
            packed = [block + k * (3 * self.block) for block in blocks]
            places = [place + start for place in packed for start in range(0, self.block, self.lanes)][: len(totals[0])]
            weights = [(place.load(self.lanes), (place + self.block).load(self.lanes)) for place in places]
            for row, sums in zip(rows, totals):
                x0, x1 = ((row.places[SOURCE] + k + skip).load() for skip in (0, third))
                for total, (w0, w1) in zip(sums, weights):
                    total.set((x0 + w1).mul_add(x1 + w0, total.get()))
            sources = [[row.places[SOURCE] + k + 2 * third] for row in rows]
            self.accumulate(totals, sources, [place + 2 * self.block for place in packed])
        for k in fn.loop(depth, 3 * third):
            take(k, k)


def _is_plain(row: Cursor) -> Vec:
    return (row.places[SOURCE] + (int(row.step.inner[-1]) - EXTRA)).to(np.int32).load().equals(0)
