"""Float matrix products in `pairs`. Two more steps take the unwanted terms off: `1 * -sum(w0 * w1)` and
`sum(x0 * x1) * -1`.

Rows come from `PairingPrepass`. Those that it has marked are done again, as plain sums.
"""

from __future__ import annotations

import operator
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any

import numpy as np

from strop.ir import Value
from strop.kernels.accumulate import SOURCE
from strop.kernels.cursor import Cursor
from strop.kernels.long_sums import Blocks
from strop.kernels.matrix.marked_rows import any_marked, marked_rows
from strop.kernels.matrix.pairing_prepass import EXTRA
from strop.kernels.matrix.pairs import crossed, pair_count, pair_order, sum_pairs
from strop.kernels.matrix.prefetch import Prefetch
from strop.kernels.matrix.tiled import Matrix
from strop.kernels.step import Step
from strop.operators import primitives as p
from strop.simd import Index, Var, Vec
from strop.simd.target import Target

PLAIN_ROWS = 4  # in a tile of the second pass; enough to keep the multipliers busy


def _order(depth: int) -> np.ndarray:
    return pair_order(depth, pair_count(depth - EXTRA))


@dataclass(frozen=True)
class PairedMatrix(Matrix):
    pairs = True

    def pack(self, weights: Value) -> list[Value]:
        data = p.static(weights)
        alone = crossed(data, pair_count(data.shape[-1]), float)
        whole = np.concatenate([data, np.stack([-alone, -np.ones_like(alone)], -1).astype(data.dtype)], -1)
        return super().pack(p.constant(whole[..., _order(whole.shape[-1])]))

    def unpack(self, depth: int, *tables: np.ndarray) -> np.ndarray:
        return super().unpack(depth, *tables)[..., np.argsort(_order(depth))]

    def reference(self, x: np.ndarray, *tables: np.ndarray, channels: int, **window: Any) -> np.ndarray:
        rows, weights = x.astype(float), self.unpack(x.shape[-1], *tables)[:channels, 0].astype(float)
        of_rows, of_weights = (crossed(each, pair_count(x.shape[-1] - EXTRA), float) for each in (rows, weights))
        return rows @ weights.T + np.where(rows[..., -EXTRA, None] == 0, 0, of_rows[..., None] + of_weights)

    def describe(self, step: Step, target: Target) -> str:
        return f"{super().describe(step, target)}_paired"

    def generate(self, at: Cursor) -> None:
        super().generate(at)
        with at.fn.when(any_marked(at, _is_plain), rarely=True):
            Matrix.generate(_MarkedRows(self.product, self.lanes, self.vectors), at)

    def tile(self, rows: Sequence[Cursor], pixels: int | None, channels: Index, prefetch: Prefetch) -> None:
        with rows[0].fn.when(~reduce(operator.and_, map(_is_plain, rows))):
            super().tile(rows, pixels, channels, prefetch)

    def is_long(self, step: Step) -> bool:
        """No sum needs carrying: paired weights have no pattern, so roundings do not pile up on one side."""
        return False

    def sum_depth(self, rows: Sequence[Cursor], totals: list[list[Var]], prefetch: Prefetch, _: Blocks) -> None:
        steps = int(rows[0].step.inner[-1])
        sum_pairs(self, rows, totals, prefetch, steps, pair_count(steps - EXTRA), self.pairs)


class _MarkedRows(PairedMatrix):
    """The second pass, whose tiles are made of marked rows wherever they lie."""

    pairs = has_single_form = False
    tile = Matrix.tile

    def pixel_tiles(self, at: Cursor, axis: int | None) -> Iterator[list[Cursor]]:
        for rows in marked_rows(at, axis, _is_plain, PLAIN_ROWS):
            yield [at.moved(axis, row) for row in rows]


def _is_plain(row: Cursor) -> Vec:
    return (row.places[SOURCE] + (int(row.step.inner[-1]) - EXTRA)).to(np.int32).load().equals(0)
