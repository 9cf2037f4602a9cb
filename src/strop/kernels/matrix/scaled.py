"""The matrix kernel for rows from `QuantizeRows`: it sums small integers exactly, and gives floats.

Each channel's weights end, as the rows do, in a step that holds an int32: their sum, which the row's zero point
multiplies, or for paired words the sum of their pairs' products. Sums start from what cancels those.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from strop.ir import Dim, TensorType, Value
from strop.kernels.accumulate import SOURCE, WEIGHTS
from strop.kernels.cursor import Cursor
from strop.kernels.long_sums import Blocks
from strop.kernels.matrix.pairs import crossed, pair_order, sum_pairs
from strop.kernels.matrix.prefetch import Prefetch
from strop.kernels.matrix.quantize_rows import trailer_start
from strop.kernels.matrix.tiled import Matrix
from strop.kernels.step import Step
from strop.operators import primitives as p
from strop.simd import Var, Vec
from strop.simd.target import Target
from strop.simd.vector import F32, I32


@dataclass(frozen=True)
class ScaledMatrix(Matrix):
    pairs: int = 0  # elements of the depth that are paired with as many others
    trailing_steps = 2

    def pack(self, weights: Value) -> list[Value]:
        """Weights that are made at run time must be words that are not paired, whose int32 is not read."""
        depth, group = weights.shape[-1], self.product.depth
        end = trailer_start(depth, self.product)
        padded = p.pad(weights, [(0, 0)] * (weights.rank - 1) + [(0, end + 2 * group - depth)])
        if weights.data is None:
            return super().pack(padded)
        data = p.static(padded).copy()
        number = data.sum(-1, I32) if group == 4 else crossed(data, self.pairs, np.int32)
        data[..., end : end + group] = number[..., None].view(data.dtype)
        return super().pack(
            p.constant(data[..., pair_order(data.shape[-1], self.pairs, group)] if self.pairs else data)
        )

    def result_type(self, x: TensorType, table: TensorType, *_: TensorType, channels: Dim, **window: Any) -> TensorType:
        return TensorType(F32, super().result_type(x, table, channels=channels).shape)

    def reference(self, x: np.ndarray, *tables: np.ndarray, channels: int, **window: Any) -> np.ndarray:
        depth, group = x.shape[-1], self.product.depth
        weights = self.unpack(depth, *tables)[..., :channels, 0, np.argsort(pair_order(depth, self.pairs, group))]
        end = depth - 2 * group
        ours, theirs = (np.ascontiguousarray(each[..., end:]).view(I32) for each in (x, weights))
        total = x[..., :end].astype(float) @ weights[..., :end].swapaxes(-1, -2).astype(float)
        if group == 4:
            total -= ours[..., :1] * theirs[..., None, :, 0].astype(float)
        elif self.pairs:
            total += (crossed(x, self.pairs, np.int32) - ours[..., 0])[..., None]
            total += (crossed(weights, self.pairs, np.int32) - theirs[..., 0])[..., None, :]
        return total * ours[..., 1:].view(F32)

    def describe(self, step: Step, target: Target) -> str:
        return f"{super().describe(step, target)}_scaled" + "_paired" * bool(self.pairs)

    def sum_depth(self, rows: Sequence[Cursor], totals: list[list[Var]], prefetch: Prefetch, blocks: Blocks) -> None:
        if self.pairs or self.product.depth == 4:
            self._start(rows, totals)
        if self.pairs:
            sum_pairs(self, rows, totals, prefetch, int(rows[0].step.inner[-1]) - 2, self.pairs, True)
        else:
            super().sum_depth(rows, totals, prefetch, blocks)

    def _start(self, rows: Sequence[Cursor], totals: list[list[Var]]) -> None:
        ends, last = [_trailer(row) for row in rows], len(rows[0].step.space) - 1
        for j in range(len(totals[0])):
            block, vector = divmod(j, self.vectors)
            place = ends[0].moved(last, block * self.block).places[WEIGHTS].to(I32) + vector * self.lanes
            theirs = -place.load(self.lanes)
            for end, sums in zip(ends, totals):
                ours = end.places[SOURCE].to(I32).load()
                sums[j].set(theirs - ours if self.pairs else theirs * ours)

    def results(self, row: Cursor, sums: list[Vec], start: Sequence[Vec]) -> list[Vec]:
        scale = (_trailer(row).places[SOURCE].to(F32) + 1).load()
        return [total.to(F32) * scale for total in sums]


def _trailer(at: Cursor) -> Cursor:
    return at.moved(len(at.step.extents) - 1, at.fn.size(at.step.inner[-1] - 2))
