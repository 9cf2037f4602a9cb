"""The kernel for Winograd's transforms: `M @ tile @ M.T` for a small constant matrix, a vector of channels at a time.

The space is (tiles..., row, column, channel) of the result, and the inner axes are the operand tile's.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from strop.ir.dims import estimate, product
from strop.kernels.accumulate import SOURCE
from strop.kernels.cursor import Cursor
from strop.kernels.instructions import cost
from strop.kernels.step import Kernel, Step
from strop.kernels.tiling import sweep
from strop.simd import Vec
from strop.simd.target import Target


@dataclass(frozen=True)
class Transform(Kernel):
    matrix: tuple[tuple[float, ...], ...]
    fixed_axes = 3

    def describe(self, step: Step, target: Target) -> str:
        return f"{step.views[SOURCE].dtype.name}_winograd_{step.inner[0]}to{step.space[-2]}"

    def cycles(self, step: Step, target: Target) -> float:
        return estimate(product(step.space)) / target.lanes(step.views[SOURCE].dtype) * (4 + cost(step.result) / 3)

    def granule(self, step: Step, axis: int) -> int:
        return 1 if axis < len(step.space) - 3 else estimate(step.space[axis])

    def generate(self, at: Cursor) -> None:
        fn, step, size = at.fn, at.step, len(self.matrix[0])
        row, column, channel = range(len(step.space) - 3, len(step.space))
        width = fn.target.lanes(step.views[SOURCE].dtype)
        for tile in at.nest(range(row)):
            for first, lanes in sweep(fn, int(step.space[channel]), channel, width, width, True):
                here = tile.moved(channel, first)
                columns = [
                    self._times(
                        [here.at([(channel + 1, i), (channel + 2, j)]).load(SOURCE, lanes) for i in range(size)]
                    )
                    for j in range(size)
                ]
                known = here.hoist(step.result, here.varying(row, column), lanes)
                for i, vectors in enumerate(zip(*columns)):
                    for j, total in enumerate(self._times(vectors)):
                        there = here.at([(row, i), (column, j)])
                        there.store(there.finish(lanes, known, total), lanes)

    def _times(self, vectors: Sequence[Vec]) -> list[Vec]:
        """Rows for opposite points differ only in sign at odd places, so even and odd sums are shared."""
        results = []
        for row in self.matrix:
            (a, even), (b, odd) = (_combine(row[start::2], vectors[start::2]) for start in (0, 1))
            sign, total = _combine([a, b], [even, odd])
            results.append(total if sign > 0 else -total)
        return results


def _combine(factors: Sequence[float], vectors: Sequence[Vec]) -> tuple[int, Vec]:
    """A weighted sum as (sign, vector); the sign is 0 if there is nothing to add."""
    terms = sorted(((f, v) for f, v in zip(factors, vectors) if f), key=lambda term: (abs(term[0]) != 1, -term[0]))
    if not terms:
        return 0, vectors[0]
    (first, total), sign = terms[0], 1 if terms[0][0] > 0 else -1
    total = total if abs(first) == 1 else total * abs(first)
    for factor, vector in terms[1:]:
        total = (
            total + vector
            if factor == sign
            else total - vector
            if factor == -sign
            else vector.mul_add(factor * sign, total)
        )
    return sign, total
