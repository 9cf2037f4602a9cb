"""The matrix kernel for a filter that spans several neighbouring pixels, each of which reads only a part of it.

The parts that a pixel does not read hold a negative zero. Multiplying by it is harmless unless the input is NaN or
infinite, so a tile whose sums come out NaN is summed again with those weights left out.
"""

from __future__ import annotations

import operator
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import reduce
from typing import Any

import numpy as np

from strop.kernels.cursor import Cursor
from strop.kernels.matrix.prefetch import Prefetch
from strop.kernels.matrix.tiled import Matrix
from strop.kernels.step import Step
from strop.simd import Var, Vec, portable, select
from strop.simd.target import Target

ABSENT = -0.0


@dataclass(frozen=True)
class Widened(Matrix):
    careful: bool = False  # true the second time

    def reference(self, x: np.ndarray, *tables: np.ndarray, channels: int, **window: Any) -> np.ndarray:
        """What is not finite is counted apart, by its sign and by that of the weights that it meets."""
        (table,) = tables

        def summed(inputs: np.ndarray, weights: np.ndarray) -> np.ndarray:
            return Matrix.reference(self, inputs.astype(x.dtype), weights.astype(x.dtype), channels=channels, **window)

        total = summed(np.where(np.isfinite(x), x, 0), table)
        if np.isfinite(x).all():
            return total
        for sign in (1, -1):
            met = summed(x == sign * np.inf, table > 0) + summed(x == -sign * np.inf, table < 0)
            total = total + np.where(met > 0, sign * np.inf, 0)
        zero = (table == 0) & ~np.signbit(table)
        return np.where(summed(np.isnan(x), zero | (table != 0)) + summed(np.isinf(x), zero) > 0, np.nan, total)

    def describe(self, step: Step, target: Target) -> str:
        return f"{super().describe(step, target)}_widened"

    def sum_taps(self, rows: Sequence[Cursor], totals: list[list[Var]], prefetch: Prefetch) -> None:
        fn, each = rows[0].fn, [total for row in totals for total in row]
        super().sum_taps(rows, totals, prefetch)
        sums = [total.get() for total in each]
        halves = [reduce(operator.add, part) for part in (sums[::2], sums[1::2] or sums)]
        with fn.when(portable.any_lane(operator.add(*halves).is_nan()), rarely=True):
            for total in each:
                total.set(0.0)
            Matrix.sum_taps(replace(self, careful=True), rows, totals, Prefetch(rows[0], (), None, 1))

    def multiply(self, total: Vec, inputs: Sequence[Vec], weights: Sequence[Vec]) -> Vec:
        result = super().multiply(total, inputs, weights)
        if not self.careful:
            return result
        bits = np.dtype(f"i{total.dtype.itemsize}")
        return select(weights[0].bits(bits).equals(np.iinfo(bits).min), total, result)

    def unroll(self, target: Target, depth: Any, size: int) -> int:
        return 1 if self.careful else super().unroll(target, depth, size)
